"""What is timed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

OPERATIONS = ("softmax", "log_softmax", "logsumexp", "softmax_state")
DTYPES = ("bfloat16", "float16", "float32", "float64")

_GPU_BYTES = 2**29
_GPU_LENGTHS = [2, 3, 10, 17, 31, 32, 33, 64, 128, 197, 256, 513, 1024, 1025, 2048, 3001, 4096]
_GPU_LENGTHS += [8192, 12_345, 16_384, 32_768, 50_257, 65_536, 100_003, 128_256, 151_936, 262_144]
_GPU_LENGTHS += [2**19, 1_000_003, 2**21, 2**22, 2**24]
_FEW_ROWS = [(1, 128_256), (8, 151_936), (64, 128_256)]
_CPU_LENGTHS = [128, 197, 1024, 4096, 50_257, 262_144, 2**20, 2**24]
_CPU_ENTRIES = 2**23


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: str
    shape: tuple[int, ...]
    dim: int = -1
    in_place: bool = False
    host_time: bool = False  # Time the Python call, not the work that it queues.

    @property
    def reduces(self) -> bool:
        return self.operation in ("logsumexp", "softmax_state")

    @property
    def length(self) -> int:
        return self.shape[self.dim]

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def moved_bytes(self) -> int:
        """The input once, and an output of its size once."""
        return self.input_bytes * (1 if self.reduces else 2)

    @property
    def label(self) -> str:
        notes = [f"dim={self.dim}"] * (self.dim != -1)
        notes += ["in place"] * self.in_place + ["host time"] * self.host_time
        return ", ".join([" × ".join(f"{size:,}" for size in self.shape), *notes])


def of_length(operation: str, dtype: str, length: int, on_gpu: bool) -> Case:
    """Enough rows of that length to be far larger than any cache."""
    entries = _GPU_BYTES // np.dtype(dtype).itemsize if on_gpu else _CPU_ENTRIES
    return Case(operation, dtype, (-(-entries // length), length))


def default_cases(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    lengths = _GPU_LENGTHS if on_gpu else _CPU_LENGTHS
    yield from (of_length(operation, dtype, length, on_gpu) for length in lengths)
    if on_gpu and operation == "softmax":
        yield Case(operation, dtype, (16, 150, 256, 256), dim=1)
        yield from (Case(operation, dtype, shape) for shape in _FEW_ROWS)
        yield Case(operation, dtype, (32, 1024), host_time=True)
