"""Takes a call on DTensors to their local shards, and its results back."""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from softfuse._frameworks import sharding
from softfuse._frameworks.base import Framework
from softfuse._frameworks.sharding import CLASSES, Axes, Cut, Label, Split
from softfuse._frameworks.torch.sharded import slices
from softfuse._operator import Given, Kernel, Operator
from softfuse._steps import mean_of


def call(local: Framework, operator: Operator, given: Given) -> Sequence[Any]:
    """A plain tensor among the arguments counts as whole, and the same on every rank."""
    # Each shard gets a seed of its own, and a mean is made from sums.
    free = (sharding.as_sum(given) if sharding.is_mean(given) else given) | {"dropout": 0.0}
    ranks = Ranks(operator.forward, free, classes=operator.name in slices.SERVED, evenly=False)
    own = ranks.arguments(given)
    is_mean = sharding.is_mean(given) and len(ranks.of_rows) > 0
    own = sharding.as_sum(own) if is_mean else own
    if ranks.of_classes is None:
        results = local.call(operator, own)
        if len(results) == len(operator.forward.results):
            results = [*map(operator.forward.computed(results).get, operator.shapes(own, False))]
    elif "piece" in given:
        raise ValueError(
            f"{operator.name}: got a piece and sharded classes; expected none, "
            "as a DTensor knows its own"
        )
    else:
        own["piece"] = ranks.piece()
        results = slices.call(local, operator, own, ranks.mesh.get_group(ranks.of_classes))

    if is_mean:
        both = torch.stack([results[0], sharding.denominator(own, results[0].detach(), getitem)])
        return [ranks.replicated(mean_of(*ranks.added_up(both).unbind()))]
    shapes = sharding.result_shapes(operator.forward, given, saves=False)
    return [ranks.whole(*each) for each in zip(shapes, shapes.values(), results, strict=False)]


class Ranks:
    """How they share one call."""

    def __init__(self, kernel: Kernel, given: Given, *, classes: bool, evenly: bool) -> None:
        arrays = {name: each for name, each in given.items() if isinstance(each, DTensor)}
        self.mesh, *others = [each.device_mesh for each in arrays.values()]
        if any(each != self.mesh for each in others):
            raise ValueError(f"{kernel.name}: got DTensors on several meshes; expected one")
        cuts = [
            Cut(name, placement.dim, dim, self.mesh.size(dim))
            for name, each in arrays.items()
            for dim, placement in enumerate(each.placements)
            if type(placement) is Shard
        ]
        self._axes = Axes(kernel, given)
        self._split = self._axes.split(cuts, classes=classes, evenly=evenly)
        self._cuts = cuts
        self.of_rows = [dim for dim, label in self._split.items() if label != CLASSES]
        self.of_classes = next((dim for dim in self._split if dim not in self.of_rows), None)

    def arguments(self, given: Given) -> Given:
        """This rank's."""
        own = {n: self._local(n, e) if isinstance(e, Tensor) else e for n, e in given.items()}
        for name in own.keys() & {"seed", "seeds"}:
            if isinstance(own[name], Tensor) and (name == "seed" or own[name].ndim == 0):
                own[name] = self._seed(own[name])
        return own

    def _local(self, name: str, array: Tensor) -> Tensor:
        labels = self._axes.of(name, array.shape)
        if not isinstance(array, DTensor):
            array = self.replicated(array)
        # A rank finds only its own terms of a shared array's gradient. Across slices of the
        # classes they are added up already, but for those of a mask.
        partial = list(self._split) if name == "mask" else self.of_rows
        placed = array.redistribute(self.mesh, self._placed(self._split, labels))
        return placed.to_local(grad_placements=self._placed(self._split, labels, partial))

    def whole(self, name: str, shape: Sequence[Any], own: Tensor) -> Tensor:
        if len(shape) == 0:
            return self.replicated(self.added_up(own))
        labels = self._axes.of(name, shape)
        placements = self._placed(self._split, labels)
        whole = DTensor.from_local(own, self.mesh, placements)
        if any(size % self._parts(label) for label, size in zip(labels, shape, strict=True)):
            dense = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
            whole = DTensor.from_local(
                own.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=dense
            )
        afterwards = self._axes.of_result(labels, self._cuts, self._split)
        return whole.redistribute(self.mesh, self._placed(afterwards, labels))

    def summed(self, name: str, shape: Sequence[Any], own: Tensor, has_terms: bool) -> DTensor:
        """A kernel's result. If it lacks an axis that is cut, the ranks may have terms of it."""
        labels = self._axes.of(name, shape)
        terms = self._placed(self._split, labels, self.of_rows if has_terms else ())
        whole = DTensor.from_local(own, self.mesh, terms)
        return whole.redistribute(self.mesh, self._placed(self._split, labels))

    def replicated(self, plain: Tensor) -> DTensor:
        return DTensor.from_local(plain, self.mesh, self._placed({}, []))

    def added_up(self, terms: Tensor) -> Tensor:
        """Gathered first, since DTensor gets the second derivative of a Partial tensor wrong."""
        stacked = self._placed(dict.fromkeys(self.of_rows, 0), [0])
        return DTensor.from_local(terms[None], self.mesh, stacked).full_tensor().sum(0)

    def piece(self) -> list[int]:
        total = self._axes.size(CLASSES)
        share = -(-total // self._parts(CLASSES))  # As in torch.chunk.
        return [min(share * self.mesh.get_local_rank(self.of_classes), total), total]

    def _seed(self, own: Tensor) -> Tensor:
        """Replicas must drop the same entries, whatever their generators, and shards others."""
        shard = 0
        for dim in range(self.mesh.ndim):
            if dim in self.of_rows:
                shard = shard * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
            else:
                own = collectives.broadcast(own, 0, (self.mesh, dim))
        own = collectives.wait_tensor(own)
        return own.long() ^ shard << 32

    def _parts(self, label: Label) -> int:
        return math.prod([self.mesh.size(dim) for dim, own in self._split.items() if own == label])

    def _placed(
        self, split: Split, labels: list[Label], partial: Sequence[int] = ()
    ) -> list[Placement]:
        return [
            Shard(labels.index(split[dim]))
            if dim in split and split[dim] in labels
            else (Partial() if dim in partial else Replicate())
            for dim in range(self.mesh.ndim)
        ]
