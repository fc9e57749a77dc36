"""Fine-tunes GPT-2 for some steps through the fused loss, beside a copy on the unfused one.

    python examples/finetune_gpt2.py --steps 10

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse as sf

MODEL = "openai-community/gpt2"
LINES = [
    "The ferry leaves the north quay at six, and calls at the lighthouse if the tide allows.",
    "Bicycles travel free, but must be lashed to the rail.",
    "In fog the crossing takes an hour longer, and the galley serves soup.",
    "The last boat back waits for the evening train.",
]


def fused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return sf.linear_cross_entropy(hidden, weight, target)


def unfused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = (hidden @ weight.T).float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def train(
    model: torch.nn.Module, loss_of: Callable[..., Tensor], tokens: Tensor, is_text: Tensor
) -> Iterator[float]:
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    target = tokens.where(is_text, -100)
    while True:
        hidden = model.transformer(tokens).last_hidden_state
        # Each position predicts the next token. The head's weight is also the embedding's.
        loss = loss_of(hidden[:, :-1], model.lm_head.weight, target[:, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(LINES, padding=True, return_tensors="pt").to(arguments.device)
    # Without dropout, so that the two runs can be compared.
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(arguments.device).eval()
    runs = [
        train(copy.deepcopy(model), loss_of, batch.input_ids, batch.attention_mask.bool())
        for loss_of in (fused, unfused)
    ]
    print("step     fused   unfused")
    for step, ours, theirs in zip(range(arguments.steps), *runs, strict=False):
        print(f"{step:4} {ours:9.5f} {theirs:9.5f}")


if __name__ == "__main__":
    main()
