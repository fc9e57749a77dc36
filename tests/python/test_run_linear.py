"""`softfuse run` with the linear operations, at any block size."""

import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import softfuse as sf
from backends import normal, require_gpu
from messages import error_line
from reference import BFLOAT16, DTYPES, Reference, exact, reduced_dtype
from softfuse._devices import Device
from softfuse.cli import blocks, main, read_arrays

X, W = normal((2, 5, 6), spread=1), normal((9, 6), spread=0.5, seed=1)
ARRAYS = {
    "x": X,
    "w": W,
    "b": normal(9, spread=1, seed=2),
    "wt": W.T.copy(),
    "skip": normal((2, 1, 9), spread=1, seed=3),
    "keep": normal((5, 9), seed=4) > -3,
    "lengths": np.array([[8, 4, 0, 9, 20]], np.uint8),
    "heat": np.linspace(0.5, 2, 10, dtype=np.float32).reshape(2, 5),
}
B = ARRAYS["b"]
OPERATIONS = ["linear_softmax", "linear_log_softmax", "linear_softmax_topk -k 3"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **ARRAYS)


def words(command):
    return ["run", *command.replace("@", "in.npz:").replace("%", "in.safetensors:").split()]


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    if request.param == "cuda":
        require_gpu()

    def run(operation, rest, output="out.safetensors"):
        name, _, flags = operation.partition(" ")
        Path(output).unlink(missing_ok=True)
        assert main(words(f"{name} {rest} {flags} -o {output} --device {request.param}")) == 0
        return load_file(output) if output.endswith(".safetensors") else dict(np.load(output))

    return run


@pytest.fixture(params=[1 << 20, 200, 80, 4], ids=["one-block", "matrices", "rows", "one-row"])
def _any_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def assert_close(result, expected):
    """Within the bound for products, with the same infinities."""
    assert result.shape == expected.shape
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(exact(result)[~is_finite], expected[~is_finite])
    error = exact(result)[is_finite] - expected[is_finite]
    bound = float(ml_dtypes.finfo(result.dtype).eps) * (2 if result.itemsize == 2 else 8)
    assert np.linalg.norm(error) <= bound * np.linalg.norm(expected[is_finite])


def check(arrays, x, weight, *added, **options):
    logits = exact(x) @ exact(weight).T + sum(map(exact, added))
    reference = Reference(logits.astype(np.float64), **options)
    if "indices" not in arrays:
        [(operation, result)] = arrays.items()
        assert_close(result, getattr(reference, operation.removeprefix("linear_")))
        return
    assert arrays["indices"].dtype == np.int64
    best = np.argsort(-reference.scores, stable=True)[..., :3]
    np.testing.assert_array_equal(arrays["indices"], best)
    assert_close(arrays["values"], np.take_along_axis(reference.softmax, best, -1))


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("operation", OPERATIONS)
class TestValues:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_types(self, run, operation, dtype):
        x, w, b, skip = (ARRAYS[key].astype(dtype) for key in ("x", "w", "b", "skip"))
        save_file({"x": x, "w": w, "b": b, "skip": skip}, "in.safetensors")
        arrays = run(operation, "%x %w %b --residual %skip")
        if "values" in arrays:
            assert arrays["values"].dtype == reduced_dtype(dtype)
        else:
            assert arrays[operation].dtype == dtype
        check(arrays, x, w, b, skip)

    def test_transposed_weight_without_a_bias(self, run, operation):
        check(run(operation, "@x @wt --transposed"), X, W)

    def test_a_lone_vector(self, run, operation):
        np.save("x.npy", X[0, 0])
        check(run(operation, "x.npy @w @b --residual @b"), X[0, 0], W, B, B)

    def test_integers_in_any_order(self, run, operation):
        x, w = np.asfortranarray(X.astype(">i2")), np.asfortranarray(W.astype(">f8"))
        b, skip = B.astype(np.int8), np.asfortranarray(ARRAYS["keep"])
        np.savez("in.npz", x=x, w=w, b=b, skip=skip)
        check(run(operation, "@x @w @b --residual @skip"), x, w.astype(float), b, skip)

    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            ("--mask @keep", {"mask": ARRAYS["keep"]}),
            ("--mask @b --causal upper_left", {"mask": B, "causal": "upper_left"}),
            (
                "--scale -0.5 --softcap 3 --temperature @heat",
                {"scale": -0.5, "softcap": 3, "temperature": ARRAYS["heat"]},
            ),
            (
                "--causal lower_right --window 2, --lengths @lengths --piece 1,10",
                {
                    "causal": "lower_right",
                    "window": (2, None),
                    "lengths": ARRAYS["lengths"].astype(int),
                    "piece": (1, 10),
                },
            ),
        ],
    )
    def test_score_flags(self, run, operation, flags, options):
        check(run(operation, f"@x @w @b {flags}"), X, W, B, **options)

    @pytest.mark.parametrize("shape", [(0, 5, 6), (2, 0, 6), (2, 5, 0)], ids=str)
    def test_no_rows_or_no_features(self, run, operation, shape):
        x, w = normal(shape), W[:, : shape[-1]]
        np.savez("in.npz", x=x, w=w, b=B)
        check(run(operation, "@x @w @b"), x, w, B)


def test_no_classes(run):
    np.save("w.npy", W[:0])
    assert run("linear_softmax", "@x w.npy")["linear_softmax"].shape == (2, 5, 0)
    assert run("linear_softmax_topk -k 0", "@x w.npy")["indices"].shape == (2, 5, 0)


@pytest.mark.parametrize(
    ("flags", "output", "dtype"),
    [("", "out.npz", np.float32), ("--dtype float16", "out.safetensors", np.float16)],
)
def test_the_result_may_have_another_type(run, flags, output, dtype):
    x, w = X.astype(BFLOAT16), W.astype(BFLOAT16)
    save_file({"x": x, "w": w}, "in.safetensors")
    arrays = run("linear_softmax", f"%x %w @b {flags}", output)
    assert arrays["linear_softmax"].dtype == dtype
    check(arrays, x, w, B)


def test_renormalized_logarithms(run):
    arrays = run("linear_softmax_topk -k 3", "@x @w --log --renormalize")
    best = -np.sort(-exact(X) @ exact(W).T)[..., :3]
    assert_close(arrays["values"], Reference(best).log_softmax)


def test_blocks_share_one_weight_and_get_tf32(run, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
    linear_softmax, seen = sf.linear_softmax, []

    def recording(x, weight, **options):
        seen.append((weight, options["tf32"]))
        return linear_softmax(x, weight, **options)

    monkeypatch.setattr(sf, "linear_softmax", recording)
    run("linear_softmax", "@x @w")
    run("linear_softmax", "@x @w --tf32")
    assert [tf32 for _, tf32 in seen] == [False, False, True, True]
    assert seen[0][0] is seen[1][0]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1024, 512, 2), (1024, 2, 512), (2, 1024, 512)], ids=str)
def test_memory_is_bounded(monkeypatch, sizes, transposed):
    """Whichever of x, the result and the weight is the large one, which takes 4 MiB in float64."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(read_arrays, "SMALLEST_MAPPED_BYTES", 0)
    rows, features, classes = sizes
    np.save("x.npy", np.ones((rows, features), ">i4"))
    np.save("w.npy", np.ones((features, classes) if transposed else (classes, features)))
    np.save("skip.npy", np.ones((rows, classes), ">i4"))
    command = "linear_softmax x.npy w.npy --residual skip.npy -o out.npy --device cpu"
    tracemalloc.start()
    try:
        assert main(words(command + " --transposed" * transposed)) == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    np.testing.assert_allclose(np.load("out.npy"), 1 / classes, rtol=1e-14)


def assert_refused(capsys, command, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(words(command if " -o " in command else f"{command} -o out.npz")) == 1
    line = error_line(capsys)
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_weight_that_the_device_cannot_hold(capsys, monkeypatch):
    def full(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(Device, "upload", full)
    message = "cannot hold the whole of in.npz:w on cpu: out of memory"
    assert_refused(capsys, "linear_softmax @x @w --device cpu", message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("linear_softmax @x", "takes two or three inputs, X, WEIGHT and perhaps BIAS; got 1"),
        ("linear_softmax @x @w @b @b", "got 4"),
        ("linear_softmax @x half.npy", "in.npz:x holds float32 and half.npy holds float16"),
        ("linear_softmax @x @wt", "and (classes, features), or add --transposed"),
        ("linear_softmax @x @w --transposed", "(features, classes), or leave out --transposed"),
        (
            "linear_softmax @x @heat",
            "in.npz:x has shape (2, 5, 6) and in.npz:heat has shape (2, 5)",
        ),
        ("linear_softmax @x @x", "expected (..., features) and (classes, features)"),
        ("linear_softmax lone.npy @w", "lone.npy has shape ()"),
        ("linear_softmax @x lone.npy", "lone.npy has shape ()"),
        ("linear_softmax @x @w @skip", "in.npz:skip has shape (2, 1, 9); expected (9,)"),
        ("linear_softmax @x @w --residual @x", "--residual in.npz:x has shape (2, 5, 6)"),
        ("linear_softmax @x @w --residual none.npy", "cannot read none.npy"),
        ("linear_softmax @x @w --temperature @b", "expected (2, 5), one value per row"),
        ("linear_softmax @x @w --softcap -1", "softcap"),
        ("linear_softmax @x @w --dim 0", "--dim does not apply to linear_softmax"),
        ("linear_log_softmax @x @w -k 2", "--k does not apply to linear_log_softmax"),
        ("linear_softmax @x @w --dtype bfloat16", "out.npz cannot hold bfloat16"),
        ("linear_softmax_topk @x @w", "linear_softmax_topk needs -k"),
        ("linear_softmax_topk @x @w -k 10", "-k is 10; expected 0 to the row length, 9"),
        ("linear_softmax_topk @x @w -k 2 --dtype float32", "--dtype does not apply"),
        ("linear_softmax_topk @x @w -k 2 -o out.npy", "two arrays, values and indices"),
        ("softmax @x --residual @x", "--residual does not apply to softmax"),
        ("softmax_matmul @x @wt --transposed", "--transposed does not apply to softmax_matmul"),
    ],
)
def test_mistakes_get_one_line_and_no_output(capsys, command, message):
    np.save("half.npy", W.astype(np.float16))
    np.save("lone.npy", np.float32(1))
    assert_refused(capsys, command, message)
