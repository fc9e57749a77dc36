"""The masks of the implementation "softfuse". To a model they are those of "eager".

SDPA's are None both where nothing is hidden and where later keys are, and the layer must guess.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from softfuse.transformers._lazy import Lazy, can_be_lazy, placeholder
from softfuse.transformers._structure import Structure, structure_of


class Mask(Lazy):
    """An additive mask `(batch, 1, queries, keys)`, made only if the model computes with it."""

    structure: Structure
    may_be_packed: bool  # It is causal, and has several queries.
    has_cached_keys: bool
    is_text: Tensor | None  # The caller's mask of padding, (batch, tokens).
    has_served: bool
    # What a layer has found out about documents, and from which tensor, for the other layers.
    packing: tuple[Tensor | None, Structure] | None

    @staticmethod
    def of(
        blank: Tensor, structure: Structure, may_be_packed: bool, is_text: Tensor | None
    ) -> "Mask":
        mask = blank.as_subclass(Mask)
        mask.structure, mask.may_be_packed, mask.is_text = structure, may_be_packed, is_text
        mask.has_cached_keys = blank.shape[-1] > blank.shape[-2]
        mask.made, mask.has_served, mask.packing = None, False, None
        return mask

    def make(self, use: str = "") -> Tensor:
        if self.made is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.made = self.structure.as_additive(zeros)
        return self.made

    def defer(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """What checkpointing, `generate`, FSDP and a `device_map` do to a layer's arguments."""
        if function in (Tensor.detach, Tensor.contiguous):
            return self
        if function is not Tensor.to:
            return None
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if like.dtype == self.dtype and like.device == self.device:
            return self
        if not like.is_floating_point():
            return None
        blank = placeholder(self.shape, like.dtype, like.device)
        return Mask.of(blank, self.structure.to(like.device), self.may_be_packed, self.is_text)

    def for_attention(self) -> Structure:
        """Checkpointing must get the same answer twice. So the tensor counts if it was made before
        the first layer, as to offload a copy, and later only if the model writes to it.
        """
        is_compiling = torch.compiler.is_compiling()
        made = self.made
        if made is not None and (
            is_compiling or not self.has_served or made.is_inference() or made._version > 0
        ):
            return Structure(mask=made)
        if not is_compiling:
            self.has_served = True
        return self.structure


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any] = causal_mask_function,
    allow_is_causal_skip: bool = True,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Tensor | None:
    """For `AttentionMaskInterface`. None always means that nothing is hidden."""
    others |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    others |= {"mask_function": mask_function, "device": device}
    if not can_be_lazy():
        return eager_mask(dtype=dtype, **others)
    # Transformers allows that skip for a window or a chunk only if it is causal and no more.
    is_local = allow_is_causal_skip and others.get("local_size") is not None
    is_causal = mask_function is causal_mask_function or is_local
    is_causal = is_causal and not others.get("allow_is_bidirectional_skip")
    structure = structure_of(**others) if q_length > 1 else None
    if structure is None:
        visible = sdpa_mask(allow_is_causal_skip=is_causal and allow_is_causal_skip, **others)
        is_skipped = is_causal and visible is None
        if is_skipped and q_length == 1:  # It is the last, and sees every key.
            return None
        structure = Structure("upper_left" if is_skipped else False, mask=visible)
    may_skip = others.get("allow_is_bidirectional_skip")
    if may_skip and not structure.causal and all(each is None for each in structure[1:]):
        return None
    blank = placeholder((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
    is_text = others.get("attention_mask")
    is_whole = 1 < q_length == kv_length and (is_text is None or is_text.shape[-1] == q_length)
    return Mask.of(blank, structure, is_causal and (is_whole or 1 < q_length < kv_length), is_text)
