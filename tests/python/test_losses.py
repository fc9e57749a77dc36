"""cross_entropy and token_logprobs."""

import math

import numpy as np
import pytest

import softfuse as sf
from backends import bits, gpu_bytes, normal, reset_peak_gpu_memory
from reference import BFLOAT16

torch = pytest.importorskip("torch")

from unfused import assert_accurate, randn  # noqa: E402

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def targets(shape, classes, device):
    """A quarter of them ignored."""
    target = torch.randint(classes, shape, generator=torch.Generator().manual_seed(1))
    target.view(-1)[1::4] = -100
    return target.to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [2, 10, 197, 1024, 4099, 50_257, 270_001])
def test_accuracy_at_every_length(device, dtype, classes):
    x = randn((150 if classes < 300 else 3, classes), device, dtype)
    target = targets(x.shape[:1], classes, device)
    assert_accurate("cross_entropy", x, target)
    assert_accurate(
        "cross_entropy", x, target, label_smoothing=0.1, z_loss=1e-2, softcap=5.0, reduction="sum"
    )
    assert_accurate("token_logprobs", x, target, entropy=True, temperature=0.7)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("classes", [9, 16, 17, 24, 256, 497, 1009, 4104, 32_257, 66_001])
def test_entropy_and_smoothing_without_score_options(device, dtype, classes):
    x = randn((150 if classes < 2000 else 3, classes), device, dtype)
    target = targets(x.shape[:1], classes, device)
    assert_accurate("cross_entropy", x, target, label_smoothing=0.1, z_loss=1e-2, reduction="none")
    assert_accurate("token_logprobs", x, target, entropy=True)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
@pytest.mark.parametrize("soft", [False, True])
def test_it_means_what_pytorchs_means(device, reduction, smoothing, soft):
    for shape in [(7,), (6, 7), (3, 7, 40), (2, 7, 3, 2)]:
        dim = min(len(shape) - 1, 1)
        x, weight = (
            randn(shape, device, torch.float64),
            randn(7, device, torch.float64, grad=False).abs(),
        )
        target = targets(shape[:dim] + shape[dim + 1 :], 7, device)
        if soft:
            target = randn(shape, device, torch.float64, seed=2).detach().abs().requires_grad_()
        leaves = [x, target] if soft else [x]
        options = {"reduction": reduction, "label_smoothing": smoothing}
        for each in (None, weight):
            losses = (
                sf.cross_entropy(x, target, dim=dim, class_weight=each, **options),
                torch.nn.functional.cross_entropy(x, target, each, **options),
            )
            torch.testing.assert_close(*losses)
            torch.testing.assert_close(
                *(torch.autograd.grad(loss.square().sum(), leaves) for loss in losses)
            )


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("classes", [33, 40_000])
def test_accuracy_with_every_option(device, dtype, classes):
    x = randn((2, 6, classes), device, dtype)
    target = targets((2, 6), 9, device)
    scores = {
        "mask": randn(classes, device, dtype, seed=1),
        "lengths": torch.tensor([[classes], [20]], device=device),
        "temperature": (randn((2, 6), device, seed=2).detach().abs() + 0.5).requires_grad_(),
        "softcap": 6.0,
    }
    loss = {"dim": -1, "label_smoothing": 0.1, "z_loss": 0.01}
    loss["class_weight"] = randn(classes, device, seed=3, grad=False).abs()
    assert_accurate("cross_entropy", x, target, **loss, **scores)
    assert_accurate("cross_entropy", x, target, **loss, ignore_index=-100, reduction="none")
    assert_accurate("token_logprobs", x, target, entropy=True, **scores)
    assert_accurate("token_logprobs", x, target, lengths=scores["lengths"])
    soft = randn(x.shape, device, dtype, seed=4).detach().softmax(-1).requires_grad_()
    assert_accurate("cross_entropy", x, soft, **loss, softcap=6.0)


def test_gradcheck_with_every_loss_option(best_device):
    x = randn((5, 4), best_device, torch.float64)
    soft = randn((5, 4), best_device, torch.float64, seed=1).detach().abs().requires_grad_()
    options = {"class_weight": [1.0, 0.5, 0.0, 2.0], "label_smoothing": 0.2, "z_loss": 0.3}
    for reduction in ("none", "sum", "mean"):
        for target, more in (
            (targets((5,), 4, best_device).abs() % 4, {"ignore_index": 0}),
            (soft, {}),
        ):
            assert torch.autograd.gradcheck(
                lambda x, target, reduction=reduction, more=more: sf.cross_entropy(
                    x, target, reduction=reduction, **options, **more
                ),
                (x, target),
            )


def test_a_mean_of_many_rows(device):
    assert_accurate("cross_entropy", randn((70_000, 3), device), targets((70_000,), 3, device))


def test_numpy_and_cupy_arrays_and_lists(backend):
    x = normal((4, 100), BFLOAT16)
    logs = backend.call("log_softmax", x, dtype=np.float32)
    for dtype in (np.int64, np.int32, np.uint8):
        target = np.array([0, 99, 5, 7], dtype)
        loss = backend.call("cross_entropy", x, target)
        assert (loss.dtype, loss.shape) == (np.float32, ())
        assert loss == pytest.approx(-logs[range(4), target].mean(), 1e-6)
    logprobs, entropy = backend.call("token_logprobs", x, [3, -100, 3, 3], entropy=True)
    np.testing.assert_allclose(logprobs, logs[:, 3] * [1, 0, 1, 1], 1e-6)
    np.testing.assert_allclose(entropy, -(np.exp(logs) * logs).sum(1) * [1, 0, 1, 1], 1e-5)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("classes", [7, 21, 64, 100, 1024, 3001, 50_257, 70_000])
def test_a_rows_loss_does_not_depend_on_its_batch_or_address(backend, dtype, classes):
    def last_results(x):
        target = np.full(len(x), 3)
        results = [
            backend.call("cross_entropy", x, target, reduction="none", label_smoothing=smoothing)
            for smoothing in (0.0, 0.1)
        ]
        results += backend.call("token_logprobs", x, target, entropy=True)
        return [bits(each[-1:]) for each in results]

    row = normal((1, classes), dtype)
    alone = last_results(row)
    for rows in (2, 3, 5, 12):
        batch = np.ones((rows, classes + 1), dtype)[:, 1:]
        batch[-1] = row
        assert last_results(batch) == alone


def loss_and_gradient(device, rows, target, **options):
    x = torch.as_tensor(rows, device=device).float().requires_grad_()
    loss = sf.cross_entropy(x, torch.as_tensor(target, device=device), **options)
    return loss.tolist(), torch.autograd.grad(loss, x, torch.ones_like(loss))[0]


def test_special_values(device):
    inf = math.inf
    leading = torch.full((1, 100_000), -inf)
    leading[0, 50_000] = 10
    loss, gradient = loss_and_gradient(device, leading, [50_000])
    assert (loss, gradient.any()) == (0, False)
    loss, gradient = loss_and_gradient(device, [[-inf, 0]], [[0.0, 1.0]])
    assert (loss, gradient.tolist()) == (0, [[0, 0]])
    assert loss_and_gradient(device, [[1e8, 1e8]], [0])[0] == pytest.approx(math.log(2))
    assert loss_and_gradient(device, [[-inf, 0]], [1], label_smoothing=0.1)[0] == inf
    assert math.isnan(loss_and_gradient(device, [[-inf, -inf]], [0])[0])

    # Smoothing spreads over the visible classes, and a hidden target costs everything.
    rows = [[0, 0, math.nan]] * 3
    for smoothing in (0.0, 0.5):
        options = {"lengths": [2, 2, 0], "reduction": "none", "label_smoothing": smoothing}
        loss, gradient = loss_and_gradient(device, rows, [0, 2, 0], **options)
        assert loss == pytest.approx([math.log(2), inf, inf])
        assert gradient[:, 2].tolist() == gradient[2].tolist() == [0, 0, 0]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_ignored_rows_reach_nothing(device, smoothing):
    rows = [[math.nan, math.inf], [0, 0]]
    loss, gradient = loss_and_gradient(
        device, rows, [-100, 1], label_smoothing=smoothing, z_loss=1e-9
    )
    assert loss == pytest.approx(math.log(2))
    assert gradient[0].tolist() == [0, 0]
    for given, target in ((rows, [-100, -100]), (torch.zeros(0, 2), torch.zeros(0).long())):
        loss, gradient = loss_and_gradient(device, given, target, label_smoothing=smoothing)
        assert math.isnan(loss)
        assert not gradient.any()
        assert loss_and_gradient(device, given, target, reduction="sum")[0] == 0


def test_entropy_of_certain_and_empty_rows(backend):
    x = np.array([[0, -np.inf, -3e38], [3e38, -3e38, 0], [1, 2, 3]], np.float32)
    logprobs, entropy = backend.call(
        "token_logprobs", x, [0, 0, 0], entropy=True, lengths=[3, 3, 0]
    )
    assert (logprobs.tolist(), entropy.tolist()) == ([0, 0, -np.inf], [0, 0, 0])


@pytest.mark.parametrize("classes", [12, 100, 3000, 70_000])
def test_entropy_and_smoothing_of_special_rows(backend, classes):
    x = np.full((6, classes), -np.inf, np.float32)
    x[0, -2:], x[1], x[2], x[3], x[4] = 1, -3e38, 0, 0, np.nan
    x[1, -1], x[2, 5], x[3, 5] = 3e38, np.nan, np.inf
    target, nans = [classes - 1] * 4 + [-100, 0], [np.nan] * 2
    logprobs, entropy = backend.call("token_logprobs", x, target, entropy=True)
    np.testing.assert_allclose(entropy, [math.log(2), 0, *nans, 0, np.nan], 1e-6)
    np.testing.assert_allclose(logprobs, -entropy, 1e-6)
    losses = backend.call("cross_entropy", x, target, reduction="none", label_smoothing=0.1)
    np.testing.assert_array_equal(np.delete(losses, 1), [np.inf, *nans, 0, np.nan])


@pytest.mark.parametrize("bad", [1000, 100, -1])
def test_a_target_out_of_range(device, bad):
    call = (device, torch.zeros(2, 100), [bad, 1])
    if device.type == "cpu":
        with pytest.raises(
            IndexError, match=f"cross_entropy: target holds {bad}; expected one of the 100"
        ):
            loss_and_gradient(*call)
        return
    loss, gradient = loss_and_gradient(*call, reduction="none", class_weight=[1.0] * 100)
    assert np.isnan(loss).tolist() == gradient.isnan().all(1).tolist() == [True, False]
    assert math.isnan(loss_and_gradient(*call)[0])


def test_the_logits_are_never_written(device):
    x = randn((4, 50), device)
    target = targets((4,), 50, device)
    probabilities = sf.softmax(x)
    before = probabilities.detach().clone()
    [gradient] = torch.autograd.grad(sf.cross_entropy(probabilities, target), x)
    [expected] = torch.autograd.grad(torch.nn.functional.cross_entropy(x.softmax(-1), target), x)
    assert probabilities.equal(before)
    torch.testing.assert_close(gradient, expected)


def test_a_scaled_float16_loss_keeps_its_small_gradients(device):
    x, target = randn((8192, 64), device, torch.float16), targets((8192,), 64, device)
    [gradient] = torch.autograd.grad(65536 * sf.cross_entropy(x, target), x)
    exact = x.double()
    [expected] = torch.autograd.grad(
        65536 * torch.nn.functional.cross_entropy(exact, target), exact
    )
    torch.testing.assert_close(gradient, expected.half(), rtol=1e-3, atol=1e-7)


def test_only_the_gradient_has_the_size_of_the_logits(cuda):
    x = randn((256, 50_257), "cuda", torch.bfloat16)
    target, bias = targets((256,), 50_257, "cuda"), randn(50_257, "cuda")
    for options in ({}, {"label_smoothing": 0.1, "mask": bias, "softcap": 30.0}):
        reset_peak_gpu_memory()
        before = gpu_bytes("current")
        torch.autograd.grad(sf.cross_entropy(x, target, **options), [x, bias], allow_unused=True)
        assert gpu_bytes("peak") - before < 1.25 * x.nbytes


@pytest.mark.parametrize(
    ("shape", "target", "options", "error", "message"),
    [
        ((2, 3, 4), np.zeros((2, 3), int), {}, ValueError, "there is no dim; expected dim=-1"),
        ((2, 4), np.zeros(3, int), {}, ValueError, r"target has shape \(3,\); expected \(2,\)"),
        ((2, 4), np.zeros(2), {}, ValueError, r"expected probabilities of shape \(2, 4\)"),
        ((2, 4), np.zeros(2, bool), {}, TypeError, "target has type bool"),
        ((2, 4), np.zeros((2, 4)), {"ignore_index": 1}, ValueError, "ignore_index is 1"),
        ((2, 4), [0, 0], {"class_weight": [1.0]}, ValueError, r"class_weight has shape \(1,\)"),
        ((2, 4), [0, 0], {"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ((2, 4), [0, 0], {"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ((2, 4), [0, 0], {"z_loss": -1}, ValueError, "z_loss is -1"),
        ((2, 4), [0, 0], {"dim": 2}, IndexError, "dim is 2"),
        ((), 0, {}, ValueError, "logits is 0-d"),
    ],
)
def test_bad_arguments(shape, target, options, error, message):
    with pytest.raises(error, match=f"cross_entropy: .*{message}"):
        sf.cross_entropy(np.zeros(shape), target, **options)
