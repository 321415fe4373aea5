"""Tokens per second through `vllm serve`, and its logits beside transformers'. It needs vLLM.

Arguments name the models, which have random bf16 weights of a published shape. `NAME:fp8` is a
checkpoint in FP8 blocks. The server has its defaults, but for a context of 2048 and no tokenizer.
Requests are random tokens over HTTP, greedy, and timed by the client's wall clock:

- Batch 1: 128 new tokens after a prompt of 128, that prompt included; the median of runs 2 to 4.
- Load: 256 requests at once, of 1024 tokens in and 128 out, counting both. They share no prefix.

Logits are those of 8 steps after a prompt of 128. transformers gets the same tokens and weights,
dequantised, in bf16 and, where it fits, in fp32.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from report import Row, print_table
from shapes import config_of, random_weights

import infini.ops as ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REQUESTS, PROMPT, NEW = 256, 1024, 128
MODELS = ["Llama-3.1-8B", "Llama-3.1-8B:fp8", "Qwen3-30B-A3B"]
# Required and goal, at batch 1 and under load.
TARGETS = {"Llama-3.1-8B": ((165, 190), (22_000, 32_000))}
SETTINGS = {
    "INFINI_OPS_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_SERVER_DEV_MODE": "1",
}
OPTIONS = ["--max-model-len=2048", "--skip-tokenizer-init", "--disable-uvicorn-access-log"]


class Client:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def post(self, path: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return json.loads(reply.read() or "null")

    def worker(self, method: str, *args: str) -> Any:
        return self.post("/collective_rpc", method=method, args=args)["results"][0]

    def complete(self, prompt: list[int], count: int = NEW) -> list[int]:
        settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = self.post("/v1/completions", prompt=prompt, max_tokens=count, **settings)
        tokens: list[int] = reply["choices"][0]["token_ids"]
        assert len(tokens) == count
        return tokens

    def seconds(self, requests: int, length: int) -> float:
        prompts = [random_prompt(length) for _ in range(requests)]
        with concurrent.futures.ThreadPoolExecutor(requests) as pool:
            started = time.perf_counter()
            list(pool.map(self.complete, prompts))
            return time.perf_counter() - started


def random_prompt(length: int) -> list[int]:
    return random.choices(range(3, 100_000), k=length)


@contextlib.contextmanager
def serving(folder: str) -> Iterator[Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *OPTIONS]
    command += ["--host=127.0.0.1", f"--port={port}", "--load-format=random"]
    command += ["--worker-extension-cls=vllm_worker.Extension"]
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise RuntimeError("the server ended; see its log above")
                with (
                    contextlib.suppress(OSError),
                    urllib.request.urlopen(f"{Client(port).url}/health"),
                ):
                    break
                time.sleep(0.2)
            yield Client(port)
        finally:
            server.terminate()


@torch.no_grad()
def distances(folder: str, is_fp8: bool, tokens: list[int], ours: torch.Tensor) -> Iterator[Row]:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    state = model.state_dict()
    for name, weight in random_weights(folder, DEVICE):
        is_quantized = is_fp8 and name.endswith("_proj.weight")
        state[name].copy_(
            ops.quantize(weight, "fp8_block").dequantize() if is_quantized else weight
        )
    del state

    def logits() -> Any:
        return model(torch.tensor([tokens], device=DEVICE)).logits[0, -len(ours) :].float().cpu()

    def distance(given: torch.Tensor, expected: torch.Tensor) -> float:
        return float((given - expected).norm() / expected.norm())

    theirs = logits()
    yield Row("logits' distance from transformers'", "", "", distance(ours, theirs))
    if DEVICE == "cpu" or 5 * model.num_parameters() < torch.cuda.mem_get_info()[1]:
        model.float()
        exact = logits()
        errors = distance(ours, exact), distance(theirs, exact)
        sides = f"{errors[0]:.3f}", f"{errors[1]:.3f}"
        yield Row("distance from fp32's, over transformers'", *sides, errors[0] / errors[1])


def measure(label: str, folder: str) -> Iterator[Row]:
    name, _, scheme = label.partition(":")
    config = config_of(name)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.dtype = torch.bfloat16
    if scheme:
        config.quantization_config = {"quant_method": scheme, "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    single, load = TARGETS.get(label, ((None, None), (None, None)))
    started, prompt = time.perf_counter(), random_prompt(128)
    with serving(folder) as client:
        yield Row("start-up, s", "", "", time.perf_counter() - started)
        tunings, misses = json.loads(client.worker("tuning_counts"))
        yield Row("tunings at start-up", "", "", tunings)
        times = [client.seconds(1, 128) for _ in range(4)]
        yield Row("batch 1, tokens/s", "", "", NEW / statistics.median(times[1:]), *single)
        rate = REQUESTS * (PROMPT + NEW) / client.seconds(REQUESTS, PROMPT)
        yield Row("under load, all tokens/s", "", "", rate, *load)
        after, missed = json.loads(client.worker("tuning_counts"))
        yield Row("tunings while serving", "", "", after - tunings, 0, lower_is_better=True)
        yield Row("kinds of call that start-up did not meet", "", "", len(missed) - len(misses))
        client.worker("keep_logits")
        tokens = client.complete(prompt, 8)
        client.worker("save_logits", f"{folder}/logits.pt")
    ours = torch.load(f"{folder}/logits.pt")[:8].float()
    yield from distances(folder, bool(scheme), prompt + tokens[:-1], ours)


def main(labels: list[str]) -> None:
    random.seed(0)
    for label in labels or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            rows = [*measure(label, folder)]
        print_table(f"{label}: {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}", rows)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
