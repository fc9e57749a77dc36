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
    """The log-probability of each row's target.

    Args:
        logits: `(..., classes)`, or with the classes along `dim`.
        target: Class indices, in the shape of `logits` without `dim`.
        dim: The class axis. `axis` is another name for it.
        ignore_index: Rows with this target give 0.
        entropy: Also return each row's entropy, in nats.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        `logprobs`, or `(logprobs, entropy)`, in the shape of `target`. They are float32 for 16-bit
        logits.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.token_logprobs(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor([-1.3863,  0.0000])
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
