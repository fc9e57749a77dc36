"""The types that files hold, and the types that softfuse computes them in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse._errors import CommandError
from softfuse.cli.locations import Location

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


def require_one_type(*named: tuple[Location, Array]) -> None:
    if len({float_type(array.dtype) for _, array in named}) > 1:
        found = " and ".join(f"{location} holds {array.dtype.name}" for location, array in named)
        raise CommandError(f"{found}; expected one type, where integers count as float64")
