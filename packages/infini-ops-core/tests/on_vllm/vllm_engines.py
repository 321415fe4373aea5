"""Small models in an engine within the test's process, beside transformers."""

import contextlib
import copy
import gc
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

import infini.ops as ops
from infini.ops._integrations.vllm.worker import InfiniWorker
from infini.ops._registry.registry import REGISTRY
from infini.ops.tuning._manager import misses

DEVICE = current_platform.device_type
# In fp32 a GPU would run none of its kernels for attention or experts.
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
_TOKENS = torch.randint(3, 200, (200,), generator=torch.Generator().manual_seed(0)).tolist()
# The first is longer than a step. The last comes once a place is free, and begins as the first did.
PROMPTS = [_TOKENS[:45], _TOKENS[50:51], _TOKENS[60:67], _TOKENS[:35] + _TOKENS[70:75]]
SIZES = {"max_model_len": 128, "max_num_seqs": 3, "max_num_batched_tokens": 16}


def rehearse_everything(worker, has_cache):
    worker.model_runner.rehearse(worker.scheduler_config.max_num_batched_tokens, has_cache)


# A CPU then tunes all that an accelerator does, so that `all_tuned` shows any gap.
REHEARSAL = rehearse_everything if DEVICE == "cpu" else InfiniWorker._rehearse


@contextlib.contextmanager
def engine(folder, **options):
    options = {
        **SIZES,
        "dtype": DTYPE,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 1 << 22,
        "logprobs_mode": "raw_logits",
        "max_logprobs": -1,
    } | options
    with (
        mock.patch.dict("os.environ", VLLM_ENABLE_V1_MULTIPROCESSING="0"),
        # That process would spend 10 s on imports for each kind of model.
        mock.patch.object(registry, "_run_in_subprocess", lambda work: work()),
        mock.patch.object(gc, "collect"),
        mock.patch.object(InfiniWorker, "_rehearse", REHEARSAL),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(cleanup_dist_env_and_memory)  # A start that fails leaves its groups.
        llm = LLM(str(folder), **options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def generate(llm, prompts=PROMPTS, **sampling):
    settings = SamplingParams(**{"temperature": 0, "max_tokens": 8, "detokenize": False} | sampling)
    return llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)


@contextlib.contextmanager
def all_tuned():
    """Start-up has tuned each call that has a choice, and none is tuned now."""
    misses.clear()
    before = ops.tuning.stats().tunings
    yield
    assert ops.tuning.stats().tunings == before
    untuned = [key[1:] for key in misses if REGISTRY.find_platform(DEVICE).is_offered(key.operator)]
    assert not untuned, untuned


def logits_in(results):
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])


def served(llm):
    """Each prompt's tokens, all their logits, and the operators that ran outside graphs."""
    with ops.profile() as profile, all_tuned():
        results = generate(llm, logprobs=-1)
    assert results[-1].num_cached_tokens == 32
    operators = {name.removeprefix("infini::") for name in profile.counts}
    return [list(result.outputs[0].token_ids) for result in results], logits_in(results), operators


@torch.no_grad()
def logits_of(model, tokens, cache=lambda: None, prompts=PROMPTS):
    rows = [
        model(torch.tensor([prompt + new[:-1]]), past_key_values=cache()).logits[0, -len(new) :]
        for prompt, new in zip(prompts, tokens, strict=True)
    ]
    return torch.cat(rows).float()


def errors(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


def assert_matches(model, tokens, logits, prompts=PROMPTS):
    """In fp32, transformers' greedy tokens. In bf16, within twice its own distance from fp32."""
    expected = logits_of(model, tokens, prompts=prompts)
    ours = errors(logits, expected)
    if DTYPE is torch.float32:
        assert ours.max() < 1e-4
        assert expected.argmax(1).tolist() == [token for new in tokens for token in new]
        return
    theirs = errors(logits_of(copy.deepcopy(model).to(DTYPE), tokens, prompts=prompts), expected)
    print(f"Errors: ours {ours.median():.4f} to {ours.max():.4f}", end=", ")
    print(f"transformers' {theirs.median():.4f} to {theirs.max():.4f}")
    assert ours.median() < 2 * theirs.median()
    # Rounding changes a route now and then.
    is_routed = any("experts" in name for name, _ in model.named_parameters())
    assert ours.quantile(0.75 if is_routed else 1.0) < 2 * theirs.max()
