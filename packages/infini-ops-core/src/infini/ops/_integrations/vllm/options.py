"""Fits vLLM's configuration to our operators, and refuses by name what they cannot serve."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode

from infini.ops._errors import UnsupportedError
from infini.ops._integrations.vllm.devices import device_type


def unsupported(subject: str) -> UnsupportedError:
    return UnsupportedError(f"{subject} is not supported with `INFINI_OPS_VLLM=1`")


def set_defaults(config: Any) -> None:
    """Inductor would replace our operators or slow their calls, so a graph holds a whole step."""
    compilation = config.compilation_config
    if compilation.mode is None:
        compilation.mode = CompilationMode.NONE
    if compilation.cudagraph_mode is None and config.optimization_level > 0:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _refusals(config: Any) -> Iterator[tuple[object, str]]:
    parallel, offload = config.parallel_config, config.offload_config
    yield config.compilation_config.mode != CompilationMode.NONE, "A compilation `mode` but 0"
    yield envs.VLLM_USE_V2_MODEL_RUNNER, "`VLLM_USE_V2_MODEL_RUNNER=1`"
    yield envs.VLLM_USE_BREAKABLE_CUDAGRAPH, "`VLLM_USE_BREAKABLE_CUDAGRAPH=1`"
    yield envs.VLLM_BATCH_INVARIANT, "`VLLM_BATCH_INVARIANT=1`"
    yield config.speculative_config, "Speculative decoding"
    yield config.lora_config, "LoRA"
    yield config.kv_transfer_config or config.cache_config.kv_offloading_size, "A KV connector"
    yield config.cache_config.kv_cache_dtype_skip_layers, "`--kv-cache-dtype-skip-layers`"
    yield config.cache_config.kv_sharing_fast_prefill, "`--kv-sharing-fast-prefill`"
    yield getattr(config.cache_config, "calculate_kv_scales", False), "`--calculate-kv-scales`"
    yield offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "Offloading weights"
    yield parallel.decode_context_parallel_size > 1, "`--decode-context-parallel-size`"
    yield parallel.prefill_context_parallel_size > 1, "`--prefill-context-parallel-size`"
    yield parallel.use_ubatching, "Microbatching (`--enable-dbo`)"
    yield parallel.enable_eplb, "`--enable-eplb`"
    if model := config.model_config:
        yield model.quantization_config, "`--quantization-config`"
        yield model.use_fp64_gumbel, "`--use-fp64-gumbel`"
        name = f"`{model.architecture}`"
        yield model.is_hybrid or model.is_attention_free, f"{name}, with its recurrent layers,"
        yield getattr(model.hf_text_config, "index_topk", 0), f"{name}, with its sparse attention,"
        yield model.is_encoder_decoder, f"{name}, an encoder and decoder,"
        yield model.is_moe and parallel.data_parallel_size > 1, f"Data parallelism for {name}"
        yield model.enable_sleep_mode, "`--enable-sleep-mode`"


def check_and_update(config: Any) -> None:
    for is_asked, subject in _refusals(config):
        if is_asked:
            raise unsupported(subject)
    parallel = config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = "infini.ops._integrations.vllm.worker.InfiniWorker"
    if config.model_config:
        config.model_config.disable_cascade_attn = True
    if config.compilation_config.cudagraph_mode.requires_piecewise_compilation():
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE  # As pooling models ask.
    if device_type() != "cuda":
        config.scheduler_config.async_scheduling = False  # It is written for CUDA's streams.
    if device_type() == "cpu":  # Otherwise vLLM leaves each worker one thread.
        threads = max(1, torch.get_num_threads() // parallel.local_world_size)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
