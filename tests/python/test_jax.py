"""JAX arrays, beside the same calls on tensors, which other tests hold to float64."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal, require_gpu
from reference import DTYPES
from softfuse._operator import OPERATORS

jax = pytest.importorskip("jax")
torch = pytest.importorskip("torch")

import jax.numpy as jnp  # noqa: E402

import unfused  # noqa: E402
from every_operation import everything, inputs  # noqa: E402


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def place(request):
    if request.param == "gpu":
        require_gpu()
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
    with jax.default_device(device := jax.devices(request.param)[0]):
        yield device


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def from_torch(tensors):
    return [jnp.asarray(each.detach().numpy()) for each in tensors]


def assert_close(results, expected, tolerance=1e-4):
    for own, other in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        other = np.asarray(other.detach() if torch.is_tensor(other) else other)
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


def total(*arguments):
    return sum(jnp.sin(each).sum() for each in everything(*arguments))


gradients = jax.grad(total, (0, 1, 2))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_every_operation_and_gradient(place, x64, transform):
    tensors = inputs("cpu", 2, 3, 6)
    expected = everything(*tensors)
    results = transform(everything)(*from_torch(tensors))
    assert all(isinstance(each, jax.Array) and each.devices() == {place} for each in results)
    assert_close(results, expected)
    assert_close(
        transform(gradients)(*from_torch(tensors)),
        torch.autograd.grad(sum(each.sin().sum() for each in expected), tensors[:3]),
    )


def test_a_program_has_only_custom_calls(x64):
    text = jax.jit(gradients).lower(*from_torch(inputs("cpu", 2, 3, 6))).as_text()
    assert text.count("custom_call @softfuse") > 34
    assert "callback" not in text


def both(*arguments):
    return everything(*arguments), gradients(*arguments)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0, 0), (1, None, None, 0, None), (None, 0, 1, None, 0)], ids=str
)
def test_vmap_is_a_loop_over_samples(x64, axes):
    drawn = [from_torch(inputs("cpu", 3, 6, seed=seed)) for seed in range(3)]
    samples = [[(drawn[0] if a is None else own)[i] for i, a in enumerate(axes)] for own in drawn]
    batch = [
        each[0] if axis is None else jnp.stack(each, axis)
        for each, axis in zip(zip(*samples, strict=True), axes, strict=True)
    ]

    one_by_one = map(jax.jit(both), *zip(*samples, strict=True))
    expected = jax.tree.map(lambda *each: jnp.stack(each), *one_by_one)
    assert_close(jax.jit(jax.vmap(both, axes))(*batch), expected)

    of_batch = jax.grad(lambda *arguments: jax.vmap(total, axes)(*arguments).sum(), (0, 1, 2))
    summed = [
        each.sum(0) if axis is None else jnp.moveaxis(each, 0, axis)
        for each, axis in zip(expected[1], axes, strict=False)
    ]
    assert_close(jax.jit(of_batch)(*batch), summed)


def test_a_shared_weight_has_one_gradient_under_vmap():
    def loss(weight, x, target):
        return jax.vmap(lambda x, t: sf.linear_token_logprobs(x, weight, t))(x, target).sum()

    arguments = jnp.ones((11, 5)), jnp.ones((7, 3, 5)), jnp.zeros((7, 3), int)
    text = jax.jit(jax.grad(loss)).lower(*arguments).as_text()
    assert "7x11x5" not in text
    assert "while" not in text


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_row_has_the_bits_that_numpy_gets(place, dtype):
    if place.platform != "cpu":
        pytest.skip("NumPy has no GPU")
    x = normal((64, 3000), dtype)
    x[0] = [3e-39, -95] * 1500 if dtype == np.float32 else 0  # XLA would flush these.
    for operation in (sf.softmax, sf.log_softmax, sf.softmax_state):
        result = jax.jit(operation)(jnp.asarray(x))
        assert bits(jax.tree.map(np.asarray, result)) == bits(operation(x))


def test_packed_sequences():
    def loss(q, packed):
        return (sf.attention(q, q, q, cu_seqlens=packed, causal=True) ** 2).sum()

    q = unfused.randn((3, 2, 20, 8), "cpu", spread=1)
    packed = torch.tensor([[0, 5, 20], [0, 11, 17], [3, 3, 9]], dtype=torch.int32)
    [expected] = torch.autograd.grad(sum(map(loss, q, packed)), q)
    q, packed = from_torch([q, packed])
    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(q, packed), expected)
    assert_close(jax.vmap(jax.grad(loss), (0, None))(q, packed[0])[0], expected[0])
    assert_close(jax.grad(loss)(q[1], [0, 11, 17]), expected[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_calls_large_enough_for_every_kind_of_scratch(dtype):
    def check(name, floats, *others, **options):
        def loss(function, *floats):
            return (function(*floats, *others, **options) ** 2).sum()

        arrays = [jnp.asarray(each.detach().float().numpy(), str(dtype)[6:]) for each in floats]
        step = jax.jit(jax.grad(functools.partial(loss, getattr(sf, name)), range(len(arrays))))
        results = [step(*arrays) for _ in range(3)][-1]  # XLA replays later calls from a graph.
        others = [torch.from_numpy(each) for each in others]
        wide = [each.detach().double().requires_grad_() for each in floats]
        exact = torch.autograd.grad(loss(OPERATORS[name].steps, *wide), wide)
        for own, expected in zip(results, exact, strict=True):
            error = np.linalg.norm(np.asarray(own, np.float64) - expected.numpy())
            assert (
                error
                < (4 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps * expected.norm()
            )

    check("softmax", [unfused.randn((2, 600_000), "cpu", dtype)])
    check("attention", unfused.heads("cpu", dtype, 300, 2000, 64, None, (4,), (2,)))
    x, weight, target, _ = unfused.head("cpu", dtype, 512, 256, 2000)
    check("linear_cross_entropy", [x, weight], target.numpy())
    check("linear_cross_entropy", [x, weight], target.numpy(), max_workspace=2**22)
    check("linear_softmax", [x, weight])


def test_a_pullback_can_be_called_twice():
    x, weight, target, _ = from_torch(unfused.head("cpu", torch.float32, 40, 16, 100))
    _, pull = jax.vjp(lambda x, w: sf.linear_cross_entropy(x, w, target), x, weight)
    first = pull(jnp.float32(3))
    assert_close(pull(jnp.float32(3)), first, 0)


def test_scan_and_checkpoint():
    def loss(softmax, x):
        layer = jax.checkpoint(lambda carry, _: (3 * softmax(carry), None))
        return (jax.lax.scan(layer, x, length=3)[0] ** 2).sum()

    x = jnp.asarray(normal((4, 9), spread=1))
    assert_close(
        *(jax.grad(functools.partial(loss, each))(x) for each in (sf.softmax, jax.nn.softmax))
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_rows_on_several_devices(kind):
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh(
        (len(devices),), ("rows",), (jax.sharding.AxisType[kind],), devices=devices
    )
    x, weight, target, _ = from_torch(unfused.head("cpu", torch.float32, 8, 16, 30))

    def loss(x, weight, target):
        return sf.linear_cross_entropy(x, weight, target, reduction="none")

    def step(function):
        return jax.jit(jax.grad(lambda *arguments: function(*arguments).sum(), (0, 1)))

    expected = step(loss)(x, weight, target)
    specs = jax.P("rows"), jax.P(), jax.P("rows")
    with jax.set_mesh(mesh):
        spread = jax.device_put((x, weight, target), specs)
        sharded = jax.shard_map(loss, in_specs=specs, out_specs=jax.P("rows"))
        assert_close(step(sharded)(*spread), expected)
        assert_close(step(loss)(*spread), expected)


def test_top_k_gives_the_default_integers():
    x = normal((3, 50))
    for is_wide, dtype in [(False, np.int32), (True, np.int64)]:
        with jax.enable_x64(is_wide):
            values, indices = jax.jit(lambda x: sf.softmax_topk(x, 4))(x)
        assert indices.dtype == dtype
        np.testing.assert_array_equal(indices, np.argsort(-x)[:, :4])
        np.testing.assert_allclose(values, sf.softmax_topk(x, 4).values, rtol=1e-5)


def test_seeds_and_keys():
    x = np.zeros((4, 100), np.float32)

    def kept(seed):
        call = functools.partial(sf.softmax, dropout=0.5)
        return np.asarray(jax.jit(call)(x, seed=seed) != 0)

    for seed in (jnp.int32(-7), jnp.uint32(2**31 + 5), jnp.uint8(200)):
        np.testing.assert_array_equal(kept(seed), sf.softmax(x, dropout=0.5, seed=int(seed)) != 0)
    np.testing.assert_array_equal(kept(jax.random.key(1)), kept(jax.random.PRNGKey(1)))
    assert (kept(jax.random.key(1)) != kept(jax.random.key(2))).any()
    keys = jax.random.split(jax.random.key(0), 2)
    both = jax.vmap(lambda key: sf.softmax(jnp.asarray(x), dropout=0.5, seed=key))(keys)
    np.testing.assert_array_equal(both != 0, [kept(key) for key in keys])


def test_numbers_and_numpy_arrays_beside_jax_arrays():
    x = normal((2, 3))
    options = {"temperature": [0.7, 1.1], "mask": np.full(3, -1e300), "lengths": [2**40, 2]}
    np.testing.assert_allclose(sf.softmax(jnp.asarray(x), **options), [[1 / 3] * 3, [0.5, 0.5, 0]])
    loss = sf.cross_entropy(jnp.asarray(x), np.uint8([2, 0]), class_weight=[0.1, 1, 2])
    assert loss == pytest.approx(sf.cross_entropy(x, [2, 0], class_weight=[0.1, 1, 2]), rel=1e-6)
    state = sf.merge_states([sf.SoftmaxState(-np.inf, 0), sf.softmax_state(jnp.asarray(x))])
    np.testing.assert_allclose(state.logsumexp, sf.logsumexp(x), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: sf.logsumexp(jnp.array([1.0, 2, 3]), temperature=t),
        lambda t: sf.logsumexp([1, 2, 3], temperature=t),
        lambda t: sf.logsumexp(jnp.ones(3), mask=t),
        lambda t: sf.softmax(np.ones(3), state=sf.SoftmaxState(1, t))[0],
        lambda t: sf.linear_cross_entropy(jnp.eye(2), jnp.eye(2), [0, 1], temperature=t),
        sf.logsumexp,
    ],
)
def test_the_gradient_of_a_python_number(function):
    expected = (function(jnp.float32(2.01)) - function(jnp.float32(1.99))) / 0.02
    assert_close(jax.jit(jax.grad(function))(2.0), expected, 1e-3)
    assert_close(jax.grad(function)(2.0), expected, 1e-3)
    assert_close(jax.vjp(function, 2.0)[1](1.0), expected, 1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: sf.linear_softmax(x, w),
        lambda x, w: sf.linear_log_softmax(x, x, w[0]),
        lambda x, w: sf.linear_softmax_topk(x, w, 2).values,
        lambda x, w: sf.linear_cross_entropy(x, w, np.arange(4)),
        lambda x, w: sf.linear_token_logprobs(x, w, np.arange(4)),
        lambda x, w: sf.softmax_matmul(x, w),
        lambda x, w: sf.softmax_matmul(x[0], w[0], temperature=abs(w[1, 1])),
        lambda x, w: sf.attention(x, x, w),
        lambda x, w: sf.softmax(x, mask=w),
        lambda x, w: sf.softmax_topk(x, 2, axis=0, mask=w[0]).values,
        lambda x, w: sf.cross_entropy(x, abs(w)),
        lambda x, w: sf.token_logprobs(x, np.arange(4), dim=0, mask=w),
        lambda x, w: sf.merge_states([sf.softmax_state(x), sf.softmax_state(w)]).logsumexp,
        lambda x, w: sf.merge_outputs([(x, sf.softmax_state(x)), (w, sf.softmax_state(w))])[0],
    ],
)
def test_numpy_data_beside_jax_weights(function):
    x, weight = normal((4, 4), spread=1), normal((4, 4), spread=1, seed=1)
    assert_close(function(x, jnp.asarray(weight)), function(x, weight))

    def gradient(x):
        return jax.grad(lambda w: (function(x, w) ** 2).sum())(jnp.asarray(weight))

    assert_close(gradient(x.astype(np.float64)), gradient(jnp.asarray(x)))


def test_integers_become_the_default_floats():
    x = np.array([[1, 0, 3]])
    for is_wide, dtype in [(False, np.float32), (True, np.float64)]:
        with jax.enable_x64(is_wide):
            result = sf.softmax(jnp.asarray(x), temperature=jnp.array([2]))
        assert_close(result, sf.softmax(x / 2).astype(dtype))
    assert sf.logsumexp(np.array([2**40]), mask=jnp.zeros(1)) == 2.0**40


def test_a_logsumexp_as_a_state_has_its_gradient():
    def merged(first, second):
        states = [sf.SoftmaxState(first, 1), sf.SoftmaxState(second, 2)]
        return sf.merge_states(states).logsumexp.sum()

    def plain(first, second):
        return jnp.logaddexp(first, second + np.log(2)).sum()

    halves = jnp.asarray(normal((2, 5)))
    assert_close(*(jax.grad(each, (0, 1))(*halves) for each in (merged, plain)))


def test_the_default_workspace_serves_millions_of_rows():
    def loss(x, target):
        return sf.linear_cross_entropy(x, jnp.ones((3, 2)), target)

    rows = 5_000_000
    shapes = jax.ShapeDtypeStruct((rows, 2), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    assert jax.jit(jax.grad(loss)).lower(*shapes).out_info.shape == (rows, 2)


def test_empty_arrays():
    assert jax.grad(lambda x: sf.softmax(x).sum())(jnp.zeros((0, 4))).shape == (0, 4)
    np.testing.assert_array_equal(sf.logsumexp(jnp.zeros((2, 0))), [-np.inf] * 2)
    np.testing.assert_array_equal(sf.attention(jnp.ones((3, 8)), *[jnp.ones((0, 8))] * 2), 0)


def test_a_scale_in_an_array_must_not_be_traced():
    x = jnp.arange(3.0)
    np.testing.assert_array_equal(sf.softmax(x, scale=1 / jnp.sqrt(4)), sf.softmax(x, scale=0.5))
    for transform in (jax.jit, jax.grad):
        with pytest.raises(ValueError, match=r"scale is a traced array; .* temperature=1 / scale"):
            transform(lambda scale: sf.logsumexp(x, scale=scale))(0.5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sf.softmax(x, 2), IndexError, "softmax: dim is 2"),
        (lambda x: sf.softmax(x, scale=np.nan), ValueError, "softmax: scale is nan"),
        (lambda x: sf.softmax(x, mask=x[:, :2]), ValueError, "softmax: mask has shape"),
        (lambda x: sf.softmax(x, out=x), TypeError, "JAX arrays cannot be written"),
        (lambda x: sf.softmax(x, dtype=np.float64), TypeError, "expected jax_enable_x64"),
        (lambda x: sf.softmax(x, dropout=0.5), ValueError, "there is no seed"),
        (lambda x: sf.softmax(x * 1j), TypeError, "softmax: x has type complex64"),
        (lambda x: sf.softmax(x, mask=x.astype(int)), TypeError, "Convert a 0/1 mask to bool"),
        (lambda x: sf.softmax(x, mask=torch.ones(3)), TypeError, "expected a JAX array"),
        (lambda x: sf.softmax_matmul(x, x), ValueError, "softmax_matmul: v has shape"),
        (
            jax.grad(lambda x: sf.cross_entropy(x, [0, 1], class_weight=x[0])),
            ValueError,
            "class_weight needs a gradient",
        ),
    ],
)
def test_mistakes_are_named(call, error, message):
    for transformed in (call, jax.jit(call)):
        with pytest.raises(error, match=message):
            transformed(jnp.ones((2, 3)))


def test_a_target_out_of_range(place):
    def losses():
        return np.asarray(sf.cross_entropy(jnp.ones((2, 3)), [1, 3], reduction="none"))

    if place.platform == "cpu":
        with pytest.raises(jax.errors.JaxRuntimeError, match="cross_entropy: target holds 3"):
            losses()
    else:
        np.testing.assert_allclose(losses(), [np.log(3), np.nan], rtol=1e-6)


def test_scratch_memory_serves_each_kind_of_gpu_that_the_process_has(monkeypatch):
    from softfuse._frameworks.jax import xla

    kinds = {2: "L4", 3: "H100", 5: "L4"}
    gpus = [SimpleNamespace(local_hardware_id=n, device_kind=kind) for n, kind in kinds.items()]
    monkeypatch.setattr(jax, "local_devices", lambda **_: gpus)
    sizes = {2: 16, 3: 48}
    monkeypatch.setattr(xla._native, "xla_workspace_size", lambda _, gpu: sizes.pop(gpu))
    assert xla.workspace_size("", is_cuda=True) == 48
    assert not sizes
