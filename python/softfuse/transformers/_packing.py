"""Documents that are packed into one row, and must not see each other.

Their offsets count through the batch, row by row. Each row starts a document, and some are empty.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from softfuse.transformers._require import can_read, require

# What each tensor of offsets has passed its check with, so that only the first layer waits for it.
_CHECKED = WeakIdKeyDictionary()


def from_offsets(
    module: nn.Module, query: Tensor, key: Tensor, of_queries: Tensor | None, of_keys: Tensor | None
) -> Tensor:
    """From `cu_seq_lens_q` and `cu_seq_lens_k`."""
    if not (
        isinstance(of_queries, Tensor)
        and isinstance(of_keys, Tensor)
        and of_queries.ndim == 1
        and of_queries.shape == of_keys.shape
    ):
        raise ValueError(
            "softfuse: expected both cu_seq_lens_q and cu_seq_lens_k, as 1-D tensors of one length"
        )
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    # Some models hand their text's offsets to the tower for images or sound too.
    is_text = hasattr(getattr(module, "config", None), "vocab_size")
    _check_once(of_queries, of_keys, batch * queries, batch * keys, is_text)
    offsets = of_queries.to(query.device)
    if is_text and batch == 1:
        return offsets
    rows = torch.arange(batch + 1, device=query.device) * queries
    return joined(rows, offsets.where(offsets[-1] == batch * queries, 0))


def _check_once(
    of_queries: Tensor, of_keys: Tensor, queries: int, keys: int, is_text: bool
) -> None:
    facts = None
    if can_read(of_queries):
        versions = [each.is_inference() or each._version for each in (of_queries, of_keys)]
        facts = id(of_keys), versions, queries, keys, is_text
        if _CHECKED.get(of_queries) == facts:
            return
    fits = of_queries[-1] == queries
    is_sound = (of_queries == of_keys.to(of_queries.device)).all() & (queries == keys)
    is_sound = is_sound & (of_queries[0] == 0) & (of_queries.diff() >= 0).all()
    require(
        fits & is_sound if is_text else ~fits | is_sound,
        ValueError,
        "softfuse: expected cu_seq_lens_q and cu_seq_lens_k to be equal, to rise from 0 and to end "
        "at the number of tokens in the whole batch, with any trailing padding as one more "
        "document, in self-attention without cached keys",
    )
    if facts is not None:
        _CHECKED[of_queries] = facts


def from_positions(query: Tensor, position_ids: Tensor, is_text: Tensor | None) -> Tensor | None:
    """A document starts at each position 0 that is not padding. None if no row has two."""
    if position_ids.shape[1:] != (query.shape[-2],):  # An image's rows and columns, say.
        return None
    starts = position_ids.to(query.device) == 0
    if is_text is not None:
        is_text = is_text.to(query.device, torch.bool)
        starts = starts & is_text & (is_text.cumsum(-1) > 1)  # Padding on the left is no document.
    if can_read(starts) and not starts[:, 1:].any():
        return None
    return from_documents(starts.cumsum(-1).expand(query.shape[0], -1))


def refuse_beside_a_cache(position_ids: Tensor) -> None:
    """A document starts where positions fall to 0 and rise again. Padding's do not rise."""
    if position_ids.ndim == 2:
        before, own, after = position_ids[:, :-2], position_ids[:, 1:-1], position_ids[:, 2:]
        require(
            ~((before > 1) & (own == 0) & (after == 1)).any(),
            ValueError,
            "softfuse: position_ids start again at 0 beside cached keys or a static cache; "
            "expected packed documents in one call, without past_key_values",
        )


def from_documents(documents: Tensor) -> Tensor:
    """From each token's document, `(batch, tokens)`. To count them would take a wait for the
    device, so there is room for as many as there are tokens.
    """
    starts = torch.ones_like(documents, dtype=torch.bool)
    starts[:, 1:] = documents[:, 1:] != documents[:, :-1]
    counts = torch.arange(documents.numel() + 1, device=documents.device)
    return torch.searchsorted(starts.flatten().cumsum(0), counts, right=True)


def joined(first: Tensor | None, second: Tensor) -> Tensor:
    """A document ends where it does in either."""
    return second if first is None else torch.cat([first, second]).sort().values


def as_mask(offsets: Tensor, batch: int, length: int) -> Tensor:
    """Which keys share a query's document."""
    tokens = torch.arange(batch * length, dtype=offsets.dtype, device=offsets.device)
    documents = torch.searchsorted(offsets, tokens, right=True).view(batch, 1, 1, length)
    return documents.mT == documents


def in_one_row(array: Tensor) -> Tensor:
    """From `(batch, heads, tokens, size)`. It copies nothing if heads are stored inside tokens."""
    return array.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2)


def require_known(own: Tensor | None, packed: Tensor | None) -> None:
    """Sparse attention has picked its keys by the model's own mask, which must part documents."""
    require(
        (_visible(packed) == _visible(own)).all(),
        ValueError,
        "softfuse: the model picked its indices across packed documents; pass use_cache=False, "
        "and position_ids that start again at each document",
    )


def _visible(mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.tensor(True)
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
