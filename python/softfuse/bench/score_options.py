"""A case's score options, in the forms that softfuse, its peers and the reference take."""

import math
from typing import Any

import torch
from torch import Tensor

from softfuse._steps import Rows, in_band
from softfuse.bench.cases import Case
from softfuse.bench.patterns import document_offsets
from softfuse.bench.trials import Indices


class ScoreOptions:
    def __init__(self, case: Case, like: Tensor) -> None:
        self.case, self.like = case, like
        self.scale = case.scale * (case.width**-0.5 if case.kind.is_attention else 1)
        self.mask, self.pattern, self.offsets = None, case.pattern, None
        if self.pattern:
            starts = torch.as_tensor(self.pattern.starts, dtype=torch.int32, device=like.device)
            tokens = torch.arange(case.length, device=like.device)
            self.pattern = self.pattern._replace(starts=starts)
            self.mask = self.pattern.shows(tokens[:, None], tokens)
        elif case.mask == "bias":
            self.mask = torch.randn(case.mask_shape, dtype=like.dtype, device=like.device)
        elif case.mask:
            values = torch.randn(case.shape[-2:], device=like.device)
            hides = values < -1
            hides[..., 0] = False
            if case.window:  # Every row sees something.
                hides.fill_diagonal_(False)
            added = values.masked_fill(hides, -math.inf).to(like.dtype)
            self.mask = ~hides if case.mask == "boolean" else added
        self.of_scores: dict[str, Any] = {
            "scale": self.scale,
            "softcap": case.softcap,
            "mask": self.mask,
            "causal": case.causal and "upper_left",
            "window": (case.window, 0) if case.causal and case.window else None,
        }
        if case.mask == "packed":
            self.offsets = torch.as_tensor(document_offsets(case.length), device=like.device)
            self.of_scores |= {"mask": None, "causal": True, "cu_seqlens": self.offsets}
        dropout = {"dropout": case.dropout} if case.dropout else {}
        self.keywords = self.of_scores | dropout if case.has_options else {}

    def additive_mask(self, rows: Indices) -> Tensor:
        case, device = self.case, self.like.device
        queries = torch.as_tensor(rows % math.prod(case.shape[-2:-1]), device=device)
        own = torch.as_tensor(rows % math.prod(case.mask_shape[:-1]), device=device)
        mask = None if self.mask is None else self.mask.view(-1, case.length)[own]
        zeros = self.like.new_zeros(len(rows), case.length)
        added: Tensor = Rows(zeros, mask=mask, style="usual").scores
        if not case.causal:
            return added
        keys = torch.arange(case.length, device=device)
        return added.where(in_band(keys, queries[:, None], case.window, 0), -math.inf)
