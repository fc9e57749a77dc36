"""Operations over the rows of one array."""

from typing import Any

from typing_extensions import Unpack

from softfuse import _native
from softfuse._arguments import UNSET, Dim, axes
from softfuse._arrays import SHORTCUTS, Array, ArrayT, Numbers, adapter_for
from softfuse._kernels import reduced_shape
from softfuse._scores import ScoreOptions, accept_dropout, accept_scores
from softfuse._states import SoftmaxState, accept_state

_SOFTMAX = _native.FUNCTIONS["softmax"]
_LOG_SOFTMAX = _native.FUNCTIONS["log_softmax"]


def softmax(
    x: ArrayT | Numbers,
    dim: Dim = -1,
    *,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    state: SoftmaxState[Any] | None = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    axis: Dim = UNSET,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`exp(s - max) / sum(exp(s - max))` over `dim`, for the scores `s` made from `x`.

    Args:
        x: A NumPy, PyTorch, CuPy or JAX array of any shape, or a list.
        dim: An axis, a tuple of axes, or None for all. `axis` is another name for it.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        state: The state of the whole row, when `x` holds only a piece of it.
        dtype: The result's type, if not that of `x`.
        out: Where to write the result. It may be `x` itself.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        Probabilities, in the shape of `x`.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.softmax(torch.zeros(2, 2), causal=True)
        tensor([[1.0000, 0.0000],
                [0.5000, 0.5000]])
    """
    if state is None and dtype is None and out is None and axis is UNSET and not score:
        shortcut = SHORTCUTS.get(type(x))
        result: ArrayT | None = shortcut(_SOFTMAX, x, dim) if shortcut and dropout == 0 else None
        if result is not None:
            return result
    return _normalise("softmax", x, dim, axis, state, dtype, out, score, dropout, seed)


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
    """The logarithm of `softmax`, computed without underflow.

    It takes the arguments of `softmax`, except for dropout.

    Returns:
        Log-probabilities, in the shape of `x`.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.log_softmax(torch.tensor([0.0, 0.0, -200.0]))
        tensor([  -0.6931,   -0.6931, -200.6931])
    """
    if state is None and dtype is None and out is None and axis is UNSET and not score:
        shortcut = SHORTCUTS.get(type(x))
        result: ArrayT | None = shortcut(_LOG_SOFTMAX, x, dim) if shortcut else None
        if result is not None:
            return result
    return _normalise("log_softmax", x, dim, axis, state, dtype, out, score, 0.0, None)


def logsumexp(
    x: ArrayT | Numbers,
    dim: Dim = -1,
    *,
    keepdim: bool = False,
    axis: Dim = UNSET,
    keepdims: bool = False,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`log(sum(exp(s)))` over `dim`, for the scores `s` made from `x`.

    Args:
        x: An array of any shape.
        dim: An axis, a tuple of axes, or None for all. `axis` is another name for it.
        keepdim: Keep the reduced axes, with size 1. `keepdims` is another name for it.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        One value for each row, in the shape of `x` without `dim`. It is float32 for 16-bit input.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.logsumexp(torch.zeros(2, 4), lengths=torch.tensor([1, 4]))
        tensor([0.0000, 1.3863])
    """
    adapter = adapter_for("logsumexp", "x", x, score)
    array = adapter.accept("logsumexp", "x", x)
    dim = axes("logsumexp", dim, axis)
    scores = accept_scores("logsumexp", adapter, array, score)
    rows = adapter.call("logsumexp", array, dim, *scores)[0]
    keeps = keepdim or keepdims
    out: ArrayT = rows.reshape(reduced_shape(array.shape, dim, keepdim=True)) if keeps else rows
    return out


def softmax_state(
    x: ArrayT | Numbers, dim: Dim = -1, *, axis: Dim = UNSET, **score: Unpack[ScoreOptions]
) -> SoftmaxState[ArrayT]:
    """Each row's largest score and its sum of `exp(score - max)`, from one read of `x`.

    Args:
        x: An array of any shape. It may hold only a piece of each row: see `merge_states`.
        dim: An axis, a tuple of axes, or None for all. `axis` is another name for it.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        `SoftmaxState(max, sum)`, each in the shape of `x` without `dim`. They are float32 for
        16-bit input.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.softmax_state(torch.tensor([[3.0, 3.0], [0.0, 1.0]]))
        SoftmaxState(max=tensor([3., 1.]), sum=tensor([2.0000, 1.3679]))
    """
    operation = "softmax_state"
    adapter = adapter_for(operation, "x", x, score)
    array = adapter.accept(operation, "x", x)
    scores = accept_scores(operation, adapter, array, score)
    return SoftmaxState(*adapter.call(operation, array, axes(operation, dim, axis), *scores))


def _normalise(
    operation: str,
    given: Any,
    dim: Dim,
    axis: Dim,
    state: object,
    dtype: Any,
    out: ArrayT | None,
    score: ScoreOptions,
    dropout: object,
    seed: object,
) -> ArrayT:
    adapter = adapter_for(operation, "x", given, score, state, seed)
    x = adapter.accept(operation, "x", given)
    dim = axes(operation, dim, axis)
    scores = accept_scores(operation, adapter, x, score)
    halves = (None, None) if state is None else accept_state(operation, adapter, x, state)
    rate, seed = accept_dropout(operation, adapter, x, dropout, seed)

    if out is None:
        name = adapter.autocast_type(x) if dtype is None else adapter.float_type(operation, dtype)
        result: ArrayT = adapter.call(operation, x, dim, name, *halves, rate, seed, *scores)[0]
        return result

    name = adapter.accept_typed_out(operation, out, dtype)
    if given is not x and given is not out and adapter.shares_memory(given, out):
        raise ValueError(f"{operation}: out overlaps x; expected x itself or separate memory")
    adapter.call_into(operation, out, x, dim, name, *halves, rate, seed, *scores)
    return out
