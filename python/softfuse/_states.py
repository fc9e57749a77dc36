"""The online state of softmax, and its merge."""

import math
from collections.abc import Iterable
from typing import Any, Generic

import numpy as np
from typing_extensions import NamedTuple

from softfuse._arguments import wrong_type
from softfuse._arrays import Adapter, ArrayT, adapter_for, is_numbers

_SCALARS = (np.float32, np.float64)


class SoftmaxState(NamedTuple, Generic[ArrayT]):
    """A row's largest score, and the sum of `exp(score - max)`. `(-inf, 0)` is the empty state.

    `max` and `sum` hold one value for each row, so they have the scores' shape without `dim`.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.SoftmaxState(max=torch.tensor([3.0]), sum=torch.tensor([2.0])).logsumexp  # 3 + ln 2
        tensor([3.6931])
    """

    max: ArrayT
    sum: ArrayT

    @property
    def logsumexp(self) -> ArrayT:
        """`max + log(sum)`."""
        operation = "SoftmaxState.logsumexp"
        adapter, [halves] = _accept_all(operation, [self])
        out: ArrayT = adapter.call("state_logsumexp", *halves)[0]
        return out


def merge_states(states: Iterable[SoftmaxState[ArrayT]]) -> SoftmaxState[ArrayT]:
    """The state of whole rows, from the states of their pieces.

    Args:
        states: One or more `SoftmaxState`s that have the same shape, or are 0-d.

    Returns:
        A `SoftmaxState` of that shape. Pass it as `state=` to normalise any of the pieces.

    Example:
        >>> import torch, softfuse as sf
        >>> left, right = torch.zeros(1), torch.zeros(3)
        >>> state = sf.merge_states([sf.softmax_state(left), sf.softmax_state(right)])
        >>> sf.softmax(right, state=state)
        tensor([0.2500, 0.2500, 0.2500])
    """
    if isinstance(states, SoftmaxState) or not isinstance(states, Iterable):
        raise wrong_type("merge_states", "states", states, "a list of SoftmaxState")
    adapter, accepted = _accept_all("merge_states", list(states))
    return SoftmaxState(
        *adapter.call("merge_states", *[half for state in accepted for half in state])
    )


def accept_state(operation: str, adapter: Adapter, like: Any, state: object) -> tuple[Any, Any]:
    largest, total = _halves(operation, state)
    if adapter.array_class is np.ndarray:
        # The state of a single row is NumPy scalars, which unlike numbers have their own type.
        largest, total = [
            np.asarray(half) if type(half) in _SCALARS else half for half in (largest, total)
        ]
    largest, total = adapter.companions(operation, {"state.max": largest, "state.sum": total}, like)
    # As in SoftmaxState(logsumexp, 1), a number goes with an array of any shape and type.
    if largest.dtype != total.dtype and any(map(is_numbers, _halves(operation, state))):
        largest, total = adapter.as_float64(largest), adapter.as_float64(total)
    if largest.ndim != total.ndim:
        if total.ndim == 0:
            total = adapter.namespace.where(largest == -math.inf, 0, total)  # Empty rows.
        elif largest.ndim == 0:
            largest = adapter.namespace.broadcast_to(largest, total.shape)
    return largest, total


def _halves(operation: str, state: object) -> tuple[Any, Any]:
    if not isinstance(state, tuple) or len(state) != 2:
        raise wrong_type(operation, "state", state, "a SoftmaxState(max, sum)")
    return state


def _accept_all(operation: str, states: list[Any]) -> tuple[Adapter, list[tuple[Any, Any]]]:
    """The first array among the states decides the framework and device of plain numbers."""
    if not states:
        raise ValueError(f"{operation}: states is empty; expected at least one state")
    halves = [half for state in states for half in _halves(operation, state)]
    arrays = [half for half in halves if not is_numbers(half)]
    first = (arrays or [half for half in halves if type(half) in _SCALARS] or halves)[0]
    adapter = adapter_for(operation, "state", first, *arrays[1:])
    like = adapter.accept(operation, "state", first)
    return adapter, [accept_state(operation, adapter, like, state) for state in states]
