"""mask, lengths, causal, window and piece."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse as sf
from backends import OPERATIONS, bits, normal
from reference import BFLOAT16, DTYPES, Reference, visible

# Around the edges of a lane's share, a warp's, a leaf, a block and a cluster.
LENGTHS = [1, 7, 16, 33, 128, 197, 1024, 1025, 1280, 2049, 4096, 30_001, 131_072]


def option_sets(shape, dtype):
    generator = np.random.default_rng(1)
    *rows, length = shape
    keep = generator.random(shape[1:]) < 0.7
    keep[0] = False
    added = np.where(keep, normal(shape[1:], seed=2), -np.inf)
    lengths = generator.integers(-1, length + 3, (rows[0], 1))
    return [
        {"mask": keep},
        {"mask": added.astype(dtype), "scale": 0.3},
        {"mask": added.astype(np.float32)[-1], "softcap": 5.0, "temperature": 0.5},
        {"mask": np.asfortranarray(keep), "lengths": lengths.astype(np.int32)},
        {"causal": "upper_left", "scale": -1.0},
        {"causal": "lower_right", "lengths": lengths, "window": (length // 3, None)},
    ]


def poisoned(x, **options):
    """With NaN wherever the options hide it."""
    masking = {key: options[key] for key in options.keys() - {"scale", "softcap", "temperature"}}
    return np.where(visible(x.shape, **masking), x, np.nan).astype(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
def test_every_option_at_every_length(backend, dtype, length):
    shape = (2, 35 if length < 300 else 3, length)
    options_here = option_sets(shape, dtype)
    for options in options_here if length < 5000 else options_here[1::4]:
        x = poisoned(normal(shape, dtype), **options)
        reference = Reference(x, **options)
        for operation in OPERATIONS:
            reference.check(operation, backend.call(operation, x, **options))


@pytest.mark.parametrize("shape", [(2, 600_001), (12, 400_001)])
def test_rows_across_the_machine(backend, shape):
    x = normal(shape, BFLOAT16)
    options = {
        "mask": normal(shape[1], BFLOAT16),
        "lengths": shape[1] - 77 ** np.arange(shape[0]) % 500_000,
    }
    Reference(x, **options).check_softmax(backend.call("softmax", x, **options))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16], ids=str)
@pytest.mark.parametrize("shape", [(9, 7001), (9, 70_003), (3, 131_072), (14, 600_001)])
def test_a_boolean_mask_of_long_rows(backend, dtype, shape):
    # Rows of the mask and of x start at different phases, and true is any byte but 0.
    bytes_ = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 128]), (shape[0], shape[1] + 2))
    bytes_[1], bytes_[2, :5000] = 0, 0
    shown = bytes_[:, 2:] != 0
    x = poisoned(normal(shape, dtype), mask=shown)
    options = {"scale": -0.5} if shape[1] > 20_000 else {}
    reference = Reference(x, mask=shown, **options)
    mask = (bytes_ if backend.is_cuda else bytes_.clip(max=1)).view(bool)[:, 2:]
    for operation in OPERATIONS:
        reference.check(operation, backend.call(operation, x, mask=mask, **options))


@settings(max_examples=60)
@given(data=st.data())
def test_any_axes_strides_and_broadcast(backend, data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 5, 9, 40]), min_size=1, max_size=3)))
    axes = range(len(shape))
    dim = tuple(sorted(data.draw(st.sets(st.sampled_from(axes), min_size=1))))
    order = data.draw(st.permutations(axes))
    x = normal([shape[axis] for axis in order], data.draw(st.sampled_from(DTYPES)))
    x = x.transpose(np.argsort(order))[..., :: data.draw(st.sampled_from([1, -1]))]

    def broadcastable(sizes):
        return [data.draw(st.sampled_from([size, 1])) for size in sizes]

    mask = normal(broadcastable(shape)[data.draw(st.integers(0, len(shape))) :], seed=3)
    rows = broadcastable(size for axis, size in enumerate(shape) if axis not in dim)
    options = {
        "mask": np.asarray(mask > -2) if data.draw(st.booleans()) else mask,
        "lengths": np.asarray(np.random.default_rng(0).integers(0, 50, rows)),
    }
    options = {key: value for key, value in options.items() if data.draw(st.booleans())}
    operation = data.draw(st.sampled_from(OPERATIONS))
    Reference(x, dim, **options).check(operation, backend.call(operation, x, dim, **options))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"causal": "upper_left"}, ["1000", "1100"]),
        ({"causal": "lower_right"}, ["1110", "1111"]),
        ({"causal": "lower_right", "lengths": 3}, ["1100", "1110"]),
        ({"causal": "lower_right", "lengths": 1}, ["0000", "1000"]),
        ({"causal": "lower_right", "window": (1, 5)}, ["0110", "0011"]),
        ({"causal": True}, ["100", "110", "111"]),
        ({"window": (0, 1)}, ["110", "011", "001"]),
        ({"window": (None, 1)}, ["110", "111", "111"]),
        ({"window": (1, None)}, ["111", "111", "011"]),
        ({"lengths": [-5, 2, 99]}, ["000", "110", "111"]),
        ({"causal": True, "piece": (1, 3)}, ["00", "10", "11"]),
        ({"lengths": 5, "piece": (3, 9)}, ["1100"]),
        ({"mask": [True, False, True]}, ["101"]),
    ],
)
def test_what_each_option_keeps(backend, options, rows):
    keep = np.array([[int(each) for each in row] for row in rows], np.float32)
    for scale in (1.0, 0.0, -1.0):
        result = backend.call("softmax", np.zeros_like(keep), scale=scale, **options)
        np.testing.assert_allclose(result, keep / np.maximum(keep.sum(1, keepdims=True), 1), 1e-6)


@pytest.mark.parametrize("length", [40, 5000])
def test_pieces_count_in_the_whole_row(backend, length):
    x = normal((2, 9, length))
    options = {"causal": "lower_right", "window": (length // 2, None)}
    options["lengths"] = np.array([[length - 3], [5]])
    cuts = [0, 3, length // 2, length]
    pieces = [(x[..., a:b], (a, length)) for a, b in itertools.pairwise(cuts)]
    states = [backend.call("softmax_state", part, piece=piece, **options) for part, piece in pieces]
    state = backend.call("merge_states", states)
    for operation in ("softmax", "log_softmax"):
        parts = [
            backend.call(operation, part, piece=piece, state=state, **options)
            for part, piece in pieces
        ]
        Reference(x, **options).check(operation, np.concatenate(parts, -1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [4, 64, 3000])
def test_special_values_under_a_mask(backend, dtype, length):
    lowest = float(np.finfo(np.float32 if dtype == BFLOAT16 else dtype).min) * 0.99
    x, mask = np.zeros((2, 7, length), dtype)
    mask[0] = lowest  # Finite, so the row is uniform...
    x[1], mask[1] = lowest, lowest  # ...also where the sum overflows.
    x[2] = -np.inf
    x[3, 0], mask[3, 0] = np.inf, -np.inf
    x[4, 0], mask[4, 0] = -np.inf, np.inf
    mask[5, 1], mask[5, 2] = np.nan, -np.inf
    mask[6, 1] = np.inf
    for operation in OPERATIONS:
        Reference(x, mask=mask).check(operation, backend.call(operation, x, mask=mask))
    result = backend.call("softmax", x, mask=mask).astype(np.float64)
    np.testing.assert_allclose(result[:2], 1 / length, 1e-2)
    assert not result[2].any()
    assert result[3, 0] == result[4, 0] == 0
    assert np.isnan(result[5:]).all()


def test_a_float64_mask_on_float32_stays_finite(backend):
    mask = np.full(5, np.finfo(np.float64).min)
    result = backend.call("softmax", np.zeros(5, np.float32), mask=mask)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, 0.2, 1e-6)


@pytest.mark.parametrize("length", [197, 512, 5001, 60_001])
def test_a_masked_rows_bits_do_not_depend_on_its_batch(backend, length):
    x, mask = normal((70, length), BFLOAT16), normal(length, BFLOAT16, seed=1)
    options = {"mask": mask, "lengths": length - 9}
    together = backend.call("softmax", x, **options)
    for row in (1, 69):
        assert bits(backend.call("softmax", x[row].copy(), **options)) == bits(together[row])


def test_hidden_entries_are_not_read(cpu):
    """Each row is a page of visible entries, and then one that may not be touched."""
    length, page = mmap.PAGESIZE // 2, mmap.PAGESIZE
    x = np.frombuffer(mmap.mmap(-1, 4 * page), np.float32).reshape(2, length)
    for row in x:
        address = ctypes.c_void_p(row.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    for options in ({"lengths": length // 2}, {"causal": "upper_left"}):
        assert sf.softmax(x, **options).sum() == pytest.approx(2)
        assert sf.softmax_topk(x, 1, **options).indices.tolist() == [[0], [0]]
        assert np.isfinite(sf.cross_entropy(x, [0, 0], label_smoothing=0.1, **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones(4, int)}, TypeError, "mask has type int64; expected booleans or float"),
        ({"mask": [1, 0, 1, 0]}, TypeError, "mask holds int64"),
        ({"mask": np.ones(3, bool)}, ValueError, r"shape \(3,\); expected one that broadcasts to"),
        ({"mask": np.ones((1, 2, 3, 4), bool)}, ValueError, "mask has shape"),
        ({"lengths": np.ones(2, int)}, ValueError, r"lengths has shape \(2,\); expected \(2, 3\)"),
        ({"lengths": 2.0}, TypeError, "lengths holds float64; expected integers"),
        ({"causal": True}, ValueError, '3 queries and 4 keys.*"upper_left".*"lower_right"'),
        ({"window": (1, 1)}, ValueError, "window is given for 3 queries and 4 keys"),
        ({"causal": "left"}, ValueError, "causal is 'left'"),
        ({"causal": 1}, TypeError, "causal is of type int"),
        ({"causal": "upper_left", "dim": 1}, ValueError, "dim is not the last axis"),
        ({"causal": "upper_left", "window": (-1, 0)}, ValueError, "window has -1 on the left"),
        ({"window": 3}, TypeError, r"window is of type int; expected \(left, right\)"),
        ({"piece": (1, 4)}, ValueError, r"piece is \(1, 4\)"),
        ({"piece": (-1, 9)}, ValueError, r"piece is \(-1, 9\)"),
        ({"piece": (0, None)}, ValueError, r"piece is \(0, None\)"),
    ],
)
def test_bad_options(backend, options, error, message):
    with pytest.raises(error, match=f"softmax: .*{message}"):
        backend.call("softmax", np.zeros((2, 3, 4), np.float32), **options)


def test_out_may_not_be_the_mask():
    x, mask = np.zeros((2, 4))
    with pytest.raises(ValueError, match="out overlaps mask"):
        sf.softmax(x, mask=mask, out=mask)
