"""attention and its gradients, against float64: sizes, heads, layouts and options."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse as sf
from backends import normal, sized
from reference import DTYPES, kept_by_dropout

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import around, assert_accurate, heads, option_sets, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def check(q, k, v, **options):
    assert_accurate("attention", q, k, v, **options)


@every_type
def test_queries_around_every_tile_edge(device, dtype):
    for m in [1, 2, 7, *around(8, 16, 24, 32, 64, 96, 128, 192, 384)]:
        check(*heads(device, dtype, m, 136, 24))
        check(*heads(device, dtype, m, 300, 128), causal="lower_right")


@pytest.mark.parametrize("size", [193, 200, 256])
def test_sizes_that_a_library_adds_up_in_halves(device, size):
    for seed in range(100, 130, 3):
        q, k, v = (randn((1, 1, 128, size), device, seed=seed + i, spread=3) for i in range(3))
        check(q, k, v)


@every_type
def test_keys_around_every_tile_edge(device, dtype):
    for n in [2, 3, *around(16, 32, 64, 128, 256, 512), 1001]:
        check(*heads(device, dtype, 140, n, 64))
        check(*heads(device, dtype, 140, n, 72), causal="upper_left")


@every_type
def test_head_sizes(device, dtype):
    sizes = [1, 3, 8, *around(16, 32, 64, 128, 256), 80, 96, 192, 320]
    for size, width in [*zip(sizes, sizes, strict=True), (192, 128), (8, 256), (72, 5), (16, 520)]:
        check(*heads(device, dtype, 130, 200, size, width))


@every_type
@pytest.mark.parametrize(
    ("count", "key_count", "m", "n", "size"),
    [
        (4, 4, 1, 20_000, 128),
        (8, 2, 1, 20_001, 64),
        (6, 1, 3, 9000, 256),
        (1, 1, 9000, 72, 16),
        (1, 1, 256, 6000, 64),
        (150, 50, 136, 136, 16),
    ],
)
def test_work_that_is_split_or_takes_turns(device, dtype, count, key_count, m, n, size):
    n = sized(device, gpu=n, cpu=min(n, 5001))
    operands = heads(device, dtype, m, n, size, None, (count,), (key_count,))
    check(*operands)
    check(*operands, causal="lower_right", window=(n // 2, None))


@every_type
@pytest.mark.parametrize(("m", "n", "size"), [(260, 328, 64), (140, 301, 128), (37, 301, 136)])
def test_every_option(device, dtype, m, n, size):
    for options in option_sets(device, dtype, m, n):
        check(*heads(device, dtype, m, n, size, None, (2,), (1,)), **options)


@every_type
def test_sinks_with_every_option(device, dtype):
    sinks = (randn(2, device, seed=9, grad=False) + 5).requires_grad_()
    for options in [{}, *option_sets(device, dtype, 140, 200)]:
        check(*heads(device, dtype, 140, 200, 32), sinks=sinks.detach(), **options)
    count = sized(device, gpu=24, cpu=6)
    for m, n in [(70, 100), (1, sized(device, gpu=9000, cpu=5001))]:
        operands = heads(device, dtype, m, n, 32, None, (3, count), (3, count // 6))
        check(*operands, sinks=(randn(count, device, dtype, seed=9) + 5), causal="lower_right")


@two_types
@pytest.mark.parametrize("n", [256, 203])
def test_boolean_masks_of_any_layout(device, dtype, n):
    def keep(*shape):
        return randn(shape, device, seed=2, grad=False) > 0

    any_byte = (keep(140, n) * torch.arange(1, n + 1, device=device).clamp_max(255)).byte()
    masks = [keep(n), keep(4, 1, n), keep(2, 4, 140, n), keep(140, n + 9)[:, 7:-2], keep(n, 140).T]
    for size, mask in itertools.product(sized(device, gpu=(64, 256), cpu=(64,)), masks):
        check(*heads(device, dtype, 140, n, size, None, (2, 4), (2, 2)), mask=mask, softcap=20.0)
    operands = heads(device, dtype, 140, n, 128)
    results = [sf.attention(*operands, mask=each) for each in (any_byte.view(bool), any_byte != 0)]
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize(("n", "size"), [(512, 64), (403, 128), (290, 40), (300, 256)])
def test_masks_that_hide_whole_tiles(device, dtype, n, size):
    count = sized(device, gpu=4, cpu=1)
    operands = heads(device, dtype, n, n, size, None, (2, count), (2, max(count // 2, 1)))
    queries, keys = torch.arange(n, device=device)[:, None], torch.arange(n, device=device)
    padded = (keys <= queries) & (keys >= torch.tensor([0, 150], device=device).view(2, 1, 1, 1))
    packed = queries // 140 == keys // 140
    for keep in (padded, packed, keys < 200):
        check(*operands, mask=keep)
        check(*operands, mask=keep, softcap=3.0, dropout=0.2, seed=3, piece=(8, n + 8))
    for hidden, kind in [(-torch.inf, dtype), (torch.finfo(dtype).min, torch.float32)]:
        added = randn((n, n), device, kind, seed=2, grad=False).where(packed, hidden)
        check(*operands, mask=added, dropout=0.1, seed=4)


@every_type
def test_the_result_and_gradients_follow_swapped_heads(device, dtype):
    operands = heads(device, dtype, 4, 4, 16, None, (2, 70))
    q, k, v = (each.transpose(1, 2) for each in operands)
    check(q, k, v, causal=True)
    out = sf.attention(q, k, v)
    for each in (out, *torch.autograd.grad(out, (q, k, v), out)):
        assert each.transpose(1, 2).is_contiguous()


@two_types
def test_a_length_for_each_query(device, dtype):
    lengths = torch.randint(330, (2, 200), generator=torch.Generator().manual_seed(0)).to(device)
    for options in ({}, {"causal": "lower_right"}):
        check(*heads(device, dtype, 200, 300, 64), lengths=lengths, **options)


@pytest.mark.parametrize("size", [8, 72, 136])
def test_many_tiles_of_which_some_see_nothing(device, size):
    count = sized(device, gpu=100, cpu=9)
    lengths = torch.arange(count, device=device).remainder(7).sub(2).clamp_min(0)[:, None] * 70
    operands = heads(device, torch.bfloat16, 260, 280, size, 8, (count,), (count,))
    check(*operands, lengths=lengths)
    check(*operands, causal="upper_left", window=(20, 0))


@two_types
@pytest.mark.parametrize(
    ("of_q", "of_k", "of_v"),
    [
        ((), (), ()),
        ((2, 6), (2, 2), (2, 2)),
        ((2, 6), (3,), (3,)),
        ((2, 6), (2, 1), (2, 3)),
        ((6,), (2, 3), (1, 3)),
        ((2, 1), (2, 3), (2, 3)),
        ((2, 1, 3, 4), (2, 1, 2), ()),
    ],
)
def test_heads_share_keys_and_batches_broadcast(device, dtype, of_q, of_k, of_v):
    for m, options in itertools.product((1, 20, 140), ({}, {"causal": "lower_right"})):
        q, k, _ = heads(device, dtype, m, 72, 16, None, of_q, of_k)
        check(q, k, randn((*of_v, 72, 24), device, dtype, seed=1), **options)


@every_type
def test_transposed_and_sliced_operands(device, dtype):
    def layouts(x):
        def padded(before, after):
            return torch.nn.functional.pad(x, (before, after))[..., before : before + x.shape[-1]]

        yield from (x.mT.contiguous().mT, padded(1, 2), padded(8, 16 + -x.shape[-1] % 8))
        yield x.transpose(1, 2).contiguous().transpose(1, 2)
        yield x.repeat_interleave(2, -1)[..., ::2]

    operands = [each.detach() for each in heads(device, dtype, 136, 200, 36, 40, (2, 4), (2, 2))]
    for laid_out in zip(*map(layouts, operands), strict=True):
        check(*(each.requires_grad_() for each in laid_out), lengths=131)
    q, k, v = heads(device, dtype, 136, 200, 40, 40, (2, 4), (2, 2))
    out = sf.attention(q, k, v)
    for upstream in layouts(randn(out.shape, device, dtype, grad=False)):
        own, expected = (
            torch.autograd.grad(out, (q, k, v), each, retain_graph=True)
            for each in (upstream, upstream.contiguous())
        )
        for pair in zip(own, expected, strict=True):
            assert torch.dist(*pair) <= 2 * torch.finfo(dtype).eps * pair[1].norm()


@settings(max_examples=30)
@given(st.data())
def test_any_strides_and_out(backend, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    m, n, size, width = (data.draw(st.integers(0, limit)) for limit in (70, 150, 20, 40))

    def strided(*shape, dtype=dtype, seed):
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        order = data.draw(st.permutations(range(len(shape))))
        whole = normal([shape[i] * abs(steps[i]) for i in order], dtype, seed=seed)
        return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]

    q, k, v = strided(2, m, size, seed=0), strided(1, n, size, seed=1), strided(2, n, width, seed=3)
    out = strided(2, m, width, dtype=data.draw(st.sampled_from(DTYPES)), seed=2)
    backend.call("attention", q, k, v, scale=0.02, out=out)
    weights = np.exp(0.02 * q.astype(np.float64) @ k.astype(np.float64).mT)
    expected = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)
    tolerance = {2: 0.1, 4: 1e-5, 8: 1e-13}[min(q.itemsize, out.itemsize)]
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=0, atol=tolerance)


@two_types
@pytest.mark.parametrize("wanted", ["q", "k", "v", "qv"])
def test_only_some_gradients(device, dtype, wanted):
    operands = zip("qkv", heads(device, dtype, 200, 200, 64), strict=True)
    check(*(each.requires_grad_(name in wanted) for name, each in operands), causal=True)


# Far from 0, a float64 reference cancels as badly as a float64 result, and so cannot judge it.
@pytest.mark.parametrize(
    ("dtype", "offset"),
    [*itertools.product(TYPES, [0.0, 200.0]), *itertools.product(TYPES[:-1], [-3000.0])],
    ids=str,
)
def test_scores_that_jump_from_tile_to_tile(device, dtype, offset):
    q, k, v = (each.detach() for each in heads(device, dtype, 260, 648, 16, None, ()))
    steps = randn(18, device, seed=4, spread=6, grad=False).cumsum(-1).repeat_interleave(36)
    q[:, :2], k[:, 0], k[:, 1] = 4, steps, offset
    check(*(each.requires_grad_() for each in (q, k, v)))


@every_type
@pytest.mark.parametrize(("m", "n", "spread"), [(300, 256, 5), (300, 30, 3), (20, 200, 5)])
def test_gradients_beside_a_heavy_entry(device, dtype, m, n, spread):
    q, k, v = heads(device, dtype, m, n, 16, 128, ())
    check((spread * q).detach().requires_grad_(), k, v)


def test_gradcheck(best_device):
    def call(q, k, v, sinks, mask, temperature):
        options = {"mask": mask, "temperature": temperature, "softcap": 3.0, "sinks": sinks}
        out, state = sf.attention(
            q, k, v, return_state=True, dropout=0.3, seed=1, causal="lower_right", **options
        )
        return out, state.logsumexp

    operands = heads(best_device, torch.float64, 3, 5, 2, 3, (2, 4), (2,))
    sinks = randn(4, best_device, torch.float64, seed=9)
    for mask_shape, rows in [((5,), ()), ((3, 1), (2, 1, 3)), ((4, 1, 5), (1, 4, 1))]:
        mask = randn(mask_shape, best_device, torch.float64, seed=2)
        warmth = randn(rows, best_device, torch.float64, grad=False).abs()
        for own in (sinks, None):
            inputs = (*operands, own, mask, (1 + warmth).requires_grad_())
            assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@every_type
def test_pieces_of_the_keys_merge(device, dtype):
    def in_pieces(q, k, v, sinks, **options):
        parts = [
            sf.attention(
                q,
                k[..., first:last, :],
                v[..., first:last, :],
                sinks=None if first else sinks,
                piece=(first, 400),
                return_state=True,
                **options,
            )
            for first, last in itertools.pairwise([0, 136, 136, 400])
        ]
        return sf.merge_outputs(parts)[0]

    operands = heads(device, dtype, 400, 400, 64)
    check(*operands, ours=in_pieces, sinks=randn(2, device, grad=False), causal=True)


@every_type
@pytest.mark.parametrize(("m", "n"), [(140, 200), (2, 20_000)])
def test_the_state_is_that_of_the_scores(device, dtype, m, n):
    q, k, v = (each.detach() for each in heads(device, dtype, m, n, 64))
    expected = sf.softmax_state(q.double() @ k.double().mT, scale=0.125)
    for options in ({}, {"dropout": 0.5, "seed": 1}):
        _, state = sf.attention(q, k, v, return_state=True, **options)
        assert state.max.dtype == torch.promote_types(dtype, torch.float32)
        tolerance = 32 * torch.finfo(state.max.dtype).eps
        torch.testing.assert_close(state.max.double(), expected.max, rtol=tolerance, atol=0)
        torch.testing.assert_close(
            state.logsumexp.double(), expected.logsumexp, rtol=tolerance, atol=0
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_has_the_mask_of_softmax(backend, dtype):
    q, k, v = np.zeros((2, 20, 8), dtype), np.zeros((136, 8), dtype), np.eye(136, dtype=dtype)
    out = backend.call("attention", q, k, v, dropout=0.3, seed=9, piece=(5, 200))
    np.testing.assert_array_equal(out != 0, kept_by_dropout((2, 20, 136), -1, 0.3, 9, 5))


@pytest.mark.parametrize("m", [12, 140])
def test_tf32_is_only_on_request(device, m):
    q, k, v = heads(device, torch.float32, m, 300, 40)
    exact = unfused.attention(q.double(), k.double(), v.double())
    errors = [(sf.attention(q, k, v, tf32=each) - exact).norm() / exact.norm() for each in (0, 1)]
    assert errors[0] < 1e-6
    assert errors[1] < 2e-3
    if m == 12 or device.type == "cpu":  # Hopper's kernel for many queries is always exact.
        assert (errors[1] > 1e-5) == (device.type == "cuda")


def test_options_that_need_float64_arithmetic(device):
    check(*heads(device, torch.bfloat16, 20, 100, 24), mask=randn(100, device, torch.float64))
