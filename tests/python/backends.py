"""Every instruction set and GPU path behind one interface that takes and gives NumPy arrays."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import softfuse as sf
from reference import BFLOAT16
from softfuse import _native

OPERATIONS = ["softmax", "log_softmax", "logsumexp", "softmax_state"]
CPU_NAMES = [f"cpu-{isa}" for isa in _native.cpu_instruction_sets()]
CUDA_NAMES = ["cuda-hopper", "cuda-portable"]


def require_gpu():
    if not _native.built_with_cuda():
        pytest.skip("softfuse was built without CUDA")
    if not _native.cuda_devices():
        pytest.skip("there is no CUDA device")


def reset_peak_gpu_memory():
    """Other tests' garbage would otherwise count, if it were collected during a measurement."""
    gc.collect()
    pytest.importorskip("torch").cuda.reset_peak_memory_stats()


def gpu_bytes(when):
    """Asked for at the "peak" or "current": the allocator may hand out a larger cached block."""
    return pytest.importorskip("torch").cuda.memory_stats()[f"requested_bytes.all.{when}"]


def sized(device, *, gpu, cpu):
    """For a size that is large only to fill a GPU, or to reach a kernel that only a GPU has."""
    return cpu if device.type == "cpu" else gpu


def normal(shape, dtype=np.float32, spread=4.0, seed=0):
    generator = np.random.default_rng(seed)
    wide = np.float64 if dtype == np.float64 else np.float32
    return np.asarray(generator.standard_normal(shape, wide) * spread).astype(dtype)


def bits(result):
    if isinstance(result, tuple):
        return tuple(map(bits, result))
    return np.where(result != result, np.nan, result).astype(result.dtype).tobytes()


class CpuBackend:
    is_cuda = False

    def put(self, array):
        return array

    def get(self, array):
        return array

    def call(self, operation, x, *args, **options):
        """Runs `sf.<operation>` on this backend, keeping each array's strides and alignment."""
        placed = {}

        def put(value):
            if isinstance(value, sf.SoftmaxState):
                return sf.SoftmaxState(*map(put, value))
            if not isinstance(value, np.ndarray):
                return value
            if id(value) not in placed:
                placed[id(value)] = self.put(value)
            return placed[id(value)]

        x = [put(state) for state in x] if operation == "merge_states" else put(x)
        result = getattr(sf, operation)(
            x, *map(put, args), **{key: put(value) for key, value in options.items()}
        )
        if "out" not in options:
            return self.get_all(result)
        assert result is placed[id(options["out"])]
        self.write_back(result, options["out"])
        return options["out"]

    def get_all(self, result):
        if result is None:
            return None
        if isinstance(result, sf.SoftmaxState):
            return sf.SoftmaxState(*map(self.get, result))
        return tuple(map(self.get_all, result)) if isinstance(result, tuple) else self.get(result)

    def write_back(self, placed, array):
        pass


class CudaBackend(CpuBackend):
    """On CuPy, which unlike PyTorch has negative strides."""

    is_cuda = True
    _ALIGNMENT = 16

    def __init__(self):
        self.cupy = pytest.importorskip("cupy", reason="the GPU tests need CuPy")

    def put(self, array):
        if array.size == 0:
            return self.cupy.empty(array.shape, array.dtype)
        span, origin = self._span(array)
        phase = span.ctypes.data % self._ALIGNMENT
        memory = self.cupy.empty(phase + span.size, np.uint8)[phase:]
        memory.set(span)
        return self.cupy.ndarray(array.shape, array.dtype, memory.data + origin, array.strides)

    def get(self, array):
        if array.dtype == BFLOAT16:
            return array.view(np.uint16).get().view(BFLOAT16)
        return array.get()

    def write_back(self, placed, array):
        """The gaps between elements too, so that a test sees stray writes."""
        if array.size > 0:
            span, origin = self._span(array)
            span[:] = self.cupy.ndarray(span.shape, np.uint8, placed.data - origin).get()

    @staticmethod
    def _span(array):
        """The bytes from the array's first to its last, and where its first element is."""
        low, high = byte_bounds(array)
        interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
        span = SimpleNamespace(owner=array, __array_interface__=interface)
        return np.asarray(span), array.ctypes.data - low
