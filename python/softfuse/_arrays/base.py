"""What an operation needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import tvm_ffi
from numpy.typing import NDArray
from typing_extensions import TypeVar

from softfuse._arguments import wrong_type
from softfuse._native import Function

# By exact array type: softmax or log_softmax without options, in the least host time. A shortcut
# takes (kernel, x, dim), and returns None for anything that the full path should look at.
SHORTCUTS: dict[type, Callable[[Function, Any, Any], Any]] = {}

FLOAT_TYPES = "float16, bfloat16, float32 or float64"


class Array(Protocol):
    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array, default=NDArray[np.float64])
Numbers: TypeAlias = float | Sequence[Any]


def is_numbers(value: object) -> bool:
    return isinstance(value, int | float | list | tuple | range | np.generic)


def from_numbers(operation: str, name: str, value: object) -> NDArray[np.float64]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{operation}: {name} is ragged; expected rows of one length") from error
    # Integers past 64 bits are held as objects.
    huge = array.dtype == object and all(isinstance(each, int | float) for each in array.flat)
    if not (huge or np.can_cast(array.dtype, np.float64)):
        raise TypeError(f"{operation}: {name} holds {array.dtype}; expected real numbers")
    return array.astype(np.float64, copy=False)


class Adapter(ABC):
    """A framework's arrays, allocator and current stream."""

    array_class: type
    array_name: str

    def __init__(self) -> None:
        self.allocator = tvm_ffi.convert(lambda size, gpu: self.export(self.workspace(size, gpu)))

    @abstractmethod
    def workspace(self, size: int, gpu: int) -> Any:
        """An array of bytes on a GPU, or on the CPU for -1."""

    @abstractmethod
    def accept(self, operation: str, name: str, value: Any) -> Any:
        """One of this framework's arrays as the library can read it, or an error."""

    @abstractmethod
    def accept_out(self, operation: str, out: Any) -> Any:
        """`out`, if the library can write it."""

    @abstractmethod
    def float_type(self, operation: str, dtype: Any) -> Any:
        """The framework's type for a `dtype=` argument."""

    @abstractmethod
    def empty_like(self, x: Any, dtype: Any) -> Any: ...

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """An array on the device of `like`."""

    @abstractmethod
    def from_host(self, values: NDArray[Any], like: Any) -> Any: ...

    @abstractmethod
    def export(self, array: Any) -> Any:
        """The array as an argument of a native function."""

    def stream(self, like: Any) -> int | None:
        """The current stream, unless tvm-ffi learns it from the arrays."""
        return None

    def shares_memory(self, given: Any, out: Any) -> bool:
        """For an input that accept() had to copy, which the library therefore cannot check."""
        return False

    def mark_written(self, out: Any) -> None:
        """Tells the framework that an array of the caller's has changed."""
        return

    def empty_reduction(self, x: Any, shape: tuple[int, ...]) -> Any:
        return self.empty(x, shape, _reduced_type(x))

    def companions(self, operation: str, values: dict[str, Any], x: Any) -> list[Any]:
        """Further inputs, by name: arrays of the framework of `x`, or numbers to make them from.

        The numbers get one type: that of a reduction of `x` if it holds them exactly.
        """
        numbers = {
            name: from_numbers(operation, name, value)
            for name, value in values.items()
            if is_numbers(value)
        }
        with np.errstate(over="ignore"):
            narrowed = {name: array.astype(_reduced_type(x)) for name, array in numbers.items()}
        if all(np.array_equal(narrowed[name], numbers[name], equal_nan=True) for name in numbers):
            numbers = narrowed
        for name in values.keys() - numbers.keys():
            self.require_own(operation, name, values[name])
        return [
            self.from_host(numbers[name], x)
            if name in numbers
            else self.accept(operation, name, value)
            for name, value in values.items()
        ]

    def require_own(self, operation: str, name: str, value: object) -> None:
        if not isinstance(value, self.array_class):
            raise wrong_type(operation, name, value, f"{self.array_name}, like the other arrays")

    def run(self, kernel: Function, like: Any, *arguments: Any) -> None:
        """Calls a native operation on the current stream, with this framework's allocator."""
        kernel(*arguments, self.stream(like), self.allocator)


def _reduced_type(x: Any) -> str:
    return "float64" if x.dtype.itemsize == np.dtype(np.float64).itemsize else "float32"
