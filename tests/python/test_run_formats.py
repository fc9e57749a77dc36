"""`softfuse run` on `torch.save` files, and on formats that it does not take."""

import argparse
import gzip
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import softfuse as sf
from backends import normal
from messages import error_line
from softfuse.cli import main, read_arrays
from softfuse.cli.locations import Location

X = normal((6, 10))


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def run(command):
    assert main(["run", *command.split(), "-o", "out.npy", "--device", "cpu"]) == 0
    return np.load("out.npy")


def refusal(capsys, source, output="out.npy"):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["run", "softmax", source, "-o", output, "--device", "cpu"]) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return error_line(capsys)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_a_tensor(torch, dtype):
    x = torch.tensor(X).to(getattr(torch, dtype)).T[1:, ::2].requires_grad_()
    torch.save(x, "x.pt")
    expected = torch.logsumexp(x.detach().double(), -1)
    np.testing.assert_allclose(run("logsumexp x.pt"), expected, 1e-6)


@pytest.mark.parametrize("name", ["a.pt", "model.bin", "12:30.pth.tar", "last", "a.npy"])
def test_a_checkpoint_under_any_name(torch, name):
    layer, labels = torch.nn.Linear(10, 4), torch.arange(6) % 4
    x = torch.tensor(X)
    torch.save({"epoch": 3, "model": layer.state_dict(), "batch": (x, labels)}, name)
    keys = ("batch.0", "model.weight", "batch.1", "model.bias")
    loss = run("linear_cross_entropy " + " ".join(f"{name}:{key}" for key in keys))
    np.testing.assert_allclose(
        loss, torch.nn.functional.cross_entropy(layer(x), labels).item(), 1e-5
    )


def test_a_tensor_is_mapped(torch):
    torch.save(torch.tensor(X), "x.pt")
    array = read_arrays.read_array(Location(Path("x.pt")), Path())
    assert str(Path("x.pt").resolve()) in Path("/proc/self/maps").read_text()
    np.testing.assert_array_equal(array, X)


def test_a_file_that_was_zipped_again(torch):
    torch.save(torch.tensor(X), "x.pt")
    with zipfile.ZipFile("x.pt") as old, zipfile.ZipFile("y.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.testing.assert_array_equal(run("softmax y.pt"), sf.softmax(X))


def test_only_weights_are_loaded(capsys, torch):
    torch.save({"x": torch.tensor(X), "flags": argparse.Namespace()}, "x.pt")
    assert "argparse.Namespace, which PyTorch's weights-only" in refusal(capsys, "x.pt:x")


def test_torch_files_that_cannot_serve(capsys, torch):
    x = torch.tensor(X)
    kinds = {"sparse": x.to_sparse(), "fp8": x.to(torch.float8_e4m3fn), "complex": x * 1j}
    torch.save(kinds, "odd.pt")
    torch.save(x, "x.npz")
    torch.save(x, "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"epoch": 3}, "none.pt")
    Path("cut.pt").write_bytes(Path("odd.pt").read_bytes()[:-30])
    with zipfile.ZipFile("part.pt", "w") as part:
        part.writestr("part/data.pkl", b"")
    for source, cause in {
        "odd.pt": "holds 'sparse', 'fp8', 'complex'; pick one",
        "odd.pt:sparse": "Sparse",
        "odd.pt:fp8": "Float8",
        "odd.pt:complex": "has type complex64",
        "x.npz:x": "its one array has no key",
        "none.pt": "holds no arrays",
        "cut.pt": "truncated or corrupt",
        "part.pt": "PyTorch cannot load part.pt",
        "old.pt": "from PyTorch 1.6 or later",
    }.items():
        assert cause in refusal(capsys, source)
    assert "x.npz is a torch.save file" in refusal(capsys, "x.npz", "x.npz:p")
    assert "expected a name that ends in" in refusal(capsys, "x.npz", "odd.pt:p")


def test_without_pytorch(capsys, monkeypatch, torch):
    torch.save(torch.tensor(X), "x.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "needs PyTorch; install it" in refusal(capsys, "x.pt")


def test_safetensors_under_another_name():
    save_file({"x": X, "y": X[0]}, "model.bin")
    np.testing.assert_array_equal(run("softmax model.bin:x"), sf.softmax(X))


@pytest.mark.parametrize("key", ["", ":logits"])
def test_other_formats_get_the_list_of_those_taken(capsys, key):
    with zipfile.ZipFile("x.xlsx", "w") as sheet:
        sheet.writestr("xl/workbook.xml", "<workbook/>")
    others = {
        "x.csv": b"1,2,3\n",
        "x.json": b'{"logits": [1, 2]}',
        "x.h5": b"\x89HDF\r\n\x1a\n" + bytes(100),
        "x.pkl": pickle.dumps(X),
        "x.raw": X.tobytes(),
        "x.npy.gz": gzip.compress(X.tobytes()),
        "x.safetensors": b"version https://git-lfs.github.com/spec/v1\n",
    }
    for name, content in others.items():
        Path(name).write_bytes(content)
    for name in (*others, "x.xlsx"):
        assert "a .npy, .npz, .safetensors or torch.save file" in refusal(capsys, name + key)


def test_two_tensors_with_one_key(torch, capsys):
    torch.save({"a": {"b": torch.zeros(2)}, "a.b": torch.ones(2)}, "x.pt")
    assert main(["run", "softmax", "x.pt:a.b", "-o", "out.npy"]) == 1
    assert "two tensors whose key is 'a.b'" in capsys.readouterr().err
