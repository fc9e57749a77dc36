"""The linear losses at sizes at which they put their counted rows first, and skip the others."""

import math

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from test_linear_losses import check  # noqa: E402
from test_linear_losses_contract import step  # noqa: E402
from unfused import head, randn  # noqa: E402

ROWS = (2, 333)
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
narrow_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def layer_for(device, dtype, rows=ROWS, features=72):
    """Without a bias. A GPU skips rows only of a larger layer."""
    return head(device, dtype, rows, features, 2500 if device.type == "cuda" else 300)[:3]


def ignoring(target, count):
    """All but so many, which lie anywhere."""
    order = torch.randperm(target.numel(), generator=torch.Generator().manual_seed(count))
    return target.clamp(0).where(order.view_as(target).to(target.device) < count, -100)


@narrow_types
@pytest.mark.parametrize("room", [1, 3, None])
def test_any_number_of_counted_rows(device, dtype, room, keep):
    x, weight, target = layer_for(device, dtype)
    for count in (1, 64, 65, 257, 666):
        check("linear_cross_entropy", x, weight, ignoring(target, count), room=room)
    loss, *gradients = step(x, weight, ignoring(target, 0), reduction="sum")
    assert not any(each.any() for each in (loss, *gradients))


@sixteen_bits
@pytest.mark.parametrize("room", [1, None])
def test_each_row_keeps_its_own_options(device, dtype, room, keep):
    x, weight, target = layer_for(device, dtype)
    classes = len(weight)
    bias, weights = randn(classes, device, dtype), randn(classes, device, seed=6, grad=False).abs()
    temperature = randn(ROWS, device, seed=3, grad=False).abs() + 0.5
    added = randn((*ROWS, classes), device, dtype, seed=2, grad=False)
    target = ignoring(target // 2, 300)
    shown = (added > -1).scatter(-1, target.clamp(0)[..., None], True)
    for options in [
        {"softcap": 4.0, "temperature": 0.7},
        {"softcap": 200.0, "scale": 30.0},
        {"temperature": temperature, "z_loss": 0.01, "class_weight": weights},
        {"mask": shown, "scale": -0.5},
        {"mask": added, "softcap": 5.0, "temperature": temperature},
        {"mask": added[0, 0].float(), "lengths": target.clamp(0) + 9},
        {"causal": "lower_right", "piece": (0, classes + 400)},
    ]:
        check("linear_cross_entropy", x, weight, target, room=room, **options)
        tokens = {name: options[name] for name in options.keys() - {"z_loss", "class_weight"}}
        check("linear_token_logprobs", x, weight, target, bias, room=room, entropy=True, **tokens)
    for options in [{}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "softcap": 4.0}]:
        check("linear_cross_entropy", x, weight, target, bias, room=room, **options)


@pytest.mark.parametrize("shift", [-100, -20, 30, 100])
def test_logits_of_any_size(device, shift, keep):
    """Beyond a range, a row's weights no longer share one offset."""
    x, weight, target = (each.detach() for each in layer_for(device, torch.bfloat16))
    x[..., :2], weight[:, 0], weight[:, 1] = 0, shift, 0
    x[0, ::2, 0], x[:, 100:200, 1], weight[256:512, 1] = 1, 1, -60
    x, weight = x.requires_grad_(), weight.requires_grad_()
    loss, *gradients = step(x, weight, target)
    exact, *expected = step(x.double(), weight.double(), target)
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
    for own, other in zip(gradients, expected, strict=True):
        assert (own - other)[..., 2:].norm() < 2**-7 * other[..., 2:].norm()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_hidden_states_of_any_size(device, size, keep):
    x, weight, target = layer_for(device, torch.bfloat16)
    check("linear_cross_entropy", x * size, weight * (3 / size), target)


@narrow_types
def test_layouts_of_the_operands(device, dtype, keep):
    x, weight, target = layer_for(device, dtype, features=75)
    check("linear_cross_entropy", x[:, :-1], weight.T.contiguous().T, target[:, 1:].int())
    check("linear_cross_entropy", x.transpose(0, 1), weight, target.T, room=2)
    check("linear_cross_entropy", x[..., 3:67], weight[:, :64].T.contiguous().T, target)
    check("linear_cross_entropy", x, weight, target, frozen_features=5, room=2)


@narrow_types
def test_what_is_ignored_or_hidden_may_hold_anything(device, dtype, keep):
    x, weight, target = layer_for(device, dtype)
    target = ignoring(target.clamp(1), 100)
    shown = torch.arange(len(weight), device=device) > 0
    clean = step(x, weight, target, mask=shown)
    with torch.no_grad():
        x[target < 0], weight[0] = math.nan, math.nan
    assert all(map(torch.equal, clean, step(x, weight, target, mask=shown)))
    with torch.no_grad():
        spoilt = tuple((target >= 0).nonzero()[0])
        x[spoilt] = math.nan
    _, of_x, of_weight = step(x, weight, target, mask=shown)
    assert of_x.isnan().any(-1).nonzero().tolist() == [[each.item() for each in spoilt]]
    assert not of_weight[0].any()


@sixteen_bits
def test_long_sums_that_are_cut_into_pieces(cuda, dtype, keep):
    x, weight, target, _ = head("cuda", dtype, 4500, 520, 20_001)
    for count in (300, 4500):
        check("linear_cross_entropy", x, weight, ignoring(target, count))
    check("linear_cross_entropy", x, weight[:2100], target.clamp(max=2099), max_workspace=2**25)


def test_a_graph_follows_its_targets(cuda, keep):
    x, weight, target = layer_for(torch.device("cuda"), torch.bfloat16)
    stream, graph, own = torch.cuda.Stream(), torch.cuda.CUDAGraph(), ignoring(target, 10)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x, weight, own, reduction="sum")
    with torch.cuda.graph(graph, stream=stream):
        results = step(x, weight, own, reduction="sum")
    for count in (666, 0, 130):
        own.copy_(ignoring(target, count))
        graph.replay()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            assert all(map(torch.equal, results, step(x, weight, own, reduction="sum")))


@sixteen_bits
@pytest.mark.parametrize("rows", [5, ROWS])
def test_sixteen_bit_states_beside_a_float32_head(device, dtype, rows, keep):
    x, weight, target = layer_for(device, torch.float32, rows)
    x = x.detach().to(dtype).requires_grad_()
    loss, of_x, of_weight = step(x, weight, target, scaled_by=256.0)
    expected = step(x.float(), weight, target, scaled_by=256.0)
    torch.testing.assert_close((loss, of_weight), expected[::2])
    torch.testing.assert_close(of_x, expected[1].to(dtype), rtol=2**-6, atol=1e-4)
    own, widened = (sf.linear_token_logprobs(each, weight, target) for each in (x, x.float()))
    torch.testing.assert_close(own, widened)
    with pytest.raises(TypeError, match="weight has type"):
        sf.linear_cross_entropy(x.float(), weight.to(dtype), target)


@narrow_types
@pytest.mark.parametrize("spoilt", [math.nan, math.inf])
def test_a_counted_row_that_is_not_finite_spoils_the_gradients(device, dtype, spoilt):
    x, weight, target = layer_for(device, dtype)
    x = x.detach().clone()
    x[0, 5, 3], target[0, 5] = spoilt, 1
    logprobs, entropy = sf.linear_token_logprobs(x.requires_grad_(), weight, target, entropy=True)
    for loss in (logprobs, logprobs + entropy):
        of_x, of_weight = torch.autograd.grad(loss.sum(), (x, weight), retain_graph=True)
        assert of_x.isnan().any(-1).nonzero().tolist() == [[0, 5]]
        assert of_weight.isnan().any()
