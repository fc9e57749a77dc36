"""`divergence` and `linear_divergence`, against float64."""

import math

import numpy as np
import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from test_linear_losses_contract import peak_bytes  # noqa: E402
from unfused import assert_accurate, layer, least_workspace, option_sets, randn  # noqa: E402

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
every_type = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_kind = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def constant_options(device, dtype, rows, classes):
    for options in option_sets(device, dtype, rows, classes):
        kept = options.keys() - {"dropout", "seed"}
        yield {n: options[n].detach() if torch.is_tensor(options[n]) else options[n] for n in kept}


def layers(device, dtype, rows, classes):
    """In the order of the arguments. The teacher is wider."""
    x, weight, bias = layer(device, dtype, rows, 40, classes)
    teacher_x, teacher_weight, teacher_bias = layer(device, dtype, rows, 72, classes)
    return x, weight, teacher_x.detach(), teacher_weight.detach(), bias, -teacher_bias.detach()


def check_layers(*arguments, room=None, **options):
    if room is not None:
        least = least_workspace(sf.linear_divergence, *arguments, **options)
        options["max_workspace"] = int(least * room)
    assert_accurate("linear_divergence", *arguments, **options)


def step(function, student, *others, **options):
    loss = function(student, *others, **options)
    return loss, *torch.autograd.grad(loss.sum(), student)


def test_the_definitions():
    student, teacher = np.log([0.5, 0.25, 0.25]), np.log([0.125, 0.125, 0.75])
    p, q = np.exp(student), np.exp(teacher)
    m = 0.25 * q + 0.75 * p
    mixed = 0.25 * q @ np.log(q / m) + 0.75 * p @ np.log(p / m)
    found = [sf.divergence(student + 3, teacher, beta=beta) for beta in (0, 0.25, 1)]
    assert found == pytest.approx([q @ np.log(q / p), mixed, p @ np.log(p / q)], rel=1e-14)


@every_type
@every_kind
def test_every_length_and_layout(device, dtype, beta):
    for shape in [(70, 2), (33, 129), (5, 40_003), (2, 300_000), (9,)]:
        student = randn(shape, device, dtype)
        teacher = randn(shape, device, dtype, seed=1, grad=False)
        assert_accurate("divergence", student, teacher, beta=beta, reduction="none")
    student, teacher = randn((50, 64), device, dtype).T, randn((64, 100), device, dtype, grad=False)
    assert_accurate("divergence", student, teacher[:, 1::2], beta=beta)


# Around the lengths at which a GPU gives a row more lanes or segments, and then more chunks.
LENGTHS = [1, 9, 16, 17, 71, 128, 423, 504, 505, 1008, 1011, 1024, 3072, 8111, 8192, 16_128, 16_131]
LENGTHS += [2015, 2017, 2048, 4031, 4033, 4096, 4104]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("options", [{}, {"beta": 1.0}, {"beta": 0.5, "temperature": 0.7}], ids=str)
def test_a_row_has_the_same_bits_at_any_address_and_ignores_its_neighbours(device, dtype, options):
    for length in LENGTHS:
        rows = 3 + 3000 // length
        student = randn((rows, length), device, dtype)
        teacher = randn((rows, length), device, dtype, seed=1, grad=False)
        assert_accurate("divergence", student, teacher, reduction="none", **options)
        whole = step(sf.divergence, student, teacher, reduction="none", **options)
        room = torch.full((2, rows - 1, length + 11), math.nan, device=device, dtype=dtype)
        moved = room[0, :, 3:-8].copy_(student.detach()[1:]), room[1, :, 8:-3].copy_(teacher[1:])
        found = step(
            sf.divergence, moved[0].detach().requires_grad_(), moved[1], reduction="none", **options
        )
        assert all(own.equal(each[1:]) for own, each in zip(found, whole, strict=True)), length


@pytest.mark.parametrize("length", [5, 100, 1000, 5000, 20_000])
@every_kind
def test_special_rows_leave_the_others_alone(device, length, beta):
    student, teacher = randn((7, length), device), randn((7, length), device, seed=1, grad=False)
    options = {"beta": beta, "reduction": "none", "counted": torch.arange(7, device=device) != 1}
    clean = step(sf.divergence, student, teacher, **options)
    with torch.no_grad():
        student[1] = teacher[1] = teacher[2, -1] = math.nan
        student[3, 0], student[4] = math.inf, -math.inf
    losses, gradient = step(sf.divergence, student, teacher, **options)
    assert losses[2:5].isnan().all()
    others = [0, 1, 5, 6]
    assert losses[others].equal(clean[0][others])
    assert gradient[others].equal(clean[1][others])
    assert not gradient[1].any()


@every_type
@every_kind
def test_every_option(device, dtype, beta):
    student = randn((2, 40, 300), device, dtype)
    teacher = randn((2, 40, 300), device, dtype, seed=1, grad=False)
    counted = teacher[..., 0] > 0
    for options in constant_options(device, dtype, 40, 300):
        assert_accurate("divergence", student, teacher, beta=beta, **options)
    for own, reduction in [(counted, "mean"), (counted[:, :1], "mean"), (counted, "none")]:
        assert_accurate("divergence", student, teacher, beta=beta, counted=own, reduction=reduction)


def test_a_mixture_where_both_are_zero(device):
    for low in (-200, -math.inf):
        student = torch.tensor([0.0, 1, low], device=device, requires_grad=True)
        teacher = torch.tensor([1.0, 0, low], device=device)
        loss, gradient = step(sf.divergence, student, teacher, beta=0.5)
        expected = [0.1109, -0.0983, 0.0983, 0]
        assert [loss.item(), *gradient.tolist()] == pytest.approx(expected, abs=5e-5)


def test_an_infinite_row_that_is_not_used_has_no_gradient(device):
    student = torch.tensor([[0.0, 1, 2]] * 2, device=device, requires_grad=True)
    teacher = torch.tensor([[0, 1, -math.inf], [1, 1, 1]], device=device)
    sf.divergence(student, teacher, beta=1, reduction="none")[1].backward()
    assert student.grad[0].tolist() == [0, 0, 0]
    assert student.grad[1].isfinite().all()


def test_an_entry_that_only_one_model_rules_out(device):
    student = torch.tensor([0.0, 0], device=device, requires_grad=True)
    teacher = torch.tensor([0, -math.inf], device=device)
    losses = [sf.divergence(student, teacher, beta=beta).item() for beta in (0, 0.5, 1)]
    assert losses == pytest.approx([math.log(2), 0.75 * math.log(4 / 3), math.inf], rel=1e-6)
    assert step(sf.divergence, student, teacher, beta=0.5)[1].isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@every_kind
def test_equal_distributions_give_zeros(device, dtype, beta):
    x, weight, *_ = layers(device, dtype, 300, 2100)
    logits = x @ weight.T
    for results in (
        step(sf.divergence, logits, logits, beta=beta, temperature=2.0),
        step(sf.linear_divergence, x, weight, x, weight, beta=beta),
    ):
        assert not any(each.any() for each in results)


@every_kind
def test_close_distributions_keep_their_accuracy(device, beta):
    """Here the plain steps, which round each logit to 16 bits, are off by a factor."""
    x, weight, *_ = layers(device, torch.bfloat16, 300, 2100)
    other = (weight * (1 + 0.01 * randn(weight.shape, device, seed=4))).bfloat16()
    exact = sf.linear_divergence(x.double(), weight.double(), x.double(), other.double(), beta=beta)
    found = sf.linear_divergence(x, weight, x, other, beta=beta)
    assert found.item() == pytest.approx(exact.item(), rel=0.02)


def test_rows_that_do_not_count_and_hidden_entries_may_hold_anything(device):
    student, teacher = randn((4, 2000), device), randn((4, 2000), device, seed=1)
    options = {
        "counted": torch.tensor([True, False, True, True], device=device),
        "mask": torch.arange(2000, device=device) > 0,
        "beta": 0.5,
        "reduction": "none",
    }
    clean = step(sf.divergence, student, teacher, **options)
    with torch.no_grad():
        student[1], teacher[1], student[:, 0], teacher[:, 0], teacher[3, 5] = [math.nan] * 5
    losses, gradient = step(sf.divergence, student, teacher, **options)
    assert torch.equal(losses[:3], clean[0][:3])
    assert torch.equal(gradient[:3], clean[1][:3])
    assert losses[3].isnan()
    assert gradient[3, 0] == 0
    loss, gradient = step(sf.divergence, student, teacher, counted=False)
    assert loss.isnan()
    assert not gradient.any()


@every_type
@every_kind
@pytest.mark.parametrize("room", [1, 4, None])
def test_layers_in_every_workspace(device, dtype, beta, room, keep):
    arguments = layers(device, dtype, (2, 210), 2100 if device.type == "cuda" else 520)
    check_layers(*arguments, room=room, beta=beta, counted=arguments[2][..., 0] > 0)
    check_layers(*layers(device, dtype, 9, 130)[:4], room=room, beta=beta, reduction="sum")


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("room", [1, None])
def test_layers_with_every_option(device, dtype, room):
    arguments = layers(device, dtype, (2, 140), 300)
    own = [{"teacher_scale": 0.5, "teacher_softcap": 4.0, "scale": 2.0}, {"reduction": "none"}]
    for options in [*own, *constant_options(device, dtype, 140, 300)]:
        check_layers(*arguments, room=room, beta=0.5, **options)


def test_the_models_may_differ_in_type(device):
    x, weight, *teacher = layers(device, torch.float32, 300, 2100)[:4]
    narrow = [each.bfloat16() for each in teacher]
    expected = sf.linear_divergence(x, weight, *[each.float() for each in narrow])
    torch.testing.assert_close(
        sf.linear_divergence(x, weight, *narrow), expected, rtol=1e-3, atol=0
    )
    logits = x @ weight.T, narrow[0] @ narrow[1].T
    torch.testing.assert_close(sf.divergence(*logits), sf.divergence(logits[0], logits[1].float()))


def test_only_the_student_gets_gradients():
    student, teacher = layer("cpu", torch.float32, 4, 3, 5), layer("cpu", torch.float32, 4, 6, 5)
    sf.linear_divergence(*student[:2], *teacher[:2], student[2], teacher[2]).backward()
    assert all(each.grad is not None for each in student)
    assert all(each.grad is None for each in teacher)


def test_max_workspace_bounds_all_other_memory(best_device):
    x, weight, *others = layers(best_device, torch.bfloat16, 1000, 8000)[:4]

    def call():
        loss = sf.linear_divergence(x, weight, *others, beta=0.5, max_workspace=2**23)
        torch.autograd.grad(loss, (x, weight))

    assert peak_bytes(best_device, call) <= 2**23 + x.nbytes + weight.nbytes + 4096


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "beta is 1.5; expected 0 to 1"),
        ({"counted": torch.ones(4)}, TypeError, "counted has type torch.float32; expected bool"),
        ({"counted": [True] * 3}, ValueError, "counted has shape"),
        ({"teacher_x": torch.ones(3, 72)}, ValueError, r"teacher's logits have shape \(3, 5\)"),
        ({"teacher_weight": torch.ones(5, 2)}, ValueError, "for the teacher: weight has shape"),
        ({"teacher_bias": torch.ones(4)}, ValueError, "teacher_bias has shape"),
        ({"teacher_softcap": -1.0}, ValueError, "for the teacher: softcap is -1"),
        ({"mask": torch.ones(5, requires_grad=True)}, ValueError, "mask needs a gradient"),
    ],
)
def test_bad_arguments(changed, error, message):
    names = "x", "weight", "teacher_x", "teacher_weight"
    given = dict(zip(names, layers("cpu", torch.float32, 4, 5), strict=False))
    with pytest.raises(error, match=message):
        sf.linear_divergence(**given | changed)


def test_logits_that_do_not_fit_each_other():
    with pytest.raises(ValueError, match=r"teacher has shape \(2, 4\); expected \(2, 3\)"):
        sf.divergence(np.ones((2, 3)), np.ones((2, 4)))
    with pytest.raises(TypeError, match="expected float64 for both or neither"):
        sf.divergence(np.ones(3, np.float32), np.ones(3))
