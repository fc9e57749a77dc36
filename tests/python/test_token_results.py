"""Predictions, and several targets for each row, in both `token_logprobs`."""

import math

import numpy as np
import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from test_linear_losses import check  # noqa: E402
from unfused import assert_accurate, head, least_workspace, option_sets, randn, scores  # noqa: E402

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
every_type = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def several(rows, k, classes, device):
    """With repeats, ignored ones, and a row of those."""
    target = torch.randint(classes, (*rows, k), generator=torch.Generator().manual_seed(k))
    target[..., ::3, -1] = target[..., ::3, 0]
    target.view(-1)[2::5] = -100
    target.view(-1, k)[1] = -100
    return target.to(device)


@every_type
@pytest.mark.parametrize("classes", [3, 100, 5000])
def test_several_targets(device, dtype, classes):
    x = randn((2, 21, classes), device, dtype)
    temperature = (randn((2, 21), device, seed=3, grad=False).abs() + 0.5).requires_grad_()
    for k, options in [
        (1, {}),
        (2, {"entropy": True}),
        (20, {"softcap": 3.0}),
        (4, {"temperature": temperature, "mask": randn(classes, device, dtype, seed=2)}),
    ]:
        assert_accurate("token_logprobs", x, several((2, 21), k, classes, device), **options)
    target = several((2, 21), 3, classes, device)
    assert_accurate("token_logprobs", x.transpose(1, 2), target, dim=1, entropy=True)


@every_type
@pytest.mark.parametrize("room", [1, None])
def test_several_targets_from_a_layer(device, dtype, room):
    x, weight, _, bias = head(device, dtype, (2, 150), 40, 700)
    for k in (1, 5):
        target = several((2, 150), k, 700, device)
        check("linear_token_logprobs", x, weight, target, bias, room=room, entropy=True)


def test_targets_of_a_wrong_shape_or_range(device):
    x = randn((3, 5), device)
    for shape in [(3, 0), (2, 2), (3, 1, 1)]:
        with pytest.raises(ValueError, match="target has shape"):
            sf.token_logprobs(x, torch.zeros(shape, dtype=torch.long, device=device))
    target = torch.tensor([[0, 1], [2, 5], [3, 4]], device=device)
    if device.type == "cpu":
        with pytest.raises(IndexError, match="target holds 5"):
            sf.token_logprobs(x, target)
        return
    logprobs = sf.token_logprobs(x, target)
    [gradient] = torch.autograd.grad(logprobs.sum(), x)
    assert logprobs.isnan().nonzero().tolist() == [[1, 1]]
    assert gradient.isnan().any(-1).tolist() == [False, True, False]


def first_largest(logits, target, options):
    options = {name: options[name] for name in options.keys() - {"dropout", "seed", "temperature"}}
    ranked = scores(logits.detach().double(), **options)[0]
    return options, ranked.argmax(-1).where((target >= 0) & (ranked.amax(-1) > -math.inf), -1)


@every_type
@pytest.mark.parametrize("classes", [7, 300, 40_001])
def test_predictions(device, dtype, classes):
    x = randn((2, 9, classes), device, dtype).detach().round()  # With many ties.
    target = several((2, 9), 1, classes, device)[..., 0]
    for options in [{}, *option_sets(device, dtype, 9, classes)]:
        options, expected = first_largest(x, target, options)
        logprobs, predictions = sf.token_logprobs(x, target, predictions=True, **options)
        assert torch.equal(predictions, expected), list(options)
        torch.testing.assert_close(logprobs, sf.token_logprobs(x, target, **options))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("is_tight", [False, True])
def test_predictions_from_a_layer(device, dtype, is_tight):
    classes = 2100 if device.type == "cuda" else 400
    x, weight, target, _ = head(device, dtype, (2, 140), 16, classes)
    x, weight = x.round(), weight.round()  # Every sum is exact.
    for options in [{}, *option_sets(device, dtype, 140, classes)]:
        options, expected = first_largest(x.double() @ weight.double().T, target, options)
        options |= {"entropy": True, "predictions": True}
        if is_tight:
            arguments = sf.linear_token_logprobs, x, weight, target
            options["max_workspace"] = least_workspace(*arguments, **options)
        *_, predictions = sf.linear_token_logprobs(x, weight, target, **options)
        assert torch.equal(predictions, expected), list(options)


def test_predictions_in_special_rows(device):
    rows = [[15.999998, 15.999999, 0], [1, math.nan, 2], [-math.inf] * 3, [0, math.inf, math.inf]]
    x, target = torch.tensor(rows, device=device), torch.zeros(4, dtype=torch.long, device=device)
    for options in [{"temperature": 0.7}, {"softcap": 1.0}]:
        _, predictions = sf.token_logprobs(x, target, predictions=True, **options)
        assert predictions.tolist() == [1, -1, -1, 1]


@pytest.mark.parametrize("entropy", [False, True])
def test_the_results_come_in_order(entropy):
    x, target = np.array([[0.0, 2, 1]]), np.array([[2, 0]])
    tensors = torch.tensor(x, requires_grad=True), torch.tensor(target)

    def call(*arrays):
        return sf.token_logprobs(*arrays, entropy=entropy, predictions=True)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for logprobs, *entropies, predictions in (call(x, target), call(*tensors), compiled(*tensors)):
        assert logprobs[0].tolist() == pytest.approx([-1.4076, -2.4076], abs=1e-4)
        assert [each.item() for each in entropies] == [pytest.approx(0.8324, abs=1e-4)] * entropy
        assert predictions.tolist() == [1]


def test_labels_of_another_shape_are_not_taken_for_several_targets():
    with pytest.raises(ValueError, match=r"shape \(2, 3\); expected \(6,\), or that and"):
        sf.token_logprobs(torch.zeros(6, 10), torch.zeros(2, 3, dtype=torch.int64))
