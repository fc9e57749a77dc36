"""Where the CPU gives a vector lane to each row, a row's neighbours may not show in its result."""

import pytest
import torch
import torch.nn.functional as F

import softfuse as sf
from backends import normal
from reference import DTYPES, Reference
from unfused import assert_accurate, randn

CPU = torch.device("cpu")
TYPES = [torch.float32, torch.bfloat16, torch.float16]


def with_special_rows(x):
    """Along axis 1: a NaN, an infinity, an empty row and a row with one entry left."""
    x[0, 0, 1], x[0, -1, 4] = torch.nan, torch.inf
    x[0, :, 6], x[0, 1:, -1] = -torch.inf, -torch.inf
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"scale": 0.5}, {"lengths": 1000}], ids=str)
@pytest.mark.parametrize("shape", [(2, 2, 9), (2, 21, 83), (1, 700, 17)], ids=str)
@pytest.mark.parametrize("operation", ["softmax", "log_softmax"])
def test_special_rows_along_a_strided_axis(cpu, operation, shape, options, dtype):
    x = with_special_rows(normal(shape, dtype))
    Reference(x, 1, **options).check(operation, getattr(sf, operation)(x, 1, **options))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("shape", [(131, 2), (67, 23), (3, 5, 70)], ids=str)
def test_a_loss_over_few_classes_with_weights_and_ignored_rows(cpu, shape, reduction, dtype):
    x = randn(shape, CPU, dtype)
    target = randn(shape, CPU, seed=1).argmax(1)
    target.view(-1)[2::5] = -100
    weight = randn(shape[1], CPU, seed=2, grad=False).abs()
    weight[0] = 0
    assert_accurate("cross_entropy", x, target, dim=1, class_weight=weight, reduction=reduction)


@pytest.mark.parametrize("strided", [False, True], ids=["rows", "strided"])
def test_special_rows_among_plain_ones_in_a_loss(cpu, strided):
    x = with_special_rows(randn((2, 5, 70), CPU, grad=False))
    x[1, 2, 3] = 60  # A confident row keeps the digits of its loss.
    x = x if strided else x.mT.contiguous().mT
    target = torch.full((2, 70), 2)
    exact = x.double().requires_grad_()
    expected = sf.cross_entropy(exact, target, dim=1, reduction="none")
    found = sf.cross_entropy(x.requires_grad_(), target, dim=1, reduction="none")
    close = {"rtol": 2e-5, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(found.double(), expected, **close)
    assert 0 < found[1, 3] < 1e-20
    plain = expected.isfinite() & (expected > 1e-6)
    torch.testing.assert_close(found[plain], F.cross_entropy(x, target, reduction="none")[plain])
    (gradient,) = torch.autograd.grad(found.sum(), x)
    (exact_gradient,) = torch.autograd.grad(expected.sum(), exact)
    torch.testing.assert_close(gradient.double(), exact_gradient, **close)
