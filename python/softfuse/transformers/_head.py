"""Stands in for a model's output layer during one forward pass, so that its logits are lazy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from softfuse.transformers._head_call import ForwardPass, HeadCall
from softfuse.transformers._lazy import can_be_lazy
from softfuse.transformers._logits import Logits

_FSDP = "torch.distributed.fsdp._fully_shard."
# These run their own `forward` on the lazy results of the layers in them, which they only call.
_WRAPPERS = ("peft.tuners.lora.layer.Linear", "peft.utils.other.ModulesToSaveWrapper")


def obstacle(model: PreTrainedModel) -> str | None:
    """Why the output layer has to run when it is called."""
    if not can_be_lazy():
        return "it is exported, traced, in forward mode or under torch.func"
    if getattr(model, "_is_replica", False):
        return "nn.DataParallel gathers them"
    head = model.get_output_embeddings()
    if (other := _other_than_linear(head)) is not None:
        return f"its output layer is of type {other}, not nn.Linear"
    if len(nn.modules.module._global_forward_hooks) > 0:
        return "a hook watches every module"
    for layer in head.modules():
        if "forward" in vars(layer) or not all(_is_of_fsdp(hook) for hook in _hooks(layer)):
            return "its output layer has hooks"
        if _is_linear(layer) and not (_is_plain(layer.weight) or _is_sharded(layer)):
            return f"its output layer's weight is of type {type(layer.weight).__name__}"
    return None


def paths_to(layer: object, model: nn.Module) -> list[str]:
    return [path for path, each in model.named_modules(remove_duplicate=False) if each is layer]


def with_lazy_logits(
    model: PreTrainedModel, forward: Callable[[], Any], during: ForwardPass, paths: list[str]
) -> Any:
    """Nothing stays on the output layer, so the model may get a new one at any time.

    `paths` remembers where the model has it, since the search would show in a small model's step.
    """
    head = model.get_output_embeddings()
    classes = max([0] + [layer.out_features for layer in head.modules() if _is_linear(layer)])
    places = _places(model, paths)
    if not places or any(layer is not head for _, _, layer in places):
        paths[:] = paths_to(head, model)
        places = _places(model, paths)
    inner_paths = [path for path, _ in head.named_modules(remove_duplicate=False) if path]
    places += _places(head, inner_paths)
    hooked = [inner for layer in head.modules() if _hooks(layer) for inner in layer.modules()]
    for siblings, name, layer in places:
        is_wide = _is_linear(layer) and layer.out_features == classes
        if is_wide or len(_hooks(layer)) > 0:
            is_freed = _is_sharded(layer) and not any(each is layer for each in hooked)
            siblings[name] = _StandIn(layer, is_wide, is_freed, during)
    try:
        return forward()
    finally:
        for siblings, name, layer in places:
            siblings[name] = layer


class _StandIn:
    """For a layer that makes logits, or one that FSDP gathers and that may hold such layers."""

    def __init__(self, layer: Any, is_wide: bool, is_freed: bool, during: ForwardPass) -> None:
        self.layer, self.is_wide, self.during = layer, is_wide, during
        self.is_freed = is_freed  # By the FSDP group of a module around the output layer.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(_hooks(self.layer)) == 0:
            return self._forward(*arguments, **keywords)
        result, frozen = self._through_hooks(*arguments, **keywords)
        return result if frozen is None else Logits.of(HeadCall(self.during, result, frozen))

    def _forward(self, *arguments: Any, **keywords: Any) -> Any:
        layer = self.layer
        if not (self.is_wide and len(arguments) == 1 and _is_plain(layer.weight)):
            return type(layer).forward(layer, *arguments, **keywords)
        weights = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        if self.is_freed:
            weights = [each.clone() for each in weights]
        return Logits.of(HeadCall(self.during, [arguments[0], *weights]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _through_hooks(self, *arguments: Any, **keywords: Any) -> tuple[Any, int | None]:
        """FSDP may free the weights after the call, and expects a gradient at what it returns.

        So in place of logits, the layer returns copies of their operands.
        """
        frozen = None

        def forward(*arguments: Any, **keywords: Any) -> Any:
            nonlocal frozen
            result = self._forward(*arguments, **keywords)
            if not isinstance(result, Logits):
                return result
            if not result.is_just_the_layer():
                return result.make()
            frozen = result.call.frozen
            return [each.clone() for each in result.call.operands]

        earlier = list(self.during.calls)  # Those in between are steps that nobody can keep.
        vars(self.layer)["forward"] = forward
        try:
            return self.layer(*arguments, **keywords), frozen
        finally:
            del self.layer.forward
            self.during.calls = earlier


def _places(within: nn.Module, paths: list[str]) -> list[tuple[dict[str, Any], str, Any]]:
    """For each path, the dictionary that has its module, its name there, and the module or None."""
    places = []
    for path in paths:
        layer: Any = within
        for name in path.split("."):
            siblings = {} if layer is None else layer._modules
            layer = siblings.get(name)
        places.append((siblings, name, layer))
    return places


def _hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [
        *layer._forward_pre_hooks.values(),
        *layer._forward_hooks.values(),
        *layer._backward_pre_hooks.values(),
        *layer._backward_hooks.values(),
    ]


def _is_linear(layer: nn.Module) -> bool:
    return type(layer).forward is nn.Linear.forward


def _is_plain(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Tensor)


def _other_than_linear(layer: Any) -> str | None:
    """The name of the type, if the layer is not an nn.Linear within wrappers that are known."""
    if isinstance(layer, nn.Module) and _is_linear(layer):
        return None
    kind = next(each for each in type(layer).__mro__ if not each.__name__.startswith("FSDP"))
    own = f"{kind.__module__}.{kind.__name__}"
    if own not in _WRAPPERS:
        return own
    return _other_than_linear(layer.base_layer if own == _WRAPPERS[0] else layer.original_module)


def _is_of_fsdp(hook: Callable[..., Any]) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_FSDP)


def _is_sharded(layer: nn.Module) -> bool:
    return getattr(layer, "_is_fsdp_managed_module", False)
