"""A router that gives its logits, and each token's weights and experts."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import infini.ops as ops
from infini.ops._integrations.layers import Bypassed, Layer
from infini.ops._integrations.probes import agree, attempt, noise, twin_with
from infini.ops._integrations.swaps import PLAIN_TENSORS, Declined
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare._binding import bind
from infini.ops.declare._call import Call

_TOKENS = 48


class _Choice(NamedTuple):
    operator: str
    options: dict[str, Any]
    factor: float = 1  # For the one that takes none.


class _Router(Layer):
    role = "router"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._children = {name: Bypassed(module, name) for name in module._modules}
        linear = self._linear(module)
        weight = getattr(linear, "weight", None)
        is_linear = len(self._children) < 2 and type(weight) in PLAIN_TENSORS and weight.dim() == 2  # type: ignore[union-attr]
        if not is_linear or (linear is not module and type(linear) is not nn.Linear):
            raise Declined("its logits are not one plain product")
        # The bias that only affects the choice is its own, or is passed to it.
        tensors = module._parameters | module._buffers
        self._bias = next((n for n in tensors if n != "bias" and n.endswith("bias")), None)
        self.arity = min(len(inspect.signature(self.theirs).parameters) - 1, 2)
        input, results, bias = self._probe(module, torch.float32)
        narrow = self._probe(module, torch.bfloat16)[1]
        if results and narrow:
            self._is_wide, self._has_wide_weights = (t.dtype is torch.float32 for t in narrow[:2])
            logits, weights, ids = results
            for self._choice in self._choices(ids.shape[1]):  # noqa: B020
                if agree(logits, input) and _gives(self._choice, logits, bias, weights, ids):
                    return
        raise Declined("it chooses in another way than our routers")

    def _linear(self, module: Any) -> Any:
        return next(iter(module._modules.values()), module)

    def _probe(self, module: Any, dtype: torch.dtype) -> tuple[Tensor, Any, Tensor | None]:
        """The product that it should begin with, its results, and the bias for its choice."""
        linear = self._linear(module)
        experts, hidden = linear.weight.shape
        own = {"weight": (noise(experts, hidden) / hidden**0.5).to(dtype)}
        own |= (
            {"bias": noise(experts).to(dtype)} if getattr(linear, "bias", None) is not None else {}
        )
        bias = noise(experts) - 1 if self._bias or self.arity == 2 else None
        state: dict[str, Any] = {self._bias: bias} if self._bias else {}
        state |= (
            own if linear is module else {name: twin_with(linear, **own) for name in self._children}
        )
        twin, input = (
            twin_with(module, **state, training=False),
            noise(1, _TOKENS, hidden).to(dtype),
        )
        for given in (input[0], input):
            results = attempt(twin.forward, *[given.clone(), bias][: self.arity])
            if isinstance(results, tuple) and [getattr(t, "ndim", 0) for t in results] == [2] * 3:
                return nn.functional.linear(input[0], *own.values()), results, bias
        return input, None, bias

    def _choices(self, count: int) -> Iterator[_Choice]:
        def setting(pattern: str) -> Any:
            return next((v for n, v in self._settings.items() if re.search(pattern, n) and v), 1)

        groups = {
            "num_expert_group": setting("^n(um)?_group"),
            "topk_group": setting("^topk_group"),
        }
        for renormalize, factor in itertools.product((True, False), (setting("scal"), 1)):
            options = {"topk": count, "renormalize": renormalize}
            yield _Choice("topk_softmax", options, factor)
            options = options | {"routed_scaling_factor": factor}
            if groups["num_expert_group"] != groups["topk_group"]:
                yield _Choice("grouped_topk", options | groups | {"scoring_func": 1})
            yield _Choice("topk_sigmoid", options)

    def is_intact(self, module: Any) -> bool:
        is_same = all(child.is_unchanged_in(module) for child in self._children.values())
        return is_same and not module.training and super().is_intact(module)

    def compute(self, module: Any, input: Tensor, bias: Tensor | None = None) -> Any:
        linear = self._linear(module)
        rows = input.reshape(-1, input.shape[-1])
        factors: list[Any] = [rows, linear.weight, getattr(linear, "bias", None)]
        if not all(tensor is None or type(tensor) in PLAIN_TENSORS for tensor in factors):
            return None
        logits = ops.linear(*(t if t is None or not self._is_wide else t.float() for t in factors))
        bias = getattr(module, self._bias) if self._bias else bias
        operator, options, factor = self._choice
        weights, ids, *_ = getattr(ops, operator)(logits, bias, **options)
        weights = weights if factor == 1 else weights * factor
        return logits, weights if self._has_wide_weights else weights.to(input.dtype), ids.long()


def _gives(choice: _Choice, logits: Tensor, bias: Any, weights: Tensor, ids: Tensor) -> bool:
    """In any order within a token."""
    declaration = DECLARATIONS[choice.operator]
    call = attempt(
        lambda: Call(declaration, bind(declaration, (logits, bias), choice.options), ops.Config())
    )
    if call is None or ids.dtype is not torch.int64:
        return False
    our_weights, our_ids, *_ = declaration.reference(*call.arguments)
    ours, theirs = our_ids.sort(), ids.sort()
    expected = our_weights.gather(1, ours.indices) * choice.factor
    return ours.values.equal(theirs.values) and agree(weights.gather(1, theirs.indices), expected)


def recognise(module: nn.Module) -> Layer | None:
    is_named = re.search("(Router|TopKGating|(Moe|MoE|TopK)Gate)$", type(module).__name__)
    return _Router(module) if is_named else None
