"""A file that takes another's place once it is whole, and until then leaves no trace."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()  # A symbolic link keeps pointing at the result.
    # Not from tempfile, whose files only their owner may read.
    partial = path.with_name(f".softfuse-{os.urandom(8).hex()}.partial")
    try:
        # A killed process cleans nothing up, but the kernel frees a file that has no name.
        nameless = _can_name_later(partial)
        with open(partial, "x+b", opener=_open_nameless if nameless else None) as file:
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())  # On Linux, this covers the pages written through a mapping.
            if nameless:
                _give_name(file, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _can_name_later(path: Path) -> bool:
    """Tried on an empty file, since a refusal at the end would lose the work."""
    if not hasattr(os, "O_TMPFILE"):
        return False
    try:
        with open(path, "x+b", opener=_open_nameless) as file:
            _give_name(file, path)
    except OSError:
        return False
    path.unlink()
    return True


def _open_nameless(beside: str, _flags: int) -> int:
    return os.open(Path(beside).parent, os.O_TMPFILE | os.O_RDWR, 0o666)


def _give_name(file: IO[bytes], path: Path) -> None:
    # An absolute path ignores src_dir_fd, but without one Python does not follow /proc's link.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
