"""A tensor that is made at its first use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext, active_fake_mode
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

_PROPERTIES = "shape ndim dtype device is_cpu is_cuda is_meta is_sparse requires_grad grad_fn _base"
_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point),
)


class Lazy(Tensor):
    """Knows its shape, type and device. Any other use goes to the tensor that `make` gives."""

    made: Tensor | None = None

    def make(self, use: str = "") -> Tensor:
        """The same tensor every time, so that writes to it last. `use` names what needs it."""
        raise NotImplementedError

    def defer(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """While this is not made: a function's result if that can wait too, or else None."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        first = arguments[0] if len(arguments) > 0 else None
        is_unmade = isinstance(first, Lazy) and first.made is None
        if (is_unmade and function in _DESCRIPTIONS) or _is_being_inspected():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        if is_unmade:
            deferred = arguments[0].defer(function, *arguments[1:], **keywords)
            if deferred is not None:
                return deferred
        use = getattr(function, "__name__", "a step of its own")
        if use == "__get__":
            use = "an attribute, such as .data"
        arguments, keywords = tree_map_only(
            Lazy, lambda each: each.make(use), (arguments, keywords)
        )
        return function(*arguments, **keywords)

    def __setitem__(self, index: Any, value: Any) -> None:
        """torch.compile would write to the placeholder, without asking `__torch_function__`."""
        self.make("__setitem__")[index] = value


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """One NaN, so that code which reads a `Lazy`'s own memory finds nothing plausible."""
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


def can_be_lazy() -> bool:
    """Not under a tracer or a transform that has tensors of its own. torch.compile has none."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    if is_exporting() or has_tangents or torch._C._are_functorch_transforms_active():
        return False
    return is_dynamo_compiling() or not (torch._C._is_tracing() or active_fake_mode())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Run, not traced: before PyTorch 2.14, torch.compile takes `is_exporting()` for true."""
    return torch.compiler.is_exporting()


def _is_being_inspected() -> bool:
    """By the compiler, which takes the strides and storage of a graph's inputs."""
    return not is_dynamo_compiling() and CompileContext.try_get() is not None
