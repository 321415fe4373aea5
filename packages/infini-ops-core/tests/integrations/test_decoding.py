"""`generate` from a recorded step, held to the same model without it."""

import copy
import threading
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import infini.ops as ops
from infini.ops._integrations.transformers.decoding import Decoder
from support import DEVICES
from support.every_model import build
from support.models import PROMPTS, generated, operators_in, small_model, transformers

pytestmark = pytest.mark.usefixtures("untuned")
each_device = pytest.mark.parametrize("device", DEVICES)


def pair(family="qwen2", device="cpu", **settings):
    """An accelerated model, its report, and a plain one."""
    plain = small_model(family, device, **settings)
    model = copy.deepcopy(plain)
    return model, ops.accelerate(model), plain


def assert_same(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)


@pytest.fixture
def passes(monkeypatch):
    """A count of the passes through any model's Python."""
    calls, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *a: calls.append(1) or embed(*a))
    return calls


@each_device
def test_a_step_is_reused_across_calls_and_prompt_lengths(passes, device):
    model, done, plain = pair(device=device)
    generated(model)
    for length, padding in ((9, 4), (2, 1), (5, 2), (8, 0), (1, 0)):
        expected = generated(plain, PROMPTS[:, :length], padding)
        passes.clear()
        assert_same(generated(model, PROMPTS[:, :length], padding), expected)
        assert len(passes) == 1
    assert "decoding" in done.swapped


@each_device
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3"])
def test_the_step_of_one_sequence_is_fused(device, family):
    model, _, plain = pair(family, device, dtype=torch.bfloat16)
    ours, theirs = (generated(m, PROMPTS[:1], 0, 3).logits[1] for m in (model, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    (step,) = model.generate._shelf.steps
    names = [node.function.__name__ for node in step._replay._program.nodes]
    assert [names.count(name) for name in ("fused_rotary", "gated_linear")] == [2, 2]
    assert not {"swiglu", "gelu", "silu_and_mul", "reshape_and_cache_flash"} & {*names}
    if family == "qwen3":
        layer = "qkv_linear fused_rotary flash_attn_with_kvcache fused_linear gated_linear"
        assert names[-7:] == [*layer.split(), "fused_linear", "fused_linear"]


@each_device
@pytest.mark.parametrize(
    ("family", "router"),
    [
        ("qwen3_moe", "topk_softmax"),
        ("gpt_oss", "topk_softmax"),
        ("deepseek_v3", "topk_sigmoid"),
        ("qwen2_moe", "topk_softmax"),
    ],
)
def test_routers_and_experts_are_in_the_step(device, family, router):
    plain, _ = build(family, transformers.AutoModelForCausalLM, generated)
    model = copy.deepcopy(plain.to(device))
    ops.accelerate(model)
    assert_same(generated(model), generated(plain))
    generated(model.bfloat16())
    nodes = model.generate._shelf.steps[-1]._replay._program.nodes
    names = [node.function.__name__ for node in nodes]
    assert names.count(router) == names.count("fused_experts") > 0
    assert "_to_copy.default" not in names[names.index(router) : names.index("fused_experts")]
    assert "cast" in names


@each_device
def test_llama_4_reads_only_the_experts_that_it_chose(device):
    plain, _ = build("llama4_text", transformers.AutoModelForCausalLM, generated)
    model, results = copy.deepcopy(plain.to(device)), []
    done = ops.accelerate(model)
    assert "fused_experts" in operators_in(lambda: results.append(generated(model)))
    assert_same(*results, generated(plain))
    assert "decoding" in done.swapped


@each_device
def test_the_cache_grows(passes, device):
    model, done, plain = pair(device=device)
    assert_same(generated(model, count=530), generated(plain, count=530))
    assert len(passes) < 540
    assert [step.cache.capacity for step in model.generate._shelf.steps] == [1024]
    assert "decoding" in done.swapped


@each_device
def test_sampling_stopping_streamers_and_processors_keep_their_meaning(device):
    def run(model):
        events = []

        class Streamer:
            def put(self, tokens):
                events.append(("put", tokens.tolist()))

            def end(self):
                events.append("end")

        def stop(tokens, scores, **_):
            events.append(("stop", tokens.tolist()))
            return (tokens[:, 9:] % 7 == 0).any(1)

        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 20, "temperature": 0.8, "repetition_penalty": 1.3}
        options |= {"min_new_tokens": 4}
        result = generated(
            model,
            count=60,
            streamer=Streamer(),
            stopping_criteria=[stop],
            eos_token_id=5,
            **options,
        )
        return result, events, float(torch.rand((), device=device))

    model, done, plain = pair(device=device)
    expected, *rest = run(plain)
    assert 12 < expected.sequences.shape[1] < 69
    for _ in range(2):
        actual, *others = run(model)
        assert_same(actual, expected)
        assert others == rest
    assert "decoding" in done.swapped


@each_device
@pytest.mark.parametrize("is_static", [False, True])
def test_a_given_cache_ends_as_it_would_have(device, is_static):
    def converse(model):
        cache = transformers.DynamicCache(config=model.config)
        if is_static:
            cache = transformers.StaticCache(model.config, max_cache_len=40)
        keyword = "cache" if "cache" in generated(model, count=1) else "past_key_values"
        options = {keyword: cache, "disable_compile": model is plain}
        first = model.generate(PROMPTS.to(device), max_new_tokens=7, **options)
        return generated(model, torch.cat([first.cpu(), PROMPTS], 1), 0, **options), cache

    model, done, plain = pair(device=device)
    (ours, our_cache), (theirs, their_cache) = converse(model), converse(plain)
    assert_same(ours, theirs)
    assert "decoding" in done.swapped
    assert our_cache.get_seq_length() == their_cache.get_seq_length()
    for our_layer, their_layer in zip(our_cache.layers, their_cache.layers, strict=True):
        assert_close(our_layer.values, their_layer.values, atol=1e-4, rtol=1e-4)


@each_device
def test_it_follows_changes_to_the_model(passes, device):
    model, done, plain = pair("llama", device)
    with torch.inference_mode():
        generated(model)
    other = small_model("llama", device).state_dict()
    changes = (
        (lambda m: m.load_state_dict(other), 1),  # In place, so the same step serves.
        (lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.flip(0)), 3),
        (lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0), 3),
        (lambda m: setattr(m.model.norm, "variance_epsilon", 0.5), 3),
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.ReLU()), 3),
    )
    for change, count in changes:
        change(model), change(plain)
        expected = generated(plain)
        passes.clear()
        assert_same(generated(model), expected)
        assert (len(passes), "decoding" in done.swapped) == (count, True)


class Peeking(torch.nn.Module):
    def forward(self, x):
        return x * x.abs().max().item()


class Counting(torch.nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


class Accumulating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(()))

    def forward(self, x):
        return x * self.total.add_(1)


def append(kind):
    def change(model):
        model.model.norm = torch.nn.Sequential(model.model.norm, kind().to(model.device))

    return change


@each_device
@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda m: m.model.norm.register_forward_hook(lambda *a: a[2] * 2), {}, "has a hook"),
        (append(Peeking), {}, "reads a tensor on the host"),
        (append(Counting), {}, "changes the model's own state"),
        (append(Accumulating), {}, "changes the model's own state"),
        (lambda m: None, {"num_beams": 2}, "only greedy search and sampling"),
        (lambda m: None, {"use_cache": False}, "keeps no `Cache`"),
        (lambda m: None, {"disable_compile": True}, "`disable_compile`"),
        (lambda m: None, {"output_hidden_states": True}, "hidden states"),
    ],
)
def test_what_cannot_be_recorded_runs_eagerly_and_says_why(device, change, options, reason):
    model, done, plain = pair(device=device)
    change(model), change(plain)
    for _ in range(2):
        assert_same(generated(model, **options), generated(plain, **options))
        assert reason in done.left["decoding"]
        assert "decoding" not in done.swapped


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [None, "int8"])
@pytest.mark.parametrize(
    ("changed", "weight", "is_recorded"), [(1, 1, True), (2, 1, False), (1, 30, False)]
)
def test_a_step_may_differ_only_by_a_few_routes(device, scheme, changed, weight, is_recorded):
    """The model's own step changes that many of a token's two routes, and the other's weight."""
    model = small_model("mixtral", device, num_local_experts=8, num_experts_per_tok=2)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data *= 30
    done, own_step = ops.accelerate(model, quantize=scheme), Decoder._own_step

    class Rerouting(TorchDispatchMode):
        def __torch_dispatch__(self, overload, _, args=(), keywords=None):
            if overload._schema.name.endswith("_experts"):
                shares, ids = args[3].clone(), args[4].clone()
                unused = torch.ones(len(ids), 8, device=device).scatter(1, ids.long(), 0)
                ids[0, :changed] = unused[0].topk(changed).indices
                if changed == 2:
                    ids[1:] = unused[1:].topk(2).indices
                shares[1:] *= weight
                args = (*args[:3], shares, ids, *args[5:])
            return overload(*args, **(keywords or {}))

    def rerouted(decoder):
        with Rerouting():
            return own_step(decoder)

    with mock.patch.object(Decoder, "_own_step", rerouted):
        generated(model, count=3)
    assert ("decoding" in done.swapped) is is_recorded
    assert is_recorded or "other logits" in done.left["decoding"]


def test_a_window_that_only_the_cache_keeps_is_found_before_it_matters():
    model, done, plain = pair("llama", sliding_window=12)  # Llama's mask has no window.
    assert_same(generated(model, count=9), generated(plain, count=9))
    assert "only its cache keeps" in done.left["decoding"]


@each_device
def test_it_ends_at_any_of_its_end_tokens_once_it_may(device):
    model, _, plain = pair(device=device)
    ends = generated(plain, count=8).sequences[:, (10, 14)].flatten().tolist()
    for least in (0, 4):
        options = {"count": 30, "eos_token_id": ends, "min_new_tokens": least}
        expected = generated(plain, **options)
        assert expected.sequences.shape[1] < 39 or least
        assert_same(generated(model, **options), expected)


@each_device
def test_no_step_is_launched_past_the_last_position(device):
    plain = small_model("gpt2", device, max_position_embeddings=14)
    model = copy.deepcopy(plain)
    done, stop = ops.accelerate(model), [lambda tokens, *_, **__: tokens.shape[1] == 15]
    options = {"padding": 0, "count": 50, "stopping_criteria": stop}
    assert_same(generated(model, **options), generated(plain, **options))
    assert "decoding" in done.swapped


@each_device
def test_threads_share_no_step(device):
    model, _, plain = pair(device=device)
    prompts, results = [PROMPTS + i for i in range(3)], {}
    generated(model)

    def run(index):
        results[index] = generated(model, prompts[index] % 200, count=30)

    threads = [threading.Thread(target=run, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index in range(3):
        assert_same(results[index], generated(plain, prompts[index] % 200, count=30))


@each_device
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_has_one_step_for_sources_of_several_lengths(device, family):
    plain, _ = build(family, transformers.AutoModelForSeq2SeqLM, generated)
    model = copy.deepcopy(plain.to(device))
    done = ops.accelerate(model)
    for length in (9, 6, 7):
        options = {"prompts": PROMPTS[:, :length], "min_new_tokens": 5, "num_beams": 1}
        assert_same(generated(model, **options), generated(plain, **options))
    assert (done.left.get("decoding"), len(model.generate._shelf.steps)) == (None, 1)


@each_device
def test_a_vision_language_model(device):
    text = small_model("llama").config
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    vision = transformers.CLIPVisionConfig(
        **sizes, num_attention_heads=1, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=2)
    plain = transformers.LlavaForConditionalGeneration(config).to(device).eval()
    model, prompts = copy.deepcopy(plain), PROMPTS.index_fill(1, torch.arange(4, 8), 2)
    done = ops.accelerate(model)
    for _ in range(2):
        images = {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}
        assert_same(generated(model, prompts, **images), generated(plain, prompts, **images))
    assert "decoding" in done.swapped
    assert any("vision" in name and role == "attention" for name, role in done.swapped.items())


@each_device
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generate_batch_runs_on_our_attention(device, family):
    model, _, plain = pair(family, device)
    prompts, results = [[5, 6, 7], PROMPTS[0].tolist(), list(range(3, 50))], {}
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)

    def run():
        results.update(model.generate_batch(prompts, config, continuous_batching_config=batching))

    assert "flash_attn_varlen_func" in operators_in(run)
    assert sorted(result.prompt_ids + result.generated_tokens for result in results.values()) == (
        sorted(generated(plain, torch.tensor([p]), 0, 6).sequences[0].tolist() for p in prompts)
    )
