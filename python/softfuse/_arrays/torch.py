"""PyTorch tensors. tvm-ffi reads them, and the current stream, through DLPack's C interface.

A plain eager call goes straight to its kernel. Any call that PyTorch must see, to differentiate,
trace or batch it, goes through an operator of `softfuse._operators`. torch.compile traces
everything here that leads to those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from softfuse._arrays.base import FLOAT_TYPES, SHORTCUTS, Adapter, is_numbers, reduced_type
from softfuse._native import FROM_FRAMEWORK, FUNCTIONS, Function, prefer_huge_pages
from softfuse._operators.torch import Operators
from softfuse._operators.torch.autograd import NOT_TENSORS, is_watched

_FLOATS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
_NEVER_CAST = frozenset((torch.float32, torch.float64))
_FRESH_PAGES_BYTES = 32 << 20  # From this size, malloc always maps new memory.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


class TorchAdapter(Adapter):
    array_class = torch.Tensor
    array_name = "a PyTorch tensor"
    namespace = torch

    def __init__(self) -> None:
        self.operators = Operators(self)

    def accept(self, operation: str, name: str, value: Any) -> Any:
        if value.dtype not in _FLOATS:
            raise TypeError(f"{operation}: {name} has type {value.dtype}; expected {FLOAT_TYPES}")
        return self.readable(operation, name, value)

    def readable(self, operation: str, name: str, array: Any) -> Any:
        if not (array.is_cuda or array.is_cpu or array.is_meta):
            raise ValueError(f"{operation}: {name} is on {array.device}; expected the CPU or CUDA")
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(f"{operation}: {name} is sparse or nested; expected a dense tensor")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError(
                f"{operation}: {name} has a forward-mode tangent, which softfuse does not carry; "
                "expected reverse mode"
            )
        return array

    def kind_of(self, array: Any) -> str:
        if array.dtype in _FLOATS:
            return "f"
        if array.dtype.is_floating_point or array.dtype.is_complex:
            return "other"
        return "b" if array.dtype == torch.bool else "i"

    def as_index(self, array: Any) -> Any:
        return array if array.dtype in (torch.int32, torch.int64) else array.long()

    def as_float64(self, array: Any) -> Any:
        return array.double()

    def accept_kind(self, operation: str, name: str, value: Any, like: Any, kinds: str) -> Any:
        if is_compiling() and is_numbers(value):
            traced = _traced_numbers(value, like)
            value = _traced_floats(value, like) if traced.is_floating_point() else traced
        return super().accept_kind(operation, name, value, like, kinds)

    def companions(self, operation: str, values: dict[str, Any], x: Any) -> list[Any]:
        if is_compiling():
            values = {
                name: _traced_floats(value, x) if is_numbers(value) else value
                for name, value in values.items()
            }
        return super().companions(operation, values, x)

    def accept_seed(self, operation: str, seed: object, like: Any) -> Any:
        if seed is None:
            # Drawn on the device, where checkpointing and graph replay see it.
            return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
        accepted = super().accept_seed(operation, seed, like)
        if isinstance(accepted, torch.Tensor):
            return accepted
        return torch.full((), accepted, dtype=torch.int64, device=like.device)

    def expects_gradient(self, array: Any) -> bool:
        # An exported program serves every size, so nothing in it may depend on what fits.
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_exporting()
        return array is not None and array.requires_grad and is_recorded

    def refuse_gradient(self, operation: str, name: str, array: Any, why: str) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{operation}: {name} needs a gradient, which {why}; "
                "expected a detached tensor, or a call under torch.no_grad()"
            )

    def accept_out(self, operation: str, out: Any) -> None:
        self.require_own(operation, "out", out)
        self.accept(operation, "out", out)
        self.refuse_gradient(operation, "out", out, "a write cannot keep")
        if is_compiling():
            return
        if out.is_neg():
            raise ValueError(f"{operation}: out is a negated view; expected a plain tensor")
        if not is_watched([out]) and _is_misaligned(out):
            raise ValueError(f"{operation}: out is misaligned; expected an aligned tensor")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"{operation}: out was made in inference mode; expected a normal tensor outside it"
            )

    def float_type(self, operation: str, dtype: Any) -> str:
        if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS:
            raise TypeError(f"{operation}: dtype is {dtype!r}; expected PyTorch's {FLOAT_TYPES}")
        return _FLOATS[dtype]

    def autocast_type(self, x: Any) -> str | None:
        is_cast = x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
        return "float32" if is_cast else None

    def autocast_product(self, a: Any, v: Any) -> tuple[Any, Any, Any]:
        kind = "cuda" if a.is_cuda else "cpu"
        if not torch.is_autocast_enabled(kind) or torch.float64 in (a.dtype, v.dtype):
            return a, v, None
        dtype = torch.get_autocast_dtype(kind)
        # PyTorch rounds the probabilities to that type, but never the scores.
        return (a, v.to(dtype), None) if a.dtype == dtype else (a.float(), v.float(), dtype)

    def autocast_operands(self, *operands: Any) -> Sequence[Any]:
        kind = "cuda" if operands[0].is_cuda else "cpu"
        if not torch.is_autocast_enabled(kind):
            return operands
        dtype = torch.get_autocast_dtype(kind)
        return [each if each.dtype == torch.float64 else each.to(dtype) for each in operands]

    def autocast_layer(self, x: Any, weight: Any, residual: Any) -> tuple[Any, Any, str | None]:
        kind = "cuda" if x.is_cuda else "cpu"
        if not torch.is_autocast_enabled(kind) or torch.float64 in (x.dtype, weight.dtype):
            return x, weight, None
        dtype = torch.get_autocast_dtype(kind)
        # A 0-d tensor has no say in PyTorch's type of a sum.
        has_say = residual is not None and residual.ndim > 0
        logits = torch.promote_types(dtype, residual.dtype) if has_say else dtype
        result = torch.promote_types(logits, torch.float32) if x.is_cuda else logits
        return x.to(dtype), weight.to(dtype), _FLOATS[result]

    def call(self, operation: str, *arguments: Any) -> Sequence[Any]:
        if is_watched(arguments):
            return self.call_watched(operation, arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self.operators.call(operation, arguments, watched=False)
        return super().call(operation, *arguments)

    def call_watched(self, operation: str, arguments: Sequence[Any]) -> Sequence[Any]:
        if has_dtensor(arguments):
            from softfuse.distributed import _dtensors

            return _dtensors.call(operation, arguments)
        return self.operators.call(operation, arguments, watched=True)

    def call_into(self, operation: str, out: Any, *arguments: Any) -> Sequence[Any]:
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                self.refuse_gradient(operation, "an input", argument, "out= cannot carry")
        if not is_watched((out, *arguments)):
            results = super().call_into(operation, out, *arguments)
            # Autograd can then notice that a tensor it saved has been overwritten.
            torch.autograd.graph.increment_version(out)
            return results
        first, *others = self.call_watched(operation, arguments)
        if out.shape != first.shape:
            shapes = tuple(out.shape), tuple(first.shape)
            raise ValueError(f"{operation}: out has shape {shapes[0]}; expected {shapes[1]}")
        return [out.copy_(first), *others]

    def empty_like(self, x: Any, dtype: str | None) -> Any:
        # Contiguous, like the result of torch.softmax.
        wanted = None if dtype is None else getattr(torch, dtype)
        return _on_huge_pages(
            torch.empty_like(x, dtype=wanted, memory_format=torch.contiguous_format)
        )

    def empty(self, like: Any, shape: Sequence[int], dtype: str | None) -> Any:
        return _on_huge_pages(like.new_empty(shape, dtype=dtype and getattr(torch, dtype)))

    def empty_in_order_of(self, x: Any, dtype: str | None) -> Any:
        return _on_huge_pages(torch.empty_like(x, dtype=getattr(torch, dtype) if dtype else None))

    def empty_heads(self, like: Any, shape: Sequence[int]) -> Any:
        has_heads = like.ndim >= 3 and like.shape[-3] > 1 and like.shape[-2] > 1
        if not (has_heads and 0 < like.stride(-3) < like.stride(-2)):
            return self.empty(like, shape, None)
        rank = len(shape)
        order = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
        fresh = torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
        return _on_huge_pages(fresh)

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        if values.ndim == 0:  # A fill, unlike a copy, neither waits nor breaks a graph capture.
            return self.empty(like, (), values.dtype.name).fill_(values.item())
        return torch.from_numpy(values).to(like.device)

    def as_result(self, view: Any) -> Any:
        return view.contiguous()

    def run(self, kernel: str, like: Any, results: Sequence[Any], arguments: Sequence[Any]) -> None:
        inputs = [each if type(each) in NOT_TENSORS else _as_input(each) for each in arguments]
        try:
            FUNCTIONS[kernel](None, FROM_FRAMEWORK, *results, *inputs)
        except MemoryError as error:
            raise _out_of_memory(error, like) from None


def _out_of_memory(error: MemoryError, like: Tensor) -> Exception:
    """DLPack has one kind of error for every device, and its message has a C++ backtrace."""
    message = str(error).partition("\nException raised from")[0]
    return torch.OutOfMemoryError(message) if like.is_cuda else MemoryError(message)


def _as_input(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    # DLPack would drop the sign that such a view has yet to apply.
    if value.is_neg():
        return value.resolve_neg()
    return value.clone() if _is_misaligned(value) else value


def has_dtensor(arguments: Sequence[Any]) -> bool:
    """By name, since importing the class takes a second."""
    return "DTensor" in [type(each).__name__ for each in arguments if isinstance(each, Tensor)]


def _is_misaligned(tensor: Tensor) -> bool:
    """As weights can be that are mapped from a safetensors file."""
    return tensor.data_ptr() % tensor.itemsize != 0


def _on_huge_pages(fresh: Tensor) -> Tensor:
    """As NumPy does for its own arrays. Faulting in small pages takes longer than a kernel."""
    if fresh.is_cpu and type(fresh) is torch.Tensor and fresh.nbytes >= _FRESH_PAGES_BYTES:
        prefer_huge_pages(fresh)
    return fresh


def _traced_numbers(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(value, (int, float)):
        return torch.full((), value, dtype=dtype, device=like.device)
    return torch.tensor(value, dtype=dtype, device=like.device)


def _traced_floats(value: Any, like: Tensor) -> Tensor:
    """In the type of a reduction of `like`, in which finite numbers stay finite."""
    exact, dtype = _traced_numbers(value, like, torch.float64), getattr(torch, reduced_type(like))
    largest = torch.finfo(dtype).max
    return torch.where(exact.isinf(), exact, exact.clamp(-largest, largest)).to(dtype)


ADAPTER = TorchAdapter()
_empty_like = torch.empty_like
_is_autocasting = torch._C._is_any_autocast_enabled
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _shortcut(kernel: Function, x: torch.Tensor, dim: object) -> torch.Tensor | None:
    if _is_dynamo_compiling() or _dispatch_modes() or _is_jit_tracing():
        return None
    try:
        if (
            type(dim) is int
            and (x.dtype in _NEVER_CAST or (x.dtype in _FLOATS and not _is_autocasting()))
            and not (x.requires_grad or x.is_neg() or forward_ad._current_level >= 0)
            and x.is_contiguous()
        ):
            out = _empty_like(x)
            kernel(None, FROM_FRAMEWORK, out, x, dim)
            return out
    except MemoryError as error:
        raise _out_of_memory(error, x) from None
    except (RuntimeError, BufferError, TypeError, IndexError, ValueError):
        if not _needs_full_path(x, dim):
            raise
    return None


def _needs_full_path(x: Tensor, dim: Any) -> bool:
    """To serve the call or name its fault. Asking before a failure would slow every call."""
    is_dense = (x.is_cpu or x.is_cuda) and x.layout == torch.strided and not x.is_nested
    is_readable = is_dense and not is_watched([x]) and not _is_misaligned(x)
    return not (is_readable and type(dim) is int and -x.ndim <= dim < x.ndim)


SHORTCUTS[torch.Tensor] = _shortcut
