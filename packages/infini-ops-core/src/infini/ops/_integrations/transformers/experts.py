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
from infini.ops._integrations.training import has_kernel, lowered

_GATES = ("silu", "gelu", "gelu_tanh", "swigluoai")


class Experts(Layer):
    role, arity = "experts", 3

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        for weight in (getattr(module, name, None) for name in self.names):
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
                self.form = form
                return
        raise Declined("its activation is none of those of `fused_experts`")

    def is_intact(self, module: Any) -> bool:
        is_same = all(child.is_unchanged_in(module) for child in self._children)
        return is_same and super().is_intact(module) and "_apply_gate" not in vars(module)

    def _tensors(self, module: Any) -> list[Any]:
        biases = [getattr(module, f"{n}_bias") if module.has_bias else None for n in self.names]
        return [*(getattr(module, name) for name in self.names), *biases]

    def _mix(self, module: Any, ids: Tensor, weights: Tensor, *tensors: Any) -> Tensor | None:
        input, w1, w2, *biases = tensors
        if not all(fits(tensor, input) for tensor in (w1, w2, *biases)):
            return None
        if module.is_transposed:
            w1, w2 = w1.mT, w2.mT
        activation, *form = self.form
        factors = input, w1, w2, weights.float(), ids
        return ops.fused_experts(*factors, activation, None, *biases, *form)

    def compute(self, module: Any, input: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return self._mix(module, ids, weights, input, *self._tensors(module))

    def trained(self, module: Any, *args: Any) -> Any:
        (input, ids, weights), tensors = args, self._tensors(module)
        if torch.compiler.is_compiling() or not has_kernel("grouped_outer", input.device):
            return None
        mixed = self._mix(module, ids, weights, *lowered(input, *tensors))
        return None if mixed is None else mixed.to(input.dtype)


def _scaled_first(input: Tensor, scores: Tensor, count: int, mix: Any, *weights: Tensor) -> Any:
    """Each route is a token of its own, since its score scales what goes in."""
    best, ids = scores.topk(count)
    rows = (input[:, None] * best[..., None]).flatten(0, 1)
    ones = torch.ones(len(rows), 1, dtype=torch.float32, device=rows.device)
    mixed = mix(rows, *(weight.mT for weight in weights), ones, ids.view(-1, 1))
    return mixed if count == 1 else mixed.view(len(input), count, -1).sum(1)


class _EveryExpert(Layer):
    """Llama 4's block sends each token through every expert, mostly as zeros."""

    role = "experts"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        experts = module.experts
        self._children = Bypassed(module, "experts"), Bypassed(experts, "act_fn")
        input, count = noise(5, 8), module.top_k
        scores = noise(5, count + 2).abs() * (noise(5, count + 2).argsort() < count)
        weights = {
            "gate_up_proj": noise(count + 2, 8, 12) / 2,
            "down_proj": noise(count + 2, 6, 8) / 2,
        }
        twin = twin_with(
            experts, **weights, hidden_size=8, act_fn=twin_with(experts.act_fn).forward
        )
        parts = {
            "experts": twin.forward,
            "router": lambda _: (scores, scores),
            "shared_expert": torch.cos,
        }
        result = attempt(twin_with(module, **parts, hidden_dim=8).forward, input[None])

        def mix(rows: Tensor, w1: Tensor, w2: Tensor, _: Tensor, ids: Tensor) -> Tensor:
            inner = activated((w1[ids[:, 0]] * rows[:, None]).sum(2), "silu", None, None, 1)
            return (w2[ids[:, 0]] * inner[:, None]).sum(2)

        expected = input.cos() + _scaled_first(input, scores, count, mix, *weights.values())
        if not (isinstance(result, tuple) and agree(result[0], expected) and result[1] is scores):
            raise Declined("it mixes its experts in another way than `fused_experts`")

    def is_intact(self, module: Any) -> bool:
        experts, activation = self._children
        is_same = experts.is_unchanged_in(module) and activation.is_unchanged_in(module.experts)
        return is_same and super().is_intact(module) and module.router.top_k == module.top_k

    def compute(self, module: Any, input: Tensor) -> Any:
        weights = module.experts.gate_up_proj, module.experts.down_proj
        if not all(fits(weight, input) for weight in weights):
            return None
        input = input.reshape(-1, input.shape[-1])
        scores, logits = module.router(input)
        routed = _scaled_first(input, scores, module.top_k, ops.fused_experts, *weights)
        return module.shared_expert(input) + routed, logits


def recognise(module: nn.Module) -> Layer | None:
    if type(module._modules.get("experts")).__name__ == "Llama4TextExperts":
        return _EveryExpert(module)
    return Experts(module) if {"has_gate", "is_transposed"} <= vars(module).keys() else None
