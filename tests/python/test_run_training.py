"""`softfuse run` with the masking options, the losses and top-k, at any block size."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import softfuse as sf
from backends import normal, require_gpu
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
def test_token_logprobs(run):
    logprobs, entropy = sf.token_logprobs(X, TARGET, entropy=True)
    assert_close(run("token_logprobs @x @target"), {"token_logprobs": logprobs})
    both = run("token_logprobs @x @target --entropy", "both.safetensors:step")
    assert_close(both, {"step.logprobs": logprobs, "step.entropy": entropy})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("softmax @x --mask @lengths", "holds uint8; expected booleans or floating-point"),
        ("softmax @bias --mask @keep", "expected one that broadcasts to (9,)"),
        ("softmax @x --lengths @weights", "holds float32; expected integers"),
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
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["in.npz"]
