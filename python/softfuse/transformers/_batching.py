"""Attention under `generate_batch`, over Transformers' own paged cache.

Transformers admits only its own implementations there, and has no hook for another. So three of its
decisions are wrapped, which all stay as they are for a model that is not patched.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching import (
    PagedAttentionCache,
    continuous_api,
    initialization,
)

import softfuse as sf

# What a step hands down to attention, beside the offsets.
KEYWORDS = frozenset(("read_index", "write_index", "block_table", "k_cache", "v_cache")) | {
    "logits_indices",
    "logits_processor_args",
}

# In older releases each implementation has a twin of its own, which updates the cache.
MODELS_UPDATE_THE_CACHE = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


def attend(
    module: nn.Module,
    operands: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Any, Any],
    step: dict[str, Any],
    **options: Any,
) -> Tensor:
    """Gives `(1, tokens, heads, size)`. There is no mask: every request is causal."""
    query, key, value = operands
    attention: Callable[..., Tensor] = sf.attention
    options |= {"causal": "lower_right", "window": _window(module)}
    if (table := step["block_table"]) is None:  # The cache has gathered each request's keys.
        out = attention(
            query, key, value, cu_seqlens=offsets[0], cu_seqlens_k=offsets[1], **options
        )
        return out.transpose(1, 2).contiguous()

    # Each request has one new token. One that only pads the batch has no keys.
    lengths, pools = offsets[1].diff(), (step["k_cache"], step["v_cache"])
    _store(pools, (key, value), table, lengths)
    k, v = (pool.transpose(1, 2) for pool in pools)
    out = attention(query.transpose(0, 2), k, v, page_table=table, key_lengths=lengths, **options)
    return out.permute(2, 0, 1, 3).contiguous()


def _store(
    pools: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], table: Tensor, lengths: Tensor
) -> None:
    """Padding writes zeros to the first slot, which Transformers keeps at zero."""
    size, last = pools[0].shape[1], (lengths - 1).clamp_min(0).long()
    is_padding = lengths == 0
    pages = table.gather(1, last[:, None] // size)[:, 0].masked_fill(is_padding, 0)
    for pool, each in zip(pools, new, strict=True):
        pool[pages, last % size] = each[0].transpose(0, 1).masked_fill(is_padding[:, None, None], 0)


def _window(module: Any) -> tuple[int, int] | None:
    config = module.config.get_text_config()
    return (config.sliding_window - 1, 0) if _slides(config, module.layer_idx) else None


def _slides(config: Any, layer: int) -> bool:
    if kinds := getattr(config, "layer_types", None):
        return bool(kinds[layer] == "sliding_attention")
    return getattr(config, "sliding_window", None) is not None


def admit(name: str) -> None:
    """Lets the implementation of that name serve continuous batching."""

    @_around(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn")
    def keep(switch: Any, manager: Any, model: Any, *rest: Any, **more: Any) -> None:
        if model.config._attn_implementation != name:
            switch(manager, model, *rest, **more)
        elif not MODELS_UPDATE_THE_CACHE:
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
            switch(manager, model, *rest, **more)
            manager._original_attn_impl = name

    if not MODELS_UPDATE_THE_CACHE:
        return

    @_around(initialization, "ensure_block_table_is_available")
    def read_pages(ensure: Any, config: Any, *rest: Any, **more: Any) -> None:
        kinds = set(vars(initialization)["group_layers_by_attn_type"](config))
        if config._attn_implementation != name or kinds != {"full_attention"}:
            ensure(config, *rest, **more)

    @_around(continuous_api, "resolve_continuous_batching_config")
    def capture(resolve: Any, config: Any, cb_config: Any, **more: Any) -> Any:
        """Graphs are off by default only where a mask would have to be padded."""
        is_open = cb_config.use_cuda_graph is None and more.get("device", _CPU).type == "cuda"
        if config._attn_implementation == name and is_open and not _compiles(config, cb_config):
            cb_config = copy.copy(cb_config)
            cb_config.use_cuda_graph = True
        return resolve(config=config, cb_config=cb_config, **more)


_CPU = torch.device("cpu")


def _compiles(config: Any, batching: Any) -> bool:
    asked = batching.varlen_compile_config, batching.decode_compile_config
    return any((*asked, batching.default_compile_level, getattr(config, "compile_config", None)))


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the original first."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(lambda *rest, **more: function(original, *rest, **more))
        setattr(owner, name, wrapper)

    return replace
