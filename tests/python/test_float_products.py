"""A GPU splits float32 operands into narrower pieces. No result may show that."""

import math

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import assert_accurate, heads, layer  # noqa: E402

LARGEST = torch.finfo(torch.float32).max


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_infinite_weight_hides_its_class(device, tf32, transposed):
    x, weight, _ = (each.detach() for each in layer(device, torch.float32, 70, 96, 200))
    x[:, 40] = 300 * x[:, 40].abs()
    x[::2, 40] = 2  # Whose lower pieces are 0.
    weight[:, 40] = 0
    weight[7, 40] = -math.inf
    weight = weight.T.contiguous().T if transposed else weight
    found = sf.linear_log_softmax(x, weight, tf32=tf32)
    assert (found[:, 7] == -math.inf).all()
    assert found.isfinite().sum() == 70 * 199


def test_an_infinite_value_stays_so(device):
    q, k, v = (each.detach() for each in heads(device, torch.float32, 70, 100, 64))
    v[:, 50, 3] = math.inf
    found = sf.attention(q, k, v)
    assert (found[..., 3] == math.inf).all()
    assert found.isfinite().sum() == 2 * 70 * 63


@pytest.mark.parametrize("largest_in", [0, 1])
def test_the_largest_number_is_an_operand_like_any_other(device, largest_in):
    operands = [each.detach() for each in layer(device, torch.float32, 70, 96, 200)[:2]]
    operands[largest_in][:, 5] = LARGEST * operands[largest_in][:, 5].sign()
    operands[1 - largest_in][:, 5] = 2.0**-126
    x, weight = operands
    expected = (x.double() @ weight.double().T).softmax(-1)
    torch.testing.assert_close(sf.linear_softmax(x, weight).double(), expected, rtol=2e-5, atol=0)


def test_features_of_any_scale(device):
    scales = 2.0 ** torch.linspace(-90, 90, 96, device=device)
    x, weight, bias = layer(device, torch.float32, 70, 96, 200)
    assert_accurate("linear_softmax", x * scales, weight / scales, bias)
    q, k, v = heads(device, torch.float32, 70, 100, 96)
    assert_accurate("attention", q * scales, k / scales, v)


@pytest.mark.parametrize(("rows", "features", "classes"), [(200, 20_000, 136), (20_000, 40, 136)])
def test_long_sums_do_not_shrink(best_device, rows, features, classes):
    """Tensor cores round toward zero, which terms of one sign would pile up."""
    x, weight, _ = layer(best_device, torch.float32, rows, features, classes)
    assert_accurate("linear_log_softmax", x.abs(), weight.abs() / features**0.5)
