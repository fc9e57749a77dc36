"""Opens the arrays of .npy, .npz and .safetensors files without loading the large ones."""

import json
import math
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
from softfuse.cli.array_types import FLOATS, SAFETENSORS_TYPES, Array, DType, is_supported
from softfuse.cli.locations import FORMATS, NPY, NPZ, SAFETENSORS, Location

# Smaller arrays are read: every mapping holds a descriptor, and states may come by the thousand.
SMALLEST_MAPPED_BYTES = 1 << 20

_MOST_KEYS_SHOWN = 20
_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"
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
        if location.key is not None:
            raise CommandError(
                f"{path} is a .npy file, whose one array has no key; found no {location.key!r}"
            )
        return _read_npy(file, os.fstat(file.fileno()).st_size, location)


def read_state(location: Location, scratch: Path) -> tuple[Array, Array]:
    largest, total = (read_array(location.member(half), scratch) for half in ("max", "sum"))
    if largest.shape != total.shape:
        raise CommandError(
            f"{location} has a max of shape {largest.shape} and a sum of shape {total.shape}; "
            "expected one shape"
        )
    return largest, total


def read_keys(path: Path) -> list[str]:
    with _reading(path), path.open("rb") as file:
        found = _format_of(path, file)
        if found == NPZ:
            with zipfile.ZipFile(file) as archive:
                return _npz_keys(archive)
        return list(_safetensors_header(file, path)) if found == SAFETENSORS else []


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
    """NumPy's two formats are told by content, as `numpy.load` tells them."""
    start = file.read(len(npy.MAGIC_PREFIX))
    file.seek(0)
    if not start:
        raise CommandError(f"{path} is empty")
    if Location(path).format == SAFETENSORS:
        return SAFETENSORS
    if npy.MAGIC_PREFIX.startswith(start):
        return NPY
    if start.startswith(_ZIP_MAGIC):
        return NPZ
    if start.startswith(_PICKLE_MAGIC):
        raise CommandError(f"{path} is a pickle, which is never loaded; expected {FORMATS}")
    raise CommandError(f"{path} is not a {FORMATS} file")


def _choose_key(location: Location, keys: list[str]) -> str:
    path, key = location
    if not keys:
        raise CommandError(f"{path} holds no arrays")
    if key is None and len(keys) > 1:
        raise CommandError(f"{path} holds {show_keys(keys)}; pick one with {path}:KEY")
    if key is not None and key not in keys:
        raise CommandError(f"{path} has no array {key!r}; it holds {show_keys(keys)}")
    return key or keys[0]


def _read_npy(file: IO[bytes], size: int, location: Location, scratch: Path | None = None) -> Array:
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise CommandError(f"{location} has a truncated or corrupt .npy header") from error
    _check_type(dtype, location)
    needed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if present < needed:
        raise CommandError(
            f"{location} is truncated: it has {present} bytes of data, "
            f"and {dtype.name} of shape {shape} needs {needed}"
        )
    order: Literal["C", "F"] = "F" if fortran_order else "C"
    if scratch is None or needed < SMALLEST_MAPPED_BYTES:
        return _array_at(file, shape, dtype, order)
    with tempfile.TemporaryFile(dir=scratch) as unpacked:
        shutil.copyfileobj(file, unpacked)
        unpacked.seek(0)
        return _array_at(unpacked, shape, dtype, order)


def _check_type(dtype: DType, location: Location) -> None:
    if dtype.hasobject:
        raise CommandError(f"{location} holds pickled Python objects, which are never loaded")
    if dtype == np.dtype("V2"):
        raise CommandError(
            f"{location} holds untyped 2-byte values, which is how NumPy saves bfloat16; "
            "save it as float32, or in a .safetensors file"
        )
    if not is_supported(dtype):
        raise CommandError(f"{location} has type {dtype}; {_EXPECTED_TYPES}")


def _npz_keys(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(NPY) for name in archive.namelist() if name.endswith(NPY)]


def _read_npz(file: IO[bytes], location: Location, scratch: Path) -> Array:
    with zipfile.ZipFile(file) as archive:
        key = _choose_key(location, _npz_keys(archive))
        entry = archive.getinfo(key + NPY)
        with archive.open(entry) as member:
            return _read_npy(member, entry.file_size, Location(location.path, key), scratch)


def _safetensors_header(file: IO[bytes], path: Path) -> dict[str, Any]:
    """Leaves `file` at the start of the data."""
    import safetensors

    # The library validates the file, but does not tell the offsets that a mapping needs.
    try:
        with safetensors.safe_open(path, "numpy") as validated:
            keys = validated.keys()
    except safetensors.SafetensorError as error:
        raise CommandError(f"{path} is truncated or corrupt: {error}") from error
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {key: header[key] for key in keys}


def _read_safetensors(file: IO[bytes], location: Location) -> Array:
    header = _safetensors_header(file, location.path)
    entry = header[_choose_key(location, list(header))]
    if entry["dtype"] not in SAFETENSORS_TYPES:
        raise CommandError(f"{location} has type {entry['dtype']}; {_EXPECTED_TYPES}")
    file.seek(entry["data_offsets"][0], os.SEEK_CUR)
    return _array_at(file, tuple(entry["shape"]), SAFETENSORS_TYPES[entry["dtype"]], "C")


def _array_at(
    file: IO[bytes], shape: tuple[int, ...], dtype: DType, order: Literal["C", "F"]
) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size == 0 or size < SMALLEST_MAPPED_BYTES:
        return np.ndarray(shape, dtype, file.read(size), order=order)
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, order))
