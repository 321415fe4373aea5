"""Sinks, latent attention and fp8 caches through `accelerate`."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES
from support.every_model import build
from support.models import PROMPTS, generated, operators_in, relative_error, transformers

pytestmark = pytest.mark.usefixtures("untuned")
FP8 = torch.float8_e4m3fn
each_device = pytest.mark.parametrize("device", DEVICES)


def pair(family, device="cpu", **options):
    plain, _ = build(family, transformers.AutoModelForCausalLM, generated)
    model = copy.deepcopy(plain.to(device))
    return model, ops.accelerate(model, **options), plain


def assert_same(model, plain, **options):
    ours, theirs = (generated(each, **options) for each in (model, plain))
    assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)


def calls_in_step(model, operator):
    nodes = model.generate._shelf.steps[-1]._replay._program.nodes
    return [node.arguments for node in nodes if node.function is operator]


@each_device
def test_sinks_reach_our_attention(device):
    model, _, plain = pair("gpt_oss", device)
    for each in (model, plain):
        for layer in each.model.layers:
            layer.self_attn.sinks.data.copy_(torch.tensor([-3, 0, 1, 4]))
    assert "flash_attn_varlen_func" in operators_in(lambda: assert_same(model, plain))
    calls = calls_in_step(model, ops.flash_attn_with_kvcache)
    assert [call["sinks"] is not None for call in calls] == [True] * len(model.model.layers)


@each_device
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_latents_are_read_where_they_lie(device, family):
    model, done, plain = pair(family, device)
    assert_same(model, plain)
    assert_same(model, plain, num_beams=2)
    assert done.swapped["model.layers.0.self_attn.expand_kv"] == "latent attention"
    cache = model.generate._shelf.steps[-1].cache
    calls = calls_in_step(model, ops.flash_attn_with_kvcache)
    for call, tensor in zip(calls, cache.tensors, strict=True):
        keys, values = call["k_cache"], call["v_cache"]
        assert (keys.shape[2:], values.shape[2:]) == ((1, 32 + 8), (1, 32))
        assert keys.buffer.storage() is values.buffer.storage() is tensor.untyped_storage()
    assert len(calls_in_step(model, ops.cat)) >= len(calls)


@each_device
@pytest.mark.parametrize("family", ["deepseek_v2", "llama4_text"])
def test_complex_angles_reach_our_rotary_embedding(device, family):
    model, _, plain = pair(family, device)
    assert "fused_rotary" in operators_in(lambda: assert_same(model, plain))


def test_a_hook_on_the_projection_of_the_latents_is_obeyed():
    model, _, plain = pair("deepseek_v3")
    for each in (model, plain):
        each.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *a: a[2] * 3)
    assert_same(model, plain)


def followed(model, tokens, prompt=9, **options):
    """Its logits when it is made to generate those tokens."""

    def force(so_far, scores):
        return scores.scatter(1, tokens[:, so_far.shape[1], None], torch.inf)

    count = tokens.shape[1] - prompt
    return generated(model, tokens[:, :prompt], 4, count, logits_processor=[force], **options)


@each_device
@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gpt_neox", "gptj"]
)
def test_an_fp8_cache(device, family, monkeypatch):
    model, done, plain = pair(family, device, kv_cache_dtype="fp8")
    tokens = torch.cat([PROMPTS, PROMPTS.flip(1)], 1).to(device)
    followed(model, tokens)
    ours, exact = (followed(each, tokens) for each in (model, plain))
    update = transformers.Cache.update

    def update_and_round(cache, keys, *rest, **keywords):
        states = update(cache, keys, *rest, **keywords)
        return states if keys.shape[2] > 1 else [(16 * t).to(FP8).float() / 16 for t in states]

    monkeypatch.setattr(transformers.Cache, "update", update_and_round)
    theirs = followed(plain, tokens)
    assert done.swapped["decoding"].endswith("on an fp8 cache")
    assert {t.dtype for t in model.generate._shelf.steps[-1].cache.tensors} == {FP8}
    wanted = torch.stack(theirs.logits)
    error, effect = (relative_error(torch.stack(side.logits), wanted) for side in (ours, exact))
    assert error < effect / 10
    handed_back = (result.past_key_values.layers[-1].keys[1] for result in (ours, theirs))
    assert relative_error(*handed_back) < 1 / 16  # The most that an element is rounded by.
    if family != "gptj":  # Its own attention gets the cache in its dtype.
        calls = calls_in_step(model, ops.flash_attn_with_kvcache)
        assert {call["k_cache"].dtype for call in calls} == {FP8}


def test_an_fp8_cache_takes_its_scales_from_each_prompt():
    model, _, plain = pair("llama", kv_cache_dtype="fp8")
    generated(model)
    for each in (model, plain):
        for layer in each.model.layers:
            layer.self_attn.v_proj.weight.data *= 1e5
    model = pickle.loads(pickle.dumps(model))
    ours, theirs = (followed(each, PROMPTS, 5).logits for each in (model, plain))
    assert 1e-5 < relative_error(torch.stack(ours), torch.stack(theirs)) < 1 / 16


def test_another_cache_dtype_is_refused():
    with pytest.raises(ValueError, match="`kv_cache_dtype` must be one of"):
        ops.accelerate(torch.nn.Linear(2, 2), kv_cache_dtype="int8")
