"""The one place that reads the environment. Values are read when a plan is built."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from infini.ops._errors import ArgumentValueError
from infini.ops._native import getenv, variables

TUNING_MODES = ("online", "frozen", "off")
_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_TRITON_TRUE_WORDS = ("1", "true", "on", "yes", "y")
_TRITON_PREFIXES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "PTXAS_", "DISABLE_", "AMDGCN_")

# Returns something else once a setting has changed.
snapshot = functools.partial(variables, b"INFINI_OPS_")


def _read(name: str) -> str:
    return getenv(name).strip()  # A tenth of the cost of `os.environ`, for each plan.


def _refuse(name: str, expected: str) -> ArgumentValueError:
    return ArgumentValueError(f"`{name}` is {_read(name)!r}; set it to {expected}")


def _count(name: str, least: int) -> int | None:
    text = _read(name)
    if not text:
        return None
    if not text.isdecimal() or int(text) < least:
        raise _refuse(name, f"a whole number of at least {least}")
    return int(text)


def tuning_mode() -> str:
    mode = _read("INFINI_OPS_TUNING").lower() or "online"
    if mode not in TUNING_MODES:
        raise _refuse("INFINI_OPS_TUNING", "`online`, `frozen` or `off`")
    return mode


def tuning_path() -> Path:
    return _resolve_path(_read("INFINI_OPS_TUNING_PATH"))


def workload_path() -> Path | None:
    setting = _read("INFINI_OPS_RECORD_WORKLOAD")
    return _resolve_path(setting) if setting else None


@functools.cache
def _resolve_path(setting: str) -> Path:
    """Cached, so that a relative path does not follow the working directory."""
    import platformdirs

    path = setting or platformdirs.user_cache_path("infini-ops") / "tuning.json"
    return Path(os.path.realpath(os.path.expanduser(path)))


def tuning_warmup() -> int | None:
    return _count("INFINI_OPS_TUNING_WARMUP", 0)


def tuning_repeat() -> int | None:
    return _count("INFINI_OPS_TUNING_REPEAT", 1)


def trace_calls() -> bool:
    word = _read("INFINI_OPS_TRACE_CALLS").lower() or "0"
    if word not in _SWITCH_WORDS:
        raise _refuse("INFINI_OPS_TRACE_CALLS", "`1` or `0`")
    return _SWITCH_WORDS[word]


def validate() -> None:
    """For a command in which a bad value would otherwise fail each case."""
    for read in (tuning_mode, tuning_warmup, tuning_repeat, trace_calls):
        read()


def triton_interprets() -> bool:
    return _read("TRITON_INTERPRET").lower() in _TRITON_TRUE_WORDS


def triton_fuses() -> bool:
    """Multiplies with adds. Left unsaid, Triton 3.9 warns that its default will change."""
    return (_read("TRITON_DEFAULT_FP_FUSION") or "1").lower() in _TRITON_TRUE_WORDS


def triton_cache_path() -> Path:
    """Where Triton keeps its own."""
    home = _read("TRITON_HOME") or os.path.expanduser("~")
    return Path(_read("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache"))


def triton_compiler_settings() -> list[tuple[str, str]]:
    """Every variable that may change the code that Triton generates."""
    return sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(_TRITON_PREFIXES) and name not in ("TRITON_CACHE_DIR", "TRITON_HOME")
    )
