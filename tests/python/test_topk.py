"""softmax_topk's order and values. Its gradient is in test_gradients.py."""

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal
from reference import BFLOAT16, DTYPES, Reference, reduced_dtype


def check(backend, x, k, **options):
    reference = Reference(x, **options)
    order = np.lexsort((-reference.scores, ~reference.visible))[..., :k]
    for log in (False, True):
        values, indices = backend.call("softmax_topk", x, k, log=log, **options)
        assert (values.dtype, indices.dtype) == (reduced_dtype(x.dtype), np.int64)
        np.testing.assert_array_equal(indices, order)
        whole = (reference.log_softmax if log else reference.softmax).astype(values.dtype)
        np.put_along_axis(whole, order, values, -1)
        reference.check("log_softmax" if log else "softmax", whole)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [1, 9, 64, 513, 8192, 8193, 50_257])
def test_every_k(backend, dtype, length):
    x = normal((3, length), dtype)
    for k in sorted({min(k, length) for k in (1, 2, 50, 256, 600, length)}):
        check(backend, x, k)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("length", [2, 7, 8, 17, 100, 129, 256, 257, 512, 513, 1024])
def test_many_short_rows(backend, dtype, length):
    x = normal((261, length + 1), dtype)
    for k in sorted({min(k, length) for k in (2, 7, 16, 17, 64, 65, 128, 129)}):
        check(backend, x[:, 1:], k)
        alone = backend.call("softmax_topk", x[77, 1:].copy(), k)[0]
        assert bits(backend.call("softmax_topk", x[:, 1:], k)[0][77]) == bits(alone)


@pytest.mark.parametrize("k", [3, 9000])
def test_a_row_whose_lists_merge_twice(backend, k):
    check(backend, normal((2, 300_001), BFLOAT16), k)


@pytest.mark.parametrize("length", [40, 300, 900, 20_000])
def test_sorted_rows_ties_and_hidden_entries(backend, length):
    ramp = np.linspace(-3, 3, length, dtype=np.float32)
    zeros = np.zeros(length, np.float32)
    zeros[::2] = -0.0
    x = np.stack([ramp, -ramp, zeros, np.round(ramp), np.where(ramp > 2.9, ramp, -np.inf)])
    mask = np.random.default_rng(0).random(x.shape) < 0.5
    for k in sorted({min(k, length) for k in (1, 8, 30, 129, 257, 512, 700)}):
        check(backend, x, k)
        check(backend, x, k, mask=mask, scale=-2.0)
        check(backend, x, k, lengths=np.array([0, 1, 7, length, 20]), temperature=0.5)


def test_any_layout(backend):
    x = normal((4, 300, 5))
    for view in (x.transpose(2, 0, 1), x[::-1, ::-1, 1], x[0, 1:, 0], x[:0].transpose(0, 2, 1)):
        check(backend, view, 7)
    assert backend.call("softmax_topk", x, 0)[0].shape == (4, 300, 0)


@pytest.mark.parametrize("length", [10, 20_000])
def test_renormalize(backend, length):
    x = normal((3, length))
    for log, operation in ((False, "softmax"), (True, "log_softmax")):
        values, indices = backend.call("softmax_topk", x, 5, log=log, renormalize=True)
        Reference(np.take_along_axis(x, indices, -1)).check(operation, values)
    values, _ = backend.call("softmax_topk", x, 5, renormalize=True, lengths=[0, 1, length])
    assert values[:2].tolist() == [[0] * 5, [1, 0, 0, 0, 0]]


@pytest.mark.parametrize("length", [10, 20_000])
@pytest.mark.parametrize("renormalize", [False, True])
def test_special_rows_keep_their_indices_distinct(backend, length, renormalize):
    x = normal((5, length))
    x[0, 7], x[1, 7], x[2], x[3] = np.nan, np.inf, -np.inf, np.nan
    values, indices = backend.call("softmax_topk", x, 6, renormalize=renormalize)
    assert np.isnan(values[:4]).all()
    assert np.isfinite(values[4]).all()
    assert indices[:2, 0].tolist() == [7, 7]
    assert all(
        len(set(row)) == 6 and 0 <= min(row) <= max(row) < length for row in indices.tolist()
    )


def test_a_rows_bits_do_not_depend_on_its_batch(backend):
    x = normal((260, 50_257))
    alone = bits(backend.call("softmax_topk", x[3].copy(), 50)[0])
    for rows in (9, 260):
        assert bits(backend.call("softmax_topk", x[:rows], 50)[0][3]) == alone


def test_the_result_is_named_and_k_is_checked():
    assert sf.softmax_topk([0.0, 2.0, 1.0], 2).indices.tolist() == [1, 2]
    for k in (-1, 4, 2**40):
        with pytest.raises(
            ValueError, match=f"softmax_topk: k is {k}; expected 0 to the row length"
        ):
            sf.softmax_topk([0.0, 2.0, 1.0], k)
    with pytest.raises(ValueError, match="x is 0-d"):
        sf.softmax_topk(1.0, 1)


@pytest.mark.parametrize("length", [100, 4096, 20_000])
def test_a_bad_temperature_leaves_the_indices_sound(cuda, length):
    options = {"mask": np.arange(length) >= length - 10, "temperature": np.zeros(1, np.float32)}
    values, [indices] = cuda.call("softmax_topk", normal((1, length)), 50, **options)
    assert np.isnan(values).all()
    assert sorted(indices[:10].tolist()) == list(range(length - 10, length))
    assert indices[10:].tolist() == list(range(40))
