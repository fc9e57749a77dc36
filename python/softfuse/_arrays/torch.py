"""PyTorch tensors. tvm-ffi reads them, and the current stream, through DLPack's C interface."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from softfuse._arguments import wrong_type
from softfuse._arrays.base import FLOAT_TYPES, SHORTCUTS, Adapter
from softfuse._native import Function

_FLOATS = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


class TorchAdapter(Adapter):
    array_class = torch.Tensor
    array_name = "a PyTorch tensor"

    def accept(self, operation: str, name: str, value: Any) -> Any:
        if (type(value) is not torch.Tensor and _wraps_another(value)) or _is_transformed(value):
            raise wrong_type(
                operation, name, value, "a tensor that holds its own data, outside torch.func"
            )
        if value.dtype not in _FLOATS:
            raise TypeError(f"{operation}: {name} has type {value.dtype}; expected {FLOAT_TYPES}")
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{operation}: {name} is on {value.device}; expected the CPU or CUDA")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{operation}: {name} is sparse or nested; expected a dense tensor")
        if (value.requires_grad and torch.is_grad_enabled()) or (
            forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None
        ):
            raise ValueError(
                f"{operation}: {name} needs a gradient, which softfuse does not compute; "
                "expected a detached tensor, or a call under torch.no_grad()"
            )
        # DLPack would drop the sign that such a view has yet to apply.
        return value.resolve_neg() if value.is_neg() else value

    def accept_out(self, operation: str, out: Any) -> Any:
        self.require_own(operation, "out", out)
        if self.accept(operation, "out", out) is not out:
            raise ValueError(f"{operation}: out is a negated view; expected a plain tensor")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"{operation}: out was made in inference mode; expected a normal tensor outside it"
            )
        return out

    def float_type(self, operation: str, dtype: Any) -> Any:
        if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS:
            raise TypeError(f"{operation}: dtype is {dtype!r}; expected PyTorch's {FLOAT_TYPES}")
        return dtype

    def empty_like(self, x: Any, dtype: Any) -> Any:
        # Contiguous, like the result of torch.softmax.
        return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def workspace(self, size: int, gpu: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cpu" if gpu < 0 else gpu)

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        if values.ndim == 0:  # A fill, unlike a copy, neither waits nor breaks a graph capture.
            return self.empty(like, (), values.dtype.name).fill_(values.item())
        return torch.from_numpy(values).to(like.device)

    def export(self, array: Any) -> Any:
        return array

    def mark_written(self, out: Any) -> None:
        # Autograd can then notice that a tensor it saved has been overwritten.
        torch.autograd.graph.increment_version(out)


def _wraps_another(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


ADAPTER = TorchAdapter()
_allocator = ADAPTER.allocator
_empty_like = torch.empty_like


def _shortcut(kernel: Function, x: torch.Tensor, dim: object) -> torch.Tensor | None:
    try:
        if (
            type(dim) is int
            and x.dtype in _FLOATS
            and (x.is_cuda or x.is_cpu)
            and not (x.requires_grad or x.is_neg() or forward_ad._current_level >= 0)
            and x.is_contiguous()
        ):
            out = _empty_like(x)
            kernel(x, dim, None, out, None, None, None, _allocator)
            return out
    except (RuntimeError, BufferError, TypeError, IndexError):
        pass  # A tensor without plain storage or a bad dim, which the full path will name.
    return None


SHORTCUTS[torch.Tensor] = _shortcut
