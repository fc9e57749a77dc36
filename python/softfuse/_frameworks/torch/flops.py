"""Formulas for `FlopCounterMode`: an operation's products, and those of its gradients.

As in PyTorch's own formulas for attention, entries count even if a mask or a band hides them.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

from softfuse._frameworks.torch.autograd import FORMULAS, Formula, by_name
from softfuse._operator import Given, Kernel


def register() -> None:
    for name, formula in FORMULAS.items():
        operator = getattr(torch.ops.softfuse, name)
        register_flop_formula(operator, get_raw=True)(functools.partial(_count, formula))
    # A counter copies the registry, and softfuse's first call may come within one.
    for counter in _counters():
        counter.flop_registry = flop_registry | counter.flop_registry


def report(kernel: Kernel, given: Given) -> None:
    """Shows the counters a call that goes past the dispatcher, as one on meta tensors."""
    if _counters() and FORMULAS[kernel.name].operator.products:
        getattr(torch.ops.softfuse, kernel.name).default(
            *[_without_values(given.get(name)) for name in kernel.types]
        )


def _counters() -> list[FlopCounterMode]:
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [each for each in counters if isinstance(each, FlopCounterMode)]


def _without_values(argument: Any) -> Any:
    is_floats = isinstance(argument, Tensor) and argument.is_floating_point()
    return argument.to("meta") if is_floats else argument


def _count(formula: Formula, *arguments: Any, out_val: Any = None) -> Any:
    operator, kernel = formula.operator, formula.kernel
    given = by_name(kernel, arguments)
    wanted = {*kernel.differentiated(given["wanted"])} if kernel.is_backward else set()
    flops = 0
    for terms, left, right in operator.products(given) if operator.products else ():
        of_left = left in wanted if left else bool(wanted - {right})
        flops += 2 * terms * (of_left + (right in wanted) if kernel.is_backward else 1)
    return _within_sequences(flops, given)


def _within_sequences(flops: Any, given: Given) -> Any:
    """Of all pairs of a packed query and a key. Offsets that cannot be read count as one."""
    offsets = given.get("cu_seqlens")
    if type(offsets) is not Tensor or offsets.is_meta or flops == 0:
        return flops
    pairs = (offsets.diff().long() * given.get("cu_seqlens_k", offsets).diff()).sum()
    return flops * int(pairs) // (given["x"].shape[-2] * given["k"].shape[-2])
