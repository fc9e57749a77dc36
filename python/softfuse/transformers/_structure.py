"""Turns the masks that Transformers builds from known parts into attention's own options.

A causal band, a window, padding and packing then take no array of queries × keys, and the kernels
skip what they hide.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from softfuse._steps import Rows
from softfuse.transformers import _packing
from softfuse.transformers._require import can_read

_COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


class Structure(NamedTuple):
    """What a mask hides, as attention's options."""

    causal: Any = False
    window: tuple[int, int] | None = None
    lengths: Tensor | None = None
    mask: Tensor | None = None
    offsets: Tensor | None = None  # Of packed documents: see _packing.py.

    def to(self, device: torch.device) -> "Structure":
        arrays = [None if each is None else each.to(device) for each in self[2:]]
        return Structure(self.causal, self.window, *arrays)

    def with_mask(self, mask: Tensor | None) -> "Structure":
        """Each mask is boolean or additive."""
        own = self.mask
        if mask is None:
            return self
        if own is None:
            both = mask
        elif own.dtype == torch.bool:
            both = own & mask if mask.dtype == torch.bool else mask.where(own, -math.inf)
        else:
            both = own.where(mask, -math.inf) if mask.dtype == torch.bool else own + mask
        return Structure(self.causal, self.window, self.lengths, both, self.offsets)

    def packed(self, offsets: Tensor, batch: int, length: int) -> "Structure":
        both = _packing.joined(self.offsets, offsets)
        # Beside offsets, lengths would count within each document.
        keys = torch.arange(length, device=offsets.device)
        is_text = None if self.lengths is None else keys < self.lengths.unsqueeze(-1)
        packed = Structure(self.causal, self.window, None, self.mask, both).with_mask(is_text)
        return packed.for_one_row(batch, length)

    def for_one_row(self, batch: int, length: int) -> "Structure":
        """Offsets put all rows end to end, which a mask of queries × keys cannot follow."""
        if batch == 1 or self.mask is None or self.mask.shape[1:-1] == (1, 1):
            return self
        return self.without_offsets(batch, length)

    def without_offsets(self, batch: int, length: int) -> "Structure":
        if self.offsets is None:
            return self
        same = _packing.as_mask(self.offsets, batch, length)
        return Structure(self.causal, self.window, self.lengths, self.mask).with_mask(same)

    def as_additive(self, zeros: Tensor) -> Tensor:
        """With the lowest number for what is hidden, as eager attention has."""
        causal, window, lengths, mask, _ = self.without_offsets(len(zeros), zeros.shape[-1])
        keep = Rows(zeros, causal=causal, window=window, lengths=lengths, mask=mask).keep
        return zeros if keep is None else zeros.where(keep, torch.finfo(zeros.dtype).min)


def structure_of(
    mask_function: Callable[..., Any],
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Structure | None:
    """With the arguments of Transformers' mask interface. None if it has a part of another kind."""
    # A model's own parts need vmap, and their documents may lie in any order.
    may_be_packed = attention_mask is None and q_length == kv_length and not use_vmap
    function, documents = _unpacked(mask_function) if may_be_packed else (mask_function, None)
    band = _band(function, local_size)
    if band is None or isinstance(q_offset, Tensor) or isinstance(kv_offset, Tensor):
        return None
    is_causal, window = band
    diagonal = q_offset - kv_offset
    causal: bool | str = False
    if is_causal and diagonal == 0:
        causal = "upper_left"
    elif is_causal and diagonal == kv_length - q_length:
        causal = "lower_right"
    elif is_causal or (window is not None and (diagonal != 0 or q_length != kv_length)):
        return None
    if window is not None and max(q_length, kv_length) <= window[0]:
        window = None  # It hides nothing, and some models count on getting no mask then.
    if attention_mask is None:
        offsets = None if documents is None else _packing.from_documents(documents)
        return Structure(causal, window, offsets=offsets)

    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    assert padded is not None
    is_text = padded[:, None, None, kv_offset : kv_offset + kv_length].bool()
    if can_read(is_text):  # One wait for the whole model.
        lengths = is_text.sum(-1)
        is_prefix = is_text == (torch.arange(kv_length, device=is_text.device) < lengths[..., None])
        is_unpadded, ends_in_padding = torch.stack([is_text.all(), is_prefix.all()]).tolist()
        if is_unpadded:
            return Structure(causal, window)
        if ends_in_padding and causal != "lower_right":  # Lengths would move that diagonal.
            return Structure(causal, window, lengths)
    return Structure(causal, window, mask=is_text)


def _unpacked(function: Callable[..., Any]) -> tuple[Callable[..., Any], Tensor | None]:
    """The function within a document, and each token's document if it has several."""
    parts = _closure(function, masking_utils.and_masks())
    if parts is None or len(parts[0]) != 2:
        return function, None
    within, same = parts[0]
    nothing: Any = None
    documents = _closure(same, masking_utils.packed_sequence_mask_function(nothing))
    if documents is None:
        return function, None
    # Positions rise by 1 within a document, so a band is the same by them as by tokens.
    remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
    remapped = None if remap is None else _closure(within, remap(nothing, nothing))
    return within if remapped is None else remapped[0], documents[0]


def _band(
    function: Callable[..., Any], size: int | None
) -> tuple[bool, tuple[int, int] | None] | None:
    """Whether it is causal, and its window."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    if type(size) is not int or size < 1:
        return None
    if _are_alike(function, masking_utils.sliding_window_causal_mask_function(size)):
        return True, (size - 1, 0)
    if _are_alike(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return False, (size, size)
    return None


def _are_alike(given: Any, known: Any) -> bool:
    """Whether two closures have the same code, and have closed over the same things."""
    if isinstance(known, FunctionType):
        given = _closure(given, known)
        return given is not None and _are_alike(given, _closure(known, known))
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_are_alike, given, known))
    return bool(given == known)


def _closure(function: Any, like: Any) -> tuple[Any, ...] | None:
    """What a function has closed over, if it has the code of another."""
    if torch.compiler.is_compiling() and not _COMPILER_READS_CLOSURES:
        return None
    if not (isinstance(function, FunctionType) and function.__code__ is like.__code__):
        return None
    return tuple([cell.cell_contents for cell in function.__closure__ or ()])
