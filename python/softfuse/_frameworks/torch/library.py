"""The kernels as PyTorch operators, `torch.ops.softfuse.*`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from softfuse._frameworks import batching
from softfuse._frameworks.base import allocate
from softfuse._frameworks.torch import dispatched, kernels
from softfuse._frameworks.torch.autograd import FORMULAS, by_name
from softfuse._operator import Given, Kernel
from softfuse._types import TYPES


def register() -> torch.library.Library:
    library = torch.library.Library("softfuse", "DEF")
    for name, formula in FORMULAS.items():
        kernel, qualified = formula.kernel, f"softfuse::{name}"
        library.define(_schema(kernel), tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, functools.partial(dispatched.call, kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, functools.partial(_fake, kernel), lib=library)
        torch.library.register_vmap(qualified, functools.partial(_vmap, kernel), lib=library)
        torch.library.register_autograd(
            qualified, formula.backward, setup_context=formula.setup_context, lib=library
        )
    return library


def _schema(kernel: Kernel) -> str:
    """All but the operands may be None, for their defaults."""
    arguments = [
        f"{TYPES[kind].schema}{'?' * (kind.endswith('?') or not TYPES[kind].kinds)} {name}"
        + "=None" * (name in kernel.added)
        for name, kind in kernel.types.items()
    ]
    count = len(kernel.results)
    results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    return f"{kernel.name}({', '.join(arguments)}) -> {results}"


def _fake(kernel: Kernel, *arguments: Any) -> Any:
    given = by_name(kernel, arguments)
    results = allocate(kernels.empty, kernel, given, saves=True)
    return dispatched.as_tensors(results, given[kernel.first])


def _vmap(kernel: Kernel, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    operator, size = getattr(torch.ops.softfuse, kernel.name).default, info.batch_size
    given, dims = by_name(kernel, arguments), by_name(kernel, in_dims)
    tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    stacked = {
        name: each.movedim(dims[name], 0) if name in dims else each.expand(size, *each.shape)
        for name, each in tensors.items()
    }

    def run(changed: Given) -> list[torch.Tensor]:
        results = operator(*map((given | changed).get, kernel.types))
        return list(results) if isinstance(results, tuple) else [results]

    if batching.is_one_call(kernel, given, stacked, dims.keys() & tensors.keys()):
        results = batching.in_one_call(torch, kernel, given, stacked, run)
        # Results that were not computed are empty, and have no batch.
        results = [each if each.shape[0] == size else each.expand(size, 0) for each in results]
    elif size == 0:
        raise ValueError(f"{kernel.name}: the batch is empty; this call needs at least one sample")
    else:
        samples = [run({name: each[i] for name, each in stacked.items()}) for i in range(size)]
        results = [torch.stack(each) for each in zip(*samples, strict=True)]
    return (results[0], 0) if len(results) == 1 else (tuple(results), (0,) * len(results))
