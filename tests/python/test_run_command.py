"""`softfuse run`: its operations, the files that it takes, its blocks and its failures."""

import errno
import os
import pickle
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import softfuse as sf
from backends import OPERATIONS, normal, require_gpu
from messages import error_line
from reference import BFLOAT16, DTYPES, Reference
from softfuse.cli import blocks, main, read_arrays, replacing

X = normal((6, 10))


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_gpu()
    return request.param


@pytest.fixture(params=[None, 256, 24], ids=["one-block", "whole-rows", "pieces"])
def _any_block_size(request, monkeypatch):
    if request.param is not None:
        monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)
        monkeypatch.setattr(read_arrays, "SMALLEST_MAPPED_BYTES", 0)


@pytest.fixture(params=[None, "O_TMPFILE", "link"], ids=["nameless", "no-O_TMPFILE", "no-links"])
def _any_file_system(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "O_TMPFILE":
        # What the flag means to a kernel that does not know it.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)
    elif request.param == "link":
        monkeypatch.setattr(os, "link", refuse)


def status(command, device="cpu"):
    return main(["run", "--device", device, *command.split()])


def run(command, output="out.npz", device="cpu"):
    """What the command wrote: its one array, or its state."""
    assert status(f"{command} -o {output}", device) == 0
    arrays, operation = load(output), command.split()[0]
    if "state" in operation:
        return arrays["max"], arrays["sum"]
    return arrays[None if None in arrays else operation]


def load(name):
    if name.lower().endswith(".safetensors"):
        return load_file(name)
    if name.lower().endswith(".npy"):
        return {None: np.load(name)}
    with np.load(name) as archive:
        return dict(archive)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("_any_block_size")
class TestValues:
    @pytest.mark.parametrize("operation", OPERATIONS)
    @pytest.mark.parametrize("order", "CF")
    def test_axes(self, device, operation, order):
        x = np.asarray(normal((4, 3, 7)), order=order)
        np.save("x.npy", x)
        for text, dim in {"-1": -1, "0": 0, "1": 1, "-1,0": (0, 2), "all": None}.items():
            Reference(x, dim).check(
                operation, run(f"{operation} x.npy --dim {text}", device=device)
            )

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_types(self, device, dtype):
        x = X.astype(dtype)
        save_file({"x": x}, "x.safetensors")
        for operation in OPERATIONS:
            result = run(f"{operation} x.safetensors", "out.safetensors", device)
            Reference(x).check(operation, result)
            assert operation not in ("softmax", "log_softmax") or result.dtype == dtype

    @pytest.mark.parametrize("shape", [(), (20,), (0,), (0, 20), (20, 0)], ids=str)
    @pytest.mark.parametrize("output", ["out.npz", "out.safetensors"])
    def test_small_shapes(self, device, shape, output):
        x = normal(shape)
        np.save("x.npy", x)
        for operation in OPERATIONS:
            result = run(f"{operation} x.npy", output, device)
            Reference(x, -1 if shape else None).check(operation, result)

    @pytest.mark.parametrize("shape", [(), (3, 7), (1, 7)], ids=str)
    def test_score_options(self, device, shape):
        x = normal((3, 10, 7))
        temperature = np.asarray(np.random.default_rng(1).uniform(0.5, 2, shape), ">f4")
        np.savez("in.npz", x=x, t=temperature)
        reference = Reference(x, 1, scale=-0.5, softcap=3, temperature=temperature)
        flags = "--axis 1 --scale -5e-1 --softcap 3 --temperature in.npz:t"
        for operation in OPERATIONS:
            reference.check(operation, run(f"{operation} in.npz:x {flags}", device=device))

    def test_special_values(self, device):
        x = X.copy()
        x[0, :8], x[1], x[2, 8], x[3, 1] = -np.inf, -np.inf, np.nan, np.inf
        np.save("x.npy", x)
        for operation in ("softmax", "log_softmax", "logsumexp"):
            Reference(x).check(operation, run(f"{operation} x.npy", "out.npy", device))

    @pytest.mark.parametrize("x", [X, X[0]], ids=["rows", "one-row"])
    def test_rows_spread_over_files(self, device, x):
        np.savez("x.npz", left=x[..., :3], right=x[..., 3:])
        np.savez("empty.npz", max=np.float32(-np.inf), sum=np.float32(0))
        assert status("softmax_state x.npz:left -o a.npz", device) == 0
        assert status("softmax_state x.npz:right -o b.safetensors:right", device) == 0
        state = run("merge_states empty.npz a.npz b.safetensors:right", "a.npz", device)
        Reference(x).check_softmax_state(state)
        for operation in ("softmax", "log_softmax"):
            halves = [
                run(f"{operation} x.npz:{key} --state a.npz", device=device)
                for key in ("left", "right")
            ]
            Reference(x).check(operation, np.concatenate(halves, -1))

    def test_keepdim(self, device):
        np.save("x.npy", np.asfortranarray(X))
        result = run("logsumexp x.npy --dim 0 --keepdim --temperature 2", "out.npy", device)
        assert result.shape == (1, 10)
        Reference(X, 0, temperature=2).check_logsumexp(result)

    @pytest.mark.parametrize("stored", [">f2", ">f4", ">f8", "i1", ">i4", "u8", "?"])
    def test_stored_types(self, device, stored):
        x = np.asfortranarray(np.abs(X).round().astype(stored))
        with Path("X.NPZ").open("wb") as file:
            np.savez_compressed(file, x)
        result = run("softmax X.NPZ", "OUT.NPY", device)
        assert result.dtype == (x.dtype.name if x.dtype.kind == "f" else "float64")
        Reference(x.astype(result.dtype)).check_softmax(result)


@pytest.mark.parametrize(
    ("stored", "flags", "output", "expected"),
    [
        (BFLOAT16, "", "out.npy", np.float32),
        (BFLOAT16, "", "out.npz", np.float32),
        (np.float32, "--dtype bfloat16", "out.safetensors", BFLOAT16),
        (np.float32, "--dtype float16", "out.npy", np.float16),
    ],
)
def test_result_type(device, stored, flags, output, expected):
    x = X.astype(stored)
    save_file({"before": np.ones(3, np.int8), "x": np.asarray(x)}, "x.safetensors")
    result = run(f"softmax x.safetensors:x {flags}", output, device)
    assert result.dtype == expected
    Reference(x).check_softmax(result)


def test_whole_rows_have_the_bits_of_the_library_call(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 100)
    np.save("x.npy", X)
    np.testing.assert_array_equal(run("softmax x.npy"), sf.softmax(X))


def test_error_does_not_grow_with_the_number_of_pieces(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8)
    x = np.linspace(0, 1, 3000, dtype=np.float32)
    np.save("x.npy", x)
    Reference(x).check_softmax_state(run("softmax_state x.npy"))


@pytest.mark.parametrize("order", "CF")
def test_finely_scattered_rows_are_taken_in_the_order_of_the_file(order):
    x = np.lib.stride_tricks.as_strided(X, (1 << 20, 1 << 12), (4 << 12, 4))
    x, axis = (x, 0) if order == "C" else (x.T, 1)
    grid = blocks.Blocks(x, (axis,), x.itemsize)
    [rows] = grid.row_groups()
    assert all(x[index].flags.forc for index in grid.pieces(rows))


@pytest.mark.parametrize("dim", ["0", "1", "all"])
@pytest.mark.parametrize("output", ["out.npy", "out.safetensors"])
def test_memory_is_bounded(monkeypatch, dim, output):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    x = np.ones((512, 1024), ">i4")
    np.save("x.npy", x)
    tracemalloc.start()
    try:
        assert status(f"softmax x.npy --dim {dim} -o {output}") == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("key", ["layer.0/q:k", "file", "inner.npy"])
@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_colons_in_paths_and_keys(key, suffix):
    Path("a.npz:b").mkdir()
    np.save("a.npz:b/12:30.npy", X)
    path = f"a.npz:b/12:31{suffix}"
    assert status(f"log_softmax a.npz:b/12:30.npy -o {path}") == 0
    assert list(load(path)) == ["log_softmax"]
    assert status(f"log_softmax {path} -o {path}:{key}") == 0
    assert set(load(path)) == {"log_softmax", key}
    np.testing.assert_allclose(run(f"softmax {path}:{key}"), Reference(X).softmax, rtol=1e-5)


@pytest.mark.usefixtures("_any_block_size")
def test_in_place_through_a_link_keeps_the_permissions():
    np.save("x.npy", X)
    Path("x.npy").chmod(0o640)
    Path("link.npy").symlink_to("x.npy")
    run("softmax x.npy", "link.npy")
    Reference(X).check_softmax(np.load("x.npy"))
    assert stat.S_IMODE(Path("x.npy").stat().st_mode) == 0o640


@pytest.mark.usefixtures("_any_file_system")
def test_a_new_output_has_ordinary_permissions_and_nothing_is_printed(capsys):
    np.save("x.npy", X)
    run("softmax x.npy")
    assert Path("out.npz").stat().st_mode == Path("x.npy").stat().st_mode
    assert set(files()) == {Path("x.npy"), Path("out.npz")}
    assert capsys.readouterr() == ("", "")


def test_progress_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 24)
    np.save("x.npy", X)
    run("softmax x.npy")
    assert "100%" in capsys.readouterr().err


@pytest.fixture
def _good_and_bad_files():
    np.save("x.npy", X)
    np.savez("two.npz", a=X, b=X[:, 0])
    np.savez("state.npz", max=X[0], sum=X[0])
    np.savez("other.npz", max=X[:, 0], sum=X[:, 0])
    np.savez("uneven.npz", max=X[0], sum=X[:, 0])
    np.savez("none.npz")
    np.save("cold.npy", [1, 1, 1, 1, 1, 0])
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", np.array([{}]))
    np.save("complex.npy", X.astype(np.complex64))
    np.save("void.npy", X.astype(BFLOAT16))
    save_file({"x": X}, "x.safetensors")
    save_file({"x": X.astype(ml_dtypes.float8_e4m3fn)}, "fp8.safetensors")
    for whole in ("x.npy", "two.npz", "x.safetensors"):
        Path(f"cut-{whole}").write_bytes(Path(whole).read_bytes()[:-30])
    flipped = Path("two.npz").read_bytes().replace(X[3].tobytes(), X[4].tobytes())
    Path("flipped.npz").write_bytes(flipped)
    Path("header.npy").write_bytes(Path("x.npy").read_bytes()[:40])
    Path("pickle.npy").write_bytes(pickle.dumps(X))
    Path("text.npy").write_text("1,2,3\n")
    Path("blank.npy").touch()
    Path("folder.npy").mkdir()
    np.savez("out.npz", earlier=X)


@pytest.mark.usefixtures("_good_and_bad_files")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("softmax missing.npy", "cannot read missing.npy: No such file"),
        ("softmax folder.npy", "Is a directory"),
        ("softmax blank.npy", "blank.npy is empty"),
        ("softmax text.npy", "text.npy is not a .npy"),
        ("softmax cut-x.npy", "truncated: it has 210 bytes"),
        ("softmax header.npy", "truncated or corrupt .npy header"),
        ("softmax cut-two.npz:a", "corrupt zip"),
        ("softmax flipped.npz:a", "CRC"),
        ("softmax cut-x.safetensors", "truncated or corrupt"),
        ("softmax pickle.npy", "is a pickle"),
        ("softmax objects.npy", "pickled Python objects"),
        ("softmax objects.npz", "pickled Python objects"),
        ("softmax complex.npy", "has type complex64"),
        ("softmax fp8.safetensors", "has type F8_E4M3"),
        ("softmax void.npy", "how NumPy saves bfloat16"),
        ("softmax none.npz", "holds no arrays"),
        ("softmax two.npz", "holds 'a', 'b'; pick one"),
        ("softmax two.npz:c", "no array 'c'; it holds 'a', 'b'"),
        ("softmax x.npy:a", "has no key"),
        ("softmax x.npy x.npy", "takes one input"),
        ("softmax x.npy --dim 2", "expected -2 to 1 for shape (6, 10)"),
        ("softmax x.npy --dim 1,-1", "at most once"),
        ("softmax x.npy --dim last", "--dim is 'last'"),
        ("softmax x.npy --device tpu", "'tpu'"),
        ("softmax x.npy --softcap -1", "softcap"),
        ("softmax x.npy --temperature 0", "temperature"),
        ("softmax x.npy --temperature cold.npy", "--temperature holds 0.0"),
        ("softmax x.npy --temperature cold.npy --dim 0", "shape (6,); expected (10,)"),
        ("softmax x.npy --state state.npz", "shape (10,); expected (6,)"),
        ("softmax x.npy --state two.npz", "no array 'max'"),
        ("softmax x.npy --dtype bfloat16", "cannot hold bfloat16"),
        ("softmax x.npy --keepdim", "--keepdim does not apply to softmax"),
        ("logsumexp x.npy --dtype float32", "--dtype does not apply to logsumexp"),
        ("merge_states state.npz --dim 0", "--dim does not apply to merge_states"),
        ("merge_states state.npz other.npz", "other.npz has shape (6,); expected (10,)"),
        ("merge_states uneven.npz", "expected one shape"),
        ("softmax_state x.npy -o out.npy", "two arrays"),
        ("softmax x.npy -o out.txt", "ends in .npy"),
        ("softmax x.npy -o out.npy:p", "has no key"),
        ("softmax x.npy -o nowhere/out.npy", "no directory nowhere"),
        ("softmax x.npy -o folder.npy", "not a regular file"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(capsys, monkeypatch, command, cause):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 24)
    before = files()
    assert status(command if " -o " in command else f"{command} -o out.npz") == 1
    line = error_line(capsys)
    assert cause in line
    assert files() == before


@pytest.mark.parametrize("output", ["out.npy", "out.npz", "out.safetensors"])
@pytest.mark.parametrize("step", ["posix_fallocate", "fsync"])
@pytest.mark.parametrize(
    ("failure", "expected", "cause"),
    [(OSError(errno.ENOSPC, "No space left"), 1, "No space left"), (KeyboardInterrupt(), 130, "")],
    ids=["full-disk", "ctrl-c"],
)
@pytest.mark.usefixtures("_any_file_system")
def test_a_stopped_write_changes_no_file(
    capsys, monkeypatch, output, step, failure, expected, cause
):
    def fail(*_):
        raise failure

    np.save("x.npy", X)
    run("log_softmax x.npy", output)
    before = files()
    monkeypatch.setattr(os, step, fail)
    assert status(f"softmax x.npy -o {output}") == expected
    assert cause in capsys.readouterr().err
    assert files() == before


def test_a_killed_run_changes_no_file():
    if not replacing._can_name_later(Path("probe")):
        pytest.skip("this file system has no nameless files")
    np.save("x.npy", X)
    np.savez("out.npz", earlier=X)
    before = files()
    program = """if True:
        import os, signal, softfuse.cli
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
        softfuse.cli.main("run softmax x.npy -o out.npz --device cpu".split())
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    [lock] = Path().glob(".softfuse-*.lock")
    assert files() == before | {lock: b""}
    run("softmax x.npy")
    assert files().keys() == before.keys()
