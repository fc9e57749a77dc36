"""The straight path of an eager call: one guard, one look-up, and then its plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled

from softfuse._frameworks.torch import kernels, plans
from softfuse._frameworks.torch.modes import (
    PLAIN,
    REFUSALS,
    allows_tf32,
    has_mode,
    is_readable,
    needs_gradient,
)
from softfuse._frameworks.torch.plans import Pick, Run, current_gpu, empty_on_current_gpu, picker
from softfuse._native import FROM_FRAMEWORK, Function
from softfuse._operator import Given, Operator

Accept: TypeAlias = Callable[[Operator, Given], tuple[Any, Given]]

_CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype))
_HALVES = frozenset((torch.bfloat16, torch.float16))
_UNKNOWN: Any = object()


class _Plan(NamedTuple):
    run: Run
    pick: Pick  # What that takes, from the caller's values.
    is_step: bool


_plans: dict[tuple[Any, ...], _Plan | None] = {}


def call(operator: Operator, given: Given, accept: Accept | None) -> Sequence[Any] | None:
    """None if PyTorch must see the call, or if accepting its values makes new tensors.

    `accept` runs once for all calls that look alike. Without it, the values have been accepted.
    """
    if accept is not None and has_mode():
        return None
    rate = given.get("dropout")  # Unlike other numbers, its value decides what a call needs.
    drops = type(rate) is float and 0 < rate <= 1
    if (drops and given["seed"] is None) or (
        operator.draws and accept and operator.lacks_seed(given)
    ):
        given["seed"] = kernels.draw_seed(given["x"])
    values = [*given.values()]
    try:
        key = _key(operator, given, values, accept)
        try:
            plan = _plans.get(key, _UNKNOWN)
        except TypeError:  # A list or an array has no hash.
            return None
        if plan is _UNKNOWN:
            plan = _remember(key, operator, given, accept)
        if plan is None:
            return None
        run, pick, is_step = plan
        return None if is_step and _are_functorch_transforms_active() else run(*pick(values))
    except REFUSALS:
        if all(is_readable(each) for each in values if type(each) in PLAIN):
            raise
    return None


def _key(
    operator: Operator, given: Given, values: list[Any], accept: Accept | None
) -> tuple[Any, ...]:
    autocast = _is_any_autocast_enabled() and _autocast()
    tf32 = "tf32" in given and allows_tf32()
    key = [operator, accept, given.get("dropout"), is_grad_enabled(), autocast, tf32, *given]
    for value in _without_counters(given) if operator.draws else values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) in PLAIN:
            key += value.shape, value.stride(), value.dtype, value.device
            key += value.requires_grad, value.is_neg()
        elif kind is float:  # Such as a temperature. It may change, and is passed at each call.
            key.append(float if value else 0.0)
        else:  # With the types, since 1, 1.0 and True are equal.
            key += tuple(map(type, value)) if kind is tuple else kind, value
    return tuple(key)


def _is_counter(name: str, value: object) -> bool:
    """It changes from token to token, and so is passed at each call."""
    return name in ("seed", "position") and type(value) is int and abs(value) < 2**63


def _without_counters(given: Given) -> list[Any]:
    return [int if _is_counter(*pair) else pair[1] for pair in given.items()]


def _autocast() -> tuple[Any, ...]:
    return tuple(
        [torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cuda", "cpu")]
    )


def _remember(
    key: tuple[Any, ...], operator: Operator, given: Given, accept: Accept | None
) -> _Plan | None:
    for value in given.values():
        items = value if type(value) is tuple else [value]
        is_constant = _CONSTANTS.issuperset(map(type, items))
        if not (is_constant or (type(value) in PLAIN and is_readable(value))):
            return None
    if len(_plans) >= plans.MOST_PLANS:
        _plans.clear()
    shared = _key_of_any_length(operator, given, accept) or key
    if (plan := _plans.get(shared, _UNKNOWN)) is _UNKNOWN:
        plan = _plans[shared] = _plan(operator, given, accept)
    _plans[key] = plan
    return plan


def _key_of_any_length(
    operator: Operator, given: Given, accept: Accept | None
) -> tuple[Any, ...] | None:
    """A cache grows with each token, which changes no result's layout."""
    caches = {name: given[name] for name in operator.caches}
    if not caches or needs_gradient(given.values()):
        return None
    if not all(type(each) in PLAIN and each.ndim > 1 for each in caches.values()):
        return None
    alike = given | {
        name: (*each.shape[:-2], each.shape[-1], each.dtype, each.device, each.is_neg())
        for name, each in caches.items()
    }
    return _key(operator, alike, [*alike.values()], accept)


def _plan(operator: Operator, given: Given, accept: Accept | None) -> _Plan | None:
    accepted = given if accept is None else accept(operator, given)[1]
    numbers = [name for name, each in given.items() if type(each) is float and each != 0]
    numbers += [name for name, each in given.items() if operator.draws and _is_counter(name, each)]
    own, passed = (
        [*(name for name, each in values.items() if isinstance(each, Tensor)), *numbers]
        for values in (given, accepted)
    )
    if [id(given[name]) for name in own] != [id(accepted.get(name)) for name in passed]:
        return None
    pick = picker([list(given).index(name) for name in own])
    if not needs_gradient(accepted.values()):
        return _Plan(plans.without_autograd(operator, accepted, passed), pick, is_step=False)
    if "out" in accepted:
        return None
    return _Plan(plans.with_autograd(operator, accepted, passed), pick, is_step=True)


def normalise(function: Function, x: Tensor, dim: object, into: object) -> Tensor | None:
    """softmax or log_softmax without options, where a look-up would add a third to the time."""
    if into is not None or x.requires_grad or type(dim) is not int or has_mode() or x.is_neg():
        return None
    try:
        dtype = x.dtype
        if not (dtype is torch.float32 or (dtype in _HALVES and not _is_any_autocast_enabled())):
            return None
        if x.is_cuda and x.get_device() == current_gpu():
            out: Tensor = empty_on_current_gpu(*_row_major(x.shape), dtype)
        elif x.is_cpu and x.nbytes < kernels.FRESH_PAGES_BYTES:
            out = plans.empty_on_cpu(*_row_major(x.shape), dtype)
        else:
            return None
        function(None, FROM_FRAMEWORK, out, x, dim)
    except MemoryError as error:
        raise kernels.out_of_memory(error, [x]) from None
    except (OverflowError, *REFUSALS):
        if is_readable(x) and -x.ndim <= dim < x.ndim:
            raise
        return None
    return out


@functools.lru_cache(plans.MOST_PLANS)
def _row_major(shape: torch.Size) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(shape), torch.empty(shape, device="meta").stride()
