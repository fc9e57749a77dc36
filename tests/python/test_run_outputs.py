"""`softfuse run` never removes what it was not told to replace."""

import errno
import fcntl
import json
import os
import pickle
import resource
import threading
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import softfuse as sf
from backends import normal
from messages import error_line
from softfuse.cli import main

X = normal((6, 10))


@pytest.fixture(autouse=True)
def _beside_an_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


@pytest.fixture(params=["r.npz", "r.safetensors"])
def archive(request):
    return request.param


def status(command):
    return main(["run", "--device", "cpu", *command.split()])


def save(path, arrays):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        save_file(arrays, path)


def assert_holds(path, expected):
    arrays = dict(np.load(path)) if path.endswith(".npz") else load_file(path)
    assert arrays.keys() == expected.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, expected[key], strict=True)


def assert_refused(capsys, command, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert status(command) == 1
    line = error_line(capsys)
    assert cause in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_input_stays_beside_its_result(archive):
    save(archive, {"logits": X})
    assert status(f"softmax {archive}:logits -o {archive}:probs") == 0
    assert_holds(archive, {"logits": X, "probs": sf.softmax(X)})


@pytest.mark.parametrize(("first", "second"), [(":a", ":b"), ("", "")], ids=["keys", "no-keys"])
def test_two_runs_into_one_archive(archive, first, second):
    assert status(f"softmax x.npy -o {archive}{first}") == 0
    assert status(f"logsumexp x.npy -o {archive}{second}") == 0
    keys = first[1:] or "softmax", second[1:] or "logsumexp"
    assert_holds(archive, dict(zip(keys, (sf.softmax(X), sf.logsumexp(X)), strict=True)))


def test_a_replaced_array_leaves_no_bytes_behind(archive):
    save(archive, {"a": X, "b": np.ones(100_000), "c": X[:0]})
    assert status(f"logsumexp {archive}:a -o {archive}:b") == 0
    assert_holds(archive, {"a": X, "b": sf.logsumexp(X), "c": X[:0]})
    assert Path(archive).stat().st_size < 2000


@pytest.mark.parametrize("key", ["", "s"])
def test_a_group_replaces_its_earlier_self(archive, key):
    save(archive, {"x": X, "s.weight": X})
    for scale in (1, 2):
        assert status(f"softmax_state {archive}:x --scale {scale} -o {archive}:{key}") == 0
    largest, total = sf.softmax_state(X, scale=2)
    prefix = key and f"{key}."
    assert_holds(archive, {"x": X, "s.weight": X, f"{prefix}max": largest, f"{prefix}sum": total})


def test_a_result_with_a_state_replaces_a_state(archive):
    np.save("v.npy", X.T)
    assert status(f"softmax_state x.npy --scale 2 -o {archive}") == 0
    assert status(f"softmax_matmul x.npy v.npy --return-state -o {archive}") == 0
    out, state = sf.softmax_matmul(X, X.T, return_state=True)
    assert_holds(archive, {"out": out, **state._asdict()})


@pytest.mark.parametrize(
    ("held", "command", "key"),
    [
        ("out max sum", "softmax_state", ""),
        ("k.out k.max k.sum", "softmax_state", "k"),
        ("k.out k.max k.sum", "softmax", "k"),
        ("k.max k.sum", "softmax_topk -k 2", "k"),
        ("k", "softmax_state", "k"),
        ("values", "softmax_topk -k 2", ""),
        ("sum", "softmax_state", ""),
    ],
)
def test_a_result_is_never_mixed_with_other_arrays(capsys, archive, held, command, key):
    save(archive, dict.fromkeys(held.split(), X))
    assert_refused(capsys, f"{command} x.npy -o {archive}:{key}", "name another key")
    assert status(f"{command} x.npy -o {archive}:other") == 0


class Unseekable:
    """Makes zipfile put each member's sizes after its data, as other zip programs do."""

    def __init__(self, file):
        self.write, self.flush = file.write, file.flush


@pytest.mark.parametrize("wrap", [lambda file: file, Unseekable], ids=["file", "stream"])
def test_a_zip_keeps_its_members_their_order_and_its_comments(wrap):
    def others():
        with zipfile.ZipFile("r.npz") as found:
            fields = ("filename", "compress_type", "compress_size", "date_time", "comment")
            return found.comment, [
                (*(getattr(each, field) for field in fields), found.read(each))
                for each in found.infolist()
                if each.filename != "p.npy"
            ]

    with Path("r.npz").open("wb") as file, zipfile.ZipFile(wrap(file), "w") as made:
        made.comment = b"epoch 7"
        for key, array in {"p": X[0], "config": np.array({"a": 1}), "words": ["ab"]}.items():
            with made.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
        note = zipfile.ZipInfo("docs/née.txt", (2020, 2, 2, 2, 2, 2))
        note.comment = b"read me"
        made.writestr("docs/", "")
        made.writestr(note, "text " * 1000, zipfile.ZIP_DEFLATED, 1)
    before = others()
    assert status("softmax x.npy -o r.npz:p") == 0
    assert others() == before
    with np.load("r.npz") as arrays:
        assert arrays.files == ["p", "config", "words", "docs/", "docs/née.txt"]
        np.testing.assert_array_equal(arrays["p"], sf.softmax(X))


def test_safetensors_keeps_its_metadata_and_every_type_aligned():
    fp8 = X[0, :3].astype(ml_dtypes.float8_e4m3fn)
    kept = {"fp8": fp8, "half": X[0, :3].astype(ml_dtypes.bfloat16), "wide": np.arange(3)}
    save_file(kept, "r.safetensors", {"format": "pt", "by": "Zoë"})
    before = dict(safetensors.deserialize(Path("r.safetensors").read_bytes()))
    assert status("softmax_topk x.npy -k 3 -o r.safetensors") == 0
    content = Path("r.safetensors").read_bytes()
    assert {key: dict(safetensors.deserialize(content))[key] for key in kept} == before
    with safetensors.safe_open("r.safetensors", "numpy") as found:
        assert found.metadata() == {"format": "pt", "by": "Zoë"}
        np.testing.assert_array_equal(found.get_tensor("values"), sf.softmax_topk(X, 3).values)
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    for key, width in {"wide": 8, "indices": 8, "values": 4, "half": 2}.items():
        assert (start + header[key]["data_offsets"][0]) % width == 0


def test_memory_does_not_grow_with_what_is_kept(archive):
    large = np.arange(2 << 20)
    save(archive, {"large": large})
    tracemalloc.start()
    try:
        assert status(f"softmax x.npy -o {archive}") == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes / 4
    assert_holds(archive, {"large": large, "softmax": sf.softmax(X)})


@pytest.mark.parametrize(
    "files", ["three.npy -o three.npy", "x.npy -o three.npy", "three.npy -o out.npy"]
)
def test_arrays_appended_to_one_npy(capsys, files):
    with Path("three.npy").open("wb") as file:
        for _ in range(3):
            np.save(file, X)
    assert_refused(capsys, f"softmax {files}", "three.npy has 736 bytes after its first array")


@pytest.mark.parametrize("output", ["r.npy", "r.npz", "r.safetensors"])
def test_an_output_that_is_not_what_its_name_says(capsys, output):
    np.savez("two.npz", a=X, b=X)
    save_file({"a": X, "b": X}, "two.safetensors")
    np.save("dict.npy", {"a": X, "b": X})
    whole = {Path(name).suffix: Path(name).read_bytes() for name in ("two.npz", "two.safetensors")}
    contents = [content for suffix, content in whole.items() if not output.endswith(suffix)]
    contents += [content[:-30] for content in whole.values()]
    for content in [*contents, Path("dict.npy").read_bytes(), pickle.dumps(X), b"1,2,3\n"]:
        Path(output).write_bytes(content)
        assert_refused(capsys, f"softmax x.npy -o {output}", "remove it, or name another output")


def test_an_empty_file_is_filled(archive):
    Path(archive).touch()
    assert status(f"softmax x.npy -o {archive}") == 0
    assert_holds(archive, {"softmax": sf.softmax(X)})


def test_links(archive):
    save(archive, {"x": X})
    Path(f"soft-{archive}").symlink_to(archive)
    Path(f"hard-{archive}").hardlink_to(archive)
    assert status(f"softmax x.npy -o soft-{archive}") == 0
    assert Path(f"soft-{archive}").is_symlink()
    assert_holds(archive, {"x": X, "softmax": sf.softmax(X)})
    assert_holds(f"hard-{archive}", {"x": X})


def test_a_read_only_output(capsys):
    Path("x.npy").chmod(0o444)
    assert_refused(capsys, "softmax x.npy -o x.npy", "x.npy: it is read-only")


def test_the_owner_and_extended_attributes_stay_and_the_time_moves():
    try:
        os.setxattr("x.npy", "user.origin", b"lab")
        os.chown("x.npy", 1234, 5678)
    except OSError:
        pytest.skip("needs root, and a file system with extended attributes")
    os.utime("x.npy", (0, 0))
    assert status("softmax x.npy -o x.npy") == 0
    found = Path("x.npy").stat()
    assert (found.st_uid, found.st_gid, os.getxattr("x.npy", "user.origin")) == (1234, 5678, b"lab")
    assert found.st_mtime > 0


def test_a_disk_that_fills_while_members_are_copied(capsys, archive):
    save(archive, {"large": np.ones(1 << 18)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert_refused(capsys, f"softmax x.npy -o {archive}", f"{archive}: File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_ctrl_c_during_the_work(monkeypatch, archive):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    save(archive, {"softmax": X, "other": X})
    monkeypatch.setattr(sf, "softmax", interrupt)
    assert status(f"softmax x.npy -o {archive}") == 130
    assert_holds(archive, {"softmax": X, "other": X})
    assert {path.name for path in Path().iterdir()} == {"x.npy", archive}


def at_once(commands):
    barrier = threading.Barrier(len(commands))

    def run(command):
        barrier.wait()
        return status(command)

    with ThreadPoolExecutor(len(commands)) as pool:
        assert not any(pool.map(run, commands))


def test_runs_at_the_same_time_keep_each_others_arrays(archive):
    at_once([f"softmax x.npy --scale {scale} -o {archive}:{scale}" for scale in range(6)])
    assert_holds(archive, {str(scale): sf.softmax(X, scale=scale) for scale in range(6)})
    assert {path.name for path in Path().iterdir()} == {"x.npy", archive}


def test_merges_at_the_same_time_all_count(archive):
    for path in (archive, "part.npz"):
        save(path, {"max": np.zeros(1), "sum": np.ones(1)})
    at_once([f"merge_states {archive} part.npz -o {archive}"] * 6)
    assert_holds(archive, {"max": np.zeros(1), "sum": np.full(1, 7.0)})


@pytest.mark.parametrize("exists", [False, True])
def test_what_another_program_writes_meanwhile_stays(capsys, monkeypatch, archive, exists):
    def softmax(x, *_, **__):
        save(archive, {"x": X, "theirs": X})
        return x

    if exists:
        save(archive, {"x": X})
    monkeypatch.setattr(sf, "softmax", softmax)
    assert status(f"softmax x.npy -o {archive}") == 1
    assert f"another program changed {archive}" in capsys.readouterr().err
    assert_holds(archive, {"x": X, "theirs": X})


def test_a_file_system_without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert status("softmax x.npy -o r.npz") == 0
    assert_holds("r.npz", {"softmax": sf.softmax(X)})


def test_an_input_that_has_a_results_default_name(archive, capsys):
    save(archive, {"values": X, "indices": np.arange(3)})
    before = Path(archive).read_bytes()
    assert status(f"softmax_topk {archive}:values -k 2 -o {archive}") == 1
    assert f"would replace the input {archive}:values" in capsys.readouterr().err
    assert Path(archive).read_bytes() == before
