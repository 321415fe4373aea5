"""Torch's attention kernels by name, whichever torch would pick: cuDNN's in slot 2, its own in 3.

Neither takes a call with lengths on the device. cuDNN aligns a causal mask top-left, and the host
cannot tell without waiting whether that is the bottom-right one too. It also builds a graph for
each new shape, which takes tens of milliseconds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import Call, Implementation

# Takes `q`, `k` and `v` of `[B, heads, S, D]`, a mask, `is_causal` and the scale.
Kernel = Callable[..., Tensor]
Run = Callable[..., Tensor | None]

_OPTIONS = ("k", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table", "alibi_slopes")
_BIAS_ALIGNMENT = 16
_CUDA: Any = torch.backends.cuda
_TORCH: Any = torch


def _cudnn(q: Tensor, k: Tensor, v: Tensor, mask: None, is_causal: bool, scale: Any) -> Any:
    attend = _TORCH._scaled_dot_product_cudnn_attention
    return attend(q, k, v, None, False, 0.0, is_causal, False, scale=scale)[0]


def _flash(q: Tensor, k: Tensor, v: Tensor, mask: None, is_causal: bool, scale: Any) -> Any:
    return _TORCH._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]


def _bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    rows = q.new_empty((*mask.shape[:-1], keys + -keys % _BIAS_ALIGNMENT))[..., :keys]
    if mask.dtype is torch.bool:
        rows.fill_(-math.inf).masked_fill_(mask, 0)
    else:
        rows.copy_(mask)
    return rows.expand(*q.shape[:-1], keys)


def _efficient(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: Any) -> Any:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    bias = None if mask is None else _bias(mask, q, k.shape[2])
    attend = _TORCH._scaled_dot_product_efficient_attention
    return attend(q, k, v, bias, False, 0.0, is_causal, scale=scale)[0]


def _why_not(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if torch.__version__ < "2.5":
        return "needs torch 2.5"
    for tensor in (q, k, v):
        if tensor.dim() != 4 or tensor.numel() == 0 or len(tensor) != len(q):
            return "takes four dimensions, with none empty or broadcast"
        *outer, inner = tensor.stride()
        steps = (*outer, tensor.shape[-1])
        if inner != 1 or tensor.data_ptr() % 16 or any(step % 8 or not step for step in steps):
            return "each head must be dense and aligned to 16 bytes"
    if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        return "takes four dimensions, with none empty or broadcast"
    return None


def _choose_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool) -> Kernel | str:
    if mask is not None:
        return "takes no `attn_mask`"
    if not _CUDA.can_use_cudnn_attention(_CUDA.SDPAParams(q, k, v, None, 0.0, is_causal, True)):
        return "torch cannot use cuDNN for this call"
    return _cudnn


def _choose_own(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool) -> Kernel | str:
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return "takes no `attn_mask` of another dtype"
    plain = _CUDA.SDPAParams(q, k, v, None, 0.0, is_causal, True)
    if mask is None and _CUDA.can_use_flash_attention(plain):
        return _flash
    one_head = _CUDA.SDPAParams(q[:, :1], k[:, :1], v[:, :1], None, 0.0, is_causal, False)
    if _CUDA.can_use_efficient_attention(one_head):
        return _efficient
    return "torch has no fused kernel for this call"


def _attend(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: Any, scale: Any
) -> Tensor:
    if scale is not None and scale <= 0:  # Fused kernels may find the maximum before scaling.
        q, scale = (-q, -scale) if scale else (q * 0, 1)
    return kernel(q, k, v, mask, bool(is_causal), scale)


def _dense(choose: Callable[..., Kernel | str]) -> Callable[[Call, str], Run | str]:
    def prepare(call: Call, variant: str) -> Run | str:
        if call["dropout_p"]:
            return "takes no `dropout_p`"
        tensors = call.arguments[:4]
        kernel = _why_not(*tensors[:3]) or choose(*tensors, bool(call["is_causal"]))
        if isinstance(kernel, str):
            return kernel

        def run(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
            mask, _, is_causal, scale = rest[:4]
            return _attend(kernel, q, k, v, mask, is_causal, scale)

        return run

    return prepare


def _prepare_cached(call: Call, variant: str) -> Run | str:
    queries, keys = call["q"].shape[1], call["k_cache"].shape[1]
    is_causal = bool(call["causal"])
    if queries == 1:
        return "takes no decode step: it would build a graph for each length of the cache"
    if (
        any(call[name] is not None for name in _OPTIONS)
        or call["softcap"]
        or call["return_softmax_lse"]
        or max(call["window_size"]) >= 0
        or (is_causal and queries != keys)
    ):
        return "takes only plain attention over a whole dense cache"

    def run(*arguments: Any) -> None:
        q, k, v, out = (arguments[i].transpose(1, 2) for i in (0, 1, 2, -2))
        out.copy_(_attend(_cudnn, q, k, v, None, is_causal, arguments[12]))

    q, k, v = (tensor.transpose(1, 2) for tensor in call.arguments[:3])
    kernel = _why_not(q, k, v) or _choose_cudnn(q, k, v, None, is_causal)
    return kernel if isinstance(kernel, str) else run


_SDPA = "scaled_dot_product_attention"
IMPLEMENTATIONS = (
    Implementation(_SDPA, 2, prepare=_dense(_choose_cudnn), name="cudnn", unmeasured=False),
    Implementation(
        "flash_attn_with_kvcache", 2, prepare=_prepare_cached, name="cudnn", unmeasured=False
    ),
    Implementation(_SDPA, 3, prepare=_dense(_choose_own), name="flash"),
)
