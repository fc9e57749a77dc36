"""PyTorch's fused attention kernels, as functions of q, k and v."""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from softfuse._steps import capped, in_band
from softfuse.bench.score_options import ScoreOptions
from softfuse.bench.workloads import Call

MOST_STORED_SCORES = 2**31
_BACKENDS = {"sdpa": None, "flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def function_of(name: str, score: ScoreOptions) -> Call | None:
    others = {"flex": _flex, "varlen": _varlen}
    if name not in (*others, *_BACKENDS):
        return None
    fused = others[name](score) if name in others else _sdpa(score, _BACKENDS[name])
    if fused is None:
        return None
    case = score.case
    is_grouped = case.key_heads is not None and case.key_heads < case.shape[-3]
    fused = functools.partial(fused, scale=score.scale, enable_gqa=is_grouped)

    def on_four_axes(*operands: Tensor) -> Any:
        """The kernels take no other number."""
        shaped = (each.reshape(-1, *(1, *each.shape)[-3:]) for each in operands)
        return fused(*shaped).reshape(operands[0].shape)

    return fused if len(case.shape) == 4 else on_four_axes


def _sdpa(score: ScoreOptions, backend: SDPBackend | None) -> Call | None:
    case, mask, q = score.case, score.mask, score.like
    is_causal = case.causal and mask is None and not case.window
    needs_mask = mask is not None or case.causal != is_causal
    # On the CPU, flash is its own choice. On a GPU, that takes no mask.
    is_served = q.is_cuda and not (needs_mask and backend == SDPBackend.FLASH_ATTENTION)
    if case.softcap or not (backend is None or (is_served and q.itemsize == 2)):
        return None
    if case.causal != is_causal:
        mask = score.additive_mask(np.arange(math.prod(case.mask_shape[:-1])))
    if mask is not None and case.mask == "bias":
        mask = mask.view(1, -1, *case.shape[-2:])

    def call(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, mask, case.dropout, is_causal, **options)

    return call


def _flex(score: ScoreOptions) -> Call | None:
    """Its block mask is made once, outside the timing."""
    case, device = score.case, score.like.device
    mask: Any = score.mask
    if case.dropout or not score.like.is_cuda:
        return None

    def score_mod(value: Tensor, batch: Any, head: Any, query: Tensor, key: Tensor) -> Any:
        value = capped(value, case.softcap)
        if case.mask == "bias" and mask.ndim == 3:
            return value + mask[head, query, key]
        return value + mask[query, key] if case.adds_mask else value

    def mask_mod(batch: Any, head: Any, query: Tensor, key: Tensor) -> Any:
        if score.pattern:
            return score.pattern.shows(query, key)
        if not case.causal:
            return mask[query, key]
        band = in_band(key, query, case.window, 0)
        return mask[query, key] & band if case.mask == "boolean" else band

    blocks = None
    if case.causal or (case.mask and not case.adds_mask):
        queries, keys = case.shape[-2:]
        if queries * keys > MOST_STORED_SCORES:
            return None
        blocks = create_block_mask(mask_mod, None, None, queries, keys, device=device)
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=score_mod, block_mask=blocks)


def _varlen(score: ScoreOptions) -> Call | None:
    """It is told the longest document, which softfuse is not."""
    case, offsets, like = score.case, score.offsets, score.like
    if offsets is None or case.dropout or case.softcap or not (like.is_cuda and like.itemsize == 2):
        return None
    from torch.nn.attention.varlen import varlen_attn

    longest = int(offsets.diff().max())

    def call(*operands: Tensor, scale: float, enable_gqa: bool) -> Any:
        q, k, v = (each.squeeze(0).transpose(0, 1) for each in operands)
        options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
        if enable_gqa:  # Older releases lack the keyword.
            options["enable_gqa"] = True
        out: Any = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
        return out.transpose(0, 1).unsqueeze(0)

    return call
