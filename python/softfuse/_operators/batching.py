"""The operators' vmap rule: the batch becomes one more axis of rows."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from softfuse._kernels import REDUCTIONS, reduced_axes
from softfuse._operators.signatures import Signature

_PER_ROW = ("lengths", "temperatures", "state_max", "state_sum")
_MERGED = ("part", "state_max", "state_sum")
_OPERANDS = ("x", "k", "v")
_SHARED = ("class_weight", "denominator", "weight", "bias")


def rule(signature: Signature, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    operator = getattr(torch.ops.softfuse, signature.name).default
    stacked = {
        field: each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
        for field, each, dim in zip(signature.fields, arguments, in_dims, strict=True)
        if isinstance(each, torch.Tensor)
    }
    given = signature.bind(arguments)

    def run(tensors: dict[str, Any]) -> list[torch.Tensor]:
        results = operator(*(vars(given) | tensors).values())
        return list(results) if isinstance(results, tuple) else [results]

    if "x" not in stacked:
        # States and parts meet position by position. The first axis of a merge counts its parts.
        def place(field: str | None) -> int:
            return int(signature.name.startswith("merge") and field in _MERGED)

        results = run({field: each.movedim(0, place(field)) for field, each in stacked.items()})
        for i, field in enumerate(signature.differentiated):
            results[i] = results[i].movedim(place(field), 0)
    elif _is_one_call(given, stacked, dict(zip(signature.fields, in_dims, strict=True))):
        results = run(_with_batch_axis(given, stacked))
        for i, field in enumerate(signature.differentiated):
            if given.wanted >> i & 1:
                results[i] = results[i].reshape(stacked[str(field)].shape)
        # Results that were not computed are empty, and have no batch.
        size = info.batch_size
        results = [each if each.shape[0] == size else each.expand(size, 0) for each in results]
    elif info.batch_size == 0:
        raise ValueError(
            f"{signature.name}: the batch is empty; this call needs at least one sample"
        )
    else:
        samples = [
            run({field: each[i] for field, each in stacked.items()}) for i in range(info.batch_size)
        ]
        results = [torch.stack(each) for each in zip(*samples, strict=True)]
    return (results[0], 0) if len(results) == 1 else (tuple(results), (0,) * len(results))


def _is_one_call(given: SimpleNamespace, stacked: dict[str, Any], dims: dict[str, Any]) -> bool:
    """Not where samples must be told apart, nor where the batch would hide an error."""
    rank = stacked["x"].ndim - 1
    dim = getattr(given, "dim", -1)
    listed = [] if dim is None else [dim] if isinstance(dim, int) else dim
    is_loss = hasattr(given, "reduction")
    return not (
        getattr(given, "dropout", 0)
        or (is_loss and REDUCTIONS[given.reduction] != "none")
        or (is_loss and (dims["class_weight"] is not None or (dim is None and rank > 2)))
        or rank < (2 if given.causal or given.window is not None else 1)
        or ("weight" in stacked and not _shares_layer(given, dims))
        or ("v" in stacked and min(_ranks_of_operands(stacked)) < 2)
        or "sinks" in stacked
        or not all(-rank <= axis < rank for axis in listed)
        or len(listed) != len(reduced_axes(rank, listed))
    )


def _ranks_of_operands(stacked: dict[str, Any]) -> list[int]:
    return [stacked[field].ndim - 1 for field in _OPERANDS if field in stacked]


def _shares_layer(given: SimpleNamespace, dims: dict[str, Any]) -> bool:
    """One weight and bias serve all samples, and no sample wants its own gradient of them."""
    of_weight_or_bias = 0b11000
    is_shared = dims["weight"] is None and dims["bias"] is None
    return is_shared and not getattr(given, "wanted", 0) & of_weight_or_bias


def _with_batch_axis(given: SimpleNamespace, stacked: dict[str, Any]) -> dict[str, Any]:
    rank = max(_ranks_of_operands(stacked))
    changed = {
        field: getattr(given, field) if field in _SHARED else each
        for field, each in stacked.items()
    }
    axes = [rank - 1]
    if hasattr(given, "reduction") and hasattr(given, "dim"):
        axes = reduced_axes(rank, -1 if given.dim is None else given.dim)
        changed["dim"] = axes[0] + 1
    elif hasattr(given, "dim"):
        axes = reduced_axes(rank, given.dim)
        changed["dim"] = [axis + 1 for axis in axes]

    for field, each in stacked.items():
        if field in (*_OPERANDS, "mask", "residual"):
            changed[field] = each[(slice(None), *[None] * (rank + 1 - each.ndim))]
        elif field in _PER_ROW and each.ndim == 1:
            changed[field] = each[(slice(None), *[None] * (rank - len(axes)))]
    return changed
