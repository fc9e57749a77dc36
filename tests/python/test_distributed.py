"""Slices of the classes or keys on several processes give the results and gradients of one."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import softfuse as sf
from backends import require_gpu

torch = pytest.importorskip("torch")

from torch import distributed as dist  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

import unfused  # noqa: E402
from ranks import Ranks  # noqa: E402
from test_linear_contract import special_rows  # noqa: E402
from unfused import head, heads, least_workspace, randn  # noqa: E402

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ROWS, CLASSES = (2, 35), 601
EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_head.py"


@pytest.fixture(scope="module", params=["cpu-2", "cpu-3", "cuda-1"])
def ranks(request, tmp_path_factory):
    device, size = request.param.split("-")
    if device == "cuda":
        require_gpu()
    group = Ranks(
        int(size), "nccl" if device == "cuda" else "gloo", tmp_path_factory.mktemp("ranks")
    )
    yield group
    group.close()


def own_classes(kind, classes=CLASSES):
    ends = {
        "uneven": [[classes], [1, classes], [classes // 2, classes // 2 + 7, classes]],
        "empty": [[classes], [0, classes], [200, 200, classes]],
    }[kind][dist.get_world_size() - 1]
    return slice([0, *ends][dist.get_rank()], ends[dist.get_rank()])


class Part(torch.autograd.Function):
    """A rank's slice of a whole array, whose gradient is put together from all ranks."""

    @staticmethod
    def forward(ctx, whole, axis, own):
        ctx.shape, ctx.index = whole.shape, (*[slice(None)] * (axis % whole.ndim), own)
        return whole[ctx.index].clone()

    @staticmethod
    def backward(ctx, gradient):
        return joined(gradient, ctx.shape, ctx.index), None, None


class Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, shape, axis, own):
        ctx.index = (*[slice(None)] * (axis % part.ndim), own)
        return joined(part, shape, ctx.index)

    @staticmethod
    def backward(ctx, gradient):
        return gradient[ctx.index], None, None, None


def joined(part, shape, index):
    whole = part.new_zeros(shape, dtype=torch.float64)
    whole[index] = part
    dist.all_reduce(whole)
    return whole.to(part.dtype)


def on_slices(name, own):
    """The distributed operation, as a function of whole arrays."""

    def cut(array, axis):
        return None if array is None else Part.apply(array, axis, own)

    def function(x, *arguments, **options):
        dim = options.get("dim", -1)
        if "mask" in options:
            options["mask"] = cut(options["mask"], -1)
        if name == "attention":
            inputs = x, *[cut(each, -2) for each in arguments]
        elif name == "linear_divergence":
            weight, teacher_x, *others = arguments
            inputs = x, cut(weight, 0), teacher_x, *[cut(each, 0) for each in others]
        elif name.startswith("linear"):
            weight, target, bias = arguments
            inputs = x, cut(weight, 0), target, cut(bias, 0)
        else:
            inputs = cut(x, dim), *[cut(t, dim) if t.is_floating_point() else t for t in arguments]
        result = getattr(sf.distributed, name)(*inputs, **options)
        return Whole.apply(result, x.shape, dim, own) if name.endswith("softmax") else result

    return function


def check(name, own, *arguments, **options):
    unfused.assert_accurate(name, *arguments, ours=on_slices(name, own), **options)


def score_options(device, dtype):
    temperature = (randn(ROWS, device, seed=3, grad=False).abs() + 0.5).requires_grad_()
    return [
        {},
        {"scale": -0.5, "softcap": 3.0, "temperature": temperature},
        {"mask": randn(CLASSES, device, dtype, seed=2)},
    ]


def rows_match(device, dtype, kind):
    x, own = randn((*ROWS, CLASSES), device, dtype), own_classes(kind)
    lengths = torch.tensor([[0], [400]], device=device)
    hiding = [{"causal": "lower_right", "window": (300, 0)}, {"lengths": lengths}]
    for options in score_options(device, dtype) + hiding:
        for name in ("softmax", "log_softmax", "logsumexp"):
            check(name, own, x, **options)
    check("softmax", own, x, dropout=0.25, seed=3)
    check("log_softmax", own, x.transpose(1, 2), dim=1)


def losses_match(device, dtype, kind):
    x, weight, target, bias = head(device, dtype, ROWS, 24, CLASSES)
    logits, own = randn((*ROWS, CLASSES), device, dtype), own_classes(kind)
    weights = randn(CLASSES, device, seed=6, grad=False).abs()
    for options in score_options(device, dtype):
        check("token_logprobs", own, logits, target, entropy=True, **options)
        check("linear_token_logprobs", own, x, weight, target, bias, entropy=True, **options)
        for loss in [
            {},
            {"class_weight": weights, "label_smoothing": 0.1, "z_loss": 0.01},
            {"reduction": "none", "label_smoothing": 0.2},
        ]:
            check("cross_entropy", own, logits, target, dim=-1, **loss, **options)
            check("linear_cross_entropy", own, x, weight, target, bias, **loss, **options)
    check("token_logprobs", own, logits, target)
    soft = logits.detach().roll(1, -1).softmax(-1).requires_grad_()
    check("cross_entropy", own, logits, soft, dim=-1, class_weight=weights)


def tokens_and_divergences_match(device, dtype, kind):
    x, weight, target, bias = head(device, dtype, ROWS, 24, CLASSES)
    logits, own = randn((*ROWS, CLASSES), device, dtype), own_classes(kind)
    several = torch.stack([target, target.flip(-1)], -1)
    check("token_logprobs", own, logits, several, entropy=True)
    check("linear_token_logprobs", own, x, weight, several, bias)
    for name, operands in ("token_logprobs", [logits]), ("linear_token_logprobs", [x, weight]):
        tied = *[each.round() for each in operands], target, *[None] * len(operands[1:])
        found = on_slices(name, own)(*tied, predictions=True)[1]
        assert torch.equal(found, getattr(sf, name)(*tied, predictions=True)[1])

    teacher = [each.detach() for each in head(device, dtype, ROWS, 16, CLASSES)[:2]]
    for options in [{}, {"beta": 0.5, "counted": target >= 0}, {"beta": 1, "reduction": "none"}]:
        check("divergence", own, logits, logits.detach().flip(-1), **options)
        check("linear_divergence", own, x, weight, *teacher, bias, **options)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("part", [rows_match, losses_match, tokens_and_divergences_match])
def test_results_and_gradients_are_those_of_one_process(ranks, part, dtype):
    """Each type, and each number of ranks, meets both kinds of slices."""
    ranks.run(part, dtype, ["uneven", "empty"][(FLOATS.index(dtype) + ranks.size) % 2])


def special_values_match(device):
    x, own = torch.from_numpy(special_rows(9, CLASSES)).to(device), own_classes("empty")
    x[7, 0], x[7, -1] = torch.nan, torch.inf  # On different ranks.
    target = torch.arange(9, device=device) * 70
    for options in [{}, {"lengths": CLASSES}]:
        for name, arguments, more in [
            *[(name, (), {}) for name in ("softmax", "log_softmax", "logsumexp")],
            ("cross_entropy", (target,), {"reduction": "none", "label_smoothing": 0.1}),
            ("token_logprobs", (target,), {"entropy": True}),
        ]:
            result = on_slices(name, own)(x, *arguments, **more, **options)
            expected = getattr(sf, name)(x, *arguments, **more, **options)
            torch.testing.assert_close(result, expected, equal_nan=True)
    assert sf.distributed.logsumexp(x[:0, own]).shape == (0,)


def other_arguments_work(device):
    x, own = randn((5, CLASSES), device, grad=False), own_classes("uneven")
    part, expected = x[:, own].clone(), sf.softmax(x)[:, own]
    state = sf.softmax_state(x)
    torch.testing.assert_close(sf.distributed.softmax(part, state=state), expected)
    wide = sf.distributed.softmax(part, axis=1, dtype=torch.float64)
    torch.testing.assert_close(wide, x.double().softmax(-1)[:, own], rtol=1e-13, atol=0)
    assert sf.distributed.logsumexp(part, keepdim=True).shape == (5, 1)
    compiled = torch.compile(lambda y: sf.distributed.softmax(y) * 1, backend="eager")
    torch.testing.assert_close(compiled(part), expected)
    target, weights = x.argmin(-1), x[0].abs()
    loss = sf.distributed.cross_entropy(part, target, class_weight=weights[own])
    torch.testing.assert_close(loss, sf.cross_entropy(x, target, class_weight=weights))
    assert sf.distributed.softmax(part, out=part) is part
    torch.testing.assert_close(part, expected)

    group = dist.new_group([0])
    if dist.get_rank() == 0:
        torch.testing.assert_close(sf.distributed.logsumexp(x, group=group), sf.logsumexp(x))
    else:
        with pytest.raises(ValueError, match="logsumexp: this rank is not in group"):
            sf.distributed.logsumexp(x, group=group)


def a_small_workspace_serves(device):
    x, weight, target, bias = head(device, torch.bfloat16, 500, 40, 1200)
    function = on_slices("linear_cross_entropy", own_classes("uneven", 1200))
    least = least_workspace(function, x, weight, target, bias)
    unfused.assert_accurate(
        "linear_cross_entropy", x, weight, target, bias, ours=function, max_workspace=least
    )


def a_given_state_has_its_whole_gradient(device):
    x, own = randn((5, CLASSES), device), own_classes("uneven")
    state = sf.softmax_state(x.detach())
    state.sum.requires_grad_()
    total = state.logsumexp.detach().requires_grad_()
    part = sf.distributed.softmax(x[:, own], state=sf.SoftmaxState(total, 1))
    torch.testing.assert_close(torch.autograd.grad(part.sum(), total)[0], -torch.ones_like(total))
    check(
        "softmax",
        own,
        x,
        state=state,
        temperature=torch.tensor(2.0, device=device).requires_grad_(),
    )


def tensors_from_inference_mode_serve(device):
    x, own = randn((5, CLASSES), device), own_classes("uneven")
    with torch.inference_mode():
        target, keep = x.argmax(-1), x > 0
    loss = sf.distributed.cross_entropy(Part.apply(x, 1, own), target, mask=keep[:, own])
    expected = sf.cross_entropy(x, target, mask=keep)
    torch.testing.assert_close(*[torch.autograd.grad(each, x) for each in (loss, expected)])


def few_numbers_are_exchanged(device):
    rows, own = 60, own_classes("uneven", 5000)
    logits = randn((rows, 5000), device)[:, own]
    sent = []

    def counting(name):
        collective = getattr(dist, name)

        def counted(*arguments, **options):
            sent.append(arguments[-1 if name == "all_reduce" else 1].nbytes)
            return collective(*arguments, **options)

        return mock.patch.object(dist, name, counted)

    piece, size = (own.start, 5000), dist.get_world_size()
    with counting("all_to_all_single"), counting("all_gather"), counting("all_reduce"):
        target = torch.arange(rows, device=device)
        sf.distributed.cross_entropy(logits, target, piece=piece).backward(retain_graph=True)
        assert sent == [88 * rows, 88 * rows // size]
        sf.distributed.softmax(logits, piece=piece).sum().backward()
        assert sent[2:] == [8 * rows, 8 * rows // size, 4 * rows]


def mistakes_are_refused_on_every_rank(device):
    x = randn((4, 9), device)
    with pytest.raises(TypeError, match="softmax: x is of type list; expected a PyTorch tensor"):
        sf.distributed.softmax([1.0])
    with pytest.raises(ValueError, match="piece is"):
        sf.distributed.softmax(x, piece=(0, 3))
    with pytest.raises(ValueError, match=r"mask has shape \(5,\)"):
        sf.distributed.softmax(x, mask=x[0, : 5 if dist.get_rank() == 0 else 9])
    with pytest.raises(NotImplementedError, match=r"do not work under torch\.func"):
        torch.vmap(sf.distributed.softmax)(x)
    loss = sf.distributed.logsumexp(x).sum()
    [gradient] = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"logsumexp: .* no second derivative"):
        (loss + gradient.square().sum()).backward()
    total = 9 * dist.get_world_size()
    if device.type == "cpu":
        with pytest.raises(
            IndexError, match=f"target holds 99; expected one of the {total} classes"
        ):
            sf.distributed.cross_entropy(x, [0, 1, 2, 99])
        with pytest.raises(ValueError, match=r"the ranks have \[1, 2.*\] rows; expected the same"):
            sf.distributed.softmax(x[: dist.get_rank() + 1])
    else:
        losses = sf.distributed.cross_entropy(x, [0, 1, 2, 99], reduction="none")
        assert losses.isnan().tolist() == [False, False, False, True]


def keys_match(device, dtype, kind):
    own = own_classes(kind)
    q, k, v = (each.detach() for each in heads(device, dtype, 35, CLASSES, 16, 9, (2, 4), (2, 2)))
    keep = randn((35, CLASSES), device, seed=2, grad=False) > 0
    sinks = randn(4, device, seed=9, grad=False) + 5
    for options in [
        {},
        {"sinks": sinks, "softcap": 3.0, "dropout": 0.25, "seed": 3},
        {"causal": "lower_right", "window": (300, 0)},
        {"mask": keep, "lengths": torch.tensor([[[0]], [[400]]], device=device)},
    ]:
        sliced = options | {"mask": keep[:, own]} if "mask" in options else options
        out, state = sf.distributed.attention(
            q, k[..., own, :], v[..., own, :], return_state=True, **sliced
        )
        exact, total = unfused.attention(q.double(), k.double(), v.double(), state=True, **options)
        assert out.dtype == dtype
        peer_error = (unfused.attention(q, k, v, **options) - exact).norm()
        floor = torch.finfo(dtype).eps * {2: 2, 4: 8, 8: 64}[dtype.itemsize] * exact.norm()
        assert (out - exact).norm() <= max(2 * peer_error, floor)
        torch.testing.assert_close(state.logsumexp, total.to(state.max.dtype))
    packed = {"cu_seqlens": [0, 5, 30], "cu_seqlens_k": [3, 100, CLASSES], "causal": "lower_right"}
    q, k, v = (each[0].double() for each in (q, k, v))
    for options in (packed, packed | {"causal": False}):
        out = sf.distributed.attention(q, k[:, own], v[:, own], **options)
        torch.testing.assert_close(out, sf.attention(q, k, v, **options))


@pytest.mark.parametrize("kind", ["uneven", "empty"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_attention(ranks, dtype, kind):
    ranks.run(keys_match, dtype, kind)


def gradients_of_keys_match(device, dtype, kind):
    own, operands = own_classes(kind), heads(device, dtype, 35, CLASSES, 16, 9, (2, 4), (2, 2))
    temperature = (randn((2, 4, 35), device, seed=3, grad=False).abs() + 0.5).requires_grad_()
    for options in [
        {"causal": "lower_right", "window": (300, 0)},
        {"sinks": randn(4, device, seed=9), "softcap": 3.0, "dropout": 0.25, "seed": 3},
        {"mask": randn((35, CLASSES), device, dtype, seed=2), "temperature": temperature},
    ]:
        check("attention", own, *operands, **options)
    packed = {"cu_seqlens": [0, 5, 30], "cu_seqlens_k": [3, 100, CLASSES], "causal": "lower_right"}
    packed |= {name: torch.tensor(packed[name], device=device) for name in list(packed)[:2]}
    check("attention", own, *[each[0] for each in operands], **packed)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_of_attention(ranks, dtype):
    ranks.run(gradients_of_keys_match, dtype, ["uneven", "empty"][FLOATS.index(dtype) % 2])


def keys_have_special_rows_and_refusals(device):
    q, k, v = (each.detach() for each in heads(device, torch.float32, 3, 5, 4, None, ()))
    q[:, 0], k[:, 0] = 1, -torch.inf
    assert sf.distributed.attention(q, k, v).isnan().all()
    out = torch.ones_like(q, dtype=torch.float64)
    assert sf.distributed.attention(q, k, v, lengths=9, out=out) is out
    assert not out.any()
    assert not sf.distributed.attention(q, k[:0], v[:0]).any()
    with pytest.raises(ValueError, match=r"attention: out has shape \(5, 4\); expected \(3, 4\)"):
        sf.distributed.attention(q, k, v, out=torch.empty_like(v))
    with pytest.raises(ValueError, match="attention: out is expanded"):
        sf.distributed.attention(q, k, v, out=out[0].expand(3, 4))
    packed = q.new_zeros(3, 9)
    with pytest.raises(ValueError, match="attention: out overlaps mask"):
        sf.distributed.attention(q, k, v, mask=packed[:, :5], out=packed[:, 4:8])
    with pytest.raises(ValueError, match="softmax: out overlaps mask"):
        sf.distributed.softmax(q, mask=packed[:, :4], out=packed[:, 3:7])
    assert not packed.any()
    assert sf.distributed.attention(q, k[:0], v[:0], out=packed[:, 5:]).shape == (3, 4)
    assert not sf.distributed.attention(q, k, v, mask=packed[:, :5], out=packed[:, 5:]).any()
    with pytest.raises(ValueError, match=r"attention: sinks has shape \(2,\)"):
        sf.distributed.attention(q, k, v, sinks=[1.0, 2.0], piece=(5 * dist.get_rank(), 99))
    with pytest.raises(ValueError, match=r"attention: v has shape \(4, 4\)"):
        sf.distributed.attention(q, k, v[: 4 if dist.get_rank() == 0 else 5])
    with pytest.raises(ValueError, match="attention: an input needs a gradient, which out="):
        sf.distributed.attention(q.requires_grad_(), k, v, out=out)


def dtensors_match(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    def sharded(name, module, axis, position):
        def function(*arguments, **options):
            arguments = list(arguments)
            whole = DTensor.from_local(arguments[position], mesh, [Replicate()])
            arguments[position] = whole.redistribute(mesh, [Shard(axis)])
            results = getattr(module, name)(*arguments, **options)
            if isinstance(results, tuple):
                return tuple(each.full_tensor() for each in results)
            assert results.placements == (Shard(axis) if name.endswith("softmax") else Replicate(),)
            return results.full_tensor()

        return function

    for classes in (2, 301):  # The first leaves a third rank none.
        x, weight, target, bias = head(device, torch.float32, 40, 8, classes)
        logits, mask = randn((40, classes), device), randn(classes, device, seed=2)
        for name, axis, position, arguments, options in [
            ("softmax", 1, 0, [logits], {"mask": mask}),
            ("log_softmax", 0, 0, [logits.T], {"dim": 0}),
            ("logsumexp", 1, 0, [logits], {"mask": randn((40, 1), device, seed=3)}),
            ("cross_entropy", 1, 0, [logits, target], {"class_weight": mask.detach().abs()}),
            ("token_logprobs", 1, 0, [logits, target], {"entropy": True}),
            ("linear_cross_entropy", 0, 1, [x, weight, target, bias], {"label_smoothing": 0.1}),
            ("linear_token_logprobs", 0, 1, [x, weight, target, None], {"mask": mask}),
        ]:
            for module in (sf, sf.distributed):
                function = sharded(name, module, axis, position)
                unfused.assert_accurate(name, *arguments, ours=function, **options)

    by_classes = distribute_tensor(logits.detach(), mesh, [Shard(1)])
    with pytest.raises(ValueError, match="got a group and a DTensor"):
        sf.distributed.softmax(by_classes, group=mesh.get_group())


@pytest.mark.parametrize(
    "function",
    [
        special_values_match,
        other_arguments_work,
        a_small_workspace_serves,
        a_given_state_has_its_whole_gradient,
        tensors_from_inference_mode_serve,
        few_numbers_are_exchanged,
        mistakes_are_refused_on_every_rank,
        keys_have_special_rows_and_refusals,
        dtensors_match,
    ],
)
def test_on_every_rank(ranks, function):
    ranks.run(function)


def test_the_example_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*launcher, *loopback, EXAMPLE], env=settings, text=True)
    sharded, whole = torch.tensor(
        [list(map(float, pair)) for pair in re.findall(r"sharded (.*), unsharded (.*)", output)]
    ).T
    assert sharded[-1] < 0.5 * sharded[0]
    torch.testing.assert_close(sharded, whole, rtol=1e-3, atol=1e-4)


def test_the_example_frees_its_group_before_python_exits():
    program = f"""
import runpy, weakref
from torch import distributed as dist

def start(backend, start=dist.init_process_group):
    global group
    start(backend, store=dist.HashStore(), rank=0, world_size=1)
    group = weakref.ref(dist.group.WORLD)

dist.init_process_group = start
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
print(group())
"""
    settings = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    assert output.splitlines()[-1] == "None"


def test_a_call_without_a_group():
    with pytest.raises(ValueError, match="softmax: there is no process group"):
        sf.distributed.softmax(torch.zeros(3))
