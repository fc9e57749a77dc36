"""Gives arrays to fill that live on disk, and puts their file in place once it is whole."""

import json
import math
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from softfuse._errors import CommandError
from softfuse.cli.array_types import SAFETENSORS_TYPES, Array, DType
from softfuse.cli.locations import FORMATS, NPY, NPZ, SAFETENSORS, Location
from softfuse.cli.replacing import replacing

_SAFETENSORS_ALIGNMENT = 8


class Layout(NamedTuple):
    """An array of an output."""

    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_output(output: Location) -> None:
    path = output.path
    if output.format not in (NPY, NPZ, SAFETENSORS):
        raise CommandError(f"the output is {path}; expected a name that ends in {FORMATS}")
    if output.format == NPY and output.key is not None:
        raise CommandError(f"the output is {output}, but the one array of a .npy file has no key")
    if output.format == SAFETENSORS and output.key == "__metadata__":
        raise CommandError(f"the output is {output}, but safetensors reserves that key")
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no directory {path.parent}")
    if path.exists() and not path.is_file():
        raise CommandError(f"cannot write {path}: it exists and is not a regular file")


@contextmanager
def create_arrays(output: Location, layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    """One array for each key. An exception in the body leaves `output` as it was."""
    create = {NPY: _create_npy, NPZ: _create_npz, SAFETENSORS: _create_safetensors}[output.format]
    try:
        with replacing(output.path) as file, create(file, layouts) as arrays:
            yield arrays
    except OSError as error:
        raise CommandError(f"cannot write {output.path}: {error.strerror or error}") from error


@contextmanager
def _create_npy(file: IO[bytes], layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    [layout] = layouts.values()
    header = {
        "descr": npy.dtype_to_descr(layout.dtype),
        "fortran_order": layout.fortran_order,
        "shape": layout.shape,
    }
    npy.write_array_header_1_0(file, header)
    yield [_append_array(file, layout)]


@contextmanager
def _create_npz(file: IO[bytes], layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    # A zip member is written front to back and blocks are not, so they gather in a nameless file.
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as scratch:
        arrays = [_append_array(scratch, layout) for layout in layouts.values()]
        yield arrays
        with zipfile.ZipFile(file, "w") as archive:
            for key, array in zip(layouts, arrays, strict=True):
                with archive.open(key + NPY, "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)


@contextmanager
def _create_safetensors(file: IO[bytes], layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    # The library can only write arrays that are already complete.
    entries, end = {}, 0
    # Widest first, which keeps every array aligned.
    order = sorted(layouts, key=lambda key: -layouts[key].dtype.itemsize)
    for key in order:
        layout = layouts[key]
        [type_name] = (name for name, dtype in SAFETENSORS_TYPES.items() if dtype == layout.dtype)
        entries[key] = {
            "dtype": type_name,
            "shape": layout.shape,
            "data_offsets": (end, end + layout.nbytes),
        }
        end += layout.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _SAFETENSORS_ALIGNMENT)
    file.write(len(header).to_bytes(8, "little") + header)
    arrays = {key: _append_array(file, layouts[key]._replace(fortran_order=False)) for key in order}
    yield [arrays[key] for key in layouts]


def _append_array(file: IO[bytes], layout: Layout) -> Array:
    if layout.nbytes == 0:
        return np.empty(layout.shape, layout.dtype)
    offset = file.seek(0, os.SEEK_END)
    # Without reserved space, a full disk would be a SIGBUS at some store into the mapping.
    os.posix_fallocate(file.fileno(), offset, layout.nbytes)
    flat = np.memmap(file, layout.dtype, "r+", offset, math.prod(layout.shape))
    return np.asarray(flat).reshape(layout.shape, order="F" if layout.fortran_order else "C")
