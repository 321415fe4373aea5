"""Tuning results in memory. A background thread writes them, so no call waits on the file."""

from __future__ import annotations

import os
import threading
import warnings
from pathlib import Path

from infini.ops import _settings
from infini.ops._text import printable
from infini.ops.tuning import _file
from infini.ops.tuning._entry import Entries, Entry, Environment, Key
from infini.ops.tuning._format import DamagedError, FormatError

WRITE_DELAY = 2.0
WRITER_NAME = "infini-ops-tuning"


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: Entries | None = None
        self._pending: Entries = {}
        self._environments: set[Environment] | None = None
        self._has_warned = False
        self.reset_threading()

    def reset_threading(self) -> None:
        """A forked child has none of the threads that held these."""
        self._lock = threading.RLock()
        self._flush_lock = threading.Lock()
        self._writer: threading.Thread | None = None

    def _loaded(self) -> Entries:
        with self._lock:
            if self._entries is None:
                try:
                    self._entries = _file.read(self.path)
                except DamagedError as error:
                    self._entries = {}
                    self._warn(f"is ignored, and will be kept as `*.damaged`: {error}")
                except (OSError, FormatError) as error:
                    self._entries = {}
                    self._warn(f"is ignored and left as it is: {error}")
            return self._entries

    def get(self, key: Key) -> Entry | None:
        return (self._entries or self._loaded()).get(key)

    def environments(self) -> list[Environment]:
        with self._lock:
            if self._environments is None:
                # Most keys share the very tuple, whose hash is slow.
                self._environments = set({id(key[0]): key[0] for key in self._loaded()}.values())
            return list(self._environments)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def snapshot(self) -> Entries:
        with self._lock:
            return dict(self._loaded())

    def put(self, key: Key, entry: Entry) -> None:
        with self._lock:
            self._loaded()[key] = self._pending[key] = entry
            if self._environments is not None:
                self._environments.add(key.environment)
            if threading.main_thread().is_alive() and self._start_writer():
                return
        self.flush()  # The interpreter is exiting.

    def _start_writer(self) -> bool:
        if self._writer is None:
            _file.lock_type()  # A fork in the midst of the writer's import would hang the child.
            # Not a daemon, so that exit waits for it, in `multiprocessing` workers too.
            writer = threading.Thread(target=self._write, name=WRITER_NAME, daemon=False)
            try:
                writer.start()
            except RuntimeError:
                return False
            self._writer = writer
        return True

    def _write(self) -> None:
        main = threading.main_thread()
        try:
            while True:
                main.join(WRITE_DELAY)
                is_last = not main.is_alive()
                worth_retrying = self.flush()
                with self._lock:
                    if is_last or not (self._pending and worth_retrying):
                        self._writer = None
                        return
        except BaseException:
            self._writer = None
            raise

    def flush(self) -> bool:
        """Whether another attempt could write what is still pending."""
        with self._flush_lock:
            with self._lock:
                pending = dict(self._pending)
            if not pending:
                return True
            try:
                written = _file.update(self.path, pending, self._notify, self._warn)
            except (OSError, FormatError) as error:
                self._warn(f"cannot be written, so results are kept in memory: {error}")
                return isinstance(error, TimeoutError)
            with self._lock:
                for key, entry in pending.items():
                    if self._pending.get(key) is entry:
                        del self._pending[key]
                # Learns what other processes measured, but keeps every choice made here.
                self._entries, self._environments = written | self._loaded(), None
            return True

    def _notify(self, message: str) -> None:
        text = printable(f"infini-ops: the tuning file {self.path} {message}")
        warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._notify(message)


_stores: dict[Path, Store] = {}


def current_store() -> Store:
    path = _settings.tuning_path()
    return _stores.get(path) or _stores.setdefault(path, Store(path))


def flush_all() -> None:
    for store in list(_stores.values()):
        store.flush()


def _after_fork() -> None:
    for store in _stores.values():
        store.reset_threading()


os.register_at_fork(after_in_child=_after_fork)
