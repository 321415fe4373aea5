"""The Cambricon backend of infini-ops: CNNL in slot 0, and `torch_mlu_ops` in slot 1."""

from __future__ import annotations

import importlib.metadata

from infini.ops.plugin import Backend, Implementation, KVCacheLayout, Library, hookimpl
from infini_ops_cambricon import _system


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend(
        "cambricon",
        importlib.metadata.version("infini-ops-cambricon"),
        "mlu",
        unavailable=_system.why_unavailable,
        owns=lambda device: True,
        runtime=_system.MluRuntime(),
        kv_cache_layout=KVCacheLayout(order="HND", block_size=16),
        notes=_system.notes,
    )


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    found = []
    if not _system.why_no_cnnl():
        library = Library(str(_system.LIBRARY_PATH))
        found += library.implementations("cnnl", declines=_system.lacks_bfloat16)
    if not _system.why_no_fused_operators():
        from infini_ops_cambricon._fused import IMPLEMENTATIONS

        found += IMPLEMENTATIONS
    return found
