"""PyTorch tensors.

A call that PyTorch must see, to trace or batch it, goes through an operator. torch.compile traces
everything here that leads to those.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from softfuse._frameworks.base import EAGER, FLOAT_TYPES, SHORTCUTS, Framework, is_numbers
from softfuse._frameworks.torch import autograd, eager, flops, jagged, kernels, library
from softfuse._frameworks.torch.kernels import is_misaligned
from softfuse._frameworks.torch.modes import PLAIN, allows_tf32, is_watched, needs_gradient
from softfuse._operator import Given, Kernel, Operator, Result
from softfuse._shapes import reduced_type

_FLOATS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}


class TorchFramework(Framework):
    array_class = torch.Tensor
    array_name = "a PyTorch tensor"
    namespace = torch

    def accept(self, operation: str, name: str, value: Any) -> Any:
        if value.dtype not in _FLOATS:
            raise TypeError(f"{operation}: {name} has type {value.dtype}; expected {FLOAT_TYPES}")
        return self.readable(operation, name, value)

    def accept_first(self, operation: str, name: str, value: Any, dtype: Any) -> Any:
        if value.dtype not in _FLOATS and self.kind_of(value) != "other":  # As PyTorch converts it.
            if operation == "logsumexp":
                value = value.to(torch.get_default_dtype())
            elif dtype is not None and operation in ("softmax", "log_softmax"):
                value = value.to(getattr(torch, self.float_type(operation, dtype)))
        return self.accept(operation, name, value)

    def readable(self, operation: str, name: str, array: Any) -> Any:
        if not (array.is_cuda or array.is_cpu or array.is_meta):
            raise ValueError(f"{operation}: {name} is on {array.device}; expected the CPU or CUDA")
        if array.layout != (torch.jagged if array.is_nested else torch.strided):
            raise TypeError(
                f"{operation}: {name} is sparse or nested; expected a dense tensor, or a nested "
                "one with layout=torch.jagged"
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
            return kernels.draw_seed(like)
        accepted = super().accept_seed(operation, seed, like)
        if isinstance(accepted, torch.Tensor):
            return accepted
        return torch.full((), accepted, dtype=torch.int64, device=like.device)

    def refuse_gradient(self, operation: str, name: str, array: Any, why: str) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{operation}: {name} needs a gradient, which {why}; "
                "expected a detached tensor, or a call under torch.no_grad()"
            )

    def refuse_gradients(self, operation: str, given: Given, why: str) -> None:
        for each in given.values():
            if isinstance(each, Tensor):
                self.refuse_gradient(operation, "an input", each, why)

    def accept_out(self, operation: str, out: Any) -> None:
        self.require_own(operation, "out", out)
        self.accept(operation, "out", out)
        self.refuse_gradient(operation, "out", out, "a write cannot keep")
        if is_compiling():
            return
        if out.is_neg():
            raise ValueError(f"{operation}: out is a negated view; expected a plain tensor")
        if not is_watched([out]) and is_misaligned(out):
            raise ValueError(f"{operation}: out is misaligned; expected an aligned tensor")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"{operation}: out was made in inference mode; expected a normal tensor outside it"
            )

    def float_type(self, operation: str, dtype: Any) -> str:
        if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS:
            raise TypeError(f"{operation}: dtype is {dtype!r}; expected PyTorch's {FLOAT_TYPES}")
        return _FLOATS[dtype]

    def autocast_type(self, x: Any) -> Any:
        kind = "cuda" if x.is_cuda else "cpu"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def allows_tf32(self, x: Any) -> bool:
        if x.is_cuda and is_compiling():
            from softfuse._frameworks.torch import in_graph

            return bool(in_graph.allows_tf32())
        return bool(x.is_cuda and allows_tf32())

    def empty(self, like: Any, result: Result) -> Any:
        return kernels.empty(like, result)

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        if values.ndim == 0:  # A fill, unlike a copy, neither waits nor breaks a graph capture.
            return self.empty(like, Result((), values.dtype.name)).fill_(values.item())
        return torch.from_numpy(values).to(like.device)

    def as_result(self, view: Any) -> Any:
        return view.contiguous()

    def run(self, kernel: Kernel, given: Given, results: Sequence[Any]) -> None:
        kernels.run(kernel.name, given, kernel.computed(results))

    def records(self, arrays: Sequence[Any]) -> bool:
        return is_watched(arrays) or needs_gradient(arrays)

    def call(self, operator: Operator, given: Given) -> Sequence[Any]:
        if has_dtensor(given.values()):
            from softfuse._frameworks.torch.sharded import dtensors

            return dtensors.call(self, operator, given)
        if any(each.is_nested for each in given.values() if isinstance(each, Tensor)):
            return jagged.call(self, operator, given)
        if not is_watched(given.values()) and needs_gradient(given.values()):
            readable = {name: kernels.as_input(each) for name, each in given.items()}
            if (results := eager.call(operator, readable, None)) is not None:
                return results
        return autograd.call(operator.forward, autograd.before_backward(operator, given))

    def call_into(self, operator: Operator, out: Any, given: Given) -> Sequence[Any]:
        self.refuse_gradients(operator.name, given, "out= cannot carry")
        if not is_watched([out, *given.values()]):
            results = super().call_into(operator, out, given)
            # Autograd can then notice that a tensor it saved has been overwritten.
            torch.autograd.graph.increment_version(out)
            return results
        first, *others = self.call(operator, given)
        if out.shape != first.shape:
            shapes = tuple(out.shape), tuple(first.shape)
            raise ValueError(f"{operator.name}: out has shape {shapes[0]}; expected {shapes[1]}")
        return [out.copy_(first), *others]


def has_dtensor(values: Collection[Any]) -> bool:
    """By name, since importing the class takes a second."""
    return "DTensor" in [type(each).__name__ for each in values if isinstance(each, Tensor)]


def _traced_numbers(value: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(value, (int, float)):
        return torch.full((), value, dtype=dtype, device=like.device)
    return torch.tensor(value, dtype=dtype, device=like.device)


def _traced_floats(value: Any, like: Tensor) -> Tensor:
    """In the type of a reduction of `like`, in which finite numbers stay finite."""
    exact, dtype = _traced_numbers(value, like, torch.float64), getattr(torch, reduced_type(like))
    largest = torch.finfo(dtype).max
    return torch.where(exact.isinf(), exact, exact.clamp(-largest, largest)).to(dtype)


FRAMEWORK = TorchFramework()
EAGER.update(dict.fromkeys(PLAIN, eager.call))
SHORTCUTS[Tensor] = eager.normalise
_LIBRARY = library.register()  # The operators last as long as it does.
flops.register()
