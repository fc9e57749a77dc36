"""Losses and log-probabilities of targets."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._arguments import UNSET, Array, ArrayT, Numbers, one_dim
from softfuse._calls import add_scores, call
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._ops.examples import Example, Normal, Sizes, labels
from softfuse._ops.last_axis import accept_along, is_last
from softfuse._scores import ScoreOptions
from softfuse._shapes import reduced_shape, type_name
from softfuse._steps import Rows, Style, arange, cast, gather, mean_of, namespace, widened
from softfuse._types import REDUCTIONS

_SAVED_PER_ROW = 4  # kSavedPerRow in losses.h.


def cross_entropy(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int | None = None,
    class_weight: Array | Numbers | None = None,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    axis: int | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """The loss of `torch.nn.functional.cross_entropy`, with score options and a z-loss.

    Args:
        logits: `(..., classes)`, or with the classes along `dim`.
        target: Class indices, in the shape of `logits` without `dim`; or class probabilities, in
            the shape of `logits`.
        dim: The class axis. It defaults to the last, but is required if `logits` has more than two
            axes. `axis` is another name for it.
        class_weight: `(classes,)`.
        ignore_index: Rows with this target add nothing to the loss or its denominator.
        reduction: How the rows' losses are combined.
        label_smoothing: The share of each target that is spread over the visible classes.
        z_loss: Adds this times `logsumexp ** 2` for each row that is not ignored.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        A scalar, or one loss for each row with `reduction="none"`. It is float32 for 16-bit logits.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))  # ln 4
        tensor(1.3863)
    """
    if axis is not None and dim is not None:
        raise TypeError(f"cross_entropy: got dim={dim} and axis={axis}; expected one of them")
    given = {
        "x": logits,
        "target": target,
        "dim": dim if axis is None else axis,
        "class_weight": class_weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
    }
    loss: ArrayT = call(_CROSS_ENTROPY, given, score)[0]
    return loss


@overload
def token_logprobs(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: Literal[False] = False,
    predictions: Literal[False] = False,
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def token_logprobs(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: bool = False,
    predictions: Literal[True],
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, ...]: ...
@overload
def token_logprobs(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: Literal[True],
    predictions: Literal[False] = False,
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, ArrayT]: ...
def token_logprobs(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: bool = False,
    predictions: bool = False,
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> Any:
    """The log-probability of each row's target.

    Args:
        logits: `(..., classes)`, or with the classes along `dim`.
        target: Class indices, in the shape of `logits` without `dim`. With one more axis at the
            end, each row has several.
        dim: The class axis. `axis` is another name for it.
        ignore_index: This target gives 0. A row that has no other is not read.
        entropy: Also return each row's entropy, in nats.
        predictions: Also return each row's first largest class, or -1 if the row is ignored, is
            empty or has a NaN.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        `logprobs`, in the shape of `target`; or a tuple of that, and `entropy` and `predictions` as
        asked. Those have a value for each row. Floats are float32 for 16-bit logits.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.token_logprobs(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor([-1.3863,  0.0000])
    """
    given = {"x": logits, "target": target, "ignore_index": ignore_index, "entropy": entropy}
    if predictions:
        given["predictions"] = True
    dim = one_dim("token_logprobs", dim, axis)
    if is_last(dim):
        results = call(_TOKENS, given, score)
    else:
        framework, accepted, _ = accept_along(_TOKENS, add_scores(_TOKENS, given, score), dim)
        results = framework.call(_TOKENS, accepted)
    return token_results(results, entropy, predictions)


def token_results(results: Sequence[Any], entropy: bool, predictions: bool) -> Any:
    if not predictions:
        return (results[0], results[1]) if entropy else results[0]
    best = results[:3][-1]  # Absent entropies may keep their place before it.
    return (results[0], results[1], best) if entropy else (results[0], best)


def loss_shapes(
    rows: Sequence[Any], reduction: int, saves: bool, models: int = 1
) -> dict[str, Result]:
    shapes = {"out": Result(rows if REDUCTIONS[reduction] == "none" else (), REDUCED)}
    if saves:
        shapes["saved"] = Result([*rows, models * _SAVED_PER_ROW], REDUCED)
    if saves and REDUCTIONS[reduction] == "mean":
        shapes["denominator"] = Result((), REDUCED)
    return shapes


def _cross_entropy_shapes(given: Given, saves: bool) -> dict[str, Result]:
    dim = given.get("dim")
    rows = reduced_shape(given["x"].shape, -1 if dim is None else dim)
    return loss_shapes(rows, given["reduction"], saves)


def token_shapes(given: Given, saves: bool) -> dict[str, Result]:
    rows = given["x"].shape[:-1]
    shapes = {"logprobs": Result([*rows, *given["target"].shape[len(rows) :][:1]], REDUCED)}
    if given["entropy"]:
        shapes["entropies"] = Result(rows, REDUCED)
    if given.get("predictions"):
        shapes["predicted"] = Result(rows, "int64")
    if saves:
        shapes["saved"] = Result([*rows, _SAVED_PER_ROW], REDUCED)
    return shapes


def cross_entropy_steps(
    logits: Any,
    target: Any,
    *,
    dim: int = -1,
    class_weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    **score: Any,
) -> Any:
    rows = _rows_of_loss(logits, target, dim, ignore_index, **score)
    xp, logs = rows.xp, rows.log_softmax()
    has_labels = target.ndim < logs.ndim
    is_plain = has_labels and class_weight is None and not (label_smoothing or z_loss)
    if is_plain and rows.style != "exact":
        losses = -_of_targets(rows, logs, target)
        return losses if reduction == "none" else getattr(losses, reduction)()
    classes = arange(logs.shape[dim], logs).reshape(-1, *[1] * (logs.ndim - 1 - rows.axes[0]))
    weights = xp.ones_like(classes) if class_weight is None else class_weight.reshape(classes.shape)
    weights = cast(weights, logs.dtype)
    counted = target != ignore_index if has_labels else xp.ones_like(logs.sum(dim), dtype=bool)
    of_rows = weights.reshape(-1)[target * counted] * counted if has_labels else counted
    if has_labels and not label_smoothing:
        losses = -of_rows * _of_targets(rows, logs, target * counted)
    else:
        share = cast(rows.along(target) == classes if has_labels else target, logs.dtype)
        visible = rows.hide(xp.ones_like(logs), 0)
        smoothing = label_smoothing * visible / visible.sum(axis=dim, keepdims=True).clip(1, None)
        share = ((1 - label_smoothing) * share + smoothing) * weights
        losses = -(share * xp.where((share == 0) & xp.isinf(logs), 0, logs)).sum(dim)
    if z_loss:
        losses = z_loss * rows.logsumexp() ** 2 + losses
    losses = xp.where(counted, losses, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return mean_of(losses.sum(), of_rows.sum())


def token_logprobs_steps(
    logits: Any,
    target: Any,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: bool = False,
    predictions: bool = False,
    **score: Any,
) -> Any:
    rows = _rows_of_loss(logits, target, dim, ignore_index, **score)
    xp, logs = rows.xp, rows.log_softmax()
    counted = target != ignore_index if rows.style == "exact" else None
    chosen = target if counted is None else target * counted
    has_several = target.ndim == logs.ndim
    if has_several:
        results = [gather(xp.moveaxis(logs, dim, -1), chosen, -1)]
    else:
        results = [_of_targets(rows, logs, chosen)]
    if counted is not None:
        results[0] = xp.where(counted, results[0], 0)
        counted = counted.any(-1) if has_several else counted
    if entropy:
        finite = xp.where(xp.isinf(logs), 0, logs) if rows.style == "exact" else logs
        entropies = -(xp.exp(logs) * finite).sum(dim)
        results.append(entropies if counted is None else xp.where(counted, entropies, 0))
    if predictions:
        best, has_one = rows.scores.argmax(dim), xp.amax(rows.scores, dim) > -math.inf
        results.append(best if counted is None else xp.where(counted & has_one, best, -1))
    return tuple(results) if entropy or predictions else results[0]


def without_ignored_rows(x: Any, target: Any, dim: int, ignore_index: int) -> Any:
    """They may hold NaN, which would reach the derivatives."""
    if "float" in type_name(target.dtype):
        return x
    counted = target != ignore_index
    counted = counted.any(-1) if target.ndim == x.ndim else counted
    return namespace(x).where(namespace(x).moveaxis(counted[..., None], -1, dim), x, 0)


def _rows_of_loss(
    logits: Any, target: Any, dim: int, ignore_index: int, style: Style = "exact", **score: Any
) -> Rows:
    if style == "usual":  # A PyTorch user takes a loss from float32 logits.
        logits = widened(logits, namespace(logits).float32)
    elif style == "exact":
        logits = without_ignored_rows(logits, target, dim, ignore_index)
    return Rows(logits, dim, style=style, **score)


def _of_targets(rows: Rows, logs: Any, target: Any) -> Any:
    [dim] = rows.axes
    indices = rows.along(target) if target.ndim else target[None]
    return gather(logs, indices, dim).squeeze(dim)


def _example(sizes: Sizes) -> Example:
    return {"logits": Normal(sizes.shape), "target": labels(sizes)}


_CROSS_ENTROPY = Operator(
    "cross_entropy",
    _cross_entropy_shapes,
    keeps=("saved", "denominator"),
    labels={"x": "logits"},
    gradient_orders={"x": "same"},
    steps=cross_entropy_steps,
    example=_example,
)
_TOKENS = Operator(
    "token_logprobs",
    token_shapes,
    keeps=("saved",),
    added=("predictions",),
    labels={"x": "logits"},
    gradient_orders={"x": "same"},
    steps=token_logprobs_steps,
    example=_example,
)
