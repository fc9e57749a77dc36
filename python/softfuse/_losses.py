"""Losses and log-probabilities of targets."""

from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._arguments import UNSET, integer, real
from softfuse._arrays import Adapter, Array, ArrayT, Numbers, adapter_for
from softfuse._kernels import REDUCTIONS
from softfuse._last_axis import accept_axis, move_to_last
from softfuse._scores import ScoreOptions, accept_scores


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
    """The loss of `torch.nn.functional.cross_entropy`; float32 for 16-bit logits.

    Args:
        logits: The scores are made from these.
        target: A class index for each row, or class probabilities in the shape of `logits`.
        dim: The classes' axis: the last, but required above rank 2. `axis` is another name for it.
        class_weight: One for each class.
        ignore_index: Rows with this target count for nothing.
        reduction: How the rows' losses are combined.
        label_smoothing: The share of each target that is spread over the visible classes.
        z_loss: Adds this times `logsumexp ** 2` for each counted row.
        **score: See `ScoreOptions`.
    """
    operation = "cross_entropy"
    adapter = adapter_for(operation, "logits", logits, target, class_weight, score)
    x = adapter.accept(operation, "logits", logits)
    if axis is not None:
        if dim is not None:
            raise TypeError(f"{operation}: got dim={dim} and axis={axis}; expected one of them")
        dim = axis
    options = class_weight, ignore_index, reduction, label_smoothing, z_loss
    loss: ArrayT = adapter.call(
        operation,
        x,
        adapter.accept_kind(operation, "target", target, x, "if"),
        None if dim is None else integer(operation, "dim", dim, "an integer"),
        *accept_loss(operation, adapter, x, *options),
        *accept_scores(operation, adapter, x, score),
    )[0]
    return loss


def accept_loss(
    operation: str,
    adapter: Adapter,
    x: Any,
    class_weight: Any,
    ignore_index: object,
    reduction: object,
    label_smoothing: object,
    z_loss: object,
) -> tuple[Any, int, int, float, float]:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(f"{operation}: reduction is {reduction!r}; expected one of {REDUCTIONS}")
    if class_weight is not None:
        [class_weight] = adapter.companions(operation, {"class_weight": class_weight}, x)
        adapter.refuse_gradient(
            operation, "class_weight", class_weight, "softfuse does not compute"
        )
    return (
        class_weight,
        integer(operation, "ignore_index", ignore_index, "an integer", 64),
        REDUCTIONS.index(reduction),
        real(operation, "label_smoothing", label_smoothing),
        real(operation, "z_loss", z_loss),
    )


@overload
def token_logprobs(
    logits: ArrayT | Numbers,
    target: Array | Numbers,
    *,
    dim: int = -1,
    ignore_index: int = -100,
    entropy: Literal[False] = False,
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
    entropy: Literal[True],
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
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> Any:
    """The log-probability of each row's target along `dim`, or `axis`; float32 for 16-bit logits.

    With `entropy`, a pair whose second is each row's entropy in nats. Ignored rows give 0.
    """
    operation = "token_logprobs"
    adapter = adapter_for(operation, "logits", logits, target, score)
    x = adapter.accept(operation, "logits", logits)
    scores = accept_scores(operation, adapter, x, score)
    if (dim := accept_axis(operation, x, dim, axis)) != -1:
        x, scores = move_to_last(operation, adapter, x, scores, dim)
    results = adapter.call(
        operation,
        x,
        adapter.accept_kind(operation, "target", target, x, "i"),
        integer(operation, "ignore_index", ignore_index, "an integer", 64),
        bool(entropy),
        *scores,
    )
    return (results[0], results[1]) if entropy else results[0]
