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
from typing import IO

import numpy as np
from numpy.lib import format as npy

from softfuse.cli.array_types import SAFETENSORS_TYPES, Array, Layout
from softfuse.cli.locations import NPY, NPZ, Location
from softfuse.cli.read_arrays import METADATA, safetensors_header
from softfuse.cli.replacing import replacing

_SAFETENSORS_ALIGNMENT = 8
_COPIED_BYTES = 1 << 20


@contextmanager
def create_arrays(output: Location, layouts: dict[str, Layout]) -> Iterator[list[Array]]:
    """One array for each key. An archive keeps its other members, byte for byte.

    An exception in the body leaves `output` as it was.
    """
    with replacing(output.path) as file, ExitStack() as stack:
        has_content = output.path.exists() and output.path.stat().st_size
        old = stack.enter_context(output.path.open("rb")) if has_content else None
        if output.format == NPY:
            yield [_create_npy(file, *layouts.values())]
        elif output.format == NPZ:
            yield stack.enter_context(_create_npz(file, layouts, old))
        else:
            yield _create_safetensors(file, layouts, old)


def _create_npy(file: IO[bytes], layout: Layout) -> Array:
    shape, dtype, fortran_order = layout
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": fortran_order, "shape": shape}
    npy.write_array_header_1_0(file, header)
    return _append_array(file, layout)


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


def _create_safetensors(
    file: IO[bytes], layouts: dict[str, Layout], old: IO[bytes] | None
) -> list[Array]:
    # The library can only write arrays that are complete, in memory, and of the framework's types.
    header = safetensors_header(old, Path(old.name)) if old else {}
    base = old.tell() if old else 0
    spans = {key: range(*entry["data_offsets"]) for key, entry in header.items() if key != METADATA}
    for key, layout in layouts.items():
        [type_name] = (name for name, dtype in SAFETENSORS_TYPES.items() if dtype == layout.dtype)
        header[key] = {"dtype": type_name, "shape": layout.shape}
        spans[key] = range(layout.nbytes)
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
    return [arrays[key] for key in layouts]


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
