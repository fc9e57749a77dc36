"""softfuse's attention, fused loss and sampling in a model of Hugging Face Transformers."""

import warnings
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from softfuse._arguments import wrong_type
from softfuse.transformers import _forward, _implementation, _loss, _settings
from softfuse.transformers._sampler import Sampler

__all__ = ["Sampler", "explain", "patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

_FORMER_ATTENTION = "_softfuse_attention"


def patch(
    model: Model,
    *,
    attention: bool = True,
    loss: bool = True,
    max_workspace: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Model:
    """Changes the model in place, and returns it. A warning names what cannot be served.

    A second call replaces the first, with all its settings.

    Args:
        model: A `PreTrainedModel`, or a module around one, such as PEFT's.
        attention: Use `softfuse.attention`, or SDPA where that is faster for the same result.
        loss: Fuse a language model's output layer and loss. In a call with labels, its `logits`
            are then made only if they are used.
        max_workspace: That of `softfuse.linear_cross_entropy`.
        label_smoothing: That of `softfuse.cross_entropy`, in training and in evaluation.
        z_loss: Likewise.
    """
    inner = _pretrained("patch", model)
    settings = _settings.checked(max_workspace, label_smoothing, z_loss)
    no_loss = _loss.refusal(inner) if loss else "loss is False"
    fuses_loss = no_loss is None
    if settings.changes_the_loss and no_loss:
        raise ValueError(f"patch: label_smoothing and z_loss need softfuse's loss, but {no_loss}")
    unpatch(inner)
    if fuses_loss:
        _forward.install(inner, settings)
    if attention and (reason := _implementation.refusal(inner)):
        outcome = "keeps its own attention" if fuses_loss else "is left as it is"
        warnings.warn(f"patch: the model {outcome}, since {reason}", stacklevel=2)
    elif attention:
        vars(inner)[_FORMER_ATTENTION] = _implementation.install(inner)
    elif loss and not fuses_loss:
        warnings.warn(f"patch: the model is left as it is, since {no_loss}", stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if there is one, and returns the model."""
    inner = _pretrained("unpatch", model)
    _implementation.uninstall(vars(inner).pop(_FORMER_ATTENTION, []))
    _forward.uninstall(inner)
    return model


def explain(model: nn.Module) -> str:
    """A line each for the attention and the loss: whether it is fused, and if not, why.

    The loss's line is that of the last call with labels.
    """
    inner = _pretrained("explain", model)
    why = _implementation.why_not_fused(inner)
    attention = f"not fused, since {why}" if why else "fused"
    return f"attention: {attention}\nloss: {_forward.describe(inner)}"


def _pretrained(operation: str, model: object) -> PreTrainedModel:
    """The outermost."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise wrong_type(operation, "model", model, "a PreTrainedModel, or a module around one")
