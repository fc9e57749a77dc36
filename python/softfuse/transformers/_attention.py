"""The attention function of the implementation "softfuse"."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import softfuse as sf
from softfuse.transformers import _batching, _packing, _sdpa
from softfuse.transformers._masks import Mask
from softfuse.transformers._structure import Structure

# Models hand their keywords down to attention. These have no bearing on its result.
_HARMLESS = frozenset(
    (
        # The mask says it already, or it is a hint for FlashAttention's kernels.
        *("sliding_window", "max_length_q", "max_length_k", "deterministic"),
        # For the loss.
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
        # For the outputs.
        *("return_dict", "use_cache", "output_hidden_states", "output_router_logits"),
        # For other layers.
        *("input_ids", "token_type_ids", "mm_token_type_ids", "cache_position", "seq_idx"),
        # For the steps that turn images into tokens.
        *("pixel_values", "pixel_values_videos", "image_sizes", "interpolate_pos_encoding"),
        *("grid_thw", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
        *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
    )
)
_KNOWN_IN_A_BATCH = _HARMLESS | _batching.KEYWORDS


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`. Every argument is honoured, known to be harmless, or refused."""
    is_batched = "write_index" in others
    known = _KNOWN_IN_A_BATCH if is_batched else _HARMLESS
    for name, given in others.items():
        if given is not None and name not in known:
            raise TypeError(
                f"softfuse: {type(module).__name__} got the argument {name!r}, whose effect on "
                "attention is unknown; leave it out, or use patch(model, attention=False)"
            )
    if output_attentions:
        warnings.warn("softfuse never stores attention weights; unpatch() for those", stacklevel=2)
    sinks = sinks if s_aux is None else s_aux
    if is_batched:
        if indices is not None or position_bias is not None:
            raise TypeError(
                f"softfuse: {type(module).__name__} has a bias or picks its keys, which "
                "generate_batch cannot serve; use generate, or unpatch the model"
            )
        operands, cuts = (query, key, value), (cu_seq_lens_q, cu_seq_lens_k)
        scores = {"scale": scaling, "softcap": softcap, "sinks": sinks}
        return _batching.attend(module, operands, cuts, others, **scores), None

    if attention_mask is None:
        extras = (softcap, sinks, position_bias, indices, cu_seq_lens_q, cu_seq_lens_k)
        if _sdpa.is_decoding(query) and not module.training and all(e is None for e in extras):
            scale = query.shape[-1] ** -0.5 if scaling is None else scaling
            return sf.attention(query, key, value, scale=scale).transpose(1, 2), None
        _refuse_a_guess(module, query, is_causal)
    shared = attention_mask if isinstance(attention_mask, Mask) else None
    structure = Structure(mask=attention_mask) if shared is None else shared.for_attention()
    batch, _, length, _ = query.shape

    own = structure
    find: Callable[[], Tensor | None]
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        find = partial(_packing.from_offsets, module, query, key, cu_seq_lens_q, cu_seq_lens_k)
        structure = _packed(shared, own, cu_seq_lens_q, find, query, key)
    elif shared is not None and shared.may_be_packed and position_ids is not None:
        find = partial(_packing.from_positions, query, position_ids, shared.is_text)
        if shared.has_cached_keys:
            find = partial(_packing.refuse_beside_a_cache, position_ids)
        structure = _packed(shared, own, position_ids, find, query, key)
    if indices is not None:
        if structure.offsets is not own.offsets or structure.mask is not own.mask:
            _packing.require_known(
                *[each.without_offsets(batch, length).mask for each in (own, structure)]
            )
        structure = structure.with_mask(_selected(indices, key.shape[-2]))
    structure = structure.with_mask(position_bias).for_one_row(batch, length)
    causal, window, lengths, mask, offsets = structure
    dropout = dropout if module.training else 0.0

    is_plain = (
        softcap is None and sinks is None and _sdpa.is_equivalent(structure, query, key, value)
    )
    if is_plain and _sdpa.is_faster(query, key.shape[-2], bool(causal), dropout):
        out = _sdpa.attention(query, key, value, causal, scaling, dropout)
        return out.transpose(1, 2).contiguous(), None

    if offsets is not None and batch > 1:
        query, key, value = [_packing.in_one_row(each) for each in (query, key, value)]
        if mask is not None:
            mask = mask.expand(batch, 1, 1, length).reshape(1, 1, 1, -1)
        if sinks is not None and sinks.ndim > 1:
            sinks = _packing.in_one_row(sinks.expand(batch, query.shape[1], length, 1))
    options: dict[str, Any] = {
        "mask": mask,
        "causal": causal,
        "window": window,
        "lengths": lengths,
        "cu_seqlens": offsets,
        "softcap": softcap,
        "scale": scaling,
        "dropout": dropout,
    }
    out = _attend_with_sinks(query, key, value, sinks, options).transpose(1, 2).contiguous()
    return out.view(batch, length, *out.shape[2:]), None


def _refuse_a_guess(module: nn.Module, query: Tensor, is_causal: bool | None) -> None:
    """Without a mask, SDPA would hide later keys from such a layer, and eager attention not."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if is_causal and query.shape[-2] > 1:
        raise ValueError(
            f"softfuse: {type(module).__name__} has is_causal=True but got no mask; "
            "expected one from create_causal_mask, or is_causal=False"
        )


def _packed(
    shared: Mask | None,
    own: Structure,
    source: Tensor | None,
    find: Callable[[], Tensor | None],
    query: Tensor,
    key: Tensor,
) -> Structure:
    """The layers that share a mask find its documents once, and wait for the device once."""
    if torch.compiler.is_compiling() or (shared is not None and own is not shared.structure):
        shared = None
    if shared is not None and shared.packing is not None and shared.packing[0] is source:
        return shared.packing[1]
    offsets, (batch, _, length, _) = find(), query.shape
    packed = own
    if offsets is not None and length == key.shape[-2]:
        packed = own.packed(offsets, batch, length)
    if shared is not None:
        shared.packing = source, packed
    return packed


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The keys that sparse attention has picked for each query. Other numbers are padding."""
    slots = indices.long().where((indices >= 0) & (indices < keys), keys)
    picked = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool)
    picked = picked.scatter(-1, slots, True)[..., :keys]
    return picked.unsqueeze(1) if picked.ndim == 3 else picked


def _attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if sinks is None or sinks.ndim == 1:
        out: Tensor = sf.attention(query, key, value, sinks=sinks, **options)
        return out
    # A sink for each query, (batch, heads, queries, 1), takes its share of the row afterwards.
    out, state = sf.attention(query, key, value, return_state=True, **options)
    logsumexp = state.max + state.sum.clamp_min(torch.finfo(state.sum.dtype).tiny).log()
    return (out * torch.sigmoid(logsumexp.unsqueeze(-1) - sinks)).to(out.dtype)
