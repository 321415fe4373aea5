"""The backward kernels of attention that torch carries: cuDNN's in slot 2, and its own in 3.

Both take the result and the log-sum-exp of any forward kernel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops.plugin import ALIGNMENT, Call, Implementation

_ATEN: Any = torch.ops.aten
_CUDA: Any = torch.backends.cuda
_UNKNOWN = ("alibi_slopes", "lse_grad", "softcap", "deterministic")
_ORDER = (
    *("grad", "q", "k", "v", "result", "softmax_lse", "cu_seqlens_q", "cu_seqlens_k"),
    *("max_seqlen_q", "max_seqlen_k", "softmax_scale"),
)


def _dense(tensor: Tensor) -> Tensor:
    """Torch keeps one cuDNN graph for each layout of the first three, whatever the rest have."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        # A dimension of 1 may have any stride.
        return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _runner(call: Call, kernel: Callable[..., Any]) -> Callable[..., Any]:
    ordered = operator.itemgetter(*(call.declaration.positions[name] for name in _ORDER))

    def run(*arguments: Any) -> Any:
        *rest, scale = ordered(arguments)
        grad, q, *others = map(_dense, rest[:6])
        if scale is None or scale > 0:
            return kernel(grad, q, *others, *rest[6:], scale)
        sign = -1 if scale else 0  # They mask before they scale.
        q_grad, *grads = kernel(grad, q * sign, *others, *rest[6:], -scale or 1)
        return q_grad.mul_(sign), *grads

    return run


def _parameters(call: Call) -> Any:
    """What torch is asked about. It is stricter with tensors that need a gradient."""
    heads = (call[name].shape[-2:] for name in "qkv")
    lengths = (call[name].shape[1] if call["cu_seqlens_q"] is None else 128 for name in "qkv")
    with torch.inference_mode(False):
        tensors = [
            call["q"].new_empty(1, count, length, depth).requires_grad_()
            for (count, depth), length in zip(heads, lengths, strict=True)
        ]
    return _CUDA.SDPAParams(*tensors, None, 0.0, False, True)


def _declines(call: Call) -> str | None:
    if torch.__version__ < "2.7":
        return "needs torch 2.7"
    for name in _UNKNOWN:
        if isinstance(call[name], Tensor) or call[name]:
            return f"takes no `{name}`"
    sizes = call["q"].shape[-1], call["v"].shape[-1]
    if call["q"].itemsize != 2 or any(size % 8 for size in sizes):
        return "takes 16-bit heads of a multiple of 8"
    if any(tensor is not None and tensor.numel() == 0 for tensor in call.arguments[:8]):
        return "takes no empty `q` or `k`"
    return None if call["softmax_lse"].dtype is torch.float32 else "takes an fp32 `softmax_lse`"


@functools.cache
def _cudnn_lse_rank() -> int:
    """Torch's releases differ."""
    heads = torch.empty(1, 1, 64, 64, dtype=torch.float16, device="meta")
    return int(_ATEN._scaled_dot_product_cudnn_attention(heads, heads, heads, None, True)[1].dim())


def _prepare_cudnn(call: Call, variant: str) -> Any:
    if reason := _declines(call):
        return reason
    causal, queries, keys = bool(call["causal"]), call["q"].shape[1], call["k"].shape[1]
    is_plain = call["cu_seqlens_q"] is None and max(call["window_size"]) < 0
    if not is_plain or queries == 1 or (causal and queries != keys):
        return "takes only plain attention over a dense batch"
    if torch.are_deterministic_algorithms_enabled():
        return "adds in no fixed order"
    with torch.enable_grad():
        if not _CUDA.can_use_cudnn_attention(_parameters(call)):
            return "torch cannot use cuDNN for this call"
    rank, backward = _cudnn_lse_rank(), _ATEN._scaled_dot_product_cudnn_attention_backward.default

    def kernel(*arguments: Any) -> Any:
        heads, lse = [tensor.transpose(1, 2) for tensor in arguments[:5]], arguments[5]
        unused = lse.new_empty((), dtype=torch.int64)
        rest = unused, unused, None, None, None, queries, keys, 0.0, causal
        grads = backward(*heads, lse if rank == 3 else lse.unsqueeze(3), *rest, scale=arguments[-1])
        return [grad.transpose(1, 2).data for grad in grads]  # A view would be copied.

    return _runner(call, kernel)


def _prepare_flash(call: Call, variant: str) -> Any:
    if reason := _declines(call):
        return reason
    is_packed, causal = call["cu_seqlens_q"] is not None, bool(call["causal"])
    left, right = (min(max(size, -1), 1 << 30) for size in call["window_size"])
    if is_packed and len(call["cu_seqlens_q"]) < 2:
        return "takes no empty `q` or `k`"
    if not is_packed and max(left, right) >= 0 and call["q"].shape[1] > call["k"].shape[1]:
        return "takes no window for more queries than keys"
    with torch.enable_grad():
        if not _CUDA.can_use_flash_attention(_parameters(call)):
            return "torch has no fused kernel for this call"
    unused = torch.zeros(2, dtype=torch.uint64, device="cpu")
    window = {"window_size_left": left, "window_size_right": 0 if causal else right}

    def kernel(*arguments: Any) -> Any:
        *tensors, of_q, of_k, most_q, most_k, scale = arguments
        q, k = tensors[1:3]
        if is_packed:
            of_q, of_k = of_q.int().contiguous(), of_k.int().contiguous()
            # It drops a window that is as wide as the keys, though the queries may be more.
            most_q = max(min(most_q, len(q)), 1)
            most_k = max(min(most_k, len(k)), most_q)
        grads = _ATEN._flash_attention_backward(
            *tensors, of_q, of_k, most_q, most_k, 0.0, causal, unused, unused, scale=scale, **window
        )
        for grad, offsets in zip(grads, (of_q, of_k, of_k), strict=True) if is_packed else ():
            rows = torch.arange(len(grad), dtype=torch.int32, device=grad.device)
            # It leaves these rows as it found them.
            grad.masked_fill_(((rows < offsets[0]) | (rows >= offsets[-1]))[:, None, None], 0)
        return grads

    return _runner(call, kernel)


_NAME = "flash_attn_backward"
IMPLEMENTATIONS = (
    Implementation(_NAME, 2, prepare=_prepare_cudnn, name="cudnn"),
    Implementation(_NAME, 3, prepare=_prepare_flash, name="flash"),
)
