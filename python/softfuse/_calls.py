"""From a public function's arguments to its results.

Most eager calls are direct: their values need no conversion, so the types alone are looked at, once
for each combination. All other calls, and any that fail, go through `accept`.
"""

from collections.abc import Sequence
from typing import Any

from softfuse import _native, _scores
from softfuse._accept import accept, accept_out
from softfuse._frameworks import DIRECT, DirectFramework, Plan
from softfuse._operator import Given, Operator
from softfuse._types import TYPES

_REFUSALS = (ArithmeticError, BufferError, IndexError, RuntimeError, TypeError, ValueError)
_plans: dict[tuple[Any, ...], Plan | None] = {}


def call(
    operator: Operator, given: Given, score: _scores.ScoreOptions, out: Any = None
) -> Sequence[Any]:
    """The forward kernel's results, in order. Those that it does not compute are None or empty."""
    if score:
        add_scores(operator, given, score)
    results = call_directly(operator, given) if out is None else None
    if results is not None:
        return results
    framework, accepted = accept(operator, given)
    if out is None:
        return framework.call(operator, accepted)
    accept_out(operator, framework, out, given, accepted)
    return framework.call_into(operator, out, accepted)


def add_scores(operator: Operator, given: Given, score: _scores.ScoreOptions) -> Given:
    for name in score:
        if name not in _scores.NAMES:
            raise TypeError(
                f"{operator.name}: got the unknown argument {name!r}; "
                f"the score options are {', '.join(_scores.NAMES)}"
            )
    given.update(score)
    return given


def call_directly(operator: Operator, given: Given) -> Sequence[Any] | None:
    """None if the call has to go through `accept`."""
    framework = DIRECT.get(type(given["x"]))
    if framework is None or not framework.is_eager():
        return None
    key = (operator, *given, *map(type, given.values()))
    try:
        plan = _plans[key]
    except KeyError:
        plan = _plans[key] = _plan(operator, framework, given)
    if plan is None or given.get("dropout"):  # Its seed has to be drawn.
        return None
    try:
        return framework.call_directly(operator, plan, plan.converted(given))
    except _REFUSALS as error:
        # Asking first whether the library can read each array would slow every call.
        if not all(framework.is_readable(given[name]) for name, _ in plan.arrays):
            return None
        failure = error
    accept(operator, given)  # It names most faults better.
    raise failure


def _plan(operator: Operator, framework: DirectFramework, given: Given) -> Plan | None:
    arrays, conversions = [], []
    for name, value in given.items():
        kind = operator.forward.types.get(name)
        if kind is None:
            return None
        _, convert, as_is, kinds = TYPES[kind]
        if type(value) in as_is or (value is None and kind.endswith("?")):
            continue
        if kinds and DIRECT.get(type(value)) is framework:
            arrays.append((name, framework.types_of_kinds(kinds)))
        elif convert is not None and isinstance(
            value, int if kind == "float" else (str, int, tuple)
        ):
            conversions.append((name, operator.labels.get(name, name), convert))
        else:
            return None
    function = _native.bind(operator.name, *operator.forward.results, *given)
    return Plan(operator, tuple(arrays), tuple(conversions), function)
