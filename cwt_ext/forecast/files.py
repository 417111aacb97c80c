"""Writing files so that nothing is lost: whole or not at all, and one writer at a time."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cwt_ext.errors import InputError


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is whole and on disk.

    A symbolic link is followed. The file keeps its mode and group, or takes those of `like`.
    """
    if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
        yield path
        return
    name, path = path.name, Path(os.path.realpath(path))
    partial = path.with_name(f".{secrets.token_hex(4)}.{name}")
    old = (like or path).stat() if (like or path).exists() else None
    try:
        partial.touch(0o600 if old else 0o666)
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        if old:
            with suppress(PermissionError):
                os.chown(partial, -1, old.st_gid)
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, pattern: str) -> None:
    """Remove what processes left when killed inside `replacing`, for names that match."""
    for partial in folder.glob(f".{'[0-9a-f]' * 8}.{pattern}"):
        partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, seconds: float = 0) -> Iterator[None]:
    """Keep other processes from `path`. The lock ends with its process, however that ends."""
    created = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = path.with_name(f".{path.name}.lock")
    try:
        held = FileLock(marker).acquire(timeout=seconds)
    except Timeout:
        raise InputError(f"another fit or update is writing to {path.parent}") from None
    with held:
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)
            with suppress(OSError):  # a run that wrote nothing leaves nothing
                for folder in created:
                    folder.rmdir()
