"""PyTorch's modules of the same names, constructors and axes, on softfuse's kernels."""

from typing import Any

import torch

import softfuse

__all__ = ["CrossEntropyLoss", "LogSoftmax", "Softmax"]


def _axis(dim: int | None, x: torch.Tensor) -> int:
    """PyTorch's choice, where a module was given none."""
    if dim is not None:
        return dim
    return 0 if x.ndim in (0, 1, 3) else 1


class Softmax(torch.nn.Softmax):
    """Its call also takes the keywords of `softfuse.softmax`, such as a mask."""

    def forward(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        return softfuse.softmax(input, _axis(self.dim, input), **options)


class LogSoftmax(torch.nn.LogSoftmax):
    """Its call also takes the keywords of `softfuse.log_softmax`."""

    def forward(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        return softfuse.log_softmax(input, _axis(self.dim, input), **options)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """Classes lie along axis 1. Its call also takes `z_loss` and the score options."""

    def forward(self, input: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor:
        reduction: Any = self.reduction
        return softfuse.cross_entropy(
            input,
            target,
            dim=1 if input.ndim > 1 else 0,
            class_weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
            **options,
        )
