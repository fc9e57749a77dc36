"""Gives a model the `forward` that fuses its loss.

That is a method of a subclass. On the instance it would refer to its model, which would then be
freed late, and be run by its own copies and replicas. Hooks would not do: PEFT calls `forward`.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from transformers import PreTrainedModel

from softfuse.transformers._loss import causal_loss, with_lazy_logits


@dataclass
class _Fusion:
    max_workspace: int | None
    former_loss: Callable[..., Any] | None


def install(model: PreTrainedModel, max_workspace: int | None) -> None:
    vars(model)["_softfuse_loss"] = _Fusion(max_workspace, vars(model).get("_loss_function"))
    model.loss_function = causal_loss
    if not hasattr(model, "_softfuse_base"):
        model.__class__ = _fused_class(type(model))  # type: ignore[arg-type]
    # Accelerate's wrapper hides the class's method, and calls the one that it has found.
    wrapper = vars(model).get("forward")
    if isinstance(wrapper, MethodType) and not _is_fused(inspect.unwrap(wrapper, stop=_is_fused)):
        vars(model)["forward"] = MethodType(_fused(wrapper.__func__), wrapper.__self__)


def uninstall(model: PreTrainedModel) -> None:
    """Whatever has wrapped or subclassed ours since stays, and ours then only passes calls on."""
    fusion = vars(model).pop("_softfuse_loss", None)
    if fusion is None:
        return
    if vars(model).get("_loss_function") is causal_loss:
        del model._loss_function
        if fusion.former_loss is not None:
            model.loss_function = fusion.former_loss
    model.__class__ = vars(type(model)).get("_softfuse_base", type(model))


def _fused(method: Callable[..., Any]) -> Callable[..., Any]:
    """It keeps the signature, in which Trainer and `generate` look for arguments."""
    names = list(inspect.signature(method).parameters)[1:]
    place = names.index("labels") if "labels" in names else len(names)

    @functools.wraps(method)
    def forward(self: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        fusion = getattr(self, "_softfuse_loss", None)
        if fusion is None or labels is None or not self.training:
            return method(self, *arguments, **keywords)
        return with_lazy_logits(
            self, lambda: method(self, *arguments, **keywords), fusion.max_workspace
        )

    vars(forward)["_softfuse_fused"] = True
    return forward


def _is_fused(method: Callable[..., Any]) -> bool:
    return hasattr(method, "_softfuse_fused")


@functools.cache
def _fused_class(base: Any) -> Any:
    """It has its base's name and module, by which Transformers saves a model and looks it up."""
    members = {
        "forward": _fused(base.forward),
        "_softfuse_base": base,
        "__reduce_ex__": lambda self, protocol: (_blank, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    return type(base.__name__, (base,), members)


def _blank(base: type) -> Any:
    """For pickles and copies. Looking the class up by name would find its base."""
    return object.__new__(_fused_class(base))
