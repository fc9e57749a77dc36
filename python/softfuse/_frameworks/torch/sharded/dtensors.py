"""Takes a call on DTensors to their local slices, and its results back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from softfuse._frameworks.base import Framework
from softfuse._frameworks.torch.sharded import slices
from softfuse._operator import Given, Operator
from softfuse._shapes import reduced_axes

_OVER_CLASSES = (
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "softmax",
    "token_logprobs",
)


@slices.outside_graphs
def call(local: Framework, operator: Operator, given: Given) -> Sequence[Any]:
    """A plain tensor among the arguments counts as whole, and the same on every rank."""
    name = operator.name
    if name not in _OVER_CLASSES:
        raise TypeError(
            f"{name}: got a DTensor; expected plain tensors, since only "
            f"{', '.join(_OVER_CLASSES)} take one"
        )
    if "piece" in given:
        raise ValueError(f"{name}: got a piece and a DTensor; expected none, as that knows its own")
    x, is_linear = given["x"], "weight" in given
    axes = reduced_axes(x.ndim, slices.class_dim(operator, given))
    classes = _Classes(name, *(("weight", given["weight"], [0]) if is_linear else ("x", x, axes)))
    from_last = axes[0] - x.ndim

    # The axis of classes in each array that can have one.
    along = {"weight": 0, "bias": 0, "class_weight": 0, "mask": from_last}
    if not is_linear:
        along["x"] = from_last
    if "target" in given and given["target"].is_floating_point():
        along["target"] = from_last
    own = {
        field: classes.local(field, each, along.get(field)) if isinstance(each, Tensor) else each
        for field, each in given.items()
    }
    own["piece"] = [classes.start, classes.total]

    results = slices.call(local, operator, own, classes.group)
    if name in slices.NORMALISE:
        dense = torch.empty(x.shape, device="meta").stride()
        return [
            DTensor.from_local(results[0], x.device_mesh, x.placements, shape=x.shape, stride=dense)
        ]
    return [None if each is None else classes.replicated(each) for each in results]


class _Classes:
    """How a DTensor's classes are spread over one dimension of its mesh."""

    def __init__(self, operation: str, name: str, array: Tensor, axes: list[int]) -> None:
        placements = array.placements if isinstance(array, DTensor) else ()
        spread = [dim for dim, each in enumerate(placements) if not each.is_replicate()]
        if len(spread) != 1 or len(axes) != 1 or placements[spread[0]] != Shard(axes[0]):
            raise ValueError(
                f"{operation}: {name} has the placements {placements}; expected a DTensor with one "
                "axis of classes, sharded along one dimension of its mesh and otherwise replicated"
            )
        assert isinstance(array, DTensor)
        self._operation, self._mesh, self._dim = operation, array.device_mesh, spread[0]
        self.group = self._mesh.get_group(self._dim)
        self.total = array.shape[axes[0]]
        share = -(-self.total // self._mesh.size(self._dim))  # As in torch.chunk.
        self.start = min(share * self._mesh.get_local_rank(self._dim), self.total)

    def replicated(self, array: Tensor) -> DTensor:
        return DTensor.from_local(array, self._mesh, self._placed(Replicate()))

    def local(self, name: str, array: Tensor, axis: int | None) -> Tensor:
        whole = array if isinstance(array, DTensor) else self.replicated(array)
        size = 1 if axis is None or not -whole.ndim <= axis < whole.ndim else whole.shape[axis]
        if axis is None or (name == "mask" and size == 1):
            # Each rank finds only its own terms of a mask's gradient.
            of_gradient = self._placed(Partial() if name == "mask" else Replicate())
            same = whole.redistribute(self._mesh, self._placed(Replicate()))
            return same.to_local(grad_placements=of_gradient)
        if size != self.total or whole.ndim == 0:
            raise ValueError(
                f"{self._operation}: {name} has shape {tuple(whole.shape)}; "
                f"expected an axis of all {self.total} classes"
            )
        return whole.redistribute(self._mesh, self._placed(Shard(axis % whole.ndim))).to_local()

    def _placed(self, placement: Placement) -> list[Placement]:
        return [placement if dim == self._dim else Replicate() for dim in range(self._mesh.ndim)]
