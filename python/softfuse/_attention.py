"""Attention: softmax between two products."""

from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._arguments import real
from softfuse._arrays import Array, ArrayT, Numbers, adapter_for
from softfuse._scores import ScoreOptions, accept_dropout, accept_scores
from softfuse._states import SoftmaxState


@overload
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[False] = False,
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[True],
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, SoftmaxState[ArrayT]]: ...
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: bool = False,
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, without storing the scores.

    Scores have shape `(..., heads, queries, keys)`. `mask` broadcasts to it; `lengths`, a
    `temperature` array and the state omit the last axis.

    Args:
        q: `(..., heads, queries, size)`. The leading axes of `q`, `k` and `v` broadcast.
        k: `(..., key heads, keys, size)`. A group of neighbouring heads shares each key head.
        v: `(..., key heads, keys, value size)`.
        sinks: `(heads,)`. One more score in each row, with no value vector. No option changes it.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        return_state: Also return each row's state, for `merge_outputs`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
        out: Where to write the result.
        **score: See `ScoreOptions`. Here `scale` defaults to `1 / sqrt(size)`.

    Returns:
        `(..., heads, queries, value size)`, or the pair `(out, state)` with `return_state`.

    Example:
        >>> import torch, softfuse as sf
        >>> q = k = torch.zeros(1, 3, 8)  # Equal scores, so each query averages what it sees.
        >>> v = torch.tensor([[[2.0], [4.0], [6.0]]])
        >>> sf.attention(q, k, v, causal=True).flatten()
        tensor([2., 3., 4.])
    """
    operation = "attention"
    adapter = adapter_for(operation, "q", q, k, v, sinks, seed, score)
    x, keys, values = adapter.autocast_operands(
        adapter.accept(operation, "q", q),
        adapter.accept_operand(operation, "k", k),
        adapter.accept_operand(operation, "v", v),
    )
    scale = score.pop("scale", None)
    arguments = (
        x,
        keys,
        values,
        None if sinks is None else adapter.companions(operation, {"sinks": sinks}, x)[0],
        None if scale is None else real(operation, "scale", scale),
        bool(return_state),
        bool(tf32),
        *accept_dropout(operation, adapter, x, dropout, seed),
        *accept_scores(operation, adapter, x, score),
    )
    if out is None:
        result, *state = adapter.call(operation, *arguments)
    else:
        adapter.accept_out(operation, out)
        adapter.refuse_overlap(operation, out, {"q": (q, x), "k": (k, keys), "v": (v, values)})
        result, *state = adapter.call_into(operation, out, *arguments)
    return (result, SoftmaxState(*state)) if return_state else result
