"""The Ascend backend of infini-ops: aclnn in slot 0, and torch_npu's fused operators in 1."""

from __future__ import annotations

import importlib.metadata

from infini.ops.plugin import Backend, Implementation, KVCacheLayout, hookimpl
from infini_ops_ascend import _aclnn, _attention, _fused, _moe, _quantized, _system

_SLOT_1 = [i for part in (_fused, _attention, _moe, _quantized) for i in part.IMPLEMENTATIONS]


def _notes() -> list[str]:
    if _system.why_unavailable():
        return []
    reasons = (_aclnn.why_missing(), _system.why_too_old())
    return [f"no slot {index}: {reason}" for index, reason in enumerate(reasons) if reason]


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "ascend",
        importlib.metadata.version("infini-ops-ascend"),
        "npu",
        unavailable=_system.why_unavailable,
        owns=lambda device: True,  # Slot 8 needs the runtime too, on every chip.
        runtime=_system.RUNTIME,
        kv_cache_layout=KVCacheLayout("NHD", _attention.BLOCK_SIZE),
        notes=_notes,
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return [*_aclnn.implementations(), *([] if _system.why_too_old() else _SLOT_1)]
