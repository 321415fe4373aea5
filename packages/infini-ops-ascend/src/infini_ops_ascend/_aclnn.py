"""Slot 0: the compiled library, which calls aclnn."""

from __future__ import annotations

import ctypes
from pathlib import Path

from infini.ops.plugin import Call, Implementation, Library
from infini_ops_ascend._admission import Run, implementation
from infini_ops_ascend._system import GET_CANN, RUNTIME

_LIBRARY_PATH = Path(__file__).with_name("libinfini_ops_ascend.so")


def why_missing() -> str | None:
    try:
        ctypes.CDLL("libopapi.so")
    except OSError as error:
        return f"CANN's operator library cannot be loaded ({error}); {GET_CANN}"
    return None


def implementations() -> list[Implementation]:
    if why_missing():
        return []
    library = Library(str(_LIBRARY_PATH))

    def prepare(call: Call) -> Run | str:
        kernel = library.prepare(call, 0, "")
        return kernel if isinstance(kernel, str) else RUNTIME.launcher(call, kernel)

    return [implementation(i.operator, 0, "aclnn", prepare) for i in library.implementations()]
