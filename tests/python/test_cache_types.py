"""attention over a cache that is narrower than q, or has scales."""

import math

import ml_dtypes
import numpy as np
import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from caches import (  # noqa: E402
    assert_compiles_maps_and_decomposes,
    dense,
    expected_apart,
    expected_of,
    in_pages,
    packed,
)
from unfused import assert_near  # noqa: E402

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOAT8_PAIRS = [(q, k) for q in (torch.bfloat16, torch.float16) for k in (E4M3, E5M2)]
PAIRS = [*FLOAT8_PAIRS, (torch.float32, torch.bfloat16), (torch.float32, E4M3)]
every_pair = pytest.mark.parametrize(
    ("dtype", "stored"), [*PAIRS, (torch.bfloat16, torch.bfloat16)], ids=str
)


def operands(device, dtype, stored, lengths, *sizes, **heads):
    """k and v hold only numbers that the cache can."""
    q, k, v = dense(device, dtype, lengths, *sizes, **heads)
    return q, k.to(stored).to(dtype), v.to(stored).to(dtype)


def scaled(k, v, sequences):
    """Scales for each sequence and key head, and the keys and values that they make."""
    k_scale = torch.linspace(0.3, 1.5, 2 * sequences, device=k.device).view(-1, 2)
    v_scale = torch.tensor([-0.7, 3.0], device=k.device)
    true = k.double() * k_scale[..., None, None], v.double() * v_scale[:, None, None]
    return {"k_scale": k_scale, "v_scale": v_scale}, true


@pytest.mark.parametrize("stored", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16])
@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize(
    "form",
    [{}, {"cu_seqlens": [0, 1], "cu_seqlens_k": [0, 2]}, {"page_table": [[0]], "key_lengths": [2]}],
    ids=["dense", "packed", "paged"],
)
def test_no_path_forgets_a_scale(device, stored, size, form):
    q, k, v = (torch.zeros(1, 1, n, size, device=device) for n in (1, 2, 2))
    q[..., 0], k[..., 1, 0], v[..., 0, :], v[..., 1, :] = 1, 4, 2, 6
    k, v = (each.to(getattr(torch, np.dtype(stored).name)) for each in (k, v))
    out = sf.attention(q.half(), k, v, k_scale=0.25, v_scale=0.5, scale=1, **form)
    assert (out - 2.4621).abs().max() < 1e-3


@every_pair
@pytest.mark.parametrize("queries", [1, 7, 100])
def test_dense_and_paged(device, dtype, stored, queries):
    lengths = [900, 3, 130]
    q, k, v = operands(device, dtype, stored, lengths, queries, 128)
    scales, true = scaled(k, v, 3)
    pools, paged = in_pages(k, v, lengths, 16)
    for options in ({"causal": "lower_right"}, {"softcap": 5.0}):
        expected = expected_of(q, *true, lengths, **options)
        filled = paged["key_lengths"][:, None, None]
        found = [
            sf.attention(q, k.to(stored), v.to(stored), lengths=filled, **scales, **options),
            sf.attention(q, *[each.to(stored) for each in pools], **paged, **scales, **options),
        ]
        assert_near(found, [expected] * 2)


@every_pair
def test_packed_queries(device, dtype, stored):
    counts, lengths = [1, 80, 2], [300, 131, 2]
    q, k, v = operands(device, dtype, stored, lengths, 80)
    scales, true = scaled(k, v, 3)
    expected = expected_apart(q, *true, counts, lengths, causal="lower_right")
    (tokens, offsets), (pools, paged) = packed(q, counts), in_pages(k, v, lengths, 16)
    (keys, of_keys), (values, _) = packed(k, lengths, 3, 1), packed(v, lengths, 3, 1)
    for cache, form in (pools, paged), ((keys, values), {"cu_seqlens_k": of_keys}):
        options = {"cu_seqlens": offsets, "causal": "lower_right"} | scales | form
        assert_near(
            [sf.attention(tokens, *[each.to(stored) for each in cache], **options)], [expected]
        )


@pytest.mark.parametrize(("size", "width"), [(3, 5), (48, 16), (80, 208), (576, 512)])
def test_any_head_size(device, size, width):
    lengths = [70, 400]
    q, k, v = operands(device, torch.bfloat16, E4M3, lengths, 1, size, width, q_heads=22)
    pools, paged = in_pages(k, v, lengths, 5)
    found = sf.attention(q, *[each.to(E4M3) for each in pools], **paged)
    assert_near([found], [expected_of(q, k, v, lengths)])


@pytest.mark.parametrize(("dtype", "stored"), [*FLOAT8_PAIRS, PAIRS[-1]], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_every_float8_number_is_read_exactly(device, dtype, stored, queries):
    numbers = torch.arange(256, dtype=torch.uint8, device=device).view(stored)
    cache = numbers.view(8, 1, 1, 32)  # Each sequence has one key.
    ones = torch.ones(8, 1, queries, 32, dtype=dtype, device=device)
    out = sf.attention(ones, torch.zeros_like(cache), cache)
    expected = cache.to(dtype).expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)

    cache = numbers.view(256, 1, 1, 1).view(torch.uint8).repeat(1, 1, 1, 16).view(stored)
    ones = ones[:1, :, :, :16].expand(256, -1, -1, -1)
    _, state = sf.attention(ones, cache, torch.zeros_like(cache), scale=1 / 16, return_state=True)
    is_finite = numbers.float().isfinite()
    torch.testing.assert_close(
        state.max[is_finite, 0, 0], numbers.float()[is_finite], rtol=2e-7, atol=0
    )
    assert state.max[numbers.float().isnan()].isnan().all()


def test_a_nan_reaches_only_the_queries_that_see_it(device):
    q, k, v = operands(device, torch.bfloat16, E4M3, [1400], 3)
    scales, true = scaled(k, v, 1)
    expected = expected_of(q, *true, [1400], causal="lower_right")
    v[:, :, -1] = math.nan
    found = sf.attention(q, k.to(E4M3), v.to(E4M3), causal="lower_right", **scales)
    assert_near([found[:, :, :2]], [expected[:, :, :2]])
    assert found[:, :, 2].isnan().all()


def small_call(device):
    q, k, v = operands(device, torch.float32, E4M3, [20] * 3, 2)
    scales, true = scaled(k, v, 3)

    def attend(q, k, v, k_scale, v_scale, function=sf.attention):
        return function(q, k, v, k_scale=k_scale, v_scale=v_scale)

    return attend, [q, k.to(E4M3), v.to(E4M3), *scales.values()], expected_of(q, *true, [20] * 3)


def test_compiled_mapped_and_as_plain_steps(best_device):
    assert_compiles_maps_and_decomposes(*small_call(best_device))


def test_autocast_leaves_the_cache_as_it_is(best_device):
    attend, (q, *others), _ = small_call(best_device)
    with torch.autocast(best_device.type, torch.bfloat16):
        found = attend(q, *others)
    assert torch.equal(found, attend(q.bfloat16(), *others))


@pytest.mark.parametrize("framework", ["numpy", "jax.numpy"])
def test_other_frameworks(framework):
    module = pytest.importorskip(framework)
    attend, arguments, expected = small_call("cpu")
    q, k, v, *scales = (module.asarray(each.float().numpy()) for each in arguments)
    found = attend(q, *[each.astype(ml_dtypes.float8_e4m3fn) for each in (k, v)], *scales)
    assert_near([torch.tensor(np.asarray(found))], [expected])


@pytest.mark.parametrize("change", [{"k_scale": 2.0}, {"k": torch.ones(2, 4, 8).half()}])
def test_there_is_no_backward_pass(change):
    given = {"q": torch.ones(2, 1, 8, requires_grad=True), "k": torch.ones(2, 4, 8)} | change
    with pytest.raises(ValueError, match="no backward pass"):
        sf.attention(**given, v=given["k"]).sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(3, 2, 1, 8).to(E4M3)}, TypeError, "q has type torch.float8_e4m3fn"),
        ({"q": torch.ones(3, 2, 1, 8).double()}, TypeError, "k has type float8_e4m3fn; expected"),
        ({"v": torch.ones(3, 2, 4, 8).to(E5M2)}, TypeError, "v has type float8_e5m2; expected"),
        ({"k": torch.ones(3, 2, 4, 8, dtype=torch.uint8)}, TypeError, "k has type torch.uint8"),
        ({"k_scale": torch.ones(3)}, ValueError, r"k_scale has shape \(3,\); .* to \(3, 2\)"),
        ({"v_scale": math.inf}, ValueError, "v_scale is inf"),
    ],
)
def test_a_bad_argument_is_named(changes, error, message):
    cache = torch.ones(3, 2, 4, 8).to(E4M3)
    with pytest.raises(error, match=f"attention: {message}"):
        sf.attention(**{"q": torch.ones(3, 2, 1, 8), "k": cache, "v": cache} | changes)
