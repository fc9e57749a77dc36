"""`softfuse run` with the linear losses, at any block size."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import softfuse as sf
from backends import normal, require_gpu
from messages import error_line
from reference import DTYPES, Reference, exact, reduced_dtype
from softfuse.cli import blocks, main, read_arrays

X, W, B = normal((2, 5, 6), spread=1), normal((9, 6), spread=0.5, seed=1), normal(9, seed=2) / 4
TARGET = np.array([[0, 1, -100, 2, 8], [3, 0, 0, 1, -100]], ">i2")
ARRAYS = {
    "x": X,
    "w": W,
    "b": B,
    "t": TARGET,
    "wt": W.T.copy(),
    "weights": np.linspace(0.5, 2, 9, dtype=np.float32),
    "keep": normal((5, 9), seed=4) > -3,
    "lengths": np.array([[8, 4, 0, 9, 20]], np.uint8),
    "heat": np.linspace(0.5, 2, 10, dtype=np.float32).reshape(2, 5),
}
OPERATIONS = ["linear_cross_entropy", "linear_token_logprobs"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **ARRAYS)


def words(command):
    return ["run", *command.replace("@", "in.npz:").replace("%", "in.safetensors:").split()]


@pytest.fixture(params=["cpu", "cuda"])
def device_name(request):
    if request.param == "cuda":
        require_gpu()
    return request.param


@pytest.fixture
def run(device_name):
    def run(command):
        Path("out.safetensors").unlink(missing_ok=True)
        assert main(words(f"{command} -o out.safetensors --device {device_name}")) == 0
        return load_file("out.safetensors")

    return run


@pytest.fixture(params=[1 << 20, 800, 4], ids=["one-block", "rows", "one-row"])
def _any_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def reference_for(x, weight, bias=0.0, **score):
    return Reference((exact(x) @ exact(weight).T + exact(bias)).astype(np.float64), **score)


def picked(values, target, ignored=-100):
    counted = target != ignored
    indices = np.where(counted, target, 0).astype(int)[..., None]
    return np.where(counted, np.take_along_axis(values, indices, -1)[..., 0], 0)


def assert_close(result, expected, dtype=np.float32):
    """`dtype` is the operands'. The logits of 16-bit ones may be rounded to it."""
    assert (result.shape, result.dtype) == (np.shape(expected), reduced_dtype(dtype))
    tolerance = {2: 2e-2, 4: 4e-6, 8: 1e-14}[np.dtype(dtype).itemsize]
    np.testing.assert_allclose(result, np.asarray(expected, float), tolerance, tolerance)


def check_both(run, rest, reference, target=TARGET, dtype=np.float32):
    logprobs = picked(reference.log_softmax, target)
    assert_close(run(f"linear_token_logprobs {rest}")["linear_token_logprobs"], logprobs, dtype)
    losses = run(f"linear_cross_entropy {rest} --reduction none")["linear_cross_entropy"]
    assert_close(losses, -logprobs, dtype)
    count = np.count_nonzero(target != -100)
    mean = -logprobs.sum() / count if count else np.nan
    assert_close(run(f"linear_cross_entropy {rest}")["linear_cross_entropy"], mean, dtype)


@pytest.mark.usefixtures("_any_block_size")
class TestValues:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_types(self, run, dtype):
        x, w, b = (each.astype(dtype) for each in (X, W, B))
        save_file({"x": x, "w": w, "b": b}, "in.safetensors")
        check_both(run, "%x %w @t %b", reference_for(x, w, b), dtype=dtype)

    def test_a_divergence_of_the_counted_rows(self, run):
        counted = TARGET != -100
        np.savez("teacher.npz", x=X[::-1], counted=counted)
        student, teacher = (reference_for(x, W).log_softmax for x in (X, X[::-1]))
        losses = (np.exp(teacher) * (teacher - student)).sum(-1)
        result = run("linear_divergence @x @w teacher.npz:x @w --counted teacher.npz:counted")
        assert_close(result["linear_divergence"], losses[counted].mean())

    def test_transposed_weight_without_a_bias(self, run):
        check_both(run, "@x @wt @t --transposed", reference_for(X, W))

    def test_a_lone_vector(self, run):
        target = np.array(4, np.uint8)
        np.savez("in.npz", x=X[0, 0], w=W, t=target, b=B)
        check_both(run, "@x @w @t @b", reference_for(X[0, 0], W, B), target)

    def test_integers_in_any_order(self, run):
        x, w = np.asfortranarray(X.astype(">i2")), np.asfortranarray(W.astype(">f8"))
        b = B.astype(np.int8)
        np.savez("in.npz", x=x, w=w, t=np.asfortranarray(TARGET), b=b)
        check_both(run, "@x @w @t @b", reference_for(x, w.astype(float), b), dtype=np.float64)

    @pytest.mark.parametrize("shape", [(0, 5, 6), (2, 0, 6), (2, 5, 0)], ids=str)
    def test_no_rows_or_no_features(self, run, shape):
        x, w, target = normal(shape), W[:, : shape[-1]], np.ones(shape[:-1], int)
        np.savez("in.npz", x=x, w=w, t=target, b=B)
        check_both(run, "@x @w @t @b", reference_for(x, w, B), target)

    def test_every_row_ignored(self, run):
        target = np.full((2, 5), -100)
        np.save("t.npy", target)
        check_both(run, "@x @w t.npy", reference_for(X, W), target)

    @pytest.mark.parametrize(
        ("flags", "score"),
        [
            ("--mask @keep", {"mask": ARRAYS["keep"]}),
            ("--mask @b --causal upper_left", {"mask": B, "causal": "upper_left"}),
            (
                "--scale -0.5 --softcap 3 --temperature @heat",
                {"scale": -0.5, "softcap": 3, "temperature": ARRAYS["heat"]},
            ),
            (
                "--causal lower_right --window 6, --lengths @lengths --piece 1,10",
                {
                    "causal": "lower_right",
                    "window": (6, None),
                    "lengths": ARRAYS["lengths"].astype(int),
                    "piece": (1, 10),
                },
            ),
        ],
    )
    def test_score_flags(self, run, flags, score):
        check_both(run, f"@x @w @t @b {flags}", reference_for(X, W, B, **score))

    @pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
    def test_loss_flags(self, run, reduction):
        target, weights = TARGET.clip(0), exact(ARRAYS["weights"])
        np.save("t.npy", target)
        reference = reference_for(X, W, B)
        weighted = weights * reference.log_softmax
        besides = 0.01 * reference.logsumexp[..., 0] ** 2 - 0.1 * weighted.mean(-1)
        losses = besides * (target != 1) - 0.9 * picked(weighted, target, 1)
        total, denominator = losses.sum(), weights[target[target != 1]].sum()
        arrays = run(
            f"linear_cross_entropy @x @w t.npy @b --reduction {reduction} --ignore-index 1 "
            "--class-weight @weights --label-smoothing 0.1 --z-loss 0.01"
        )
        expected = {"none": losses, "sum": total, "mean": total / denominator}[reduction]
        assert_close(arrays["linear_cross_entropy"], expected)

    def test_entropy(self, run):
        reference = reference_for(X, W, B)
        arrays = run("linear_token_logprobs @x @w @t @b --entropy")
        assert arrays.keys() == {"logprobs", "entropy"}
        assert_close(arrays["logprobs"], picked(reference.log_softmax, TARGET))
        entropy = -(reference.softmax * reference.log_softmax).sum(-1)
        assert_close(arrays["entropy"], entropy * (TARGET != -100))


@pytest.fixture(params=OPERATIONS)
def recorded(request, monkeypatch):
    """An operation, and the x, weight and options of each call of it."""
    function, calls = getattr(sf, request.param), []

    def recording(x, weight, target, **options):
        calls.append((x, weight, options))
        return function(x, weight, target, **options)

    monkeypatch.setattr(sf, request.param, recording)
    return request.param, calls


def test_blocks_share_one_weight_and_get_the_flags(run, recorded, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1280)
    operation, calls = recorded
    run(f"{operation} @x @w @t")
    run(f"{operation} @x @w @t --tf32 --max-workspace 64")
    given = [(options["tf32"], options.get("max_workspace")) for *_, options in calls]
    assert given == [(False, None)] * 2 + [(True, 64 << 20)] * 2
    assert calls[0][1] is calls[1][1]


@pytest.mark.parametrize(("flags", "rows"), [("", [10]), ("--causal upper_left", [5, 5])])
def test_only_a_mask_makes_the_classes_count(run, recorded, monkeypatch, flags, rows):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 5 * 1000 * 4)
    operation, calls = recorded
    np.savez("in.npz", x=X.reshape(10, 6), w=normal((1000, 6)), t=np.zeros(10, int))
    run(f"{operation} @x @w @t {flags}")
    assert [len(x) for x, *_ in calls] == rows


@pytest.mark.parametrize("flags", ["", "--mask keep.npy"])
@pytest.mark.parametrize("sizes", [(1024, 512, 2), (1024, 2, 512), (2, 1024, 512)], ids=str)
def test_memory_is_bounded(monkeypatch, sizes, flags):
    """Whichever of x, the logits and the weight is the large one, which takes 4 MiB in float64."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(read_arrays, "SMALLEST_MAPPED_BYTES", 0)
    rows, features, classes = sizes
    np.save("x.npy", np.ones((rows, features), ">i4"))
    np.save("w.npy", np.ones((classes, features)))
    np.save("t.npy", np.ones(rows, np.int8))
    np.save("keep.npy", np.zeros(classes))
    command = f"linear_cross_entropy x.npy w.npy t.npy {flags} -o out.npy --device cpu"
    tracemalloc.start()
    try:
        assert main(words(f"{command} --max-workspace 1")) == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    np.testing.assert_allclose(np.load("out.npy"), np.log(classes), rtol=1e-12)


def assert_refused(capsys, command, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(words(command if " -o " in command else f"{command} -o out.npz")) == 1
    line = error_line(capsys)
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_too_small_a_workspace(capsys):
    np.savez("in.npz", x=np.ones((200_000, 1), np.float32), w=W[:, :1], t=np.ones(200_000, np.int8))
    command = "linear_cross_entropy @x @w @t --max-workspace 1 --device cpu"
    assert_refused(capsys, command, "max_workspace is 1048576; expected at least")


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_bad_target_in_the_last_block(capsys, monkeypatch, device_name, operation):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4)
    np.save("t.npy", np.arange(10).reshape(2, 5))
    np.save("out.npy", B)
    command = f"{operation} @x @w t.npy -o out.npy --device {device_name}"
    assert_refused(capsys, command, "the target holds 9; expected 0 to 8, or the ignore index -100")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("@x @w", "takes three or four inputs, X, WEIGHT, TARGET and perhaps BIAS; got 2"),
        ("@x @w @t @b @b", "got 5"),
        ("@x @wt @t", "and (classes, features), or add --transposed"),
        ("@x @w @b @t", "in.npz:b holds float32 of shape (9,); expected integers of shape (2, 5)"),
        ("@x @w soft.npy", "of shape (2, 5, 9); expected integers of shape (2, 5)"),
        ("@x @w @lengths", "of shape (1, 5); expected integers of shape (2, 5)"),
        ("@x @w @t @heat", "in.npz:heat has shape (2, 5); expected (9,)"),
        ("@x @w @t --softcap -1", "softcap"),
        ("@x @w @t --max-workspace 0", "--max-workspace is 0; expected a positive number of MiB"),
        ("@x @w @t --residual @b", "--residual does not apply"),
        ("@x @w @t --dim -1", "--dim does not apply"),
        ("@x @w @t --dtype float32", "--dtype does not apply"),
    ],
)
def test_mistakes_get_one_line_and_no_output(capsys, operation, rest, message):
    np.save("soft.npy", np.full((2, 5, 9), 1 / 9))
    assert_refused(capsys, f"{operation} {rest}", message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("linear_cross_entropy @x @w @t --class-weight @heat", "class_weight has shape (2, 5)"),
        ("linear_cross_entropy @x @w @t --label-smoothing 2", "label_smoothing"),
        ("linear_cross_entropy @x @w @t --entropy", "--entropy does not apply"),
        ("linear_token_logprobs @x @w @t --reduction sum", "--reduction does not apply"),
        ("linear_token_logprobs @x @w @t --entropy -o out.npy", "two arrays, logprobs and entropy"),
        ("linear_softmax @x @w --max-workspace 8", "it is for linear_cross_entropy, linear_token"),
    ],
)
def test_mistakes_with_one_operations_flags(capsys, command, message):
    assert_refused(capsys, command, message)
