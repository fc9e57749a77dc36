"""Documents that are packed into one row, and must not see each other."""

import torch
from torch import Tensor, nn

from softfuse.transformers._require import can_read, require


def from_offsets(
    module: nn.Module, query: Tensor, key: Tensor, of_queries: Tensor | None, of_keys: Tensor | None
) -> Tensor:
    """Which keys share a query's document. The offsets count through the batch, row by row."""
    if of_queries is None or of_keys is None or of_queries.shape != of_keys.shape:
        raise ValueError("softfuse: expected both cu_seq_lens_q and cu_seq_lens_k, of one length")
    of_queries, of_keys = of_queries.to(query.device), of_keys.to(query.device)
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    fits = (of_queries[-1] == batch * queries) & (of_keys[-1] == batch * keys)
    same = _documents(of_queries, batch, queries).mT == _documents(of_keys, batch, keys)
    if not hasattr(getattr(module, "config", None), "vocab_size"):
        # Some models hand their text's offsets to the tower for images or sound too.
        return same | ~fits
    require(
        fits & (of_queries == of_keys).all(),
        ValueError,
        "softfuse: expected cu_seq_lens_q and cu_seq_lens_k to be equal and to end at the number "
        "of tokens, in self-attention without cached keys",
    )
    return same


def from_positions(query: Tensor, position_ids: Tensor) -> Tensor | None:
    """The same, where a document starts at each position 0. None if no row has two."""
    if position_ids.shape[1:] != (query.shape[-2],):  # An image's rows and columns, say.
        return None
    starts = position_ids.to(query.device) == 0
    if can_read(starts) and not starts[:, 1:].any():
        return None
    documents = starts.cumsum(-1)[:, None, None]
    return documents.mT == documents


def require_known(own: Tensor | None, packed: Tensor) -> None:
    """Sparse attention has picked its keys by the model's own mask, which must part documents."""
    require(
        (_visible(packed) == (True if own is None else _visible(own))).all(),
        ValueError,
        "softfuse: the model picked its indices across packed documents; pass use_cache=False, "
        "and position_ids that start again at each document",
    )


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min


def _documents(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, tokens, right=True).view(batch, 1, 1, length)
