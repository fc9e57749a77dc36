"""Real logits and attention scores meet the bounds, through the example and the command."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from reference import Reference
from softfuse.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2.py"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    # A machine without a network can be given the example's output from another.
    if saved := os.environ.get("SOFTFUSE_TEST_GPT2"):
        return Path(saved)
    if not find_spec("transformers"):
        pytest.skip("the example needs Transformers")
    directory = tmp_path_factory.mktemp("gpt2")
    result = subprocess.run(
        [sys.executable, EXAMPLE, directory], capture_output=True, text=True, check=False
    )
    if result.returncode != 0 and "OSError" in result.stderr and "huggingface.co" in result.stderr:
        pytest.skip("GPT-2 could not be downloaded")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.rpartition("attention: ")[2]) < 1e-5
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
