"""The attention backends, and attention over a paged cache of keys and values."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, MLAAttentionImpl, MultipleOf

import infini.ops as ops
from infini.ops._integrations.vllm import releases
from infini.ops._integrations.vllm.batches import Batch, Builder
from infini.ops._integrations.vllm.devices import device_type
from infini.ops._integrations.vllm.options import unsupported

FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Paged(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if value is not None:
                raise unsupported(f"Attention with `{name}`")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self._writes = kv_sharing_target_layer_name is None
        self._scoring: dict[str, Any] = {
            "softmax_scale": scale,
            "causal": True,
            "window_size": (sliding_window - 1, 0) if sliding_window else None,
            "softcap": logits_soft_cap,
            "sinks": sinks,
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes).float(),
        }
        self._source: Tensor | None = None

    def _bind(self, layer: Any, cache: Tensor) -> None:
        """vLLM gives the memory, and the device's kernels say what lies where in a block."""
        if layer.head_size_v != self.head_size:
            raise unsupported("Attention whose values and keys differ in size")
        self._source = cache
        self._scales: tuple[Any, Any, str] = None, None, "auto"
        if self.kv_cache_dtype in FP8_CACHES:
            cache = cache.view(FP8_CACHES[self.kv_cache_dtype])
            scales = layer._k_scale.view(-1), layer._v_scale.view(-1)
            self._scales = (*scales, self.kv_cache_dtype)
            self._scoring["k_descale"], self._scoring["v_descale"] = scales
        heads, halves = self.num_kv_heads, releases.cache_halves(cache)
        if ops.kv_cache_layout(cache.device).order == "NHD":
            self._caches = [half.unflatten(1, (-1, heads, self.head_size)) for half in halves]
        else:
            views = (half.unflatten(1, (heads, -1, self.head_size)) for half in halves)
            self._caches = [view.transpose(1, 2) for view in views]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if (batch := attn_metadata) is None:  # vLLM is measuring memory.
            return output.zero_()
        if kv_cache is not self._source:
            self._bind(layer, kv_cache)
        keys, values = self._caches
        if self._writes:
            ops.reshape_and_cache_flash(key, value, batch.slots, *self._scales, keys, values)
        for decodes in batch.decodes:
            ops.flash_attn_with_kvcache(
                query[decodes.tokens, None],
                keys,
                values,
                cache_seqlens=decodes.lengths,
                block_table=decodes.table,
                out=output[decodes.tokens, None],
                **self._scoring,
            )
        for prompts in batch.prompts:
            ops.flash_attn_varlen_func(
                query[prompts.tokens],
                keys,
                values,
                prompts.offsets,
                prompts.key_offsets,
                block_table=prompts.table,
                max_seqlen_q=prompts.most_queries,
                max_seqlen_k=prompts.most_keys,
                out=output[prompts.tokens],
                **self._scoring,
            )
        return output


class Latent(MLAAttentionImpl):
    """vLLM wants one, but `latents` replaces the layer's whole `forward`."""

    supports_dcp = supports_pcp = False

    def __init__(self, *, num_heads: int, head_size: int, scale: float, **_: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def forward_mqa(self, *_: Any) -> Any:
        raise unsupported("A model that calls latent attention's parts itself")


def _yes(cls: Any) -> bool:
    return True


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *FP8_CACHES]
    supports_sink = supports_sliding_window = classmethod(_yes)
    supported_kv_cache_layouts = staticmethod(releases.cache_layouts)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Paged

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        """A layer with a window gets the least."""
        return [MultipleOf(ops.kv_cache_layout(device_type()).block_size)]

    @staticmethod
    def get_kv_cache_shape(*sizes: int, cache_dtype_str: str = "auto") -> tuple[int, ...]:
        return releases.cache_shape(*sizes)


class LatentBackend(Backend):
    is_mla = classmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type:
        return Latent

    @staticmethod
    def get_kv_cache_shape(*sizes: int, cache_dtype_str: str = "auto") -> tuple[int, ...]:
        blocks, block_size, _, width = sizes
        return blocks, block_size, width


def backend_for(selected: Any, needs: Any) -> type[Backend]:
    if selected is not None and selected.name != Backend.get_name():
        raise unsupported(f"`--attention-backend {selected.name}`")
    if not Backend.supports_kv_cache_dtype(needs.kv_cache_dtype):
        raise unsupported(f"`--kv-cache-dtype {needs.kv_cache_dtype}`")
    backend = LatentBackend if needs.use_mla else Backend
    if reasons := backend.validate_configuration(device_capability=None, **needs._asdict()):
        problems = (reason.removesuffix(" not supported") for reason in reasons)
        raise unsupported(f"This model's attention ({'; '.join(problems)})")
    return backend
