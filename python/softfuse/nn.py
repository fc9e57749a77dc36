"""Modules on softfuse's kernels. Those with PyTorch's names have its constructors and axes."""

from typing import Any, cast

import torch
from torch.nn.parameter import is_lazy

import softfuse
from softfuse._arguments import wrong_type

__all__ = ["CrossEntropyLoss", "LinearSoftmax", "LogSoftmax", "Softmax"]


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


class LinearSoftmax(torch.nn.Module):
    """`nn.Linear`, softmax over its outputs, and dropout while training.

    Its parameters and their first values are those of `nn.Linear`, so each loads the other's state.
    With `log`, it gives log-probabilities. Its call also takes `residual` and the other keywords of
    `softfuse.linear_softmax`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        dropout: float = 0.0,
        log: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= dropout <= 1 or (log and dropout):
            expected = "0 with log=True" if log else "0 to 1"
            raise ValueError(f"LinearSoftmax: dropout is {dropout}; expected {expected}")
        self.dropout = dropout
        self.log = log
        self._share(torch.nn.Linear(in_features, out_features, bias, device, dtype))

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, *, dropout: float = 0.0, log: bool = False
    ) -> "LinearSoftmax":
        """On the same parameters, not copies. The layer's own `forward` and hooks do not run."""
        if not isinstance(linear, torch.nn.Linear):
            raise wrong_type("LinearSoftmax", "linear", linear, "a torch.nn.Linear")
        if not isinstance(linear.weight, torch.nn.Parameter) or is_lazy(linear.weight):
            raise ValueError(
                "LinearSoftmax: linear computes its weight, or has none yet; expected a parameter. "
                "softfuse.linear_softmax takes any tensor"
            )
        module = cls(1, 1, device="meta", dropout=dropout, log=log)
        module._share(linear)
        return module.train(linear.training)

    def _share(self, linear: torch.nn.Linear) -> None:
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(cast(torch.nn.Linear, self))

    def forward(self, input: torch.Tensor, **options: Any) -> torch.Tensor:
        bias: Any = self.bias
        if self.log:
            return softfuse.linear_log_softmax(input, self.weight, bias, **options)
        options.setdefault("dropout", self.dropout if self.training else 0.0)
        return softfuse.linear_softmax(input, self.weight, bias, **options)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, dropout={self.dropout}, log={self.log}"
