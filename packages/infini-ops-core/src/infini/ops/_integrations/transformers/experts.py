"""A layer's experts, as transformers' interface to them describes them."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

import infini.ops as ops
from infini.ops._catalog.moe.experts import activated
from infini.ops._integrations.layers import Bypassed, Layer, fits
from infini.ops._integrations.probes import agree, attempt, noise, twin_with
from infini.ops._integrations.swaps import PLAIN_TENSORS, Declined

_GATES = ("silu", "gelu", "gelu_tanh", "swigluoai")


class _Experts(Layer):
    role, arity = "experts", 3

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        for weight in (getattr(module, name, None) for name in self._names):
            if type(weight) not in PLAIN_TENSORS or weight.element_size() < 2:  # type: ignore[union-attr]
                raise Declined("its weights are quantized or sharded")
        if module._modules.keys() - {"act_fn"} or getattr(module, "has_post_expert_norm", False):
            raise Declined("its experts have a norm or other layers of their own")
        self._children = [Bypassed(module, name) for name in module._modules]
        # Without their hooks.
        children = {name: twin_with(child).forward for name, child in module._modules.items()}
        twin, both = (
            twin_with(module, _modules=children),
            noise(3, 64) * torch.tensor([[1], [5], [1e3]]),
        )
        result = attempt(
            lambda: (twin._apply_gate if module.has_gate else twin.act_fn)(both.clone())
        )

        def numbers(word: str) -> list[float]:
            named = (value for name, value in self._settings.items() if word in name)
            return [float(value) for value in named if isinstance(value, (int, float)) and value]

        for form in itertools.product(
            _GATES if module.has_gate else ["relu2_no_mul"],
            [not getattr(module, "is_concatenated", True), True],
            [*numbers("limit"), None],
            numbers("alpha") or [1.702],
        ):
            if agree(result, activated(both, *form)):
                self._form = form
                return
        raise Declined("its activation is none of those of `fused_experts`")

    def is_intact(self, module: Any) -> bool:
        is_same = all(child.is_unchanged_in(module) for child in self._children)
        return is_same and super().is_intact(module) and "_apply_gate" not in vars(module)

    def compute(self, module: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        w1, w2 = (getattr(module, name) for name in self._names)
        biases = [getattr(module, f"{n}_bias") if module.has_bias else None for n in self._names]
        if not all(fits(tensor, input) for tensor in (w1, w2, *biases)):
            return None
        if module.is_transposed:
            w1, w2 = w1.mT, w2.mT
        activation, *form = self._form
        factors = input, w1, w2, weights.float(), ids
        return ops.fused_experts(*factors, activation, None, *biases, *form)  # type: ignore[arg-type,call-arg]


def recognise(module: nn.Module) -> Layer | None:
    return _Experts(module) if {"has_gate", "is_transposed"} <= vars(module).keys() else None
