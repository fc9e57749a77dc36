"""Attention over one rank's slice of the keys, and the merge of all ranks' results."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from torch import distributed as dist

from softfuse._arrays.base import reduced_type
from softfuse._arrays.torch import ADAPTER
from softfuse._kernels import RESULTS
from softfuse._operators.signatures import SIGNATURES
from softfuse.distributed._exchange import Exchange, Group
from softfuse.distributed._slices import outside_graphs, refuse_transforms

_NAME = "attention"


@outside_graphs
def call(arguments: Sequence[Any], group: Group, out: Any = None) -> Sequence[Any]:
    """With the arguments of the kernel."""
    refuse_transforms(_NAME)
    for argument in arguments:
        if isinstance(argument, Tensor):
            ADAPTER.refuse_gradient(
                _NAME, "an input", argument, "keys on several ranks cannot give"
            )
    given = SIGNATURES[_NAME].bind(arguments)
    q, inputs = given.x, dict(vars(given))
    exchange = Exchange(_NAME, group, q.device)
    result = RESULTS[_NAME](False, *arguments)[0]
    assert result is not None
    assert result.shape is not None
    *rows, width = shape = tuple(result.shape) or (1,)
    if given.piece is None:
        keys = math.prod(given.k.shape[-2:-1])
        given.piece = exchange.locate(math.prod(shape), keys, "entries in their results")
    if dist.get_rank(group) > 0 and given.sinks is not None and given.sinks.is_floating_point():
        given.sinks = given.sinks.clone().fill_(-math.inf)  # They count once; all ranks check them.

    # A rank's result is not rounded to 16 bits.
    own = ADAPTER.empty(q, [*rows, width + 2], reduced_type(q))
    with exchange.failing_together():
        ADAPTER.run(_NAME, q, _unpacked(own), list(vars(given).values()))
        if out is not None:
            _check_out(out, shape, inputs)
    whole, largest, total = _unpacked(exchange.merge_rows(own, _merge))

    hides = given.causal or any(
        each is not None for each in (given.mask, given.lengths, given.window)
    )
    if not hides and given.piece[1] > 0:  # To a merge, a row of -inf is merely empty.
        whole.masked_fill_(largest.isneginf()[..., None], math.nan)
    if out is None:
        out = ADAPTER.empty(q, shape, None)
    return out.copy_(whole), largest.contiguous(), total.contiguous()


def _check_out(out: Tensor, shape: tuple[int, ...], inputs: dict[str, Any]) -> None:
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


def _unpacked(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row is a result, and then its state."""
    return rows[..., :-2], rows[..., -2], rows[..., -1]


def _merge(merged: Tensor, parts: Tensor) -> None:
    arrays = [each for part in parts for each in _unpacked(part)]
    ADAPTER.run("merge_outputs", merged, _unpacked(merged), arrays)
