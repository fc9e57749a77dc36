"""attention from pages, against the same keys in a dense cache. All that is unused is poisoned."""

import functools
import math

import numpy as np
import pytest

import softfuse as sf
from softfuse._operator import OPERATORS

torch = pytest.importorskip("torch")

from caches import (  # noqa: E402
    assert_compiles_maps_and_decomposes,
    dense,
    expected_apart,
    expected_of,
    in_pages,
    packed,
)
from unfused import assert_near, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def check(q, k, v, lengths, page_size, first_seen=None, **options):
    pools, paged = in_pages(k, v, lengths, page_size, first_seen)
    found = sf.attention(q, *pools, **paged, **options)
    assert_near([found], [expected_of(q, k, v, lengths, **options)])


@every_type
@pytest.mark.parametrize("page_size", [1, 7, 16, 24, 256])
def test_any_page_size(device, dtype, page_size):
    lengths = [300, 0, 1, 64, 65, 257]
    check(*dense(device, dtype, lengths, size=128), lengths, page_size)


@two_types
@pytest.mark.parametrize("queries", [1, 3, 13, 140])
def test_every_option(device, dtype, queries):
    lengths = [333, 2, 150]
    operands = dense(device, dtype, lengths, queries)
    for options in [
        {"causal": "lower_right"},
        {"causal": "upper_left", "scale": 0.25},
        {"softcap": 2.0, "sinks": randn(4, device, grad=False)},
        {"temperature": torch.tensor([0.5, 1.0, 2.0], device=device)[:, None, None]},
    ]:
        check(*operands, lengths, 16, **options)
    first_seen = lambda length: max(length - queries - 37, 0)  # noqa: E731
    for page_size in (5, 8, 64):
        check(*operands, lengths, page_size, first_seen, causal="lower_right", window=(37, 0))


@two_types
@pytest.mark.parametrize(("size", "width"), [(3, 5), (40, 24), (200, 136), (8, 264)])
def test_any_head_size(device, dtype, size, width):
    lengths = [70, 131]
    check(*dense(device, dtype, lengths, 2, size, width), lengths, 40)


@two_types
def test_a_long_sequence_is_split_among_work_tiles(device, dtype):
    lengths = [9000, 10]
    check(*dense(device, dtype, lengths, key_heads=1), lengths, 16)


@pytest.mark.parametrize(("q_heads", "key_heads"), [(24, 6), (34, 34)])
def test_heads_that_a_thread_decodes_together_keep_their_bits(q_heads, key_heads):
    lengths = [700, 3, 290]
    q, k, v = dense("cpu", torch.float32, lengths, q_heads=q_heads, key_heads=key_heads)
    pools, paged = in_pages(k, v, lengths, 16)
    mask = torch.arange(720) >= 20 * torch.arange(q_heads)[:, None, None]
    results = []
    for threads in (1, 3, 64):
        sf.set_num_threads(threads)
        results.append(sf.attention(q, *pools, mask=mask, **paged))
    assert_near(results[:1], [expected_of(q, k, v, lengths, mask=mask[..., :700])])
    assert all(each.equal(results[0]) for each in results)


def test_more_work_tiles_than_multiprocessors(best_device):
    lengths = [(37 * i) % 400 for i in range(150)]
    check(*dense(best_device, torch.float16, lengths), lengths, 16)


def test_uneven_lengths_are_shared_out_by_the_device(best_device):
    lengths = [20_000, *((97 * i) % 900 for i in range(40))]
    check(
        *dense(best_device, torch.bfloat16, lengths, size=16, q_heads=12, key_heads=4), lengths, 16
    )


@two_types
def test_values_may_be_a_slice_of_the_keys(device, dtype):
    lengths = [200, 77]
    q, k, _ = dense(device, dtype, lengths, 1, 576, q_heads=16, key_heads=1)
    (pool, _), paged = in_pages(k, k, lengths, 64)
    found = sf.attention(q, pool, pool[..., :512], **paged)
    assert_near([found], [expected_of(q, k, k[..., :512], lengths)])


@two_types
@pytest.mark.parametrize(("queries", "dropout"), [(1, 0.25), (20, 0.25), (1, 0.0), (150, 0.0)])
def test_a_mask_and_dropout_count_keys_as_in_a_dense_cache(device, dtype, queries, dropout):
    lengths = [304, 77]
    q, k, v = dense(device, dtype, lengths, queries)
    pools, paged = in_pages(k, v, lengths, 16)
    paged["page_table"] = paged["page_table"][:, :19]
    options = {"mask": randn((queries, 304), device) > -1, "dropout": dropout, "seed": 7}
    options |= {"causal": "lower_right", "window": (61, 0)}
    expected = sf.attention(q, k, v, lengths=paged["key_lengths"][:, None, None], **options)
    assert_near([sf.attention(q, *pools, **paged, **options)], [expected])


@two_types
def test_any_strides(device, dtype):
    lengths = [90, 33]
    q, k, v = dense(device, dtype, lengths, 2)
    (k_pool, v_pool), paged = in_pages(k, v, lengths, 8)
    expected = expected_of(q, k, v, lengths)
    paged["page_table"] = paged["page_table"].long().T.contiguous().T
    halves = torch.stack([k_pool, v_pool], 1).unbind(1)
    misaligned = torch.nn.functional.pad(v_pool, (1, 0))[..., 1:]
    for pools in (halves, (k_pool.mT.contiguous().mT, misaligned)):
        assert_near([sf.attention(q, *pools, **paged)], [expected])


def test_a_shared_prefix_merges_with_each_sequences_own_keys(device):
    q, k, v = dense(device, torch.float32, [100] * 3, key_heads=1)
    k[:, :, :48], v[:, :, :48] = k[:1, :, :48].clone(), v[:1, :, :48].clone()
    pools, paged = in_pages(k, v, [100, 48, 60], 16)
    table, lengths = paged["page_table"], paged["key_lengths"]
    attend = functools.partial(sf.attention, q, *pools, return_state=True)
    prefix = attend(page_table=table[:1, :3].expand(3, 3), key_lengths=lengths.clamp_max(48))
    out, _ = sf.merge_outputs([prefix, attend(page_table=table[:, 3:], key_lengths=lengths - 48)])
    assert_near([out], [expected_of(q, k, v, [100, 48, 60])])


@two_types
def test_a_nan_reaches_only_the_queries_that_see_it(device, dtype):
    q, k, v = dense(device, dtype, [140], 3)
    expected = expected_of(q, k, v, [140], causal="lower_right")
    v[:, :, 139] = math.nan
    pools, paged = in_pages(k, v, [140], 8)
    found = sf.attention(q, *pools, **paged, causal="lower_right")
    assert_near([found[:, :, :2]], [expected[:, :, :2]])
    assert found[:, :, 2].isnan().all()


@pytest.mark.parametrize(
    ("length", "message"),
    [(17, "page_table holds 4; expected 0 to 3"), (97, "key_lengths holds 97"), (-1, "holds -1")],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_bad_page_or_length_is_never_followed(backend, dtype, length, message):
    q, pool = np.ones((2, 1, 1, 8), dtype), np.ones((4, 1, 16, 8), dtype)

    def attend(length):
        paged = {
            "page_table": np.array([[2, 4] * 3, [0, 1] * 3]),
            "key_lengths": np.array([length, 20]),
        }
        return backend.call("attention", q, pool, pool, **paged)

    np.testing.assert_allclose(attend(16), 1, rtol=1e-6)
    if backend.is_cuda:
        found = attend(length)
        assert np.isnan(found[0]).all()
        np.testing.assert_allclose(found[1], 1, rtol=1e-6)
    else:
        with pytest.raises(ValueError, match=message):
            attend(length)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_lengths": None}, "only one of page_table and key_lengths"),
        ({"key_lengths": [1]}, r"key_lengths has shape \(1,\); expected \(2,\)"),
        ({"page_table": [0, 1]}, r"page_table has shape \(2,\); expected \(2, most pages\)"),
        ({"k": np.ones((1, 16, 8))}, r"k has shape \(1, 16, 8\); expected \(pages, key heads"),
        ({"v": np.ones((4, 2, 8, 8))}, r"v has shape \(4, 2, 8, 8\); expected \(4, 2, 16, 8\)"),
        ({"q": np.ones((2, 3, 1, 8))}, "a multiple of 2 heads"),
        ({"causal": True}, 'causal=True is given with page_table; expected causal="lower_right"'),
        ({"lengths": 3}, "lengths is given with page_table"),
        ({"cu_seqlens_k": [0, 1]}, "cu_seqlens_k is given with page_table"),
        ({"q": np.ones((2, 2, 8))}, "or cu_seqlens. k has shape .*, which is read as"),
        ({"q": np.ones((2, 2, 8)), "cu_seqlens": [0, 2]}, r"expected \(1, most pages\)"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    pool = np.ones((4, 2, 16, 8))
    given = {"q": np.ones((2, 2, 1, 8)), "k": pool, "v": pool}
    given |= {"page_table": [[0], [1]], "key_lengths": [1, 2]}
    with pytest.raises(ValueError, match=f"attention: .*{message}"):
        sf.attention(**given | changes)


def small_call(device):
    lengths = [40, 9]
    q, k, v = dense(device, torch.float32, lengths, 2)
    pools, paged = in_pages(k, v, lengths, 8, lambda length: max(length - 12, 0))
    options = {"causal": "lower_right", "window": (10, 0)}

    def attend(q, k, v, table, lengths, function=sf.attention):
        return function(q, k, v, page_table=table, key_lengths=lengths, **options)

    return attend, [q, *pools, *paged.values()], expected_of(q, k, v, lengths, **options)


def test_there_is_no_backward_pass(best_device):
    attend, (q, *others), _ = small_call(best_device)
    with pytest.raises(ValueError, match=r"a call with pages, .* has no backward pass"):
        attend(q.requires_grad_(), *others).sum().backward()


def test_compiled_mapped_and_as_plain_steps(best_device):
    assert_compiles_maps_and_decomposes(*small_call(best_device))


def test_jax():
    jax = pytest.importorskip("jax")
    attend, arguments, expected = small_call("cpu")
    found = jax.jit(attend)(*[jax.numpy.asarray(each.numpy()) for each in arguments])
    assert_near([torch.tensor(np.asarray(found))], [expected])


def test_one_graph_serves_any_lengths_and_tables(cuda):
    q, k, v = dense("cuda", torch.bfloat16, [3000] * 2, size=128)
    pools, paged = in_pages(k, v, [3000] * 2, 16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sf.attention(q, *pools, **paged)
    for lengths in ([1, 3000], [1777, 0]):
        k, v = k.flip(0), v.flip(0)
        paged["page_table"].copy_(paged["page_table"].flip(0))
        paged["key_lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_near([out], [expected_of(q, k, v, lengths)])


COUNTS, LENGTHS = [1, 150, 0, 3, 1, 40, 400, 17], [700, 150, 9, 64, 1, 333, 530, 17]


@every_type
@pytest.mark.parametrize("page_size", [1, 16, 256])
def test_prefill_and_decoding_in_one_call(device, dtype, page_size):
    q, k, v = dense(device, dtype, LENGTHS, max(COUNTS))
    tokens, offsets = packed(q, COUNTS, before=2, after=70)
    sinks = randn(4, device, grad=False)
    for options in [{}, {"window": (45, 0), "softcap": 3.0, "sinks": sinks}]:
        options["causal"] = "lower_right"
        pools, paged = in_pages(k, v, LENGTHS, page_size)
        out, state = sf.attention(
            tokens, *pools, cu_seqlens=offsets, return_state=True, **paged, **options
        )
        assert_near([out[:, 2:-70]], [expected_apart(q, k, v, COUNTS, LENGTHS, **options)])
        for padding in (slice(2), slice(-70, None)):
            assert not out[:, padding].any()
            assert not state.sum[:, padding].any()


@two_types
def test_many_packed_sequences_with_a_mask(best_device, dtype):
    counts = [1 + (i % 50 == 0) * 45 + i % 3 for i in range(300)]
    lengths = [count + (41 * i) % 80 for i, count in enumerate(counts)]
    q, k, v = dense(best_device, dtype, lengths, max(counts), size=16)
    (tokens, offsets), (pools, paged) = packed(q, counts), in_pages(k, v, lengths, 8)
    mask = randn(paged["page_table"].shape[1] * 8, best_device) > -1
    options = {"cu_seqlens": offsets, "causal": "lower_right"} | paged
    expected = expected_apart(
        q, k, v, counts, lengths, mask=mask[: k.shape[2]], causal="lower_right"
    )
    assert_near([sf.attention(tokens, *pools, **options, mask=mask)], [expected])


def test_packed_queries_as_plain_steps():
    counts, lengths = [1, 5, 2], [20, 5, 11]
    q, k, v = dense("cpu", torch.float32, lengths, 5)
    (tokens, offsets), (pools, paged) = packed(q, counts, 1, 1), in_pages(k, v, lengths, 4)
    options = {"cu_seqlens": offsets, "causal": "lower_right", "mask": randn(24, "cpu") > -1}
    options |= {"k_scale": torch.rand(3, 2), "v_scale": torch.rand(3, 1)} | paged
    steps = OPERATORS["attention"].steps(tokens.nan_to_num(), *pools, **options)
    assert_near([sf.attention(tokens, *pools, **options)], [steps])


@pytest.mark.parametrize("name", ["cu_seqlens", "key_lengths", "page_table"])
@pytest.mark.parametrize("bad", [-5, 2**30])
def test_a_bad_value_spoils_only_its_packed_sequences(device, name, bad):
    counts, lengths = [1, 90, 1, 70, 2], [100, 90, 40, 200, 30]
    q, k, v = dense(device, torch.float16, lengths, 90)
    (tokens, offsets), (pools, paged) = packed(q, counts), in_pages(k, v, lengths, 16)
    options = {"cu_seqlens": offsets, "causal": "lower_right"} | paged
    expected = sf.attention(tokens, *pools, **options)
    options[name][2:4] = bad
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"{name} holds {bad}"):
            sf.attention(tokens, *pools, **options)
        return
    found = sf.attention(tokens, *pools, **options)
    assert_near([found[:, [0, -2, -1]]], [expected[:, [0, -2, -1]]])
    assert found[:, 91:162].isnan().all()


def test_one_graph_serves_any_mix(cuda):
    q, k, v = dense("cuda", torch.bfloat16, [2000] * 3, 300, size=128)
    pools, paged = in_pages(k, v, [2000] * 3, 16)
    tokens, offsets = packed(q, [100] * 3, after=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sf.attention(tokens, *pools, cu_seqlens=offsets, causal="lower_right", **paged)
    for counts, lengths in ([1, 1, 1], [2000, 5, 900]), ([1, 300, 1], [1999, 1000, 1]):
        new = *packed(q, counts, after=302 - sum(counts)), torch.tensor(lengths)
        for each, values in zip((tokens, offsets, paged["key_lengths"]), new, strict=True):
            each.copy_(values)
        graph.replay()
        expected = expected_apart(q, k, v, counts, lengths, causal="lower_right")
        assert_near([out[:, : sum(counts)]], [expected])
