"""A file that takes another's place once it is whole, and until then leaves no trace."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from softfuse._errors import CommandError


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no directory {path.parent}")
    if path.is_dir():
        raise CommandError(f"cannot write {path}: it is a directory")
    # A rename asks only for the directory's permission.
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise CommandError(f"cannot write {path}: it is read-only")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    real = path.resolve()  # A symbolic link keeps pointing at the result.
    # Not from tempfile, whose files only their owner may read.
    partial = real.with_name(f".softfuse-{os.urandom(8).hex()}.partial")
    with writing(path):
        try:
            # A killed process cleans nothing up, but the kernel frees a file that has no name.
            nameless = _can_name_later(partial)
            with open(partial, "x+b", opener=_open_nameless if nameless else None) as file:
                if version := _version(real):
                    _copy_permissions(real, file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())  # On Linux, this covers pages written through a mapping.
                if nameless:
                    _give_name(file, partial)
            if _version(real) != version:
                raise CommandError(f"another program changed {path} during the run; run it again")
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


def _version(path: Path) -> tuple[int, ...]:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _copy_permissions(path: Path, descriptor: int) -> None:
    """With the access control list and the other extended attributes."""
    status = path.stat()
    shutil.copystat(path, descriptor)  # type: ignore[arg-type]
    with suppress(OSError):  # Any member of a group may set it, but only root the owner.
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)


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
