"""The Python types of arguments, and checks of the plain ones. C++ checks their values."""

import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, Final, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar


class Array(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array, default=NDArray[np.float64])
Numbers: TypeAlias = float | Sequence[Any]
Dim: TypeAlias = int | Sequence[int] | None

UNSET: Final[Any] = object()
_LARGEST_INTEGER = 2**31 - 1


def wrong_type(operation: str, name: str, value: object, expected: str) -> TypeError:
    kind = type(value)
    module = kind.__module__.partition(".")[0]
    described = kind.__name__ if module == "builtins" else f"{module}.{kind.__name__}"
    return TypeError(f"{operation}: {name} is of type {described}; expected {expected}")


def integer(operation: str, name: str, value: Any, expected: str, bits: int | None = 32) -> int:
    try:
        # A size that torch.compile keeps symbolic passes for an int, and index() would fix it.
        result = (
            value
            if type(value) is int or type(value).__name__ == "SymInt"
            else operator.index(value)
        )
    except TypeError:
        raise wrong_type(operation, name, value, expected) from None
    if isinstance(value, bool):
        raise wrong_type(operation, name, value, expected)
    if bits is not None and not -(2 ** (bits - 1)) <= result < 2 ** (bits - 1):
        raise ValueError(f"{operation}: {name} is {result}; expected a {bits}-bit integer")
    return result


def is_real(value: object) -> bool:
    # torch.compile shows a NumPy scalar as a 0-d array.
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0
    return isinstance(value, (float, int, numbers.Real)) or is_scalar


def real(operation: str, name: str, value: Any) -> float:
    if not is_real(value):
        if hasattr(value, "requires_grad") and value.ndim == 0:  # As PyTorch's own functions do.
            return real(operation, name, _item(operation, name, value))
        raise wrong_type(operation, name, value, "a number")
    try:
        return float(value)
    except (TypeError, ValueError):  # A 0-d array of something else.
        raise wrong_type(operation, name, value, "a number") from None
    except OverflowError:
        raise ValueError(
            f"{operation}: {name} overflows float64; expected a finite number"
        ) from None


def _item(operation: str, name: str, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_traced = torch.compiler.is_exporting() or torch._C._is_tracing()
    if is_traced or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        cause = "is traced or transformed"
    elif tensor.requires_grad or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        cause = "needs a derivative"
    else:
        return tensor.item()
    instead = ", or a temperature" if name == "scale" else ""
    raise ValueError(f"{operation}: {name} is a tensor that {cause}; expected a constant{instead}")


def one_dim(operation: str, dim: Any, axis: Any) -> Any:
    """Whichever of its two names was given."""
    if axis is UNSET:
        return dim
    if dim != -1:
        raise TypeError(f"{operation}: got dim={dim} and axis={axis}; expected one of them")
    return axis


def axes(operation: str, name: str, dim: Any) -> int | tuple[int, ...] | None:
    """The reduced axes."""
    if dim is None or (type(dim) is int and abs(dim) <= _LARGEST_INTEGER):
        return dim
    expected = "an integer, a tuple of integers, or None"
    if isinstance(dim, (tuple, list)):
        return tuple(integer(operation, name, each, expected) for each in dim)
    return integer(operation, name, dim, expected)
