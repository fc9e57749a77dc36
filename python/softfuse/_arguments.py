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
    if described == "torch.Proxy":
        expected += f'. For torch.fx, import {operation} by name and torch.fx.wrap("{operation}")'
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
        if isinstance(value, np.generic) or not hasattr(value, "ndim"):
            raise wrong_type(operation, name, value, "a number")
        return real(operation, name, _item(operation, name, value))  # As PyTorch's functions do.
    try:
        return float(value)
    except (TypeError, ValueError):  # A 0-d array of something else.
        raise wrong_type(operation, name, value, "a number") from None
    except OverflowError:
        raise ValueError(
            f"{operation}: {name} overflows float64; expected a finite number"
        ) from None


def _item(operation: str, name: str, array: Any) -> Any:
    if array.ndim > 0:
        problem, expected = f"has shape {tuple(array.shape)}", "a number"
    elif cause := _why_not_constant(array):
        problem, expected = cause, "a Python number"
    else:
        return array.item()
    if name == "scale":
        expected += ". To scale by an array, pass temperature=1 / scale"
    kind = TypeError if array.ndim else ValueError
    raise kind(f"{operation}: {name} {problem}; expected {expected}")


def _why_not_constant(array: Any) -> str | None:
    if not hasattr(array, "requires_grad"):
        jax = sys.modules.get("jax")
        return "is a traced array" if jax and isinstance(array, jax.core.Tracer) else None
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():  # It breaks its graph for the value in any case.
        return torch.compiler.disable(_why_not_constant)(array)  # type: ignore[no-any-return]
    functorch, forward_ad = torch._C._functorch, torch.autograd.forward_ad
    layers = [array]  # Under torch.func.grad, even a constant has a wrapper.
    while functorch.is_gradtrackingtensor(layers[-1]) and forward_ad._current_level < 0:
        layers.append(functorch.get_unwrapped(layers[-1]))
    is_traced = torch.compiler.is_exporting() or torch._C._is_tracing()
    if is_traced or functorch.is_functorch_wrapped_tensor(layers[-1]):
        return "is a tensor that is traced or transformed"
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in layers)
    if needs_gradient or forward_ad.unpack_dual(array).tangent is not None:
        return "is a tensor that needs a derivative"
    return None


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
