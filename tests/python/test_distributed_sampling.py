"""Top-k and sampling on slices of the classes."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import softfuse as sf
from backends import normal
from sampling import bitmask, follows, requests
from test_distributed import CLASSES, Part, own_classes, ranks  # noqa: F401

on_slices = pytest.mark.parametrize("kind", ["uneven", "empty"])


def tied_logits(device, rows, spread=2):
    return torch.tensor(normal((rows, CLASSES), spread=spread), device=device).bfloat16().float()


def _topk(device, kind):
    own, x = own_classes(kind), tied_logits(device, 6).requires_grad_()
    lengths = torch.tensor([0, 3, 300, CLASSES, CLASSES, CLASSES], device=device)
    mask = torch.tensor(normal(CLASSES, seed=1), device=device)
    for k, options in [
        (0, {}),
        (50, {"log": True, "temperature": 0.5}),
        (CLASSES, {"scale": -2.0, "softcap": 9.0, "lengths": lengths}),
        (7, {"renormalize": True, "mask": mask, "lengths": lengths}),
    ]:
        sliced = options | ({"mask": mask[own]} if "mask" in options else {})
        found = sf.distributed.softmax_topk(Part.apply(x, -1, own), k, **sliced)
        expected = sf.softmax_topk(x, k, **options)
        torch.testing.assert_close(found, expected)
        upstream = mask[:k].expand(6, k)
        torch.testing.assert_close(
            *[torch.autograd.grad(y[0], x, upstream) for y in (found, expected)]
        )


@on_slices
def test_topk_is_that_of_one_process(ranks, kind):  # noqa: F811
    ranks.run(_topk, kind)


def _draws(device, kind):
    own, row = own_classes(kind), tied_logits(device, 1)[0]
    x = row[own].expand(3000, -1)
    for options in [
        {"temperature": 2.0},
        {"top_p": 0.8, "min_p": 0.01},
        {"top_k": torch.tensor(40, device=device), "top_p": 0.9},
    ]:
        tokens = sf.distributed.sample(x, seed=4, **options).tokens
        assert follows(tokens.cpu().numpy(), sf.filtered_softmax(row, **options).cpu().numpy())
    for options in [{"temperature": 0}, {"top_k": 40, "top_p": 0.9, "softcap": 5.0}]:
        found = sf.distributed.sample(x[:200], seed=4, **options).tokens
        assert torch.equal(found, sf.sample(row.expand(200, -1), seed=4, **options).tokens)

    torch.manual_seed(dist.get_rank())
    tokens = sf.distributed.sample(x[:200]).tokens
    every = [torch.empty_like(tokens) for _ in range(dist.get_world_size())]
    dist.all_gather(every, tokens)
    assert all(torch.equal(each, tokens) for each in every)


@on_slices
def test_the_draws_have_the_distribution_of_one_process(ranks, kind):  # noqa: F811
    ranks.run(_draws, kind)


def _requests(device, kind):
    own, x = own_classes(kind), tied_logits(device, 60)
    x[0], x[1, 5] = -torch.inf, torch.nan
    options = requests(60, CLASSES) | {"allowed": bitmask(np.arange(CLASSES) % 7 > 0)}
    options = {name: torch.tensor(each, device=device) for name, each in options.items()}
    temperature = options["temperature"] + (options["temperature"] == 0)
    for joint, of in [(False, "filtered"), (True, "filtered"), (False, "scores"), (False, "raw")]:
        found = sf.distributed.sample(
            x[:, own], seed=1, joint=joint, logprobs=of, top=30, **options
        )
        filtered = sf.filtered_softmax(x, joint=joint, log=True, **options)[2:]
        plain = {"allowed": options["allowed"], "temperature": temperature if of == "scores" else 1}
        logs = filtered if of == "filtered" else sf.filtered_softmax(x, log=True, **plain)[2:]
        tokens = found.tokens[2:, None]
        assert found.tokens[:2].tolist() == [-1, -1]
        assert filtered.gather(-1, tokens).isfinite().all()
        torch.testing.assert_close(found.logprobs[2:, None], logs.gather(-1, tokens))
        assert torch.equal(found.ranks[2:], (logs >= logs.gather(-1, tokens)).sum(-1))
        torch.testing.assert_close(found.top.values[2:], logs.topk(30).values)


@on_slices
def test_every_request_has_its_own_filters(ranks, kind):  # noqa: F811
    ranks.run(_requests, kind)


def _traffic_and_errors(device):
    x, sizes = torch.zeros(2, 100_000, device=device), []
    add_up, gather = dist.all_reduce, dist.all_gather
    with (
        mock.patch.object(
            dist, "all_reduce", lambda t, **k: (sizes.append(t.nbytes), add_up(t, **k))
        ),
        mock.patch.object(
            dist, "all_gather", lambda p, t, g: (sizes.append(t.nbytes), gather(p, t, g))
        ),
    ):
        sf.distributed.sample(x, seed=0, top_p=0.9)
        sf.distributed.sample(x, seed=0, top_k=50)
    assert 0 < sum(sizes) < x.nbytes / 10
    for options, message in [({"top_p": 2.0}, "top_p is 2"), ({"allowed": [1]}, "allowed has")]:
        with pytest.raises(ValueError, match=message):
            sf.distributed.sample(x, seed=0, **options)
    with pytest.raises(ValueError, match="k is 1000000; expected 0 to the row length"):
        sf.distributed.softmax_topk(x, 10**6)


def test_the_logits_stay_where_they_are(ranks):  # noqa: F811
    ranks.run(_traffic_and_errors)


def _dtensors(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    x = tied_logits(device, 12)
    for axis in (0, 1):
        for seed in (3, torch.arange(12, device=device)):
            found = sf.sample(distribute_tensor(x, mesh, [Shard(axis)]), seed=seed, top_k=30).tokens
            assert torch.equal(found.full_tensor(), sf.sample(x, seed=seed, top_k=30).tokens)


def test_dtensors_give_the_tokens_of_plain_tensors(ranks):  # noqa: F811
    ranks.run(_dtensors)
