"""What an operation needs from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from softfuse._arguments import wrong_type
from softfuse._native import Function
from softfuse._operator import Given, Kernel, Operator, Result
from softfuse._shapes import reduced_type
from softfuse._types import word

# Both are by the exact type of the first array, and give None for a call that they do not serve.
# (operator, the caller's values, accept): the results, in little host time.
EAGER: dict[type, Callable[..., Sequence[Any] | None]] = {}
# (function of out, x and dim; x; dim; out): softmax or log_softmax without options, in even less.
SHORTCUTS: dict[type, Callable[[Function, Any, Any, Any], Any]] = {}

FLOAT_TYPES = "float16, bfloat16, float32 or float64"
_KINDS = {"b": "booleans", "i": "integers", "f": "floating-point numbers"}


def is_numbers(value: object) -> bool:
    return isinstance(value, (int, float, list, tuple, range, np.generic))


def _as_array(operation: str, name: str, value: object) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{operation}: {name} is ragged; expected rows of one length") from error


def from_numbers(operation: str, name: str, value: object) -> NDArray[np.float64]:
    array = _as_array(operation, name, value)
    # Integers past 64 bits are held as objects.
    huge = array.dtype == object and all(isinstance(each, int | float) for each in array.flat)
    if not (huge or np.can_cast(array.dtype, np.float64)):
        raise TypeError(f"{operation}: {name} holds {array.dtype}; expected real numbers")
    return array.astype(np.float64, copy=False)


def words_of(operation: str, name: str, value: object) -> NDArray[np.int64]:
    """Their bits are what counts, so large ones wrap around."""
    listed = np.array(value, object)
    return np.array([word(operation, name, each) for each in listed.flat], np.int64).reshape(
        listed.shape
    )


def _wrong_kind(found: str, kind: str, kinds: str) -> TypeError:
    message = f"{found}; expected {' or '.join([_KINDS[each] for each in kinds])}"
    if kind in ("i", "u") and kinds == "bf":
        message += (
            ". Convert a 0/1 mask to bool, as in mask != 0: "
            "a floating-point mask is added to the scores, so 0 and 1 hide nothing"
        )
    return TypeError(message)


def allocate(
    empty: Callable[[Any, Result], Any],
    kernel: Kernel,
    given: Given,
    saves: bool = False,
    start: int = 0,
) -> list[Any]:
    """The kernel's results from `start` on, with None for those that it will not compute."""
    shapes, arrays = kernel.shapes(given, saves), []
    for name in kernel.results[start:]:
        result = shapes.get(name)
        arrays.append(result and empty(given[result.like or kernel.first], result))
    return arrays


class Framework(ABC):
    """A framework's arrays, allocator and current stream."""

    array_class: type
    array_name: str
    namespace: Any  # The module of its array functions.

    @abstractmethod
    def accept(self, operation: str, name: str, value: Any) -> Any:
        """One of this framework's arrays as floating-point numbers, or an error."""

    @abstractmethod
    def readable(self, operation: str, name: str, array: Any) -> Any:
        """An array of any type as the library can read it, or an error."""

    @abstractmethod
    def kind_of(self, array: Any) -> str:
        """One of the letters b, i and f, or something else."""

    @abstractmethod
    def as_index(self, array: Any) -> Any:
        """Integers, as int32 or int64."""

    @abstractmethod
    def as_float64(self, array: Any) -> Any:
        """Or in the widest type that the framework's mode has."""

    @abstractmethod
    def accept_out(self, operation: str, out: Any) -> None:
        """An error unless the library can write `out`."""

    @abstractmethod
    def float_type(self, operation: str, dtype: Any) -> str:
        """The name of a `dtype=` argument."""

    @abstractmethod
    def from_host(self, values: NDArray[Any], like: Any) -> Any: ...

    def accept_first(self, operation: str, name: str, value: Any, dtype: Any) -> Any:
        """An operation's first operand. `dtype` is the caller's choice for the result."""
        return self.accept(operation, name, value)

    def knows_sizes(self, operation: str) -> bool:
        """Whether the arrays are all that the operation's check of sizes needs."""
        return True

    def as_results(self, results: Sequence[Any]) -> Sequence[Any]:
        return results

    def as_result(self, view: Any) -> Any:
        """A view of a kernel's result, in the form in which this framework gives results."""
        return view

    def shares_memory(self, given: Any, out: Any) -> bool:
        """For an input that accept() had to copy, which the library therefore cannot check."""
        return False

    def autocast_type(self, x: Any) -> Any:
        """The type in which products run on the device of `x`, if the framework's mode sets one."""
        return None

    def allows_tf32(self, x: Any) -> bool:
        """For a call that does not say."""
        return False

    def refuse_gradient(self, operation: str, name: str, array: Any, why: str) -> None:
        """An error if the array needs a gradient."""
        return

    def accept_kind(self, operation: str, name: str, value: Any, like: Any, kinds: str) -> Any:
        """An array, or numbers to make one from, that must be of one of the `kinds` as it comes."""
        if is_numbers(value):
            host = _as_array(operation, name, value)
            kind = host.dtype.kind if host.size else kinds[0]
            if kind == "f" and kind in kinds:
                return self.companions(operation, {name: value}, like)[0]
            if kind.replace("u", "i") not in kinds:
                raise _wrong_kind(f"{operation}: {name} holds {host.dtype}", kind, kinds)
            if host.dtype == np.uint64:  # Too large must not turn into negative.
                host = np.asarray(np.minimum(host, 2**63 - 1))
            return self.from_host(host.astype(bool if kind == "b" else np.int64), like)
        self.require_own(operation, name, value)
        array = self.readable(operation, name, value)
        kind = self.kind_of(array)
        if kind not in list(kinds):
            raise _wrong_kind(f"{operation}: {name} has type {array.dtype}", kind, kinds)
        return self.as_index(array) if kind == "i" else array

    def accept_seed(self, operation: str, seed: object, like: Any) -> Any:
        if seed is None:
            return None
        if isinstance(seed, self.array_class):
            return self.accept_kind(operation, "seed", seed, like, "i")
        return word(operation, "seed", seed)

    def accept_seeds(self, operation: str, seeds: Any, like: Any) -> Any:
        """An array of them, or a list."""
        if is_numbers(seeds):
            return self.from_host(words_of(operation, "seed", seeds), like)
        return self.accept_kind(operation, "seed", seeds, like, "i")

    def accept_bits(self, operation: str, name: str, words: Any, like: Any) -> Any:
        if is_numbers(words):
            return self.from_host(words_of(operation, name, words).astype(np.int32), like)
        if getattr(getattr(words, "dtype", None), "itemsize", 4) < 4:
            raise TypeError(f"{operation}: {name} has type {words.dtype}; expected int32 words")
        return self.accept_kind(operation, name, words, like, "i")

    def companions(self, operation: str, values: dict[str, Any], x: Any) -> list[Any]:
        """Further inputs, by name: arrays of the framework of `x`, or numbers to make them from.

        The numbers get one type: that of a reduction of `x` if it holds them exactly.
        """
        numbers = {
            name: from_numbers(operation, name, value)
            for name, value in values.items()
            if is_numbers(value)
        }
        if numbers:
            with np.errstate(over="ignore"):
                narrowed = {name: array.astype(reduced_type(x)) for name, array in numbers.items()}
            if all(np.array_equal(narrowed[key], numbers[key], equal_nan=True) for key in numbers):
                numbers = narrowed
        for name, value in values.items():
            if name not in numbers:
                self.require_own(operation, name, value)
        return [
            self.from_host(numbers[name], x)
            if name in numbers
            else self.accept(operation, name, value)
            for name, value in values.items()
        ]

    def accept_operand(self, operation: str, name: str, value: Any) -> Any:
        """A product's second operand. Only NumPy's may be numbers, which become float64."""
        if not (is_numbers(value) and self.array_class is np.ndarray):
            self.require_own(operation, name, value)
        return self.accept(operation, name, value)

    def require_own(self, operation: str, name: str, value: object) -> None:
        if not isinstance(value, self.array_class):
            raise wrong_type(operation, name, value, f"{self.array_name}, like the other arrays")

    def call(self, operator: Operator, given: Given) -> Sequence[Any]:
        """The forward kernel's results, for accepted values."""
        results = allocate(self.empty, operator.forward, given)
        self.run(operator.forward, given, results)
        return self.as_results(results)

    def call_into(self, operator: Operator, out: Any, given: Given) -> Sequence[Any]:
        """The same, with `out` as the first result."""
        kernel = operator.forward
        results = [out, *allocate(self.empty, kernel, given, start=1)]
        self.run(kernel, given, results)
        return results

    @abstractmethod
    def empty(self, like: Any, result: Result) -> Any: ...

    @abstractmethod
    def run(self, kernel: Kernel, given: Given, results: Sequence[Any]) -> None:
        """On the current stream, with this framework's allocator."""

    def records(self, arrays: Sequence[Any]) -> bool:
        """Whether a call on these must go through `call`, to be traced or differentiated."""
        return False


class WithFramework(NamedTuple):
    """An operation's first array, where its type alone would not lead to the right framework."""

    array: Any
    framework: Framework
