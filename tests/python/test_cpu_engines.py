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
# With so few rows or classes that nothing is packed.
LAYERS += [(1, 33, 1030), (2, 64, 3), (5, 95, 7), (23, 200, 301), (301, 161, 19), (70, 40, 2)]


def laid_out(matrix, layout):
    """The same values, with NaN all around them."""
    rows, columns = matrix.shape
    if layout == "transposed":
        return laid_out(matrix.T, "rows").T
    step = 2 if layout == "spaced" else 1
    frame = torch.full((rows + 40, step * columns + 40), torch.nan, dtype=matrix.dtype)
    view = frame[3 : 3 + rows, 5 : 5 + step * columns : step]
    return view.copy_(matrix.detach()).requires_grad_()


def assert_same_for_teams(results):
    before = sf.get_num_threads()
    try:
        for one, more in zip(results(1), results(5), strict=True):
            assert torch.equal(one, more)
    finally:
        sf.set_num_threads(before)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", ["rows", "transposed", "spaced"])
@pytest.mark.parametrize("sizes", LAYERS, ids=str)
def test_the_edges_of_blocks(cpu, dtype, layout, sizes):
    x, weight, bias = layer(CPU, dtype, *sizes)
    assert_accurate("linear_log_softmax", laid_out(x, layout), laid_out(weight, layout), bias)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("small", [0, 1], ids=["x", "weight"])
@pytest.mark.parametrize("lines", [(130, 140), (3, 141), (8, 141), (141, 7)], ids=str)
def test_a_subnormal_times_a_large_number(cpu, dtype, small, lines):
    factors = [randn((rows, 70), CPU, seed=rows, spread=0.5, grad=False) for rows in lines]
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

    assert_same_for_teams(results)


# Whole chunks; a short last one; x too large to stay packed; and a long sum in parts.
HEADS = [(70, 40, 512), (33, 65, 1283), (260, 2100, 300), (130, 96, 9000)]
FUSED = [{}, {"reduction": "none"}, {"scale": 0.7, "temperature": 1.3, "z_loss": 0.01}]


@pytest.mark.parametrize("options", FUSED, ids=str)
@pytest.mark.parametrize("sizes", HEADS, ids=str)
def test_a_fused_loss(cpu, sizes, options):
    assert_accurate("linear_cross_entropy", *head(CPU, torch.bfloat16, *sizes), **options)


def test_a_fused_loss_with_chunks_that_are_hidden_or_far_down(cpu):
    x, weight, target, bias = head(CPU, torch.bfloat16, 70, 40, 1100)
    with torch.no_grad():
        bias[:256], bias[512:768] = -torch.inf, -200
    target[target >= 0] = target[target >= 0] % 200 + 900
    assert_accurate("linear_cross_entropy", x, weight, target, bias)


@pytest.mark.parametrize(
    "sizes",
    [(200, 130, 9000), (40, 300, 5000), (600, 64, 700), (13, 300, 900), (900, 500, 60)],
    ids=str,
)
def test_tiles_that_follow_the_team_or_keep_their_x(cpu, sizes):
    x, weight, target, _ = head(CPU, torch.bfloat16, *sizes)
    with torch.no_grad():
        x[:, :5] = 0
        x[3, :5], weight[:, :5] = 2.0**-127, 2.0**126 * weight[:, :5].sign()

    def results(threads):
        sf.set_num_threads(threads)
        loss = sf.linear_cross_entropy(x, weight, target)
        return sf.linear_softmax(x, weight), *torch.autograd.grad(loss, (x, weight))

    with torch.no_grad():
        expected = (x[3].double() @ weight.double().T).log_softmax(-1)
        error = sf.linear_log_softmax(x, weight)[3] - expected
    assert error.norm() <= torch.finfo(x.dtype).eps * expected.norm()
    assert_same_for_teams(results)


@pytest.mark.parametrize("dtype", [*TYPES, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 7, 5), (3, 40, 531), (1, 3, 20000)], ids=str)
def test_gradients_with_a_lane_for_each_row(cpu, dtype, shape):
    x = randn(shape, CPU, dtype)
    target = x.detach().argsort(1)[:, -2]
    target[:, 1::3] = -100
    assert_accurate("softmax", x, 1, scale=0.5)
    assert_accurate("log_softmax", x, 1)
    assert_accurate("logsumexp", x, 1)
    assert_accurate("cross_entropy", x, target, dim=1, reduction="sum")
    assert_accurate("cross_entropy", x, target, dim=1, reduction="sum", label_smoothing=0.1)

    def results(threads):
        sf.set_num_threads(threads)
        return torch.autograd.grad(sf.softmax(x, 1), x, x.detach().flip(1))

    assert_same_for_teams(results)


@pytest.mark.parametrize("centre", [0, -40, 250, -260, 3e4])
@pytest.mark.parametrize("length", [9, 31, 33, 2047, 2048 + 17])
def test_bfloat16_softmax_is_within_its_last_place_around_any_max(cpu, centre, length):
    x = (centre + randn((5, length), CPU, spread=8, grad=False)).bfloat16()
    expected = x.double().softmax(-1)
    last_place = torch.exp2(expected.log2().floor() - 7)
    assert ((sf.softmax(x) - expected).abs() <= 0.56 * last_place + 2.0**-126).all()


@pytest.mark.parametrize("k", [3, 40, 200, 600])
@pytest.mark.parametrize("rows", [2, 50])
def test_classes_that_tie_across_chunks_go_to_the_lower_index(cpu, rows, k):
    x, weight = (randn((lines, 16), CPU, seed=lines, grad=False).round() for lines in (rows, 5000))
    expected = (x @ weight.T).argsort(dim=-1, descending=True, stable=True)[:, :k]
    assert torch.equal(sf.linear_softmax_topk(x, weight, k).indices, expected)
