"""The platform. vLLM loads it halfway through its own import, so the rest is imported late."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import psutil
import torch
from vllm.platforms import cuda_platform_plugin
from vllm.platforms.interface import Platform, PlatformEnum

from infini.ops._integrations.vllm import devices

_DEVICE = devices.device_type()
_VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "mlu": "MLU_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}

os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")  # That one needs Triton.
# Finding the device has opened its driver, which a forked worker could not use.
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


class _OurLayers:
    """What both platforms have."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from infini.ops._integrations.vllm import options

        options.set_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from infini.ops._integrations.vllm import options

        options.check_and_update(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from infini.ops._integrations.vllm.attention import backend_for

        return ".".join(backend_for(selected_backend, attn_selector_config).full_cls_name())

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False


class InfiniPlatform(_OurLayers, Platform):
    """Any torch device, with none of vLLM's compiled code."""

    _enum = PlatformEnum.OOT
    device_name = device_type = _DEVICE
    dispatch_key = torch._C._dispatch_key_for_device(_DEVICE)
    dist_backend = torch.distributed.Backend.default_device_backend_map.get(_DEVICE, "gloo")
    device_control_env_var = _VISIBLE_DEVICES.get(_DEVICE, Platform.device_control_env_var)
    ray_device_key = "GPU" if _DEVICE == "cuda" else _DEVICE.upper()
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from infini.ops._integrations.vllm.quantization import require_ours

        require_ours(quant)

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        devices.module().set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return _DEVICE == "cuda" and bool(super().is_pin_memory_available())

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _DEVICE if _DEVICE == "cpu" else str(devices.module().get_device_name(device_id))

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """By this vLLM sizes its steps, which on a CPU should be small whatever its memory."""
        if _DEVICE == "cpu":
            return 0
        return int(devices.module().get_device_properties(device_id).total_memory)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        if _DEVICE == "cpu":
            return float(psutil.Process().memory_info().rss)
        return float(devices.module().memory_allocated(device))

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1  # Only cascade attention, which is off, goes by it.

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return _DEVICE == "cuda"

    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        if _DEVICE == "cuda":  # vLLM captures graphs with no other.
            return "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
        return str(super().get_device_communicator_cls())


def _is_stock_cuda() -> bool:
    if _DEVICE != "cuda" or importlib.util.find_spec("vllm._C_stable_libtorch") is None:
        return False
    return cuda_platform_plugin() is not None  # Other vendors' torch calls its device "cuda" too.


Chosen: type = InfiniPlatform
if _is_stock_cuda():
    from vllm.platforms.cuda import CudaPlatform

    class StockCudaPlatform(_OurLayers, CudaPlatform):
        """vLLM keeps its own kernels for what is not ours, such as its all-reduce."""

    Chosen = StockCudaPlatform
