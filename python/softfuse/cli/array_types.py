"""The types that files hold, and the types that softfuse computes them in."""

import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse._errors import CommandError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOATS: dict[str, DType] = {
    dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, np.dtype(np.float16), FLOAT64)
}
SAFETENSORS_TYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}


class Layout(NamedTuple):
    """An array in a file."""

    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def float_type(stored: DType) -> DType:
    """In this machine's byte order. Integers and booleans become float64."""
    return FLOATS.get(stored.name, FLOAT64)


def reduced_type(*stored: DType) -> DType:
    """The type of a state or a logsumexp."""
    return FLOAT64 if any(float_type(each) == FLOAT64 for each in stored) else FLOAT32


def whole_numbers(stored: Array, name: str) -> Array:
    """Integers, which text files and MATLAB leave as floating-point numbers."""
    if stored.dtype.kind in "iu":
        return stored
    wide = stored.astype(FLOAT64)
    if (bad := wide[~np.isfinite(wide) | (wide != np.floor(wide))]).size:
        raise CommandError(f"{name} holds {bad[0]}; expected whole numbers")
    if (bad := wide[abs(wide) >= 2 ** (ml_dtypes.finfo(float_type(stored.dtype)).nmant + 1)]).size:
        raise CommandError(
            f"{name} holds {bad[0]}, which {stored.dtype.name} may have rounded; save integers"
        )
    return wide.astype(np.int64)
