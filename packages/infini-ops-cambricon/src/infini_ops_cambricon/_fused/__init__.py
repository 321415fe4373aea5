"""Slot 1: `torch_mlu_ops`. Importing this imports that.

Most arguments go by position, since names differ between its releases. No function here reads a
device's data on the host.
"""

from __future__ import annotations

import torch

from infini.ops.plugin import Call, Implementation
from infini_ops_cambricon._fused import attention, experts, pages, quantized, rotary, rows
from infini_ops_cambricon._system import lacks_bfloat16, tensors_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_PREPARE = {
    "rms_norm": rows.prepare_norm,
    "add_rms_norm": rows.prepare_norm,
    "fused_add_rms_norm": rows.prepare_norm,
    "layer_norm": rows.prepare_layer_norm,
    "silu": rows.prepare_activation,
    "gelu": rows.prepare_activation,
    "silu_and_mul": rows.prepare_activation,
    "gelu_and_mul": rows.prepare_activation,
    "rotary_embedding": rotary.prepare,
    "reshape_and_cache_flash": pages.prepare_write,
    "concat_and_cache_mla": pages.prepare_latent_write,
    "flash_attn_varlen_func": attention.prepare_prefill,
    "flash_attn_with_kvcache": attention.prepare_decode,
    "topk_softmax": experts.prepare_router,
    "topk_sigmoid": experts.prepare_router,
    "grouped_topk": experts.prepare_router,
    "grouped_mm": experts.prepare_grouped_mm,
    "fused_experts": experts.prepare_experts,
    "cutlass_scaled_mm": quantized.prepare_scaled_mm,
    "dequantized_linear": quantized.prepare_linear,
}
_SCHEMA_VERSIONS = {"flash_attn_varlen_func": 2, "flash_attn_with_kvcache": 2}


def _declines(call: Call) -> str | None:
    for tensor in tensors_of(call):
        if tensor.is_floating_point() and tensor.dtype not in _FLOATS:
            return "takes float32, float16 and bfloat16 only"
    return lacks_bfloat16(call)


IMPLEMENTATIONS = [
    Implementation(
        name,
        1,
        prepare=prepare,
        declines=_declines,
        name="torch_mlu_ops",
        schema_version=_SCHEMA_VERSIONS.get(name, 1),
    )
    for name, prepare in _PREPARE.items()
]
