"""softmax_matmul and its gradients, against float64: sizes, layouts, options and special values."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse as sf
from backends import bits, gpu_bytes, normal, reset_peak_gpu_memory, sized
from reference import DTYPES, Reference, kept_by_dropout

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import around, assert_accurate, assert_near, option_sets, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def operands(device, dtype, m, n, d, batch=(2,), v_batch=None):
    v_shape = (*(batch if v_batch is None else v_batch), n, d)
    return randn((*batch, m, n), device, dtype), randn(v_shape, device, dtype, seed=1)


def check(a, v, **options):
    assert_accurate("softmax_matmul", a, v, **options)


def hopper_keys(m):
    """Enough for Hopper's own kernel."""
    return 8 * (2048 // m + 1)


@every_type
def test_rows_around_every_tile_edge(device, dtype):
    for m in [1, 2, 7, *around(16, 64, 128, 192, 256), 520]:
        for n in (72, hopper_keys(m), hopper_keys(m) + 3):
            check(*operands(device, dtype, m, n, 128 if m > 100 else 24))


@every_type
def test_keys_around_every_tile_edge(device, dtype):
    for n in [2, 3, *around(8, 32, 64, 128, 256), 56, 520, 1001, 1600]:
        check(*operands(device, dtype, max(260, 16_384 // n + 1), n, 24, ()))
        check(*operands(device, dtype, 70, n, 24))


@every_type
def test_widths_around_every_tile_edge(device, dtype):
    for d in [1, 2, 3, *around(8, 16, 32, 64, 128, 256, 512), 72, 80, 100, 136, 264, 1032]:
        for m, n in [(130, 72), (256, 72), (257, 75)]:
            check(*operands(device, dtype, m, n, d, ()))


@every_type
@pytest.mark.parametrize(
    ("batch", "m", "n", "d"),
    [
        (3, 1, 40_000, 16),
        (1, 5, 20_001, 7),
        (1, 256, 4096, 256),
        (1, 9000, 16, 8),
        (70, 256, 136, 128),
        (66, 1100, 136, 72),
    ],
)
def test_work_that_is_split_or_takes_turns(device, dtype, batch, m, n, d):
    check(*operands(device, dtype, m, n, d, (sized(device, gpu=batch, cpu=min(batch, 7)),)))


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n"), [((3,), 264, 77), ((), 7300, 4096), ((5,), 3000, 4096)]
)
def test_a_wide_product_in_panels(cuda, dtype, batch, m, n):
    a = torch.randn(*batch, m, n, device="cuda", dtype=dtype)
    v = torch.randn(*batch, n, 1032, device="cuda", dtype=dtype)
    transposed = torch.nn.functional.pad(v.mT, (0, -n % 8)).contiguous()[..., :n].mT
    for values in (v, transposed, v[(0,) * len(batch)]):
        reset_peak_gpu_memory()
        out, state = sf.softmax_matmul(a, values, scale=2.0, return_state=True)
        assert gpu_bytes("peak") - gpu_bytes("current") <= 64 * 2**20
        exact = (2 * a.float()).softmax(-1) @ values.float()
        assert (out - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()
        torch.testing.assert_close(state, sf.softmax_state(a, scale=2.0), rtol=1e-5, atol=0)
        del out


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("batch", "m", "n"), [((3,), 261, 72), ((), 7301, 4096), ((5,), 3000, 2048)]
)
def test_a_wide_products_gradients_in_panels(cuda, dtype, batch, m, n):
    a, v = operands("cuda", dtype, m, n, 200, batch)
    check(a, v)
    check(a, v.detach().mT.contiguous().mT.requires_grad_(), scale=0.5)


@every_type
@pytest.mark.parametrize(("offset", "d"), [(-3000.0, 16), (0.0, 16), (0.0, 128), (6000.0, 64)])
def test_scores_that_jump_from_tile_to_tile(device, dtype, offset, d):
    a, v = (each.detach() for each in operands(device, dtype, 260, 648, d, ()))
    steps = (
        randn((260, 18), device, seed=4, spread=6, grad=False).cumsum(-1).repeat_interleave(36, -1)
    )
    a = (a + steps + offset).to(dtype)
    check(a.requires_grad_(), v.requires_grad_())
    _, state = sf.softmax_matmul(a, v, return_state=True, scale=0.3)
    assert state.max.equal(sf.softmax_state(a, scale=0.3).max)


@every_type
@pytest.mark.parametrize(
    ("m", "n", "d", "spread"), [(300, 256, 512, 10), (300, 30, 512, 2), (2, 2, 8, 3)]
)
def test_gradients_beside_a_heavy_entry(device, dtype, m, n, d, spread):
    if dtype == torch.float64 and m == 2:
        pytest.skip("the reference cancels as much, and has no more digits")
    a, v = operands(device, dtype, m, n, d, ())
    check((spread * a).detach().requires_grad_(), v)


@every_type
@pytest.mark.parametrize("scores", [0.0, torch.nan])
@pytest.mark.parametrize("n", [8, 3000])
def test_upstream_reaches_only_the_values_that_its_row_sees(device, dtype, scores, n):
    a, v = operands(device, dtype, 3, n, 8, ())
    a.detach()[0] = scores
    out = sf.softmax_matmul(a, v, lengths=[0 if scores == 0 else 1, n, n])
    upstream = torch.ones_like(out)
    upstream[0] = torch.nan
    of_a, of_v = torch.autograd.grad(out, (a, v), upstream)
    assert of_v.isnan().any(-1).tolist() == [scores != 0] + [False] * (n - 1)
    assert not of_a[0, 1:].any()


@every_type
@pytest.mark.parametrize(
    ("m", "n", "d"), [(260, 328, 64), (260, 301, 100), (37, 301, 130), (16, 9000, 8)]
)
def test_every_option(device, dtype, m, n, d):
    for options in option_sets(device, dtype, m, n):
        check(*operands(device, dtype, m, n, d), **options)


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "d"),
    [(16, 16, 64), (5, 12, 8), (49, 49, 32), (33, 32, 72), (7, 100, 136), (101, 97, 16)],
)
def test_many_small_matrices(device, dtype, m, n, d):
    check(*operands(device, dtype, m, n, d, (37,)))
    for options in option_sets(device, dtype, m, n):
        check(*operands(device, dtype, m, n, d), **options)


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "d"), [(1, 1031, 128), (3, 700, 40), (8, 2500, 8), (2, 300, 512), (31, 333, 64)]
)
def test_few_rows_of_many_keys(device, dtype, m, n, d):
    a, v = operands(device, dtype, m, n, d)
    for spread in (1, 4):
        check((spread * a).detach().requires_grad_(), v)
    for options in option_sets(device, dtype, m, n):
        check(a, v, **options)


@pytest.mark.parametrize("dtype", TYPES[::2], ids=str)
@pytest.mark.parametrize(("m", "n"), [(2, 900), (65, 65)])
def test_the_gradients_of_small_matrices_take_any_layout(device, dtype, m, n):
    a, v = operands(device, dtype, m, n, 32, (3, 2))
    check(a.detach().mT.contiguous().mT.requires_grad_(), v)
    check(a, v.detach().transpose(0, 2).contiguous().transpose(0, 2).requires_grad_())
    upstream = randn((3, 1, 1, 32), device, dtype, grad=False).mT.expand(3, 2, 32, m).mT
    gradients = [
        torch.autograd.grad(sf.softmax_matmul(a, v), (a, v), each)
        for each in (upstream, upstream.contiguous())
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def masks_with_structure(device, m, n):
    """For scores of shape (2, 3, m, n): blocks that are empty, full and partial, in any layout."""
    row, key = torch.arange(m, device=device)[:, None], torch.arange(n, device=device)
    noise = randn((2, 3, m, n), device, grad=False) > -1
    stripes = (key // 64 + row // 128) % 3
    mixed = (stripes == 0) | ((stripes == 1) & noise[0, 0])
    yield mixed & (row // 128 != 1)
    yield mixed.mT.contiguous().mT
    yield noise[:, :1] & (key <= row)
    yield noise[0] & (key > n - 70)
    yield key < torch.tensor([n - 3, 64], device=device).view(2, 1, 1, 1)
    yield noise[0, :, :, :1]


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize(("m", "n", "d"), [(300, 456, 64), (130, 331, 136), (40, 2312, 24)])
def test_masks_that_empty_and_fill_tiles(best_device, dtype, m, n, d):
    a, v = operands(best_device, dtype, m, n, d, (2, 3))
    for shown in masks_with_structure(best_device, m, n):
        bias = randn(shown.shape[-1], best_device, dtype, grad=False)
        bias[: n // 2] = 0
        check(a, v, mask=shown)
        check(a, v, mask=bias.where(shown, -torch.inf).contiguous(), scale=0.5)
        spoiled = a.detach().clone().masked_fill_(~shown, torch.nan)
        assert sf.softmax_matmul(spoiled, v, mask=shown).equal(sf.softmax_matmul(a, v, mask=shown))
    lengths = torch.tensor([n - 70, 99, 0], device=best_device).view(1, 3, 1)
    shown = next(masks_with_structure(best_device, m, n))
    for mask in (shown, a.detach()[0, 0].where(shown, -torch.inf)):
        check(a, v, mask=mask, dropout=0.2, seed=3, lengths=lengths, scale=-0.7)
        check(a, v, mask=mask, temperature=2.0)
        _, state = sf.softmax_matmul(a, v, mask=mask, scale=0.3, return_state=True)
        assert state.max.equal(sf.softmax_state(a, mask=mask, scale=0.3).max)


@every_type
def test_sums_along_strips_of_keys(cuda, dtype):
    m, n = 1300, 9001
    temperature = (randn((2, m), "cuda", seed=3, grad=False).abs() + 0.5).requires_grad_()
    band = {"causal": "lower_right", "window": (3000, None)}
    for d, options in [(24, band), (136, {})]:
        a, v = operands("cuda", dtype, m, n, d)
        check(a, v, **options)
        check(a, v, temperature=temperature, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("batch", "v_batch"),
    [
        ((3, 2), ()),
        ((), (3, 2)),
        ((3, 1), (1, 2)),
        ((2, 3), (2, 1)),
        ((2, 1, 3, 1, 2), (2, 1, 2, 1)),
    ],
)
def test_batches_broadcast(device, dtype, batch, v_batch):
    for m, options in itertools.product((1, 20, 260), ({}, {"causal": "lower_right"})):
        check(*operands(device, dtype, m, 72, 16, batch, v_batch), **options)


@every_type
def test_transposed_and_sliced_operands(device, dtype):
    def layouts(x):
        def padded(before, after):
            return torch.nn.functional.pad(x, (before, after))[..., before : before + x.shape[-1]]

        yield from (x.mT.contiguous().mT, padded(1, 2), padded(8, 16))
        yield x.transpose(0, 1).contiguous().transpose(0, 1)
        yield x.repeat_interleave(2, -1)[..., ::2]

    a, v = (each.detach() for each in operands(device, dtype, 264, 200, 72))
    for pair in [*((each, v) for each in layouts(a)), *((a, each) for each in layouts(v))]:
        check(*(each.requires_grad_() for each in pair))
    for upstream in layouts(randn((2, 264, 72), device, dtype, grad=False)):
        gradients = [
            torch.autograd.grad(sf.softmax_matmul(a, v), (a, v), each)
            for each in (upstream, upstream.contiguous())
        ]
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


@settings(max_examples=40)
@given(st.data())
def test_any_strides_and_out(backend, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    m, n, d = (data.draw(st.integers(0, limit)) for limit in (70, 150, 40))

    def strided(*shape, dtype=dtype, seed):
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        order = data.draw(st.permutations(range(len(shape))))
        whole = normal([shape[i] * abs(steps[i]) for i in order], dtype, seed=seed)
        return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]

    a, v = strided(2, m, n, seed=0), strided(2, n, d, seed=1)
    out = strided(2, m, d, dtype=data.draw(st.sampled_from(DTYPES)), seed=2)
    backend.call("softmax_matmul", a, v, out=out)
    weights = np.exp(a.astype(np.float64))
    expected = weights / weights.sum(-1, keepdims=True) @ v.astype(np.float64)
    narrowest = min(a.itemsize, out.itemsize)
    tolerance = {2: 0.1, 4: 1e-5, 8: 1e-13}[narrowest]
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=0, atol=tolerance)


def test_gradcheck(best_device):
    def call(a, v, mask, temperature):
        options = {"mask": mask, "temperature": temperature, "softcap": 3.0, "scale": 0.7}
        out, state = sf.softmax_matmul(
            a, v, return_state=True, dropout=0.3, seed=1, causal="lower_right", **options
        )
        return out, state.logsumexp

    a, v = operands(best_device, torch.float64, 3, 5, 2, (2, 1), (3,))
    for mask_shape, rows in [((5,), ()), ((3, 1), (2, 1, 3)), ((3, 1, 5), (1, 3, 1))]:
        mask = randn(mask_shape, best_device, torch.float64, seed=2)
        temperature = (
            1 + randn(rows, best_device, torch.float64, grad=False).abs()
        ).requires_grad_()
        assert torch.autograd.gradcheck(call, (a, v, mask, temperature), fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n"), [(70, 200), (260, 200), (260, 203), (2, 30_000), (3000, 8)])
def test_the_state_is_that_of_the_scores(backend, dtype, m, n):
    a, v = normal((m, n), dtype), normal((n, 8), dtype)
    for options in ({}, {"dropout": 0.5, "seed": 1}):
        _, state = backend.call("softmax_matmul", a, v, return_state=True, **options)
        Reference(a).check("softmax_state", state)


def test_a_slowly_rising_row_keeps_its_accuracy(backend):
    a = np.broadcast_to(np.linspace(0, 3, 2**16, dtype=np.float32), (40, 130, 2**16))
    v = np.linspace(0, 1, 2**16, dtype=np.float32)[:, None]
    out, state = backend.call(
        "softmax_matmul", a[:, : 130 if backend.is_cuda else 2], v, return_state=True
    )
    weights = np.exp(a[0, 0].astype(np.float64) - 3)
    np.testing.assert_allclose(state.sum, weights.sum(), rtol=2e-6)
    np.testing.assert_allclose(out, (weights @ v / weights.sum()).item(), rtol=3e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n", "start"), [(20, 136, 5), (20, 40, 5), (150, 136, 8)])
def test_dropout_has_the_mask_of_softmax(backend, dtype, m, n, start):
    a, v = np.zeros((2, m, n), dtype), np.eye(n, dtype=dtype)
    out = backend.call("softmax_matmul", a, v, dropout=0.3, seed=9, piece=(start, 200))
    np.testing.assert_array_equal(out != 0, kept_by_dropout(a.shape, -1, 0.3, 9, start))
    assert not backend.call("softmax_matmul", a, v, dropout=1.0, seed=9).any()


@pytest.mark.parametrize(
    ("dtype", "m", "n", "d"),
    [
        *((dtype, m, n, 8) for dtype in TYPES for m, n in [(260, 72), (260, 77), (7, 20_000)]),
        *((dtype, 260, 768, 64) for dtype in TYPES[:2]),  # In the inner loop of their own kernel.
    ],
    ids=str,
)
def test_special_rows(device, dtype, m, n, d):
    a, v = (each.detach() for each in operands(device, dtype, m, n, d, ()))
    lowest, highest = torch.finfo(dtype).min, torch.finfo(dtype).max
    a[0, n // 2], a[1, 5], a[2], a[3], a[4] = torch.nan, torch.inf, -torch.inf, lowest, -torch.inf
    a[4, -2], a[5, 3] = 10, highest
    for options in ({}, {"lengths": n}, {"mask": torch.ones(n, dtype=torch.bool, device=device)}):
        out, state = sf.softmax_matmul(a, v, return_state=True, **options)
        expected = sf.softmax(a.double(), **options) @ v.double()
        atol = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(out.double(), expected, rtol=4 * atol, atol=atol, equal_nan=True)
        torch.testing.assert_close(state, sf.softmax_state(a, **options), equal_nan=True)
        torch.testing.assert_close(out[4], v[-2], rtol=atol, atol=0)


@every_type
@pytest.mark.parametrize(
    ("m", "n", "valid"), [(3, 128, 32), (260, 200, 131), (260, 203, 70), (1, 20_000, 9001)]
)
def test_what_is_hidden_never_shows(device, dtype, m, n, valid):
    a, v = (each.detach() for each in operands(device, dtype, m, n, 136))
    lengths = torch.tensor([[valid], [0]], device=device)

    def results(**options):
        leaves = [each.clone().requires_grad_() for each in (a, v)]
        out = sf.softmax_matmul(*leaves, lengths=lengths, **options)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    clean = [results(), results(softcap=9.0)]
    a[..., valid:], v[..., valid:, :], a[1], v[1] = [torch.nan] * 4
    torch.testing.assert_close([results(), results(softcap=9.0)], clean, rtol=0, atol=0)
    out, of_a, of_v = clean[0]
    assert not any(each.any() for each in (out[1], of_a[1], of_a[..., valid:], of_v[:, valid:]))


@every_type
def test_a_row_of_nan_stays_in_its_row_and_its_keys(device, dtype):
    a, v = (each.detach() for each in operands(device, dtype, 264, 264, 8, ()))
    a[4, 2] = torch.nan
    out = sf.softmax_matmul(a.requires_grad_(), v.requires_grad_(), causal=True)
    of_a, of_v = torch.autograd.grad(out.sum(), (a, v))
    assert out.isnan().any(-1).nonzero().tolist() == [[4]]
    assert of_a.isnan().nonzero().tolist() == [[4, key] for key in range(5)]
    assert of_v.isnan().any(-1).nonzero().tolist() == [[key] for key in range(5)]
    assert not of_a[0].any()  # One entry has all of that row's weight.


@every_type
@pytest.mark.parametrize("m", [3, 260])
def test_an_infinite_value_gives_an_infinite_result(device, dtype, m):
    a, v = (each.detach() for each in operands(device, dtype, m, 72, 8, ()))
    v[5, 1], v[6, 2] = torch.inf, -torch.inf
    out = sf.softmax_matmul(a / 4, v)
    assert out[:, 1:3].tolist() == [[torch.inf, -torch.inf]] * m
    assert out[:, 3:].isfinite().all()


@every_type
def test_scores_that_make_the_mean(device, dtype):
    a, v = (
        torch.zeros(72, 72, dtype=dtype, device=device),
        randn((72, 8), device, dtype, grad=False),
    )
    close = {"atol": 4 * torch.finfo(dtype).eps, "rtol": 0}
    means = (v.double().cumsum(0) / torch.arange(1, 73, device=device)[:, None]).to(dtype)
    for scale in (0.0, -1.0):
        out = sf.softmax_matmul(a, v, causal=True, scale=scale)
        torch.testing.assert_close(out, means, atol=close["atol"], rtol=close["atol"])
    lowest = torch.full((72,), torch.finfo(dtype).min, dtype=dtype, device=device)
    torch.testing.assert_close(sf.softmax_matmul(a, v, mask=lowest)[0], means[-1], **close)


def test_accumulators_are_not_16_bit(device):
    a = torch.full((3, 4096), 2.5, dtype=torch.float16, device=device)
    assert (
        sf.softmax_matmul(a, torch.full_like(a[:1], 100).T.expand(4096, 8).contiguous()) == 100
    ).all()
    large = torch.full((64, 64), 133_120.0, dtype=torch.bfloat16, device=device)
    assert sf.softmax_matmul(large, large, scale=133_120.0 * 8).equal(large)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 0, 8), (2, 3, 8, 0)])
def test_empty_operands(device, dtype, shape):
    batch, m, n, d = shape
    a, v = operands(device, dtype, m, n, d, (batch,), ())
    mask = randn((1,), device, dtype)
    out, state = sf.softmax_matmul(a, v, return_state=True, mask=mask)
    assert out.shape == (batch, m, d)
    assert not out.any()
    torch.testing.assert_close(state, sf.softmax_state(a, mask=mask))
    gradients = torch.autograd.grad(out.sum(), (a, v, mask))
    assert [each.shape for each in gradients] == [a.shape, v.shape, (1,)]
    assert not any(each.any() for each in gradients)
    assert not sf.softmax_matmul(a, v).any()


def test_a_batch_beyond_a_grid_axis(device):
    a, v = operands(device, torch.bfloat16, 2, 8, 8, (70_000,))
    check(a, v)
    halves = [sf.softmax_matmul(*pair) for pair in zip(a.chunk(2), v.chunk(2), strict=True)]
    assert sf.softmax_matmul(a, v).equal(torch.cat(halves))


@pytest.mark.parametrize(("m", "d"), [(70, 40), (260, 40), (260, 100)])
def test_tf32_is_only_on_request(device, m, d):
    a, v = operands(device, torch.float32, m, 300, d)
    exact = unfused.softmax_matmul(a.double(), v.double())
    errors = [(sf.softmax_matmul(a, v, tf32=each) - exact).norm() / exact.norm() for each in (0, 1)]
    assert errors[0] < 1e-6
    assert errors[1] < 1e-3
    assert (errors[1] > 1e-5) == (device.type == "cuda")


def test_options_that_need_float64_arithmetic(device):
    a, v = operands(device, torch.bfloat16, 20, 100, 24)
    check(a, v, mask=randn((100,), device, torch.float64))
    torch.testing.assert_close(
        sf.softmax_matmul(a, v, scale=2.0**100, temperature=2.0**100),
        sf.softmax_matmul(a, v),
        atol=0.03,
        rtol=0.02,
    )


@pytest.mark.parametrize("shape", [(300, 600, 40), (1, 70_000, 8), (5000, 20, 8)])
def test_the_same_bits_again_and_at_any_thread_count(device, shape):
    a, v = operands(
        device, torch.bfloat16 if device.type == "cuda" else torch.float32, *shape, (2,), ()
    )
    mask = randn(shape[1], device)
    found = set()
    for threads in (1, 2, 5):
        sf.set_num_threads(threads)
        outs = sf.softmax_matmul(a, v), sf.softmax_matmul(a, v, mask=mask)
        gradients = torch.autograd.grad(sum(each.square().sum() for each in outs), (a, v, mask))
        found.add(bits(tuple(each.detach().float().cpu().numpy() for each in (*outs, *gradients))))
    assert len(found) == 1


def test_out_may_not_be_an_operand_under_compile():
    compiled = torch.compile(lambda a, v: sf.softmax_matmul(a, v, out=v), backend="aot_eager")
    with pytest.raises(ValueError, match="out overlaps v"):
        compiled(torch.zeros(4, 4), torch.zeros(4, 4))


def test_lists_are_float64():
    out = sf.softmax_matmul([[0, np.log(3)]], [[4, 0], [0, 4]])
    assert out.dtype == np.float64
    np.testing.assert_allclose(out, [[1, 3]])


A, V = np.zeros((2, 3, 4), np.float32), np.zeros((2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A[0, 0, 0], V), {}, ValueError, r"a has shape \(\); expected \(\.\.\., m, n\)"),
        ((A, V[0, 0, 0]), {}, ValueError, r"v has shape \(\); expected \(\.\.\., 4, d\)"),
        ((A, V[:, :3]), {}, ValueError, r"v has shape \(2, 3, 4\); expected \(\.\.\., 4, d\)"),
        ((A, np.zeros((3, 4, 1), np.float32)), {}, ValueError, "leading axes that broadcast"),
        ((A, V.astype(np.float16)), {}, TypeError, "v has type float16; expected float32"),
        ((A, torch.zeros(4, 4)), {}, TypeError, "v is of type torch.Tensor"),
        ((torch.zeros(1, 1), [[1.0]]), {}, TypeError, "v is of type list"),
        ((A, V), {"out": A}, ValueError, "out overlaps a"),
        ((A, V), {"out": V[:, :3]}, ValueError, "out overlaps v"),
        ((A, V), {"out": V.copy()}, ValueError, r"out has shape \(2, 4, 4\); expected \(2, 3, 4\)"),
        ((A, V), {"mask": np.ones((5, 2, 3, 4), bool)}, ValueError, "mask has shape"),
        ((A, V), {"lengths": [1, 2]}, ValueError, r"lengths has shape \(2,\); expected \(2, 3\)"),
        ((A, V), {"causal": True}, ValueError, "upper_left"),
        ((A, V), {"dropout": 0.1}, ValueError, "there is no seed"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=f"softmax_matmul: .*{message}"):
        sf.softmax_matmul(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("special", ["none", "hidden", "empty", "nan", "inf", "upstream"])
@pytest.mark.parametrize("sizes", [(19, 17, 5), (200, 256, 33), (9, 300, 70)], ids=str)
def test_the_cpus_one_mainloop_for_both_gradients_matches_its_two(cpu, dtype, special, sizes):
    m, n, width = sizes
    a, v = randn((2, m, n), "cpu", dtype), randn((n, width), "cpu", dtype, seed=1)
    upstream = randn((2, m, width), "cpu", dtype, seed=2, grad=False)
    with torch.no_grad():
        a[0, 1, 3] = 90  # One entry has all of the weight.
        if special == "upstream":
            upstream[1, 4, 0] = torch.inf
        elif special == "empty":
            a[1, 4] = -torch.inf
        elif special != "none":
            a[1, 4, 1::2] = -torch.inf
            a[1, 4, 1] = {"hidden": -torch.inf, "nan": torch.nan, "inf": torch.inf}[special]

    def gradients(**options):
        return torch.autograd.grad(sf.softmax_matmul(a, v, scale=0.5, **options), (a, v), upstream)

    # An array of temperatures takes the general form, and changes no score.
    for found, expected in zip(gradients(), gradients(temperature=torch.ones(2, m)), strict=True):
        assert torch.equal(found.isfinite(), expected.isfinite())
        assert_near([found[found.isfinite()]], [expected[expected.isfinite()]])
