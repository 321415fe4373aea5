"""Quantised layers.

vLLM would cut each tensor as it loads, by rules for each format. Here a layer collects its tensors
whole, our reader converts them, and the rank's share is cut from the one layout that results.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear

from infini.ops._catalog.quantized.weight import TENSORS, QuantizedWeight
from infini.ops._errors import ArgumentValueError
from infini.ops._integrations.vllm import shards
from infini.ops._integrations.vllm.experts import Experts
from infini.ops._integrations.vllm.linears import Multiplying, Product
from infini.ops._integrations.vllm.options import unsupported
from infini.ops._integrations.vllm.shards import Weight

# All that a layer may have, in any format.
_KEYS = (
    *("weight", "qweight", "qzeros", "scales", "g_idx", "activation_scale"),
    *(f"weight_{end}" for end in ("packed", "shape", "g_idx", "zero_point", "global_scale")),
    *(f"weight_{end}" for end in ("scale", "scale_inv", "scale_2", *TENSORS)),
    *(f"input_{end}" for end in ("scale", "zero_point", "global_scale")),
)


class _Collecting:
    """Until they are converted, the tensors stay where vLLM's loader has them."""

    def __init__(self, config: Any, name: str) -> None:
        self._config, self._name = config, name
        self._collected: dict[Any, dict[str, Tensor]] = collections.defaultdict(dict)
        self._is_converted = False

    def _expect(self, layer: nn.Module, prefix: str, loader: Any, dtype: torch.dtype) -> None:
        self._dtype, self._device = dtype, torch.empty(0).device
        for key in _KEYS:
            empty: Any = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
            empty.weight_loader, empty.checkpoint_key = loader, key
            layer.register_parameter(prefix + key, empty)

    def _collect(self, place: Any, param: Any, tensor: Tensor) -> None:
        if self._is_converted:
            raise unsupported(f"Loading the quantised `{self._name}` again")
        self._collected[place][param.checkpoint_key] = tensor

    def _read(self, place: Any, name: str, heights: Sequence[int], depth: int) -> Weight:
        if place not in self._collected:
            raise ArgumentValueError(
                f"`{name}` got no weight: the checkpoint lacks it, or `--load-format` is `dummy`"
            )
        tensors = {
            key: t.to(self._device, copy=True) for key, t in self._collected.pop(place).items()
        }
        weight = self._config.read(tensors, name, heights)
        if weight.shape != (wanted := (sum(heights), depth)):
            raise ArgumentValueError(
                f"`{name}` holds a weight of {[*weight.shape]}, but the model's is {[*wanted]}"
            )
        return weight.to(self._dtype) if isinstance(weight, Tensor) else weight


class QuantizedLinear(_Collecting, Multiplying, LinearMethodBase):
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: Any,
        **__: Any,
    ) -> None:
        self._depth, self._heights = input_size_per_partition, output_partition_sizes
        self._expect(layer, "", self._load, layer.params_dtype)

    def _load(self, param: Any, loaded_weight: Tensor, shard_id: Any = None) -> None:
        if isinstance(shard_id, tuple):
            raise unsupported(f"The partly fused and quantised `{self._name}`")
        self._collect({"q": 0, "k": 1, "v": 2}.get(shard_id, shard_id), param, loaded_weight)

    def _parts(self, layer: Any) -> Iterator[Weight]:
        """Whole, as if there were one rank."""
        heights = getattr(layer, "output_sizes", [layer.output_size])
        if isinstance(layer, QKVParallelLinear):
            heights = [heights[0], *(size // layer.num_kv_head_replicas for size in heights[1:])]
        if None in self._collected or len(heights) == 1:
            fused = self._read(None, self._name, heights, layer.input_size)
            for end, height in zip(itertools.accumulate(heights), heights, strict=True):
                yield shards.rows(fused, end - height, height)
            return
        parent, dot, own = self._name.rpartition(".")
        names = self._config.packed_modules_mapping.get(own, ())
        for place, height in enumerate(heights):
            name = parent + dot + (names[place] if len(names) == len(heights) else own)
            yield self._read(place, name, [height], layer.input_size)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._is_converted:
            return

        def start(whole: int, size: int) -> int:
            """Ranks share a piece if there are fewer pieces, as of the keys' heads."""
            return int(layer.tp_rank * (whole // size) // layer.tp_size * size)

        parts = []
        for part, height in zip(self._parts(layer), self._heights, strict=True):
            part = shards.rows(part, start(part.shape[0], height), height)
            first = start(part.shape[1], self._depth)
            parts.append(shards.columns(part, first, self._depth, self._name))
        parts = [shards.together(parts)] if shards.are_alike(parts) else parts
        quantizes = self._config.quantizes_inputs and self._device.type != "cpu"
        self.products = [Product(part, quantizes) for part in parts]
        self._is_converted = True
        if len(parts) == 1 and isinstance(parts[0], Tensor):
            layer.weight.data = parts[0]  # Some models read it.


class QuantizedExperts(_Collecting, Experts):
    def __init__(self, config: Any, name: str, moe: Any) -> None:
        _Collecting.__init__(self, config, name)
        FusedMoEMethodBase.__init__(self, moe)

    def create_weights(self, layer: Any, **given: Any) -> None:
        self._local_id, dtype = (
            layer._map_global_expert_id_to_local_expert_id,
            given["params_dtype"],
        )
        for prefix in ("w13_", "w2_"):
            self._expect(layer, prefix, self._load, dtype)
            if self.moe.has_bias:
                bias: Any = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
                bias.weight_loader = self._load_bias
                layer.register_parameter(f"{prefix}bias", bias)

    def _load_bias(self, param: Any, loaded_weight: Tensor, **given: Any) -> None:
        if given["expert_id"] is not None:
            raise unsupported(f"A bias for each of the quantised `{self._name}`")
        param.data = loaded_weight.to(param, copy=True, memory_format=torch.contiguous_format)

    def _load(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> bool:
        if expert_id is None:  # gpt-oss's loader gives this rank's share of all the experts.
            self._collect("w13" if "w13_" in weight_name else "w2", param, loaded_weight)
        elif (local := self._local_id(expert_id)) < 0:
            return False
        elif loaded_weight.dim() == 3:
            for index, tensor in enumerate(loaded_weight):
                self._load(param, tensor, weight_name, shard_id, index)
        else:
            self._collect((local, shard_id), param, loaded_weight)
        return True

    def _stacked(self, place: str) -> Weight:
        stored = self._collected.pop(place)
        codes, scales = (
            stored[key].to(self._device, copy=True) for key in ("weight", "weight_scale")
        )
        return QuantizedWeight(
            codes.contiguous(), scales.contiguous(), format="e2m1", group_size=32
        )

    def _stack(self, layer: Any, names: Mapping[str, str]) -> Weight:
        size = self.moe.intermediate_size_per_partition
        start, whole, hidden = self.moe.tp_rank * size, self.moe.tp_size * size, layer.hidden_size
        ids = {self._local_id(number): number for number in range(layer.global_num_experts)}

        def read(local: int, shard: str) -> Weight:
            name = f"{self._name}.{ids[local]}.{names[shard]}"
            if shard == "w2":
                weight = self._read((local, shard), name, [hidden], whole)
                return shards.columns(weight, start, size, name)
            return shards.rows(self._read((local, shard), name, [whole], hidden), start, size)

        each = [[read(local, shard) for shard in names] for local in range(layer.local_num_experts)]
        is_ordered = getattr(each[0][0], "order", None) is not None
        if is_ordered or not shards.are_alike([*itertools.chain(*each)]):
            raise unsupported(f"`{self._name}`, whose experts differ or are in activation order,")
        return shards.together([shards.together(parts) for parts in each], is_stack=True)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._is_converted:
            return
        if "w13" in self._collected:
            self.hold(layer, self._stacked("w13"), self._stacked("w2"))
        else:
            first = {"w1": layer.ckpt_gate_proj_name}
            first |= {"w3": layer.ckpt_up_proj_name} if self.moe.is_act_and_mul else {}
            second = {"w2": layer.ckpt_down_proj_name}
            self.hold(layer, self._stack(layer, first), self._stack(layer, second))
        self._is_converted = True
