"""`accelerate`, held to the same transformers model without it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES, run_python
from support.models import (
    FAMILIES,
    PROMPTS,
    generated,
    operators_in,
    relative_error,
    small_model,
    transformers,
)

pytestmark = pytest.mark.usefixtures("untuned")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 4])
def test_generate_gives_the_same_logits(device, family, cache, padding):
    model, options = small_model(family, device), {"cache_implementation": cache}
    expected = generated(model, PROMPTS, padding, **options, disable_compile=True).logits
    assert list(ops.accelerate(model).left) == ["model.embed_tokens"]
    for is_eager in (True, False):
        actual = generated(model, PROMPTS, padding, **options, disable_compile=is_eager)
        assert_close(actual.logits, expected, **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right", "middle"])
@torch.no_grad()
def test_padding_windows_and_softcap_reach_our_attention(device, family, side):
    capped = {"attn_logit_softcapping": 1.0, "sliding_window": 6} if family == "gemma2" else {}
    model, mask = small_model(family, device, torch.float16, **capped), torch.ones_like(PROMPTS)
    mask[0, {"left": slice(4), "right": slice(5, 9), "middle": slice(3, 6)}[side]] = 0
    inputs, wide = (PROMPTS.to(device), mask.to(device)), copy.deepcopy(model).float()
    if capped and side != "left" and model.config._attn_implementation == "sdpa":
        pytest.skip("this transformers drops the cap itself")
    wide.set_attn_implementation("eager")
    ops.accelerate(model)
    results = []
    ran = operators_in(lambda: results.append(model(*inputs).logits))
    kept = inputs[1].bool()
    assert relative_error(results[0][kept], wide(*inputs).logits[kept]) < 5e-3
    if side == "left" and (capped or device != "cpu"):
        assert "flash_attn_varlen_func" in ran
    elif not capped:
        assert "scaled_dot_product_attention" in ran


@torch.inference_mode()
def test_a_mask_that_is_changed_in_place_is_read_again():
    model, mask = small_model("llama"), torch.ones(2, 1, 1, 10, dtype=torch.bool)
    plain = copy.deepcopy(model)
    ops.accelerate(model)

    def last(model):
        name, cache = list(model(PROMPTS).items())[1]
        return model(PROMPTS[:, :1], mask, **{name: cache}).logits

    for hidden in (0, 5):
        mask[0, ..., hidden] = False
        assert_close(last(model), last(plain), **CLOSE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_bf16_is_as_close_to_fp32_as_the_model_was(device, family):
    model, prompts = small_model(family, device, torch.bfloat16), PROMPTS.to(device)
    exact, before = copy.deepcopy(model).float()(prompts).logits, model(prompts).logits
    ops.accelerate(model)
    assert relative_error(model(prompts).logits, exact) < 1.25 * relative_error(before, exact)


def test_it_runs_our_operators_until_it_is_undone():
    model = small_model("qwen3")
    state, expected = model.state_dict(), generated(model).logits
    attributes = [set(vars(module)) for module in model.modules()]
    done = ops.accelerate(model)
    attentions = {"scaled_dot_product_attention", "flash_attn_with_kvcache"}
    ours = {"linear", "rms_norm", "swiglu", "fused_rotary", *attentions}
    assert operators_in(lambda: generated(model, disable_compile=True)) == ours
    assert "Swapped model.layers.0.self_attn.q_proj and 14 more: linear" in str(done)
    pointers = [{name: t.data_ptr() for name, t in s.items()} for s in (state, model.state_dict())]
    assert pointers[0] == pointers[1]

    again = ops.accelerate(model)
    assert again.swapped == {}
    again.undo()
    done.undo()
    done.undo()
    assert ([set(vars(module)) for module in model.modules()], done.swapped) == (attributes, {})
    assert not operators_in(lambda: assert_close(generated(model).logits, expected, atol=0, rtol=0))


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
        assert_close(other(PROMPTS).logits, expected, **CLOSE)


def test_training_and_autocast_run_the_models_own_code():
    def results(model):
        model(PROMPTS, labels=PROMPTS).loss.backward()
        with torch.no_grad(), torch.autocast("cpu"):
            return [p.grad for p in model.parameters()], model(PROMPTS).logits

    model = small_model("mistral")
    expected = results(copy.deepcopy(model))
    ops.accelerate(model)
    assert_close(results(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.k_norm", "mlp.act_fn"])
def test_hooks_are_called_and_what_they_keep_stays(name, is_global):
    model, kept = small_model("qwen3"), []
    hooked = model.model.layers[0].get_submodule(name)

    def hook(module, inputs, output):
        kept.extend([(*inputs, output)] * (module is hooked))

    register = nn.modules.module.register_module_forward_hook
    with (register if is_global else hooked.register_forward_hook)(hook):
        generated(model)
        ops.accelerate(model)
        generated(model)
    assert len(kept) == 10
    assert_close(kept[5:], kept[:5], **CLOSE)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.act_fn.register_forward_pre_hook(lambda _, given: (-given[0],)),
        lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()),
        lambda layer: setattr(layer.mlp.act_fn, "forward", torch.tanh),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
        lambda layer: nn.utils.parametrize.register_parametrization(
            layer.mlp.up_proj, "weight", nn.Tanh()
        ),
    ],
)
@torch.no_grad()
def test_a_later_change_is_obeyed(change):
    model = small_model("llama")
    plain = copy.deepcopy(model)
    ops.accelerate(model)
    change(model.model.layers[0]), change(plain.model.layers[0])
    assert_close(model(PROMPTS).logits, plain(PROMPTS).logits, **CLOSE)


class Rounded(torch.Tensor):
    """As torchao's weights are, it is something else to `linear` than its memory holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            input, weight, *rest = args
            return function(input, weight.as_subclass(torch.Tensor).round(decimals=2), *rest)
        return super().__torch_function__(function, types, args, kwargs)


def round_weights(model):
    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.as_subclass(Rounded), requires_grad=False)


def quantize_with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


@pytest.mark.parametrize("quantize", [round_weights, quantize_with_torchao])
def test_quantizing_it_afterwards(quantize):
    model = small_model("llama")
    plain = copy.deepcopy(model)
    done = ops.accelerate(model)
    generated(model)
    quantize(model), quantize(plain)
    assert_close(generated(model).logits, generated(plain).logits, **CLOSE)
    assert "subclassed tensor" in done.left["decoding"]


@torch.no_grad()
def test_a_replica_has_its_own_weights():
    layer, input = nn.Linear(8, 8), torch.randn(2, 8)
    ops.accelerate(layer)
    replica = layer._replicate_for_data_parallel()  # As `DataParallel` goes on from there.
    replica.weight, replica.bias = torch.eye(8), torch.zeros(8)
    assert operators_in(lambda: assert_close(replica(input), input)) == {"linear"}


def test_a_pickle_opens_in_another_process(tmp_path):
    model = small_model("qwen3")
    ops.accelerate(model)
    torch.save((model, PROMPTS, generated(model, padding=0).sequences), tmp_path / "model.pt")
    script = """
import sys, torch
model, prompts, expected = torch.load(sys.argv[1], weights_only=False)
print(model.generate(prompts, max_new_tokens=5).equal(expected), len(model.generate._shelf.steps))
"""
    assert run_python(script, tmp_path / "model.pt").stdout.split() == ["True", "1"]


@pytest.mark.parametrize("device", DEVICES)
def test_deleting_a_model_frees_it_at_once(device):
    generated(small_model("llama", device))  # transformers imports more, and leaves cycles.
    model = small_model("llama", device)
    gc.collect()
    gc.disable()
    try:
        done = ops.accelerate(model)
        generated(model)
        cache = model.generate._shelf.steps[0].cache.tensors[0]
        held = [weakref.ref(tensor.untyped_storage()) for tensor in (*model.parameters(), cache)]
        del model, cache
        assert ([storage for storage in held if storage()], "decoding" in done.swapped) == (
            [],
            True,
        )
    finally:
        gc.enable()
    done.undo()


def test_a_method_outlives_its_model():
    model = small_model("llama")
    expected = model.generate(PROMPTS, max_new_tokens=4)
    ops.accelerate(model)
    assert copy.deepcopy(model).generate(PROMPTS, max_new_tokens=4).equal(expected)


def test_another_model_on_the_same_config_is_not_changed():
    model = small_model("llama")
    other = type(model)(model.config).eval()
    ops.accelerate(model)
    assert (model.config._attn_implementation, operators_in(lambda: generated(other))) == (
        "sdpa",
        set(),
    )


@torch.no_grad()
def test_what_it_cannot_swap_is_left_with_a_reason():
    model = small_model("llama", hidden_act="relu2", attn_implementation="eager")
    model.lm_head.forward = model.lm_head.forward
    expected = model(PROMPTS, output_attentions=True)
    left = ops.accelerate(model).left
    assert "not SiLU" in left["model.layers.1.mlp"]
    assert "replaced already" in left["lm_head"]
    assert "`eager`" in left["attention"]
    actual = model(PROMPTS, output_attentions=True)
    assert_close(actual.attentions, expected.attentions, **CLOSE)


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
    assert_close(compiled(PROMPTS).logits, expected, **CLOSE)


class OddNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


@torch.no_grad()
def test_any_module_is_taken_and_each_layer_is_known_by_what_it_computes():
    norms = (nn.LayerNorm(8), nn.RMSNorm(8, 0.1), nn.LayerNorm(8, elementwise_affine=False))
    others = (OddNorm(), nn.LayerNorm((3, 8)), nn.SiLU(inplace=True), nn.Conv1d(3, 3, 1))
    model, input = (
        nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), *norms, *others),
        torch.randn(2, 3, 8),
    )
    expected, state = model(input), torch.get_rng_state()
    done = ops.accelerate(model)
    assert state.equal(torch.get_rng_state())
    assert list(done.swapped.values()) == ["linear", "activation", *["norm"] * 3]
    assert list(done.left) == ["5", "6", "7", "8"]
    ran = operators_in(lambda: assert_close(model(input), expected))
    assert ran == {"linear", "gelu", "layer_norm", "rms_norm"}
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        model(input[..., :4])
    with pytest.raises(TypeError, match=r"takes an `nn\.Module`, not str"):
        ops.accelerate("gpt2")
