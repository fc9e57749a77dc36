"""Axes, strides, alignment, `out=` and working in place."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse as sf
from backends import OPERATIONS, bits, normal
from reference import DTYPES, Reference

GUARD = 7


@st.composite
def strided(draw, shape, dtype, *, may_broadcast):
    """A view of `shape` into a larger buffer of GUARD, and that buffer."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -3] + [0] * may_broadcast)) for _ in shape]
    sizes = [
        shape[axis] * max(abs(steps[axis]), 1) + draw(st.sampled_from([0, 0, 1])) for axis in order
    ]
    offset = draw(st.integers(0, 7))
    buffer = np.full(offset + int(np.prod(sizes)) + 8, GUARD, dtype)
    view = buffer[offset:-8].reshape(sizes).transpose(np.argsort(order))
    view = view[(*(slice(None, None, step or 1) for step in steps), ...)]
    kept = (
        slice(min(size, 1) if step == 0 else size) for size, step in zip(shape, steps, strict=True)
    )
    return view[(*kept, ...)], buffer


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 0, 7, 6]), min_size=1, max_size=4))
    long = draw(st.sampled_from([0, 31, 33, 64, 130, 300, 1024, 1100, 2500, 9000]))
    if long and len(shape) < 4:
        shape[draw(st.integers(0, len(shape) - 1))] = long
    axis = st.integers(-len(shape), len(shape) - 1)
    dim = draw(
        axis | axis | st.none() | st.lists(axis, unique_by=lambda a: a % len(shape)).map(tuple)
    )

    dtype = draw(st.sampled_from(DTYPES))
    x, _ = draw(strided(shape, dtype, may_broadcast=True))
    seed = draw(st.integers(0, 1000))
    x[...] = normal(x.shape, dtype, draw(st.sampled_from([1, 4, 30])), seed)
    chance = np.random.default_rng(seed).random(x.shape)
    x[chance < draw(st.sampled_from([0, 0, 0.3, 0.95]))] = -np.inf
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf]), max_size=2)) if x.size else []:
        x.flat[draw(st.integers(0, x.size - 1))] = special
    options = draw(st.sampled_from([{}, {}, {"scale": -0.5}, {"softcap": 4.0, "temperature": 0.8}]))
    return np.broadcast_to(x, shape), dim, options, draw(strided(shape, dtype, may_broadcast=False))


@settings(max_examples=300)
@given(case=cases())
def test_any_shape_strides_axes_and_values(backend, case):
    x, dim, options, (out, buffer) = case
    before = bits(x)
    reference = Reference(x, dim, **options)
    for operation in OPERATIONS:
        reference.check(operation, backend.call(operation, x, dim, **options))
    reference.check_softmax(backend.call("softmax", x, dim, out=out, **options))
    out[...] = GUARD
    assert (buffer == GUARD).all(), "a gap in out was written"
    assert bits(x) == before


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [3, 64, 197, 2500, 70_001])
def test_every_alignment_of_x_and_out(backend, dtype, length):
    x = normal((3, length), dtype)
    expected = backend.call("softmax", x)
    for x_offset, out_offset in [
        (0, 1),
        (1, 0),
        (1, 1),
        (2, 7),
        (3, 4),
        (4, 4),
        (5, 2),
        (6, 3),
        (7, 7),
    ]:
        source = np.full(x.size + 16, np.nan, dtype)[x_offset:][: x.size].reshape(x.shape)
        source[...] = x
        buffer = np.full((2, x.size + 16), GUARD, dtype)
        placed = backend.put(buffer)
        out = placed[0, out_offset:][: x.size].reshape(x.shape)
        sf.softmax(backend.put(source), out=out)
        buffer = backend.get(placed)
        assert bits(buffer[0, out_offset:][: x.size]) == bits(expected)
        buffer[0, out_offset:][: x.size] = GUARD
        assert (buffer == GUARD).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [35, 70])
@pytest.mark.parametrize("length", [16, 100, 511, 1030, 4096, 9001, 17_000])
def test_transposed_rows_with_a_contiguous_result(backend, dtype, rows, length):
    """On a GPU, those of a block, of a cluster, and those that are read twice."""
    x = normal((2, length, rows), dtype).swapaxes(1, 2)
    x[0, 1, -1], x[0, 2, 0], x[0, 3], x[1, -1, :-2] = np.nan, np.inf, -np.inf, -np.inf
    reference = Reference(x)
    for operation in ("softmax", "log_softmax"):
        buffer = np.full((2, rows + 1, length + 4), GUARD, dtype)
        out = buffer[:, :rows, :length]
        reference.check(operation, backend.call(operation, x, out=out))
        out[...] = GUARD
        assert (buffer == GUARD).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("length", "padding"), [(9, 0), (197, 0), (2049, 5), (300_001, 1)])
def test_a_result_too_large_for_the_caches(cpu, dtype, length, padding):
    rows = normal((3, length), dtype)
    copies = 9 * 2**20 // rows.nbytes + 1
    buffer = np.full(3 * copies * (length + padding) + 64, GUARD, dtype)
    out = buffer[3:-61].reshape(-1, length + padding)[:, :length]
    sf.set_num_threads(2)
    cpu.call("softmax", np.tile(rows, (copies, 1)), out=out)
    assert out.tobytes() == cpu.call("softmax", rows).tobytes() * copies
    out[...] = GUARD
    assert (buffer == GUARD).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("operation", ["softmax", "log_softmax"])
def test_in_place(backend, dtype, operation):
    for shape, dim in [
        ((70, 3), 1),
        ((9, 197), 1),
        ((9, 2500), 1),
        ((2, 600_001), 1),
        ((700, 70), 0),
    ]:
        x = normal(shape, dtype)
        expected = backend.call(operation, x, dim)
        assert bits(backend.call(operation, x, dim, out=x)) == bits(expected)


def test_only_the_last_stride_is_contiguous(backend):
    x = normal((2, 4, 8)).swapaxes(0, 1)
    assert bits(backend.call("softmax", x)) == bits(backend.call("softmax", x.copy()))


def test_the_strides_of_out_are_followed(backend):
    x = normal((2, 3))
    larger = np.full((2, 6), GUARD, np.float32)
    backend.call("softmax", x, 0, out=larger[:, ::2])
    Reference(x, 0).check_softmax(larger[:, ::2])
    assert (larger[:, 1::2] == GUARD).all()


def test_more_row_axes_than_a_kernel_walks(backend):
    x = normal((3,) * 10 + (4,))[(slice(2),) * 10]
    temperature = 1 + np.abs(normal((2,) * 10))
    reference = Reference(x, temperature=temperature)
    for operation in OPERATIONS:
        reference.check(operation, backend.call(operation, x, temperature=temperature))


def test_more_small_problems_than_a_grid_axis_holds(backend):
    x = normal((70_000, 3, 4))
    for dim in (1, 2):
        halves = [backend.call("softmax", half, dim) for half in np.split(x, 2)]
        assert bits(backend.call("softmax", x, dim)) == bits(np.concatenate(halves))


def test_a_0d_array_is_one_row(backend):
    x = np.array(3, np.float32)
    for dim in (-1, 0, None):
        assert backend.call("softmax", x, dim) == 1
        assert backend.call("logsumexp", x, dim, keepdim=True).shape == ()


def test_numpy_spellings_and_keepdim(backend):
    x = normal((2, 3, 4))
    assert bits(backend.call("softmax", x, axis=1)) == bits(backend.call("softmax", x, dim=1))
    assert backend.call("logsumexp", x, axis=(0, 2), keepdims=True).shape == (1, 3, 1)
    assert backend.call("logsumexp", x, np.int64(1), keepdim=True).shape == (2, 1, 4)
    assert backend.call("logsumexp", x, axis=None).shape == ()
