"""Direct preference optimisation, with no model's logits in memory.

    python examples/dpo.py --steps 10

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse as sf

MODEL = "openai-community/gpt2"
PAIRS = [
    {"prompt": "When does the ferry leave?", "chosen": " At six.", "rejected": " Ask elsewhere."},
    {"prompt": "May I bring a bicycle?", "chosen": " Yes, it travels free.", "rejected": " No."},
]
BETA = 0.1


def padded(tokenizer: Any, pairs: list[dict[str, str]]) -> tuple[Tensor, Tensor]:
    """Tokens and labels, with all chosen answers before all rejected ones."""
    tokens, labels = [], []
    for kind in ("chosen", "rejected"):
        for pair in pairs:
            prompt = tokenizer.encode(pair["prompt"])
            answer = tokenizer.encode(pair[kind] + tokenizer.eos_token)
            tokens.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
    return pad_sequence(tokens, True), pad_sequence(labels, True, -100)


def answer_logprobs(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    """Padding on the right needs no mask in a causal model, since no token of text sees it."""
    hidden = model.base_model(tokens, use_cache=False).last_hidden_state
    head = model.get_output_embeddings()
    return sf.linear_token_logprobs(hidden[:, :-1], head.weight, labels[:, 1:], head.bias).sum(-1)


def dpo_loss(logprobs: Tensor, of_reference: Tensor) -> Tensor:
    chosen, rejected = (logprobs - of_reference).chunk(2)
    return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    # Without dropout, which would set the model apart from its own reference.
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(arguments.device).eval()
    sf.transformers.patch(model, loss=False)
    batch = [each.to(model.device) for each in padded(AutoTokenizer.from_pretrained(MODEL), PAIRS)]
    with torch.no_grad():
        of_reference = answer_logprobs(model, *batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(arguments.steps):
        loss = dpo_loss(answer_logprobs(model, *batch), of_reference)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:4} {loss.item():9.5f}")


if __name__ == "__main__":
    main()
