"""Checks a caller's values, and converts them to the types that a kernel's arguments have."""

import math
from typing import Any

import numpy as np

from softfuse._arguments import is_real, wrong_type
from softfuse._frameworks import Framework, framework_for, is_numbers
from softfuse._frameworks.numpy import NumpyFramework
from softfuse._operator import Given, Operator
from softfuse._shapes import FLOAT8_TYPES, type_name
from softfuse._steps import constant
from softfuse._types import TYPES

SCALARS = (np.float32, np.float64)


def accept(operator: Operator, given: Given, checks: bool = True) -> tuple[Framework, Given]:
    """`given` may also have `state`, `out` and an array as `temperature`. The order stays."""
    operation, types, labels = operator.name, operator.forward.types, operator.labels
    framework = framework_for(operation, labels.get("x", "x"), *given.values())
    x = framework.accept_first(operation, labels.get("x", "x"), given["x"], given.get("dtype"))
    accepted = {"x": x}
    for name, value in given.items():
        if name == "state":
            accepted["state_max"], accepted["state_sum"] = accept_state(
                operation, framework, x, value
            )
        elif name in operator.number_or_array and _is_array(framework, name, value):
            plural = f"{name}s"
            accepted[plural] = _accept_one(operation, framework, x, name, types[plural], value)
        elif name == "seed" and operator.lacks_seed(given):
            if (drawn := framework.accept_seed(operation, None, x)) is not None:
                accepted["seeds"] = drawn
        elif name == "seed" and not operator.draws:
            if 0 < accepted["dropout"] <= 1:
                accepted[name] = framework.accept_seed(operation, value, x)
        elif name == "tf32" and value is None:
            accepted[name] = framework.allows_tf32(x)
        elif name not in ("x", "out") and not (value is None and types[name].endswith("?")):
            label = labels.get(name, name)
            accepted[name] = _accept_one(operation, framework, x, label, types[name], value)
    if "class_weight" in accepted:
        why = "softfuse does not compute"
        framework.refuse_gradient(operation, "class_weight", accepted["class_weight"], why)
    if not operator.has_backward:
        _hold_constant(operation, framework, accepted)
    if checks and operator.check is not None and framework.knows_sizes(operation):
        operator.check(operation, accepted)
    if operator.autocast is not None and (dtype := framework.autocast_type(x)) is not None:
        accepted.update(operator.autocast(accepted, dtype))
    if "out" in given:
        _accept_out(operator, framework, given, accepted)
    return framework, accepted


def _is_array(framework: Framework, name: str, value: object) -> bool:
    if value is None:
        return name == "temperature"  # For the message.
    return not is_real(value) or isinstance(value, framework.array_class)


def _hold_constant(operation: str, framework: Framework, accepted: Given) -> None:
    """A token has no gradient to lose, but its log-probability would."""
    for name, each in list(accepted.items()):
        if not isinstance(each, framework.array_class) or framework.kind_of(each) != "f":
            continue
        if "logprobs_of" in accepted:
            why = "only token_logprobs computes"
            framework.refuse_gradient(operation, name, each, why)
        elif framework.records([each]):
            accepted[name] = constant(each)


def _accept_one(
    operation: str, framework: Framework, x: Any, name: str, kind: str, value: Any
) -> Any:
    _, convert, kinds = TYPES[kind]
    if convert is not None:
        return convert(operation, name, value)
    if kind == "dtype?":
        return framework.float_type(operation, value)
    if kind == "seed?":
        return framework.accept_seeds(operation, value, x)
    if kind == "bits?":
        return framework.accept_bits(operation, name, value, x)
    if kind == "cache" and getattr(getattr(value, "dtype", None), "itemsize", 0) == 1:
        return _accept_float8(operation, framework, name, value)
    if kind in ("floats", "cache"):
        return framework.accept_operand(operation, name, value)
    if kind == "floats?":
        return framework.companions(operation, {name: value}, x)[0]
    return framework.accept_kind(operation, name, value, x, kinds)


def _accept_float8(operation: str, framework: Framework, name: str, value: Any) -> Any:
    own = type_name(value.dtype)
    if own in FLOAT8_TYPES:
        framework.require_own(operation, name, value)
        return framework.readable(operation, name, value)
    if "float" not in own and isinstance(framework, NumpyFramework):  # It converts any integers.
        return framework.accept_operand(operation, name, value)
    raise TypeError(
        f"{operation}: {name} has type {value.dtype}; expected {' or '.join(FLOAT8_TYPES)}, or a "
        "wider floating-point type. If its bytes are those of float8, view it as that type"
    )


def _accept_out(operator: Operator, framework: Framework, given: Given, accepted: Given) -> None:
    """Also sets the accepted `dtype` to that of `out`, if the operation has that argument."""
    operation, out = operator.name, given["out"]
    framework.accept_out(operation, out)
    if "dtype" in operator.forward.types:
        name = framework.float_type(operation, out.dtype)
        if given.get("dtype") is not None and name != accepted["dtype"]:
            raise TypeError(
                f"{operation}: out has type {out.dtype}; expected dtype, {given['dtype']}"
            )
        accepted["dtype"] = name
    # The library checks the rest, but cannot see an input that had to be copied.
    for name in [name for name in accepted if name in given]:
        value, may_be_out = given[name], operator.in_place and name == "x"
        is_copy_of_out = accepted[name] is not value and framework.shares_memory(value, out)
        if (not may_be_out) if value is out else is_copy_of_out:
            expected = "x itself or separate memory" if may_be_out else "separate memory"
            label = operator.labels.get(name, name)
            raise ValueError(f"{operation}: out overlaps {label}; expected {expected}")
    accepted["out"] = out


def accept_state(operation: str, framework: Framework, like: Any, state: object) -> tuple[Any, Any]:
    largest, total = halves_of(operation, state)
    has_number = is_numbers(largest) or is_numbers(total)
    if framework.array_class is np.ndarray:
        # The state of a single row is NumPy scalars, which unlike numbers have their own type.
        largest, total = [
            np.asarray(half) if type(half) in SCALARS else half for half in (largest, total)
        ]
    named = {"state.max": largest, "state.sum": total}
    largest, total = framework.companions(operation, named, like)
    # As in SoftmaxState(logsumexp, 1), a number goes with an array of any shape and type.
    if largest.dtype != total.dtype and has_number:
        largest, total = framework.as_float64(largest), framework.as_float64(total)
    if largest.ndim != total.ndim:
        if total.ndim == 0:
            total = framework.namespace.where(largest == -math.inf, 0, total)  # Empty rows.
        elif largest.ndim == 0:
            largest = framework.namespace.broadcast_to(largest, total.shape)
    return largest, total


def halves_of(operation: str, state: object) -> tuple[Any, Any]:
    if not isinstance(state, tuple) or len(state) != 2:
        raise wrong_type(operation, "state", state, "a SoftmaxState(max, sum)")
    return state
