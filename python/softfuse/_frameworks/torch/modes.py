"""Whether PyTorch lets a call go straight to its kernel, or must see it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_fp32_precision_getter, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from softfuse._frameworks.torch.kernels import NOT_TENSORS, is_misaligned

PLAIN = frozenset((Tensor, torch.nn.Parameter))
# What PyTorch or the library raises for a tensor that cannot be read. To ask `is_readable` before
# such a failure would slow every call.
REFUSALS = (BufferError, IndexError, RuntimeError, TypeError, ValueError)


def has_mode() -> Any:
    """True if one has a say even in a call on plain tensors."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_watched(values: Collection[Any]) -> bool:
    """Whether anything but eager autograd must see the call, through the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    for each in values:
        if type(each) is Tensor or type(each) is torch.nn.Parameter:
            if each.is_meta or not torch._C._has_storage(each) or each._is_zerotensor():
                return True
        elif type(each) not in NOT_TENSORS and isinstance(each, Tensor):
            return True
    return False


def needs_gradient(values: Collection[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def is_readable(tensor: Tensor) -> bool:
    """As it is, by the library."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_plain = is_dense and (tensor.is_cpu or tensor.is_cuda) and not is_watched([tensor])
    return is_plain and not (tensor.is_neg() or is_misaligned(tensor))


def allows_tf32() -> bool:
    """Of PyTorch's getters, this one works whichever way the precision was set."""
    return _get_fp32_precision_getter("cuda", "matmul") == "tf32"
