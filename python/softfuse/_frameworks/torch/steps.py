"""What PyTorch asks of a kernel's call that only its plain steps can give."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from softfuse._decomposition import Decomposition
from softfuse._frameworks.base import allocate
from softfuse._frameworks.torch import kernels
from softfuse._operator import OPERATORS, Given, Kernel

Run: TypeAlias = Callable[[Kernel, Given], Sequence[Any]]


def has_tangents(given: Given) -> bool:
    if forward_ad._current_level < 0:
        return False
    tensors = [each for each in given.values() if isinstance(each, Tensor)]
    # One transform's wrappers hide the tangents of another.
    return torch._C._are_functorch_transforms_active() or any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


def is_for_onnx() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    is_traced = torch.compiler.is_exporting() or torch._C._is_tracing()
    return is_traced and torch.onnx.is_in_onnx_export()


def with_tangents(kernel: Kernel, given: Given, run: Run) -> list[Any]:
    """The kernel still runs, to check the arguments and to choose a top-k."""
    constants = {name: e.detach() if isinstance(e, Tensor) else e for name, e in given.items()}
    fused = kernel.computed(run(kernel, constants))
    return _like(kernel, _results(kernel, given | fused, run), fused)


def without_kernels(kernel: Kernel, given: Given) -> list[Any]:
    blanks = kernel.computed(allocate(kernels.empty, kernel, given, False))
    return _like(kernel, _results(kernel, given, None), blanks)


def second_derivatives(
    kernel: Kernel, given: Given, names: Sequence[str], grads: Given, run: Run
) -> Given:
    """From the gradients of a backward kernel's results, those of its arguments."""
    names = _decomposition(kernel, run).sources(names)
    if not (grads and names):
        return {}

    def first(*moving: Tensor) -> list[Tensor]:
        found = _results(kernel, given | dict(zip(names, moving, strict=True)), run)
        return [found[name].reshape(each.shape).to(each.dtype) for name, each in grads.items()]

    _, pull_back, *_ = torch.func.vjp(first, *[given[name] for name in names])
    return dict(zip(names, pull_back(list(grads.values())), strict=True))


def _decomposition(kernel: Kernel, run: Run | None) -> Decomposition:
    return Decomposition(OPERATORS[kernel.name.removesuffix("_backward")], run, torch.func.vjp)


def _results(kernel: Kernel, given: Given, run: Run | None) -> Given:
    steps = _decomposition(kernel, run)
    with torch.autocast("cuda" if given[kernel.first].is_cuda else "cpu", enabled=False):
        return steps.gradients(given) if kernel.is_backward else steps.results(given)


def _like(kernel: Kernel, found: Given, others: Given) -> list[Any]:
    return [
        found[name].reshape(others[name].shape).to(others[name].dtype)
        if name in found
        else others.get(name)
        for name in kernel.results
    ]
