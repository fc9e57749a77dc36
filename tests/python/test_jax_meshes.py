"""JAX arrays that are sharded over a mesh of four devices."""

import random

import numpy as np
import pytest

import softfuse as sf

jax = pytest.importorskip("jax")
pytest.importorskip("torch")

import jax.numpy as jnp  # noqa: E402

from every_operation import calls_without_dropout  # noqa: E402

CALLS = calls_without_dropout(4)


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    kinds = (jax.sharding.AxisType[request.param],) * 2
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield jax.make_mesh((2, 2), ("a", "b"), kinds, devices=jax.devices("cpu")[:4])


def spread(array, mesh, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def arrays_of(name):
    return [jnp.asarray(each.detach().numpy()) for each in CALLS[name][1]]


def step(name):
    function, tensors = CALLS[name]

    def total(*arguments):
        results = jax.tree.leaves(function(*arguments))
        return sum(jnp.sin(each).sum() for each in results), results

    moving = [place for place, each in enumerate(tensors) if each.requires_grad]
    return jax.jit(jax.grad(total, moving, has_aux=True))


def assert_close(found, expected):
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-9, atol=1e-9)


def has_a_gather(function, *arguments):
    return "all-gather" in jax.jit(function).lower(*arguments).compile().as_text()


@pytest.mark.parametrize("name", CALLS)
def test_any_sharding(mesh, name):
    arrays, chance = arrays_of(name), random.Random(name)

    def at_random(array):
        spec = [()] * array.ndim
        for along in chance.sample(mesh.axis_names, 2):
            axis = chance.randrange(array.ndim)
            if array.shape[axis] % (2 << len(spec[axis])) == 0:
                spec[axis] += (along,)
        return spread(array, mesh, *[each or None for each in spec])

    expected = step(name)(*arrays)
    with jax.set_mesh(mesh):
        for _ in range(2):
            assert_close(step(name)(*map(at_random, arrays)), expected)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"packed"}))
def test_a_sharded_batch_is_never_gathered(mesh, name):
    arrays = arrays_of(name)
    sharded = [
        spread(each, mesh, ("a", "b") if each.shape[:2] in ((4, 4), (4, 2), (4, 1)) else None)
        if each.shape != (4, 1, 8)
        else each
        for each in arrays
    ]
    with jax.set_mesh(mesh):
        assert not has_a_gather(step(name), *sharded)


def test_rows_stay_sharded(mesh):
    x = jnp.arange(32.0).reshape(4, 8)
    for spec, options in [
        (("a", None), {}),
        (("b", "a"), {}),
        (("a", None), {"causal": "upper_left"}),
        (("a", None), {"dropout": 0.5, "seed": 1}),
    ]:
        found = sf.softmax(sharded := spread(x, mesh, *spec), **options)
        assert found.sharding.is_equivalent_to(sharded.sharding, 2)
        assert_close(found, sf.softmax(x, **options))


def test_heads_in_groups_are_never_gathered(mesh):
    q, k, v = (spread(each, mesh, "a", "b") for each in arrays_of("attention")[:3])
    gradient = jax.grad(lambda *x: sf.attention(*x, causal="lower_right").sum(), (0, 1, 2))
    with jax.set_mesh(mesh):
        assert not has_a_gather(gradient, q, k, v)


def test_gradients_that_a_linear_loss_keeps_count_once(mesh, keep):
    x, weight, target, bias = arrays = arrays_of("linear_cross_entropy")
    expected = step("linear_cross_entropy")(*arrays)
    with jax.set_mesh(mesh):
        x, target = (spread(each, mesh, "a", "b") for each in (x, target))
        assert_close(step("linear_cross_entropy")(x, weight, target, bias), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f),
        lambda f: jax.vmap(jax.grad(lambda x: jnp.sin(f(x)).sum())),
        lambda f: lambda x: jax.jvp(f, [x], [x])[1],
        lambda f: jax.grad(lambda x: jnp.sin(jax.grad(lambda y: jnp.sin(f(y)).sum())(x)).sum()),
    ],
    ids=["vmap", "vmap of grad", "jvp", "grad of grad"],
)
@pytest.mark.parametrize(
    "function",
    [lambda x: sf.attention(x, x, x), lambda x: sf.cross_entropy(x, x * x, dim=-1)],
    ids=["attention", "a mean"],
)
def test_transformations(mesh, transform, function):
    x = arrays_of("softmax")[0]
    expected = jax.jit(transform(function))(x)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(transform(function))(spread(x, mesh, "a", "b")), expected)


def test_a_mean_is_the_same_on_a_machine_with_one_device(mesh, monkeypatch):
    arrays = arrays_of("cross_entropy")
    expected = step("cross_entropy")(*arrays)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert_close(step("cross_entropy")(*arrays), expected)
    with jax.set_mesh(mesh):
        assert_close(step("cross_entropy")(spread(arrays[0], mesh, "a"), *arrays[1:]), expected)
