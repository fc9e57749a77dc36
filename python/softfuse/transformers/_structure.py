"""Turns the masks that Transformers builds from known parts into attention's own options.

A causal band, a window and padding then take no array of queries × keys, and the kernels skip what
they hide.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from softfuse._ops.steps import Rows
from softfuse.transformers._require import can_read


class Structure(NamedTuple):
    """What a mask hides, as score options."""

    causal: Any = False
    window: tuple[int, int] | None = None
    lengths: Tensor | None = None
    mask: Tensor | None = None

    def to(self, device: torch.device) -> "Structure":
        lengths, mask = [None if each is None else each.to(device) for each in self[2:]]
        return Structure(self.causal, self.window, lengths, mask)

    def as_additive(self, zeros: Tensor) -> Tensor:
        """With the lowest number for what is hidden, as eager attention has."""
        causal, window, lengths, mask = self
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
    **_: Any,
) -> Structure | None:
    """With the arguments of Transformers' mask interface. None if it has a part of another kind."""
    band = _band(mask_function, local_size)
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
        return Structure(causal, window)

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


def _band(
    function: Callable[..., Any], size: int | None
) -> tuple[bool, tuple[int, int] | None] | None:
    """Whether it is causal, and its window."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    if type(size) is not int or size < 1 or torch.compiler.is_compiling():
        return None
    if _are_alike(function, masking_utils.sliding_window_causal_mask_function(size)):
        return True, (size - 1, 0)
    if _are_alike(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return False, (size, size)
    return None


def _are_alike(given: Any, known: Any) -> bool:
    """Whether two closures have the same code, and have closed over the same things."""
    if isinstance(known, FunctionType):
        if not (isinstance(given, FunctionType) and given.__code__ is known.__code__):
            return False
        given, known = [
            tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (given, known)
        ]
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_are_alike, given, known))
    return bool(given == known)
