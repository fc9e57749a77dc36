"""Trains a small model whose vocabulary is spread over the ranks, beside one that has it whole.

    torchrun --standalone --nproc-per-node 3 examples/sharded_head.py

It uses NCCL if there is a GPU for each rank, and otherwise gloo on the CPU.
"""

import copy
import os

import torch
from torch import distributed as dist

import softfuse as sf
import softfuse.distributed  # Before the group exists, or PyTorch would never free that.

TOKENS, FEATURES, CLASSES, STEPS = 256, 64, 5003, 10


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    # The same seed gives every rank the same body and the same batch.
    torch.manual_seed(0)
    body = torch.nn.Linear(FEATURES, FEATURES).to(device)
    inputs = torch.randn(TOKENS, FEATURES).to(device)
    target = torch.randint(CLASSES, (TOKENS,)).to(device)
    head = (torch.randn(CLASSES, FEATURES) / FEATURES**0.5).to(device)

    slices = head.tensor_split(dist.get_world_size())
    own = slices[dist.get_rank()].clone().requires_grad_()
    # Optional: ranks that are told where their slices lie need not ask each other.
    piece = sum(map(len, slices[: dist.get_rank()])), CLASSES

    whole_body, whole_head = copy.deepcopy(body), head.requires_grad_()
    parameters = [*body.parameters(), own, *whole_body.parameters(), whole_head]
    optimiser = torch.optim.SGD(parameters, lr=5.0)
    for step in range(STEPS):
        # The gradient of the body's output is whole on every rank, so the bodies stay the same.
        loss = sf.distributed.linear_cross_entropy(body(inputs), own, target, piece=piece)
        unsharded = torch.nn.functional.cross_entropy(whole_body(inputs) @ whole_head.T, target)
        (loss + unsharded).backward()
        optimiser.step()
        optimiser.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: sharded {loss.item():.5f}, unsharded {unsharded.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
