"""Tokens per second of a whole model, beside transformers. Takes the device as its argument.

On the CPU the model is SmolLM2-135M, and on a GPU random weights of Llama-3-8B's shape, in bf16.
Each figure is the wall clock over 128 greedy tokens after a prompt of 128, that prompt included.
The sides take turns, and the medians of 3 runs after a first are compared.
"""

from __future__ import annotations

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from report import Row, print_table

import infini.ops as ops

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import checkpoint
from generate import generate

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, RUNS = 128, 3
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def models() -> tuple[checkpoint.Checkpoint, Any]:
    dtype, automatic = torch.bfloat16, transformers.AutoModelForCausalLM
    if DEVICE == "cpu":
        return checkpoint.load(SMALL, DEVICE, dtype), automatic.from_pretrained(SMALL, dtype=dtype)
    config = transformers.LlamaConfig(**LLAMA)
    with torch.device(DEVICE):
        theirs = automatic.from_config(config, dtype=dtype).eval()
    settings = json.loads(config.to_json_string())
    return checkpoint.Checkpoint(settings, checkpoint.Weights(None, DEVICE, dtype)), theirs


def rates(batch: int, sides: dict[str, Callable[[torch.Tensor], object]]) -> dict[str, float]:
    prompts = torch.randint(1000, (batch, TOKENS), device=DEVICE)
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + RUNS):
        for name, side in sides.items():
            started = time.perf_counter()
            side(prompts)
            samples[name].append(batch * TOKENS / (time.perf_counter() - started))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def rows() -> Iterator[Row]:
    ours, theirs = models()
    accelerated = copy.deepcopy(theirs)
    ops.accelerate(accelerated)

    def side_of(model: Any, **options: Any) -> Callable[[torch.Tensor], object]:
        options |= {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return lambda x: model.generate(x, attention_mask=torch.ones_like(x), **options).tolist()

    def row(batch: int, speeds: dict[str, float], side: str, rival: str, *bars: float) -> Row:
        figures = (f"{speeds[name]:.1f} tokens/s" for name in (side, rival))
        label, (required, goal) = f"{side} over {rival}, batch {batch}", (*bars, None, None)[:2]
        ratio = speeds[side] / speeds[rival]
        return Row(label, next(figures), next(figures), ratio, required, goal)

    example = {"generate.py": lambda prompts: generate(ours, prompts.tolist(), TOKENS)}
    eager = {"accelerate": side_of(accelerated), "eager": side_of(theirs)}
    if DEVICE == "cpu":
        speeds = rates(1, example | eager)
        yield row(1, speeds, "generate.py", "eager", 1.5, 3)
        yield row(1, speeds, "accelerate", "eager")
        return
    # With a static cache, `generate` compiles its decoding step.
    compiled = {"compiled": side_of(theirs, cache_implementation="static")}
    speeds = rates(1, example | eager | compiled)
    yield Row("generate.py, batch 1, tokens/s", "", "", speeds["generate.py"], 170, 195)
    yield row(1, speeds, "generate.py", "compiled", 1.45)
    yield row(1, speeds, "accelerate", "eager", 1.4, 2)
    speeds = rates(32, example | compiled)
    yield Row("generate.py, batch 32, tokens/s", "", "", speeds["generate.py"], None, 5500)
    yield row(32, speeds, "generate.py", "compiled", 1.3)


if __name__ == "__main__":
    machine = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
    print_table(f"{machine}, transformers {transformers.__version__}", list(rows()))
