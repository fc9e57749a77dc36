"""NumPy arrays, with bfloat16 and float8 from ml_dtypes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from softfuse._frameworks.base import FLOAT_TYPES, SHORTCUTS, Framework, from_numbers
from softfuse._native import ONLY_ASK, Function, bind
from softfuse._operator import REDUCED, Given, Kernel, Result
from softfuse._shapes import reduced_type

_BUILT_IN_FLOATS = frozenset(np.dtype(name) for name in ("float16", "float32", "float64"))
# NumPy's DLPack lacks these. See dtype_from() in src/bindings/values.h.
_STAND_INS = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8, "float8_e5m2": np.int8}


@functools.lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which takes longer than a small kernel."""
    return dtype.name


def is_float_type(dtype: np.dtype[Any]) -> bool:
    return dtype in _BUILT_IN_FLOATS or (_name_of(dtype) == "bfloat16" and dtype.isnative)


def not_real(operation: str, name: str, array: Any) -> TypeError:
    expected = f"integers, {FLOAT_TYPES}"
    return TypeError(f"{operation}: {name} has type {array.dtype}; expected {expected}")


def type_of(result: Result, like: Any) -> Any:
    return reduced_type(like) if result.dtype == REDUCED else result.dtype or like.dtype


class NumpyFramework(Framework):
    array_class: type = np.ndarray
    array_name = "a NumPy array"
    namespace: Any = np

    def accept(self, operation: str, name: str, value: Any) -> Any:
        return self.as_float(operation, name, self.readable(operation, name, value))

    def readable(self, operation: str, name: str, array: Any) -> Any:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError(
                    f"{operation}: {name} is a masked array; expected a plain one, "
                    "such as .filled(-numpy.inf)"
                )
            has_type = isinstance(array, np.ndarray | np.generic)
            array = np.asarray(array) if has_type else from_numbers(operation, name, array)
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
        return array

    def kind_of(self, array: Any) -> str:
        if is_float_type(array.dtype):
            return "f"
        return {"b": "b", "i": "i", "u": "i"}.get(array.dtype.kind, "other")

    def as_index(self, array: Any) -> Any:
        return array if array.dtype in (np.int32, np.int64) else array.astype(np.int64)

    def as_float64(self, array: Any) -> Any:
        return array.astype(float)

    def as_float(self, operation: str, name: str, array: Any) -> Any:
        if is_float_type(array.dtype):
            return array
        if array.dtype.kind in "biu":
            return array.astype(np.float64)
        raise not_real(operation, name, array)

    def accept_out(self, operation: str, out: Any) -> None:
        self.require_own(operation, "out", out)
        if not is_float_type(out.dtype):
            raise TypeError(f"{operation}: out has type {out.dtype}; expected {FLOAT_TYPES}")
        if isinstance(out, np.ndarray) and not (out.flags.writeable and out.flags.aligned):
            fault = "misaligned" if out.flags.writeable else "read-only"
            raise ValueError(f"{operation}: out is {fault}; expected an aligned, writable array")

    def shares_memory(self, given: Any, out: Any) -> bool:
        return isinstance(given, self.array_class) and bool(np.shares_memory(given, out))

    def float_type(self, operation: str, dtype: Any) -> str:
        try:
            if is_float_type(result := np.dtype(dtype)):
                return _name_of(result)
        except TypeError:
            pass
        raise TypeError(f"{operation}: dtype is {dtype!r}; expected NumPy's {FLOAT_TYPES}")

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        return values

    def as_result(self, view: Any) -> Any:
        """A scalar at rank 0, as from NumPy's own functions. CuPy and JAX have no scalars."""
        return view if view.ndim else view[()]

    def empty(self, like: Any, result: Result) -> Any:
        if result.shape is not None:
            return self.namespace.empty(tuple(result.shape), type_of(result, like))
        # NumPy would make a broadcast axis the result's innermost.
        order = "C" if 0 in like.strides else "K"
        return self.namespace.empty_like(like, result.dtype and type_of(result, like), order)

    def as_results(self, results: Sequence[Any]) -> Sequence[Any]:
        if results[0].ndim > 1:  # No result has over one axis fewer than the first.
            return results
        return [None if each is None else self.as_result(each) for each in results]

    def run(self, kernel: Kernel, given: Given, results: Sequence[Any]) -> None:
        values = list(map(self._exported, (*results, *given.values())))
        function, like = bind(kernel.name, *kernel.results, *given), results[0]
        stream = self.stream(like)
        size = function(stream, ONLY_ASK, *values)
        workspace = self._exported(self.empty(like, Result([size], "uint8"))) if size else None
        function(stream, workspace, *values)

    def stream(self, like: Any) -> int | None:
        return None

    def capsule(self, array: Any) -> Any:
        # Only DLPack 1.0 can carry a read-only array, and tvm-ffi would not ask for it.
        return array.__dlpack__(max_version=(1, 0))

    def _exported(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._exported, value))
        if not isinstance(value, self.array_class):
            return value
        array: Any = value
        if (stand_in := _STAND_INS.get(_name_of(array.dtype))) is not None:
            array = array.view(stand_in)
        return tvm_ffi.from_dlpack(self.capsule(array))


def _normalise(function: Function, x: Any, dim: object, out: Any) -> Any:
    is_axis = -x.ndim <= dim < x.ndim if type(dim) is int else dim is None and x.ndim > 0
    # carray: row-major, aligned and writable, as tvm-ffi's own export needs.
    if not (is_axis and x.flags.carray and x.dtype in _BUILT_IN_FLOATS):
        return None
    if out is None:
        out = np.empty_like(x)
    elif not (type(out) is np.ndarray and out.flags.carray and out.dtype == x.dtype):
        return None
    function(None, None, out, x, dim)
    return out


FRAMEWORK = NumpyFramework()
SHORTCUTS[np.ndarray] = _normalise
