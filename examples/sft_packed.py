"""Supervised fine-tuning on packed documents, with the loss on the answers alone.

    python examples/sft_packed.py --steps 10

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import softfuse as sf

MODEL = "openai-community/gpt2"
EXAMPLES = [
    {"prompt": "When does the ferry leave?", "completion": " At six, from the north quay."},
    {"prompt": "May I bring a bicycle?", "completion": " Yes, and it travels free."},
    {"prompt": "What if there is fog?", "completion": " The crossing takes an hour longer."},
]


def packed(tokenizer: Any, examples: list[dict[str, str]]) -> dict[str, Any]:
    """One row with no padding. Its `position_ids` start again at each document."""
    documents = []
    for example in examples:
        prompt = tokenizer.encode(example["prompt"])
        answer = tokenizer.encode(example["completion"] + tokenizer.eos_token)
        documents.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return DataCollatorWithFlattening()(documents)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device).train()
    sf.transformers.patch(model)
    batch = packed(AutoTokenizer.from_pretrained(arguments.model), EXAMPLES)
    batch = {name: each.to(arguments.device) for name, each in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(arguments.steps):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:4} {loss.item():9.5f}")
    print(sf.transformers.explain(model))


if __name__ == "__main__":
    main()
