"""The installed Triton, described without importing it: that would outlast a cached first call."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

from infini.ops import _settings
from infini.ops._errors import describe
from infini.ops._interrupts import raise_if_interrupted

_OLDEST = (3, 4)  # Kernels take tuples.


class Installation(NamedTuple):
    version: str
    fingerprint: str  # Tells apart builds that share a version.


@functools.cache
def installation() -> Installation | None:
    try:
        spec = importlib.util.find_spec("triton")
        if spec is None or spec.origin is None:
            return None
        entry = Path(spec.origin)
        text = entry.read_text(errors="replace")
        sizes = sorted(library.stat().st_size for library in entry.parent.glob("_C/*.so"))
    except (ImportError, OSError, ValueError):
        return None
    version = re.search(r"""^__version__ = ['"]([\w.+-]+)['"]""", text, re.MULTILINE)
    digest = hashlib.sha256(f"{text}{sizes}".encode()).hexdigest()
    return Installation(version[1] if version else "unknown", digest[:16])


def cache_folder() -> Path:
    found = installation()
    assert found is not None
    return _settings.triton_cache_path() / "infini-ops" / "-".join(found)


@functools.cache
def why_unusable() -> str | None:
    found = installation()
    if found is None:
        return "Triton is not installed; `pip install triton`"
    release = tuple(map(int, re.findall(r"\d+", found.version)[:2]))
    if release and release < _OLDEST:
        return f"Triton {found.version} is too old; it needs {_OLDEST[0]}.{_OLDEST[1]} or later"
    with contextlib.suppress(OSError):
        if cache_folder().is_dir():  # This very build has been imported before.
            return None
    try:
        importlib.import_module("triton")
    except Exception as error:
        raise_if_interrupted()
        return f"`import triton` raised {describe(error)}"
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
    return None
