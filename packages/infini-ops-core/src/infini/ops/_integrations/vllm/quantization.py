"""What vLLM asks of a quantisation: which checkpoints it takes, and each layer's method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

import infini.ops as ops
from infini.ops._catalog.quantized.checkpoints import methods
from infini.ops._catalog.quantized.checkpoints.layouts import LAYOUTS, OURS
from infini.ops._integrations.vllm.options import unsupported
from infini.ops._integrations.vllm.quantized_layers import QuantizedExperts, QuantizedLinear
from infini.ops._integrations.vllm.shards import Weight
from infini.ops.declare._dtypes import FLOATS

CHECKPOINTS, ON_LOADING = OURS, "fp8"


def require_ours(name: str) -> None:
    if name not in (CHECKPOINTS, ON_LOADING):
        raise unsupported(f"The quantisation `{name}`")


def _method_of(config: Mapping[str, Any]) -> str:
    """vLLM renames some."""
    return str(config.get("quant_method", "")).lower().removesuffix("_fp4").removeprefix("gpt_oss_")


class CheckpointConfig(QuantizationConfig):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings, self.method = settings, methods.method_of(settings, "the checkpoint")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> CheckpointConfig:
        return CheckpointConfig({**config, "quant_method": _method_of(config)})

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, *_: Any, **__: Any) -> str | None:
        is_ours = cls is CheckpointConfig and _method_of(hf_quant_cfg) in LAYOUTS
        return CHECKPOINTS if is_ours else None

    def get_name(self) -> str:
        return CHECKPOINTS

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [*FLOATS]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quantize_config.json", "quant_config.json"]

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """vLLM's own would drop `g_idx`."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            return QuantizedLinear(self, prefix)
        if isinstance(layer, RoutedExperts):
            if self.method == OURS:
                raise unsupported(
                    f"`{prefix}`, experts in the layout that `save_pretrained` wrote,"
                )
            return QuantizedExperts(self, prefix, layer.moe_config)
        if isinstance(layer, Attention | MLAAttention):
            return BaseKVCacheMethod(self) if layer.kv_cache_dtype in ("fp8", "fp8_e4m3") else None
        return None

    @property
    def quantizes_inputs(self) -> bool:
        """Whether the checkpoint was made for that."""
        if self.method == "compressed-tensors":
            return all(g.get("input_activations") for g in self.settings["config_groups"].values())
        return self.method != OURS

    def read(self, tensors: dict[str, Tensor], name: str, parts: Sequence[int] = ()) -> Weight:
        """Configs name the layers that they leave in many ways, so the tensors decide."""
        if [*tensors] != ["weight"] or tensors["weight"].dtype not in FLOATS:
            return methods.read(tensors, self.settings, [name], parts)
        return tensors["weight"]


class OnLoadingConfig(CheckpointConfig):
    """`--quantization fp8`, for a checkpoint that is not quantised."""

    @staticmethod
    def get_config_filenames() -> list[str]:
        """With none, some releases would put their own quantisation in this one's place."""
        return ["/config.json"]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> CheckpointConfig:
        return cls({"quant_method": ON_LOADING})

    def read(self, tensors: dict[str, Tensor], name: str, parts: Sequence[int] = ()) -> Weight:
        weight = super().read(tensors, name, parts)
        return ops.quantize(weight, "fp8") if isinstance(weight, Tensor) else weight
