"""Opens the arrays of files without loading the large ones."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy

from softfuse._errors import CommandError
from softfuse.cli import torch_files
from softfuse.cli.array_types import FLOATS, SAFETENSORS_TYPES, Array, DType, Layout, float_type
from softfuse.cli.locations import NPY, NPZ, SAFETENSORS, TORCH, Location

# Smaller arrays are read: every mapping holds a descriptor, and states may come by the thousand.
SMALLEST_MAPPED_BYTES = 1 << 20

METADATA = "__metadata__"  # The one entry of a safetensors header that is no array.

_MOST_KEYS_SHOWN = 20
_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"
_FORMATS = f"a {NPY}, {NPZ}, {SAFETENSORS} or {TORCH} file"
_EXPECTED_TYPES = f"expected integers, booleans, {', '.join(FLOATS)}"


def read_array(location: Location, scratch: Path) -> Array:
    """The array as it is stored. A large member of a .npz is unpacked in `scratch`."""
    path = location.path
    with _reading(path), path.open("rb") as file:
        found = _format_of(path, file)
        if found == NPZ:
            return _read_npz(file, location, scratch)
        if found == SAFETENSORS:
            return _read_safetensors(file, location)
        if found == TORCH:
            return _read_torch(file, location)
        _choose_key(location, [""])
        return _read_npy(file, os.fstat(file.fileno()).st_size, location)


def read_operands(locations: list[Location], scratch: Path) -> tuple[list[Array], str]:
    """Arrays of one type, and their shapes in words, for a message."""
    named = [(location, read_array(location, scratch)) for location in locations]
    require_one_type(*named)
    shapes = [f"{location} has shape {array.shape}" for location, array in named]
    return [array for _, array in named], (", " if shapes[2:] else " and ").join(shapes)


def require_one_type(*named: tuple[Location, Array]) -> None:
    if len({float_type(array.dtype) for _, array in named}) > 1:
        found = " and ".join(f"{location} holds {array.dtype.name}" for location, array in named)
        raise CommandError(f"{found}; expected one type, where integers count as float64")


def read_state(location: Location, scratch: Path) -> tuple[Array, Array]:
    largest, total = (read_array(location.member(half), scratch) for half in ("max", "sum"))
    if largest.shape != total.shape:
        raise CommandError(
            f"{location} has a max of shape {largest.shape} and a sum of shape {total.shape}; "
            "expected one shape"
        )
    return largest, total


def held_keys(output: Location) -> list[str]:
    """Refuses a file that could not be written without loss."""
    path = output.path
    if not path.exists() or not (size := path.stat().st_size):
        return []
    try:
        with _reading(path), path.open("rb") as file:
            if (found := _format_of(path, file)) != output.format:
                raise CommandError(f"{path} is a {found} file, despite its name")
            if found == NPZ:
                with zipfile.ZipFile(file) as archive:
                    return _npz_keys(archive)
            if found == SAFETENSORS:
                return [key for key in safetensors_header(file, path) if key != METADATA]
            _npy_header(file, size, output)
            return []
    except CommandError as error:
        raise CommandError(f"{error}; remove it, or name another output") from error


def show_keys(keys: list[str]) -> str:
    shown = ", ".join(map(repr, keys[:_MOST_KEYS_SHOWN]))
    hidden = len(keys) - _MOST_KEYS_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}") from error
    # The last is how zipfile reports encryption and unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CommandError(f"{path} is a truncated or corrupt zip archive: {error}") from error


def _format_of(path: Path, file: IO[bytes]) -> str:
    """By content, as `numpy.load` and `torch.load` tell theirs."""
    start = file.read(32)
    file.seek(0)
    if not start:
        raise CommandError(f"{path} is empty")
    if start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{"):  # A length, then JSON.
        return SAFETENSORS
    if npy.MAGIC_PREFIX.startswith(start[: len(npy.MAGIC_PREFIX)]):
        return NPY
    if start.startswith(_ZIP_MAGIC):
        with zipfile.ZipFile(file) as archive:
            return TORCH if any(name.endswith("/data.pkl") for name in archive.namelist()) else NPZ
    if start.startswith(_PICKLE_MAGIC):
        raise CommandError(
            f"{path} is a pickle, which is never loaded; "
            f"expected {_FORMATS} (from PyTorch 1.6 or later)"
        )
    raise CommandError(f"{path} is not {_FORMATS}")


def _choose_key(location: Location, keys: list[str]) -> str:
    path, key = location
    if not keys:
        raise CommandError(f"{path} holds no arrays; expected {_FORMATS} with at least one")
    if key is None and len(keys) > 1:
        raise CommandError(f"{path} holds {show_keys(keys)}; pick one with {path}:KEY")
    if key is not None and key not in keys:
        held = "its one array has no key" if keys == [""] else f"it holds {show_keys(keys)}"
        raise CommandError(f"{path} has no array {key!r}; {held}")
    return key or keys[0]


def _npy_header(file: IO[bytes], size: int, location: Location) -> Layout:
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise CommandError(f"{location} has a truncated or corrupt .npy header") from error
    if dtype.hasobject:
        raise CommandError(f"{location} holds pickled Python objects, which are never loaded")
    layout = Layout(shape, dtype, fortran_order)
    if (rest := size - file.tell() - layout.nbytes) > 0:
        raise CommandError(
            f"{location} has {rest} bytes after its first array, as when arrays are appended; "
            "expected one array, or several in a .npz file"
        )
    return layout


def _read_npy(file: IO[bytes], size: int, location: Location, scratch: Path | None = None) -> Array:
    layout = _npy_header(file, size, location)
    _check_type(layout.dtype, location)
    if (present := size - file.tell()) < layout.nbytes:
        raise CommandError(
            f"{location} is truncated: it has {present} bytes of data, "
            f"and {layout.dtype.name} of shape {layout.shape} needs {layout.nbytes}"
        )
    if scratch is None or layout.nbytes < SMALLEST_MAPPED_BYTES:
        return _array_at(file, layout)
    with tempfile.TemporaryFile(dir=scratch) as unpacked:
        shutil.copyfileobj(file, unpacked)
        unpacked.seek(0)
        return _array_at(unpacked, layout)


def _check_type(dtype: DType, location: Location) -> None:
    if dtype == np.dtype("V2"):
        raise CommandError(
            f"{location} holds untyped 2-byte values, which is how NumPy saves bfloat16; "
            "save it as float32, or in a .safetensors file"
        )
    if dtype.kind not in "biu" and dtype.name not in FLOATS:
        raise CommandError(f"{location} has type {dtype}; {_EXPECTED_TYPES}")


def _npz_keys(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(NPY) for name in archive.namelist() if name.endswith(NPY)]


def _read_npz(file: IO[bytes], location: Location, scratch: Path) -> Array:
    with zipfile.ZipFile(file) as archive:
        key = _choose_key(location, _npz_keys(archive))
        entry = archive.getinfo(key + NPY)
        with archive.open(entry) as member:
            return _read_npy(member, entry.file_size, Location(location.path, key), scratch)


def _read_torch(file: IO[bytes], location: Location) -> Array:
    # PyTorch would map the bytes of a compressed member as if they were numbers.
    with zipfile.ZipFile(file) as archive:
        mmap = all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())
    tensors = torch_files.load_tensors(location.path, mmap)
    array = torch_files.as_array(tensors[_choose_key(location, list(tensors))], location)
    _check_type(array.dtype, location)
    return array


def safetensors_header(file: IO[bytes], path: Path) -> dict[str, Any]:
    """Leaves `file` at the start of the data."""
    import safetensors

    # The library validates the file, but does not tell the offsets that a mapping needs.
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise CommandError(f"{path} is truncated or corrupt: {error}") from error
    return dict(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def _read_safetensors(file: IO[bytes], location: Location) -> Array:
    header = safetensors_header(file, location.path)
    entry = header[_choose_key(location, sorted(header.keys() - {METADATA}))]
    if entry["dtype"] not in SAFETENSORS_TYPES:
        raise CommandError(f"{location} has type {entry['dtype']}; {_EXPECTED_TYPES}")
    file.seek(entry["data_offsets"][0], os.SEEK_CUR)
    return _array_at(file, Layout(tuple(entry["shape"]), SAFETENSORS_TYPES[entry["dtype"]]))


def _array_at(file: IO[bytes], layout: Layout) -> Array:
    shape, dtype, size = layout.shape, layout.dtype, layout.nbytes
    order: Literal["C", "F"] = "F" if layout.fortran_order else "C"
    if size == 0 or size < SMALLEST_MAPPED_BYTES:
        return np.ndarray(shape, dtype, file.read(size), order=order)
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, order))
