"""Takes a call on jagged tensors to their packed values, and its results back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse._frameworks.base import Framework
from softfuse._operator import Given, Operator
from softfuse._scores import has_band
from softfuse._shapes import reduced_axes

_OPERANDS = {
    "softmax": ("x",),
    "log_softmax": ("x",),
    "attention": ("x", "k", "v"),
    "state_logsumexp": ("state_max", "state_sum"),  # Of attention's state.
}
_OF_SEQUENCES = ("sinks", "seed", "k_scales", "v_scales")  # Packing leaves these as they are.
# These would count positions or rows across the sequences.
_POSITIONAL = ("causal", "window", "piece")


def call(dense: Framework, operator: Operator, given: Given) -> Sequence[Any]:
    """The values lack the batch axis. Their sequences lie end to end along the ragged one."""
    name, x = operator.name, given[operator.forward.first]
    if name not in _OPERANDS:
        raise TypeError(
            f"{name}: got a jagged tensor; expected a dense one, such as its values(), since only "
            "softmax, log_softmax and attention take those"
        )
    operands = _OPERANDS[name]
    for field, each in given.items():
        label = operator.labels.get(field, field)
        if field in operands and not (each.is_nested and each.lengths() is None):
            raise TypeError(
                f"{name}: {label} {'has holes' if each.is_nested else 'is dense'}; expected a "
                "jagged tensor whose sequences lie end to end"
            )
        if field not in (*operands, *_OF_SEQUENCES) and isinstance(each, Tensor) and each.ndim:
            raise TypeError(f"{name}: got the array {label} beside a jagged tensor; expected none")
    values = given | {field: given[field].values() for field in operands}
    if name == "attention":
        results = dense.call(operator, values | _offsets(given))
        return [_like(x, each) for each in results[: 3 if given["return_state"] else 1]]
    if name == "state_logsumexp":
        return [_like(x, dense.call(operator, values)[0])]
    return [_like(x, _normalise(dense, operator, values, x))]


def _offsets(given: Given) -> Given:
    q, k, v = given["x"], given["k"], given["v"]
    if any(each.ndim != 4 or each._ragged_idx != 2 for each in (q, k, v)):
        raise ValueError(
            f"attention: q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and "
            f"{tuple(v.shape)}; expected (batch, heads, ragged, size)"
        )
    if q.size(0) != k.size(0):
        raise ValueError(
            f"attention: q has {q.size(0)} sequences and k has {k.size(0)}; expected as many"
        )
    if not _are_alike(k, v):
        raise ValueError("attention: k and v have different offsets; expected a value for each key")
    # A band that names no diagonal needs equal offsets, and is worth the wait to compare them.
    is_square = has_band(given) and given.get("causal", False) in (False, True)
    if is_square and not _are_alike(q, k):
        raise ValueError(
            "attention: q and k have different offsets, so their diagonal is ambiguous; "
            'expected causal="upper_left" or "lower_right"'
        )
    of_keys = {} if is_square or q.size(2) == k.size(2) else {"cu_seqlens_k": k.offsets()}
    return {"cu_seqlens": q.offsets()} | of_keys


def _are_alike(one: Any, other: Any) -> bool:
    return one.size(2) == other.size(2) or torch.equal(one.offsets(), other.offsets())


def _normalise(dense: Framework, operator: Operator, values: Given, x: Any) -> Any:
    name, dim = operator.name, values.get("dim")
    axes = [axis - 1 for axis in reduced_axes(x.ndim, dim)]
    listed = 1 if isinstance(dim, int) else len(dim or ())
    if len(axes) != 1 or listed != 1 or axes[0] < 0:
        raise ValueError(f"{name}: dim is {dim}; expected one axis of a jagged x, after its batch")
    for option in filter(values.get, _POSITIONAL):
        raise ValueError(f"{name}: got {option} for a jagged x; expected none")
    [axis] = axes
    if axis != x._ragged_idx - 1:
        return dense.call(operator, values | {"dim": axis})[0]

    # Rows of different lengths are padded to the longest, and the padding is never read.
    padded, sizes = x.transpose(1, axis + 1).to_padded_tensor(0.0), x.offsets().diff()
    lengths = sizes.clamp(max=values.get("lengths", padded.shape[1]))
    lengths = lengths.view(-1, *[1] * (padded.ndim - 2))
    found = dense.call(operator, values | {"x": padded, "dim": 1, "lengths": lengths})[0]
    is_own = torch.arange(padded.shape[1], device=x.device) < sizes[:, None]
    return found[is_own].transpose(0, axis)


def _like(x: Any, values: Tensor) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values,
        x.offsets(),
        jagged_dim=x._ragged_idx,
        min_seqlen=x._maybe_min_seqlen,
        max_seqlen=x._maybe_max_seqlen,
    )
