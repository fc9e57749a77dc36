"""Times a training step of a Llama-style model on a GPU, with SDPA and then patched.

    python examples/train_llama.py

It needs PyTorch and Transformers, and about 60 GiB of GPU memory for the unpatched model.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import softfuse as sf

CONFIG = LlamaConfig(
    hidden_size=2048,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    intermediate_size=8192,
    vocab_size=128_256,
    tie_word_embeddings=True,
    use_cache=False,
)
ROUNDS = 5


def step(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> tuple[float, float, float]:
    """Its loss, its seconds, and the peak of all memory in GiB."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    start = time.perf_counter()
    loss = model(**batch).loss
    loss.backward()
    torch.cuda.synchronize()
    return loss.item(), time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--padded", action="store_true", help="texts of half to all that length")
    parser.add_argument("--ignored", type=float, default=0.0, help="the share of prompt tokens")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            CONFIG, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
        tokens = torch.randint(CONFIG.vocab_size, (arguments.batch, arguments.tokens))
        batch = {"input_ids": tokens, "labels": tokens}
        if arguments.padded:
            lengths = torch.linspace(0.5, 1, arguments.batch)[:, None] * arguments.tokens
            is_text = torch.arange(arguments.tokens) < lengths
            batch |= {"attention_mask": is_text, "labels": tokens.where(is_text, -100)}
        is_answer = torch.arange(arguments.tokens) >= arguments.ignored * arguments.tokens
        batch["labels"] = batch["labels"].where(is_answer, -100)

    # They take turns, and the first round warms up.
    changes = sf.transformers.unpatch, sf.transformers.patch
    rounds = [[step(change(model), batch) for change in changes] for _ in range(1 + ROUNDS)]
    medians = [
        list(map(statistics.median, zip(*steps, strict=True)))
        for steps in zip(*rounds[1:], strict=True)
    ]
    for name, (loss, seconds, peak) in zip(("SDPA", "patched"), medians, strict=True):
        print(f"{name:8} loss {loss:.4f}, {seconds * 1000:.1f} ms, {peak:.2f} GiB")
    (_, slow, large), (_, fast, small) = medians
    print(f"{slow / fast:.3f} times as fast, in {small / large:.3f} of the memory")


if __name__ == "__main__":
    main()
