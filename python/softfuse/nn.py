"""Modules on softfuse's kernels. Those with PyTorch's names have its constructors and axes."""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import softfuse
from softfuse._arguments import wrong_type

__all__ = ["CrossEntropyLoss", "LinearCrossEntropyLoss", "LinearSoftmax", "LogSoftmax", "Softmax"]

_ONLY_OF_LAYERS = ("max_workspace", "tf32")


# torch.fx records the wrapped functions whole, since its tensors have no rank or type to look at.


@torch.fx.wrap
def _normalise(x: Tensor, dim: int | None, log: bool, options: dict[str, Any]) -> Tensor:
    if dim is None:  # PyTorch's choice.
        dim = 0 if x.ndim in (0, 1, 3) else 1
    result: Tensor = (softfuse.log_softmax if log else softfuse.softmax)(x, dim, **options)
    return result


@torch.fx.wrap
def _loss(
    x: Tensor, target: Tensor, dim: int, own: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """`options` are the caller's, and replace the module's `own`."""
    kept = {key: each for key, each in (own | options).items() if key not in _ONLY_OF_LAYERS}
    return softfuse.cross_entropy(x, target, dim=min(dim, x.ndim - 1), **kept)


@torch.fx.wrap
def _linear_loss(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, own: Any, options: dict[str, Any]
) -> Tensor:
    if target.is_floating_point():
        return _loss(torch.nn.functional.linear(x, weight, bias), target, -1, own, options)
    return softfuse.linear_cross_entropy(x, weight, target, bias, **own | options)


@torch.fx.wrap
def _linear_softmax(
    x: Tensor, weight: Tensor, bias: Any, log: bool, dropout: float, options: dict[str, Any]
) -> Tensor:
    if log:
        return softfuse.linear_log_softmax(x, weight, bias, **options)
    return softfuse.linear_softmax(x, weight, bias, **{"dropout": dropout, **options})


def _is_training(module: torch.nn.Module, x: Any) -> Any:
    """A traced model must still follow `train` and `eval`."""
    if isinstance(x, torch.fx.Proxy) and getattr(x.tracer, "root", module) is not module:
        return x.tracer.create_proxy("call_function", getattr, (module, "training"), {})
    return module.training


class Softmax(torch.nn.Softmax):
    """Its call also takes the keywords of `softfuse.softmax`, such as a mask."""

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        return _normalise(input, self.dim, False, options)


class LogSoftmax(torch.nn.LogSoftmax):
    """Its call also takes the keywords of `softfuse.log_softmax`."""

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        return _normalise(input, self.dim, True, options)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """Classes lie along axis 1. Its call also takes `z_loss` and the score options."""

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        own = {
            "class_weight": self.weight,
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }
        return _loss(input, target, 1, own, options)


class LinearCrossEntropyLoss(torch.nn.Module):
    """`nn.Linear` and then cross-entropy, without an array of logits.

    It has the constructor and the state of PyTorch's module, whose `options` tune PyTorch's own
    chunks and do nothing here. Input is `(..., in_features)`. Its call also takes the keywords of
    `softfuse.linear_cross_entropy`. `out_features`, soft targets, or a layer with hooks or its own
    `forward` make the logits after all.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        z_loss: float = 0.0,
        max_workspace: int | None = None,
    ) -> None:
        super().__init__()
        if weight is not None and weight.shape != (num_classes,):
            raise ValueError(
                f"LinearCrossEntropyLoss: weight has shape {tuple(weight.shape)}; "
                f"expected ({num_classes},), one for each class"
            )
        self.register_buffer("weight", weight)
        outputs = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, outputs, bias, device, dtype)
        self.num_classes, self.out_features = num_classes, tuple(out_features)
        self.reduction, self.ignore_index = reduction, ignore_index
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.options, self.max_workspace = options, max_workspace

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, **options: Any) -> "LinearCrossEntropyLoss":
        """On that layer itself, as for a tied head."""
        _require_plain_linear("LinearCrossEntropyLoss", linear, "linear_cross_entropy")
        module = cls(1, linear.out_features, device="meta", **options)
        module.linear = linear
        return module

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        own: dict[str, Any] = {
            "class_weight": self.weight,
            "ignore_index": -100 if self.ignore_index is None else self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "max_workspace": self.max_workspace,
        }
        layer: Any = self.linear
        if self.out_features or _does_more(layer):
            logits = layer(input).unflatten(-1, (self.num_classes, *self.out_features))
            return _loss(logits, target, input.ndim - 1, own, options)
        return _linear_loss(input, layer.weight, layer.bias, target, own, options)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction}, label_smoothing={self.label_smoothing}"


def _does_more(layer: torch.nn.Module) -> bool:
    """Whether a call of it is more than its weight and bias, as with an adapter or a hook."""
    return bool(
        type(layer).forward is not torch.nn.Linear.forward
        or "forward" in layer.__dict__
        or layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    )


def _require_plain_linear(module: str, linear: object, function: str) -> None:
    if not isinstance(linear, torch.nn.Linear):
        raise wrong_type(module, "linear", linear, "a torch.nn.Linear")
    if not isinstance(linear.weight, torch.nn.Parameter) or is_lazy(linear.weight):
        raise ValueError(
            f"{module}: linear computes its weight, or has none yet; expected a parameter. "
            f"softfuse.{function} takes any tensor"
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
        """On the same parameters, not copies."""
        _require_plain_linear("LinearSoftmax", linear, "linear_softmax")
        if _does_more(linear):
            raise ValueError(
                "LinearSoftmax: linear has hooks or its own forward, which would not run; "
                "expected a plain layer. softfuse.softmax takes any layer's result"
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

    def forward(self, input: Tensor, **options: Any) -> Tensor:
        dropout = self.dropout * _is_training(self, input)
        return _linear_softmax(input, self.weight, self.bias, self.log, dropout, options)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, dropout={self.dropout}, log={self.log}"
