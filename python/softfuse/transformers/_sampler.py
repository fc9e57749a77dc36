"""Lets `generate` draw its tokens with softfuse."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

import softfuse as sf


class Sampler(LogitsProcessor):
    """Draws each token, and leaves it as the only finite score. Put it last among the processors.

    It takes the keywords of `softfuse.sample` that choose a token, and advances `position` with
    each one. To repeat a text, make a new sampler.

    Example:
        `model.generate(ids, do_sample=False, logits_processor=[Sampler(top_p=0.9, seed=0)])`
    """

    def __init__(self, *, position: Any = 0, **options: Any) -> None:
        if "logprobs" in options:
            raise TypeError("Sampler: got logprobs; expected output_logits=True in generate")
        self.position, self.options = position, options

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if isinstance(self.position, Sequence):
            self.position = torch.tensor(self.position, device=scores.device)
        tokens = sf.sample(scores, position=self.position, **self.options).tokens
        self.position = self.position + 1
        torch._assert_async(
            (tokens >= 0).all(), "softfuse: a row of scores has a NaN, +inf or nothing to draw"
        )
        return torch.full_like(scores, -math.inf).scatter_(-1, tokens.unsqueeze(-1), 0)
