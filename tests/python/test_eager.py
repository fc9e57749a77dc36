"""The straight path of eager PyTorch calls, which follow a plan that an earlier call has left."""

import gc
import sys
import weakref
from unittest import mock

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from every_operation import everything, inputs  # noqa: E402
from softfuse._frameworks.torch import eager, plans  # noqa: E402
from unfused import randn  # noqa: E402

MOST_PYTHON_CALLS = 20

# Of a square x, a mask and a target.
CALLS = {
    "softmax": lambda x, mask, target: sf.softmax(x, scale=0.5, mask=mask, dropout=0.1),
    "log_softmax": lambda x, mask, target: sf.log_softmax(x, dtype=torch.float32, softcap=30),
    "logsumexp": lambda x, mask, target: sf.logsumexp(x, (0, 1)),
    "softmax_state": lambda x, mask, target: sf.softmax_state(x, lengths=target).sum,
    "softmax_topk": lambda x, mask, target: sf.softmax_topk(x, 2, temperature=0.7).values,
    "cross_entropy": lambda x, mask, target: sf.cross_entropy(x, target, label_smoothing=0.1),
    "token_logprobs": lambda x, mask, target: sf.token_logprobs(x, target, entropy=True)[0],
    "softmax_matmul": lambda x, mask, target: sf.softmax_matmul(x, x, causal="lower_right"),
    "attention": lambda x, mask, target: sf.attention(x, x, x, causal=True, window=(2, None)),
    "linear_softmax": lambda x, mask, target: sf.linear_softmax(x, x),
    "linear_log_softmax": lambda x, mask, target: sf.linear_log_softmax(x, x, mask=mask),
    "linear_softmax_topk": lambda x, mask, target: sf.linear_softmax_topk(x, x, 2).values,
    "linear_cross_entropy": lambda x, mask, target: sf.linear_cross_entropy(x, x, target),
    "linear_token_logprobs": lambda x, mask, target: sf.linear_token_logprobs(x, x, target),
}


@pytest.fixture(autouse=True)
def _no_plans(monkeypatch):
    monkeypatch.setattr(eager, "_plans", {})


def arguments(device="cpu"):
    x = randn((4, 4), device)
    return x, x.detach() > -2, x.argmax(1)


class ThroughTheDispatcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        return operator(*arguments, **keywords or {})


def with_gradients(function, *values):
    leaves = [each for each in values if torch.is_tensor(each) and each.requires_grad]
    results = function(*values)
    results = results if isinstance(results, tuple) else (results,)
    return results, torch.autograd.grad(sum(each.sin().sum() for each in results), leaves)


def assert_follows_no_stale_plan(function, *calls):
    """Each call is made twice, so once at least by a plan, and gives the operators' bits."""
    for values in calls * 2:
        with ThroughTheDispatcher():
            expected = with_gradients(function, *values)
        found = with_gradients(function, *values)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_step_makes_few_python_calls(name, autocast):
    x, mask, target = arguments()
    x = x.detach().bfloat16().requires_grad_()
    called = []

    def record(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("softfuse"):
            called.append(frame.f_code.co_name)

    with torch.autocast("cpu", enabled=autocast):
        CALLS[name](x, mask, target).sum().backward()
        sys.setprofile(record)
        try:
            CALLS[name](x, mask, target).sum().backward()
        finally:
            sys.setprofile(None)
    assert "backward" in called
    assert len(called) <= MOST_PYTHON_CALLS, called


@pytest.mark.parametrize("name", CALLS)
def test_nodes_and_profiler_rows_have_the_operations_name(name):
    node = f"Softfuse{name.title().replace('_', '')}"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = CALLS[name](*arguments())
        result.sum().backward()
        with torch.no_grad():
            CALLS[name](*arguments())
    assert result.grad_fn.name() == f"{node}Backward"
    assert {node, f"{node}Backward", f"softfuse.{name}"} <= {each.name for each in profile.events()}


def test_every_operation_gives_the_operators_bits(best_device):
    first, second = (inputs(best_device, 2, 3, 6, seed=seed) for seed in (0, 2))
    assert_follows_no_stale_plan(everything, first, second)


def test_one_tensor_in_several_places_and_then_several(best_device):
    q, k, v = (randn((2, 5, 8), best_device, seed=seed) for seed in range(3))
    assert_follows_no_stale_plan(sf.attention, (q, q, q), (q, k, v), (q, k.detach(), v))


def test_other_layouts_of_one_shape(best_device):
    q = randn((4, 4, 8), best_device)
    assert_follows_no_stale_plan(lambda q: sf.attention(q, q, q), (q,), (q.transpose(0, 1),))
    assert_follows_no_stale_plan(sf.logsumexp, (q,), (q.transpose(0, 1),))


def test_numbers_change_from_call_to_call(best_device):
    def call(x, scale, softcap, dropout):
        seed = torch.tensor(3, device=x.device)
        return sf.softmax(
            x, scale=scale, temperature=0.5, softcap=softcap, dropout=dropout, seed=seed
        )

    x = randn((3, 40), best_device)
    numbers = [(0.5, None, 0.0), (2.0, None, 0.0), (0.0, None, 0.0), (2, 3.0, 0.5), (2, 1.0, 0.25)]
    assert_follows_no_stale_plan(call, *[(x, *each) for each in numbers])
    count = len(eager._plans)
    call(x, 0.3, None, 0.0)
    assert len(eager._plans) == count


def test_two_steps_keep_their_own_numbers(best_device):
    x = randn((3, 9), best_device)
    first, second = sf.softmax(x, scale=0.5), sf.softmax(x, scale=3.0)
    for result, scale in ((first, 0.5), (second, 3.0)):
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sin().sum(), x) for y in (result, (x * scale).softmax(-1)))
        )


def test_modes_change_from_call_to_call(best_device):
    x, weight = randn((3, 8), best_device), randn((5, 8), best_device)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(best_device.type, dtype, enabled=dtype is not None):
            assert sf.attention(x, weight, weight).dtype == (dtype or torch.float32)
            assert sf.softmax_matmul(x, weight.T).dtype == (dtype or torch.float32)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode) * 2:
        with mode():
            result = sf.logsumexp(x)
        assert result.requires_grad == (mode is torch.enable_grad)
        assert result.is_inference() == (mode is torch.inference_mode)


def test_out_is_written_and_checked_at_every_call(best_device):
    x = randn((4, 4), best_device, grad=False)
    with torch.inference_mode():
        frozen = torch.empty_like(x)
    for turn in range(2):
        out, same = torch.empty_like(x), x.clone()
        assert sf.softmax(x, out=out) is out
        assert sf.softmax(same, out=same).equal(out)
        assert sf.attention(x, x, x, out=out, return_state=True)[0].equal(sf.attention(x, x, x))
        assert out._version == 2, turn
        with pytest.raises(ValueError, match="out overlaps v"):
            sf.attention(x, x, out, out=out, return_state=True)
        with pytest.raises(ValueError, match="out was made in inference mode"):
            sf.softmax(x, out=frozen)


def test_a_plan_hides_no_error(best_device):
    x, _, target = arguments(best_device)
    for _ in range(2):
        sf.softmax(x, 1, scale=2.0, causal=True)
        with pytest.raises(TypeError, match="dim is of type bool"):
            sf.softmax(x, True, scale=2.0, causal=True)
        with pytest.raises(TypeError, match="causal is of type int"):
            sf.softmax(x, 1, scale=2.0, causal=1)
        with pytest.raises(ValueError, match="scale is inf"):
            sf.softmax(x, 1, scale=torch.inf, causal=True)
        sf.softmax(x, window=(1, 0))
        with pytest.raises(TypeError, match="window is of type float"):
            sf.softmax(x, window=(1.0, 0))
        sf.cross_entropy(x, target)
        with pytest.raises(TypeError, match=r"logits has type torch\.uint16"):
            sf.cross_entropy(target.to(torch.uint16).expand(4, 4), target)
        with pytest.raises(IndexError, match=f"dim is {2**32}"):
            sf.cross_entropy(x, target, dim=2**32)


@pytest.mark.parametrize("rate", [10.0, -0.5, torch.nan])
def test_a_bad_dropout_rate_spoils_no_later_call(best_device, rate):
    x = randn((3, 30), best_device)
    with pytest.raises(ValueError, match="dropout is"):
        sf.softmax(x, dropout=rate, seed=7)
    assert_follows_no_stale_plan(lambda x: sf.softmax(x, dropout=0.1, seed=7), (x,))


def test_a_changed_saved_tensor_spoils_no_later_step(best_device):
    x, _, target = arguments(best_device)

    def pack(tensor):
        return tensor.bfloat16() if tensor is x else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torch.autograd.grad(sf.cross_entropy(x, target), x)
    assert_follows_no_stale_plan(sf.cross_entropy, (x, target))

    emptied = x.detach().requires_grad_()
    result = sf.logsumexp(emptied)
    emptied.data = x.new_empty(0)
    with pytest.raises(ValueError, match="shape"):
        result.sum().backward()
    assert_follows_no_stale_plan(sf.logsumexp, (x,))


@pytest.mark.parametrize("kind", ["negated", "misaligned", "batched"])
def test_an_upstream_gradient_that_the_library_cannot_read(kind):
    x, plain = randn((2, 3), "cpu"), randn((2, 3), "cpu", seed=1, grad=False)
    expected = torch.autograd.grad(sf.softmax(x), x, plain)[0]
    if kind == "negated":
        upstream = torch.complex(plain, -plain).conj().imag
    elif kind == "misaligned":
        upstream = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1).view(2, 3)
        upstream.copy_(plain)
    else:
        upstream, expected = plain[None], expected[None]
    found = torch.autograd.grad(sf.softmax(x), x, upstream, is_grads_batched=kind == "batched")[0]
    torch.testing.assert_close(found, expected)


def test_an_input_that_looks_like_a_planned_one():
    plain = randn((2, 3), "cpu")
    odd = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1).view(2, 3)
    odd.copy_(plain.detach()).requires_grad_()
    expected = with_gradients(sf.logsumexp, plain)
    torch.testing.assert_close(with_gradients(sf.logsumexp, odd), expected)
    torch.testing.assert_close(torch.vmap(sf.logsumexp)(plain[None])[0], expected[0][0])
    # A plain tensor that a transform's function closes over.
    gradient = torch.func.grad(lambda y: (y * sf.logsumexp(plain)).sum())(torch.ones(2))
    torch.testing.assert_close(gradient, expected[0][0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_autograd_traces_an_eager_step():
    x, _, target = arguments()
    expected = torch.autograd.grad(sf.cross_entropy(x, target), x)[0]
    loss = sf.cross_entropy(x, target)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close(x.grad, expected)


def test_plans_are_few_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 3)
    gc.disable()
    try:
        for length in range(1, 9):
            x = randn((2, length), "cpu")
            result = sf.softmax(x, state=sf.softmax_state(x)) + sf.softmax(x, mask=x)
            result.sum().backward()
            reference = weakref.ref(x)
            del x, result
            assert reference() is None
            assert 0 < len(eager._plans) <= 3
    finally:
        gc.enable()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError, KeyboardInterrupt])
def test_no_failure_is_swallowed(best_device, monkeypatch, error):
    def fail(*_):
        raise error

    x = randn((2, 3), best_device)
    result = sf.softmax(x)
    monkeypatch.setattr(plans, "bind", lambda *_: fail)
    with pytest.raises(error):
        sf.logsumexp(x)
    with pytest.raises(error):
        result.sum().backward()
    with pytest.raises(error):
        eager.normalise(fail, x.detach(), -1, None)


def test_a_growing_cache_is_planned_once():
    q, cache = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 9, 8)
    sf.attention(q, cache[:, :, :1], cache[:, :, :1])
    with mock.patch.object(eager, "_plan", side_effect=AssertionError):
        for length in range(2, 9):
            own = cache[:, :, :length].contiguous()
            expected = torch.nn.functional.scaled_dot_product_attention(
                q, own, own, enable_gqa=True
            )
            torch.testing.assert_close(sf.attention(q, own, own), expected)
        with pytest.raises(ValueError, match="v has shape"):
            sf.attention(q, cache, own)
    assert sf.attention(q, cache, cache[..., :5]).shape == (2, 4, 1, 5)
