"""Attention over one rank's slice of the keys, and the merge of all ranks' results."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch import distributed as dist

from softfuse._frameworks.torch import kernels
from softfuse._frameworks.torch.sharded.exchange import Exchange, Group
from softfuse._frameworks.torch.sharded.slices import outside_graphs, refuse_transforms
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._scores import is_masked

_NAME = "attention"


@outside_graphs
def call(operator: Operator, inputs: Given, group: Group, out: Any = None) -> Sequence[Any]:
    """With the forward kernel's arguments."""
    refuse_transforms(_NAME)
    q, sinks, given = inputs["x"], inputs.get("sinks"), dict(inputs)
    exchange = Exchange(_NAME, group, q.device)
    *rows, width = shape = tuple(operator.shapes(given, False)["out"].shape or (1,))
    if "piece" not in given:
        keys = math.prod(given["k"].shape[-2:-1])
        given["piece"] = exchange.locate(math.prod(shape), keys, "entries in their results")
    if dist.get_rank(group) > 0 and sinks is not None:
        given["sinks"] = sinks.clone().fill_(-math.inf)  # They count once; all ranks check them.

    # A rank's result is not rounded to 16 bits.
    own = kernels.empty(q, Result([*rows, width + 2], REDUCED))
    with exchange.failing_together():
        kernels.run(_NAME, given, _unpacked(own))
        if out is not None:
            _check_out(out, shape, inputs)
    whole, largest, total = _unpacked(exchange.merge_rows(own, _merge)).values()

    if not is_masked(given) and given["piece"][1] > 0:  # To a merge, a row of -inf is merely empty.
        whole.masked_fill_(largest.isneginf()[..., None], math.nan)
    if out is None:
        out = kernels.empty(q, Result(shape))
    return out.copy_(whole), largest.contiguous(), total.contiguous()


def _check_out(out: Tensor, shape: tuple[int, ...], inputs: Given) -> None:
    """The library cannot, since it writes a rank's own result elsewhere."""
    if out.shape != shape:
        raise ValueError(f"{_NAME}: out has shape {tuple(out.shape)}; expected {shape}")
    if out.numel() and any(
        size > 1 and step == 0 for size, step in zip(shape, out.stride(), strict=True)
    ):
        raise ValueError(f"{_NAME}: out is expanded; expected memory for each element")
    for field, array in inputs.items():
        if isinstance(array, Tensor) and np.shares_memory(_addresses(array), _addresses(out)):
            name = {"x": "q", "temperatures": "temperature"}.get(field, field)
            raise ValueError(f"{_NAME}: out overlaps {name}; expected separate memory")


def _addresses(tensor: Tensor) -> Any:
    """For NumPy's exact test of overlap, which reads no element, and so serves any device."""
    interface = {
        "data": (tensor.data_ptr() or 1, True),  # An empty tensor has no address.
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _unpacked(rows: Tensor) -> Given:
    """Each row is a result, and then its state."""
    return {"out": rows[..., :-2], "max": rows[..., -2], "sum": rows[..., -1]}


def _merge(merged: Tensor, parts: Tensor) -> None:
    given = dict(zip(("part", "state_max", "state_sum"), _unpacked(parts).values(), strict=True))
    kernels.run("merge_outputs", given, _unpacked(merged))
