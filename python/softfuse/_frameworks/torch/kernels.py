"""Runs a kernel on tensors. tvm-ffi reads them, and the current stream, through DLPack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from softfuse._frameworks.base import allocate
from softfuse._native import FROM_FRAMEWORK, bind, prefer_huge_pages
from softfuse._operator import REDUCED, Given, Kernel, Result

NOT_TENSORS = frozenset((type(None), bool, int, float, str, tuple))
FRESH_PAGES_BYTES = 4 << 20  # As in NumPy. malloc often gives such blocks back to the system.


def empty(like: Tensor, result: Result) -> Tensor:
    shape, name, order, _ = result
    if name == REDUCED:
        name = "float64" if like.dtype == torch.float64 else "float32"
    dtype = None if name is None else getattr(torch, name)
    if order == "heads" and _has_heads_inside_positions(like):
        shape = like.shape if shape is None else shape
        rank = len(shape)
        layout = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
        fresh = torch.empty_permuted(shape, layout, dtype=like.dtype, device=like.device)
    elif shape is not None:
        fresh = like.new_empty(shape, dtype=dtype)
    else:
        kind = torch.preserve_format if order == "same" else torch.contiguous_format
        fresh = torch.empty_like(like, dtype=dtype, memory_format=kind)
    return on_huge_pages(fresh)


def on_huge_pages(fresh: Tensor) -> Tensor:
    """As NumPy does for its own arrays. Faulting in small pages takes longer than a kernel."""
    if fresh.is_cpu and type(fresh) is Tensor and fresh.nbytes >= FRESH_PAGES_BYTES:
        prefer_huge_pages(fresh)
    return fresh


def _has_heads_inside_positions(tensor: Tensor) -> bool:
    shape, strides = tensor.shape, tensor.stride()
    return len(shape) >= 3 and shape[-3] > 1 and shape[-2] > 1 and 0 < strides[-3] < strides[-2]


def draw_seed(like: Tensor) -> Tensor:
    """On the device, where checkpointing and graph replay see it."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)


def compute(kernel: Kernel, given: Given, saves: bool = False) -> list[Any]:
    results = allocate(empty, kernel, given, saves)
    run(kernel.name, given, dict(zip(kernel.results, results, strict=True)))
    return results


def run(name: str, given: Given, results: Given) -> None:
    function = bind(name, *results, *given)
    inputs = [each if type(each) in NOT_TENSORS else as_input(each) for each in given.values()]
    try:
        if profiler._is_profiler_enabled:
            with torch._C._profiler._RecordFunctionFast(f"softfuse.{name}"):
                function(None, FROM_FRAMEWORK, *results.values(), *inputs)
        else:
            function(None, FROM_FRAMEWORK, *results.values(), *inputs)
    except MemoryError as error:
        raise out_of_memory(error, list(results.values())) from None


def out_of_memory(error: MemoryError, results: Sequence[Any]) -> Exception:
    """DLPack has one kind of error for every device, and its message has a C++ backtrace."""
    message = str(error).partition("\nException raised from")[0]
    is_cuda = any(each is not None and each.is_cuda for each in results)
    return torch.OutOfMemoryError(message) if is_cuda else MemoryError(message)


def as_input(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return [as_input(each) for each in value] if isinstance(value, list) else value
    if type(value).__name__ == "AsyncCollectiveTensor":  # As a tensor-parallel layer returns.
        value = value.wait()  # type: ignore[attr-defined]
    # DLPack would drop the sign that such a view has yet to apply.
    if value.is_neg():
        return value.resolve_neg()
    return value.clone() if is_misaligned(value) else value


def is_misaligned(tensor: Tensor) -> bool:
    """As weights can be that are mapped from a safetensors file."""
    return tensor.data_ptr() % tensor.itemsize != 0
