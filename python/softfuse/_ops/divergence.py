"""Divergences between a student's and a teacher's softmax, for distillation."""

import math
from typing import Any, Literal

from typing_extensions import Unpack

from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import Given, Operator, Product, Result
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.linear import (
    autocast_layer,
    check_layer,
    layer_example,
    layer_products,
    logits_steps,
)
from softfuse._ops.linear_loss import KEPT, choose_kept, kept_shapes
from softfuse._ops.loss import loss_shapes
from softfuse._scores import ScoreOptions
from softfuse._steps import Rows, Style, cast, constant, mean_of, namespace, widened


def divergence(
    student: ArrayT | Numbers,
    teacher: Array | Numbers,
    *,
    beta: float = 0.0,
    counted: Array | Numbers | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """The KL or Jensen-Shannon divergence between the softmaxes of two arrays of logits.

    Args:
        student: `(..., classes)`. Only it gets a gradient.
        teacher: In the same shape.
        beta: 0 gives `KL(teacher ‖ student)`, and 1 `KL(student ‖ teacher)`. Between them it is
            `beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m)`, for the mixture
            `m = beta * teacher + (1 - beta) * student`.
        counted: Booleans, one for each row. The other rows give 0, and a mean leaves them out.
        reduction: How the rows' divergences are combined.
        **score: See `ScoreOptions`. They apply to both. There is no factor of `temperature ** 2`.

    Returns:
        A scalar, or shape `(...)` with `reduction="none"`. It is float32 for 16-bit logits.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.divergence(torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0]), beta=0.5)
        tensor(0.1109)
    """
    given = {
        "x": student,
        "teacher": constant(teacher),
        "beta": beta,
        "counted": counted,
        "reduction": reduction,
    }
    loss: ArrayT = call(_DIVERGENCE, given, score)[0]
    return loss


def linear_divergence(
    x: ArrayT | Numbers,
    weight: Array | Numbers,
    teacher_x: Array | Numbers,
    teacher_weight: Array | Numbers,
    bias: Array | Numbers | None = None,
    teacher_bias: Array | Numbers | None = None,
    *,
    beta: float = 0.0,
    counted: Array | Numbers | None = None,
    reduction: Literal["none", "sum", "mean"] = "mean",
    teacher_scale: float | None = None,
    teacher_softcap: float | None = None,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`divergence` of two linear layers' logits, within a memory limit.

    Args:
        x: `(..., features)`, the student's. Only it, `weight` and `bias` get gradients.
        weight: `(classes, features)`.
        teacher_x: `(..., teacher's features)`.
        teacher_weight: `(classes, teacher's features)`.
        bias: `(classes,)`, as is `teacher_bias`.
        teacher_scale: The teacher's `scale`, as `teacher_softcap` is its `softcap`.
        max_workspace: The limit in bytes, as in `linear_cross_entropy`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        **score: See `ScoreOptions`. `scale` and `softcap` are the student's, and the others apply
            to both. The remaining options are those of `divergence`.

    Returns:
        A scalar, or shape `(...)` with `reduction="none"`. It is float32 for 16-bit operands.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
        >>> sf.linear_divergence(x, weight, x, -weight, beta=0.5)
        tensor(0.1109)
    """
    given = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "teacher_x": constant(teacher_x),
        "teacher_weight": constant(teacher_weight),
        "teacher_bias": constant(teacher_bias),
        "teacher_scale": 1.0 if teacher_scale is None else teacher_scale,
        "teacher_softcap": teacher_softcap,
        "beta": beta,
        "counted": counted,
        "reduction": reduction,
        "max_workspace": max_workspace,
        "tf32": tf32,
    }
    loss: ArrayT = call(_LINEAR, given, score)[0]
    return loss


def _shapes(given: Given, saves: bool) -> dict[str, Result]:
    return loss_shapes(given["x"].shape[:-1], given["reduction"], saves, models=2)


def _linear_shapes(given: Given, saves: bool) -> dict[str, Result]:
    return _shapes(given, saves) | kept_shapes(given, saves)


def _teacher(given: Given) -> Given:
    return {"x": given["teacher_x"], "weight": given["teacher_weight"]}


def _check(operation: str, given: Given) -> None:
    check_layer(operation, given)
    check_layer(f"{operation}, for the teacher", _teacher(given))


def _autocast(given: Given, dtype: Any) -> Given:
    of_teacher = autocast_layer(_teacher(given), dtype)
    return autocast_layer(given, dtype) | {f"teacher_{n}": each for n, each in of_teacher.items()}


def _products(given: Given) -> list[Product]:
    [of_teacher] = layer_products(_teacher(given))
    return [*layer_products(given), Product(of_teacher.terms, "teacher_x", "teacher_weight")]


def _counted_rows(x: Any, counted: Any) -> Any:
    """The others may hold NaN, which would reach the derivatives."""
    return x if counted is None else namespace(x).where(counted[..., None], x, 0)


def _steps(
    student: Any,
    teacher: Any,
    *,
    beta: float = 0.0,
    counted: Any = None,
    reduction: str = "mean",
    style: Style = "exact",
    of_teacher: Given | None = None,
    **score: Any,
) -> Any:
    xp = namespace(student)

    def logs_of(logits: Any, options: Given) -> Any:
        logits = widened(logits, xp.float32) if style == "usual" else logits
        return Rows(_counted_rows(logits, counted), style=style, **options).log_softmax()

    def zeroed(logs: Any, where: Any) -> Any:
        return xp.where(where == -math.inf, 0, logs) if style == "exact" else logs

    def kl(own: Any, other: Any) -> Any:
        return (xp.exp(own) * (zeroed(own, own) - zeroed(other, own))).sum(-1)

    p, q = logs_of(student, score), logs_of(constant(teacher), score | (of_teacher or {}))
    if beta in (0, 1):
        losses = kl(p, q) if beta else kl(q, p)
    else:
        larger = xp.maximum(constant(p), q)
        shift = zeroed(larger, larger)
        weights = (1 - beta) * xp.exp(zeroed(p, larger) - shift) + beta * xp.exp(q - shift)
        mixture = shift + xp.log(weights)
        losses = beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)
    if counted is None:
        return losses if reduction == "none" else getattr(losses, reduction)()
    counted = xp.broadcast_to(counted, losses.shape)
    losses = xp.where(counted, losses, 0)
    if reduction == "mean":
        return mean_of(losses.sum(), cast(counted.sum(), losses.dtype))
    return losses if reduction == "none" else losses.sum()


def _linear_steps(
    x: Any,
    weight: Any,
    teacher_x: Any,
    teacher_weight: Any,
    bias: Any = None,
    teacher_bias: Any = None,
    *,
    teacher_scale: float | None = None,
    teacher_softcap: float | None = None,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    style: Style = "exact",
    **options: Any,
) -> Any:
    def logits_of(x: Any, weight: Any, bias: Any) -> Any:
        x = _counted_rows(widened(x, weight.dtype), options.get("counted"))
        return logits_steps(x, weight, bias, style=style)

    own = {"scale": 1.0 if teacher_scale is None else teacher_scale, "softcap": teacher_softcap}
    teacher = logits_of(teacher_x, teacher_weight, teacher_bias)
    return _steps(logits_of(x, weight, bias), teacher, style=style, of_teacher=own, **options)


def _linear_example(sizes: Sizes) -> Example:
    teacher = layer_example(sizes._replace(features=2 * sizes.features))
    return layer_example(sizes, teacher_x=teacher["x"], teacher_weight=teacher["weight"])


_DIVERGENCE = Operator(
    "divergence",
    _shapes,
    keeps=("saved", "denominator"),
    labels={"x": "student"},
    gradient_orders={"x": "same"},
    steps=_steps,
    example=lambda sizes: {"student": Normal(sizes.shape), "teacher": Normal(sizes.shape)},
)
_LINEAR = Operator(
    "linear_divergence",
    _linear_shapes,
    keeps=("saved", "denominator", *KEPT),
    check=_check,
    products=_products,
    autocast=_autocast,
    before_backward=choose_kept,
    steps=_linear_steps,
    example=_linear_example,
)
