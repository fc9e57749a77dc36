"""Makes the runs that write one file take turns, so that each sees what the last one wrote."""

import fcntl
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from softfuse.cli.replacing import writing


@contextmanager
def locked(path: Path) -> Iterator[None]:
    # The output cannot carry the lock, since it may not exist yet, and is replaced.
    real = path.resolve()
    lock = real.with_name(f".softfuse-{zlib.crc32(os.fsencode(real.name)):08x}.lock")
    while True:
        with writing(path):
            file = lock.open("ab")
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"waiting for another run that writes {path}", file=sys.stderr)
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                pass  # The file system has no locks. `replacing` still notices another writer.
            if _is_named(file.fileno(), lock):
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


def _is_named(descriptor: int, path: Path) -> bool:
    """A lock that its last holder has removed keeps nobody out."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
