"""The online state of softmax, and its merge."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Generic

from typing_extensions import NamedTuple

from softfuse._accept import SCALARS, accept_state, halves_of
from softfuse._arguments import ArrayT, wrong_type
from softfuse._frameworks import Framework, framework_for, is_numbers
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._shapes import reduced_type
from softfuse._steps import constant, namespace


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
        framework, [(largest, total)] = _accept_all("SoftmaxState.logsumexp", [self])
        out: ArrayT = framework.call(_LOGSUMEXP, {"state_max": largest, "state_sum": total})[0]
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
    framework, accepted = _accept_all("merge_states", list(states))
    return SoftmaxState(*merge(_MERGE_STATES, framework, [], accepted))


def merge(
    operator: Operator, framework: Framework, outs: list[Any], states: list[tuple[Any, Any]]
) -> Sequence[Any]:
    """Of accepted states, and their outputs if they have any."""
    maxima, sums = map(list, zip(*states, strict=True))
    halves = maxima + sums
    shape = outs[0].shape[:-1] if outs else next((each.shape for each in halves if each.ndim), ())
    given: Given = {"state_max": maxima, "state_sum": sums}
    if framework.records(outs + halves):
        _check_alike(operator.name, outs, halves, shape)
        xp = framework.namespace
        given = {
            name: xp.stack([xp.broadcast_to(half, shape) for half in listed])
            for name, listed in given.items()
        }
        return framework.call(operator, given | ({"part": xp.stack(outs)} if outs else {}))

    # The library also takes lists, which spares it a copy of every part.
    half = Result(shape, reduced_type(*outs, *halves))
    results = [framework.empty(out, Result(out.shape)) for out in outs[:1]]
    results += [framework.empty(maxima[0], half) for _ in range(2)]
    framework.run(operator.forward, given | ({"part": outs} if outs else {}), results)
    return framework.as_results(results)


def merged_shapes(given: Given, saves: bool) -> dict[str, Result]:
    """From parts that are stacked along a first axis."""
    half = Result(given["state_max"].shape[1:], reduced_type(*given.values()))
    out = {"out": Result(given["part"].shape[1:])} if "part" in given else {}
    return out | {"max": half, "sum": half}


def _check_alike(operation: str, outs: list[Any], halves: list[Any], shape: Any) -> None:
    """What the library cannot see in a stack."""
    for out in outs:
        if out.shape != outs[0].shape:
            raise ValueError(
                f"{operation}: a part has shape {tuple(out.shape)}; expected {tuple(outs[0].shape)}"
            )
        if out.dtype != outs[0].dtype:
            raise TypeError(f"{operation}: a part has type {out.dtype}; expected {outs[0].dtype}")
    for half in halves:
        if half.ndim > 0 and half.shape != shape:
            raise ValueError(
                f"{operation}: a state has shape {tuple(half.shape)}; expected {tuple(shape)}"
            )


def _accept_all(operation: str, states: list[Any]) -> tuple[Framework, list[tuple[Any, Any]]]:
    """The first array among the states decides the framework and device of plain numbers."""
    if not states:
        raise ValueError(f"{operation}: states is empty; expected at least one state")
    halves = [half for state in states for half in halves_of(operation, state)]
    arrays = [half for half in halves if not is_numbers(half)]
    first = (arrays or [half for half in halves if type(half) in SCALARS] or halves)[0]
    framework = framework_for(operation, "state", first, *arrays[1:])
    like = framework.accept(operation, "state", first)
    return framework, [accept_state(operation, framework, like, state) for state in states]


def rescaled_sums(states: list[Any]) -> tuple[Any, list[Any]]:
    """The states' largest max, and each one's sum relative to that."""
    xp, largest = namespace(states[0][0]), constant(states[0][0])
    for own, _ in states[1:]:
        largest = xp.maximum(largest, constant(own))
    base = xp.where(largest == -math.inf, 0, largest)
    return largest, [total * xp.exp(constant(own) - base) for own, total in states]


def _merge_steps(states: Any) -> SoftmaxState[Any]:
    largest, sums = rescaled_sums(list(states))
    return SoftmaxState(largest, sum(sums))


def _logsumexp_steps(state: Any) -> Any:
    return constant(state[0]) + namespace(state[1]).log(state[1])


def _like_max(given: Given, saves: bool) -> dict[str, Result]:
    return {"out": Result(given["state_max"].shape, REDUCED)}


_LOGSUMEXP = Operator("state_logsumexp", _like_max, steps=_logsumexp_steps)
_MERGE_STATES = Operator("merge_states", merged_shapes, keeps=("max", "sum"), steps=_merge_steps)
