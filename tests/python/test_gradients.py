"""Backward passes: gradcheck for every option, accuracy in every kernel, and special rows."""

import itertools

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import assert_accurate, randn  # noqa: E402

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPE = (2, 3, 5)


def option_sets(shape, device, dtype):
    """By name; every floating-point array needs a gradient."""
    *rows, length = shape

    def array(sizes, seed):
        return randn(sizes, device, dtype, seed=seed, spread=1)

    def positive(sizes):
        return (array(sizes, 9).detach().abs() + 0.5).requires_grad_()

    keep = array(shape[1:], 1).detach() > -0.5
    keep[..., 0] = True
    lengths = torch.tensor([[length], [length // 2 + 1]], device=device)
    hiding = array(shape[1:], 2).detach().masked_fill(~keep, -torch.inf).requires_grad_()
    return {
        "plain": {},
        "scale": {"scale": -0.7, "temperature": 1.3},
        "softcap": {"softcap": 2.0, "scale": 1.5},
        "temperatures": {"temperature": positive(rows)},
        "shared temperatures": {"temperature": positive((1, rows[1])), "softcap": 3.0},
        "one temperature": {"temperature": positive(())},
        "boolean mask": {"mask": keep},
        "whole mask": {"mask": array(shape, 3)},
        "shared mask": {"mask": hiding, "temperature": 0.8},
        "class bias": {"mask": array(length, 4)},
        "lengths": {"lengths": lengths},
        "causal": {"causal": "lower_right", "scale": 0.5},
        "everything": {
            "causal": "lower_right",
            "window": (length, None),
            "piece": (3, length + 3),
            "lengths": lengths + 5,
            "mask": array((rows[0], 1, length), 5),
            "temperature": positive((rows[0], 1)),
            "softcap": 4.0,
            "scale": 0.9,
        },
    }


OPTION_NAMES = list(option_sets(SHAPE, "cpu", torch.float64))


def finite(result):
    if isinstance(result, tuple):
        return tuple(finite(each) for each in result if each.requires_grad)
    return torch.where(result.isinf(), 0, result)


def gradcheck(function, x, options, check=torch.autograd.gradcheck):
    names = [name for name, value in options.items() if getattr(value, "requires_grad", False)]

    def of_leaves(x, *leaves):
        return finite(function(x, **options | dict(zip(names, leaves, strict=True))))

    assert check(of_leaves, (x, *[options[name] for name in names]))


def first_class(x):
    return torch.zeros(x.shape[:-1], dtype=torch.int64, device=x.device)


OPERATIONS = {
    "softmax": sf.softmax,
    "dropout": lambda x, **options: sf.softmax(x, dropout=0.4, seed=3, **options),
    "log_softmax": sf.log_softmax,
    "logsumexp": sf.logsumexp,
    "state": lambda x, **options: sf.softmax_state(x, **options).logsumexp,
    "cross_entropy": lambda x, **options: sf.cross_entropy(
        x, first_class(x), dim=-1, label_smoothing=0.2, z_loss=0.1, **options
    ),
    "token_logprobs": lambda x, **options: sf.token_logprobs(
        x, first_class(x), entropy=True, **options
    ),
    "topk": lambda x, **options: sf.softmax_topk(x, 2, **options),
    "topk log": lambda x, **options: sf.softmax_topk(x, 3, log=True, **options),
    "topk renormalize": lambda x, **options: sf.softmax_topk(x, 2, renormalize=True, **options),
    "topk both": lambda x, **options: sf.softmax_topk(x, 2, log=True, renormalize=True, **options),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradcheck_with_every_option(best_device, operation):
    for options in option_sets(SHAPE, best_device, torch.float64).values():
        gradcheck(OPERATIONS[operation], randn(SHAPE, best_device, torch.float64), options)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", OPTION_NAMES)
def test_second_derivatives(best_device, operation, name):
    x, options = (
        randn(SHAPE, best_device, torch.float64),
        option_sets(SHAPE, best_device, torch.float64)[name],
    )
    function = OPERATIONS[operation]
    gradcheck(
        function, x, options, lambda *call: torch.autograd.gradgradcheck(*call, fast_mode=True)
    )


@pytest.mark.parametrize("operation", ["softmax", "log_softmax"])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}, {"causal": "upper_left"}], ids=str)
def test_gradients_flow_through_states_and_their_merge(best_device, operation, options):
    function = getattr(sf, operation)

    def in_pieces(x):
        pieces = [(x[..., a:b], (a, 5)) for a, b in ((0, 1), (1, 3), (3, 5))]
        states = [sf.softmax_state(part, piece=piece, **options) for part, piece in pieces]
        state = sf.merge_states([sf.SoftmaxState(-torch.inf, 0), *states])
        parts = [function(part, state=state, piece=piece, **options) for part, piece in pieces]
        return torch.cat(parts, -1), state.logsumexp

    x = randn(SHAPE, best_device, torch.float64)
    torch.testing.assert_close(in_pieces(x), (function(x, **options), sf.logsumexp(x, **options)))
    gradcheck(in_pieces, x, {})

    def given(x, total):
        state = sf.SoftmaxState(torch.ones_like(total), total)
        return function(x, state=state, **options)

    for shape in ((), (2, 1), (2, 3)):
        total = {
            "total": (randn(shape, best_device, torch.float64).detach().abs() + 9).requires_grad_()
        }
        gradcheck(given, x, total)
        gradcheck(
            given, x, total, lambda *call: torch.autograd.gradgradcheck(*call, fast_mode=True)
        )


@pytest.mark.parametrize("dim", [0, 1, (0, 2), (1, 2), None])
@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp"])
def test_gradcheck_along_any_axes(best_device, operation, dim):
    x = randn((5, 3, 2), best_device, torch.float64).detach().permute(2, 1, 0).requires_grad_()
    for sizes in ((3, 5), (2, 1, 1), (3, 1), ()):
        options = {"mask": randn(sizes, best_device, torch.float64, seed=1), "dim": dim}
        gradcheck(getattr(sf, operation), x, options)


# Around the edges of a lane's vectors, a segment, a block, a cluster and a leaf.
LENGTHS = [2, 17, 128, 197, 1008, 1009, 1024, 1032, 4099, 16_384, 16_392, 50_257, 140_000, 270_001]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
def test_accuracy_at_every_length(device, dtype, length):
    x = randn((37 if length < 300 else 3, length), device, dtype)
    lengths = torch.arange(len(x), device=device) * (length // 2) % length
    for operation in ("softmax", "log_softmax", "logsumexp"):
        assert_accurate(operation, x)
        assert_accurate(operation, x, lengths=lengths, scale=0.5)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("shape", [(2, 40, 33), (2, 5, 1024), (2, 2, 33_001)], ids=str)
def test_accuracy_with_every_option(device, dtype, shape):
    x = randn(shape, device, dtype)
    for options in option_sets(shape, device, dtype).values():
        assert_accurate("softmax", x, dropout=0.2, seed=11, **options)
        assert_accurate("log_softmax", x, **options)
    options = option_sets(shape, device, dtype)["everything"]
    assert_accurate("logsumexp", x, **options)
    assert_accurate("softmax_topk", x, 7, **options)
    assert_accurate("softmax_topk", x, 7, log=True, renormalize=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("length", "k"), [(5, 5), (64, 6), (700, 512), (700, 513), (5000, 9)])
def test_accuracy_of_top_k_without_options(device, dtype, length, k):
    x = randn((5, length), device, dtype, grad=False)
    x[1], x[2, 2:], x[3, 1] = 0, -torch.inf, -torch.inf
    for log, renormalize in itertools.product([False, True], repeat=2):
        rows = x[[0, 1, 4]] if log else x  # A logarithm of 0 has no gradient to compare.
        assert_accurate("softmax_topk", rows.requires_grad_(), k, log=log, renormalize=renormalize)


@pytest.mark.parametrize("shape", [(3, 150, 70), (2, 1500, 33), (40, 5, 2)], ids=str)
def test_accuracy_along_a_strided_axis(device, shape):
    x = randn(shape, device)
    for operation in ("softmax", "log_softmax", "logsumexp"):
        assert_accurate(operation, x, 1)
        assert_accurate(operation, x, 1, mask=randn((shape[1], 1), device, seed=1))


def test_a_mask_and_a_temperature_shared_by_many_rows(device):
    x = randn((20_000, 10), device)
    temperature = torch.tensor(0.7, device=device, requires_grad=True)
    assert_accurate("logsumexp", x, mask=randn(10, device, seed=1), temperature=temperature)


@pytest.mark.parametrize("length", [64, 197, 3001])
def test_sliced_and_broadcast_arrays(device, length):
    x = randn((4, length + 3), device, torch.bfloat16)
    upstream = randn((4, length + 1), device, torch.bfloat16, seed=1, grad=False)
    for function in (sf.softmax, sf.log_softmax):
        result = function(x[:, 3:])
        [dense] = torch.autograd.grad(result, x, upstream[:, 1:].clone(), retain_graph=True)
        assert torch.autograd.grad(result, x, upstream[:, 1:], retain_graph=True)[0].equal(dense)
        summed, ones = (
            torch.autograd.grad(result, x, each, retain_graph=True)
            for each in (result.new_ones(()).expand_as(result), torch.ones_like(result))
        )
        torch.testing.assert_close(summed, ones)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("length", [13, 197, 1001, 5001, 50_257])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
def test_a_rows_gradient_does_not_depend_on_its_batch(device, dtype, length, options):
    x, upstream = (randn((9, length), device, dtype, seed=seed) for seed in (0, 1))
    for function in (sf.softmax, sf.log_softmax):
        [together] = torch.autograd.grad(function(x, **options), x, upstream)
        for row in range(9):
            alone = x[row].detach().clone().requires_grad_()
            [own] = torch.autograd.grad(function(alone, **options), alone, upstream[row].clone())
            assert own.equal(together[row])


def test_the_thread_count_changes_no_gradient(cpu):
    x = randn((2, 300, 257), "cpu")
    options = option_sets(x.shape, "cpu", torch.float32)["everything"]
    results = []
    for threads in (1, 2, 7):
        sf.set_num_threads(threads)
        loss = OPERATIONS["cross_entropy"](x, **options | {"window": None})
        results.append(
            [loss, *torch.autograd.grad(loss, (x, options["mask"], options["temperature"]))]
        )
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("length", [6, 2000])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("softcap", [None, 9.0])
def test_hidden_scores_and_empty_rows_get_no_gradient(device, length, operation, softcap):
    keep = torch.ones(3, length, dtype=torch.bool, device=device)
    keep[0], keep[1, 3:] = False, False
    x = randn(keep.shape, device).detach().masked_fill(~keep, torch.nan).requires_grad_()
    mask = torch.zeros_like(x).masked_fill(~keep, -torch.inf).requires_grad_()
    for hiding in ({"mask": keep}, {"mask": mask}, {"lengths": keep.sum(1)}):
        result = OPERATIONS[operation](x, softcap=softcap, **hiding)
        result = result[0] if isinstance(result, tuple) else result
        upstream = torch.rand_like(result)
        if result.shape == x.shape:
            upstream[~keep] = torch.nan
        leaves = [x, mask] if hiding.get("mask") is mask else [x]
        for gradient in torch.autograd.grad(result, leaves, upstream):
            assert gradient.isfinite().all()
            assert not gradient[~keep].any()
            assert gradient[2].any()


def test_special_rows_without_a_mask(device):
    rows = [[-torch.inf, -torch.inf], [1e8, 1e8], [-torch.inf, 0], [torch.nan, 0]]
    x = torch.tensor(rows, device=device, requires_grad=True)
    for function in (sf.logsumexp, lambda x: sf.softmax_state(x).logsumexp):
        [gradient] = torch.autograd.grad(function(x).sum(), x)
        assert gradient[:3].tolist() == [[0, 0], [0.5, 0.5], [0, 1]]
        assert gradient[3].isnan().all()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=str)
@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp"])
def test_empty_arrays_give_zero_gradients(best_device, shape, operation):
    x, mask, temperature = (
        randn(shape, best_device),
        randn(1, best_device),
        torch.ones((), device=best_device, requires_grad=True),
    )
    result = getattr(sf, operation)(x, mask=mask, temperature=temperature)
    gradients = torch.autograd.grad(result, (x, mask, temperature), torch.ones_like(result))
    assert [each.tolist() for each in gradients] == [x.tolist(), [0], 0]


@pytest.mark.parametrize("length", [24, 197, 20_001])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.float64),
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_a_result_of_another_type(device, length, dtype, result):
    x, upstream = randn((5, length), device, dtype), randn((5, length), device, result, seed=1)
    for name in ("softmax", "log_softmax"):
        [gradient] = torch.autograd.grad(getattr(sf, name)(x, dtype=result), x, upstream)
        exact = x.double()
        [expected] = torch.autograd.grad(getattr(torch, name)(exact, -1), exact, upstream.double())
        eps = max(torch.finfo(dtype).eps, torch.finfo(result).eps)
        assert gradient.dtype == dtype
        assert (gradient - expected).norm() <= 2 * eps * expected.norm()


def test_a_log_probability_that_overflows_float16_is_not_hidden(device):
    x, mask, upstream = torch.tensor([[30, 0], [0, -65504], [1, 2]], device=device).half()
    result = sf.log_softmax(x.requires_grad_(), mask=mask)
    assert torch.autograd.grad(result, x, upstream)[0].tolist() == [-2, 2]


def test_differentiable_steps_cap_an_infinity_like_the_kernel():
    x = torch.tensor([1, torch.inf, 2], requires_grad=True)
    temperature = torch.tensor(2.0, requires_grad=True)
    loss = sf.softmax(x, softcap=2.0, temperature=temperature) @ torch.arange(3.0)
    both = [
        torch.autograd.grad(loss, (x, temperature), create_graph=graph) for graph in (True, False)
    ]
    torch.testing.assert_close(*both)


@pytest.mark.parametrize("function", [sf.softmax, sf.log_softmax])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{"scale": 0.3}, {"lengths": 1100}], ids=str)
def test_the_cpus_plain_form_has_the_general_ones_bits(cpu, function, dtype, options):
    x, upstream = randn((3, 1301), "cpu", dtype), randn((3, 1301), "cpu", dtype, seed=1, grad=False)
    [general] = torch.autograd.grad(function(x, mask=x == x, **options), x, upstream)
    for each in (upstream, upstream.T.contiguous().T):
        assert torch.equal(torch.autograd.grad(function(x, **options), x, each)[0], general)
