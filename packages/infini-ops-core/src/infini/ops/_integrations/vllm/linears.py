"""How a linear multiplies, whatever its weight's format."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import infini.ops as ops
from infini.ops._catalog.quantized.weight import QuantizedWeight, multiplies_in_fp8

# Up to so many wait for the weights, and not for the tensor cores. A tuning bucket ends here.
_FEW_ROWS = 128


class Product:
    """`weight` is no parameter of vLLM's, since a subclass takes a call off the fast path."""

    def __init__(self, weight: Tensor | QuantizedWeight, quantizes_inputs: bool = False) -> None:
        self.weight = weight
        is_fp8 = isinstance(weight, QuantizedWeight) and multiplies_in_fp8(weight)
        self._quantizes = quantizes_inputs and is_fp8

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(self.weight, Tensor):
            return ops.linear(x, self.weight, bias)
        is_many = self._quantizes and x.dim() == 2 and len(x) > _FEW_ROWS
        return ops.quantized_linear(x, self.weight, bias, quantize_input=is_many)


class Multiplying:
    """There are several products only if a fused layer's parts are stored differently."""

    products: list[Product]

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self.products) == 1:
            return self.products[0](x, bias)
        result = torch.cat([product(x) for product in self.products], -1)
        return result if bias is None else result.add_(bias)


class PlainLinear(Multiplying, UnquantizedLinearMethod):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.process_weights_after_loading(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.products = [Product(layer.weight.data)]


class PlainEmbedding(UnquantizedEmbeddingMethod):
    """An output head too."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.weight, bias)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return ops.embedding(input_, layer.weight)
