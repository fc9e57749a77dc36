"""A fused layer in PyTorch models: LinearSoftmax, autocast, and training through it."""

import copy

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import layer, randn  # noqa: E402


@pytest.mark.parametrize("bias", [True, False])
def test_the_module_has_the_parameters_of_linear(best_device, bias):
    def seeded(kind):
        torch.manual_seed(0)
        return kind(5, 7, bias, best_device)

    ours, theirs = seeded(sf.nn.LinearSoftmax), seeded(torch.nn.Linear)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x, residual = randn((3, 5), best_device), randn((3, 7), best_device)
    torch.testing.assert_close(
        copy.deepcopy(ours)(x, residual=residual, scale=2.0),
        (2 * (theirs(x) + residual)).softmax(-1),
    )
    ours.reset_parameters()
    assert not ours.weight.equal(theirs.weight)
    assert f"in_features=5, out_features=7, bias={bias}" in repr(ours)


def test_the_module_shares_the_parameters_of_a_layer(best_device):
    linear, x = torch.nn.Linear(5, 7, device=best_device).eval(), randn((3, 5), best_device)
    state = torch.get_rng_state()
    module = sf.nn.LinearSoftmax.from_linear(linear, dropout=0.5)
    assert torch.get_rng_state().equal(state)
    assert module.weight is linear.weight
    assert module.bias is linear.bias
    torch.testing.assert_close(module(x), linear(x).softmax(-1))
    assert (module.train()(x) == 0).any()
    logs = sf.nn.LinearSoftmax.from_linear(linear, log=True)
    torch.testing.assert_close(logs(x), linear(x).log_softmax(-1))


def test_the_module_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match=r"dropout is 0\.1; expected 0 with log=True"):
        sf.nn.LinearSoftmax(2, 3, dropout=0.1, log=True)
    with pytest.raises(ValueError, match="dropout is 2; expected 0 to 1"):
        sf.nn.LinearSoftmax(2, 3, dropout=2)
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Linear"):
        sf.nn.LinearSoftmax.from_linear(torch.nn.Embedding(2, 3))
    normalised = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 3))
    for linear in (normalised, torch.nn.LazyLinear(3)):
        with pytest.raises(ValueError, match="computes its weight, or has none yet"):
            sf.nn.LinearSoftmax.from_linear(linear)


class Doubled(torch.nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def doubling_layer(way, device):
    linear = (Doubled if way == "subclass" else torch.nn.Linear)(5, 7, device=device)
    if way == "wrapper":
        linear.forward = lambda x, plain=linear.forward: 2 * plain(x)
    elif way == "pre-hook":
        linear.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    elif way == "hook":
        linear.register_forward_hook(lambda _, inputs, result: 2 * result)
    elif way == "backward hook":
        linear.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    return linear


@pytest.mark.parametrize("way", ["subclass", "wrapper", "pre-hook", "hook", "backward hook"])
def test_what_a_layer_adds_is_run_or_refused(best_device, way):
    linear, x = doubling_layer(way, best_device), randn((3, 5), best_device)
    target = torch.arange(3, device=best_device)
    ours = sf.nn.LinearCrossEntropyLoss.from_linear(linear)(x, target)
    theirs = torch.nn.functional.cross_entropy(linear(x), target)
    torch.testing.assert_close(*[(each, torch.autograd.grad(each, x)) for each in (ours, theirs)])
    with pytest.raises(ValueError, match="linear has hooks or its own forward"):
        sf.nn.LinearSoftmax.from_linear(linear)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("has_residual", [False, True])
def test_autocast_gives_pytorchs_types(best_device, dtype, has_residual):
    leaves = layer(best_device, dtype, 4, 16, 9)
    residual = randn((4, 9), best_device) if has_residual else None
    with torch.autocast(best_device.type, torch.bfloat16):
        ours = sf.linear_softmax(*leaves, residual=residual)
        logits = torch.nn.functional.linear(*leaves)
        theirs = (logits + residual if has_residual else logits).softmax(-1)
    torch.testing.assert_close(ours, theirs, rtol=0.1, atol=1e-3)
    assert {each.dtype for each in torch.autograd.grad(ours[0, 0], leaves)} == {dtype}


def test_a_classifier_learns_as_well_as_the_unfused_one(best_device):
    centres = randn((10, 32), best_device, spread=0.6, grad=False)
    labels = torch.arange(4000, device=best_device) % 10
    points = centres[labels] + randn((4000, 32), best_device, seed=1, spread=1, grad=False)

    def accuracy_with(head_of):
        torch.manual_seed(0)
        body, linear = torch.nn.Linear(32, 32), torch.nn.Linear(32, 10)
        model = torch.nn.Sequential(body, torch.nn.ReLU(), head_of(linear)).to(best_device)
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for step in range(300):
            batch = slice(step % 20 * 100, step % 20 * 100 + 100)
            with torch.autocast(best_device.type, torch.bfloat16):
                probabilities = model(points[batch])
            optimiser.zero_grad()
            wanted = torch.nn.functional.one_hot(labels[batch], 10)
            (probabilities.float() - wanted).square().mean().backward()
            optimiser.step()
        return (model.eval()(points[2000:]).argmax(-1) == labels[2000:]).float().mean()

    fused = accuracy_with(lambda linear: sf.nn.LinearSoftmax.from_linear(linear, dropout=0.1))
    unfused = accuracy_with(
        lambda linear: torch.nn.Sequential(linear, torch.nn.Softmax(-1), torch.nn.Dropout(0.1))
    )
    assert unfused > 0.85
    assert fused > unfused - 0.01
