"""The CPU's bfloat16 instructions work in whole blocks, take subnormals as 0, and on AMX also serve
float32. None of that may show."""

import pytest
import torch

import softfuse as sf
from unfused import assert_accurate, attention_step, head, heads, layer, randn

CPU = torch.device("cpu")
TYPES = [torch.bfloat16, torch.float32]
# Rows, features and classes: small; with the weight on the left; large enough to split float32.
LAYERS = [(9, 1, 15), (17, 31, 33), (7, 1100, 50), (49, 257, 211), (145, 65, 161), (130, 545, 129)]


def laid_out(matrix, layout):
    """The same values, with NaN all around them."""
    rows, columns = matrix.shape
    if layout == "transposed":
        return laid_out(matrix.T, "rows").T
    step = 2 if layout == "spaced" else 1
    frame = torch.full((rows + 40, step * columns + 40), torch.nan, dtype=matrix.dtype)
    view = frame[3 : 3 + rows, 5 : 5 + step * columns : step]
    return view.copy_(matrix.detach()).requires_grad_()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", ["rows", "transposed", "spaced"])
@pytest.mark.parametrize("sizes", LAYERS, ids=str)
def test_the_edges_of_blocks(cpu, dtype, layout, sizes):
    x, weight, bias = layer(CPU, dtype, *sizes)
    assert_accurate("linear_log_softmax", laid_out(x, layout), laid_out(weight, layout), bias)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("small", [0, 1], ids=["x", "weight"])
def test_a_subnormal_times_a_large_number(cpu, dtype, small):
    factors = [randn((rows, 70), CPU, seed=rows, spread=0.5, grad=False) for rows in (130, 140)]
    factors[small] *= 2.0**-126
    factors[1 - small] *= 2.0**125
    x, weight = (each.to(dtype) for each in factors)
    expected = (x.double() @ weight.double().T).log_softmax(-1)
    error = (sf.linear_log_softmax(x, weight) - expected).norm() / expected.norm()
    assert error <= 2 * torch.finfo(dtype).eps


def test_subnormal_keys_count_in_attention(cpu):
    q, k, v = (each.detach() for each in heads(CPU, torch.bfloat16, 40, 70, 24))
    small = k * 2.0**-127
    expected = sf.attention(q.double(), small.double() * 2.0**127, v.double(), scale=0.25)
    found = sf.attention(q * 2.0**125, small, v, scale=1.0)
    assert (found - expected).norm() <= 2 * torch.finfo(q.dtype).eps * expected.norm()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("extreme", [-torch.inf, "lowest"])
def test_an_extreme_weight_hides_its_class(cpu, dtype, extreme):
    x, weight, _ = (each.detach() for each in layer(CPU, dtype, 130, 64, 130))
    x[:, 5] = 1
    weight[7, 5] = torch.finfo(dtype).min if extreme == "lowest" else extreme
    expected = (x.double() @ weight.double().T).softmax(-1)
    found = sf.linear_softmax(x, weight)
    assert not found[:, 7].any()
    assert (found - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_nan_spoils_its_own_row_alone(cpu, dtype):
    x, weight, _ = (each.detach() for each in layer(CPU, dtype, 130, 64, 130))
    expected = sf.linear_softmax(x, weight)
    bits = x.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits[3, 9] = -1  # A NaN whose rounding would carry.
    found = sf.linear_softmax(x, weight)
    assert found[3].isnan().all()
    assert torch.equal(found[:3], expected[:3])
    assert torch.equal(found[4:], expected[4:])


def test_a_split_keeps_every_bit(cpu):
    """Each logit is one exact product, which needs the last plane of one operand."""
    full = 1 + torch.rand(160, 160, generator=torch.Generator().manual_seed(0))
    for x, weight in (full, torch.eye(160)), (torch.eye(160), full.T):
        expected = sf.linear_log_softmax(0 * x, weight, residual=full)
        assert torch.equal(sf.linear_log_softmax(x, weight), expected)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_any_thread_count_between_pytorchs_products(cpu, dtype):
    operands = heads(CPU, dtype, 300, 300, 40, q_heads=(3,))
    upstream = randn((3, 300, 40), CPU, dtype, seed=9, grad=False)
    x, weight, target, _ = head(CPU, dtype, 300, 70, 1100)

    def results(threads):
        sf.set_num_threads(threads)
        logits = x @ weight.T  # On AMX, it sets up the same registers.
        loss = sf.linear_cross_entropy(x, weight, target)
        step = attention_step(operands, upstream, causal=True)
        return logits, loss, *torch.autograd.grad(loss, (x, weight)), *step

    before = sf.get_num_threads()
    try:
        for one, more in zip(results(1), results(5), strict=True):
            assert torch.equal(one, more)
    finally:
        sf.set_num_threads(before)
