"""Saves GPT-2's logits, attention and output layer for a paragraph, and runs softfuse on them.

    python examples/gpt2.py DIRECTORY
    softfuse run softmax DIRECTORY/logits.npy -o probabilities.npy
    softfuse run softmax_matmul DIRECTORY/attention_{scores,values}.npy -o attended.npy
    softfuse run linear_softmax_topk DIRECTORY/head_{input,weight}.npy -k 5 -o best.npz

It needs PyTorch and Transformers, and downloads the model on its first run.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import softfuse as sf

MODEL = "openai-community/gpt2"
TEXT = (
    "The ferry left the harbour an hour before dawn, carrying mail, timber and eleven passengers. "
    "By the time the sun rose, the mainland was a grey line, and the gulls had turned back. "
    "The captain poured himself some coffee, checked the chart, and looked out of the"
)


@torch.no_grad()
def run_model(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[np.ndarray, ...]:
    """The logits, final hidden states, and attention scores, values and probabilities."""
    config = model.config
    head_size = config.n_embd // config.n_head
    future = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)
    scores, values = [], []

    def keep_operands(_: torch.nn.Module, __: object, projections: torch.Tensor) -> None:
        q, k, v = projections[0].view(len(tokens), 3, config.n_head, head_size).permute(1, 2, 0, 3)
        scores.append((q @ k.mT / head_size**0.5).masked_fill(future, -torch.inf))
        values.append(v)

    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(keep_operands)
    output = model(tokens[None], output_attentions=True, output_hidden_states=True)
    return (
        output.logits[0].numpy(),
        output.hidden_states[-1][0].numpy(),
        torch.stack(scores).numpy(),
        torch.stack(values).numpy(),
        torch.cat(output.attentions).numpy(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path, help="for five .npy files, of 170 MB in all")
    directory = parser.parse_args().directory
    directory.mkdir(parents=True, exist_ok=True)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()
    tokens = torch.tensor(tokenizer.encode(TEXT))
    logits, hidden, scores, values, attention = run_model(model, tokens)
    weight = model.lm_head.weight.detach().numpy()
    np.save(directory / "logits.npy", logits)
    np.save(directory / "attention_scores.npy", scores)
    np.save(directory / "attention_values.npy", values)
    np.save(directory / "head_input.npy", hidden)
    np.save(directory / "head_weight.npy", weight)

    print(f"logits {logits.shape}, attention scores {scores.shape} and values {values.shape}")
    surprise = -sf.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:].numpy()]
    print(f"perplexity: {np.exp(surprise.mean()):.1f}")
    for probability, token in zip(*sf.linear_softmax_topk(hidden[-1], weight, 3), strict=True):
        print(f"next: {tokenizer.decode(token)!r} {probability:.1%}")
    attended = attention @ values
    error = np.linalg.norm(sf.softmax_matmul(scores, values) - attended) / np.linalg.norm(attended)
    print(f"relative difference from the model's attention times its values: {error:.1e}")
    difference = np.abs(sf.softmax(scores) - attention).max()
    print(f"largest difference from the model's attention: {difference:.1e}")


if __name__ == "__main__":
    main()
