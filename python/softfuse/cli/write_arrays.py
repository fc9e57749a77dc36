"""Gives arrays to fill that live on disk, and puts their file in place once it is whole."""

import itertools
import json
import math
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from softfuse._errors import CommandError
from softfuse.cli.array_types import SAFETENSORS_TYPES, Array, DType
from softfuse.cli.locations import NPY, NPZ, SAFETENSORS, Location
from softfuse.cli.read_arrays import METADATA, safetensors_header
from softfuse.cli.replacing import check_writable, replacing

_SAFETENSORS_ALIGNMENT = 8
_COPIED_BYTES = 1 << 20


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
        raise CommandError(
            f"the output is {path}; expected a name that ends in {NPY}, {NPZ} or {SAFETENSORS}"
        )
    if output.format == NPY and output.key is not None:
        raise CommandError(f"the output is {output}, but the one array of a .npy file has no key")
    if output.format == SAFETENSORS and output.key == METADATA:
        raise CommandError(f"the output is {output}, but safetensors reserves that key")
    if path.exists() and not path.is_file():
        raise CommandError(f"cannot write {path}: it exists and is not a regular file")
    check_writable(path)


@contextmanager
def create_arrays(output: Location, layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    """One array for each key. An archive keeps its other members, byte for byte.

    An exception in the body leaves `output` as it was.
    """
    create = {NPY: _create_npy, NPZ: _create_npz, SAFETENSORS: _create_safetensors}[output.format]
    with replacing(output.path) as file, ExitStack() as stack:
        has_content = output.path.exists() and output.path.stat().st_size
        old = stack.enter_context(output.path.open("rb")) if has_content else None
        yield stack.enter_context(create(file, layouts, old))


@contextmanager
def _create_npy(
    file: IO[bytes], layouts: dict[str, Layout], _: IO[bytes] | None
) -> Iterator[list[Array]]:
    [layout] = layouts.values()
    header = {
        "descr": npy.dtype_to_descr(layout.dtype),
        "fortran_order": layout.fortran_order,
        "shape": layout.shape,
    }
    npy.write_array_header_1_0(file, header)
    yield [_append_array(file, layout)]


@contextmanager
def _create_npz(
    file: IO[bytes], layouts: dict[str, Layout], old: IO[bytes] | None
) -> Iterator[list[Array]]:
    # A zip member is written front to back and blocks are not, so they gather in a nameless file.
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as scratch:
        arrays = [_append_array(scratch, layout) for layout in layouts.values()]
        yield arrays
        names = [key + NPY for key in layouts]
        members, comment = _copy_zip_members(old, file, names) if old else ([], b"")
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in zip(names, arrays, strict=True):
                with archive.open(name, "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
            archive.comment = comment
            archive.filelist += [each for each in members if each.filename not in names]
            # A replaced member keeps its place, for those who unpack the arrays in order.
            places = {each.filename: place for place, each in enumerate(members)}
            archive.filelist.sort(key=lambda each: places.get(each.filename, len(members)))


def _copy_zip_members(
    old: IO[bytes], file: IO[bytes], replaced: list[str]
) -> tuple[list[zipfile.ZipInfo], bytes]:
    """Gives the directory and the comment. zipfile itself could only unpack and compress again."""
    with zipfile.ZipFile(old) as archive:
        members = archive.infolist()
    starts = sorted(each.header_offset for each in members)
    ends = dict(itertools.pairwise([*starts, archive.start_dir]))
    for member in members:
        if member.filename not in replaced:
            start, member.header_offset = member.header_offset, file.tell()
            _append_bytes(file, old, start, ends[start])
    return members, archive.comment


@contextmanager
def _create_safetensors(
    file: IO[bytes], layouts: dict[str, Layout], old: IO[bytes] | None
) -> Iterator[list[Array]]:
    # The library can only write arrays that are complete, in memory, and of the framework's types.
    header = safetensors_header(old, Path(old.name)) if old else {}
    base = old.tell() if old else 0
    for key, layout in layouts.items():
        [type_name] = (name for name, dtype in SAFETENSORS_TYPES.items() if dtype == layout.dtype)
        header[key] = {
            "dtype": type_name,
            "shape": layout.shape,
            "data_offsets": (0, layout.nbytes),
        }
    spans = {key: range(*entry["data_offsets"]) for key, entry in header.items() if key != METADATA}
    # A size is a multiple of its type's width, so this order keeps every array aligned.
    order = sorted(spans, key=lambda key: -math.gcd(len(spans[key]), _SAFETENSORS_ALIGNMENT))
    end = 0
    for key in order:
        header[key]["data_offsets"] = (end, end := end + len(spans[key]))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _SAFETENSORS_ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    arrays = {}
    for key in order:
        if key in layouts:
            arrays[key] = _append_array(file, layouts[key]._replace(fortran_order=False))
        elif old:
            _append_bytes(file, old, base + spans[key].start, base + spans[key].stop)
    yield [arrays[key] for key in layouts]


def _append_bytes(file: IO[bytes], source: IO[bytes], start: int, stop: int) -> None:
    file.seek(0, os.SEEK_END)
    source.seek(start)
    for offset in range(start, stop, _COPIED_BYTES):
        file.write(source.read(min(_COPIED_BYTES, stop - offset)))


def _append_array(file: IO[bytes], layout: Layout) -> Array:
    if layout.nbytes == 0:
        return np.empty(layout.shape, layout.dtype)
    offset = file.seek(0, os.SEEK_END)
    # Without reserved space, a full disk would be a SIGBUS at some store into the mapping.
    os.posix_fallocate(file.fileno(), offset, layout.nbytes)
    flat = np.memmap(file, layout.dtype, "r+", offset, math.prod(layout.shape))
    return np.asarray(flat).reshape(layout.shape, order="F" if layout.fortran_order else "C")
