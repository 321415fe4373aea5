"""`vllm serve`, with real weights and the `openai` client."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional
from vllm_checkpoints import save_quantized

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Once upon a time, in a village between the mountains and the sea, there lived a fisher"
# The third is longer than a step, and the last begins as that one does.
PROMPTS = ["Gravity is", "def fibonacci(n):", f"{STORY} who", f"{STORY} and her"]
COUNT = 10


class Server:
    def __init__(self, url, log, pid):
        self.url, self.log, self.pid = url, log, pid
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=None)

    def complete(self, prompt, **options):
        options = {"max_tokens": COUNT, "temperature": 0} | options
        return self.client.completions.create(model="model", prompt=prompt, **options)

    def tokens(self, prompt, extra=(), **options):
        extra = {"return_token_ids": True, **dict(extra)}
        return self.complete(prompt, extra_body=extra, **options).choices[0].token_ids

    def tokens_at_once(self, prompts):
        with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self.tokens, prompts))

    def workers(self):
        reply = httpx.post(
            f"{self.url}/collective_rpc", json={"method": "tuning_state"}, timeout=None
        )
        return [json.loads(result) for result in reply.json()["results"]]

    def traced(self, work):
        """The operators that its workers call meanwhile."""
        start = self.log.stat().st_size
        work()
        with self.log.open() as log:
            log.seek(start)
            return set(re.findall(r'"operator": "(\w+)"', log.read()))


@contextlib.contextmanager
def serving(folder, model, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--served-model-name=model"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--max-model-len=128"]
    command += ["--max-num-seqs=4", "--max-num-batched-tokens=16", "--kv-cache-memory-bytes=64M"]
    command += ["--enable-prompt-tokens-details", "--worker-extension-cls=vllm_probe.Probe"]
    settings = {"VLLM_SERVER_DEV_MODE": "1", "INFINI_OPS_TRACE_CALLS": "1"}
    settings |= {"INFINI_OPS_TUNING_PATH": str(folder / "tuning.json")}
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings |= {"PYTHONPATH": os.pathsep.join(paths)}
    log = folder / "log"
    with log.open("a") as output:
        process = subprocess.Popen(
            [*command, *options],
            env=os.environ | settings,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, re.sub(r'.*"operator".*\n', "", log.read_text())
            time.sleep(1)
        yield Server(f"http://127.0.0.1:{port}", log, process.pid)
    finally:
        process.terminate()
        process.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def greedy(model, prompt, **options):
    tokens = model.generate(
        torch.tensor([prompt]), max_new_tokens=COUNT, do_sample=False, **options
    )
    return tokens[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def expected(model, tokenizer):
    return [greedy(model, tokenizer.encode(prompt)) for prompt in PROMPTS]


class TestOneWorker:
    @pytest.fixture(scope="class")
    def server(self, tmp_path_factory):
        with serving(tmp_path_factory.mktemp("server"), NAME) as server:
            yield server

    def test_concurrent_requests_get_transformers_tokens(self, server, expected):
        assert server.tokens_at_once(PROMPTS) == expected

    def test_a_chat_streams(self, server, model, tokenizer):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.client.chat.completions.create(
            model="model", messages=messages, max_tokens=COUNT, temperature=0, stream=True
        )
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert len(pieces) > 1
        assert "".join(pieces) == tokenizer.decode(greedy(model, prompt), skip_special_tokens=True)

    def test_a_prefix_is_reused(self, server, tokenizer, expected):
        server.complete(PROMPTS[2], max_tokens=1)
        reply = server.complete(PROMPTS[3])
        assert reply.usage.prompt_tokens_details.cached_tokens == 16
        assert reply.choices[0].text == tokenizer.decode(expected[3])

    def test_a_spawned_worker_runs_our_operators_and_tunes_no_more(self, server):
        (before,) = server.workers()
        ran = server.traced(lambda: server.complete(PROMPTS[0], temperature=0.7, max_tokens=2))
        assert ran >= {
            *("embedding", "rms_norm", "add_rms_norm", "linear", "rotary_embedding"),
            *("reshape_and_cache_flash", "flash_attn_varlen_func", "flash_attn_with_kvcache"),
            *("silu_and_mul", "top_k_top_p_sampling_from_logits"),
        }
        assert before["pid"] != server.pid
        assert before["tunings"] > 0
        assert server.workers() == [before]

    def test_the_log_names_our_layers_once(self, server):
        (line,) = re.findall(r"On infini-ops.*", server.log.read_text())
        assert "attention (30)" in line
        assert "linear (120)" in line
        assert line.endswith("Left to vLLM: none.")

    def test_a_seed_fixes_the_tokens_in_any_batch(self, server):
        def draw(seed):
            return server.tokens(f"Well. {STORY}", temperature=1.5, top_p=0.95, seed=seed)

        alone = draw(1)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            other, same, *unseeded = pool.map(draw, (2, 1, None, None))
        assert same == alone
        assert len({*map(tuple, (alone, other, *unseeded))}) == 4

    @pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
    def test_the_tightest_limits_are_greedy(self, server, expected, limit):
        assert server.tokens(PROMPTS[0], limit, temperature=2, max_tokens=4) == expected[0][:4]

    def test_a_repetition_penalty_is_transformers(self, server, model, tokenizer):
        prompt = tokenizer.encode("one two one two one two one")
        wanted = greedy(model, prompt, repetition_penalty=2.0)
        assert server.tokens(prompt, {"repetition_penalty": 2.0}) == wanted
        assert wanted != greedy(model, prompt)

    def test_structured_output(self, server):
        choices = {"structured_outputs": {"choice": ["purple", "orange"]}}
        assert server.complete(PROMPTS[0], extra_body=choices).choices[0].text in (
            "purple",
            "orange",
        )


def save_with_even_heads(folder, model, tokenizer):
    """Two ranks cannot share 9 heads over 3. A fourth group of zeros changes no result."""
    state = model.state_dict()
    for name, weight in state.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            state[name] = functional.pad(weight, (0, 0, 0, len(weight) // 3))
        elif name.endswith("o_proj.weight"):
            state[name] = functional.pad(weight, (0, len(weight) // 3))
    del state["lm_head.weight"]
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    type(model.config).from_dict(model.config.to_dict() | heads).save_pretrained(folder)
    save_file(
        {name: weight.bfloat16() for name, weight in state.items()}, folder / "model.safetensors"
    )
    tokenizer.save_pretrained(folder)


def test_two_ranks_get_transformers_tokens_and_agree(tmp_path, model, tokenizer, expected):
    save_with_even_heads(tmp_path, model, tokenizer)
    with serving(tmp_path, tmp_path, "--tensor-parallel-size=2") as server:
        assert server.tokens_at_once(PROMPTS) == expected
        first, second = server.workers()
    assert first["pid"] != second["pid"]
    assert min(first["tunings"], second["tunings"]) > 0
    assert first["choices"] == second["choices"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["pipeline", "data"])
def test_other_parallelism_gets_transformers_tokens(tmp_path, expected, kind):
    with serving(tmp_path, NAME, f"--{kind}-parallel-size=2") as server:
        assert server.tokens_at_once(PROMPTS) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "format", "options"),
    [("qwen3_moe", "int4", []), ("deepseek_v3", "fp8", ["--enable-expert-parallel"])],
    ids=["int4", "fp8"],
)
def test_two_ranks_share_quantized_weights(tmp_path, family, format, options):
    model, prompts = save_quantized(tmp_path, family, format), [[*range(5, 30)], [7, 9]]
    with serving(tmp_path, tmp_path, "-tp=2", "--skip-tokenizer-init", *options) as server:
        assert server.tokens_at_once(prompts) == [greedy(model, prompt) for prompt in prompts]
