"""Dense operands of attention, and the same in pages. All that is unused there is poisoned."""

import itertools
import math

import torch

from softfuse._operator import OPERATORS
from unfused import assert_near, heads


def dense(device, dtype, lengths, queries=1, size=64, width=None, q_heads=4, key_heads=2):
    batch, keys = len(lengths), max(lengths)
    operands = heads(
        device, dtype, queries, keys, size, width, (batch, q_heads), (batch, key_heads)
    )
    return [each.detach() for each in operands]


def in_pages(k, v, lengths, page_size, first_seen=None):
    """The pools, and the keywords of a paged call. Keys before `first_seen` are poisoned too."""
    most = -(-k.shape[2] // page_size) + 1
    order = torch.randperm(len(k) * most, generator=torch.Generator().manual_seed(0))
    table = torch.tensor([-1, 2**31 - 1, len(order)]).repeat(len(order))[: len(order)]
    table, order = table.view(-1, most), order.view(-1, most)
    pools = [
        each.new_full((order.numel(), page_size, *each.shape[1::2]), math.nan) for each in (k, v)
    ]
    for i, length in enumerate(lengths):
        keys = torch.arange(first_seen(length) if first_seen else 0, length)
        table[i, keys // page_size] = pages = order[i, keys // page_size]
        for pool, each in zip(pools, (k, v), strict=True):
            pool[pages, keys % page_size] = each[i].transpose(0, 1)[keys]
    keywords = {"page_table": table.int(), "key_lengths": torch.tensor(lengths)}
    return [each.transpose(1, 2) for each in pools], {
        name: each.to(k.device) for name, each in keywords.items()
    }


def expected_of(q, k, v, lengths, **options):
    lengths = torch.tensor(lengths, device=q.device)[:, None, None]
    return OPERATORS["attention"].steps(
        q.double(), k.double(), v.double(), lengths=lengths, **options
    )


def packed(q, counts, before=0, after=0):
    """Each sequence's first queries between some padding, and their offsets."""
    padding = q.new_full((q.shape[1], before + after, q.shape[3]), math.nan)
    own = [each[:, :count] for each, count in zip(q, counts, strict=True)]
    offsets = torch.tensor([*itertools.accumulate(counts, initial=before)], device=q.device)
    return torch.cat([padding[:, :before], *own, padding[:, before:]], 1), offsets


def expected_apart(q, k, v, counts, lengths, **options):
    """Packed, from a call for each sequence."""
    pairs = enumerate(zip(counts, lengths, strict=True))
    own = [
        expected_of(q[i, None, :, :count], k[i, None], v[i, None], [length], **options)[0]
        for i, (count, length) in pairs
        if count
    ]
    return torch.cat(own, 1)


def assert_compiles_maps_and_decomposes(attend, arguments, expected):
    """After the arguments, `attend` takes a function in place of `sf.attention`."""
    q, *others = arguments
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    mapped = torch.vmap(lambda q: attend(q, *others))(torch.stack([-q, q]))[1]
    steps = attend(q, *others, OPERATORS["attention"].steps)
    assert_near([compiled(q, *others), mapped, steps], [expected] * 3)
