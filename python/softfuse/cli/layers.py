"""The linear operations on files: a block of rows at a time, against the whole weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse.cli.array_types import Array, float_type
from softfuse.cli.blocks import cut, groups
from softfuse.cli.progress import progress_bar
from softfuse.cli.score_flags import ScoreFlags


def upload_floats(device: Device, array: Array) -> Any:
    """A matrix keeps the order that it is stored in, since the kernels take either."""
    if array.ndim == 2 and np.isfortran(array):
        return upload_floats(device, array.T).T
    return device.upload(array.astype(float_type(array.dtype), copy=False))


@dataclass(frozen=True)
class Layer:
    """The weight and the bias are on the device, and the residual has the logits' shape."""

    device: Device
    x: Array
    weight: Any
    bias: Any
    residual: Array | None
    score: ScoreFlags

    def write(self, operation: str, outs: Sequence[Array], options: dict[str, Any]) -> None:
        function: Callable[..., Any] = getattr(sf, operation)
        device, (classes, features) = self.device, self.weight.shape
        # The shares of x, the residual and the results each fit in a block.
        arrays = [self.x, *outs] if self.residual is None else [self.x, self.residual, *outs]
        itemsize = max(float_type(array.dtype).itemsize for array in arrays)
        with progress_bar(operation, self.x.size) as advance:
            for rows in groups(self.x.shape[:-1], max(classes, features) * itemsize):
                block = cut(self.x, rows)
                own = self.score.for_block((*rows, slice(0, classes)), device)
                if self.residual is not None:
                    own["residual"] = upload_floats(device, cut(self.residual, rows))
                x = upload_floats(device, block)
                results = function(x, self.weight, bias=self.bias, **options, **own)
                for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
                    cut(out, rows)[...] = device.download(result)
                advance(block.size)
