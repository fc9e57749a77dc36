"""Distils GPT-2 into its first few layers, with neither model's logits in memory.

    python examples/distil.py --steps 10

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse as sf

MODEL = "openai-community/gpt2"
TEXTS = [
    "The ferry leaves at six, and bicycles travel free.",
    "In winter it runs only if the wind allows.",
]
STUDENT_LAYERS = 3
BETA = 0.5  # Jensen-Shannon. 0 is the forward KL, and 1 the reverse.


def padded(tokenizer: Any, texts: list[str]) -> tuple[Tensor, Tensor]:
    """Tokens, and which of them are text."""
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return batch.input_ids, batch.attention_mask.bool()


def student_of(teacher: Any) -> Any:
    student = copy.deepcopy(teacher)
    del student.transformer.h[STUDENT_LAYERS:]
    return student


def distillation_loss(student: Any, teacher: Any, tokens: Tensor, is_text: Tensor) -> Tensor:
    """Padding on the right needs no mask in a causal model, since no token of text sees it."""
    hidden = student.base_model(tokens, use_cache=False).last_hidden_state
    with torch.no_grad():
        of_teacher = teacher.base_model(tokens, use_cache=False).last_hidden_state
    head, teacher_head = (each.get_output_embeddings().weight for each in (student, teacher))
    return sf.linear_divergence(hidden, head, of_teacher, teacher_head, beta=BETA, counted=is_text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    teacher = AutoModelForCausalLM.from_pretrained(MODEL).to(arguments.device).eval()
    student = student_of(sf.transformers.patch(teacher, loss=False))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batch = [each.to(teacher.device) for each in padded(tokenizer, TEXTS)]
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True)
    for step in range(arguments.steps):
        loss = distillation_loss(student, teacher, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:4} {loss.item():9.5f}")


if __name__ == "__main__":
    main()
