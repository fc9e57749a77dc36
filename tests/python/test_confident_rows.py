"""A row whose target has nearly all the probability keeps its loss and gradient."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import randn  # noqa: E402


def confident(device, dtype, rows, classes):
    """Logits whose targets have a lead of 5 to 40, and those targets."""
    x = randn((rows, classes), device, spread=1, grad=False)
    target = torch.arange(rows, device=device) * 997 % classes
    lead = torch.linspace(5, 40, rows, device=device) + x.logsumexp(-1)
    x = x.scatter(-1, target[:, None], lead[:, None]).to(dtype)
    return x.requires_grad_(), target


def exact(scores, target):
    """The losses, and the targets' gradients."""
    gaps = scores.detach().double() - scores.detach().double().gather(-1, target[:, None])
    rest = gaps.exp().scatter(-1, target[:, None], 0).sum(-1)
    return rest.log1p(), -rest / (1 + rest)


def assert_relative(found, expected):
    torch.testing.assert_close(
        found.double(), expected, rtol=2e-5 if found.itemsize > 2 else 2**-7, atol=0
    )


def check(losses, x, target, factor=1.0):
    expected, slope = exact(x * factor, target)
    assert_relative(losses, expected)
    [gradient] = torch.autograd.grad(losses.sum(), x)
    assert_relative(gradient.gather(-1, target[:, None])[:, 0], slope * factor)


def test_two_classes(device):
    x = torch.tensor([[30.0, 0]], device=device, requires_grad=True)
    loss = sf.cross_entropy(x, torch.tensor([0], device=device))
    [gradient] = torch.autograd.grad(loss, x)
    found = [loss.item(), *gradient[0].tolist()]
    assert found == pytest.approx([9.358e-14, -9.358e-14, 9.358e-14], rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("classes", [2, 13, 100, 1280, 1281, 5000, 300_001])
def test_every_kernel(device, dtype, classes):
    x, target = confident(device, dtype, 40 if classes < 10_000 else 3, classes)
    none, shown = {"reduction": "none"}, torch.ones(classes, dtype=torch.bool, device=device)
    check(sf.cross_entropy(x, target, **none), x, target)
    check(sf.cross_entropy(x, target, temperature=2.0, **none), x, target, 0.5)
    check(sf.cross_entropy(x, target, mask=shown, **none), x, target)
    check(sf.cross_entropy(x.T.contiguous(), target, dim=0, **none), x, target)
    one_hot = torch.nn.functional.one_hot(target, classes).to(dtype)
    check(sf.cross_entropy(x, one_hot, **none), x, target)
    check(-sf.token_logprobs(x, target, entropy=True)[0], x, target)
    check(-sf.token_logprobs(x, torch.stack([target * 0, target], -1))[:, 1], x, target)


def test_class_weights_that_float32_cannot_hold(device):
    x, target = confident(device, torch.float32, 20, 50)
    weights = torch.full([50], 0.1, dtype=torch.float64, device=device)
    check(10 * sf.cross_entropy(x, target, class_weight=weights, reduction="none"), x, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(40, 304), (304, 2304)])
@pytest.mark.parametrize("masks", [False, True])
def test_from_a_layer(device, dtype, rows, classes, masks, keep):
    """With the identity for x, the weight's columns are the logits, and so is its gradient."""
    logits, target = confident(device, dtype, rows, classes)
    x = torch.eye(rows, device=device, dtype=dtype, requires_grad=True)
    options = {"mask": torch.ones(classes, dtype=torch.bool, device=device)} if masks else {}
    expected, slope = exact(logits, target)
    assert_relative(-sf.linear_token_logprobs(x, logits.T, target, **options), expected)
    loss = sf.linear_cross_entropy(x, logits.T, target, reduction="sum", **options)
    [gradient] = torch.autograd.grad(loss, logits)
    found = gradient.gather(-1, target[:, None])[:, 0].double()
    torch.testing.assert_close(found, slope, rtol=2e-5 if dtype.itemsize > 2 else 2**-6, atol=0)
