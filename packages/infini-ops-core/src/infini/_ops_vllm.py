"""vLLM's entry points. Every vLLM process loads them, so they lie outside `infini.ops`."""

from __future__ import annotations

import os


def _is_on() -> bool:
    word = os.environ.get("INFINI_OPS_VLLM", "").strip().lower()
    if word not in ("", "0", "false", "off", "1", "true", "on"):
        raise ValueError(f"`INFINI_OPS_VLLM` is {word!r}; set it to `1` or `0`")
    return word in ("1", "true", "on")


def platform() -> str | None:
    try:
        is_on = _is_on()
    except ValueError:
        is_on = True  # vLLM would swallow the error here. `register` raises it.
    return "infini.ops._integrations.vllm.platform.Chosen" if is_on else None


def register() -> None:
    if _is_on():
        from infini.ops._integrations.vllm.registration import register

        register()
