"""GPT-2's logits, attention and output layer meet the bounds, through the example and command."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from backends import sized
from reference import BFLOAT16, Reference, exact
from sampling import assert_filtered, follows
from softfuse.bench.workloads import as_tensor
from softfuse.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
FLOATS = [np.dtype(np.float32), BFLOAT16, np.dtype(np.float16)]


def run_example(name, *arguments):
    if not find_spec("transformers"):
        pytest.skip("the example needs Transformers")
    result = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, check=False
    )
    if result.returncode != 0 and "OSError" in result.stderr and "huggingface.co" in result.stderr:
        pytest.skip("GPT-2 could not be downloaded")
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    # A machine without a network can be given the example's output from another.
    if saved := os.environ.get("SOFTFUSE_TEST_GPT2"):
        return Path(saved)
    directory = tmp_path_factory.mktemp("gpt2")
    for line in run_example("gpt2.py", directory)[-2:]:
        assert "difference from the model's attention" in line
        assert float(line.rpartition(": ")[2]) < 1e-5
    return directory


@pytest.mark.parametrize("name", ["logits.npy", "attention_scores.npy"])
def test_gpt2(backend, directory, tmp_path, name):
    reference = Reference(np.load(directory / name))
    out = tmp_path / "out.npy"
    for operation in ["softmax", "log_softmax", "logsumexp"]:
        device = "cuda" if backend.is_cuda else "cpu"
        assert (
            main(["run", operation, str(directory / name), "-o", str(out), "--device", device]) == 0
        )
        reference.check(operation, np.load(out))


@pytest.mark.parametrize(
    "options", [{"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.95, "min_p": 0.01}], ids=str
)
def test_sampling_from_logits_that_tie(backend, directory, options):
    logits = np.load(directory / "logits.npy")
    x = logits.reshape(-1, logits.shape[-1])[:24].astype(BFLOAT16)
    ranked = np.sort(x.astype(float))
    assert (ranked[:, -50] == ranked[:, -51]).mean() > 0.5
    logs = backend.call("filtered_softmax", x, log=True, dtype=np.float32, **options)
    assert_filtered(logs, x, **options)
    tokens = backend.call("sample", np.broadcast_to(x[5], (2000, x.shape[-1])), seed=0, **options)[
        0
    ]
    assert follows(tokens, np.exp(logs[5]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gpt2_attention(backend, directory, dtype):
    torch = pytest.importorskip("torch")
    scores, values = (
        np.load(directory / f"attention_{name}.npy").astype(dtype) for name in ("scores", "values")
    )
    expected = Reference(scores).softmax @ exact(values)
    unfused = as_tensor(scores).softmax(-1) @ as_tensor(values)
    out = backend.call("softmax_matmul", scores, values)
    assert (out.shape, out.dtype) == (values.shape, dtype)

    def error_of(result):
        """For each head, so that those with large values hide no other."""
        error, norm = np.linalg.norm([result - expected, expected], axis=(-2, -1))
        return error / norm

    floor = torch.finfo(unfused.dtype).eps * (2 if dtype.itemsize == 2 else 8)
    bound = np.maximum(2 * error_of(unfused.double().numpy()), floor)
    np.testing.assert_array_less(error_of(exact(out)), bound)


@pytest.fixture(scope="module", params=FLOATS, ids=str)
def head(request, directory):
    """The rounded operands, PyTorch's float32 logits for them, and the exact probabilities."""
    pytest.importorskip("torch")
    paths = [directory / f"head_{name}.npy" for name in ("input", "weight")]
    for path in paths:
        if not path.exists():
            pytest.skip(f"{directory} has no {path.name}, which examples/gpt2.py writes")
    x, weight = (np.load(path).astype(request.param) for path in paths)
    logits = as_tensor(x).float() @ as_tensor(weight).float().T
    expected = (as_tensor(x).double() @ as_tensor(weight).double().T).softmax(-1).numpy()
    return x, weight, logits, expected


def assert_meets_the_bound(result, unfused, expected):
    floor = float(ml_dtypes.finfo(result.dtype).eps) * (2 if result.itemsize == 2 else 8)
    error, unfused_error = (np.linalg.norm(exact(each) - expected) for each in (result, unfused))
    assert error <= max(2 * unfused_error, floor * np.linalg.norm(expected))


def test_gpt2_top_tokens(backend, head):
    x, weight, logits, expected = head
    values, indices = backend.call("linear_softmax_topk", x, weight, 10)
    best, tokens = (half.numpy() for half in logits.topk(11))
    # The logits are near -100, so float32 cannot order those within about 1e-4.
    is_clear = np.diff(best, prepend=np.inf) < -1e-3
    is_clear = is_clear[:, :-1] & is_clear[:, 1:]
    assert is_clear.mean() > 0.95
    np.testing.assert_array_equal(indices[is_clear], tokens[:, :-1][is_clear])
    unfused = logits.softmax(-1).numpy()
    assert_meets_the_bound(
        values, *(np.take_along_axis(each, indices, -1) for each in (unfused, expected))
    )


def test_gpt2_head(backend, head):
    x, weight, logits, expected = head
    out = backend.call("linear_softmax", x, weight)
    assert (out.shape, out.dtype) == (expected.shape, x.dtype)
    assert_meets_the_bound(out, logits.softmax(-1).numpy(), expected)


def test_gpt2_loss_and_gradients(best_device, head):
    torch = pytest.importorskip("torch")
    from unfused import assert_accurate

    # The commonest tokens come first. PyTorch's 16-bit products are too slow for all on a CPU.
    tokens = slice(sized(best_device, gpu=None, cpu=5001))
    x, weight = (
        as_tensor(each).to(best_device).requires_grad_() for each in (head[0], head[1][tokens])
    )
    likely = head[2][:, tokens].topk(3).indices
    target = likely[torch.arange(len(x)), torch.arange(len(x)) % 3].to(best_device)
    assert_accurate("linear_cross_entropy", x, weight, target)


def test_gpt2s_loss_curve_follows_the_unfused_one(best_device):
    lines = run_example("finetune_gpt2.py", "--steps", "5", "--device", best_device.type)
    _, fused, unfused = np.loadtxt(lines[-5:]).T
    assert fused[-1] < 0.9 * fused[0]
    np.testing.assert_allclose(fused, unfused, rtol=1e-4)
