"""Attention over one rank's slice of the keys, and the merge of all ranks' results."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from softfuse._frameworks.torch import kernels
from softfuse._frameworks.torch.sharded.exchange import Exchange
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._scores import is_masked

_NAME = "attention"
_PARTS = ("part", "state_max", "state_sum")  # The arguments of a merge.


def placed(operator: Operator, given: Given, exchange: Exchange) -> Given:
    """The forward kernel's arguments, with a `piece`."""
    if "piece" in given:
        return given
    entries, keys = math.prod(_shape(operator, given)), math.prod(given["k"].shape[-2:-1])
    return given | {"piece": exchange.locate(entries, keys, "entries in their results")}


def attend(operator: Operator, inputs: Given, exchange: Exchange, out: Any = None) -> Given:
    """The results for all keys, and then the rank's `own`, which its backward pass needs."""
    q, given = inputs["x"], _with_sinks_once(inputs, exchange)
    *rows, width = shape = _shape(operator, given)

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
    state = {"max": largest.contiguous(), "sum": total.contiguous()}
    return {"out": out.copy_(whole), **state, "own": own}


def before_the_merge(given: Given, exchange: Exchange) -> Given:
    """From the backward kernel's arguments for the whole result, those for the rank's own.

    It cannot take the whole state with a slice: it relies on a row's gradients adding up to 0.
    """
    given = _with_sinks_once(given, exchange)
    own = _unpacked(given.pop("own"))
    parts = {name: each[None] for name, each in zip(_PARTS, own.values(), strict=True)}
    whole = {name: given[name].to(own["out"].dtype) for name in (*own, "grad_out")}
    if "grad_sum" in given:
        whole["grad_sum"] = given["grad_sum"]
    found = {f"grad_{name}": kernels.empty(parts[name], Result()) for name in ("part", "state_sum")}
    kernels.run("merge_outputs_backward", parts | whole, found)
    of_out, of_sum = (each[0] for each in found.values())
    return given | own | {"grad_out": of_out.to(given["x"].dtype), "grad_sum": of_sum}


def _with_sinks_once(given: Given, exchange: Exchange) -> Given:
    """All ranks still check them."""
    if exchange.rank == 0 or "sinks" not in given:
        return dict(given)
    return given | {"sinks": given["sinks"].detach().clone().fill_(-math.inf)}


def _shape(operator: Operator, given: Given) -> tuple[int, ...]:
    return tuple(operator.shapes(given, False)["out"].shape or (1,))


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
        "typestr": f"<i{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _unpacked(rows: Tensor) -> Given:
    """Each row is a result, and then its state."""
    return {"out": rows[..., :-2], "max": rows[..., -2], "sum": rows[..., -1]}


def _merge(merged: Tensor, parts: Tensor) -> None:
    given = dict(zip(_PARTS, _unpacked(parts).values(), strict=True))
    kernels.run("merge_outputs", given, _unpacked(merged))
