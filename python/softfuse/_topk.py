"""The most probable entries of each row."""

from typing import Any, Generic

from typing_extensions import NamedTuple, Unpack

from softfuse._arguments import UNSET, integer
from softfuse._arrays import ArrayT, Numbers, adapter_for
from softfuse._last_axis import accept_axis, move_to_last
from softfuse._scores import ScoreOptions, accept_scores


class TopK(NamedTuple, Generic[ArrayT]):
    values: ArrayT
    indices: Any


def accept_k(operation: str, k: object, length: int) -> int:
    """Before results of that size are allocated."""
    count = integer(operation, "k", k, "an integer", 64)
    if not 0 <= count <= length:
        raise ValueError(f"{operation}: k is {count}; expected 0 to the row length, {length}")
    return count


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
    operation = "softmax_topk"
    adapter = adapter_for(operation, "x", x, score)
    array = adapter.accept(operation, "x", x)
    if array.ndim == 0:
        raise ValueError(f"{operation}: x is 0-d; expected an axis to choose from")
    dim = accept_axis(operation, array, dim, axis)
    k = accept_k(operation, k, array.shape[dim])
    scores = accept_scores(operation, adapter, array, score)
    if dim != -1:
        array, scores = move_to_last(operation, adapter, array, scores, dim)
    results = adapter.call(operation, array, k, bool(log), bool(renormalize), *scores)
    if dim != -1:
        results = [adapter.as_result(adapter.namespace.moveaxis(each, -1, dim)) for each in results]
    return TopK(*results)
