"""vLLM's model runner, less what it asks of CUDA, Triton and its own kernels."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.utils import torch_utils
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from infini.ops._integrations.vllm import devices
from infini.ops._integrations.vllm.batches import Builder, powers_of_two
from infini.ops._integrations.vllm.experts import PlainExperts
from infini.ops._integrations.vllm.sampling import InfiniSampler


def _map_slots(self: Any, num_reqs: int, query_start_loc: Tensor, positions: Tensor) -> None:
    table, slots = self.block_table.gpu, self.slot_mapping.gpu[: len(positions)]
    tokens = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
    rows = torch.searchsorted(query_start_loc[1 : num_reqs + 1], tokens, right=True)
    blocks = table[rows, positions // self.block_size].long()
    torch.add(positions % self.block_size, blocks, alpha=self.block_size, out=slots)


@functools.cache
def _replace_kernels() -> None:
    UnquantizedFusedMoEMethod.register_oot(PlainExperts)
    # For these vLLM has no extension point.
    BlockTable.compute_slot_mapping = _map_slots
    mla_attention.get_mla_prefill_backend = lambda _: lambda **_: None
    torch_utils.weak_ref_tensor = lambda tensor: tensor  # So each graph keeps its small output.


class InfiniRunner(GPUModelRunner):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        _replace_kernels()
        super().__init__(vllm_config, device)
        self.sampler = InfiniSampler(self.model_config.logprobs_mode, self.seq_lens)

    def _sync_device(self) -> None:
        devices.module().synchronize()

    def _to_list(self, sampled_token_ids: Tensor) -> Any:
        if self.device.type == "cuda":
            return super()._to_list(sampled_token_ids)
        return sampled_token_ids.tolist()

    def _bookkeeping_sync(self, *args: Any, **keywords: Any) -> Any:
        """It would rewind the generators, which our sampler never advances."""
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return super()._bookkeeping_sync(*args, **keywords)
        finally:
            self.input_batch.generators = generators

    @torch.inference_mode()
    def rehearse(self, most_tokens: int, attends: bool) -> None:
        """Makes every kind of call that a step of up to so many tokens will, to tune each."""
        samples = get_pp_group().is_last_rank and not self.is_pooling_model
        Builder.is_rehearsing = True
        try:
            for tokens in powers_of_two(min(most_tokens, self.max_num_tokens)):
                _, last = self._dummy_run(
                    tokens, CUDAGraphMode.NONE, force_attention=attends, skip_eplb=True
                )
                if samples and tokens < 2 * len(last):
                    self.sampler.rehearse(self.model.compute_logits(last).float())
        finally:
            Builder.is_rehearsing = False
