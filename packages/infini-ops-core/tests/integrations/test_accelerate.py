"""`accelerate`, held to the same transformers model without it."""

import copy

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES
from support.models import FAMILIES, relative_error, small_model, transformers

PROMPTS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def untuned(tuning_path, monkeypatch):
    monkeypatch.setenv("INFINI_OPS_TUNING", "off")


def logits_of(model, mask, **options):
    options |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    prompts, mask = PROMPTS.to(model.device), mask.to(model.device)
    return torch.stack(model.generate(prompts, attention_mask=mask, **options).logits)


def operators_in(work):
    with ops.profile() as profile:
        work()
    return {name.removeprefix("infini::") for name in profile.counts if "::" in name}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 4])
def test_generate_gives_the_same_logits(device, family, cache, padding):
    model, mask = small_model(family, device), torch.ones_like(PROMPTS)
    mask[0, :padding] = 0
    options = {"cache_implementation": cache, "disable_compile": True}
    expected = logits_of(model, mask, **options)
    assert list(ops.accelerate(model).left) == ["model.embed_tokens"]
    assert_close(logits_of(model, mask, **options), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_bf16_is_as_close_to_fp32_as_the_model_was(device, family):
    model, prompts = small_model(family, device, torch.bfloat16), PROMPTS.to(device)
    exact, before = copy.deepcopy(model).float()(prompts).logits, model(prompts).logits
    ops.accelerate(model)
    assert relative_error(model(prompts).logits, exact) < 1.25 * relative_error(before, exact)


def test_it_runs_our_operators_until_it_is_undone():
    model, mask = small_model("qwen3"), torch.ones_like(PROMPTS)
    state, expected = model.state_dict(), logits_of(model, mask)
    done = ops.accelerate(model)
    attentions = {"scaled_dot_product_attention", "flash_attn_with_kvcache"}
    ours = {"linear", "rms_norm", "swiglu", "rotary_embedding", *attentions}
    assert operators_in(lambda: logits_of(model, mask)) == ours
    assert "Swapped model.layers.0.self_attn.q_proj and 14 more: linear" in str(done)
    pointers = [{name: t.data_ptr() for name, t in s.items()} for s in (state, model.state_dict())]
    assert pointers[0] == pointers[1]

    again = ops.accelerate(model)
    assert again.swapped == {}
    again.undo()
    done.undo()
    done.undo()
    assert (model.config._attn_implementation, done.swapped) == ("sdpa", {})
    assert (
        operators_in(lambda: assert_close(logits_of(model, mask), expected, atol=0, rtol=0))
        == set()
    )


@torch.no_grad()
def test_a_copy_and_a_saved_model_stand_alone(tmp_path):
    model = small_model("llama")
    expected = model(PROMPTS).logits
    ops.accelerate(model)
    twin = copy.deepcopy(model)
    model.save_pretrained(tmp_path)
    model.lm_head.weight.zero_()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
    for other in (twin, loaded):
        assert_close(other(PROMPTS).logits, expected, atol=1e-4, rtol=1e-4)


def test_training_and_autocast_run_the_models_own_code():
    def results(model):
        model(PROMPTS, labels=PROMPTS).loss.backward()
        with torch.no_grad(), torch.autocast("cpu"):
            return [p.grad for p in model.parameters()], model(PROMPTS).logits

    model = small_model("mistral")
    expected = results(copy.deepcopy(model))
    ops.accelerate(model)
    assert_close(results(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "name"), [("llama", "q_proj"), ("qwen3", "k_norm")])
@torch.no_grad()
def test_what_a_hook_keeps_is_not_turned(family, name):
    model, kept = small_model(family), []
    hooked = model.model.layers[0].self_attn.get_submodule(name)
    hooked.register_forward_hook(lambda module, inputs, output: kept.append(output))
    model(PROMPTS)
    ops.accelerate(model)
    model(PROMPTS)
    assert_close(kept[1], kept[0])


@torch.no_grad()
def test_what_it_cannot_swap_is_left_with_a_reason():
    model = small_model("llama", hidden_act="gelu", attn_implementation="eager")
    model.lm_head.forward = model.lm_head.forward
    expected = model(PROMPTS, output_attentions=True)
    left = ops.accelerate(model).left
    assert "not SiLU" in left["model.layers.1.mlp"]
    assert "replaced already" in left["lm_head"]
    assert "`eager`" in left["attention"]
    actual = model(PROMPTS, output_attentions=True)
    assert_close(actual.attentions, expected.attentions, atol=1e-4, rtol=1e-4)


def test_a_quantized_linear_is_left():
    model = small_model("llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.char(), requires_grad=False)
    assert "quantized" in ops.accelerate(model).left["lm_head"]


@pytest.mark.exhaustive
@torch.no_grad()
def test_it_compiles_whole():
    model = small_model("qwen3")
    expected = model(PROMPTS).logits
    ops.accelerate(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(PROMPTS).logits, expected, atol=1e-4, rtol=1e-4)


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="takes a transformers model, not Linear"):
        ops.accelerate(torch.nn.Linear(2, 2))
    other = torch.nn.Module()
    other.config = transformers.GPT2Config()
    with pytest.raises(ValueError, match="qwen3, not `gpt2`"):
        ops.accelerate(other)
