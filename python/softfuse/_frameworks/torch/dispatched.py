"""A call that comes through PyTorch's dispatcher, as a compiled function's do.

The second call with the same sizes and options makes a plan. The first does not, since a size or a
seed may be new at every call.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd import profiler

from softfuse._frameworks.torch import kernels
from softfuse._frameworks.torch.autograd import by_name
from softfuse._frameworks.torch.modes import PLAIN, REFUSALS, is_readable
from softfuse._frameworks.torch.plans import MOST_PLANS, Launch
from softfuse._operator import Kernel


class _Plan:
    def __init__(self, kernel: Kernel, arguments: Sequence[Any]) -> None:
        given = by_name(kernel, arguments)
        passed = [name for name, each in given.items() if type(each) in PLAIN]
        self._launch = Launch(kernel, given, passed, saves=True)
        self._first = passed.index(kernel.first)
        made = self._launch.results
        self._places = [made.index(name) if name in made else None for name in kernel.results]

    def run(self, tensors: Sequence[Tensor]) -> Any:
        made = self._launch.run(*tensors)
        return as_tensors([i if i is None else made[i] for i in self._places], tensors[self._first])


_plans: dict[tuple[Any, ...], _Plan | None] = {}


def call(kernel: Kernel, *arguments: Any) -> Any:
    key: list[Any] = [kernel.name]
    tensors = []
    for each in arguments:
        if each is None:
            key.append(None)
        elif type(each) in PLAIN:
            key.append((each.shape, each.stride(), each.dtype, each.device))
            tensors.append(each)
        elif isinstance(each, Tensor):
            return _without_plan(kernel, arguments)
        else:
            key.append(tuple(each) if type(each) is list else each)
    plan = _plans.get(found := tuple(key)) or _remember(found, kernel, arguments)
    if plan is not None and not profiler._is_profiler_enabled:
        try:
            return plan.run(tensors)
        except REFUSALS:
            if all(map(is_readable, tensors)):
                raise
    return _without_plan(kernel, arguments)


def _remember(key: tuple[Any, ...], kernel: Kernel, arguments: Sequence[Any]) -> _Plan | None:
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    plan = _plans[key] = _Plan(kernel, arguments) if key in _plans else None
    return plan


def _without_plan(kernel: Kernel, arguments: Sequence[Any]) -> Any:
    given = by_name(kernel, arguments)
    return as_tensors(kernels.compute(kernel, given, saves=True), given[kernel.first])


def as_tensors(results: Sequence[Any], like: Tensor) -> Any:
    """As an operator returns them. An empty tensor stands in for one that was not computed."""
    tensors = [like.new_empty(0) if each is None else each for each in results]
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
