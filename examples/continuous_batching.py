"""Serves GPT-2 by continuous batching: pages, prefill in chunks, and one draw for all requests.

    python examples/continuous_batching.py "The ferry left the harbour" "In the beginning"

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse as sf

MODEL = "distilbert/distilgpt2"
PAGE_SIZE = 16


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and then what has been drawn.
    length: int  # At which it ends.
    temperature: float = 0.0
    seed: int = 0
    cached: int = 0  # Tokens whose keys and values are in its pages.
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model: Any, pages: int = 64, step_tokens: int = 32) -> None:
        config = model.config
        self.model, self.step_tokens = model, step_tokens
        self.free = list(range(pages))
        shape = (config.n_layer, 2, pages, PAGE_SIZE, config.n_head, config.n_embd // config.n_head)
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)

    def serve(self, requests: list[Request]) -> None:
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            # A request joins as soon as there are pages for all of it.
            while waiting and (need := -(-waiting[0].length // PAGE_SIZE)) <= len(self.free):
                running.append(waiting.popleft())
                running[-1].pages = [self.free.pop() for _ in range(need)]
            if not running:
                raise ValueError(f"a request of {waiting[0].length} tokens does not fit the cache")
            self.step(running)
            for request in [each for each in running if len(each.tokens) >= each.length]:
                running.remove(request)
                self.free += request.pages

    @torch.no_grad()
    def step(self, running: list[Request]) -> None:
        """Requests that decode come first, and chunks of the prompts fill the rest of the step."""
        batch, counts = [], list[int]()
        for request in sorted(running, key=lambda each: len(each.tokens) - each.cached):
            if count := min(len(request.tokens) - request.cached, self.step_tokens - sum(counts)):
                batch.append(request)
                counts.append(count)

        last = self.forward(batch, counts)
        drawn = sf.linear_sample(
            last,
            self.model.lm_head.weight,
            temperature=[each.temperature for each in batch],
            seed=[each.seed for each in batch],
            position=[len(each.tokens) for each in batch],
        )
        for request, count, token in zip(batch, counts, drawn.tokens.tolist(), strict=True):
            request.cached += count
            if request.cached == len(request.tokens):  # Otherwise its prompt goes on.
                request.tokens.append(token)

    def forward(self, batch: list[Request], counts: list[int]) -> Tensor:
        """The hidden state of each request's last token in this step."""
        gpt, pairs = self.model.transformer, list(zip(batch, counts, strict=True))
        new = [(each, each.cached + i) for each, count in pairs for i in range(count)]
        rows = [(each.tokens[i], i, each.pages[i // PAGE_SIZE]) for each, i in new]
        tokens, positions, pages = self.tensor(rows).T
        most = max(len(each.pages) for each in batch)
        table = self.tensor([each.pages + [-1] * (most - len(each.pages)) for each in batch])
        lengths = self.tensor([each.cached + count for each, count in pairs])
        offsets = self.tensor([0, *itertools.accumulate(counts)])

        x = gpt.wte(tokens) + gpt.wpe(positions)
        for block, (k_pages, v_pages) in zip(gpt.h, self.cache, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(len(x), 3, *k_pages.shape[2:]).unbind(1)
            k_pages[pages, positions % PAGE_SIZE] = k
            v_pages[pages, positions % PAGE_SIZE] = v
            out = sf.attention(
                q.transpose(0, 1),
                k_pages.transpose(1, 2),
                v_pages.transpose(1, 2),
                cu_seqlens=offsets,
                page_table=table,
                key_lengths=lengths,
                causal="lower_right",
            )
            x = x + block.attn.c_proj(out.transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        last: Tensor = gpt.ln_f(x[offsets[1:] - 1])
        return last

    def tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, device=self.cache.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--temperature", type=float, default=0.8)
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompts = [tokenizer.encode(each) or [tokenizer.bos_token_id] for each in given.prompts]
    requests = [
        Request(tokens, len(tokens) + given.new_tokens, given.temperature, seed)
        for seed, tokens in enumerate(prompts)
    ]
    Engine(model.to("cuda" if torch.cuda.is_available() else "cpu")).serve(requests)
    for request in requests:
        print(repr(tokenizer.decode(request.tokens)))


if __name__ == "__main__":
    main()
