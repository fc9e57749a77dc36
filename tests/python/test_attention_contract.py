"""attention's special values, what is hidden, repeatability, errors, and PyTorch's modes."""

import numpy as np
import pytest

import softfuse as sf
from backends import bits, gpu_bytes, reset_peak_gpu_memory

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import assert_accurate, assert_near, heads, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def plain(*arguments):
    return [each.detach() for each in heads(*arguments)]


def with_gradients(operands, upstream=None, **options):
    leaves = [each.clone().requires_grad_() for each in operands]
    out = sf.attention(*leaves, **options)
    return out, *torch.autograd.grad(out, leaves, out.detach() if upstream is None else upstream)


def rows_of_nan(array):
    return array.isnan().any(-1).nonzero().flatten().tolist()


@every_type
@pytest.mark.parametrize(("m", "n", "valid"), [(3, 128, 32), (260, 400, 131), (1, 20_000, 9001)])
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}, {"causal": "lower_right"}], ids=str)
def test_what_is_hidden_never_shows(device, dtype, m, n, valid, options):
    q, k, v = operands = plain(device, dtype, m, n, 72)
    options = options | {"lengths": torch.tensor([[valid], [0]], device=device)}
    clean = with_gradients(operands, **options)
    k[:, valid:], v[:, valid:], q[1], k[1], v[1] = [torch.nan] * 5
    torch.testing.assert_close(with_gradients(operands, **options), clean, rtol=0, atol=0)
    out, of_q, of_k, of_v = clean
    assert not any(each.any() for each in (out[1], of_q[1], of_k[:, valid:], of_v[:, valid:]))


@every_type
@pytest.mark.parametrize("sinks", [None, [1.0, 2.0]])
def test_a_query_that_sees_nothing_may_hold_anything(device, dtype, sinks):
    keep = torch.ones(200, 136, dtype=torch.bool, device=device)
    keep[:64] = False
    for options in ({"causal": "lower_right"}, {"mask": keep}):
        operands = plain(device, dtype, 200, 136, 64)
        upstream = torch.ones_like(operands[0])
        clean = with_gradients(operands, upstream, sinks=sinks, **options)
        operands[0][:, :64], upstream[:, :64] = torch.nan, torch.nan
        found = with_gradients(operands, upstream, sinks=sinks, **options)
        torch.testing.assert_close(found, clean, rtol=0, atol=0)
        assert not any(each[:, :64].any() for each in clean[:2])
        _, state = sf.attention(*operands, sinks=sinks, return_state=True, **options)
        assert state.max[:, 0].tolist() == (sinks or [-np.inf] * 2)
        assert state.sum[:, 0].tolist() == [1 if sinks else 0] * 2


@every_type
def test_a_sink_alone_in_its_row_has_only_its_states_gradient(device, dtype):
    sinks = randn(2, device)
    out, state = sf.attention(
        *plain(device, dtype, 3, 72, 8), sinks=sinks, lengths=0, return_state=True
    )
    upstream = torch.full_like(out, torch.nan), torch.ones_like(state.sum)
    assert torch.autograd.grad((out, state.logsumexp), sinks, upstream)[0].tolist() == [3, 3]


@every_type
def test_a_query_of_nan_stays_in_its_row_and_its_keys(device, dtype):
    operands = plain(device, dtype, 264, 264, 8, None, ())
    operands[0][4] = torch.nan
    assert rows_of_nan(sf.attention(*operands)) == [4]
    out, of_q, of_k, of_v = with_gradients(operands, causal=True)
    assert rows_of_nan(out) == rows_of_nan(of_q) == [4]
    assert rows_of_nan(of_k) == rows_of_nan(of_v) == list(range(5))


@every_type
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 5.0}, {"softcap": 5.0, "temperature": 3.0}], ids=str
)
@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_an_infinite_query_spares_the_keys_that_it_does_not_see(device, dtype, options, infinity):
    operands = plain(device, dtype, 264, 264, 8, None, ())
    expected = with_gradients(operands, causal=True, **options)
    operands[0][20, 3] = infinity
    found = with_gradients(operands, causal=True, **options)
    assert_near([each[21:] for each in found], [each[21:] for each in expected])


@every_type
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
def test_infinite_scores(device, dtype, options):
    q, k, v = plain(device, dtype, 3, 200, 8, None, ())
    q[:, 0], k[:150, 0] = torch.tensor([1, -1, 1]), -torch.inf
    out, state = sf.attention(q, k, v, return_state=True, **options)
    expected = sf.attention(q, k[150:], v[150:], **options)
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(out[::2], expected[::2], rtol=tolerance, atol=tolerance)
    assert state.max[1] == options.get("softcap", np.inf)
    assert rows_of_nan(out) == ([] if options else [1])
    assert rows_of_nan(sf.attention(q[:1], k[:150], v[:150], **options)) == [0]
    assert not sf.attention(q[:1], k[:150], v[:150], lengths=150, **options).any()


@every_type
def test_special_sinks(device, dtype):
    operands = plain(device, dtype, 70, 72, 8, None, (4,))
    out = sf.attention(*operands, sinks=[-np.inf, np.inf, np.nan, 1e30])
    assert out[0].equal(sf.attention(*operands)[0])
    assert out[1:3].isnan().all()
    assert not out[3].any()


@every_type
def test_scores_that_make_the_mean(device, dtype):
    q, k, v = plain(device, dtype, 72, 72, 8, None, ())
    close = dict.fromkeys(("atol", "rtol"), 4 * torch.finfo(dtype).eps)
    means = (v.double().cumsum(0) / torch.arange(1, 73, device=device)[:, None]).to(dtype)
    torch.testing.assert_close(sf.attention(q, k, v, causal=True, scale=0), means, **close)
    torch.testing.assert_close(sf.attention(0 * q, k, v, causal=True, scale=-1), means, **close)
    lowest = torch.full((72,), torch.finfo(dtype).min, dtype=dtype, device=device)
    torch.testing.assert_close(sf.attention(0 * q, k, v, mask=lowest)[0], means[-1], **close)


@pytest.mark.parametrize("size", [64, 80, 256])
@pytest.mark.parametrize("n", [64, 256])
def test_huge_scores(device, size, n):
    large = torch.full((2, n, size), 133_120.0, dtype=torch.bfloat16, device=device)
    out, _, _, of_v = with_gradients([large] * 3, torch.ones_like(large))
    assert out.equal(large)
    assert (of_v == 1).all()


@every_type
@pytest.mark.parametrize(("m", "size"), [(1, 64), (3, 72), (8, 64), (20, 256), (200, 128)])
def test_both_passes_make_huge_scores_alike(device, dtype, m, size):
    """One key has all of a row's weight, and a score's last bit would overflow its exponential."""
    q, k, v = plain(device, dtype, m, 200, size, None, (4,), (1,))
    q, k = 5000 * q, 5000 * k
    v = v.half().to(dtype)  # A GPU's float32 product keeps 22 bits of an operand.
    best = (q.double() @ k.double().mT).argmax(-1)
    counts = torch.bincount(best.flatten(), minlength=200).to(dtype)
    mask = torch.ones(200, dtype=torch.bool, device=device)
    added = randn(200, device, dtype)  # Its gradient takes another mainloop.
    for options in ({}, {"mask": mask}, {"mask": added}, {"batch_invariant": True}):
        out, of_q, of_k, of_v = with_gradients([q, k, v], torch.ones_like(q), **options)
        assert out.equal(v[0, best])
        assert of_v[0].equal(counts[:, None].expand(-1, size))
        assert not of_q.any()
        assert not of_k.any()


def test_accumulators_are_not_16_bit(device):
    q, k = (torch.ones(rows, 8, dtype=torch.float16, device=device) for rows in (3, 4096))
    assert (sf.attention(q, k, 100 * k) == 100).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("empty", range(6))
def test_empty_operands(device, dtype, empty):
    batch, count, m, n, size, width = (
        0 if axis == empty else each for axis, each in enumerate((2, 4, 3, 72, 8, 16))
    )
    operands = heads(device, dtype, m, n, size, width, (batch, count), (count // 2,))
    sinks = randn(count, device, dtype)
    out, state = sf.attention(*operands, return_state=True)
    assert out.shape == (batch, count, m, width)
    if size == 0:
        assert_accurate("attention", *operands)
        return
    assert not out.any()
    assert (state.logsumexp == -torch.inf).all() or n > 0
    leaves = (*operands, sinks)
    gradients = torch.autograd.grad(sf.attention(*operands, sinks=sinks).sum(), leaves)
    assert [each.shape for each in gradients] == [each.shape for each in leaves]
    assert not any(each.any() for each in gradients)


def test_a_batch_beyond_a_grid_axis(device):
    operands = heads(device, torch.bfloat16, 2, 8, 8, None, (70_000,))
    assert_accurate("attention", *operands)
    halves = zip(*(each.chunk(2) for each in operands), strict=True)
    assert sf.attention(*operands).equal(torch.cat([sf.attention(*each) for each in halves]))


@pytest.mark.parametrize("shape", [(300, 600, 64), (1, 30_000, 8), (3000, 72, 8)])
def test_the_same_bits_again_and_at_any_thread_count(device, shape):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    operands = heads(device, dtype, *shape, None, (4,), (2,))
    mask, sinks = randn(shape[1], device), randn(4, device)
    found = set()
    for threads in (1, 2, 5):
        sf.set_num_threads(threads)
        outs = sf.attention(*operands), sf.attention(*operands, mask=mask, sinks=sinks)
        loss = sum(each.square().sum() for each in outs)
        gradients = torch.autograd.grad(loss, (*operands, mask, sinks))
        found.add(bits(tuple(each.detach().float().cpu().numpy() for each in (*outs, *gradients))))
    assert len(found) == 1


@every_type
def test_a_thread_with_whole_heads_gives_the_bits_of_many_threads(cpu, dtype):
    """One thread takes a key head in five products, and five threads share its tiles."""
    q, k, v = heads("cpu", dtype, 200, 300, 24, 40, (2, 2), (2, 1))
    hidden = k.detach().clone()
    hidden[1, :, 70:] = torch.nan
    for keys, options in [
        *((k, each) for each in unfused.option_sets("cpu", dtype, 200, 300)),
        (hidden.requires_grad_(), {"lengths": torch.tensor([[[300]], [[70]]])}),
    ]:
        for name in {"lengths", "temperature"} & options.keys():
            if torch.is_tensor(options[name]) and options[name].ndim == 2:
                options[name] = options[name][None]
        given = [q, keys, v, *options.values()]
        leaves = [each for each in given if torch.is_tensor(each) and each.requires_grad]
        found = []
        for threads in (1, 5):
            sf.set_num_threads(threads)
            out = sf.attention(q, keys, v, **options)
            found.append(torch.autograd.grad(out.square().sum(), leaves))
        torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.huge
def test_a_long_sequence_needs_little_memory(cuda):
    n = 131_072
    q, k, v = (
        torch.randn(1, 8, n, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(3)
    )
    reset_peak_gpu_memory()
    out = sf.attention(q, k, v, causal=True)
    assert gpu_bytes("peak") - gpu_bytes("current") < 64 * 2**20
    of_q, *_others = torch.autograd.grad(out, (q, k, v), v.detach())
    float32_accumulator = 4 * q.numel()
    assert gpu_bytes("peak") - gpu_bytes("current") < float32_accumulator + 64 * 2**20
    for head, row in [(0, 1), (1, 127), (3, 70_001), (7, n - 1)]:
        query = q[0, head, row : row + 1].detach().double().requires_grad_()
        exact = unfused.attention(query, *(each[0, head, : row + 1].double() for each in (k, v)))
        [gradient] = torch.autograd.grad(exact, query, v[0, head, row : row + 1].double())
        for own, expected in ((out, exact), (of_q, gradient)):
            assert (own[0, head, row] - expected).norm() < 2**-6 * expected.norm()


def test_autocast_follows_pytorch(best_device):
    q, k, v = heads(best_device, torch.float32, 20, 72, 16)
    with torch.autocast(best_device.type, torch.bfloat16):
        out = sf.attention(q, k.bfloat16(), v)
        assert out.dtype == torch.nn.functional.scaled_dot_product_attention(q, k, v).dtype
        assert sf.attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert out.equal(sf.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert {each.dtype for each in torch.autograd.grad(out.sum(), (q, k, v))} == {torch.float32}


def test_vmap_with_shared_keys(best_device):
    q, k, v = plain(best_device, torch.float64, 5, 7, 4, None, (3, 4), (2,))
    gradients = torch.func.grad(lambda *each: sf.attention(*each).sin().sum(), (0, 1, 2))
    expected = [torch.stack(each) for each in zip(*(gradients(x, k, v) for x in q), strict=True)]
    torch.testing.assert_close(list(torch.vmap(gradients, (0, None, None))(q, k, v)), expected)


def test_lists_are_float64():
    out = sf.attention([[1]], [[0], [np.log(3)]], [[4, 0], [0, 4]], sinks=[np.log(4)])
    assert out.dtype == np.float64
    np.testing.assert_allclose(out, [[0.5, 1.5]])


Q, K = np.zeros((2, 6, 3, 4), np.float32), np.zeros((2, 2, 5, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Q[0, 0, 0], K, K), {}, ValueError, r"q has shape \(4,\); expected \(\.\.\., heads"),
        ((Q, K[..., :3], K), {}, ValueError, r"k has shape \(2, 2, 5, 3\); expected .*keys, 4\)"),
        ((Q, K, K[:, :, :4]), {}, ValueError, r"v has shape \(2, 2, 4, 4\); expected .*, 5, value"),
        ((Q[:, :5], K, K), {}, ValueError, "a number of heads that divides"),
        ((np.tile(Q, (2, 1, 1, 1)), K, K), {}, ValueError, "axes that broadcast with q's"),
        ((Q, K, np.tile(K, (1, 3, 1, 1))), {}, ValueError, "axes that broadcast with k's"),
        ((Q, K.astype(np.float16), K), {}, TypeError, "k has type float16; expected float32"),
        ((Q, K, torch.zeros(5, 4)), {}, TypeError, "v is of type torch.Tensor"),
        ((Q, K, K), {"sinks": [0.0, 1.0]}, ValueError, r"sinks has shape \(2,\); expected \(6,\)"),
        ((Q, K, K), {"scale": np.inf}, ValueError, "scale is inf"),
        ((Q, K, K), {"scale": "1"}, TypeError, "scale is of type str"),
        ((Q, K, K), {"out": Q}, ValueError, "out overlaps q"),
        ((Q, K, K), {"out": K.copy()}, ValueError, r"out has shape .*expected \(2, 6, 3, 4\)"),
        (
            (Q, K, K),
            {"mask": np.ones((2, 3, 5), bool)},
            ValueError,
            r"broadcasts to \(2, 6, 3, 5\)",
        ),
        ((Q, K, K), {"lengths": [1, 2]}, ValueError, r"lengths has shape \(2,\); .*\(2, 6, 3\)"),
        ((Q, K, K), {"causal": True}, ValueError, "upper_left"),
        ((Q, K, K), {"dropout": 0.1}, ValueError, "there is no seed"),
        ((Q, K, K), {"is_causal": True}, TypeError, "unknown argument 'is_causal'"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=f"attention: .*{message}"):
        sf.attention(*arguments, **options)
