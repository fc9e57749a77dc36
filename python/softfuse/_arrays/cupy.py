"""CuPy arrays."""

from collections.abc import Sequence
from typing import Any

import cupy
from numpy.typing import NDArray

from softfuse._arrays.numpy import NumpyAdapter


class CupyAdapter(NumpyAdapter):
    array_class = cupy.ndarray
    array_name = "a CuPy array"
    namespace = cupy

    def readable(self, operation: str, name: str, array: Any) -> Any:
        return array

    def empty_like(self, x: Any, dtype: str | None) -> Any:
        with x.device:
            return cupy.empty_like(x, dtype, order="C" if 0 in x.strides else "K")

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        with like.device:
            return cupy.empty(tuple(shape), dtype or like.dtype)

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        with like.device:
            if values.ndim == 0:  # A fill, unlike a copy, can be captured in a graph.
                return cupy.full((), values.item(), values.dtype)
            return cupy.asarray(values)

    def capsule(self, array: Any) -> Any:
        # -1 asks for no synchronisation: the kernel goes to CuPy's own current stream.
        with array.device:
            return array.__dlpack__(stream=-1)

    def stream(self, like: Any) -> int:
        return int(cupy.cuda.get_current_stream(like.device.id).ptr)


ADAPTER = CupyAdapter()
