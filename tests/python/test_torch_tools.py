"""The operations under PyTorch's exporters and counters, and torch.func under torch.compile."""

import subprocess
import sys

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from every_operation import compiles_states, everything, inputs  # noqa: E402
from unfused import randn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def assert_exports_to_onnx(function, example, other, **options):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    example, other = ([each.detach() for each in given] for given in (example, other))
    program = torch.onnx.export(Calls(function).eval(), tuple(example), verbose=False, **options)
    torch.testing.assert_close(tuple(program(*other)), function(*other), rtol=1e-4, atol=1e-4)


def test_onnx_matches_eager_on_new_input():
    assert_exports_to_onnx(everything, inputs("cpu", 2, 3, 6), inputs("cpu", 2, 3, 6, seed=4))


def test_onnx_gives_a_tie_to_the_lower_index():
    def best(x):
        return tuple(sf.softmax_topk(x, 3))

    assert_exports_to_onnx(best, [randn((2, 40), "cpu")], [(torch.arange(80.0) % 2).view(2, 40)])


def test_onnx_with_any_number_of_packed_sequences():
    def layer(x, offsets):
        return (sf.attention(x, x, x, cu_seqlens=offsets, causal=True),)

    free = torch.export.Dim.DYNAMIC
    example = randn((2, 7, 4), "cpu"), torch.tensor([0, 3, 7])
    other = randn((2, 11, 4), "cpu"), torch.tensor([0, 1, 1, 6, 10])
    assert_exports_to_onnx(layer, example, other, dynamic_shapes=(({1: free}, {0: free}),))


def test_onnx_with_sizes_that_change():
    def layer(x):
        return sf.attention(x, x[:, :2], x[:, :2], causal=True), sf.nn.Softmax(-1)(x)

    free = torch.export.Dim.DYNAMIC
    sizes = (({0: free, 2: free},),)
    example, other = randn((2, 4, 5, 8), "cpu"), randn((3, 4, 11, 8), "cpu")
    assert_exports_to_onnx(layer, [example], [other], dynamic_shapes=sizes)


def flops_of(function, *arguments):
    with FlopCounterMode(display=False) as forward:
        result = function(*arguments)
    with FlopCounterMode(display=False) as backward:
        result.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_flops_are_those_of_the_products(best_device):
    x, weight = randn((1, 12, 64, 64), best_device), randn((100, 64), best_device)
    target = torch.zeros(1, 12, 64, dtype=torch.long, device=best_device)
    offsets = torch.tensor([0, 16, 64], device=best_device)
    assert flops_of(sf.attention, x, x, x) == (12_582_912, 25_165_824)
    packed = 4 * 12 * 64 * (16**2 + 48**2)
    assert flops_of(lambda: sf.attention(x, x, x, cu_seqlens=offsets)) == (packed, 2 * packed)
    layer = 2 * 12 * 64 * 64 * 100
    assert flops_of(sf.linear_cross_entropy, x, weight, target) == (layer, 2 * layer)
    assert flops_of(sf.linear_softmax, x, weight.detach()) == (layer, layer)
    assert flops_of(sf.softmax, x) == (0, 0)


def test_every_operation_can_be_counted():
    def total(*arguments):
        return sum(each.sum() for each in everything(*arguments))

    assert min(flops_of(total, *inputs("cpu", 2, 3, 6))) > 0


def test_a_first_call_is_counted():
    program = """
import softfuse as sf, torch
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    sf.softmax_matmul(torch.ones(2, 3), torch.ones(3, 5))
assert counter.get_total_flops() == 60
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_compiled_gradients_of_each_sample_stay_fused(best_device):
    x, target = randn((3, 4), best_device, grad=False), torch.tensor([0, 1, 2], device=best_device)
    graphs = []

    def compiler(graph, _):
        graphs.append(graph.code)
        return graph

    backend = aot_autograd(fw_compiler=compiler)
    each = torch.vmap(torch.func.grad(sf.cross_entropy))
    found = torch.compile(each, fullgraph=True, backend=backend)(x, target)
    torch.testing.assert_close(found, x.softmax(-1) - torch.nn.functional.one_hot(target, 4))
    assert "softfuse.cross_entropy_backward" in graphs[0]


@compiles_states
def test_every_operation_under_compiled_torch_func():
    arguments = [each.detach() for each in inputs("cpu", 2, 3, 6)]
    gradient = torch.func.grad(lambda *x: sum(each.sin().sum() for each in everything(*x)), (0, 1))
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), gradient(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacfwd, torch.func.hessian, lambda f: torch.func.jacrev(torch.func.grad(f))],
)
def test_compiled_higher_derivatives(transform):
    x = randn(4, "cpu", grad=False)
    compiled = torch.compile(transform(lambda x: sf.logsumexp(x, 0)), backend="aot_eager")
    torch.testing.assert_close(compiled(x), transform(lambda x: x.logsumexp(0))(x))


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = sf.nn.LinearSoftmax(6, 5, dropout=0.5), sf.nn.Softmax()
        self.third, self.loss = sf.nn.LogSoftmax(-1), sf.nn.CrossEntropyLoss(label_smoothing=0.1)
        self.head = sf.nn.LinearCrossEntropyLoss(5, 7)

    def forward(self, x, target, mask):
        x = self.third(self.second(self.first(x), mask=mask))
        return self.loss(x, target) + self.head(x, target)


def test_fx_traces_the_modules_and_they_still_follow_eval():
    model = Classifier()
    given = randn((4, 6), "cpu"), torch.tensor([0, 4, 2, 1]), randn(5, "cpu")
    traced = torch.fx.symbolic_trace(model)
    for is_training in (True, False):
        found = []
        for each in (traced, model):
            torch.manual_seed(0)
            found.append(each.train(is_training)(*given))
        torch.testing.assert_close(*found, rtol=0, atol=0)


def test_integers_are_taken_where_pytorch_takes_them():
    x = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(sf.logsumexp(x, -1), x.logsumexp(-1))
    torch.testing.assert_close(sf.logsumexp(x > 1, -1), (x > 1).logsumexp(-1))
    for own, peer in [(sf.softmax, torch.softmax), (sf.log_softmax, torch.log_softmax)]:
        torch.testing.assert_close(own(x, dtype=torch.float64), peer(x, -1, dtype=torch.float64))
        with pytest.raises(TypeError, match=r"x has type torch\.int64"):
            own(x)


def test_a_scale_in_a_tensor_is_read_at_each_call(best_device):
    x, scale = randn((2, 3, 4), best_device), torch.zeros((), device=best_device)
    for value in (0.5, 2.0):
        scale.fill_(value)
        assert torch.equal(sf.attention(x, x, x, scale=scale), sf.attention(x, x, x, scale=value))
        assert torch.equal(sf.softmax(x, scale=scale), sf.softmax(x, scale=value))
    compiled = torch.compile(lambda x, scale: sf.softmax(x, scale=scale), backend="aot_eager")
    assert torch.equal(compiled(x, scale), sf.softmax(x, scale=value))


def test_a_scale_that_needs_no_derivative_there_is_a_constant():
    x, learned = torch.arange(3.0), torch.nn.Parameter(torch.tensor(0.5))
    with torch.no_grad():
        assert sf.softmax(x, scale=learned).equal(sf.softmax(x, scale=0.5))
    slope = torch.func.grad(lambda x, scale: sf.logsumexp(x, scale=scale()))
    assert slope(x, lambda: torch.tensor(4.0).rsqrt()).equal(slope(x, lambda: 0.5))
    with pytest.raises(TypeError, match=r"scale has shape \(1,\); .* pass temperature=1 / scale"):
        sf.softmax(x, scale=torch.ones(1))


def test_a_scale_in_a_tensor_is_never_taken_for_a_constant_by_mistake():
    def function(scale):
        return sf.softmax(torch.arange(3.0), scale=scale)

    one = torch.ones(())
    with torch.autograd.forward_ad.dual_level():
        for scale in (
            torch.ones((), requires_grad=True),
            torch.autograd.forward_ad.make_dual(one, one),
        ):
            with pytest.raises(ValueError, match="scale is a tensor that needs a derivative"):
                function(scale)
    with pytest.raises(ValueError, match="scale is a tensor that needs a derivative"):
        torch.func.jacrev(function)(one)
    with pytest.raises(ValueError, match="scale is a tensor that needs a derivative"):
        torch.func.grad(lambda scale: torch.func.grad(lambda x: function(scale + 0)[0] * x)(one))(
            one
        )
    with pytest.raises(ValueError, match="scale is a tensor that is traced or transformed"):
        torch.vmap(function)(torch.ones(2))
    with pytest.raises(ValueError, match="scale is a tensor that is traced or transformed"):
        torch.func.jvp(function, (one,), (one,))
    with pytest.raises(ValueError, match="scale is a tensor that is traced or transformed"):
        torch.export.export(Calls(function), (one,))
