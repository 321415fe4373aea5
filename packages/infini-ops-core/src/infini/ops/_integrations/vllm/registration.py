"""What must be in place before vLLM reads a model's config, in each of its processes."""

from __future__ import annotations

import functools

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from infini.ops._errors import UnsupportedError
from infini.ops._integrations.vllm import devices, releases

logger = init_logger("vllm.infini_ops")


def _on_device(name: str, *_: object) -> None:
    getattr(devices.module(), name, lambda: None)()


def register() -> None:
    if warning := releases.warning(releases.installed()):
        logger.warning(warning)
    if not type(current_platform).__module__.startswith(__package__):
        raise UnsupportedError(
            f"`INFINI_OPS_VLLM` is set, but vLLM's platform is `{type(current_platform).__name__}`"
        )
    if current_platform.device_type != "cuda":
        # vLLM calls these as it shuts down. They raise on a CPU, and on some vendors' devices.
        for name in ("synchronize", "empty_cache", "empty_host_cache"):
            setattr(torch.accelerator, name, functools.partial(_on_device, name))

    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from infini.ops._integrations.vllm import attention, quantization

    register_backend(AttentionBackendEnum.CUSTOM)(attention.Backend)
    register_quantization_config(quantization.CHECKPOINTS)(quantization.CheckpointConfig)
    register_quantization_config(quantization.ON_LOADING)(quantization.OnLoadingConfig)
