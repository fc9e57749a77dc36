"""Forward mode and second derivatives of every operation, against finite differences."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from every_operation import calls_without_dropout, everything, inputs  # noqa: E402
from unfused import randn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

STEP = 1e-6


def case(device):
    """`everything`, but without the calls that stop a gradient, which differences do not."""
    x, mask, temperature, *integers = inputs(device, 2, 3, 6)
    point = tuple(each.detach().double() for each in (x, mask, temperature))
    direction = tuple(randn(each.shape, device, each.dtype, seed=9, grad=False) for each in point)

    def function(*floats):
        results = everything(*floats, *integers)
        return tuple(each for i, each in enumerate(results) if i not in (1, 4))

    return function, point, direction


def differences(function, point, direction):
    after, before = (
        function(*[p + sign * STEP * d for p, d in zip(point, direction, strict=True)])
        for sign in (1, -1)
    )
    return tuple((a - b) / (2 * STEP) for a, b in zip(after, before, strict=True))


def gradient_of(function):
    return torch.func.grad(lambda *x: sum(each.sin().sum() for each in function(*x)), (0, 1, 2))


def assert_close(own, expected):
    torch.testing.assert_close(tuple(own), tuple(expected), rtol=1e-5, atol=1e-5)


def test_forward_mode(best_device):
    function, point, direction = case(best_device)
    expected = function(*point), differences(function, point, direction)
    assert_close(torch.func.jvp(function, point, direction), expected)
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, point, direction))
        assert_close(zip(*map(forward_ad.unpack_dual, results), strict=True), expected)


def test_hessian_products_in_every_order(best_device):
    function, point, direction = case(best_device)
    gradient = gradient_of(function)
    expected = differences(gradient, point, direction)
    assert_close(torch.func.jvp(gradient, point, direction)[1], expected)
    assert_close(torch.func.vjp(gradient, *point)[1](direction), expected)
    leaves = [each.clone().requires_grad_() for each in point]
    loss = sum(each.sin().sum() for each in function(*leaves))
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    assert_close(torch.autograd.grad(first, leaves, direction), expected)


@pytest.mark.parametrize("name", calls_without_dropout(1))
def test_pytorchs_own_checks(best_device, name):
    call, given = calls_without_dropout(1)[name]
    given = [each.detach().to(best_device).requires_grad_(each.requires_grad) for each in given]

    def function(*arguments):
        return tuple(tree_leaves(call(*arguments)))

    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, given, check_fwd_over_rev=True, fast_mode=True)


def test_forward_mode_twice():
    function, point, direction = case("cpu")

    def slopes(*floats):
        return torch.func.jvp(function, floats, direction)[1]

    assert_close(torch.func.jvp(slopes, point, direction)[1], differences(slopes, point, direction))


def test_a_tangent_of_the_upstream_gradient_is_carried():
    x = randn((3, 5), "cpu")
    for result in (sf.softmax(x), sf.logsumexp(x, -1), sf.attention(x, x, x)):
        upstream = torch.rand_like(result)
        [expected] = torch.autograd.grad(result, x, upstream, retain_graph=True)
        with forward_ad.dual_level():
            [dual] = torch.autograd.grad(result, x, forward_ad.make_dual(upstream + 1, upstream))
            torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected)


def test_the_second_derivative_of_a_loss(best_device):
    x, target = torch.zeros(1, 2, device=best_device), torch.zeros(1, device=best_device).long()
    hessian = torch.autograd.functional.hessian(lambda x: sf.nn.CrossEntropyLoss()(x, target), x)
    assert hessian.reshape(2, 2).tolist() == [[0.25, -0.25], [-0.25, 0.25]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gradient_penalty_through_packed_attention(best_device, dtype):
    offsets = torch.tensor([0, 4, 9], device=best_device)

    def penalty(x, attend):
        [first] = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    def in_torch(x):
        parts = x.split([4, 5], 1)
        return torch.cat([(each @ each.mT / 4).softmax(-1) @ each for each in parts], 1)

    x = (randn((2, 9, 16), best_device, grad=False) / 4).to(dtype).requires_grad_()
    own = penalty(x, lambda x: sf.attention(x, x, x, cu_seqlens=offsets))
    expected = penalty(x.detach().double().requires_grad_(), in_torch)
    assert own.dtype == dtype
    assert (own - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: sf.softmax(x, temperature=t),
        lambda x, t: sf.softmax(x * t, ()),
        lambda x, t: sf.log_softmax(x * t, None),
        lambda x, t: sf.logsumexp(x[0, 0] * t, None),
        lambda x, t: sf.softmax(x.where(x > -1, -torch.inf), temperature=t),
        lambda x, t: sf.token_logprobs(x.where(x > -1, -torch.inf), x.argmax(-1), entropy=True)[1],
        lambda x, t: sf.softmax(x, state=sf.SoftmaxState(x[:, 0] * t, x[:, 1].exp())),
        lambda x, t: sf.SoftmaxState(x * t, x.exp()).logsumexp,
        lambda x, t: sf.merge_states([(x[0], t.expand(5)), (x[1] * t, x[2].exp())]).logsumexp,
        lambda x, t: sf.softmax(x, dropout=0.95, seed=1) * t,
        lambda x, t: sf.cross_entropy(x * t, torch.full((3,), -100)).nan_to_num(),
    ],
)
def test_edge_cases(function):
    x, t = randn((3, 5), "cpu", torch.float64), torch.tensor(1.5).double().requires_grad_()
    assert torch.autograd.gradcheck(function, (x, t), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, t), check_fwd_over_rev=True, fast_mode=True)


def with_special_values(options):
    """By name, functions of one array. Its rows are ordinary, partly -inf, and all -inf."""
    target, values = torch.tensor([1, 0, -100]), randn((4, 2), "cpu", grad=False)
    soft = torch.tensor([[0.1, 0.6, 0.3, 0], [0.5, 0, 0.5, 0], [0, 0, 0, 0]])
    eye, sinks = torch.eye(4), torch.tensor([-torch.inf])
    return {
        "softmax": lambda x: sf.softmax(x, **options),
        "log_softmax": lambda x: sf.log_softmax(x, **options).exp(),
        "logsumexp": lambda x: sf.logsumexp(x, **options)[:2].clamp(-99, 99),
        "softmax_topk": lambda x: sf.softmax_topk(x, 3, renormalize=True, **options).values,
        "labels": lambda x: sf.cross_entropy(x, target, z_loss=0.1, **options).clamp(max=99),
        "soft targets": lambda x: sf.cross_entropy(x, soft, **options).clamp(max=99),
        "entropy": lambda x: sf.token_logprobs(x, target, entropy=True, **options)[1],
        "softmax_matmul": lambda x: sf.softmax_matmul(x, values, **options),
        "linear": lambda x: sf.linear_softmax(eye[:3], eye, residual=x, **options),
        "sinks": lambda x: sf.attention(eye[None, :3], eye, values, mask=x, sinks=sinks, **options),
    }


@pytest.mark.parametrize("name", with_special_values({}))
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 3.0}, {"scale": -2.0}, {"scale": 0.0}, {"temperature": torch.tensor(0.5)}],
    ids=str,
)
def test_the_steps_take_special_values_as_the_kernels_do(name, options):
    function = with_special_values(options | {"lengths": 3})[name]
    x = torch.tensor([[1, 3, 2, torch.nan], [1, -torch.inf, 2, 0], [-torch.inf] * 4])
    ones = torch.ones_like(x)
    assert_close([torch.func.jvp(function, (x,), (ones,))[0]], [function(x)])
    assert_close([torch.func.jacfwd(function)(x)], [torch.func.jacrev(function)(x)])
    gradient = torch.func.grad(lambda x: function(x).sin().sum())
    assert_close([torch.func.jvp(gradient, (x,), (ones,))[1]], torch.func.vjp(gradient, x)[1](ones))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-38},
        {"temperature": torch.tensor([1e-38, 1e-38])},
        {"scale": 1e38},
        {"scale": -1e38},
        {"mask": torch.tensor(torch.finfo().min), "temperature": 0.5},
    ],
    ids=str,
)
def test_scores_that_overflow_keep_their_order_in_the_steps(options):
    x = torch.tensor([[10.0, 30, 20, 99], [-10, -30, -20, 99]])
    found, _ = torch.func.jvp(lambda x: sf.softmax(x, lengths=3, **options), (x,), (0 * x,))
    torch.testing.assert_close(found, sf.softmax(x, lengths=3, **options))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w, t: sf.linear_cross_entropy(x, w, t),
        lambda x, w, t: sf.linear_token_logprobs(x, w, t).sum(),
        lambda x, w, t: sf.cross_entropy(x + w[0], t),
        lambda x, w, t: sf.token_logprobs(x + w[0], t, entropy=True)[1].sum(),
    ],
)
def test_an_ignored_row_may_hold_anything(loss):
    weight, target = randn((3, 2), "cpu", grad=False), torch.tensor([0, -100])
    clean, *others = (
        torch.func.hessian(lambda w, e=e: loss(torch.tensor([[0, 1], [e, e]]), w, target))(weight)
        for e in (0.0, torch.nan, -torch.inf)
    )
    assert_close(others, [clean] * 2)


def test_a_third_derivative():
    def third(logsumexp):
        return torch.func.jacrev(torch.func.jacrev(torch.func.grad(lambda x: logsumexp(x, 0))))(x)

    x = randn(4, "cpu", torch.float64, grad=False)
    torch.testing.assert_close(third(sf.logsumexp), third(torch.logsumexp))


def test_bad_arguments_are_still_named():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="softmax: temperature is -1"):
        torch.func.jvp(lambda x: sf.softmax(x, temperature=-1.0), (x,), (x,))


def test_jax():
    jax = pytest.importorskip("jax")
    function, point, direction = case("cpu")
    slopes = differences(function, point, direction)
    curvature = differences(gradient_of(function), point, direction)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        point, direction, integers = jax.tree.map(
            lambda each: jax.numpy.asarray(each.numpy()),
            (point, direction, inputs("cpu", 2, 3, 6)[3:]),
        )

        def in_jax(*floats):
            results = everything(*floats, *integers)
            return tuple(each for i, each in enumerate(results) if i not in (1, 4))

        gradient = jax.grad(lambda *x: sum(jax.numpy.sin(e).sum() for e in in_jax(*x)), (0, 1, 2))

        def derivatives(*point):
            return (
                jax.jvp(in_jax, point, direction)[1],
                jax.jvp(gradient, point, direction)[1],
                jax.vjp(gradient, *point)[1](direction),
            )

        found = jax.jit(derivatives)(*point)
        assert_close(jax.tree.map(torch.from_dlpack, found), (slopes, curvature, curvature))


def test_jacobians_of_jacobians_in_jax():
    jax = pytest.importorskip("jax")
    x = jax.random.normal(jax.random.key(0), (2, 3))
    for outer, inner in [
        (a, b) for a in (jax.jacfwd, jax.jacrev) for b in (jax.jacfwd, jax.jacrev)
    ]:
        own, expected = (jax.jit(outer(inner(each)))(x) for each in (sf.softmax, jax.nn.softmax))
        assert abs(own - expected).max() < 1e-6
