"""What a linear, or a layer's experts, turns into. It stays the same object, with its hooks."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import infini.ops as ops
from infini.ops._catalog.quantized.weight import TENSORS, QuantizedWeight, product_in_fp8
from infini.ops._errors import UnsupportedError
from infini.ops._integrations.swaps import Swap, is_watched

_MANY_ROWS = 256  # Fewer wait for the weights, and not for the tensor cores.
_PARTS_OF_WEIGHT = operator.itemgetter(*(f"weight_{part}" for part in TENSORS))


class Quantized(nn.Module):
    """Each weight is some buffers, named for it, which `to` moves and never converts."""

    layouts: dict[str, dict[str, Any]]
    compute_dtype: torch.dtype

    @classmethod
    def _convert(cls, module: Any, weights: Mapping[str, QuantizedWeight]) -> None:
        state = vars(module)
        for name in [name for name, value in state.items() if isinstance(value, Swap)]:
            del state[name]
        module.compute_dtype, module.layouts = getattr(module, next(iter(weights))).dtype, {}
        for name in weights:
            delattr(module, name)
        module.__class__ = cls
        for name, weight in weights.items():
            settings = ("format", "group_size", "block_rows")
            module.layouts[name] = {setting: getattr(weight, setting) for setting in settings}
            for part, tensor in zip(TENSORS, weight.tensors, strict=True):
                module.register_buffer(f"{name}_{part}", tensor)

    def quantized(self, name: str = "weight") -> QuantizedWeight:
        tensors: list[Any] = [self._buffers[f"{name}_{part}"] for part in TENSORS]
        return QuantizedWeight(*tensors, **self.layouts[name])

    @property
    def role(self) -> str:
        kind = "linear" if isinstance(self, nn.Linear) else "experts"
        weight = self.quantized(next(iter(self.layouts)))
        names = {"e4m3": "fp8", "e2m1": "nvfp4" if weight.scales.is_floating_point() else "mxfp4"}
        return f"{kind}, quantised to {names.get(weight.format, weight.format)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **keywords: Any) -> Any:
        own = {id(self._buffers[f"{name}_{part}"]) for name in self.layouts for part in TENSORS}

        def apply(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            moved = fn(tensor.view(torch.uint8))
            return (
                moved.view(tensor.dtype) if moved.dtype is torch.uint8 else tensor.to(moved.device)
            )

        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return super()._apply(apply, *args, **keywords)  # type: ignore[no-untyped-call]


class _Dequantized(Tensor):
    """For code that reads a linear's `weight`. Each operator gets a copy that lasts for it."""

    source: QuantizedWeight
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, weight: QuantizedWeight, dtype: torch.dtype) -> Any:
        self = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight.device)
        self.source = weight
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.source)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        if overload is torch.ops.aten.detach.default:
            return _Dequantized(args[0].source, args[0].dtype)
        given = dict(zip((a.name for a in overload._schema.arguments), args, strict=False))
        for argument in overload._schema.arguments:
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written and isinstance((given | (keywords or {})).get(argument.name), cls):
                raise UnsupportedError("a quantised weight cannot be changed in place")
        args, keywords = tree_map_only(
            cls, lambda weight: weight.source.dequantize(weight.dtype), (args, keywords or {})
        )
        return overload(*args, **keywords)


class QuantizedLinear(Quantized, nn.Linear):
    is_placed = False  # Beside its siblings.
    latest_move = object()  # Of any linear. It spares each `generate` a walk through its model.
    quantizes_inputs = False

    @classmethod
    def convert(cls, module: Any, weight: QuantizedWeight) -> None:
        cls._convert(module, {"weight": weight})
        module.out_features, module.in_features = weight.shape

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        weight: Tensor = _Dequantized(self.quantized(), self.compute_dtype)
        return weight

    def forward(self, input: Tensor) -> Tensor:
        bias: Any = self.bias
        if bias is not None and bias.dtype is not input.dtype:  # As under autocast.
            bias = bias.to(input.dtype)
        if self._quantizes(input):
            return ops.quantized_linear(input, self.quantized(), bias, quantize_input=True)
        tensors = *_PARTS_OF_WEIGHT(self._buffers), bias
        return ops.dequantized_linear(input, *tensors, **self.layouts["weight"])

    def _quantizes(self, input: Tensor) -> bool:
        is_many = self.quantizes_inputs and input.numel() >= _MANY_ROWS * self.in_features
        return is_many and not torch.is_grad_enabled()

    def of_swiglu(self, input: Tensor, gate: Tensor) -> Tensor | None:
        """Its result for `input * silu(gate)`, if one kernel can make and quantise that."""
        if not self._quantizes(input) or is_watched(self) or "forward" in vars(self):
            return None
        return product_in_fp8(input, self.quantized(), self.bias, None, gate)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.layouts['weight']['format']}"

    def _displace(self) -> None:
        self.is_placed, QuantizedLinear.latest_move = False, object()

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self._displace()
        return super()._apply(*args, **keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._displace()

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        if (order := self._buffers["weight_order"]) is not None:  # Siblings may share it.
            self._buffers["weight_order"] = order.clone()
            self._displace()
        super()._load_from_state_dict(*args, **keywords)


class QuantizedExperts(Quantized):
    form: tuple[Any, ...]
    keywords: tuple[str, ...]

    @classmethod
    def convert(
        cls, module: Any, weights: Mapping[str, QuantizedWeight], form: Sequence[Any]
    ) -> None:
        """`form` is the activation and its settings, as `fused_experts` takes them."""
        module.form = tuple(form)
        module.keywords = tuple(inspect.signature(type(module).forward).parameters)[1:4]
        module._modules.clear()
        cls._convert(module, weights)

    def forward(self, *args: Tensor, **keywords: Tensor) -> Tensor:
        input, ids, scores = (*args, *(keywords[name] for name in self.keywords[len(args) :]))
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in self.layouts]
        tensors = input, scores.float(), ids, *biases
        if torch.is_grad_enabled():
            return _ExpertsGradient.apply(self, *tensors)  # type: ignore[no-any-return]
        return self.mix([*map(self.quantized, self.layouts)], *tensors)

    def mix(
        self, weights: Sequence[Any], input: Any, scores: Any, ids: Any, *biases: Any
    ) -> Tensor:
        activation, *form = self.form
        given: Any = input, *weights, scores, ids, activation, None, *biases, *form
        return ops.fused_experts(*given)


class _ExpertsGradient(torch.autograd.Function):
    """The backward pass dequantises one layer's experts at a time."""

    @staticmethod
    def forward(context: Any, module: QuantizedExperts, *tensors: Any) -> Tensor:
        context.module = module
        context.save_for_backward(*tensors)
        return module.mix([*map(module.quantized, module.layouts)], *tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        module, needs = context.module, context.needs_input_grad
        pairs = zip(context.saved_tensors, needs[1:], strict=True)
        tensors = [t.detach().requires_grad_() if is_needed else t for t, is_needed in pairs]
        weights = [module.quantized(name).dequantize(grad.dtype) for name in module.layouts]
        with torch.enable_grad():
            result = module.mix(weights, *tensors)
        leaves = [tensor for tensor, is_needed in zip(tensors, needs[1:], strict=True) if is_needed]
        grads = iter(torch.autograd.grad(result, leaves, grad))
        return tuple(next(grads) if is_needed else None for is_needed in needs)
