"""Softmax and then a product, and the merge of such results."""

from collections.abc import Iterable
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._arguments import wrong_type
from softfuse._arrays import Array, ArrayT, Numbers, adapter_for
from softfuse._scores import ScoreOptions, accept_dropout, accept_scores
from softfuse._states import SoftmaxState, accept_state


@overload
def softmax_matmul(
    a: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[False] = False,
    tf32: bool = False,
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
    tf32: bool = False,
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
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`softmax(a) @ v`, from one read of `a` and without an array of probabilities.

    Args:
        a: `(..., m, n)`. The scores are made from it.
        v: `(..., n, d)`, of the same type. The leading axes of the two broadcast.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: Decides which. Tensors follow PyTorch's generator without one.
        return_state: Give a pair whose second is each row's state, for `merge_outputs`.
        tf32: On CUDA, let float32 operands be rounded to 10 bits of fraction.
        out: Where the result goes.
        **score: See `ScoreOptions`.
    """
    operation = "softmax_matmul"
    adapter = adapter_for(operation, "a", a)
    x = adapter.accept(operation, "a", a)
    x, values, dtype = adapter.autocast_product(x, adapter.accept_operand(operation, "v", v))
    arguments = (
        x,
        values,
        bool(return_state),
        bool(tf32) or dtype is not None,
        *accept_dropout(operation, adapter, x, dropout, seed),
        *accept_scores(operation, adapter, x, score),
    )
    if out is None:
        result, *state = adapter.call(operation, *arguments)
        result = result if dtype is None else result.to(dtype)
    else:
        adapter.accept_out(operation, out)
        adapter.refuse_overlap(operation, out, {"a": (a, x), "v": (v, values)})
        result, *state = adapter.call_into(operation, out, *arguments)
    return (result, SoftmaxState(*state)) if return_state else result


def merge_outputs(
    parts: Iterable[tuple[ArrayT, SoftmaxState[ArrayT]]],
) -> tuple[ArrayT, SoftmaxState[ArrayT]]:
    """The result and state for whole rows, from those for pieces of their keys."""
    operation = "merge_outputs"
    if not isinstance(parts, Iterable):
        raise wrong_type(operation, "parts", parts, "a list of (out, state)")
    listed = list(parts)
    if not listed:
        raise ValueError(f"{operation}: parts is empty; expected at least one part")
    for part in listed:
        if not isinstance(part, (tuple, list)) or len(part) != 2:
            raise wrong_type(operation, "a part", part, "a pair (out, state)")
    adapter = adapter_for(operation, "a part", listed[0][0])
    arguments = []
    for out, state in listed:
        if adapter is not adapter_for(operation, "a part", out):
            adapter.require_own(operation, "a part", out)
        array = adapter.accept(operation, "a part", out)
        arguments += [array, *accept_state(operation, adapter, array, state)]
    result, *halves = adapter.call(operation, *arguments)
    return result, SoftmaxState(*halves)
