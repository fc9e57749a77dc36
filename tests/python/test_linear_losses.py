"""The linear losses against float64: every size, option and way of cutting the logits."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import (  # noqa: E402
    around,
    assert_accurate,
    head,
    layer,
    least_workspace,
    option_sets,
    randn,
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
every_type = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def check(operation, x, weight, target, bias=None, *, room=None, **options):
    """`room` is a multiple of the least workspace."""
    if room is not None:
        least = least_workspace(getattr(sf, operation), x, weight, target, bias, **options)
        options["max_workspace"] = int(least * room)
    assert_accurate(operation, x, weight, target, bias, **options)


@every_type
def test_sizes_around_every_tile(device, dtype):
    sizes = [(rows, 40, 300) for rows in (1, 2, 9, *around(64, 128, 256))]
    sizes += [(70, features, 200) for features in (1, 7, *around(64), 264)]
    sizes += [(70, 24, classes) for classes in (1, 2, 10, *around(128, 256), 8193)]
    for size in sizes:
        arguments = head(device, dtype, *size)
        check("linear_cross_entropy", *arguments)
        check("linear_token_logprobs", *arguments, entropy=True)


@every_type
@pytest.mark.parametrize("room", [1, 1.5, 4, None])
def test_every_workspace_with_whatever_is_kept(device, dtype, room, keep):
    for size in [(601, 264, 1101), ((3, 201), 40, 515), ((50, 9), 24, 100)]:
        check("linear_cross_entropy", *head(device, dtype, *size), room=room, reduction="sum")


@every_type
@pytest.mark.parametrize("room", [1, 2, 6])
def test_log_probabilities_in_every_workspace(device, dtype, room):
    arguments = head(device, dtype, 601, 264, 1101)
    check("linear_token_logprobs", *arguments, room=room, entropy=True)
    check("linear_token_logprobs", *arguments[:3], room=room, scale=-0.5, temperature=0.7)


@every_type
@pytest.mark.parametrize("room", [1, None])
def test_every_loss_option(device, dtype, room, keep):
    arguments = head(device, dtype, 230, 48, 777)
    weights = randn(777, device, seed=6, grad=False).abs()
    for options in [
        {"label_smoothing": 0.1, "z_loss": 0.01},
        {"class_weight": weights, "scale": 0.5, "temperature": 2.0},
        {"class_weight": weights, "label_smoothing": 1.0, "reduction": "sum"},
        {"softcap": 5.0, "label_smoothing": 0.2},
        {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.1},
    ]:
        check("linear_cross_entropy", *arguments, room=room, **options)


@every_type
@pytest.mark.parametrize("room", [1.6, None])
def test_every_score_option(device, dtype, room):
    rows, classes = (2, 210), 300
    x, weight, bias = layer(device, dtype, rows, 24, classes)
    for options in option_sets(device, dtype, rows[1], classes):
        options = {key: value for key, value in options.items() if key not in ("dropout", "seed")}
        # A hidden target has an infinite loss, so each row gets its best class, or is ignored.
        best = sf.linear_softmax_topk(x, weight, 1, bias, **options)
        target = torch.where(best.values > 0, best.indices, -100)[..., 0]
        check("linear_cross_entropy", x, weight, target, bias, room=room, z_loss=0.1, **options)
        check("linear_token_logprobs", x, weight, target, bias, room=room, entropy=True, **options)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("room", [1, None])
def test_any_strides(device, dtype, room, keep):
    x, weight, target, bias = head(device, dtype, (3, 131), 72, 530)
    transposed = weight.detach().T.contiguous().T.requires_grad_()
    check("linear_cross_entropy", x[:, :-1], transposed, target[:, 1:], bias, room=room)
    check("linear_cross_entropy", x.transpose(0, 1), weight, target.T.int(), room=room)
    check("linear_cross_entropy", x[..., 1::2], weight[:, 3:39], target, bias.float(), room=room)
    check("linear_cross_entropy", x[0, 0], weight, target[0, 0], bias, room=room)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("room", [1, None])
@pytest.mark.parametrize("trained", [0, 1, 3], ids=["x", "weight", "bias"])
def test_one_gradient_alone(device, dtype, room, trained):
    arguments = head(device, dtype, 400, 40, 600)
    frozen = [each if i == trained else each.detach() for i, each in enumerate(arguments)]
    check("linear_cross_entropy", *frozen, room=room, reduction="sum")


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize(("frozen", "features"), [(3, 280), (264, 280), (1, 1)])
def test_frozen_features_get_zeros_and_change_nothing_else(device, dtype, frozen, features, keep):
    x, weight, target, bias = head(device, dtype, (2, 210), features, 600)

    def gradients(**options):
        loss = sf.linear_cross_entropy(x, weight, target, bias, reduction="sum", **options)
        return list(torch.autograd.grad(loss, (x, weight, bias)))

    expected = gradients()
    expected[1][:, :frozen] = 0
    options = {"frozen_features": frozen, "reduction": "sum"}
    least = least_workspace(sf.linear_cross_entropy, x, weight, target, bias, **options)
    for limit in (None, least):
        own = gradients(frozen_features=frozen, max_workspace=limit)
        assert not own[1][:, :frozen].any()
        for each, wanted in zip(own, expected, strict=True):
            assert (each - wanted).norm() <= 4 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("frozen", [-1, 5])
def test_frozen_features_must_be_features(frozen):
    with pytest.raises(ValueError, match=f"frozen_features is {frozen}; expected 0 to 4"):
        sf.linear_cross_entropy(*head("cpu", torch.float32, 3, 4, 5), frozen_features=frozen)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("room", [1, None])
def test_confident_rows_keep_their_small_gradients(device, dtype, room, keep):
    """Had the passes rounded a logit differently, that would dwarf what is left of 1 - p."""
    _, weight, target, _ = head(device, dtype, 450, 64, 700)
    x = (weight.detach()[target.clamp(0)] * 1.5).requires_grad_()
    assert sf.linear_token_logprobs(x, weight, target).median() > -0.05
    check("linear_cross_entropy", x, weight, target, room=room)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_blocks_that_take_many_tiles(cuda, dtype, keep):
    arguments = head("cuda", dtype, 2500, 320, 9001)
    check("linear_cross_entropy", *arguments, label_smoothing=0.1)
    check("linear_token_logprobs", *arguments[:3], entropy=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_large_products_with_ragged_edges(cuda, transposed, keep):
    for size in [(301, 264, 1001), (304, 259, 1005)]:
        x, weight, target, _ = head("cuda", torch.bfloat16, *size)
        weight = weight.T.contiguous().T if transposed else weight
        check("linear_cross_entropy", x, weight, target)
        check("linear_cross_entropy", x.T.contiguous().T, weight, target, softcap=20.0)


def test_gradcheck(best_device):
    x, weight, target, bias = head(best_device, torch.float64, (2, 3), 4, 5)
    mask, temperature = randn(5, best_device, x.dtype), (x.detach()[..., 0].abs() + 1)

    def losses(x, weight, bias, mask, temperature):
        options = {"mask": mask, "temperature": temperature, "softcap": 3.0}
        return (
            sf.linear_cross_entropy(x, weight, target, bias, label_smoothing=0.1, z_loss=0.2),
            sf.linear_cross_entropy(x, weight, target, bias, z_loss=0.2, **options),
            *sf.linear_token_logprobs(x, weight, target, bias, entropy=True, **options),
        )

    assert torch.autograd.gradcheck(losses, (x, weight, bias, mask, temperature.requires_grad_()))
