"""A kernel as one custom call of XLA. src/bindings/xla.h reads the description that it gets."""

import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from softfuse import _native
from softfuse._operator import Given, Kernel

try:
    import jax_tvm_ffi
except ImportError as error:
    raise ImportError(
        "softfuse needs jax-tvm-ffi for JAX arrays; install it, or softfuse[jax]"
    ) from error

_TARGET = "softfuse"


def is_array(argument: object) -> bool:
    return hasattr(argument, "shape")


def describe(kernel: Kernel, given: Given, results: Sequence[Any]) -> str:
    """Only the arrays' shapes and types count. Their buffers are the operands, then the results."""
    buffers = itertools.count()

    def encoded(value: Any) -> Any:
        if isinstance(value, float):  # Every bit of it, and NaN too.
            return {"bits": struct.unpack("q", struct.pack("d", value))[0]}
        if not is_array(value):
            return value
        if value.dtype == np.uint32:  # A seed, in two halves.
            return {"buffer": next(buffers), "dtype": "int64", "shape": value.shape[:-1]}
        return {"buffer": next(buffers), "dtype": np.dtype(value.dtype).name, "shape": value.shape}

    values = {name: encoded(each) for name, each in (given | kernel.computed(results)).items()}
    return json.dumps([kernel.name, values], separators=(",", ":"))


def workspace_size(description: str, is_cuda: bool) -> int:
    """Enough for any GPU that the program may be given to. Also checks the arguments."""
    gpus = _one_gpu_of_each_kind() if is_cuda else [None]
    return max(int(_native.xla_workspace_size(description, gpu)) for gpu in gpus)


def _one_gpu_of_each_kind() -> list[int]:
    """Only this process's own: planning for a GPU makes a context on it."""
    gpus = jax.local_devices(backend="gpu")
    return list({gpu.device_kind: gpu.local_hardware_id for gpu in reversed(gpus)}.values())


def emit(kernel: Kernel, given: Given, results: Sequence[Any], is_cuda: bool) -> list[Any]:
    """Gives those of the results that are not None."""
    description = describe(kernel, given, results)
    wanted = [each for each in results if each is not None]
    size = workspace_size(description, is_cuda)
    # On the CPU the size follows the thread count, which may change after compiling.
    workspace = jax.ShapeDtypeStruct((size if is_cuda else 0,), np.uint8)
    buffers = [
        jax.ShapeDtypeStruct((*each.shape, 2), np.int32) if _needs_halves(each) else each
        for each in wanted
    ]
    call = jax.ffi.ffi_call(_TARGET, [*buffers, workspace])
    # Not as a string, which jax-tvm-ffi 0.1.3 frees before the call.
    text = np.frombuffer(description.encode(), np.uint8)
    *written, _ = call(*filter(is_array, given.values()), description=text)
    pairs = zip(written, wanted, strict=True)
    return [array[..., 0] if _needs_halves(each) else array for array, each in pairs]


def _needs_halves(result: Any) -> bool:
    """Indices are written as int64, which JAX lacks by default."""
    return bool(result.dtype != jax.dtypes.canonicalize_dtype(result.dtype))


for _platform in ("cpu", "gpu"):
    jax_tvm_ffi.register_ffi_target(
        _TARGET,
        _native.xla_call,
        ["attrs.description", "args", "rets"],
        _platform,
        allow_cuda_graph=True,
    )
