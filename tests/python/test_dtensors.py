"""DTensors in any placement give the results and gradients of plain tensors, on four processes."""

import itertools
import random

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from torch import distributed as dist  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from every_operation import calls_without_dropout  # noqa: E402
from ranks import Ranks  # noqa: E402
from unfused import randn  # noqa: E402


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(4, "gloo", tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def square():
    return init_device_mesh("cpu", (2, 2))


def spread(tensor, mesh, placements):
    placed = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return placed.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(function, arguments):
    results = [whole(each) for each in tree_leaves(function(*arguments))]
    total = sum(each.sin().sum() for each in results if each.requires_grad)
    leaves = [each for each in arguments if each.requires_grad]
    return results, [whole(each) for each in torch.autograd.grad(total, leaves)]


def random_placements_match(_, batch):
    mesh, chance = square(), random.Random(batch)

    def placed(tensor, may_be_plain):
        choices = [Replicate(), *map(Shard, range(tensor.ndim))]
        is_plain = may_be_plain and chance.random() < 0.3
        return tensor if is_plain else spread(tensor, mesh, chance.choices(choices, k=2))

    for (name, (function, arguments)), _ in itertools.product(
        calls_without_dropout(batch).items(), range(4)
    ):
        sharded = [placed(each, place > 0) for place, each in enumerate(arguments)]
        where = [getattr(each, "placements", None) for each in sharded]
        found, expected = step(function, sharded), step(function, arguments)
        torch.testing.assert_close(found, expected, msg=f"{name} {where}: {{}}".format)


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_any_placement(ranks, batch):
    ranks.run(random_placements_match, batch)


def rows_stay_where_they_are(_):
    mesh, by_rows = square(), (Shard(0), Shard(1))
    x, v = (spread(randn((3, 4, 6, 6), "cpu", seed=seed), mesh, by_rows) for seed in (0, 1))
    grouped = spread(randn((3, 2, 6, 6), "cpu"), mesh, by_rows)
    target = spread(torch.ones(3, 4, 6, dtype=torch.long), mesh, by_rows)
    weight = randn((9, 6), "cpu", grad=False)
    for function in [
        lambda: sf.attention(x, grouped, grouped, causal=True, dropout=0.5),
        lambda: sf.softmax(x, causal=True),
        lambda: sf.softmax_matmul(x, v),
        lambda: sf.linear_softmax_topk(x, weight, 2).values,
        lambda: sf.linear_token_logprobs(x, weight, target),
    ]:
        with CommDebugMode() as traffic:
            result = function()
            [gradient] = torch.autograd.grad(result, x, torch.ones_like(result))
        assert result.placements == gradient.placements == by_rows
        assert traffic.get_total_counts() == 0
    with CommDebugMode() as traffic:
        sf.linear_cross_entropy(x, weight, target).backward()
    assert [*map(str, traffic.get_comm_counts())] == ["c10d_functional.all_gather_into_tensor"]


def a_long_sequence_keeps_its_keys_in_place(_):
    mesh, q = square(), randn((2, 2, 10, 4), "cpu")
    sharded = spread(q, mesh, [Shard(1), Shard(2)])
    with CommDebugMode() as traffic:
        out = sf.attention(sharded, sharded, sharded, causal=True)
    assert out.placements == sharded.placements
    assert traffic.get_comm_counts()[torch.ops.c10d_functional.all_gather_into_tensor] == 1
    torch.testing.assert_close(whole(out), sf.attention(q, q, q, causal=True))


def a_pool_is_cut_by_heads_and_never_by_pages(_):
    mesh = square()
    q, pool = (randn(shape, "cpu", grad=False) for shape in [(2, 4, 1, 8), (2, 2, 4, 8)])
    paged = {"page_table": torch.tensor([[1, 0], [1, 1]]), "key_lengths": torch.tensor([7, 3])}
    paged |= {"k_scale": torch.tensor([[0.5, 2], [1, 3]]), "v_scale": torch.tensor([2.0, -1])}
    expected = sf.attention(q, pool, pool, **paged)
    for first in (Replicate(), Shard(0), Shard(2)):
        own = spread(pool, mesh, [first, Shard(1)])
        out = sf.attention(spread(q, mesh, [Shard(0), Shard(1)]), own, own, **paged)
        assert out.placements == (Shard(0), Shard(1))
        torch.testing.assert_close(whole(out), expected)


def terms_are_added_first(_):
    x = randn((4, 5), "cpu", grad=False)
    terms = DTensor.from_local(x, square(), [Partial(), Replicate()])
    torch.testing.assert_close(whole(sf.softmax(terms)), sf.softmax(2 * x))


def replicas_drop_alike_and_shards_do_not(_):
    x = spread(torch.zeros(4, 200), square(), [Replicate(), Shard(0)])
    torch.manual_seed(dist.get_rank())
    for seed in (None, 5):
        own = sf.softmax(x, dropout=0.5, seed=seed).to_local()
        dist.all_gather(every := [torch.empty_like(own) for _ in range(4)], own)
        assert [torch.equal(each, every[0]) for each in every] == [True, False, True, False]


def a_mean_over_no_rows_has_no_gradient(_):
    x = spread(randn((4, 5), "cpu"), square(), [Shard(0), Shard(1)])
    loss = sf.cross_entropy(x, torch.full((4,), -100))
    assert whole(loss).isnan()
    assert not whole(torch.autograd.grad(loss, x)[0]).any()


def second_derivatives_over_sharded_rows(_):
    mesh = square()

    def penalty(function, arguments):
        leaves = [each for each in arguments if each.requires_grad]
        results = [whole(each) for each in tree_leaves(function(*arguments))]
        total = sum(each.sin().sum() for each in results if each.requires_grad)
        first = torch.autograd.grad(total, leaves, create_graph=True)
        size = sum(whole(each).square().sum() for each in first)
        return [whole(each) for each in torch.autograd.grad(size, leaves)]

    for name, (function, (x, *others)) in calls_without_dropout(3).items():
        if name not in ("log_softmax", "soft targets"):  # Their classes lie along axis 1.
            sharded = spread(x, mesh, [Shard(0), Shard(x.ndim - 3)])
            found, expected = (penalty(function, [each, *others]) for each in (sharded, x))
            torch.testing.assert_close(found, expected, msg=f"{name}: {{}}".format)


def a_tensor_parallel_layers_result_is_waited_for(_):
    mesh, target = init_device_mesh("cpu", (4,)), torch.tensor([0, 4, 2])
    x, weight = randn((3, 6), "cpu"), randn((5, 6), "cpu")
    pending = (
        spread(x, mesh, [Shard(1)]).redistribute(mesh, [Replicate()], async_op=True).to_local()
    )
    loss = sf.linear_cross_entropy(pending, spread(weight, mesh, [Shard(0)]), target)
    loss.backward()
    torch.testing.assert_close(whole(loss), sf.linear_cross_entropy(x, weight, target))


def rows_compile_as_one_graph(_):
    def function(q, weight, target):
        return sf.linear_cross_entropy(sf.attention(q, q, q, causal=True), weight, target)

    given = [randn((2, 4, 6, 8), "cpu"), randn((9, 8), "cpu"), torch.ones(2, 4, 6).long()]
    sharded = [spread(given[0], square(), [Shard(0), Shard(1)]), *given[1:]]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled, sharded), step(function, given))


def transforms_match(_):
    mesh, chance = square(), random.Random(0)
    for name, (function, arguments) in calls_without_dropout(4).items():

        def total(*own, function=function):
            results = tree_leaves(function(*own))
            return sum(each.sin().sum() for each in results if each.is_floating_point())

        places = tuple(place for place, each in enumerate(arguments) if each.requires_grad)
        slopes = torch.func.grad(total, places)
        x, *others = (each.detach() for each in arguments)
        whole_others = [spread(each, mesh, [Replicate()] * 2) for each in others]
        for placements in ([Shard(0), Shard(1)], chance.choices([*map(Shard, range(x.ndim))], k=2)):
            found = slopes(spread(x, mesh, placements), *whole_others)
            torch.testing.assert_close(
                [*map(whole, found)], [*slopes(x, *others)], msg=f"{name} {placements}: {{}}".format
            )
    x = randn((4, 6, 8), "cpu", grad=False)
    with CommDebugMode() as traffic:
        found = torch.vmap(sf.softmax)(spread(x, mesh, [Shard(0), Shard(1)]))
    assert traffic.get_total_counts() == 0
    torch.testing.assert_close(whole(found), sf.softmax(x))


def a_rank_counts_its_own_flops(_):
    mesh = init_device_mesh("cpu", (4,))
    x, weight, q = randn((4, 6), "cpu"), randn((8, 6), "cpu"), randn((2, 8, 6), "cpu")
    target = torch.tensor([0, 7, 2, 3])

    def flops(x, weight, k):
        with FlopCounterMode(display=False) as counter:
            sf.linear_cross_entropy(x, weight, target).backward()
            sf.attention(q, k, k).sum().backward()
        return counter.get_total_flops()

    by_classes = flops(x, spread(weight, mesh, [Shard(0)]), spread(q, mesh, [Shard(1)]))
    assert 4 * by_classes == flops(x, weight, q) > 0


def mistakes_are_refused_on_every_rank(_):
    mesh = square()
    x = spread(randn((4, 6), "cpu"), mesh, [Shard(0), Replicate()])
    # On a shard of two rows, one row of this mask would broadcast.
    with pytest.raises(ValueError, match=r"mask has shape \(2, 6\)"):
        sf.softmax(x, mask=spread(torch.zeros(2, 6), mesh, x.placements))
    with pytest.raises(ValueError, match="got DTensors on several meshes"):
        sf.softmax(x, mask=spread(torch.zeros(6), init_device_mesh("cpu", (4,)), [Replicate()]))
    with pytest.raises(ValueError, match="got a piece and sharded classes"):
        sf.softmax(x, 0, piece=(0, 9))


@pytest.mark.parametrize(
    "function",
    [
        rows_stay_where_they_are,
        a_long_sequence_keeps_its_keys_in_place,
        a_pool_is_cut_by_heads_and_never_by_pages,
        terms_are_added_first,
        replicas_drop_alike_and_shards_do_not,
        a_mean_over_no_rows_has_no_gradient,
        pytest.param(
            second_derivatives_over_sharded_rows,
            marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="DTensor may have none"),
        ),
        a_tensor_parallel_layers_result_is_waited_for,
        rows_compile_as_one_graph,
        transforms_match,
        a_rank_counts_its_own_flops,
        mistakes_are_refused_on_every_rank,
    ],
)
def test_on_every_rank(ranks, function):
    ranks.run(function)
