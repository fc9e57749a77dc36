"""From an operation's arguments to an operator's, and from those to the library's."""

from collections.abc import Sequence
from typing import Any

from softfuse._arrays.base import Adapter
from softfuse._kernels import RESULTS, state_type
from softfuse._operators.signatures import Signature

_TAKE_AXES = ("softmax", "log_softmax", "logsumexp", "softmax_state")
_MERGES = {"merge_states": 2, "merge_outputs": 3}  # The arrays in each part.


def operator_arguments(namespace: Any, operation: str, arguments: Sequence[Any]) -> Sequence[Any]:
    """From those of the kernel of that name. `namespace` has the framework's array functions."""
    if operation in _MERGES:
        return _stacked(namespace, operation, arguments)
    if operation in _TAKE_AXES and isinstance(arguments[1], int):
        return (arguments[0], [arguments[1]], *arguments[2:])
    return arguments


def allocate(
    adapter: Adapter, signature: Signature, arguments: Sequence[Any], saves: bool = True
) -> list[Any]:
    """An operator's results, with None for those that it does not compute."""
    name = signature.name
    if name in _MERGES:
        *outs, maxima, _ = arguments
        halves = [adapter.empty(maxima, maxima.shape[1:], state_type(arguments)) for _ in range(2)]
        return [*(adapter.empty(out, out.shape[1:], None) for out in outs), *halves]
    if not signature.differentiated:
        return adapter.allocate(arguments[0], RESULTS[name](saves, *arguments))
    places = signature.places
    wanted = arguments[0] if "wanted" in places else -1
    gradients: list[Any] = []
    for bit, field in enumerate(signature.differentiated):
        if field is None or not wanted >> bit & 1:
            gradients.append(None)
            continue
        operand = arguments[places[field]]
        if name == "attention_backward" and field in ("x", "k", "v"):
            gradients.append(adapter.empty_heads(operand, operand.shape))
        elif bit > 0 or "weight" in places or "v" in places:
            gradients.append(adapter.empty_like(operand, None))
        else:
            # Where `x` is the result, `dtype` names the type of the input.
            dtype = arguments[places["dtype"]] if "from_output" in places else None
            gradients.append(adapter.empty_in_order_of(operand, dtype))
    return gradients


def native_calls(
    name: str, results: Sequence[Any], arguments: Sequence[Any]
) -> list[tuple[Sequence[Any], Sequence[Any]]]:
    """The results and arguments of each call that an operator makes to the library."""
    if name in _MERGES:
        return [(results, [each for part in zip(*arguments, strict=True) for each in part])]
    if name == "merge_states_backward":
        return [(results, [each.expand_as(arguments[-1]) for each in arguments])]
    if name == "merge_outputs_backward":
        parts = zip(zip(*results, strict=True), zip(*arguments[-3:], strict=True), strict=True)
        return [(gradients, [*arguments[:-3], *part]) for gradients, part in parts]
    return [(results, arguments)]


def _stacked(namespace: Any, operation: str, arrays: Sequence[Any]) -> list[Any]:
    """The parts' outputs if they have any, their maxima and their sums, along a new first axis."""
    count = _MERGES[operation]
    *outs, maxima, sums = (arrays[first::count] for first in range(count))
    shape = next((half.shape for half in (*maxima, *sums) if half.ndim > 0), ())
    for out in outs[0] if outs else ():
        first, shape = arrays[0], arrays[0].shape[:-1]
        if out.shape != first.shape:
            raise ValueError(
                f"{operation}: a part has shape {tuple(out.shape)}; expected {tuple(first.shape)}"
            )
        if out.dtype != first.dtype:
            raise TypeError(f"{operation}: a part has type {out.dtype}; expected {first.dtype}")
    for half in (*maxima, *sums):
        if half.ndim > 0 and half.shape != shape:
            raise ValueError(
                f"{operation}: a state has shape {tuple(half.shape)}; expected {tuple(shape)}"
            )
    halves = [[namespace.broadcast_to(half, shape) for half in each] for each in (maxima, sums)]
    return [namespace.stack(list(each)) for each in (*outs, *halves)]
