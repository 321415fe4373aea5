"""The worker's side of `vllm_serve.py`: a loader of random weights, and what it reports.

It is named as a worker extension, which is how the worker comes to import it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch
from shapes import random_weights
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

import infini.ops as ops
from infini.ops.tuning._manager import misses


def _in_fp8(name: str, weight: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if name.endswith("_proj.weight"):
        quantized = ops.quantize(weight, "fp8_block")
        yield from ((name, quantized.codes), (f"{name}_scale_inv", quantized.scales))
    else:
        yield name, weight


@register_model_loader("random")
class Loader(DefaultModelLoader):
    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in random_weights(model_config.model, next(model.parameters()).device):
            if model_config.quantization:
                yield from _in_fp8(name, weight)
            elif weight.dim() == 3:  # Checkpoints have each expert apart.
                stem, _, own = name.rpartition(".")
                parts = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
                for number, expert in enumerate(weight):
                    for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                        yield f"{stem}.{number}.{part}.weight", matrix
            else:
                yield name, weight


class Extension:
    model_runner: Any

    def tuning_counts(self) -> str:
        untuned = sorted(f"{key.operator} {key.signature}" for key in misses)
        return json.dumps([ops.tuning.stats().tunings, untuned])

    def keep_logits(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._hook = self.model_runner.sampler.register_forward_pre_hook(
            lambda _, __, given: self._kept.append(given["logits"].cpu()), with_kwargs=True
        )

    def save_logits(self, path: str) -> None:
        self._hook.remove()
        torch.save(torch.cat(self._kept), path)
