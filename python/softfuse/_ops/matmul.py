"""Softmax and then a product, and the merge of such results."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._accept import accept, accept_state
from softfuse._arguments import Array, ArrayT, Numbers, wrong_type
from softfuse._calls import add_scores, call
from softfuse._frameworks import framework_for
from softfuse._operator import REDUCED, Given, Operator, Order, Product, Result
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.states import SoftmaxState, merge, merged_shapes, rescaled_sums
from softfuse._scores import ScoreOptions, has_band
from softfuse._steps import Rows, cast, namespace


@overload
def softmax_matmul(
    a: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[False] = False,
    tf32: bool | None = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def softmax_matmul(
    a: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[True],
    tf32: bool | None = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, SoftmaxState[ArrayT]]: ...
def softmax_matmul(
    a: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: bool = False,
    tf32: bool | None = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`softmax(a) @ v`, from one read of `a` and without storing all of the probabilities.

    Args:
        a: `(..., m, n)` or `(n,)`. The scores are made from it.
        v: `(..., n, d)` or `(n,)`, in the type of `a`. The leading axes of the two broadcast.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        return_state: Also return each row's state, for `merge_outputs`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        out: Where to write the result.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        `(..., m, d)`. As in `matmul`, a vector operand leaves out the axis `m` or `d`. With
        `return_state`, the pair `(out, state)`, whose state has shape `(..., m)`.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.softmax_matmul(torch.zeros(1, 2), torch.tensor([[1.0, 10.0], [3.0, 30.0]]))
        tensor([[ 2., 20.]])
    """
    given = {
        "x": a,
        "v": v,
        "dropout": dropout,
        "seed": seed,
        "return_state": return_state,
        "tf32": tf32,
    }
    if getattr(a, "ndim", 0) > 1 and getattr(v, "ndim", 0) > 1:
        result, *state = call(_MATMUL, given, score, out)
    else:
        result, *state = _with_vectors(add_scores(_MATMUL, given, score), out)
    dtype = framework_for("softmax_matmul", "a", result).autocast_type(result)
    if dtype is not None and out is None and result.itemsize < 8:
        result = result.to(dtype)
    return (result, SoftmaxState(*state)) if return_state else result


def _with_vectors(values: Given, out: Any) -> Sequence[Any]:
    """A vector `a` becomes one row and a vector `v` one column, and the results lose those axes."""
    framework, given = accept(_MATMUL, values if out is None else values | {"out": out})
    given.pop("out", None)
    is_row, is_column = given["x"].ndim == 1, given["v"].ndim == 1
    if is_row:
        given |= _as_one_row(given)
    if is_column:
        given["v"] = given["v"][:, None]
    whole = slice(None)
    if out is None:
        result, *state = framework.call(_MATMUL, given)
        result = framework.as_result(result[..., 0 if is_row else whole, 0 if is_column else whole])
    else:
        rank = max(given["x"].ndim, given["v"].ndim) - is_row - is_column
        if out.ndim != rank:
            raise ValueError(
                f"softmax_matmul: out has shape {tuple(out.shape)}; expected {rank} axes"
            )
        matrix = out[..., None if is_row else whole, None if is_column else whole]
        result, state = out, [*framework.call_into(_MATMUL, matrix, given)[1:]]
    if is_row and given["return_state"]:
        state = [framework.as_result(half[..., 0]) for half in state]
    return [result, *state]


def _as_one_row(given: Given) -> Given:
    """From arrays for scores of `(..., n)`, those for `(..., 1, n)`."""
    if has_band(given):
        raise ValueError(
            "softmax_matmul: a is a vector; expected (..., m, n) with causal or window"
        )
    changed: Given = {}
    for name in ("x", "mask", "lengths", "temperatures"):
        if name in given and given[name].ndim > 0:
            array = given[name]
            changed[name] = array[..., None, :] if name in ("x", "mask") else array[..., None]
    return changed


def merge_outputs(
    parts: Iterable[tuple[ArrayT, SoftmaxState[ArrayT]]],
) -> tuple[ArrayT, SoftmaxState[ArrayT]]:
    """The result and state for whole rows, from those for pieces of their keys.

    Args:
        parts: Pairs `(out, state)` from `softmax_matmul` or `attention` with `return_state=True`.
            Each `out` has shape `(..., m, d)`, and each state `(..., m)`.

    Returns:
        One pair `(out, state)` of the same shapes.

    Example:
        >>> import torch, softfuse as sf
        >>> a, values = torch.zeros(1, 1), [torch.tensor([[1.0]]), torch.tensor([[3.0]])]
        >>> sf.merge_outputs(sf.softmax_matmul(a, v, return_state=True) for v in values)
        (tensor([[2.]]), SoftmaxState(max=tensor([0.]), sum=tensor([2.])))
    """
    operation = "merge_outputs"
    if not isinstance(parts, Iterable):
        raise wrong_type(operation, "parts", parts, "a list of (out, state)")
    listed = list(parts)
    if not listed:
        raise ValueError(f"{operation}: parts is empty; expected at least one part")
    for part in listed:
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise wrong_type(operation, "a part", part, "a pair (out, state)")
    framework = framework_for(operation, "a part", *[each for part in listed for each in part])
    outs, states = [], []
    for out, state in listed:
        if framework is not framework_for(operation, "a part", out):
            framework.require_own(operation, "a part", out)
        outs.append(framework.accept(operation, "a part", out))
        states.append(accept_state(operation, framework, outs[-1], state))
    # A product with a vector has one number for each row, as its state has.
    is_column = any(largest.shape == outs[0].shape for largest, _ in states)
    if is_column:
        outs = [each[..., None] for each in outs]
    result, *halves = merge(_MERGE_OUTPUTS, framework, outs, states)
    if is_column:
        result = framework.as_result(result[..., 0])
    return result, SoftmaxState(*halves)


def product_shapes(
    operands: Sequence[Any], has_state: bool, order: Order = "rows"
) -> dict[str, Result]:
    """With the rows of the first operand and the columns of the last.

    Shapes that do not fit are for the library to refuse.
    """
    first = tuple(operands[0].shape)
    batch = first[:-2]
    for operand in operands[1:]:
        other = tuple(operand.shape)
        if len(other) > len(batch) + 2 or 1 in batch:
            batch = _broadcast(batch, other[:-2])
    rows = batch + first[-2:-1]
    out = {"out": Result(rows + other[-1:], None, order)}
    return out | dict.fromkeys(("max", "sum"), Result(rows, REDUCED)) if has_state else out


def count_scores(*operands: Any) -> Any:
    rows = product_shapes(operands, True)["max"].shape or ()
    return math.prod(rows) * operands[-1].shape[-2]


def _broadcast(own: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    """Where neither size is 1, that of `own`."""
    own, other = (1,) * (len(other) - len(own)) + own, (1,) * (len(own) - len(other)) + other
    return tuple([b if a == 1 else a for a, b in zip(own, other, strict=True)])


def _shapes(given: Given, saves: bool) -> dict[str, Result]:
    return product_shapes([given["x"], given["v"]], saves or given["return_state"])


def _products(given: Given) -> list[Product]:
    return [Product(count_scores(given["x"], given["v"]) * given["v"].shape[-1], None, "v")]


def _autocast(given: Given, dtype: Any) -> Given:
    """PyTorch rounds the probabilities to that type, but never the scores."""
    a, v = given["x"], given["v"]
    if 8 in (a.itemsize, v.itemsize):
        return {}
    return (
        {"v": v.to(dtype)} if a.dtype == dtype else {"x": a.float(), "v": v.float(), "tf32": True}
    )


def product_steps(
    a: Any,
    v: Any,
    *,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    return_state: bool = False,
    tf32: bool | None = None,
    **score: Any,
) -> Any:
    """Also the second half of attention, which alone has `sinks`."""
    xp = namespace(a)
    if min(a.ndim, v.ndim) > 1 and a.shape[:-2] != v.shape[:-2]:
        a = xp.broadcast_to(a, (*xp.broadcast_shapes(a.shape[:-2], v.shape[:-2]), *a.shape[-2:]))
    rows = whole = Rows(a, **score)
    if sinks is not None:
        column = cast(sinks, a.dtype).reshape(-1, *[1] * min(a.ndim - 1, 2))
        column = xp.broadcast_to(column, (*a.shape[:-1], 1))
        joined = xp.concatenate([rows.scores, column], -1)
        keep = None if rows.keep is None else joined != -math.inf
        whole = Rows(joined, style=rows.style, mask=keep)
    weights = whole.softmax() if sinks is None else whole.softmax()[..., :-1]
    out = rows.dropped(weights, dropout, seed) @ v
    return (out, SoftmaxState(*whole.state())) if return_state else out


def _merge_steps(parts: Any) -> tuple[Any, SoftmaxState[Any]]:
    outs, states = zip(*parts, strict=True)
    xp = namespace(outs[0])
    largest, sums = rescaled_sums(list(states))
    total = sum(sums)
    shares = [(each / xp.where(total == 0, 1, total))[..., None] for each in sums]
    out = sum(share * xp.where(share == 0, 0, own) for share, own in zip(shares, outs, strict=True))
    return cast(out, outs[0].dtype), SoftmaxState(largest, total)


def _example(sizes: Sizes) -> Example:
    *batch, _, keys = sizes.shape
    return {"a": Normal(sizes.shape), "v": Normal((*batch, keys, sizes.width))}


_MATMUL = Operator(
    "softmax_matmul",
    _shapes,
    keeps=("out", "max", "sum"),
    labels={"x": "a"},
    autocast=_autocast,
    products=_products,
    steps=product_steps,
    example=_example,
)
_MERGE_OUTPUTS = Operator(
    "merge_outputs", merged_shapes, keeps=("out", "max", "sum"), steps=_merge_steps
)
