"""The tuning file on disk, shared between processes."""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from infini.ops.tuning import _format
from infini.ops.tuning._entry import Entries, merge

LOCK_TIMEOUT = 10.0

Notify = Callable[[str], None]

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def read(path: Path) -> Entries:
    """Takes no lock: writers replace the file whole. Only a missing file counts as empty."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    if not stat.S_ISREG(status.st_mode):
        raise _format.FormatError("it is not a regular file")
    if status.st_size > _format.MAX_BYTES:
        raise _format.FormatError(f"it is larger than {_format.MAX_BYTES >> 20} MiB")
    return _format.loads(path.read_bytes())


def lock_type() -> Any:
    """Imported on first use, since it takes 20 ms."""
    import filelock

    return filelock.FileLock


def _siblings(path: Path, suffix: str) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 12}.{suffix}"))


def _stamp(path: Path) -> object:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def _acquire(stack: contextlib.ExitStack, path: Path) -> None:
    """Waits for as long as other writers are getting through."""
    while True:
        before = _stamp(path)
        try:
            stack.enter_context(lock_type()(f"{path}.lock", timeout=LOCK_TIMEOUT))
            return
        except TimeoutError:
            if _stamp(path) == before:
                raise


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises `TimeoutError` after `LOCK_TIMEOUT`. Goes on unlocked where there are no locks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            _acquire(stack, path)
            # With the lock held, any such file is what a killed writer left.
            for leftover in _siblings(path, "tmp"):
                leftover.unlink()
        except RuntimeError:
            pass  # Unsupported, or first needed so late in shutdown that its import fails.
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        yield


def queued(path: Path) -> list[Path]:
    """The results that wait beside the file, for whoever next writes it."""
    return _siblings(path, "queued")


def update(path: Path, additions: Entries, notify: Notify, on_damage: Notify) -> Entries:
    """Merges `additions` into the file. Returns all that it then holds, if that is known.

    They wait beside it first, so that one writer serves all who come at once, and so that they
    outlast a wait for the lock that times out.
    """
    data = _format.dumps(additions)[0]
    own = Path(f"{path}.{hashlib.sha256(data).hexdigest()[:12]}.queued")
    path.parent.mkdir(parents=True, exist_ok=True)
    own.write_bytes(data)
    try:
        with locked(path):
            return _merge(path, additions, own, notify, on_damage) if own.exists() else {}
    except (OSError, _format.FormatError) as error:
        if not isinstance(error, TimeoutError):
            own.unlink(missing_ok=True)
        raise


def _merge(path: Path, additions: Entries, own: Path, notify: Notify, on_damage: Notify) -> Entries:
    try:
        existing = read(path)
    except _format.DamagedError:
        existing = {}
        on_damage(f"was damaged, and is kept as {_move_aside(path)}")
    sources = {own: additions}
    for other in queued(path):
        # One that is still being written is left to its writer.
        with contextlib.suppress(OSError, _format.FormatError):
            if other != own and (found := read(other)):
                sources[other] = found
    entries = merge(existing, *sources.values())
    data, dropped = _format.dumps(entries)
    _replace(path, data)
    for source in sources:
        with contextlib.suppress(OSError):  # It may be another user's.
            source.unlink()
    for key in dropped:
        del entries[key]
    if dropped:
        notify(
            f"dropped its {len(dropped)} oldest entries to stay under {_format.MAX_BYTES >> 20} MiB"
        )
    return entries


def _move_aside(path: Path) -> Path:
    names = (Path(f"{path}.damaged{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def _replace(path: Path, data: bytes) -> None:
    temporary = Path(f"{path}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
