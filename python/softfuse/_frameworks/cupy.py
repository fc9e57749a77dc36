"""CuPy arrays."""

from typing import Any

import cupy
from numpy.typing import NDArray

from softfuse._frameworks.numpy import NumpyFramework
from softfuse._operator import Result


class CupyFramework(NumpyFramework):
    array_class = cupy.ndarray
    array_name = "a CuPy array"
    namespace = cupy

    def readable(self, operation: str, name: str, array: Any) -> Any:
        return array

    def empty(self, like: Any, result: Result) -> Any:
        with like.device:
            return super().empty(like, result)

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        with like.device:
            if values.ndim == 0:  # A fill, unlike a copy, can be captured in a graph.
                return cupy.full((), values.item(), values.dtype)
            return cupy.asarray(values)

    def stream(self, like: Any) -> int:
        return int(cupy.cuda.get_current_stream(like.device.id).ptr)

    def capsule(self, array: Any) -> Any:
        # -1 asks for no synchronisation: the kernel goes to CuPy's own current stream.
        with array.device:
            return array.__dlpack__(stream=-1)


FRAMEWORK = CupyFramework()
