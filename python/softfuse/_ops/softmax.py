"""Operations over the rows of one array."""

import functools
from collections.abc import Collection
from typing import Any

from typing_extensions import Unpack

from softfuse._accept import accept
from softfuse._arguments import UNSET, Array, ArrayT, Dim, Numbers, one_dim
from softfuse._calls import add_scores, call
from softfuse._frameworks import SHORTCUTS
from softfuse._native import bind
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.states import SoftmaxState
from softfuse._scores import ScoreOptions, is_masked
from softfuse._shapes import reduced_shape, type_name
from softfuse._steps import Rows, cast, widened

_PLAIN_SOFTMAX = bind("softmax", "out", "x", "dim")
_PLAIN_LOG_SOFTMAX = bind("log_softmax", "out", "x", "dim")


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
    drops = type(dropout) is not float or dropout != 0.0
    if state is None and dtype is None and axis is UNSET and not drops:
        shortcut = None if score else SHORTCUTS.get(type(x))
        result: ArrayT | None = shortcut(_PLAIN_SOFTMAX, x, dim, out) if shortcut else None
        if result is not None:
            return result
        given: Given = {"x": x, "dim": dim}  # Each further value would cost host time.
    else:
        given = _given("softmax", x, dim, axis, state, dtype) | {"dropout": dropout, "seed": seed}
    probabilities: ArrayT = call(_SOFTMAX, given, score, out)[0]
    return probabilities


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
    if state is None and dtype is None and axis is UNSET and not score:
        shortcut = SHORTCUTS.get(type(x))
        result: ArrayT | None = shortcut(_PLAIN_LOG_SOFTMAX, x, dim, out) if shortcut else None
        if result is not None:
            return result
    given = _given("log_softmax", x, dim, axis, state, dtype)
    logs: ArrayT = call(_LOG_SOFTMAX, given, score, out)[0]
    return logs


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
    given = {"x": x, "dim": one_dim("logsumexp", dim, axis)}
    if not (keepdim or keepdims):
        rows: ArrayT = call(_LOGSUMEXP, given, score)[0]
        return rows
    framework, accepted = accept(_LOGSUMEXP, add_scores(_LOGSUMEXP, given, score))
    shape = reduced_shape(accepted["x"].shape, accepted.get("dim"), keepdim=True)
    kept: ArrayT = framework.call(_LOGSUMEXP, accepted)[0].reshape(shape)
    return kept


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
    given = {"x": x, "dim": one_dim("softmax_state", dim, axis)}
    return SoftmaxState(*call(_SOFTMAX_STATE, given, score))


def _given(operation: str, x: Any, dim: Dim, axis: Dim, state: Any, dtype: Any) -> Given:
    given = {"x": x, "dim": one_dim(operation, dim, axis), "dtype": dtype}
    return given if state is None else given | {"state": state}


def softmax_steps(
    x: Any,
    dim: Any = -1,
    *,
    dropout: float = 0.0,
    seed: Any = None,
    state: Any = None,
    dtype: Any = None,
    **score: Any,
) -> Any:
    rows = Rows(x if dtype is None else widened(x, dtype), dim, **score)
    return cast(rows.dropped(rows.softmax(state), dropout, seed), dtype or x.dtype)


def log_softmax_steps(
    x: Any, dim: Any = -1, *, state: Any = None, dtype: Any = None, **score: Any
) -> Any:
    rows = Rows(x if dtype is None else widened(x, dtype), dim, **score)
    return cast(rows.log_softmax(state), dtype or x.dtype)


def _logsumexp_steps(x: Any, dim: Any = -1, *, keepdim: bool = False, **score: Any) -> Any:
    return Rows(x, dim, **score).logsumexp(keepdim)


def _state_steps(x: Any, dim: Any = -1, **score: Any) -> SoftmaxState[Any]:
    return SoftmaxState(*Rows(x, dim, **score).state())


def _example(sizes: Sizes) -> Example:
    return {"x": Normal(sizes.shape)}


def _like_x(given: Given, saves: bool) -> dict[str, Result]:
    return {"out": Result(None, given.get("dtype"))}


def _float32_on_cuda(given: Given, autocast_type: Any) -> Given:
    x = given["x"]
    return {"dtype": "float32"} if x.is_cuda and x.itemsize < 8 and "dtype" not in given else {}


def _result_or_x(logs: bool, given: Given, wanted: Collection[str]) -> Given:
    """The result is usually kept by the next operation anyway, and `x` can then be freed."""
    x, out = given["x"], given["out"]
    # In float16, a visible entry's logarithm may overflow to the -inf of a hidden one.
    overflows = logs and type_name(out.dtype) == "float16" and is_masked(given)
    needs_x = overflows or "temperatures" in wanted or given.get("softcap") or given.get("dropout")
    return {"x": x if needs_x else out, "from_output": not needs_x, "dtype": type_name(x.dtype)}


_SOFTMAX, _LOG_SOFTMAX = (
    Operator(
        name,
        _like_x,
        keeps_instead=functools.partial(_result_or_x, name == "log_softmax"),
        gradient_orders={"x": "same"},
        autocast=_float32_on_cuda,
        in_place=True,
        steps=steps,
        example=_example,
    )
    for name, steps in (("softmax", softmax_steps), ("log_softmax", log_softmax_steps))
)


def _state(given: Given, saves: bool) -> dict[str, Result]:
    rows = Result(reduced_shape(given["x"].shape, given.get("dim")), REDUCED)
    return {"max": rows, "sum": rows}


def _logsumexp(given: Given, saves: bool) -> dict[str, Result]:
    state = _state(given, saves)
    return {"out": state["max"]} | (state if saves else {})


_LOGSUMEXP, _SOFTMAX_STATE = (
    Operator(
        name, shapes, ("max", "sum"), gradient_orders={"x": "same"}, steps=steps, example=_example
    )
    for name, shapes, steps in (
        ("logsumexp", _logsumexp, _logsumexp_steps),
        ("softmax_state", _state, _state_steps),
    )
)
