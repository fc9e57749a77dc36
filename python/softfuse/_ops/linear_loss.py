"""A linear layer and then a loss, in bounded memory."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse import _native
from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._ops.examples import Example, Sizes, labels
from softfuse._ops.linear import (
    autocast_layer,
    check_layer,
    layer_example,
    layer_products,
    on_logits,
)
from softfuse._ops.loss import (
    cross_entropy_steps,
    loss_shapes,
    token_logprobs_steps,
    token_results,
    token_shapes,
    without_ignored_rows,
)
from softfuse._scores import ScoreOptions
from softfuse._shapes import type_name
from softfuse._steps import constant, namespace, widened
from softfuse._types import REDUCTIONS

# The bits of a linear loss's `keeps`: the gradients that its forward pass already makes.
KEEPS_LOGITS, KEEPS_X, KEEPS_WEIGHT, KEEPS_BIAS = 1, 2, 4, 8
KEPT = ("kept_logits", "kept_x", "kept_weight", "kept_bias")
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
    frozen_features: int = 0,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`cross_entropy(x @ weight.T + bias, target, dim=-1)`, within a memory limit.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`, or float32 beside a 16-bit `x`.
        target: `(...)`, a class index for each row. It is never shifted.
        bias: `(classes,)`.
        frozen_features: So many first columns of `weight` get a gradient of 0, which takes no
            product.
        max_workspace: The limit, in bytes, on all memory but the inputs, the results and the
            returned gradients. The default is 3 GiB on CUDA and 128 MiB on the CPU, or more if the
            rows need it.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        **score: See `ScoreOptions`. The other options are those of `cross_entropy`.

    Returns:
        A scalar, or shape `(...)` with `reduction="none"`. It is float32 for 16-bit operands.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_cross_entropy(x, weight, torch.tensor([2]))  # The logits are 1, 2 and 3.
        tensor(0.4076)
    """
    given = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "target": target,
        "class_weight": class_weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "max_workspace": max_workspace,
        "tf32": tf32,
    }
    if frozen_features != 0:
        given["frozen_features"] = frozen_features
    loss: ArrayT = call(_CROSS_ENTROPY, given, score)[0]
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
    predictions: Literal[False] = False,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    batch_invariant: bool = False,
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
    entropy: bool = False,
    predictions: Literal[True],
    max_workspace: int | None = None,
    tf32: bool | None = None,
    batch_invariant: bool = False,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, ...]: ...
@overload
def linear_token_logprobs(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    target: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    ignore_index: int = -100,
    entropy: Literal[True],
    predictions: Literal[False] = False,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    batch_invariant: bool = False,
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
    predictions: bool = False,
    max_workspace: int | None = None,
    tf32: bool | None = None,
    batch_invariant: bool = False,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`token_logprobs(x @ weight.T + bias, target)`, within a memory limit.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`, or float32 beside a 16-bit `x`.
        target: `(...)`, a class index for each row, or `(..., k)`. It is never shifted.
        bias: `(classes,)`.
        ignore_index: This target gives 0. A row that has no other costs nothing.
        entropy: Also return each row's entropy, in nats.
        predictions: Also return each row's first largest class, as `token_logprobs` does.
        max_workspace: The limit in bytes, as in `linear_cross_entropy`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        batch_invariant: Give a row's results the same bits in any batch.
        **score: See `ScoreOptions`. The scores are made from the logits.

    Returns:
        `logprobs`, in the shape of `target`; or a tuple of that, and `entropy` and `predictions` as
        asked. Floats are float32 for 16-bit operands.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_token_logprobs(x, weight, torch.tensor([2]), entropy=True)
        (tensor([-0.4076]), tensor([0.8324]))
    """
    given = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "target": target,
        "ignore_index": ignore_index,
        "entropy": entropy,
        "max_workspace": max_workspace,
        "tf32": tf32,
    }
    if predictions:
        given["predictions"] = True
    if batch_invariant:
        given["batch_invariant"] = True
    return token_results(call(_TOKENS, given, score), entropy, predictions)


def _shapes(given: Given, saves: bool) -> dict[str, Result]:
    return loss_shapes(given["x"].shape[:-1], given["reduction"], saves) | kept_shapes(given, saves)


def kept_shapes(given: Given, saves: bool) -> dict[str, Result]:
    x, weight, keeps = given["x"], given["weight"], given.get("keeps", 0) if saves else 0
    shapes = {}
    if keeps & KEEPS_LOGITS:
        shapes["kept_logits"] = Result(
            [*x.shape[:-1], _padded_length(weight.shape[0])], like="weight"
        )
    if keeps & KEEPS_X:
        shapes["kept_x"] = Result(x.shape, REDUCED if _is_float16(x) else None)
    if keeps & KEEPS_WEIGHT:
        shapes["kept_weight"] = Result(weight.shape, REDUCED)
    if keeps & KEEPS_BIAS:
        shapes["kept_bias"] = Result(weight.shape[:1], REDUCED)
    return shapes


def _padded_length(classes: Any) -> Any:
    """Of a row of kept logits. A GPU multiplies faster if they start on cache lines."""
    return (classes + 63) // 64 * 64


def _is_float16(array: Any) -> bool:
    """Whose gradients would underflow until a loss scale has been applied."""
    return type_name(array.dtype) == "float16"


def choose_kept(given: Given, wanted: Collection[str], is_cuda: bool) -> Given:
    """Which gradients the forward pass makes, so that the backward pass need not make the logits.

    This is decided here, from shapes alone, because a compiler must know the results' sizes.
    """
    if REDUCTIONS[given["reduction"]] == "none" or "mask" in wanted or "temperatures" in wanted:
        return {}
    of_x, of_weight, of_bias = [name in wanted for name in ("x", "weight", "bias")]
    x, limit = given["x"], given.get("max_workspace", _ON_CUDA if is_cuda else _ON_CPU)
    rows, (classes, features) = math.prod(x.shape[:-1]), given["weight"].shape
    size = given["weight"].dtype.itemsize
    # More than the smallest tiles need.
    room = limit - ((4 << 20) + 256 * rows + 8192 * features + 16 * classes)
    # A row of logits with its share of the scratch memory, and copies of x and its gradient.
    row_bytes = _padded_length(classes) * size * 9 // 8 + (size + max(size, 4)) * features
    stripe = min(rows, 1024 if is_cuda else 256)
    of_teacher = classes * max(size, 4) if "teacher_x" in given else 0
    # Kept logits are in an order of their own, so nothing may cut them up between the passes.
    may_keep_logits = of_weight and not (_is_float16(given["weight"]) or given.get("may_shard"))
    if may_keep_logits and rows * row_bytes + stripe // 4 * of_teacher <= room:
        return {"keeps": KEEPS_LOGITS}

    sum_size = max(size, 4)
    room -= rows * features * (sum_size if _is_float16(x) else size) if of_x else 0
    room -= classes * features * sum_size if of_weight else 0
    # With fewer rows at a time, adding to the weight's gradient costs what a product would.
    if stripe * (row_bytes + of_teacher) > room:
        return {}
    return {"keeps": KEEPS_X * of_x | KEEPS_WEIGHT * of_weight | KEEPS_BIAS * of_bias}


def _steps(
    loss: Callable[..., Any], x: Any, weight: Any, target: Any, bias: Any = None, **options: Any
) -> Any:
    if frozen := options.pop("frozen_features", 0):
        weight = namespace(x).concatenate([constant(weight[:, :frozen]), weight[:, frozen:]], 1)
    if options.get("style", "exact") == "exact":
        x = without_ignored_rows(x, target, -1, options.get("ignore_index", -100))
    return on_logits(loss, widened(x, weight.dtype), weight, bias, target=target, **options)


def _example(sizes: Sizes) -> Example:
    return layer_example(sizes, target=labels(sizes))


_CROSS_ENTROPY = Operator(
    "linear_cross_entropy",
    _shapes,
    keeps=("saved", "denominator", *KEPT),
    added=("frozen_features",),
    check=check_layer,
    products=layer_products,
    autocast=autocast_layer,
    before_backward=choose_kept,
    steps=functools.partial(_steps, cross_entropy_steps),
    example=_example,
)
_TOKENS = Operator(
    "linear_token_logprobs",
    token_shapes,
    keeps=("saved",),
    added=("predictions", "batch_invariant"),
    check=check_layer,
    products=layer_products,
    autocast=autocast_layer,
    steps=functools.partial(_steps, token_logprobs_steps),
    example=_example,
)
