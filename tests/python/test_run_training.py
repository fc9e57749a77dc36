"""`softfuse run` with the masking options, the losses and top-k, at any block size."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import softfuse as sf
from backends import normal, require_gpu
from messages import error_line
from softfuse.cli import blocks, main

ARRAYS = {
    "x": normal((2, 5, 9)),
    "keep": normal((5, 9), seed=1) > -3,
    "bias": normal(9, np.float16, seed=2),
    "lengths": np.array([[8], [4]], np.uint8),
    "target": np.array([[0, 1, -100, 2, 3], [3, 0, 0, 1, -100]], ">i2"),
    "soft": sf.softmax(normal((2, 5, 9), seed=3)),
    "weights": np.linspace(0.5, 2, 9, dtype=np.float32),
}
X, TARGET = ARRAYS["x"], ARRAYS["target"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **ARRAYS)


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    if request.param == "cuda":
        require_gpu()

    def run(command, output="out.safetensors"):
        words = command.replace("@", "in.npz:").split()
        Path("out.safetensors").unlink(missing_ok=True)
        assert main(["run", *words, "-o", output, "--device", request.param]) == 0
        return load_file(output.partition(":")[0])

    return run


@pytest.fixture(params=[1 << 20, 80, 16], ids=["one-block", "whole-rows", "pieces"])
def _any_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def assert_close(arrays, expected):
    assert arrays.keys() == expected.keys()
    for key, array in arrays.items():
        np.testing.assert_allclose(array, expected[key], 1e-5, 1e-6, strict=True)


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--mask @keep", {"mask": ARRAYS["keep"]}),
        ("--mask @bias --causal upper_left", {"mask": ARRAYS["bias"], "causal": "upper_left"}),
        (
            "--causal lower_right --window 2, --lengths @lengths --piece 1,10",
            {
                "causal": "lower_right",
                "window": (2, None),
                "lengths": ARRAYS["lengths"],
                "piece": (1, 10),
            },
        ),
    ],
)
def test_masking_flags(run, flags, options):
    for name in ("softmax", "logsumexp"):
        assert_close(run(f"{name} @x {flags}"), {name: getattr(sf, name)(X, **options)})
    chosen = sf.softmax_topk(X, 3, log=True, **options)
    assert_close(run(f"softmax_topk @x -k 3 --log {flags}"), chosen._asdict())


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("target", ["target", "soft"])
def test_cross_entropy(run, reduction, target):
    flags = f"--dim -1 --reduction {reduction} --label-smoothing 0.1 --class-weight @weights"
    options = {"reduction": reduction, "label_smoothing": 0.1, "class_weight": ARRAYS["weights"]}
    expected = sf.cross_entropy(X, ARRAYS[target], dim=-1, **options)
    assert_close(run(f"cross_entropy @x @{target} {flags}"), {"cross_entropy": expected})


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i8"])
@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 1)], ids=str)
def test_labels_and_lengths_as_whole_floats_or_a_column(run, dtype, shape):
    lengths = np.full((2, 5), 7) - np.eye(2, 5, dtype=int)
    for name, array in {"t": TARGET, "n": lengths}.items():
        np.save(name, array.astype(dtype).reshape(shape))
    flags = "--dim -1 --lengths n.npy --class-weight @weights"
    loss = sf.cross_entropy(X, TARGET, dim=-1, lengths=lengths, class_weight=ARRAYS["weights"])
    assert_close(run(f"cross_entropy @x t.npy {flags}"), {"cross_entropy": loss})
    logprobs = sf.token_logprobs(X, TARGET)
    assert_close(run("token_logprobs @x t.npy"), {"token_logprobs": logprobs})


@pytest.mark.parametrize("shape", [(2, 1, 5), (2, 5, 1)], ids=str)
def test_labels_with_an_axis_for_classes_in_the_middle(run, shape):
    np.savez("mid.npz", x=X.swapaxes(1, 2), t=TARGET.astype(float).reshape(shape))
    loss = sf.cross_entropy(X, TARGET, dim=-1)
    assert_close(run("cross_entropy mid.npz:x mid.npz:t --dim 1"), {"cross_entropy": loss})


def test_a_layer_takes_a_column_of_whole_floats(run):
    x, weight, labels = X[0], X[1], np.array([0, 4, -100, 2, 1])
    np.savez("layer.npz", x=x, w=weight, t=labels[:, None].astype(np.float32))
    for name in ("linear_cross_entropy", "linear_token_logprobs"):
        found = run(f"{name} layer.npz:x layer.npz:w layer.npz:t")
        assert_close(found, {name: getattr(sf, name)(x, weight, labels)})


def test_whole_floats_in_the_shape_of_the_logits_are_probabilities(run):
    one_hot = np.eye(9, dtype=np.float32)[:5]
    np.savez("hot.npz", x=X[0], t=one_hot)
    loss = sf.cross_entropy(X[0], np.arange(5))
    assert_close(run("cross_entropy hot.npz:x hot.npz:t"), {"cross_entropy": loss})


@pytest.mark.parametrize("command", ["token_logprobs x.npy t.npy", "softmax x.npy --lengths t.npy"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (1.5, "holds 1.5; expected whole numbers"),
        (np.nan, "holds nan; expected whole numbers"),
        (np.inf, "holds inf; expected whole numbers"),
        (2049, "holds 2048.0, which float16 may have rounded"),
    ],
)
def test_floats_that_are_no_sure_integers(capsys, command, value, message):
    np.save("x.npy", np.zeros((2, 3000), np.float32))
    np.save("t.npy", np.array([1, value], np.float16))
    assert main(["run", *command.split(), "-o", "out.npy"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out.npy").exists()


@pytest.mark.usefixtures("_any_block_size")
def test_token_logprobs(run):
    logprobs, entropy = sf.token_logprobs(X, TARGET, entropy=True)
    assert_close(run("token_logprobs @x @target"), {"token_logprobs": logprobs})
    both = run("token_logprobs @x @target --entropy", "both.safetensors:step")
    assert_close(both, {"step.logprobs": logprobs, "step.entropy": entropy})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("softmax @x --mask @lengths", "holds uint8; convert it to bool"),
        ("softmax @bias --mask @keep", "expected one that broadcasts to (9,)"),
        ("softmax @x --lengths @keep", "holds bool; expected integers"),
        ("softmax @x --window 1,1", "5 queries and 9 keys; expected --causal"),
        ("softmax @x --causal upper_left --dim 0", "need rows along the last"),
        ("softmax @x --piece 3,10", "expected room for 9 entries"),
        ("softmax @x --z-loss 1", "--z-loss does not apply to softmax"),
        ("softmax_topk @x", "needs -k"),
        ("softmax_topk @x -k 10", "-k is 10; expected 0 to the row length, 9"),
        ("cross_entropy @x", "takes two inputs"),
        ("cross_entropy @x @target", "expected --dim"),
        ("token_logprobs @x @soft", "expected integers of shape (2, 5)"),
        ("token_logprobs @x @target --ignore-index 0", "the target holds -100; expected 0 to 8"),
    ],
)
def test_mistakes_get_one_line_and_no_output(capsys, tmp_path, command, message):
    assert main(["run", *command.replace("@", "in.npz:").split(), "-o", "out.npz"]) == 1
    line = error_line(capsys)
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["in.npz"]
