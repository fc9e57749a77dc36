"""Softmax and then a product, and the merge of such results."""

from collections.abc import Iterable
from typing import Any, Literal, overload

from typing_extensions import Unpack

from softfuse._arguments import wrong_type
from softfuse._arrays import Adapter, Array, ArrayT, Numbers, adapter_for
from softfuse._scores import ScoreOptions, Scores, accept_dropout, accept_scores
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
    """`softmax(a) @ v`, from one read of `a` and without storing all of the probabilities.

    Args:
        a: `(..., m, n)` or `(n,)`. The scores are made from it.
        v: `(..., n, d)` or `(n,)`, in the type of `a`. The leading axes of the two broadcast.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        return_state: Also return each row's state, for `merge_outputs`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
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
    operation = "softmax_matmul"
    adapter = adapter_for(operation, "a", a, v, seed, score)
    x = adapter.accept(operation, "a", a)
    x, values, dtype = adapter.autocast_product(x, adapter.accept_operand(operation, "v", v))
    options = (
        bool(return_state),
        bool(tf32) or dtype is not None,
        *accept_dropout(operation, adapter, x, dropout, seed),
    )
    scores = accept_scores(operation, adapter, x, score)
    if out is not None:
        adapter.accept_out(operation, out)
        adapter.refuse_overlap(operation, out, {"a": (a, x), "v": (v, values)})

    if x.ndim == 1 or values.ndim == 1:
        result, *state = _with_vectors(operation, adapter, x, values, options, scores, out)
    elif out is None:
        result, *state = adapter.call(operation, x, values, *options, *scores)
    else:
        result, *state = adapter.call_into(operation, out, x, values, *options, *scores)
    if dtype is not None and out is None:
        result = result.to(dtype)
    return (result, SoftmaxState(*state)) if return_state else result


def _with_vectors(
    operation: str,
    adapter: Adapter,
    a: Any,
    v: Any,
    options: tuple[Any, ...],
    scores: Scores,
    out: Any,
) -> list[Any]:
    """A vector `a` becomes one row and a vector `v` one column, and the results lose those axes."""
    is_row, is_column = a.ndim == 1, v.ndim == 1
    if is_row:
        a, scores = a[None], _of_one_row(operation, scores)
    if is_column:
        v = v[:, None]
    whole = slice(None)
    if out is None:
        result, *state = adapter.call(operation, a, v, *options, *scores)
        result = adapter.as_result(result[..., 0 if is_row else whole, 0 if is_column else whole])
    else:
        rank = max(a.ndim, v.ndim) - is_row - is_column
        if out.ndim != rank:
            raise ValueError(f"{operation}: out has shape {tuple(out.shape)}; expected {rank} axes")
        matrix = out[..., None if is_row else whole, None if is_column else whole]
        result, state = out, [*adapter.call_into(operation, matrix, a, v, *options, *scores)[1:]]
    return_state = options[0]
    if is_row and return_state:
        state = [adapter.as_result(half[..., 0]) for half in state]
    return [result, *state]


def _of_one_row(operation: str, scores: Scores) -> Scores:
    """From options for scores of `(..., n)`, those for `(..., 1, n)`."""
    if scores.causal or scores.window is not None:
        raise ValueError(f"{operation}: a is a vector; expected (..., m, n) with causal or window")
    mask, *per_row = scores[:3]
    lengths, temperatures = [
        each if each is None or each.ndim == 0 else each[..., None] for each in per_row
    ]
    mask = mask if mask is None or mask.ndim == 0 else mask[..., None, :]
    return Scores(mask, lengths, temperatures, *scores[3:])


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
    adapter = adapter_for(operation, "a part", *[each for part in listed for each in part])
    arguments = []
    for out, state in listed:
        if adapter is not adapter_for(operation, "a part", out):
            adapter.require_own(operation, "a part", out)
        array = adapter.accept(operation, "a part", out)
        arguments += [array, *accept_state(operation, adapter, array, state)]
    # A product with a vector has one number for each row, as its state has.
    is_column = any(half.shape == arguments[0].shape for half in arguments[1::3])
    if is_column:
        arguments = [each if i % 3 else each[..., None] for i, each in enumerate(arguments)]
    result, *halves = adapter.call(operation, *arguments)
    if is_column:
        result = adapter.as_result(result[..., 0])
    return result, SoftmaxState(*halves)
