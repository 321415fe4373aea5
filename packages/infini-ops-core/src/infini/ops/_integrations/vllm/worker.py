"""vLLM's worker, on any torch device."""

from __future__ import annotations

import contextlib
import gc
from typing import Any

import psutil
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import get_tp_group, get_world_group
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

import infini.ops as ops
from infini.ops import _settings
from infini.ops._errors import ArgumentValueError
from infini.ops._integrations.vllm import devices, layers
from infini.ops._integrations.vllm.registration import logger
from infini.ops._integrations.vllm.runner import InfiniRunner

_CPU_CACHE_SHARE = 0.25  # Of the free memory.
_CPU_TUNED_TOKENS = 16


class InfiniWorker(Worker):
    local_rank: int

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._serving = contextlib.ExitStack()

    def _own_device(self) -> torch.device:
        parallel, kind = self.parallel_config, devices.device_type()
        if kind == "cpu":
            return torch.device(kind)
        is_placed = parallel.distributed_executor_backend in ("ray", "external_launcher")
        if not is_placed and parallel.data_parallel_backend != "ray":
            replica = parallel.data_parallel_rank_local
            replica = parallel.data_parallel_index if replica is None else replica
            self.local_rank += replica * parallel.world_size * (parallel.nnodes_within_dp == 1)
        if parallel.assigned_physical_gpu_ids is not None:
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
        index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        if index >= (count := devices.module().device_count()):
            raise ArgumentValueError(f"this worker needs `{kind}:{index}`, but there are {count}")
        return torch.device(kind, index)

    def init_device(self) -> None:
        self.device = self._own_device()
        current_platform.set_device(self.device)
        ranks = self.rank, self.distributed_init_method, self.local_rank
        init_worker_distributed_environment(self.vllm_config, *ranks, current_platform.dist_backend)
        set_random_seed(self.model_config.seed)
        if self.device.type != "cpu" and not self.cache_config.kv_cache_memory_bytes:
            self._free_at_first = devices.module().mem_get_info(self.device)[0]
        init_workspace_manager(self.device)
        self.model_runner = InfiniRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()

    def load_model(self, **keywords: Any) -> None:
        super().load_model(**keywords)
        summary = layers.adopt(self.model_runner.get_model())
        if get_tp_group().is_first_rank:
            logger.info("On infini-ops (%s): sampler, %s", self.device.type, summary)

    def _rehearse(self, has_cache: bool) -> None:
        if self.device.type != "cpu":
            self.model_runner.rehearse(self.scheduler_config.max_num_batched_tokens, has_cache)
        elif not has_cache:
            # Attention and larger steps would take a CPU many minutes, to confirm its defaults.
            self.model_runner.rehearse(_CPU_TUNED_TOKENS, attends=False)

    def _start_blas(self) -> None:
        """It cannot start within a capture, where stored choices may be the first to want it."""
        square = torch.zeros(16, 16, dtype=self.model_config.dtype, device=self.device)
        torch.addmm(square[0], square @ square, square)

    def determine_available_memory(self) -> int:
        logger.info_once("infini-ops is tuning. Later starts reuse the choices.")
        self._rehearse(has_cache=False)  # Tuning needs room that the cache will take.
        if given := self.cache_config.kv_cache_memory_bytes:
            return int(given)
        if self.device.type == "cpu":
            share = _CPU_CACHE_SHARE / self.parallel_config.local_world_size
            return int(psutil.virtual_memory().available * share)
        memory = devices.module()
        gc.collect()
        memory.empty_cache()
        memory.reset_peak_memory_stats(self.device)
        self.model_runner.profile_run()
        passing = memory.max_memory_allocated(self.device) - memory.memory_allocated(self.device)
        memory.empty_cache()
        free, total = memory.mem_get_info(self.device)
        allowed = total * self.cache_config.gpu_memory_utilization
        if allowed > self._free_at_first:
            raise ArgumentValueError(
                f"`--gpu-memory-utilization` asks for {allowed / 2**30:.1f} GiB, but "
                f"{self.device} had {self._free_at_first / 2**30:.1f} free"
            )
        return int(allowed - (self._free_at_first - free) - passing)

    def compile_or_warm_up_model(self) -> Any:
        self._rehearse(has_cache=True)
        ops.tuning.synchronize(get_world_group().cpu_group)
        ops.tuning.flush()
        if _settings.tuning_mode() == "online":
            # A later tuning would stall every request, and could part the ranks' choices.
            self._serving.enter_context(ops.tuning.mode("frozen"))
        logger.info_once("infini-ops tuned %d kinds of call.", ops.tuning.stats().tunings)
        if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self._start_blas()
            self.model_runner.capture_model()
        set_random_seed(self.model_config.seed + self.parallel_config.data_parallel_index)
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def shutdown(self) -> None:
        self._serving.close()
        super().shutdown()
