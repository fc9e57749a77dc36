"""Importing this lets the kernels' operators take DTensors.

Under torch.func, a DTensor lies hidden in a wrapper until the dispatcher takes it out.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from softfuse._frameworks.sharding import is_summed, result_shapes
from softfuse._frameworks.torch import kernels
from softfuse._frameworks.torch.autograd import FORMULAS, by_name
from softfuse._frameworks.torch.dispatched import as_tensors
from softfuse._frameworks.torch.sharded.dtensors import Ranks
from softfuse._operator import Kernel


def _call(kernel: Kernel, _: Any, __: Any, ___: Any, arguments: Sequence[Any], ____: Any) -> Any:
    given = by_name(kernel, arguments)
    ranks = Ranks(kernel, given, classes=False, evenly=True)
    own = ranks.arguments(given)
    found = kernel.computed(kernels.compute(kernel, own, saves=True))
    results = {
        name: ranks.summed(name, shape, found[name], has_terms=not is_summed(name, given))
        for name, shape in result_shapes(kernel, given, saves=True).items()
    }
    return as_tensors([*map(results.get, kernel.results)], ranks.replicated(own[kernel.first]))


for _name, _formula in FORMULAS.items():
    torch.library.register_torch_dispatch(
        f"softfuse::{_name}", DTensor, functools.partial(_call, _formula.kernel)
    )
