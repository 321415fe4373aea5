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
Side = Callable[[torch.Tensor], object]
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


def sides_by_batch() -> dict[int, dict[str, Side]]:
    ours, theirs = models()

    def their_side(accelerated: bool = False, **options: Any) -> Side:
        model = copy.deepcopy(theirs, {id(weight): weight for weight in theirs.parameters()})
        if accelerated:
            ops.accelerate(model)
        options |= {"do_sample": False, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return lambda x: model.generate(x, attention_mask=torch.ones_like(x), **options).tolist()

    def compiled() -> dict[str, Side]:
        """With a static cache, `generate` compiles its decoding step: here for each batch size."""
        config = transformers.CompileConfig(dynamic=False)
        return {"compiled": their_side(cache_implementation="static", compile_config=config)}

    example: dict[str, Side] = {"generate.py": lambda x: generate(ours, x.tolist(), TOKENS)}
    eager = {"accelerate": their_side(accelerated=True), "eager": their_side()}
    if DEVICE == "cpu":
        return {1: example | eager}
    return {1: example | eager | compiled(), 32: example | compiled()}


def rates(batch: int, sides: dict[str, Side]) -> dict[str, float]:
    prompts = torch.randint(1000, (batch, TOKENS), device=DEVICE)
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + RUNS):
        for name, side in sides.items():
            started = time.perf_counter()
            side(prompts)
            samples[name].append(batch * TOKENS / (time.perf_counter() - started))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def rows(batch: int, speeds: dict[str, float]) -> Iterator[Row]:
    def ratio(side: str, rival: str, required: float | None, goal: float | None = None) -> Row:
        ours, theirs = (f"{speeds[name]:.1f} tokens/s" for name in (side, rival))
        figure = speeds[side] / speeds[rival]
        return Row(f"{side} over {rival}", ours, theirs, figure, required, goal)

    if DEVICE == "cpu":
        yield ratio("generate.py", "eager", 1.5, 3)
        yield ratio("accelerate", "eager", None)
    elif batch == 1:
        yield Row("generate.py, tokens/s", "", "", speeds["generate.py"], 170, 195)
        yield ratio("generate.py", "compiled", 1.45)
        yield ratio("accelerate", "eager", 1.4, 2)
    else:
        yield Row("generate.py, tokens/s", "", "", speeds["generate.py"], None, 5500)
        yield ratio("generate.py", "compiled", 1.3)


def report(all_sides: dict[int, dict[str, Side]]) -> None:
    machine = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
    for batch, sides in all_sides.items():
        title = f"Batch {batch}: {machine}, transformers {transformers.__version__}"
        print_table(title, list(rows(batch, rates(batch, sides))))


if __name__ == "__main__":
    report(sides_by_batch())
