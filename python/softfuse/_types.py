"""The types that a binding's arguments have, and how a caller's value becomes one of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from softfuse._arguments import axes, integer, real, wrong_type

REDUCTIONS = ("none", "sum", "mean")  # Reduction in losses.h.
LOGPROBS = ("raw", "scores", "filtered")  # Logprobs in sample.h.
_DIAGONALS = ("upper_left", "lower_right")  # The last two of Causal in scores.h.
_OPEN = 2**62


class Type(NamedTuple):
    schema: str  # PyTorch's name for it.
    # (operation, name, value). None for a type that needs a framework's help.
    accept: Callable[[str, str, Any], Any] | None = None
    kinds: str = ""  # Of an array: which of boolean, integer and floating-point it may be.


def _flag(operation: str, name: str, value: object) -> bool:
    if isinstance(value, str):  # "highest" or "no" would count as True.
        raise wrong_type(operation, name, value, "True or False")
    return bool(value)


def _integer(operation: str, name: str, value: object) -> int:
    return integer(operation, name, value, "an integer", 64)


def byte_count(operation: str, name: str, value: object) -> int:
    count = integer(operation, name, value, "an integer number of bytes", 64)
    if count < 0:
        raise ValueError(f"{operation}: {name} is {count}; expected a number of bytes")
    return count


def word(operation: str, name: str, value: object) -> int:
    """64 bits, with or without a sign."""
    number = integer(operation, name, value, "an integer or an array", bits=None)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{operation}: {name} is {number}; expected a 64-bit integer")
    return number if number < 2**63 else number - 2**64


def _one_of(names: tuple[str, ...]) -> Callable[[str, str, Any], int]:
    def accept(operation: str, name: str, value: object) -> int:
        if not isinstance(value, str) or value not in names:
            raise ValueError(f"{operation}: {name} is {value!r}; expected one of {names}")
        return names.index(value)

    return accept


def _causal(operation: str, name: str, value: object) -> int:
    expected = 'True, False, "upper_left" or "lower_right"'
    if isinstance(value, (bool, np.bool_)):
        return 1 if value else 0
    if not isinstance(value, str):
        raise wrong_type(operation, name, value, expected)
    if value not in _DIAGONALS:
        raise ValueError(f"{operation}: {name} is {value!r}; expected {expected}")
    return 2 + _DIAGONALS.index(value)


def _window(operation: str, name: str, value: object) -> tuple[int, ...]:
    return _pair(operation, name, value, "(left, right)", open_side=_OPEN)


def _piece(operation: str, name: str, value: object) -> tuple[int, ...]:
    return _pair(operation, name, value, "(start, total)")


def _pair(
    operation: str, name: str, pair: object, expected: str, open_side: int | None = None
) -> tuple[int, ...]:
    if not isinstance(pair, (tuple, list)):
        raise wrong_type(operation, name, pair, expected)
    if len(pair) != 2 or (open_side is None and (pair[0] is None or pair[1] is None)):
        raise ValueError(f"{operation}: {name} is {pair}; expected {expected}")
    sides = [open_side if each is None else each for each in pair]
    return tuple([integer(operation, name, each, f"integers {expected}", 64) for each in sides])


_TYPES = {
    "floats": Type("Tensor", kinds="f"),
    "cache": Type("Tensor", kinds="f"),
    "integers": Type("Tensor", kinds="i"),
    "numbers": Type("Tensor", kinds="if"),
    "booleans": Type("Tensor", kinds="b"),
    "mask": Type("Tensor", kinds="bf"),
    "bits": Type("Tensor", kinds="i"),
    "word": Type("SymInt", word),
    "seed": Type("Tensor"),
    "dtype": Type("str"),
    "bool": Type("bool", _flag),
    "int": Type("SymInt", _integer),
    "bytes": Type("SymInt", byte_count),
    "float": Type("float", real),
    "axes": Type("int[]", axes),
    "causal": Type("int", _causal),
    "reduction": Type("int", _one_of(REDUCTIONS)),
    "logprobs": Type("int", _one_of(LOGPROBS)),
    "window": Type("SymInt[]", _window),
    "piece": Type("SymInt[]", _piece),
}
# By their names in src/bindings/values.h. A "?" also allows None.
TYPES = _TYPES | {f"{name}?": each for name, each in _TYPES.items()}


def as_written(kind: str, value: Any) -> Any:
    """From a kernel's argument of that type, a value that a caller could have given."""
    kind = kind.removesuffix("?")
    if kind == "causal":
        return (False, True, *_DIAGONALS)[value]
    if kind == "window":
        return tuple([None if side >= _OPEN else side for side in value])
    names = {"reduction": REDUCTIONS, "logprobs": LOGPROBS}.get(kind)
    return value if names is None else names[value]
