"""The forward kernels: their arguments, in order, and the shapes and types of their results.

A kernel's arguments are these and then the fields of `Scores`. Results that only a backward pass
needs are None unless `saves`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from softfuse._arguments import Dim

REDUCTIONS = ("none", "sum", "mean")
_SAVED_PER_ROW = 4
# The bits of linear_cross_entropy's `keeps`: the gradients that its forward pass already makes.
KEEPS_LOGITS, KEEPS_X, KEEPS_WEIGHT, KEEPS_BIAS = 1, 2, 4, 8


class Result(NamedTuple):
    shape: Sequence[Any] | None  # None: that of the first argument, in its usual layout.
    dtype: str | None = "reduced"  # None: that of the first argument.
    has_heads: bool = False


Results: TypeAlias = list[Result | None]


def reduced_axes(rank: int, dim: Dim) -> list[int]:
    """Axes out of range are for the library to refuse."""
    listed = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis for axis in range(rank) if axis in listed or axis - rank in listed]


def reduced_shape(shape: Sequence[Any], dim: Dim, keepdim: bool = False) -> list[Any]:
    if dim == -1 and not keepdim:  # Saves host time in the usual case.
        return list(shape[:-1])
    axes = reduced_axes(len(shape), dim)
    kept = [axis for axis in range(len(shape)) if keepdim or axis not in axes]
    return [1 if axis in axes else shape[axis] for axis in kept]


def _normalise(saves: bool, x: Any, dim: Dim, dtype: str | None, *_: Any) -> Results:
    return [Result(None, dtype)]


def _logsumexp(saves: bool, x: Any, dim: Dim, *_: Any) -> Results:
    rows = Result(reduced_shape(x.shape, dim))
    return [rows, *[rows if saves else None] * 2]


def _softmax_state(saves: bool, x: Any, dim: Dim, *_: Any) -> Results:
    return [Result(reduced_shape(x.shape, dim))] * 2


def _state_logsumexp(saves: bool, largest: Any, total: Any) -> Results:
    return [Result(largest.shape)]


def _merge_states(saves: bool, *halves: Any) -> Results:
    shape = next((half.shape for half in halves if half.ndim > 0), ())
    return [Result(shape, state_type(halves))] * 2


def state_type(arrays: Sequence[Any]) -> str:
    return "float64" if any(each.dtype.itemsize == 8 for each in arrays) else "float32"


def _merge_outputs(saves: bool, *parts: Any) -> Results:
    shape = parts[0].shape
    return [Result(shape, None), *[Result(shape[:-1], state_type(parts))] * 2]


def _product(operands: Sequence[Any], has_state: bool, has_heads: bool = False) -> Results:
    """With the rows of the first operand and the columns of the last.

    Shapes that do not fit are for the library to refuse.
    """
    rank = max(each.ndim for each in operands)
    batch = [1] * (rank - 2)
    for each in operands:
        sizes = [1] * (rank - each.ndim) + list(each.shape[:-2])
        batch = [other if own == 1 else own for own, other in zip(batch, sizes, strict=False)]
    rows = [*batch, *operands[0].shape[-2:-1]]
    state = Result(rows) if has_state else None
    return [Result([*rows, *operands[-1].shape[-1:]], None, has_heads), state, state]


def _softmax_matmul(saves: bool, a: Any, v: Any, return_state: bool, *_: Any) -> Results:
    return _product([a, v], saves or return_state)


def _attention(
    saves: bool, q: Any, k: Any, v: Any, sinks: Any, scale: Any, return_state: bool, *_: Any
) -> Results:
    return _product([q, k, v], saves or return_state, has_heads=True)


def _cross_entropy(
    saves: bool,
    logits: Any,
    target: Any,
    dim: int | None,
    class_weight: Any,
    ignore_index: int,
    reduction: int,
    *_: Any,
) -> Results:
    return _losses(saves, reduced_shape(logits.shape, -1 if dim is None else dim), reduction)


def _losses(saves: bool, rows: Sequence[Any], reduction: int) -> Results:
    return [
        Result(rows if REDUCTIONS[reduction] == "none" else ()),
        Result([*rows, _SAVED_PER_ROW]) if saves else None,
        Result(()) if saves and REDUCTIONS[reduction] == "mean" else None,
    ]


def _token_logprobs(
    saves: bool, logits: Any, target: Any, ignore_index: int, entropy: bool, *_: Any
) -> Results:
    rows = logits.shape[:-1]
    return [
        Result(rows),
        Result(rows) if entropy else None,
        Result([*rows, _SAVED_PER_ROW]) if saves else None,
    ]


def _softmax_topk(saves: bool, x: Any, k: int, *_: Any) -> Results:
    return [Result([*x.shape[:-1], k], dtype) for dtype in ("reduced", "int64")]


def _linear(
    saves: bool, x: Any, weight: Any, bias: Any, residual: Any, dtype: str | None, *_: Any
) -> Results:
    return [Result([*x.shape[:-1], weight.shape[0]], dtype)]


def _linear_topk(
    saves: bool, x: Any, weight: Any, bias: Any, residual: Any, k: int, *_: Any
) -> Results:
    return _softmax_topk(saves, x, k)


def padded_length(classes: Any) -> Any:
    """Of a row of kept logits. A GPU multiplies faster if they start on cache lines."""
    return (classes + 63) // 64 * 64


def _linear_cross_entropy(
    saves: bool,
    x: Any,
    weight: Any,
    bias: Any,
    target: Any,
    max_workspace: int | None,
    tf32: bool,
    keeps: int,
    class_weight: Any,
    ignore_index: int,
    reduction: int,
    *_: Any,
) -> Results:
    rows = x.shape[:-1]
    return [
        *_losses(saves, rows, reduction),
        Result([*rows, padded_length(weight.shape[0])], None) if keeps & KEEPS_LOGITS else None,
        Result(x.shape, "reduced" if is_float16(x) else None) if keeps & KEEPS_X else None,
        Result(weight.shape) if keeps & KEEPS_WEIGHT else None,
        Result(weight.shape[:1]) if keeps & KEEPS_BIAS else None,
    ]


def is_float16(array: Any) -> bool:
    """Whose gradients would underflow until a loss scale has been applied."""
    return str(array.dtype).removeprefix("torch.") == "float16"


def _linear_token_logprobs(
    saves: bool,
    x: Any,
    weight: Any,
    bias: Any,
    target: Any,
    max_workspace: int | None,
    tf32: bool,
    *others: Any,
) -> Results:
    return _token_logprobs(saves, x, target, *others)


RESULTS: dict[str, Callable[..., Results]] = {
    "softmax": _normalise,
    "log_softmax": _normalise,
    "logsumexp": _logsumexp,
    "softmax_state": _softmax_state,
    "state_logsumexp": _state_logsumexp,
    "merge_states": _merge_states,
    "cross_entropy": _cross_entropy,
    "token_logprobs": _token_logprobs,
    "softmax_topk": _softmax_topk,
    "softmax_matmul": _softmax_matmul,
    "attention": _attention,
    "merge_outputs": _merge_outputs,
    "linear_softmax": _linear,
    "linear_log_softmax": _linear,
    "linear_softmax_topk": _linear_topk,
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_token_logprobs": _linear_token_logprobs,
}
