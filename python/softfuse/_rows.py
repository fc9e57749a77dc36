"""Operations over the rows of one array."""

from typing import Any

from typing_extensions import Unpack

from softfuse import _native
from softfuse._arguments import UNSET, Dim, axes
from softfuse._arrays import SHORTCUTS, ArrayT, Numbers, adapter_for
from softfuse._scores import ScoreOptions, pack_scores
from softfuse._states import SoftmaxState, accept_state


def softmax(
    x: ArrayT | Numbers,
    dim: Dim = -1,
    *,
    state: SoftmaxState[Any] | None = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    axis: Dim = UNSET,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`exp(s - max) / sum(exp(s - max))` over `dim`, for the scores `s` made from `x`.

    Args:
        x: A NumPy, PyTorch or CuPy array, or a list.
        dim: An axis, a tuple of axes, or None for all. `axis` is another name for it.
        state: The state of the whole row, when `x` holds only a piece of it.
        dtype: The result's type, if not that of `x`.
        out: Where the result goes. It may be `x` itself.
        **score: `scale`, `softcap` and `temperature`.
    """
    if axis is UNSET and state is dtype is out is None and not score and type(x) in SHORTCUTS:
        result: ArrayT | None = SHORTCUTS[type(x)](_native.softmax, x, dim)
        if result is not None:
            return result
    return _normalise("softmax", _native.softmax, x, dim, axis, state, dtype, out, score)


def log_softmax(
    x: ArrayT | Numbers,
    dim: Dim = -1,
    *,
    state: SoftmaxState[Any] | None = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    axis: Dim = UNSET,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """The logarithm of `softmax`, with the same arguments, computed without underflow."""
    if axis is UNSET and state is dtype is out is None and not score and type(x) in SHORTCUTS:
        result: ArrayT | None = SHORTCUTS[type(x)](_native.log_softmax, x, dim)
        if result is not None:
            return result
    return _normalise("log_softmax", _native.log_softmax, x, dim, axis, state, dtype, out, score)


def logsumexp(
    x: ArrayT | Numbers,
    dim: Dim = -1,
    *,
    keepdim: bool = False,
    axis: Dim = UNSET,
    keepdims: bool = False,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`log(sum(exp(s)))` over `dim`; float32 for 16-bit input.

    With `keepdim` (or `keepdims`), the reduced axes stay, with size 1.
    """
    keep = bool(keepdim or keepdims)
    out: ArrayT
    [out] = _reduce("logsumexp", _native.logsumexp, 1, x, dim, axis, keep, score)
    return out


def softmax_state(
    x: ArrayT | Numbers, dim: Dim = -1, *, axis: Dim = UNSET, **score: Unpack[ScoreOptions]
) -> SoftmaxState[ArrayT]:
    """Each row's largest score and its sum of `exp(score - max)`, from one read of `x`."""
    return SoftmaxState(
        *_reduce("softmax_state", _native.softmax_state, 2, x, dim, axis, False, score)
    )


def _normalise(
    operation: str,
    kernel: _native.Function,
    x: Any,
    dim: Dim,
    axis: Dim,
    state: object,
    dtype: Any,
    out: ArrayT | None,
    score: ScoreOptions,
) -> ArrayT:
    adapter = adapter_for(operation, "x", x)
    export = adapter.export
    given, x = x, adapter.accept(operation, "x", x)
    dim = axes(operation, dim, axis)
    scores = pack_scores(operation, adapter, x, score) if score else None
    largest, total = (
        (None, None) if state is None else map(export, accept_state(operation, adapter, x, state))
    )
    if dtype is not None:
        dtype = adapter.float_type(operation, dtype)

    result: ArrayT
    if out is None:
        result = adapter.empty_like(x, dtype)
    else:
        result = adapter.accept_out(operation, out)
        if given is not x and given is not out and adapter.shares_memory(given, result):
            raise ValueError(f"{operation}: out overlaps x; expected x itself or separate memory")
        if dtype is not None and result.dtype != dtype:
            raise TypeError(f"{operation}: out has type {result.dtype}; expected dtype, {dtype}")
    adapter.run(kernel, x, export(x), dim, scores, export(result), largest, total)
    if out is not None:
        adapter.mark_written(out)
    return result


def _reduce(
    operation: str,
    kernel: _native.Function,
    outputs: int,
    x: Any,
    dim: Dim,
    axis: Dim,
    keepdim: bool,
    score: ScoreOptions,
) -> list[Any]:
    adapter = adapter_for(operation, "x", x)
    x = adapter.accept(operation, "x", x)
    dim = axes(operation, dim, axis)
    scores = pack_scores(operation, adapter, x, score) if score else None
    exported = adapter.export(x)
    shape = tuple(_native.reduced_shape(operation, exported, dim, keepdim))
    results = [adapter.empty_reduction(x, shape) for _ in range(outputs)]
    adapter.run(kernel, x, exported, dim, scores, *map(adapter.export, results))
    return results
