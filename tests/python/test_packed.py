"""attention on sequences that are packed end to end, against each sequence alone."""

import io
import itertools

import numpy as np
import pytest

import softfuse as sf
from backends import normal, sized
from reference import kept_by_dropout

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import assert_accurate, assert_near, attention_step, heads, option_sets, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)

# Of 330 queries and 420 keys. Some are outside, and some sequences lack queries, keys or both.
OF_QUERIES = [3, 4, 4, 150, 150, 170, 192, 320]
OF_KEYS = [0, 70, 70, 200, 256, 256, 270, 411]


def offsets(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, device=device, dtype=dtype)


def crossed(device):
    return {"cu_seqlens": offsets(OF_QUERIES, device), "cu_seqlens_k": offsets(OF_KEYS, device)}


def check(*operands, **options):
    assert_accurate("attention", *operands, **options)


def one_by_one(q, k, v, cu_seqlens, cu_seqlens_k, **options):
    """A call of the plain steps for each sequence."""
    shape = (*q.shape[:-1], k.shape[-2])
    if "dropout" in options:
        kept = kept_by_dropout(shape, -1, options["dropout"], options["seed"])
        options["seed"] = torch.tensor(kept, device=q.device)
    out = q.new_zeros((*shape[:-1], v.shape[-1]))
    spans = (itertools.pairwise(each.tolist()) for each in (cu_seqlens, cu_seqlens_k))
    for of_queries, of_keys in zip(*spans, strict=True):
        rows, keys = slice(*of_queries), slice(*of_keys)
        own = dict(options)
        for name in options.keys() & {"mask", "seed"}:
            own[name] = options[name].expand(shape)[..., rows, keys]
        for name in options.keys() & {"lengths", "temperature"}:
            if torch.is_tensor(options[name]):
                own[name] = options[name].expand(shape[:-1])[..., rows]
        out[:, rows] = unfused.attention(q[:, rows], k[:, keys], v[:, keys], **own)
    return out


def test_the_plain_steps_take_each_sequence_alone():
    """They are the other tests' reference."""
    operands = heads("cpu", torch.float64, 330, 420, 8, None, (2,), (1,))
    for options in [{"sinks": randn(2, "cpu")}, *option_sets("cpu", torch.float64, 330, 420)]:
        options.pop("piece", None)
        check(*operands, ours=one_by_one, **crossed("cpu"), **options)


@every_type
@pytest.mark.parametrize("size", [64, 128])
def test_every_option(device, dtype, size):
    operands = heads(device, dtype, 330, 420, size, None, (2,), (1,))
    for options in [{}, *option_sets(device, dtype, 330, 420)]:
        check(*operands, **crossed(device), **options)


@two_types
def test_sinks_and_a_length_for_each_query(device, dtype):
    operands = heads(device, dtype, 330, 420, 64, None, (4,), (2,))
    lengths = torch.randint(150, (4, 330), generator=torch.Generator().manual_seed(0)).to(device)
    sinks = (randn(4, device, seed=9, grad=False) + 3).requires_grad_()
    for options in ({"sinks": sinks}, {"lengths": lengths}, {"lengths": 40}):
        for causal in (False, "lower_right"):
            check(*operands, **crossed(device), causal=causal, **options)


@two_types
@pytest.mark.parametrize(
    ("size", "width"), [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)]
)
def test_documents_of_uneven_lengths(device, dtype, size, width):
    lengths = [1, 63, 64, 0, 129, 2, 255, *sized(device, gpu=[700, 30, 257], cpu=[])]
    packed = offsets([0, *itertools.accumulate(lengths)], device)
    n, count = sum(lengths), sized(device, gpu=6, cpu=2)
    operands = heads(device, dtype, n, n, size, width, (1, count), (1, count // 2))
    for options in ({}, {"causal": True}, {"causal": True, "window": (70, 0)}, {"window": (5, 9)}):
        check(*operands, cu_seqlens=packed, **options)


@two_types
@pytest.mark.parametrize(
    "values",
    [[0], [300], [0, 0], [0, 300], [128, 256], [0, 128, 256, 300], [0] * 200 + [300] * 200],
    ids=lambda values: str(values[-4:]),
)
def test_few_sequences_and_many_empty_ones(device, dtype, values):
    check(*heads(device, dtype, 300, 300, 64), cu_seqlens=offsets(values, device), causal=True)


@two_types
def test_many_short_sequences(device, dtype):
    lengths = torch.randint(4, (400,), generator=torch.Generator().manual_seed(0))
    packed = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)
    n = int(packed[-1])
    check(*heads(device, dtype, n, n, 64), cu_seqlens=packed, causal=True)


@two_types
@pytest.mark.parametrize("queries", [[0, 1, 2, 3], [0, 5, 6, 40]], ids=str)
def test_few_queries_for_long_sequences(device, dtype, queries):
    """The heads of a group share a tile, and the keys are split."""
    operands = heads(device, dtype, queries[-1], 5000, 64, None, (8,), (2,))
    packed = {"cu_seqlens": queries, "cu_seqlens_k": [0, 70, 4000, 5000]}
    packed = {name: offsets(each, device) for name, each in packed.items()}
    check(*operands, **packed, causal="lower_right")
    check(*operands, **packed, lengths=torch.arange(8, device=device)[:, None] * 300)


@two_types
def test_tokens_first_and_no_heads(device, dtype):
    options = {"cu_seqlens": offsets([0, 100, 131, 400], device), "causal": True}
    tokens_first = heads(device, dtype, 4, 4, 64, None, (400,))
    check(*(each.transpose(0, 1) for each in tokens_first), **options)
    check(*heads(device, dtype, 400, 400, 64, None, ()), **options)


@two_types
@pytest.mark.parametrize(("m", "n"), [(0, 0), (0, 200), (200, 0)])
def test_no_tokens(device, dtype, m, n):
    operands = heads(device, dtype, m, n, 64)
    packed = {"cu_seqlens": offsets([0, m], device), "cu_seqlens_k": offsets([0, n], device)}
    found = attention_step(operands, torch.ones_like(operands[0]), **packed)
    assert [each.shape[-2] for each in found] == [m, m, n, n]
    assert not any(each.any() for each in found)


@two_types
def test_pieces_of_the_keys_merge(device, dtype):
    def in_pieces(q, k, v, **options):
        parts = [
            sf.attention(q, k[:, a:b], v[:, a:b], piece=(a, 420), return_state=True, **options)
            for a, b in itertools.pairwise([0, 136, 136, 264, 420])
        ]
        return sf.merge_outputs(parts)[0]

    operands = heads(device, dtype, 330, 420, 64)
    check(*operands, ours=in_pieces, **crossed(device), causal="lower_right")


@every_type
@pytest.mark.parametrize(
    ("n", "size", "values"), [(8, 4, [0, 2, 5]), (400, 64, [70, 200, 333]), (400, 128, [1, 128])]
)
@pytest.mark.parametrize("sinks", [None, [1.0, 2.0]])
def test_tokens_outside_may_hold_anything(device, dtype, n, size, values, sinks):
    options = {"cu_seqlens": offsets(values, device), "sinks": sinks}
    operands = [each.detach() for each in heads(device, dtype, n, n, size)]
    upstream = randn((2, n, size), device, dtype, seed=3, grad=False)
    clean = attention_step(operands, upstream, **options)
    outside = [*range(values[0]), *range(values[-1], n)]
    for each in (*operands, upstream):
        each[:, outside] = torch.nan
    found = attention_step(operands, upstream, **options)
    assert_near(found, clean)
    assert not any(each[:, outside].any() for each in found)
    _, state = sf.attention(*operands, return_state=True, **options)
    assert state.max[:, outside].isneginf().all()
    assert not state.sum[:, outside].any()


@two_types
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "upstream"])
@pytest.mark.parametrize("size", [64, 128])
def test_a_sequence_never_spoils_another(device, dtype, value, spoiled, size):
    packed = offsets([0, 100, 150, 330], device)
    others = [*range(100), *range(150, 330)]
    for options in ({}, {"causal": True}, {"dropout": 0.25, "seed": 1}):
        arrays = [each.detach() for each in heads(device, dtype, 330, 330, size)]
        arrays.append(randn((2, 330, size), device, dtype, seed=3, grad=False))
        clean = attention_step(arrays[:3], arrays[3], cu_seqlens=packed, **options)
        arrays[["q", "k", "v", "upstream"].index(spoiled)][:, [100, 127, 149], 5] = value
        found = attention_step(arrays[:3], arrays[3], cu_seqlens=packed, **options)
        assert_near(*([each[:, others] for each in results] for results in (found, clean)))
        assert not all(each[:, 100:150].isfinite().all() for each in found)


def test_the_state_is_that_of_each_sequence(device):
    q, k, v = (each.detach() for each in heads(device, torch.bfloat16, 330, 420, 64))
    _, state = sf.attention(q, k, v, **crossed(device), return_state=True)
    _, exact = unfused.attention(q.double(), k.double(), v.double(), **crossed(device), state=True)
    torch.testing.assert_close(state.logsumexp, exact.float())


def test_the_same_bits_again_and_at_any_thread_count(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    operands = heads(device, dtype, 900, 900, 64, None, (4,), (2,))
    options = {"cu_seqlens": offsets([0, 30, 500, 501, 890], device), "causal": True}
    found = []
    for threads in (1, 2, 5):
        sf.set_num_threads(threads)
        found.append(attention_step(operands, operands[0].detach(), **options))
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


def test_offsets_of_any_type_and_stride(backend):
    q, values = normal((2, 200, 64), np.float16, spread=1), [0, 7, 130, 200]
    pieces = [q[:, first:last] for first, last in itertools.pairwise(values)]
    alone = np.concatenate([backend.call("attention", *[each] * 3) for each in pieces], 1)
    expected = backend.call("attention", q, q, q, cu_seqlens=values)
    np.testing.assert_allclose(expected, alone, atol=4e-3)
    for dtype in (np.int32, np.int64, np.uint8):
        dense = np.array(values, dtype)
        for each in (dense, dense.repeat(3)[::3], dense[::-1].copy()[::-1]):
            for options in ({"cu_seqlens": each}, {"cu_seqlens": values, "cu_seqlens_k": each}):
                np.testing.assert_array_equal(
                    backend.call("attention", q, q, q, **options), expected
                )


Q = np.zeros((2, 8, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cu_seqlens": [0, 5, 3, 8]}, ValueError, "cu_seqlens holds 3 after 5; .* never decrease"),
        ({"cu_seqlens": [0, 9]}, ValueError, "cu_seqlens holds 9; expected 0 to 8, .* of queries"),
        ({"cu_seqlens": [-1, 8]}, ValueError, "cu_seqlens holds -1; expected 0 to 8"),
        ({"cu_seqlens": [0, 8], "cu_seqlens_k": [0, 9]}, ValueError, "cu_seqlens_k holds 9"),
        ({"cu_seqlens": [0, 8], "cu_seqlens_k": [0, 4, 8]}, ValueError, r"_k has shape \(3,\)"),
        ({"cu_seqlens": [[0, 8]]}, ValueError, r"shape \(1, 2\); expected \(sequences \+ 1,\)"),
        ({"cu_seqlens": []}, ValueError, r"cu_seqlens has shape \(0,\)"),
        ({"cu_seqlens": 8}, ValueError, r"cu_seqlens has shape \(\)"),
        ({"cu_seqlens": [0.0, 8.0]}, TypeError, "cu_seqlens holds float64; expected integers"),
        ({"cu_seqlens_k": [0, 8]}, ValueError, "cu_seqlens_k is given without cu_seqlens"),
        ({"cu_seqlens": [0, 8], "cu_seqlens_k": [0, 8], "causal": True}, ValueError, "upper_left"),
        ({"cu_seqlens": [0, 8], "cu_seqlens_k": [0, 8], "window": (1, 1)}, ValueError, "window is"),
    ],
)
def test_bad_arguments(options, error, message):
    out = np.ones_like(Q)
    with pytest.raises(error, match=f"attention: .*{message}"):
        sf.attention(Q, Q, Q, out=out, **options)
    assert out.all()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"sinks": [0.0] * 4}])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_flash_attentions_layout_is_named_as_the_cause(options, key_heads):
    q = np.zeros((12, 4, 8), np.float32)
    k = q[:, :key_heads]
    with pytest.raises(ValueError, match=r"\(12, 4, 8\), which is read as \(heads, tokens, size"):
        sf.attention(q, k, k, cu_seqlens=[0, 3, 12], **options)


def test_bad_operands():
    with pytest.raises(ValueError, match="with any leading axes of size 1"):
        sf.attention(Q[:, None], Q, Q, cu_seqlens=[0, 8])
    with pytest.raises(ValueError, match="cu_seqlens holds 8; expected 0 to 5, the number of keys"):
        sf.attention(Q, Q[:, :5], Q[:, :5], cu_seqlens=[0, 8])


@two_types
@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
@pytest.mark.parametrize(
    ("bad", "spoiled"),
    [
        ([0, 100, 200, 300, 401], (300, 400)),
        ([0, 100, 200, 300, 2**63 - 1], (300, 400)),
        ([-(2**63), 100, 200, 300, 400], (0, 100)),
        ([0, 100, 2**40, 300, 400], (100, 300)),
        ([0, 100, -7, 300, 400], (100, 300)),
        ([0, 100, 330, 300, 400], (100, 400)),
        ([0, 100, 50, 300, 400], (0, 300)),
        ([400, 300, 200, 100, 0], (0, 400)),
    ],
    ids=str,
)
def test_bad_offsets_spoil_only_their_own_rows_on_cuda(cuda, dtype, name, bad, spoiled):
    operands = heads("cuda", dtype, 400, 400, 64)
    upstream = operands[0].detach()
    options = {"cu_seqlens": offsets([0, 100, 200, 300, 400], "cuda"), "causal": "upper_left"}
    clean = attention_step(operands, upstream, **options)
    found = attention_step(
        operands, upstream, **options | {name: offsets(bad, "cuda", torch.int64)}
    )
    others = [*range(spoiled[0]), *range(spoiled[1], 400)]
    assert_near(*([each[:, others] for each in results] for results in (found, clean)))
    assert found[0][:, slice(*spoiled)].isnan().any()


@pytest.mark.parametrize("size", [64, 128])
def test_a_graph_replays_with_other_offsets(cuda, size):
    operands = heads("cuda", torch.bfloat16, 1200, 1200, size, None, (8,), (2,))
    packed = offsets([0, 300, 600, 900, 1200], "cuda")

    def work():
        return attention_step(operands, operands[0].detach(), cu_seqlens=packed, causal=True)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    for values in ([0, 1, 1, 1100, 1200], [0, 1200, 1200, 1200, 1200], [5, 70, 333, 400, 777]):
        packed.copy_(offsets(values))
        graph.replay()
        assert all(map(torch.equal, captured, work()))


class Packed(torch.nn.Module):
    def forward(self, q, k, v, of_queries, of_keys=None):
        options = {"cu_seqlens": of_queries, "cu_seqlens_k": of_keys, "causal": "lower_right"}
        return sf.attention(q, k, v, **options)


def assert_like_eager(function, device, m, *values):
    arguments = *heads(device, torch.float32, m, m, 8), *(offsets(each, device) for each in values)
    found = []
    for each in (function, Packed()):
        out = each(*arguments)
        found.append((out, torch.autograd.grad(out.sin().sum(), arguments[:3])))
    torch.testing.assert_close(*found)


def test_an_eager_plan_reads_each_calls_offsets(best_device):
    operands = heads(best_device, torch.float32, 20, 20, 8)
    for values in ([0, 5, 20], [0, 11, 17]):
        check(*operands, cu_seqlens=offsets(values, best_device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_compiled_graph_serves_any_packing(best_device):
    torch.compiler.reset()
    compiled = torch.compile(Packed(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_eager(compiled, best_device, 20, [0, 5, 20])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, best_device, 31, [0, 1, 9, 9, 30])


def test_an_exported_program_is_saved_and_serves_any_packing(best_device):
    tokens, count = {1: torch.export.Dim("tokens")}, {0: torch.export.Dim("count")}
    example = heads(best_device, torch.float32, 20, 20, 8)
    example += offsets([0, 5, 20], best_device), offsets([0, 7, 19], best_device)
    shapes = tokens, tokens, tokens, count, count
    file = io.BytesIO()
    torch.export.save(torch.export.export(Packed(), example, dynamic_shapes=shapes), file)
    loaded = torch.export.load(file).module()
    assert_like_eager(loaded, best_device, 31, [0, 1, 9, 30], [2, 4, 20, 31])


@pytest.mark.parametrize("shares_offsets", [False, True])
def test_vmap_is_a_loop_over_samples(best_device, shares_offsets):
    q = randn((3, 2, 20, 8), best_device, grad=False)
    packed = offsets([[0, 5, 20], [0, 11, 17], [3, 3, 9]], best_device)
    if shares_offsets:
        packed = packed[0].expand(3, -1)
    gradient = torch.func.grad(lambda q, packed: Packed()(q, q, q, packed).sin().sum())
    expected = torch.stack([gradient(*each) for each in zip(q, packed, strict=True)])
    mapped = torch.vmap(gradient, (0, None if shares_offsets else 0))
    torch.testing.assert_close(mapped(q, packed[0] if shares_offsets else packed), expected)
