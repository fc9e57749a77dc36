"""What ranks tell each other."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch import distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"


def require_member(operation: str, group: Group) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            f"{operation}: there is no process group; "
            "expected a call of torch.distributed.init_process_group first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError(f"{operation}: this rank is not in group; expected a member")


def locate(operation: str, like: Tensor, rows: int, length: int, group: Group) -> list[int]:
    """Where this rank's `length` classes start, and how many all ranks have."""
    own = torch.tensor([rows, length], device=like.device)
    sizes = own.new_empty(dist.get_world_size(group), 2)
    dist.all_gather(list(sizes), own, group)
    counts, lengths = sizes.T.tolist()
    if len(set(counts)) > 1:
        raise ValueError(f"{operation}: the ranks have {counts} rows; expected the same on each")
    return [sum(lengths[: dist.get_rank(group)]), sum(lengths)]


def merge_rows(own: Tensor, merge: Callable[[Tensor, Tensor], None], group: Group) -> Tensor:
    """Merges each row's numbers, along the last axis of `own`, with those of all other ranks.

    Each rank merges a share of the rows, and tells the others. So the bytes do not grow with the
    group, and all ranks get the same bits. `merge(merged, parts)` has ranks along its first axis.
    """
    ranks, width = dist.get_world_size(group), own.shape[-1]
    rows = own.numel() // width
    if rows == 0:
        return own
    share = -(-rows // ranks)
    padded = torch.nn.functional.pad(own.view(rows, width), (0, 0, 0, share * ranks - rows))
    parts = torch.empty_like(padded)
    dist.all_to_all_single(parts, padded, group=group)
    merged = own.new_empty(share, width)
    merge(merged, parts.view(ranks, share, width))
    dist.all_gather(list(padded.view(ranks, share, width)), merged, group)
    return padded[:rows].view(own.shape)


def add_up(terms: Tensor, group: Group) -> Tensor:
    """In place."""
    if terms.numel() > 0:
        dist.all_reduce(terms, group=group)
    return terms
