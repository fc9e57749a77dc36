"""The PyTorch operators: under torch.compile, vmap, autocast and checkpointing, and as modules."""

import copy
import functools
import subprocess
import sys

import numpy as np
import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from every_operation import compiles_states, everything, inputs  # noqa: E402
from softfuse._frameworks.torch import dispatched  # noqa: E402
from unfused import randn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def with_gradients(function, arguments):
    results = function(*arguments)
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results), arguments[:3])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.namespace == "softfuse":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def test_opcheck_of_every_operator(best_device):
    with Recorder() as recorder:
        with_gradients(everything, inputs(best_device, 2, 3, 6))
    assert len({operator for operator, _ in recorder.calls}) == 40
    for operator, arguments in recorder.calls:
        leaves = [each.detach().clone() if torch.is_tensor(each) else each for each in arguments]
        for each, parameter in zip(leaves, operator._schema.arguments, strict=False):
            is_constant = "backward" in operator.name() or parameter.name.startswith("teacher")
            if torch.is_tensor(each) and each.is_floating_point() and not is_constant:
                each.requires_grad_()
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


def test_an_operators_plan_gives_what_its_first_call_does(best_device):
    def calls(factor):
        arguments = inputs(best_device, 2, 4, 5)
        with Recorder() as recorder:
            with_gradients(everything, (arguments[0] * factor, *arguments[1:]))
        return recorder.calls

    def results(operator, arguments):
        with torch.no_grad():
            found = operator(*arguments)
        return found if isinstance(found, tuple) else (found,)

    for (operator, earlier), (_, arguments) in zip(calls(1), calls(-2), strict=True):
        dispatched._plans.clear()
        expected = results(operator, arguments)
        results(operator, earlier)
        found = results(operator, arguments)
        assert any(dispatched._plans.values())
        assert [each.stride() for each in found] == [each.stride() for each in expected]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@compiles_states
def test_one_compiled_graph_serves_every_shape(best_device):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for index, shape in enumerate([(2, 3, 7), (4, 5, 11), (3, 9, 2000)]):
        arguments = inputs(best_device, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(
                *(with_gradients(each, arguments) for each in (compiled, everything)),
                rtol=1e-4,
                atol=1e-4,
            )


def test_numbers_lists_and_out_under_compile(best_device):
    def call(x, out):
        sf.softmax(x, out=out, lengths=x.shape[-1] - 1, temperature=[1.0, 2.0])
        state = sf.merge_states([sf.SoftmaxState(-torch.inf, 0), sf.softmax_state(x)])
        loss = sf.cross_entropy(x, [0, 1], class_weight=[1.0, 2.0, 3.0], mask=[True, True, False])
        return out, state.logsumexp, loss, sf.softmax_topk(x, x.shape[-1] - 1)

    x = randn((2, 3), best_device, grad=False)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(each(x, torch.empty_like(x)) for each in (compiled, call)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_numbers_keep_their_precision_under_compile(dtype):
    def call(x):
        return sf.softmax(x, temperature=[0.7, 1.1]), sf.softmax(x, mask=[-1e300] * 3)

    x, eps = randn((2, 3), "cpu", dtype, grad=False), torch.finfo(dtype).eps
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), call(x), rtol=16 * eps, atol=0)
    scaled = torch.compile(lambda x: sf.softmax(x, scale=1 / np.sqrt(64)), backend="aot_eager")
    torch.testing.assert_close(scaled(x), sf.softmax(x, scale=0.125))


def test_a_first_call_can_be_compiled_and_exported():
    program = """
import softfuse as sf, torch
x = torch.randn(2, 3)
assert torch.compile(sf.softmax, fullgraph=True, backend="eager")(x).allclose(x.softmax(-1))
exported = torch.export.export(sf.nn.LogSoftmax(1), (x,))
assert "softfuse.log_softmax" in str(exported.graph)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


# Exported programs hold these: an operator's number of results, and its arguments by name.
SCORES = "mask lengths temperatures temperature softcap causal window piece"
LOSS = "target class_weight ignore_index reduction label_smoothing z_loss"
LAYER = f"x weight bias tf32 scale {SCORES}"
TEACHER = "teacher_x teacher_weight teacher_bias teacher_scale teacher_softcap"
EXPORTED = {
    "softmax log_softmax": (1, f"x dim dtype state_max state_sum dropout seed scale {SCORES}"),
    "logsumexp": (3, f"x dim scale {SCORES}"),
    "softmax_state": (2, f"x dim scale {SCORES}"),
    "cross_entropy": (3, f"x dim {LOSS} scale {SCORES}"),
    "token_logprobs": (3, f"x target ignore_index entropy scale {SCORES}"),
    "softmax_topk": (2, f"x k log renormalize scale {SCORES}"),
    "softmax_matmul": (3, f"x v return_state tf32 dropout seed scale {SCORES}"),
    "attention": (3, f"x k v sinks own_scale return_state tf32 dropout seed {SCORES}"),
    "linear_softmax linear_log_softmax": (1, f"{LAYER} residual dtype dropout seed"),
    "linear_softmax_topk": (2, f"{LAYER} residual k log renormalize"),
    "linear_cross_entropy": (7, f"{LAYER} {LOSS} max_workspace keeps"),
    "linear_token_logprobs": (3, f"{LAYER} target max_workspace ignore_index entropy"),
    "divergence": (3, f"x teacher beta counted reduction scale {SCORES}"),
    "linear_divergence": (7, f"{LAYER} {TEACHER} beta counted reduction max_workspace keeps"),
    "merge_outputs": (3, "part state_max state_sum"),
    "merge_states": (2, "state_max state_sum"),
    "state_logsumexp": (1, "state_max state_sum"),
}


@pytest.mark.parametrize("names", EXPORTED)
def test_a_saved_program_finds_its_operators_arguments(names):
    results, stored = EXPORTED[names]
    for name in names.split():
        schema = getattr(torch.ops.softfuse, name).default._schema
        required = {each.name for each in schema.arguments if not each.has_default_value()}
        assert required <= set(stored.split()) <= {each.name for each in schema.arguments}
        assert len(schema.returns) >= results


def test_meta_tensors_give_shapes():
    arguments = inputs("cpu", 2, 3, 6)
    on_meta = everything(*(each.detach().to("meta") for each in arguments))
    for result, expected in zip(on_meta, everything(*arguments), strict=True):
        assert (result.is_meta, result.shape, result.dtype) == (
            True,
            expected.shape,
            expected.dtype,
        )


@pytest.mark.parametrize(
    "in_dims", [(0, 0, 0, 0, 0), (1, None, None, 0, None), (None, 0, 1, None, 0)], ids=str
)
def test_vmap_is_a_loop_over_samples(best_device, in_dims):
    samples = [inputs(best_device, 3, 6, seed=seed) for seed in range(4)]
    samples = [
        [(samples[0] if dim is None else sample)[i] for i, dim in enumerate(in_dims)]
        for sample in samples
    ]
    stacked = [
        samples[0][i] if dim is None else torch.stack([sample[i] for sample in samples], dim)
        for i, dim in enumerate(in_dims)
    ]

    def loss(*arguments):
        return sum(each.sin().sum() for each in everything(*arguments))

    looped = [with_gradients(everything, sample) for sample in samples]
    results, gradients = (
        [torch.stack(each) for each in zip(*part, strict=True)]
        for part in zip(*looped, strict=True)
    )
    torch.testing.assert_close(list(torch.vmap(everything, in_dims)(*stacked)), results)
    per_sample = torch.vmap(torch.func.grad(loss, (0, 1, 2)), in_dims)(*stacked)
    torch.testing.assert_close(list(per_sample), gradients, rtol=1e-4, atol=1e-4)


def test_jacobians_and_hessians(best_device):
    x = randn((2, 4), best_device, torch.float64)
    for name in ("softmax", "log_softmax", "logsumexp"):
        ours, theirs = getattr(sf, name), functools.partial(getattr(torch, name), dim=-1)
        torch.testing.assert_close(*(torch.func.jacrev(each)(x) for each in (ours, theirs)))
        torch.testing.assert_close(
            *(
                torch.autograd.functional.jacobian(each, x, vectorize=True)
                for each in (ours, theirs)
            )
        )
    twice = [
        torch.func.jacrev(torch.func.jacrev(each))(x)
        for each in (sf.softmax, lambda x: x.softmax(-1))
    ]
    torch.testing.assert_close(*twice)


def test_vmap_over_an_empty_batch_with_a_shared_layer():
    weight, bias = torch.ones(4, 3), torch.ones(4)
    results = torch.vmap(lambda x: sf.linear_softmax(x, weight, bias))(torch.empty(0, 2, 3))
    assert results.shape == (0, 2, 4)


def test_vmap_does_not_hide_errors():
    x = torch.zeros(3, 3)
    with pytest.raises(IndexError, match="dim is -2"):
        torch.vmap(lambda row: sf.softmax(row, -2))(x)
    with pytest.raises(ValueError, match="causal is given for shape"):
        torch.vmap(lambda row: sf.softmax(row, causal=True))(x)


def dropped(x):
    return sf.softmax(x, dropout=0.5)


def test_dropout_follows_torchs_generator(best_device):
    x = randn((4, 200), best_device)
    torch.compiler.reset()
    for function in (dropped, torch.compile(dropped, fullgraph=True)):
        torch.manual_seed(1)
        first, second = function(x), function(x)
        torch.manual_seed(1)
        assert function(x).equal(first)
        assert not second.equal(first)

    same = x.detach()[:1].expand(3, 200)
    for randomness, distinct in (("same", 1), ("different", 3)):
        assert len(torch.vmap(dropped, randomness=randomness)(same).unique(dim=0)) == distinct


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_entries_again(best_device, reentrant):
    def block(x):
        return dropped(x * 2).square()

    gradients = []
    for function in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        x = randn((4, 200), best_device)
        torch.manual_seed(1)
        function(x).sum().backward()
        gradients.append(x.grad)
    assert gradients[0].equal(gradients[1])


def test_inference_mode(best_device):
    arguments = inputs(best_device, 2, 3, 6)
    expected = everything(*arguments)
    with torch.inference_mode():
        torch.testing.assert_close(everything(*(each.clone() for each in arguments)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_autocast_gives_pytorchs_types(best_device, dtype):
    x, target = randn((4, 9), best_device, dtype), torch.arange(4, device=best_device)
    with torch.autocast(best_device.type, torch.bfloat16):
        for given in (x, x.detach()):
            torch.testing.assert_close(sf.softmax(given), given.softmax(-1))
            torch.testing.assert_close(
                sf.log_softmax(given), given.log_softmax(-1), rtol=2e-2, atol=0
            )
        assert sf.softmax(x, dtype=torch.float16).dtype == torch.float16
        loss = sf.cross_entropy(x, target)
        assert loss.dtype == torch.nn.functional.cross_entropy(x, target).dtype
    assert torch.autograd.grad(loss, x)[0].dtype == dtype


@pytest.mark.parametrize("a_type", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_product_under_autocast(best_device, a_type):
    a = (100 + randn((4, 16), best_device, a_type, grad=False)).requires_grad_()
    v = randn((16, 8), best_device, torch.promote_types(a_type, torch.float32))
    with torch.autocast(best_device.type, torch.bfloat16):
        ours, theirs = sf.softmax_matmul(a, v), a.softmax(-1) @ v
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.03)
    assert [each.dtype for each in torch.autograd.grad(ours.sum(), (a, v))] == [a.dtype, v.dtype]


def test_a_training_step_replays_from_a_cuda_graph(cuda):
    def step(x, target):
        loss = sf.cross_entropy(x, target)
        return loss, torch.autograd.grad(loss, x)[0], sf.softmax_topk(x, 5).indices, dropped(x)

    x, *_, target, _ = inputs("cuda", 8, 20_000)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x, target)
    with torch.cuda.graph(graph, stream=stream):
        *captured, noise = step(x, target)
    graph.replay()
    first_noise = noise.clone()
    target[1:6] = -100
    graph.replay()
    assert not noise.equal(first_noise)
    torch.testing.assert_close(
        captured, list(step(x.detach().requires_grad_(), target)[:3]), rtol=0, atol=0
    )


def test_compiled_into_cuda_graphs(cuda):
    def loss(x, target):
        return sf.cross_entropy(sf.log_softmax(x, scale=0.5), target)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        x, *_, target, _ = inputs("cuda", 8, 5000, seed=seed)
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x, target), x) for each in (compiled, loss))
        )


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_modules_are_pytorchs(best_device):
    weight = torch.tensor([1.0, 2.0, 0.5])
    for shape in [(3,), (4, 3), (4, 3, 2), (4, 3, 2, 2)]:
        x = randn(shape, best_device)
        target = x.argmin(min(1, x.ndim - 1))
        for name, options, arguments in [
            ("Softmax", {}, [x]),
            ("LogSoftmax", {"dim": -1}, [x]),
            ("CrossEntropyLoss", {}, [x, target]),
            (
                "CrossEntropyLoss",
                {"weight": weight, "ignore_index": 1, "reduction": "none", "label_smoothing": 0.1},
                [x, target],
            ),
        ]:
            ours, theirs = (
                getattr(nn, name)(**options).to(best_device) for nn in (sf.nn, torch.nn)
            )
            torch.testing.assert_close(copy.deepcopy(ours)(*arguments), theirs(*arguments))
            assert (repr(ours), ours.state_dict().keys()) == (
                repr(theirs),
                theirs.state_dict().keys(),
            )
