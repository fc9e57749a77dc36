"""The linear losses: special values, arrays, errors, memory, repeatability and the module."""

import numpy as np
import pytest

import softfuse as sf
from backends import gpu_bytes, normal, reset_peak_gpu_memory
from reference import DTYPES

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from test_linear_contract import special_rows  # noqa: E402
from unfused import assert_accurate, head, least_workspace, randn  # noqa: E402

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
narrow_types = pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)


def step(x, weight, target, bias=None, *, scaled_by=1.0, **options):
    """The loss, and the gradients of those arguments that need one."""
    loss = sf.linear_cross_entropy(x, weight, target, bias, **options)
    leaves = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss.sum() * scaled_by, leaves)


def peak_bytes(device, call):
    if device.type == "cuda":
        reset_peak_gpu_memory()
        before = gpu_bytes("current")
        call()
        return gpu_bytes("peak") - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"lengths": 2**40}], ids=["plain", "masked"])
def test_special_rows_are_those_of_the_plain_losses(backend, dtype, options):
    classes = 1000
    x, weight = np.zeros((3, 8), dtype), np.zeros((classes, 8), dtype)
    target = np.array([0, classes - 1, -100])
    for bias in special_rows(7, classes):
        logits = np.tile(bias, (3, 1)).astype(np.promote_types(dtype, np.float32))
        for name, own in [
            ("cross_entropy", {"reduction": "none"}),
            ("cross_entropy", {"reduction": "none", "label_smoothing": 0.5}),
            ("token_logprobs", {"entropy": True}),
        ]:
            result = backend.call(f"linear_{name}", x, weight, target, bias, **own, **options)
            expected = getattr(sf, name)(logits, target, **own, **options)
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_numpy_and_cupy_arrays_and_lists(backend):
    x, weight = normal((5, 8))[::-1], normal((300, 8), seed=1)[::-1, ::-1]
    target = np.array([0, 299, 7, 7, 100], np.uint16)
    expected = sf.cross_entropy(x.astype(float) @ weight.T.astype(float), target)
    loss = backend.call("linear_cross_entropy", x, weight, target)
    assert loss.dtype == np.float32
    np.testing.assert_allclose(loss, expected, rtol=1e-6)
    logprob = sf.linear_token_logprobs([1, 2], [[1, 0], [0, 1]], 1)
    np.testing.assert_allclose(logprob, -np.log1p(np.exp(-1)))


@narrow_types
def test_ignored_rows_reach_nothing(device, dtype, keep):
    x, weight, target, bias = head(device, dtype, 300, 32, 400)
    spoilt = torch.where(target[:, None] < 0, torch.nan, x.detach()).requires_grad_()
    results = step(spoilt, weight, target, bias, label_smoothing=0.1)
    for result, expected in zip(
        results, step(x, weight, target, bias, label_smoothing=0.1), strict=True
    ):
        assert torch.equal(result, expected)
    assert not results[1][target < 0].any()


@narrow_types
def test_a_mean_of_no_rows_is_nan_with_zero_gradients(device, dtype, keep):
    for rows in (0, 70):
        x, weight, target, bias = head(device, dtype, rows, 16, 300)
        loss, *gradients = step(x, weight, torch.full_like(target, -100), bias)
        assert loss.isnan()
        assert not any(each.any() for each in gradients)


@narrow_types
def test_no_features_and_no_classes(device, dtype, keep):
    x, weight, target, bias = head(device, dtype, 5, 0, 9)
    assert_accurate("linear_cross_entropy", x, weight, target, bias)
    x, weight = randn((5, 8), device, dtype), randn((0, 8), device, dtype)
    loss, of_x, _ = step(x, weight, torch.full_like(target, -100), reduction="sum")
    assert loss == 0
    assert not of_x.any()


@narrow_types
def test_a_nan_stays_in_its_row_and_a_hidden_class_reaches_nothing(device, dtype):
    x, weight, target, _ = (each.detach() for each in head(device, dtype, 40, 16, 300))
    x[3] = torch.nan
    loss, of_x = step(x.requires_grad_(), weight, target, reduction="none")
    assert loss.isnan().nonzero().tolist() == of_x.isnan().any(-1).nonzero().tolist() == [[3]]
    weight[299] = torch.nan
    results = step(x[4:], weight.requires_grad_(), target[4:].clamp(max=298), lengths=299)
    assert all(each.isfinite().all() for each in results)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("bad", [-1, 300, 2**40])
def test_a_target_out_of_range(device, dtype, bad):
    x, weight, target, _ = head(device, dtype, 9, 16, 300)
    target[4] = bad
    if device.type == "cpu":
        with pytest.raises(IndexError, match=f"target holds {bad}; expected one of the 300"):
            sf.linear_cross_entropy(x, weight, target)
        return
    loss, of_x, _ = step(x, weight, target, reduction="none")
    assert loss.isnan().nonzero().tolist() == of_x.isnan().any(-1).nonzero().tolist() == [[4]]


def test_a_scaled_float16_loss_keeps_its_small_gradients(device, keep):
    arguments = head(device, torch.float16, 8192, 16, 1500)
    wide = [
        each.detach().double().requires_grad_() if each.requires_grad else each
        for each in arguments
    ]
    exact = step(*wide, scaled_by=65_536)
    _, *gradients = step(*arguments, scaled_by=65_536)
    for gradient, expected in zip(gradients, exact[1:], strict=True):
        errors = (gradient - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-3)
        assert errors.max() < 2 * torch.finfo(torch.float16).eps


def test_the_weights_gradient_is_summed_in_float32(device, keep):
    """In bfloat16, adding a tile's 1/256 of the sum would change nothing."""
    rows = 192 * 300
    x = torch.ones(rows, 8, dtype=torch.bfloat16, device=device)
    weight = torch.zeros(2, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    arguments = x, weight, torch.zeros(rows, dtype=torch.long, device=device)
    least = least_workspace(sf.linear_cross_entropy, *arguments)
    assert step(*arguments, max_workspace=least)[1].tolist() == [[-0.5] * 8, [0.5] * 8]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"softcap": 9.0}], ids=str)
def test_max_workspace_bounds_all_other_memory(best_device, dtype, options):
    x, weight, target, bias = head(best_device, dtype, 3000, 64, 4000)
    least = least_workspace(sf.linear_cross_entropy, x, weight, target, bias, **options)
    with pytest.raises(ValueError, match=f"is {least - 1}; expected at least {least} bytes"):
        sf.linear_cross_entropy(x, weight, target, bias, max_workspace=least - 1, **options)
    results = x.nbytes + weight.nbytes + bias.nbytes + 2 * 4 * len(x)
    rounding = 8192 if best_device.type == "cpu" else 2**20  # By the allocator.
    for limit in (least, 3 << 20, 12 << 20, 20 << 20, 64 << 20):
        peak = peak_bytes(
            best_device, lambda n=limit: step(x, weight, target, bias, max_workspace=n, **options)
        )
        assert peak <= limit + results + rounding


def test_a_frozen_weight_costs_no_gradient(best_device):
    x, weight, target, _ = head(best_device, torch.bfloat16, 64, 512, 20_000)
    assert peak_bytes(best_device, lambda: step(x, weight.detach(), target)) < weight.nbytes * 0.75


@pytest.mark.parametrize("limit", [None, 3 << 20])
def test_the_same_bits_with_any_thread_count(cpu, limit):
    arguments = head("cpu", torch.float32, 700, 96, 1500)
    results = []
    for threads in (1, 2, 7):
        sf.set_num_threads(threads)
        results.append(step(*arguments, max_workspace=limit))
    assert all(map(torch.equal, results[0] * 2, results[1] + results[2]))


@narrow_types
def test_a_second_backward_pass_and_a_loss_without_one(device, dtype, keep):
    x, weight, target, bias = head(device, dtype, 300, 32, 900)
    loss = sf.linear_cross_entropy(x, weight, target, bias)
    first, second = (torch.autograd.grad(loss, (x, weight), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    again = checkpoint(sf.linear_cross_entropy, x, weight, target, bias, use_reentrant=False)
    assert all(map(torch.equal, first, torch.autograd.grad(again, (x, weight))))


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_a_step_replays_from_a_graph_with_other_targets(cuda, dtype, keep):
    x, weight, target, bias = head("cuda", dtype, 600, 256, 3000)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x, weight, target, bias)
    with torch.cuda.graph(graph, stream=stream):
        results = step(x, weight, target, bias)
    target[::2] = -100
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert all(map(torch.equal, results, step(x, weight, target, bias)))


def test_autocast(best_device):
    x, weight, target, bias = head(best_device, torch.float32, 50, 32, 300)
    with torch.autocast(best_device.type, torch.bfloat16):
        results = step(x, weight, target, bias)
    assert {each.dtype for each in results} == {torch.float32}
    expected = step(x.bfloat16(), weight.bfloat16(), target, bias)
    assert all(torch.equal(a, b.float()) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"target": np.zeros((4, 9))}, TypeError, "target has type float64; expected integers"),
        ({"target": [1, 2]}, ValueError, r"target has shape \(2,\); expected \(4,\)"),
        ({"weight": np.zeros((3, 9))}, ValueError, "as its transpose has"),
        (
            {"weight": np.zeros((9, 3), "f4")},
            TypeError,
            "weight has type float32; expected float64",
        ),
        ({"bias": np.zeros(3)}, ValueError, r"bias has shape \(3,\); expected \(9,\)"),
        ({"class_weight": [1.0]}, ValueError, r"class_weight has shape \(1,\); expected \(9,\)"),
        ({"max_workspace": -1}, ValueError, "max_workspace is -1; expected a number of bytes"),
        ({"max_workspace": 1e9}, TypeError, "max_workspace is of type float; expected an integer"),
        ({"reduction": "all"}, ValueError, "reduction is 'all'"),
        ({"residual": 0}, TypeError, "unknown argument 'residual'"),
    ],
)
def test_bad_arguments(changed, error, message):
    arguments = {"x": np.zeros((4, 3)), "weight": np.zeros((9, 3)), "target": [0] * 4}
    with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
        sf.linear_cross_entropy(**arguments | changed)


@pytest.mark.parametrize("out_features", [(), (2, 3)])
@pytest.mark.parametrize("soft", [False, True])
def test_the_module_is_pytorchs(best_device, out_features, soft):
    weights = torch.rand(7, device=best_device)
    options = {"weight": weights, "label_smoothing": 0.1}
    sizes = {"out_features": out_features, "bias": True, "device": best_device}
    module = sf.nn.LinearCrossEntropyLoss(5, 7, **sizes, **options)
    x = randn((6, 5), best_device)
    logits = module.linear(x).unflatten(1, (7, *out_features))
    target = logits.detach().softmax(1) if soft else logits.argmin(1)
    expected = torch.nn.functional.cross_entropy(logits, target, **options)
    torch.testing.assert_close(module(x, target, max_workspace=2**24), expected)
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):
        theirs = torch.nn.LinearCrossEntropyLoss(5, 7, **sizes, **options)
        theirs.load_state_dict(module.state_dict())
        torch.testing.assert_close(module(x, target), theirs(x, target))


def test_the_module_shares_a_layer(best_device):
    linear = torch.nn.Linear(16, 300, device=best_device)
    module = sf.nn.LinearCrossEntropyLoss.from_linear(linear, z_loss=0.1, reduction="sum")
    assert list(module.parameters()) == list(linear.parameters())
    x, _, target, _ = head(best_device, torch.float32, (2, 5), 16, 300)
    options = {"z_loss": 0.1, "reduction": "sum", "softcap": 3.0}
    expected = sf.cross_entropy(linear(x), target, dim=-1, **options)
    torch.testing.assert_close(module(x, target, softcap=3.0), expected)
    with pytest.raises(ValueError, match="max_workspace is 1;"):
        sf.nn.LinearCrossEntropyLoss.from_linear(linear, max_workspace=1)(x, target)
    with pytest.raises(ValueError, match=r"weight has shape \(2,\); expected \(300,\)"):
        sf.nn.LinearCrossEntropyLoss(16, 300, weight=torch.ones(2))


def test_the_module_exports_for_any_token_count():
    module = sf.nn.LinearCrossEntropyLoss(8, 70)
    tokens = {0: torch.export.Dim("tokens")}
    x, _, target, _ = head("cpu", torch.float32, 300, 8, 70)
    program = torch.export.export(module, (x[:5], target[:5]), dynamic_shapes=(tokens, tokens))
    torch.testing.assert_close(program.module()(x, target), module(x, target))


def test_the_default_workspace_serves_any_number_of_rows():
    rows = 9_000_000
    x, target = np.broadcast_to(0.0, (rows, 1)), np.broadcast_to(0, rows)
    assert sf.linear_cross_entropy(x, np.zeros((2, 1)), target) == pytest.approx(np.log(2))
