"""The trial of attention from shuffled pages. The peers read the same keys from a dense cache."""

import torch
from torch import Tensor

from softfuse.bench.torch_trials import TorchTrial
from softfuse.bench.workloads import Call, Workload, as_tensor


class PagedTrial(TorchTrial):
    def __init__(self, work: Workload) -> None:
        self.stored = getattr(torch, work.case.cache or work.case.dtype)
        for _, *cache in work.inputs:  # The peers get the numbers that the pages can hold.
            for each in map(as_tensor, cache):
                each.copy_(each.to(self.stored))
        super().__init__(work)

    def softfuse(self) -> Call:
        (sequences, *_, keys), size = self.case.shape, self.case.page_size or 1
        order = torch.randperm(sequences * keys // size, device=self.x.device)
        table = order.argsort().int().view(sequences, -1)
        options = {"page_table": table, "key_lengths": table.new_full((sequences,), keys)}
        invariant = self.case.batch_invariant

        def in_pages(dense: Tensor) -> Tensor:
            """Stored as (pages, page size, key heads, size), as serving engines do."""
            pages = dense.transpose(1, 2).reshape(-1, size, *dense.shape[1::2])[order]
            return pages.to(self.stored).transpose(1, 2)

        pools = {id(k): (in_pages(k), in_pages(v)) for _, k, v in self.work.inputs}
        call = super().softfuse()
        return lambda q, k, _: call(q, *pools[id(k)], batch_invariant=invariant, **options)
