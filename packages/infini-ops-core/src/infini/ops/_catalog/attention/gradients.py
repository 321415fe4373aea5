"""The gradients of both FlashAttention forms, through `flash_attn_backward`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import infini.ops as ops
from infini.ops.declare import Gradient, Parameter
from infini.ops.declare._declaration import named
from infini.ops.declare._dtypes import widen

_PASSED_ON = (
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "alibi_slopes"),
    *("softmax_scale", "causal", "window_size", "softcap", "deterministic"),
)


def _always_deterministic() -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def of_flash_attention(parameters: Sequence[Parameter]) -> dict[str, Gradient]:
    """The first three `parameters` are the queries, keys and values."""
    names = [parameter.name for parameter in parameters]
    passed_on = {name: names.index(name) for name in _PASSED_ON if name in names}
    read = operator.itemgetter(0, 1, 2, names.index("out"), names.index("softmax_lse"))

    def of_heads(grads: Any, *values: Any) -> Any:
        q, k, v, out, lse = read(values)
        given = {name: values[place] for name, place in passed_on.items()}
        given["lse_grad"] = grads[1]
        if given.get("deterministic") and _always_deterministic():
            given["deterministic"] = False  # Torch's kernel knows only that switch.
        grad = torch.zeros_like(out) if grads[0] is None else grads[0]
        if q.dim() == 3 or k.shape[0] == q.shape[0]:
            return ops.flash_attn_backward(grad, q, k, v, out, lse, **given)
        of_q, *rest = ops.flash_attn_backward(grad, q, k[: len(q)], v[: len(q)], out, lse, **given)
        return of_q, *(functional.pad(t, (0,) * 7 + (len(k) - len(q),)) for t in rest)

    def of_sinks(grads: Any, *values: Any) -> Tensor:
        a = named(parameters, values)
        lse = a.softmax_lse.mT
        slopes = torch.zeros_like(lse) if grads[1] is None else grads[1].mT
        if grads[0] is not None:
            slopes = slopes - (widen(grads[0]) * a.out).sum(-1)
        return ((a.sinks - lse).exp() * slopes).where(lse.isfinite(), 0)  # type: ignore[no-any-return]

    reads = (*names[:3], "out", "softmax_lse", *passed_on)
    gradients = {name: Gradient(of_heads, reads, part) for part, name in enumerate(names[:3])}
    return gradients | {"sinks": Gradient(of_sinks, ("sinks", "out", "softmax_lse"))}
