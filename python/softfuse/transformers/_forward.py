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

from softfuse.transformers import _head, _loss
from softfuse.transformers._head_call import ForwardPass
from softfuse.transformers._lazy import is_exporting
from softfuse.transformers._loss import CausalLoss
from softfuse.transformers._report import say_once
from softfuse.transformers._settings import Settings

_SKIPS_HEAD = "its forward pass does not call the output layer"
_UNTRIED = "only in calls with labels, and there has been none"


@dataclass
class _Fusion:
    settings: Settings
    former_loss: Callable[..., Any] | None
    head_paths: list[str]
    has_run: bool = False  # With labels.
    why_unfused: str | None = None  # In the last such call.


def install(model: PreTrainedModel, settings: Settings) -> None:
    paths = _head.paths_to(model.get_output_embeddings(), model)
    vars(model)["_softfuse_loss"] = _Fusion(settings, vars(model).get("_loss_function"), paths)
    if _loss.is_causal(model):
        model.loss_function = CausalLoss(ForwardPass(settings))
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
    if isinstance(vars(model).get("_loss_function"), CausalLoss):
        del model._loss_function
        if fusion.former_loss is not None:
            model.loss_function = fusion.former_loss
    model.__class__ = vars(type(model)).get("_softfuse_base", type(model))


def describe(model: PreTrainedModel) -> str:
    """Whether the loss is fused, and with which terms."""
    fusion: _Fusion | None = vars(model).get("_softfuse_loss")
    if fusion is None:
        return f"not fused, since {_loss.refusal(model) or 'patch was not asked for it'}"
    why = _loss.refusal(model) or _head.obstacle(model) or fusion.why_unfused
    state = f"not fused, since {why}" if why else "fused" if fusion.has_run else f"fused {_UNTRIED}"
    return "; ".join([state, *fusion.settings.terms()])


def _fused(method: Callable[..., Any]) -> Callable[..., Any]:
    """It keeps the signature, in which Trainer and `generate` look for arguments."""
    names = list(inspect.signature(method).parameters)[1:]
    place = names.index("labels") if "labels" in names else len(names)

    @functools.wraps(method)
    def forward(self: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        fusion = getattr(self, "_softfuse_loss", None)
        if fusion is None or labels is None:
            return method(self, *arguments, **keywords)
        return _with_labels(self, lambda: method(self, *arguments, **keywords), fusion)

    vars(forward)["_softfuse_fused"] = True
    return forward


def _with_labels(model: PreTrainedModel, forward: Callable[[], Any], fusion: _Fusion) -> Any:
    during, usual = ForwardPass(fusion.settings), vars(model).get("_loss_function")
    why = _loss.refusal(model) or _head.obstacle(model)
    # A model may have a `loss_function` and not call it, which only a fresh one can tell.
    is_watched = fusion.settings.changes_the_loss and isinstance(usual, CausalLoss)
    if is_watched:
        model._loss_function = CausalLoss(during)
    try:
        output = (
            forward() if why else _head.with_lazy_logits(model, forward, during, fusion.head_paths)
        )
        if not why and len(during.calls) == 0:
            why = _SKIPS_HEAD
        during.end()
    finally:
        during.calls = []
        if is_watched:
            model._loss_function = usual
    why = why or during.why_logits
    if fusion.settings.changes_the_loss and not during.has_loss:
        raise RuntimeError(
            f"softfuse: {type(model).__name__} has computed a loss of its own, without "
            f"label_smoothing and z_loss{f', since {why}' if why else ''}; patch it without them"
        )
    # A trainer with a chunked head of its own skips the layer, and makes no logits either.
    if why and (why != _SKIPS_HEAD or getattr(output, "logits", None) is not None):
        say_once(type(model).__name__, why)
    if not is_exporting():
        fusion.has_run, fusion.why_unfused = True, why
    return output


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
