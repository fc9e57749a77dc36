"""The trial of attention from shuffled pages. The peers read the same keys from a dense cache."""

import torch
from torch import Tensor

from softfuse.bench.torch_trials import TorchTrial
from softfuse.bench.workloads import Call


class PagedTrial(TorchTrial):
    def softfuse(self) -> Call:
        (sequences, *_, keys), size = self.case.shape, self.case.page_size or 1
        order = torch.randperm(sequences * keys // size, device=self.x.device)
        table = order.argsort().int().view(sequences, -1)
        lengths = table.new_full((sequences,), keys)

        def in_pages(dense: Tensor) -> Tensor:
            """Stored as (pages, page size, key heads, size), as serving engines do."""
            return (
                dense.transpose(1, 2).reshape(-1, size, *dense.shape[1::2])[order].transpose(1, 2)
            )

        pools = {id(k): (in_pages(k), in_pages(v)) for _, k, v in self.work.inputs}
        call = super().softfuse()
        return lambda q, k, _: call(q, *pools[id(k)], page_table=table, key_lengths=lengths)
