"""What ranks tell each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch import distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"

_STRIPE_BYTES = 32 << 20


class Exchange:
    """For one call and its backward pass."""

    def __init__(self, operation: str, group: Group, device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(
                f"{operation}: there is no process group; "
                "expected a call of torch.distributed.init_process_group first"
            )
        if dist.get_rank(group) < 0:
            raise ValueError(f"{operation}: this rank is not in group; expected a member")
        self._operation, self._group, self._device = operation, group, device
        self.rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        self._has_waited = False

    def locate(self, shared: int, length: int, of_what: str = "rows") -> list[int]:
        """Where this rank's slice starts, and the length of all. Ranks must agree on `shared`."""
        own = torch.tensor([shared, length], device=self._device)
        sizes = own.new_empty(self._ranks, 2)
        dist.all_gather(list(sizes), own, self._group)
        counts, lengths = sizes.T.tolist()
        self._has_waited = True
        if len(set(counts)) > 1:
            raise ValueError(
                f"{self._operation}: the ranks have {counts} {of_what}; expected the same on each"
            )
        return [sum(lengths[: self.rank]), sum(lengths)]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises one rank's refusal on all of them, unless the call is not to wait for the host."""
        if not self._has_waited:
            yield
            return
        own = None
        try:
            yield
        except (TypeError, ValueError, IndexError) as refusal:
            own = type(refusal), str(refusal)
        if self.add_up(torch.tensor([float(own is not None)], device=self._device)).item():
            refusals: list[Any] = [None] * self._ranks
            dist.all_gather_object(refusals, own, self._group)
            # Of those that name a least max_workspace, this is the one that serves every rank.
            kind, message = max(filter(None, refusals), key=lambda each: (len(each[1]), each[1]))
            raise kind(message)

    def merge_rows(self, own: Tensor, merge: Callable[[Tensor, Tensor], None]) -> Tensor:
        """Merges each row's numbers, along the last axis of `own`, with those of all other ranks.

        Each rank merges a share of the rows, and tells the others. So the bytes do not grow with
        the group, and all get the same bits. `merge(merged, parts)` has ranks along a first axis.
        """
        ranks, width = self._ranks, own.shape[-1]
        rows = own.numel() // width
        if rows == 0:
            return own
        share = -(-rows // ranks)
        padded = torch.nn.functional.pad(own.view(rows, width), (0, 0, 0, share * ranks - rows))
        parts = torch.empty_like(padded)
        dist.all_to_all_single(parts, padded, group=self._group)
        merged = own.new_empty(share, width)
        merge(merged, parts.view(ranks, share, width))
        dist.all_gather(list(padded.view(ranks, share, width)), merged, self._group)
        return padded[:rows].view(own.shape)

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's array, stacked before its last axis."""
        parts = own.new_empty(self._ranks, *own.shape)
        dist.all_gather(list(parts), own.contiguous(), self._group)
        return parts.movedim(0, -2)

    def add_up(self, terms: Tensor, max_workspace: int | None = None) -> Tensor:
        """In place, if contiguous. 16-bit terms are added in float32, stripe by stripe."""
        if terms.numel() == 0:
            return terms
        if terms.itemsize > 2:
            dist.all_reduce(terms, group=self._group)
            return terms
        stripe_bytes = min(_STRIPE_BYTES, (max_workspace or 4 * _STRIPE_BYTES) // 4)
        for stripe in terms.view(-1).split(max(stripe_bytes // 4, 1)):
            stripe.copy_(self.add_up(stripe.float()))
        return terms
