"""Tokens per second through `accelerate` and `generate`, beside eager transformers.

Arguments name the models. On a GPU they have random weights of a published shape, and on the CPU
there is SmolLM2-135M, all in bf16. Each figure is the wall clock over 128 greedy tokens after a
prompt of 128, that prompt included: the median of 3 runs after a first, or for eager transformers
on a GPU the second run. A batch is padded on the left, by 0 to 93 tokens.

Each model has a process of its own, with no tuning stored and nothing compiled, and then a second
one with both. Logits are those of 8 steps over the same tokens, beside eager transformers' in bf16
and, where it fits, in fp32.

A name such as `Llama-3.1-8B:int4` is that model after `accelerate(model, quantize="int4")`. Its
logits are beside those of transformers' own loop over the same quantised layers.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from report import Row, print_table
from shapes import SHAPES, random_model

import infini.ops as ops

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import checkpoint
import generate as example

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 128
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By model and batch: the tokens per second that are required, and the goal.
TARGETS: dict[str, dict[int, tuple[float | None, float | None]]] = {
    "Llama-3.1-8B": {1: (180, 198), 32: (4000, 5200)},
    "Qwen3-0.6B": {1: (1000, 1800), 32: (None, None)},
    "Gemma-3-12B": {1: (105, 122)},
    "Qwen3-30B-A3B": {1: (260, 400), 32: (1300, 1800)},
    "DeepSeek-V2-Lite": {1: (300, 480)},
    "gpt-oss-20b": {1: (270, 370)},
    "Qwen3.5-9B": {1: (155, 182), 32: (None, None)},
    SMALL: {1: (None, None)},
}
# The same at batch 1, and the layers to leave. gpt-oss is published with only its experts so.
QUANTIZED: dict[str, tuple[float, float, list[str]]] = {
    "Llama-3.1-8B:fp8": (280, 350, []),
    "Llama-3.1-8B:int4": (370, 520, []),
    "gpt-oss-20b:mxfp4": (350, 600, ["re:.*self_attn"]),
}


def load(name: str) -> Any:
    if name in SHAPES:
        return random_model(name, DEVICE)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)


def prompts(batch: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(3, 1000, (batch, TOKENS), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(TOKENS) >= 3 * torch.arange(batch)[:, None]).long()
    return {"input_ids": (tokens * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def generation(model: Any, batch: int, count: int = TOKENS, **options: Any) -> Callable[[], Any]:
    options |= prompts(batch) | {"min_new_tokens": count, "max_new_tokens": count}
    return lambda: model.generate(**options, do_sample=False)


def seconds(work: Callable[[], Any], runs: int = 1) -> float:
    samples = []
    for _ in range(runs):
        started = time.perf_counter()
        torch.as_tensor(work()).tolist()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def logits_of(model: Any, batch: int, tokens: Any = None) -> Any:
    """With `tokens`, those are what it must choose."""

    def forced(given: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter_(1, tokens[:, given.shape[1], None], 1)

    processors = [] if tokens is None else [forced]
    options = {"output_logits": True, "return_dict_in_generate": True}
    return generation(model, batch, 8, logits_processor=processors, **options)()


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float((logits - expected).norm() / expected.norm())


def rounding(model: Any, ours: Any) -> Iterator[Row]:
    """Random weights amplify rounding, by more in some models than in others."""
    if DEVICE == "cuda" and 5 * model.num_parameters() > torch.cuda.mem_get_info()[1]:
        return
    theirs, exact = (
        logits_of(convert(), 1, ours.sequences) for convert in (model.eval, model.float)
    )
    errors = [distance(*(torch.stack(r.logits) for r in (side, exact))) for side in (ours, theirs)]
    yield Row(
        "distance from fp32's, over eager's",
        f"{errors[0]:.3f}",
        f"{errors[1]:.3f}",
        errors[0] / errors[1],
    )


def first_generate(model: Any) -> tuple[Any, float]:
    """With `accelerate` itself."""
    started, done = time.perf_counter(), ops.accelerate(model)
    generation(model, 1)().tolist()
    return done, time.perf_counter() - started


def example_rates(name: str, config: Any) -> Iterator[Row]:
    if name not in SHAPES:
        model = checkpoint.load(name, DEVICE, torch.bfloat16)
    else:
        weights = checkpoint.Weights(None, DEVICE, torch.bfloat16)
        model = checkpoint.Checkpoint(json.loads(config.to_json_string(use_diff=False)), weights)
    for batch in TARGETS[name]:
        texts = [[token for token in row if token] for row in prompts(batch)["input_ids"].tolist()]
        times = [seconds(lambda: example.generate(model, texts, TOKENS), n) for n in (1, 3)]  # noqa: B023
        yield Row(f"batch {batch}, `examples/generate.py`", "", "", batch * TOKENS / times[1])


def measure(name: str) -> Iterator[Row]:
    model = load(name)
    done, cold = first_generate(model)
    yield Row("first `generate`, cold, s", "", "", cold, 20, lower_is_better=True)
    rates, results = {}, {}
    for batch in TARGETS[name]:
        seconds(generation(model, batch))
        rates[batch] = batch * TOKENS / seconds(generation(model, batch), 3)
        results[batch] = logits_of(model, batch)
    if "decoding" in done.left:
        print(f"{name} decoded eagerly: {done.left['decoding']}")
    done.undo()
    for batch, targets in TARGETS[name].items():
        ours, theirs = (
            torch.stack(result.logits)
            for result in (results[batch], logits_of(model, batch, results[batch].sequences))
        )
        seconds(generation(model, batch))  # cuDNN stalls on each length that it has not seen.
        eager = batch * TOKENS / seconds(generation(model, batch), 3 if DEVICE == "cpu" else 1)
        speeds = f"{rates[batch]:.1f}", f"{eager:.1f}"
        yield Row(f"batch {batch}, tokens/s", *speeds, rates[batch], *targets)
        gain = (2.3, 4) if DEVICE == "cpu" else (None, None)
        yield Row(f"batch {batch}, over eager", *speeds, rates[batch] / eager, *gain)
        yield Row(f"batch {batch}, logits' distance from eager's", "", "", distance(ours, theirs))
    yield from rounding(model, results[1])
    if model.config.model_type in checkpoint.MODEL_TYPES:
        yield from example_rates(name, model.config)


def measure_quantized(label: str) -> Iterator[Row]:
    name, _, scheme = label.partition(":")
    required, goal, ignore = QUANTIZED.get(label, (None, None, []))
    model = load(name)
    done = ops.accelerate(model, quantize=scheme, ignore=ignore)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    def peak(case: str, most: float | None) -> Iterator[Row]:
        if DEVICE == "cuda":
            used = torch.cuda.max_memory_allocated()
            sizes = f"{used / 1e9:.2f} GB", f"{weights / 1e9:.2f} GB"
            yield Row(f"{case}, over the weights", *sizes, used / weights, most, None, True)
            torch.cuda.reset_peak_memory_stats()

    yield from peak("peak memory while quantising", None)
    yield Row("first `generate`, cold, s", "", "", seconds(generation(model, 1)))
    yield from peak("peak memory while tuning", None)
    rate = TOKENS / seconds(generation(model, 1), 3)
    yield Row("batch 1, tokens/s", "", "", rate, required, goal)
    yield from peak("peak memory", 1.1)
    ours = logits_of(model, 1)
    if "decoding" in done.left:
        print(f"{label} decoded eagerly: {done.left['decoding']}")
    done.undo()
    both = (torch.stack(result.logits) for result in (ours, logits_of(model, 1, ours.sequences)))
    yield Row("batch 1, logits' distance from eager's", "", "", distance(*both))


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--cold"]:
        machine = "CPU" if DEVICE == "cpu" else torch.cuda.get_device_name()
        title = f"{arguments[1]}: {machine}, transformers {transformers.__version__}"
        print_table(title, [*(measure_quantized if ":" in arguments[1] else measure)(arguments[1])])
    elif arguments[:1] == ["--stored"]:
        stored = first_generate(load(arguments[1]))[1]
        most = None if DEVICE == "cpu" else 3
        row = Row("first `generate`, tuning stored, s", "", "", stored, most, lower_is_better=True)
        print_table(arguments[1], [row])
    else:
        for name in arguments or ([SMALL] if DEVICE == "cpu" else [*SHAPES, *QUANTIZED]):
            with tempfile.TemporaryDirectory() as folder:
                paths = {"INFINI_OPS_TUNING_PATH": f"{folder}/t.json", "TRITON_CACHE_DIR": folder}
                for stage in ("--cold",) if ":" in name else ("--cold", "--stored"):
                    command = [sys.executable, __file__, stage, name]
                    subprocess.run(command, env=os.environ | paths, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
