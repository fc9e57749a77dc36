"""What a model's output layer was asked for, so that its result can be made later."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from softfuse.transformers._require import require
from softfuse.transformers._settings import Settings

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class ForwardPass:
    """One call of a patched model, with labels."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.calls: list[HeadCall] = []
        self.has_ended = False
        self.has_loss = False  # One of ours, which honours the settings.
        self.why_logits: str | None = None

    def loss_options(self, label_smoothing: float = 0.0) -> dict[str, Any]:
        self.has_loss = True
        smoothing = self.settings.label_smoothing or label_smoothing
        return {"label_smoothing": smoothing, "z_loss": self.settings.z_loss}

    def note_logits(self, why: str) -> None:
        if not self.has_ended and self.why_logits is None:
            self.why_logits = why

    def end(self) -> None:
        """From now on the operands may change. The calls refer to this, so it lets them go."""
        calls, self.calls, self.has_ended = self.calls, [], True
        for call in calls:
            call.checksums = [_checksum(each) for each in call.operands]


class HeadCall:
    """A sum of linear layers. `operands` has each one's input and weight, and then any bias."""

    def __init__(self, during: ForwardPass, operands: list[Tensor], frozen: int = 0) -> None:
        x, weight, *_ = operands
        self.during, self.operands = during, operands
        self.frozen = frozen  # So many first columns of the joined weight need no gradient.
        self.shape = (*x.shape[:-1], weight.shape[0])
        self.device = x.device
        self.is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        is_cast = self.is_autocast and x.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
        self.records_gradients = torch.is_grad_enabled()
        self.is_compiled = torch.compiler.is_compiling()
        self.checksums: list[Tensor] | None = None
        self.is_bypassed = False  # By a loss, whose gradient goes straight to the operands.
        during.calls.append(self)

    def plus(self, operands: list[Tensor]) -> "HeadCall":
        """With another layer, as LoRA has, or with only a bias."""
        (layers, bias), (more, more_bias) = _split(self.operands), _split(operands)
        bias = [bias[0] + more_bias[0]] if bias and more_bias else bias + more_bias
        weights = layers[1::2]
        is_frozen = len(more) > 0 and not any(each.requires_grad for each in weights)
        frozen = sum([each.shape[1] for each in weights]) if is_frozen else self.frozen
        return HeadCall(self.during, layers + more + bias, frozen)

    def times(self, factor: float) -> list[Tensor]:
        """The operands of a multiple."""
        return [each if place % 2 else factor * each for place, each in enumerate(self.operands)]

    def joined(self, operands: list[Tensor]) -> list[Tensor]:
        """Those of one layer with the features of all."""
        layers, bias = _split(operands)
        if len(layers) == 2:
            return operands
        halves = layers[::2], layers[1::2]
        return [torch.cat([each.to(self.dtype) for each in half], -1) for half in halves] + bias

    def without_operands(self) -> "HeadCall":
        spent = copy.copy(self)
        spent.operands, spent.checksums = [], None
        return spent

    def run(self, operands: list[Tensor]) -> Tensor:
        if self.checksums is not None:
            for operand, checksum in zip(self.operands, self.checksums, strict=True):
                require(
                    _is_unchanged(operand, checksum),
                    RuntimeError,
                    "softfuse: these logits are made at their first use, but the output layer's "
                    "weights or input have changed since the forward pass; use them before the "
                    "optimizer's step, or use patch(model, loss=False)",
                )
        with torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):
            return nn.functional.linear(*[each.to(self.dtype) for each in self.joined(operands)])


def _split(operands: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The layers' operands, and the bias if there is one."""
    count = len(operands) // 2 * 2
    return operands[:count], operands[count:]


def _checksum(operand: Tensor) -> Tensor:
    """Version counters miss fused optimizers and writes to `.data`.

    Integers give the same sum in any order. Scaling a row by 2 can leave that sum as it was, but
    not the row's first entry.
    """
    bits = operand.detach().view(_INTEGERS[operand.dtype.itemsize])
    rows = bits.unsqueeze(-1) if bits.ndim == 1 else bits
    return torch.stack((rows.sum(-1, dtype=rows.dtype), rows[..., 0]))


def _is_unchanged(operand: Tensor, checksum: Tensor) -> Tensor:
    # FSDP frees a parameter's memory and leaves its shape.
    is_freed = (
        not torch.compiler.is_compiling()
        and operand.untyped_storage().nbytes() == 0 < operand.numel()
    )
    if is_freed or (now := _checksum(operand)).shape != checksum.shape:
        return torch.tensor(False)
    return (now == checksum).all()
