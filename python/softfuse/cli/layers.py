"""The linear operations on files: a block of rows at a time, against the whole weight."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse.cli.array_types import Array, float_type
from softfuse.cli.blocks import Block, cut, groups
from softfuse.cli.progress import progress_bar
from softfuse.cli.score_flags import ScoreFlags

# However few the features, a row also has a target, results and a share of the workspace.
_LEAST_LOSS_ROW_BYTES = 256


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
        # The shares of x, the residual and the results each fit in a block.
        arrays = [self.x, *outs] if self.residual is None else [self.x, self.residual, *outs]
        itemsize = max(float_type(array.dtype).itemsize for array in arrays)
        for rows, operands, own in self._blocks(operation, max(self.weight.shape) * itemsize):
            results = function(*operands, **options, **own)
            for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
                cut(out, rows)[...] = self.device.download(result)

    def loss_blocks(self, operation: str) -> Generator[Block, None, None]:
        """Only a mask has an entry for each logit, so without one the weight is read less often."""
        classes, features = self.weight.shape
        width = max(classes, features) if self.score.has_masking else features
        row_bytes = width * float_type(self.x.dtype).itemsize
        return self._blocks(operation, max(row_bytes, _LEAST_LOSS_ROW_BYTES))

    def _blocks(self, operation: str, row_bytes: int) -> Generator[Block, None, None]:
        device, classes = self.device, self.weight.shape[0]
        with progress_bar(operation, self.x.size) as advance:
            for rows in groups(self.x.shape[:-1], row_bytes):
                block = cut(self.x, rows)
                own = self.score.for_block((*rows, slice(0, classes)), device) | {"bias": self.bias}
                if self.residual is not None:
                    own["residual"] = upload_floats(device, cut(self.residual, rows))
                yield Block(rows, (upload_floats(device, block), self.weight), own)
                advance(block.size)
