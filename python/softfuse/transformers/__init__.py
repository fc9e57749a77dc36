"""softfuse's attention and fused loss in a model of Hugging Face Transformers."""

import warnings
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from softfuse._arguments import wrong_type
from softfuse._types import byte_count
from softfuse.transformers import _forward, _implementation, _loss

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=nn.Module)

_FORMER_ATTENTION = "_softfuse_attention"


def patch(
    model: Model, *, attention: bool = True, loss: bool = True, max_workspace: int | None = None
) -> Model:
    """Changes the model in place, and returns it. A warning names what cannot be served.

    Args:
        model: A `PreTrainedModel`, or a module around one, such as PEFT's.
        attention: Use `softfuse.attention`.
        loss: Fuse a causal language model's output layer and loss. With labels in training
            mode, its `logits` are then made only if they are used.
        max_workspace: That of `softfuse.linear_cross_entropy`.
    """
    inner = _pretrained("patch", model)
    limit = None if max_workspace is None else byte_count("patch", "max_workspace", max_workspace)
    unpatch(inner)
    fuses_loss = loss and _loss.is_causal_language_model(inner)
    if fuses_loss:
        _forward.install(inner, limit)
    if attention and (reason := _implementation.refusal(inner)):
        outcome = "keeps its own attention" if fuses_loss else "is left as it is"
        warnings.warn(f"patch: the model {outcome}, since {reason}", stacklevel=2)
    elif attention:
        vars(inner)[_FORMER_ATTENTION] = _implementation.install(inner)
    elif loss and not fuses_loss:
        reason = f"{type(inner).__name__} does not have a causal language model's loss"
        warnings.warn(f"patch: the model is left as it is, since {reason}", stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, if there is one, and returns the model."""
    inner = _pretrained("unpatch", model)
    _implementation.uninstall(vars(inner).pop(_FORMER_ATTENTION, []))
    _forward.uninstall(inner)
    return model


def _pretrained(operation: str, model: object) -> PreTrainedModel:
    """The outermost."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise wrong_type(operation, "model", model, "a PreTrainedModel, or a module around one")
