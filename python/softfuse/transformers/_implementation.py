"""Registers the implementation "softfuse", and decides which models may have it."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from softfuse.transformers import _batching
from softfuse.transformers._attention import attend
from softfuse.transformers._masks import create_mask

NAME = "softfuse"

# What no flag of a model tells, by the start of its type. The architecture sweep finds these.
_KNOWN_REFUSALS = {
    "kyutai_speech_to_text": "may make no causal mask, and leave that to SDPA",
    "minimax_m3_vl": "selects blocks of keys, which softfuse does not take",
    "moshi": "may make no causal mask, and leave that to SDPA",
    "nemotron_asr_streaming": "is right only with SDPA's boolean masks",
    "phi4_multimodal": "has bidirectional layers that call themselves causal",
}


def refusal(model: PreTrainedModel) -> str | None:
    """Why `attend` would not stand in for the model's own attention."""
    return next(filter(None, map(_refusal_of_part, _parts(model))), None)


def why_not_fused(model: PreTrainedModel) -> str | None:
    if not any(_imports_the_interface(type(part)) for part in _parts(model)):
        return refusal(model) or f"{type(model).__name__} has none to replace"
    if model.config._attn_implementation == NAME:
        return None
    return refusal(model) or "patch was not asked for it"


def install(model: PreTrainedModel) -> list[tuple[Any, str | None]]:
    """Returns each config with its former implementation."""
    configs = {id(each): each for part in _parts(model) for each in _nested(part.config)}
    former = [(config, config._attn_implementation) for config in configs.values()]
    for part in _parts(model):  # Some releases skip a part with a copy of the config, as T5's.
        part.set_attn_implementation(NAME)
    return former


def uninstall(former: list[tuple[Any, str | None]]) -> None:
    for config, implementation in former:
        if config._attn_implementation == NAME:
            config._attn_implementation_internal = implementation


def _refusal_of_part(part: PreTrainedModel) -> str | None:
    name = type(part).__name__
    if not part._can_set_attn_implementation():
        return f"{name} does not take its attention from AttentionInterface"
    # Either promises that every step of the attention is among the function's arguments.
    if _imports_the_interface(type(part)) and not (part._supports_sdpa or part._supports_flex_attn):
        return f"{name} supports neither SDPA nor FlexAttention, and so may have steps of its own"
    for model_type, reason in _KNOWN_REFUSALS.items():
        if part.config.model_type.startswith(model_type):
            return f"{name} {reason}"
    return None


def _imports_the_interface(model_class: type) -> bool:
    """A part without attention, such as an image decoder, has no reason to support SDPA."""
    return any(
        hasattr(sys.modules.get(each.__module__), "ALL_ATTENTION_FUNCTIONS")
        for each in model_class.__mro__
        if each is not PreTrainedModel and issubclass(each, PreTrainedModel)
    )


def _parts(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _nested(inner)


_check_implementation = PreTrainedModel.get_correct_attn_implementation


@functools.wraps(_check_implementation)
def _check(self: PreTrainedModel, requested_attention: str | None, *rest: Any, **more: Any) -> str:
    if requested_attention == NAME and (reason := _refusal_of_part(self)):
        raise ValueError(
            f'attn_implementation="{NAME}" is refused, since {reason}; '
            "load the model without it, and softfuse.transformers.patch still fuses the loss"
        )
    return _check_implementation(self, requested_attention, *rest, **more)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, create_mask)
_batching.admit(NAME)
# Every part of a model asks this as it is built. Transformers has no hook for a check of ours.
PreTrainedModel.get_correct_attn_implementation = _check  # type: ignore[method-assign]
