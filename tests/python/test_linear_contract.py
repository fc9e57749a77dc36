"""The linear operations: special values, ties, arrays, errors, repeatability and memory."""

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal
from reference import DTYPES, kept_by_dropout
from softfuse._frameworks import framework_for

every_type = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# In one block, in one cluster, and in many leaves.
every_width = pytest.mark.parametrize("classes", [10, 1000, 5001])
ROWS = 130


def layer(rows, features, classes, dtype=np.float32):
    weight = normal((classes, features), dtype, 3 / features**0.5, seed=1)
    return normal((rows, features), dtype, 1), weight


def wide(array):
    return np.asarray(array, np.float64)


def special_rows(rows, classes):
    """The first seven."""
    logits = normal((rows, classes), np.float32)
    logits[0] = -np.inf
    logits[1, :-1] = -np.inf
    logits[2, -1] = np.nan
    logits[3, classes // 2] = np.inf
    logits[4] = np.finfo(np.float32).min
    logits[5] = 1e8
    logits[6, 1:] = -np.inf
    return logits


@every_type
@every_width
@pytest.mark.parametrize("options", [{}, {"lengths": 2**40}], ids=["plain", "masked"])
def test_special_rows_are_those_of_softmax(backend, dtype, classes, options):
    x, weight = np.zeros((ROWS, 8), dtype), np.zeros((classes, 8), dtype)
    logits = special_rows(ROWS, classes)
    for name in ("softmax", "log_softmax"):
        expected = wide(getattr(sf, name)(logits, dtype=dtype, **options))
        close = {"rtol": 2e-2 if dtype.itemsize == 2 else 1e-5, "atol": 1e-6}
        result = backend.call(f"linear_{name}", x, weight, residual=logits, **options)
        np.testing.assert_allclose(wide(result), expected, **close)
        for row in range(7):
            result = backend.call(f"linear_{name}", x, weight, logits[row], **options)
            np.testing.assert_allclose(wide(result), expected[[row] * ROWS], **close)
    values, indices = backend.call("linear_softmax_topk", x, weight, 4, residual=logits, **options)
    expected = sf.softmax_topk(logits, 4, **options)
    np.testing.assert_array_equal(indices, expected.indices)
    np.testing.assert_allclose(values, expected.values, rtol=1e-5)


@every_type
@pytest.mark.parametrize("classes", [4, 10, 200])
@pytest.mark.parametrize("options", [{}, {"renormalize": True, "log": True}], ids=["all", "chosen"])
def test_a_routers_special_rows_and_ties_are_those_of_topk(backend, dtype, classes, options):
    x, weight = np.zeros((3, 8), dtype), np.zeros((classes, 8), dtype)
    logits = special_rows(8, classes)
    logits[7] = logits[7].round()
    expected = sf.softmax_topk(logits, 4, **options)
    for row, bias in enumerate(logits):
        values, indices = backend.call("linear_softmax_topk", x, weight, 4, bias, **options)
        np.testing.assert_array_equal(indices, expected.indices[[row] * 3])
        np.testing.assert_allclose(values, expected.values[[row] * 3], rtol=1e-5, atol=1e-6)

    # Past the last class, a tile multiplies this by zeros.
    x[:, 0], weight[:, 0] = np.inf, -1
    indices = backend.call("linear_softmax_topk", x, weight, 4, **options)[1]
    np.testing.assert_array_equal(indices, [range(4)] * 3)


@every_type
@every_width
def test_a_nan_stays_in_its_row(backend, dtype, classes):
    x, weight = layer(ROWS, 24, classes, dtype)
    clean = backend.call("linear_softmax", x, weight)
    x[5, 3] = np.nan
    result = backend.call("linear_softmax", x, weight)
    assert np.isnan(wide(result[5])).all()
    assert bits(np.delete(result, 5, 0)) == bits(np.delete(clean, 5, 0))


@every_width
def test_hidden_classes_and_rows_may_hold_anything(device, classes):
    torch = pytest.importorskip("torch")
    arrays = [*layer(ROWS, 24, classes), normal(classes)]
    lengths = torch.full((ROWS,), classes - 3, device=device)
    lengths[7] = 0
    upstream = torch.from_numpy(normal((ROWS, classes))).to(device)

    def results():
        leaves = [torch.tensor(each, device=device, requires_grad=True) for each in arrays]
        out = sf.linear_softmax(*leaves, lengths=lengths)
        chosen = sf.linear_softmax_topk(*leaves[:2], 3, leaves[2], lengths=lengths).values
        return out, chosen, *torch.autograd.grad([out, chosen], leaves, [upstream, upstream[:, :3]])

    clean = results()
    arrays[0][7] = arrays[1][-2] = arrays[2][-1] = np.nan
    arrays[1][-1, 0] = np.inf
    torch.testing.assert_close(results(), clean, rtol=0, atol=0)
    assert not clean[0][7].any()
    assert not clean[2][7].any()


def test_a_long_row_of_float16(backend):
    x, weight = np.ones((2, 8), np.float16), np.zeros((70_000, 8), np.float16)
    np.testing.assert_allclose(backend.call("linear_log_softmax", x, weight), -11.156, atol=5e-3)
    bias = np.full(70_000, -np.inf, np.float16)
    bias[50_000] = 10
    assert backend.call("linear_softmax", x, weight, bias).nonzero()[1].tolist() == [50_000] * 2


def test_a_float16_product_may_pass_float16s_range(backend):
    x, weight = np.full((ROWS, 64), 300, np.float16), np.full((4, 64), 300, np.float16)
    assert (backend.call("linear_softmax", x, weight) == 0.25).all()


@pytest.mark.parametrize("rows", [1, ROWS])
def test_float32_operands_may_be_huge_and_tiny(backend, rows):
    x, weight = layer(rows, 24, 300)
    expected = backend.call("linear_softmax", x, weight)
    for factor in (np.float32(2.0**115), np.float32(2.0**-115)):
        result = backend.call("linear_softmax", x * factor, weight / factor)
        np.testing.assert_allclose(result, expected, rtol=1e-3)


@every_type
@every_width
def test_a_bias_and_a_residual_of_any_type(backend, dtype, classes):
    x, weight = layer(3, 24, classes)
    bias, residual = normal(classes, dtype), normal((3, classes), dtype)
    for options, added in (({}, 0), ({"residual": residual}, wide(residual))):
        expected = sf.softmax(wide(x) @ wide(weight).T + wide(bias) + added)
        result = backend.call("linear_softmax", x, weight, bias, **options)
        np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("k", [1, 32, 50, 300])
def test_sorted_rows_and_equal_scores(backend, dtype, k):
    """In a rising row every entry is, when it is met, the best so far."""
    x = np.zeros((3, 8), dtype)
    x[:, 0] = 1, -1, 0
    weight = np.zeros((2000, 8), dtype)
    weight[:, 0] = np.arange(2000) / 128
    indices = backend.call("linear_softmax_topk", x, weight, k)[1]
    np.testing.assert_array_equal(indices, [1999 - np.arange(k), np.arange(k), np.arange(k)])


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize("k", [3, 200, 1500])
def test_ties_go_to_the_lower_index_and_hidden_entries_last(backend, rows, k):
    generator = np.random.default_rng(0)
    x, weight = (generator.integers(-1, 2, (n, 8)).astype(np.float32) for n in (rows, 3000))
    mask = generator.random((rows, 3000)) < 0.3
    values, indices = backend.call("linear_softmax_topk", x, weight, k, mask=mask)
    expected = sf.softmax_topk(x @ weight.T, k, mask=mask)
    np.testing.assert_array_equal(indices, expected.indices)
    np.testing.assert_allclose(values, expected.values, rtol=1e-5)


@every_width
def test_dropout_is_that_of_softmax(backend, classes):
    x, weight = layer(ROWS, 8, classes)
    result = backend.call("linear_softmax", x, weight, dropout=0.4, seed=3, scale=0.1)
    np.testing.assert_array_equal(result != 0, kept_by_dropout(result.shape, -1, 0.4, 3, 0))
    assert not backend.call("linear_softmax", x, weight, dropout=1.0, seed=3).any()


@every_type
@every_width
def test_negative_strides_and_the_strides_of_out(backend, dtype, classes):
    x, weight = layer(ROWS, 24, classes, dtype)
    x, bias = x.reshape(2, -1, 24), normal(classes, dtype)
    expected = wide(backend.call("linear_softmax", x, weight, bias))
    close = {"rtol": 2e-2 if dtype.itemsize == 2 else 1e-4, "atol": 1e-6}
    flipped = backend.call("linear_softmax", x[::-1, ::-1, ::-1], weight[::-1, ::-1], bias[::-1])
    np.testing.assert_allclose(wide(flipped)[::-1, ::-1, ::-1], expected, **close)
    for index in (np.s_[:, :65, 1 : classes + 1], np.s_[:, 65:, ::2], np.s_[:, ::2, :classes]):
        whole = np.full((2, ROWS, 2 * classes), 7, dtype)
        backend.call("linear_softmax", x, weight, bias, out=whole[index])
        np.testing.assert_allclose(wide(whole[index]), expected, **close)
        whole[index] = 7
        assert (whole == 7).all()


@pytest.mark.parametrize(("rows", "features", "classes"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_arrays(device, rows, features, classes):
    torch = pytest.importorskip("torch")
    shapes = (rows, features), (classes, features), (classes,)
    leaves = [torch.tensor(normal(shape), device=device, requires_grad=True) for shape in shapes]
    logits = torch.nn.functional.linear(*leaves)
    k = min(2, classes)
    ours = sf.linear_log_softmax(*leaves), sf.linear_softmax_topk(*leaves[:2], k, leaves[2]).values
    theirs = logits.log_softmax(-1), logits.softmax(-1).topk(k).values
    torch.testing.assert_close(ours, theirs)
    totals = [sum(each.sum() for each in results) for results in (ours, theirs)]
    torch.testing.assert_close(*(torch.autograd.grad(total, leaves) for total in totals))


def test_lists_and_a_lone_vector():
    result = sf.linear_softmax([1, 0], [[0, 5], [2, 5]], [0, 0.0], residual=3)
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, [0.11920292202211755, 0.8807970779778823])
    assert sf.linear_softmax_topk([1, 0], [[0, 5], [2, 5]], 1).indices.tolist() == [1]


@pytest.mark.parametrize("shape", [(2, 300, 9000), (70, 300, 9000), (3000, 40, 50)], ids=str)
def test_bits_do_not_depend_on_the_thread_count(device, shape):
    torch = pytest.importorskip("torch")
    arrays = *layer(*shape), normal(shape[2])
    leaves = [torch.tensor(each, device=device, requires_grad=True) for each in arrays]

    def results(threads):
        sf.set_num_threads(threads)
        out, values = sf.linear_softmax(*leaves), sf.linear_softmax_topk(*leaves[:2], 9).values
        return out, values, *torch.autograd.grad(out.square().sum() + values.sum(), leaves)

    alone = results(1)
    for threads in (2, 7):
        torch.testing.assert_close(results(threads), alone, rtol=0, atol=0)


def test_no_array_of_logits_is_allocated(backend, monkeypatch):
    x, weight = (backend.put(each) for each in layer(1024, 16, 30_000, np.float16))
    framework, sizes = framework_for("", "", x), []
    allocate = framework.empty

    def empty(like, result):
        sizes.extend(result.shape if result.dtype == "uint8" else ())
        return allocate(like, result)

    monkeypatch.setattr(framework, "empty", empty)
    sf.set_num_threads(1)
    out = sf.linear_softmax(x, weight)
    sf.linear_softmax_topk(x, weight, 5)
    assert len(sizes) == 2
    assert max(sizes) < 0.1 * out.nbytes


X, WEIGHT = np.zeros((2, 3), np.float32), np.zeros((4, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X[0, 0], WEIGHT), {}, ValueError, r"x is 0-d"),
        ((X, WEIGHT[0]), {}, ValueError, r"weight has shape \(3,\); expected \(classes, 3\)"),
        ((X, WEIGHT.T), {}, ValueError, r"weight has shape \(3, 4\).*as its transpose has"),
        ((X, wide(WEIGHT)), {}, TypeError, "weight has type float64; expected float32"),
        ((X, None), {}, TypeError, "weight is of type NoneType"),
        ((X, WEIGHT, X[0]), {}, ValueError, r"bias has shape \(3,\); expected \(4,\)"),
        ((X, WEIGHT, "none"), {}, TypeError, "bias is of type str"),
        ((X, WEIGHT), {"residual": X}, ValueError, r"residual has shape .* to \(2, 4\)"),
        ((X, WEIGHT), {"mask": X}, ValueError, r"mask has shape .* to \(2, 4\)"),
        ((X, WEIGHT), {"dropout": 0.5}, ValueError, "dropout is 0.5 and there is no seed"),
        ((X, WEIGHT), {"out": X.copy()}, ValueError, r"out has shape \(2, 3\); expected \(2, 4\)"),
        ((X, WEIGHT), {"out": WEIGHT.T[:2]}, ValueError, "out overlaps weight"),
        ((X, WEIGHT[:3]), {"out": X}, ValueError, "out overlaps x"),
        ((X, WEIGHT), {"out": np.ones((2, 4)), "dtype": "f4"}, TypeError, "out has type float64"),
        ((X, WEIGHT), {"dim": 0}, TypeError, "got the unknown argument 'dim'"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, error, message):
    with pytest.raises(error, match=f"linear_softmax: {message}"):
        sf.linear_softmax(*arguments, **options)
    assert not X.any()
    assert not WEIGHT.any()


def test_k_is_at_most_the_classes():
    with pytest.raises(ValueError, match=r"linear_softmax_topk: k is 5; expected 0 to .*, 4"):
        sf.linear_softmax_topk(X, WEIGHT, 5)
