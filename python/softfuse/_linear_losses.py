"""A linear layer and then a loss, in bounded memory."""

import math
from collections.abc import Collection
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse import _kernels, _native
from softfuse._arguments import integer
from softfuse._arrays import Adapter, Array, ArrayT, Numbers, adapter_for
from softfuse._linear import Layer, accept_layer
from softfuse._losses import accept_loss
from softfuse._scores import ScoreOptions, Scores, accept_scores

_ON_CPU, _ON_CUDA = (_native.default_max_workspace(is_cuda) for is_cuda in (False, True))


def linear_cross_entropy(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    target: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    class_weight: Array | Numbers | None = None,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    max_workspace: int | None = None,
    tf32: bool = False,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`cross_entropy(x @ weight.T + bias, target, dim=-1)`, within a memory limit.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`.
        target: `(...)`, a class index for each row. It is never shifted.
        bias: `(classes,)`.
        max_workspace: The limit, in bytes, on all memory but the inputs, the results and the
            returned gradients. The default is 3 GiB on CUDA and 128 MiB on the CPU, or more if the
            rows need it.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
        **score: See `ScoreOptions`. The other options are those of `cross_entropy`.

    Returns:
        A scalar, or shape `(...)` with `reduction="none"`. It is float32 for 16-bit operands.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_cross_entropy(x, weight, torch.tensor([2]))  # The logits are 1, 2 and 3.
        tensor(0.4076)
    """
    operation = "linear_cross_entropy"
    adapter = adapter_for(operation, "x", x, weight, target, bias, class_weight, score)
    layer, _ = accept_layer(operation, adapter, Layer(x, weight, bias, None))
    limit = accept_limit(operation, max_workspace)
    options = class_weight, ignore_index, reduction, label_smoothing, z_loss
    accepted = accept_loss(operation, adapter, layer.x, *options)
    scores = accept_scores(operation, adapter, layer.x, score)
    loss: ArrayT = adapter.call(
        operation,
        *layer[:3],
        adapter.accept_kind(operation, "target", target, layer.x, "i"),
        limit,
        bool(tf32),
        0 if reduction == "none" else _choose_kept(adapter, layer, scores, limit),
        *accepted,
        *scores,
    )[0]
    return loss


@overload
def linear_token_logprobs(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    target: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    ignore_index: int = -100,
    entropy: Literal[False] = False,
    max_workspace: int | None = None,
    tf32: bool = False,
    **score: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def linear_token_logprobs(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    target: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    ignore_index: int = -100,
    entropy: Literal[True],
    max_workspace: int | None = None,
    tf32: bool = False,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, ArrayT]: ...
def linear_token_logprobs(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    target: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    ignore_index: int = -100,
    entropy: bool = False,
    max_workspace: int | None = None,
    tf32: bool = False,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`token_logprobs(x @ weight.T + bias, target)`, within a memory limit.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`.
        target: `(...)`, a class index for each row. It is never shifted.
        bias: `(classes,)`.
        ignore_index: Rows with this target give 0.
        entropy: Also return each row's entropy, in nats.
        max_workspace: The limit in bytes, as in `linear_cross_entropy`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
        **score: See `ScoreOptions`. The scores are made from the logits.

    Returns:
        `logprobs`, or `(logprobs, entropy)`, of shape `(...)`. They are float32 for 16-bit
        operands.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_token_logprobs(x, weight, torch.tensor([2]), entropy=True)
        (tensor([-0.4076]), tensor([0.8324]))
    """
    operation = "linear_token_logprobs"
    adapter = adapter_for(operation, "x", x, weight, target, bias, score)
    layer, _ = accept_layer(operation, adapter, Layer(x, weight, bias, None))
    results = adapter.call(
        operation,
        *layer[:3],
        adapter.accept_kind(operation, "target", target, layer.x, "i"),
        accept_limit(operation, max_workspace),
        bool(tf32),
        integer(operation, "ignore_index", ignore_index, "an integer", 64),
        bool(entropy),
        *accept_scores(operation, adapter, layer.x, score),
    )
    return (results[0], results[1]) if entropy else results[0]


def accept_limit(operation: str, max_workspace: object) -> int | None:
    if max_workspace is None:
        return None
    limit = integer(operation, "max_workspace", max_workspace, "an integer number of bytes", 64)
    if limit < 0:
        raise ValueError(f"{operation}: max_workspace is {limit}; expected a number of bytes")
    return limit


def _choose_kept(adapter: Adapter, layer: Layer, scores: Scores, limit: int | None) -> int:
    arrays = layer._asdict() | {"mask": scores.mask, "temperatures": scores.temperatures}
    wanted = [name for name, array in arrays.items() if adapter.expects_gradient(array)]
    return choose_kept(layer.x, layer.weight, wanted, limit, layer.x.is_cuda) if wanted else 0


def choose_kept(
    x: Any, weight: Any, wanted: Collection[str], limit: int | None, is_cuda: bool
) -> int:
    """Which gradients the forward pass makes, so that the backward pass need not make the logits.

    This is decided here, from shapes alone, because a compiler must know the results' sizes.
    """
    of_x, of_weight, of_bias = [name in wanted for name in ("x", "weight", "bias")]
    if "mask" in wanted or "temperatures" in wanted or not wanted:
        return 0
    rows, (classes, features) = math.prod(x.shape[:-1]), weight.shape
    size = x.dtype.itemsize
    total = limit if limit is not None else _ON_CUDA if is_cuda else _ON_CPU
    # More than the smallest tiles need.
    room = total - ((4 << 20) + 256 * rows + 8192 * features + 16 * classes)
    row_bytes = _kernels.padded_length(classes) * size * 9 // 8
    if of_weight and not _kernels.is_float16(x) and rows * row_bytes <= room:
        return _kernels.KEEPS_LOGITS

    sum_size = max(size, 4)
    room -= rows * features * (sum_size if _kernels.is_float16(x) else size) if of_x else 0
    room -= classes * features * sum_size if of_weight else 0
    # With fewer rows at a time, adding to the weight's gradient costs what a product would.
    if min(rows, 1024 if is_cuda else 256) * row_bytes > room:
        return 0
    return (
        (_kernels.KEEPS_X if of_x else 0)
        | (_kernels.KEEPS_WEIGHT if of_weight else 0)
        | (_kernels.KEEPS_BIAS if of_bias else 0)
    )
