"""The most probable entries of each row."""

from typing import Any, Generic

from typing_extensions import NamedTuple, Unpack

from softfuse._arguments import UNSET, ArrayT, Numbers, one_dim
from softfuse._calls import add_scores, call
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.last_axis import accept_along, is_last
from softfuse._scores import ScoreOptions
from softfuse._steps import Rows, gather, is_tensor, namespace


class TopK(NamedTuple, Generic[ArrayT]):
    values: ArrayT
    indices: Any


def softmax_topk(
    x: ArrayT | Numbers,
    k: int,
    dim: int = -1,
    *,
    log: bool = False,
    renormalize: bool = False,
    axis: int = UNSET,
    **score: Unpack[ScoreOptions],
) -> TopK[ArrayT]:
    """The `k` largest probabilities along `dim`, and their indices, from one read of `x`.

    The largest comes first and hidden entries come last. Ties go to the lower index.

    Args:
        x: `(..., n)`, or with the `n` entries along `dim`.
        k: How many entries to return, from 0 to `n`.
        dim: One axis. `axis` is another name for it.
        log: Return log-probabilities.
        renormalize: Make the chosen `k` sum to 1, not the whole row.
        **score: `scale`, `softcap`, `temperature` and the masking options. See `ScoreOptions`.

    Returns:
        `TopK(values, indices)`, each in the shape of `x` with size `k` along `dim`. The values are
        float32 for 16-bit input.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.softmax_topk(torch.tensor([1.0, 3.0, 2.0]), 2)
        TopK(values=tensor([0.6652, 0.2447]), indices=tensor([1, 2]))
    """
    given = {"x": x, "k": k, "log": log, "renormalize": renormalize}
    dim = one_dim("softmax_topk", dim, axis)
    if is_last(dim):
        return TopK(*call(_TOPK, given, score))
    framework, accepted, dim = accept_along(_TOPK, add_scores(_TOPK, given, score), dim)
    results = framework.call(_TOPK, accepted)
    return TopK(*[framework.as_result(framework.namespace.moveaxis(r, -1, dim)) for r in results])


def topk_shapes(given: Given, saves: bool) -> dict[str, Result]:
    shape = [*given["x"].shape[:-1], given["k"]]
    return {"values": Result(shape, REDUCED), "indices": Result(shape, "int64")}


def check_k(operation: str, k: int, length: int) -> None:
    if not 0 <= k <= length:
        raise ValueError(f"{operation}: k is {k}; expected 0 to the row length, {length}")


def _check(operation: str, given: Given) -> None:
    if given["x"].ndim == 0:
        raise ValueError(f"{operation}: x is 0-d; expected an axis to choose from")
    check_k(operation, given["k"], given["x"].shape[-1])


def descending(scores: Any, dim: int, k: int) -> Any:
    """The indices of the `k` largest. Ties go to the lower one."""
    xp = namespace(scores)
    if is_tensor(scores) and xp.onnx.is_in_onnx_export():
        return scores.topk(k, dim).indices  # ONNX has no stable sort, but its top-k is.
    stable = {"kind": "stable"} if xp.__name__ == "cupy" else {"stable": True}
    order = xp.argsort(-scores, axis=dim, **stable)
    return xp.moveaxis(xp.moveaxis(order, dim, 0)[:k], 0, dim)


def topk_steps(
    x: Any,
    k: int,
    dim: int = -1,
    *,
    log: bool = False,
    renormalize: bool = False,
    indices: Any = None,
    **score: Any,
) -> TopK[Any]:
    """`indices` fixes the choice, since near-ties may fall either way in another precision."""
    rows = Rows(x, dim, **score)
    if indices is None and rows.style != "exact" and not renormalize:
        every = rows.log_softmax() if log else rows.softmax()
        if is_tensor(x):
            return TopK(*every.topk(k, dim))
        if rows.style == "naive":  # The values alone, since their indices take twice as long.
            best = rows.xp.partition(every, -k, dim).take(rows.xp.arange(-k, 0), dim)
            return TopK(-rows.xp.sort(-best, dim), None)
    if indices is None:
        indices = descending(rows.scores, dim, k)
    if renormalize:
        keep = None if rows.keep is None else gather(rows.keep, indices, dim)
        chosen = gather(rows.scores, indices, dim)
        logs = Rows(chosen, dim, mask=keep, style=rows.style).log_softmax()
    else:
        logs = gather(rows.log_softmax(), indices, dim)
    return TopK(logs if log else rows.xp.exp(logs), indices)


def _example(sizes: Sizes) -> Example:
    return {"x": Normal(sizes.shape), "k": sizes.k}


_TOPK = Operator(
    "softmax_topk",
    topk_shapes,
    keeps=("indices",),
    gradient_orders={"x": "same"},
    check=_check,
    steps=topk_steps,
    example=_example,
)
