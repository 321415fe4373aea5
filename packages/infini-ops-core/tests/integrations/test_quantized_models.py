"""Quantised models, held to plain ones that have the dequantised weights."""

import copy
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import infini.ops as ops
from support import DEVICES
from support.models import (
    PROMPTS,
    generated,
    operators_in,
    relative_error,
    small_model,
    transformers,
)

pytestmark = pytest.mark.usefixtures("untuned")
E4M3 = torch.float8_e4m3fn
MAKERS = Path(__file__).parents[4] / ".venv/makers"
MADE = ["gptq", "gptq_act_order", "gptq_8", "awq", "fp8_block", "gpt_oss", "nvfp4", "FP8"]
MADE += ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4", "MXFP4A16"]
MADE += ["W8A16_ASYM", "W8A8_ASYM"]
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
SETTINGS = {"mixtral": ROUTED, "gpt_oss": ROUTED}
SETTINGS["qwen3_moe"] = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
UP = "model.layers.0.mlp.up_proj"


def weights_of(model):
    """The quantised ones' values, as a plain model holds them."""
    found = {}
    for prefix, module in model.named_modules():
        for name in getattr(module, "layouts", ()):
            weight = module.quantized(name).dequantize()
            found[f"{prefix}.{name}"] = weight.mT if getattr(module, "is_transposed", 0) else weight
    return found


def pair(family, scheme, device="cpu", **options):
    """A quantised model, its report, and a plain one with the same values."""
    plain = small_model(family, device, **SETTINGS.get(family, {}))
    model = copy.deepcopy(plain)
    done = ops.accelerate(model, quantize=scheme, **options)
    assert not plain.load_state_dict(weights_of(model), strict=False).unexpected_keys
    return model, done, plain


def assert_same(model, plain, *given):
    ours, theirs = generated(model, *given, count=4), generated(plain, *given, count=4)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)


def step_of(model):
    return [
        node.function.__name__ for node in model.generate._shelf.steps[-1]._replay._program.nodes
    ]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    if not MAKERS.exists():
        pytest.skip("`ci/test` installs the packages that write these")
    folder, script = (
        tmp_path_factory.mktemp("made"),
        Path(__file__).parents[1] / "support/makers.py",
    )
    subprocess.run([sys.executable, "-I", script, folder, MAKERS], check=True)
    return folder


@pytest.mark.parametrize("case", MADE)
def test_a_makers_checkpoint_reads_as_its_maker_reads_it(made, case):
    model, expected = ops.from_pretrained(made / case), torch.load(made / case / "expected.pt")
    assert not {"compressed_tensors", "torchao", "auto_gptq", "awq"} & sys.modules.keys()
    assert not expected.keys() & dict(model.named_parameters()).keys()
    # compressed-tensors decompresses NVFP4 in bf16.
    assert_close(weights_of(model), expected, atol=0, rtol=2**-7 if case == "NVFP4" else 1e-6)
    plain = type(model)(model.config).eval()
    stored = {
        k: v for path in (made / case).glob("*.safetensors") for k, v in load_file(path).items()
    }
    assert not plain.load_state_dict(stored | weights_of(model), strict=False).missing_keys
    assert_same(model, plain, PROMPTS[:1], 0)
    # compressed-tensors' leave `o_proj` out, and nothing can follow the short block of `k_proj`.
    products = {"gpt_oss": 0, "FP8_BLOCK": 4}.get(case, 3 if case.isupper() else 4)
    assert step_of(model).count("dequantized_linear") == products


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "scheme", "gate"),
    [
        ("llama", "int4", "silu_and_mul"),
        ("qwen3", "fp8", "silu_and_mul"),
        ("gemma3_text", "nvfp4", "gelu_and_mul"),
        ("phi3", "int8", "silu_and_mul"),
    ],
)
def test_a_step_has_four_products_a_layer(family, scheme, gate, device):
    model, done, plain = pair(family, scheme, device)
    for given in ((PROMPTS[:1], 0), (PROMPTS, 4)):
        assert_same(model, plain, *given)
        names = step_of(model)
        assert [names.count(n) for n in ("dequantized_linear", gate, "fused_rotary")] == [8, 2, 2]
    assert "decoding" in done.swapped
    assert "not quantised, as it gives the logits" in done.left["lm_head"]
    assert done.swapped["model.layers.1.mlp.down_proj"] == f"linear, quantised to {scheme}"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_moe", "fp8_block"), ("mixtral", "int4"), ("gpt_oss", "mxfp4"), ("llama", "nvfp4")],
)
def test_a_model_survives_saving_and_loading_twice(family, scheme, device, tmp_path):
    model, _, plain = pair(family, scheme, device)
    for _ in range(2):
        model.save_pretrained(tmp_path, max_shard_size="100KB")
        loaded = ops.from_pretrained(tmp_path, device_map=device)
        for key, tensor in model.state_dict().items():
            assert loaded.state_dict()[key].view(torch.uint8).equal(tensor.view(torch.uint8))
        assert not hasattr(model.config, "quantization_config")
        model = loaded
    assert_same(model, plain)
    assert step_of(model).count("dequantized_experts") == 2 * (family != "llama")
    with pytest.raises(RuntimeError):  # Rather than run on weights that it makes up.
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_weights_are_held_once_and_follow_the_model(tmp_path):
    model, _, plain = pair("llama", "fp8")
    generated(model, count=2)
    torch.save(model, tmp_path / "model.pt")
    copies = copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)
    assert model.double().get_submodule(UP).weight.dtype is torch.float64
    model.float()._apply(torch.clone)  # As a move to another device does.
    for each in (model, *copies):
        with torch.inference_mode():
            assert_same(each, plain, PROMPTS[:1], 0)
        assert step_of(each).count("dequantized_linear") == 8
        tensors = each.state_dict().values()
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        assert sum(storages.values()) == sum(tensor.nbytes for tensor in tensors)


def test_an_accelerated_model_may_be_quantised_later_and_lets_go_of_its_weights():
    model = small_model("llama")
    ops.accelerate(model)
    generated(model)
    before = weakref.ref(model.get_submodule(UP).weight)
    done = ops.accelerate(model, quantize="int8", ignore=["re:.*self_attn", "model.layers.1.mlp"])
    assert before() is None
    assert "`ignore` names it" in done.left["model.layers.0.self_attn.q_proj"]
    generated(model)
    assert step_of(model).count("dequantized_linear") == 2
    gc.disable()
    try:
        codes = weakref.ref(model.get_submodule(UP).weight_codes)
        del model
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_gradients_pass_through_quantised_layers(family):
    model, _, plain = pair(family, "int4")
    for each in (model, plain):
        each(PROMPTS, labels=PROMPTS).loss.backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


def test_what_cannot_be_quantised_is_left_whole_and_named():
    model = nn.Sequential(*(nn.Linear(width, 32) for width in (24, 32, 32, 32, 32)))
    model[1].weight.data[0, 0], model[3].weight = torch.nan, model[2].weight
    with pytest.raises(ValueError, match="`quantize` must be one of"):
        ops.accelerate(model, quantize="int3")
    done = ops.accelerate(model, quantize="mxfp4")
    for name, reason in zip("0123", ("multiple of 32", "NaN", "shares", "shares"), strict=True):
        assert reason in done.left[name]
        assert type(model.get_submodule(name)) is nn.Linear
    assert model[4].quantized().format == "e2m1"


@torch.no_grad()
def test_a_parent_may_read_a_quantised_weight_but_not_write_it():
    plain = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model, input = copy.deepcopy(plain), torch.randn(2, 3, 32)
    ops.accelerate(model, quantize="int4")
    plain.load_state_dict(weights_of(model), strict=False)
    assert_close(model(input), plain(input))
    assert_close(input @ model.linear1.weight.T, input @ plain.linear1.weight.T)
    with pytest.raises(NotImplementedError, match="cannot be changed in place"):
        model.linear1.weight.data.add_(1)


def write_fp8(folder, family, is_quantized, settings):
    """With a scale for each tensor, or each part of a fused one. Returns the plain model."""
    small_model(family, **SETTINGS.get(family, {})).save_pretrained(folder)
    stored, exact = load_file(folder / "model.safetensors"), {}
    for key, weight in [*stored.items()]:
        if key.endswith(".weight") and weight.dim() == 2 and is_quantized(key):
            heights = [256, 128, 128] if "qkv" in key else [len(weight)]
            scales = 10.0 ** -(1 + 2 * torch.rand(len(heights)))
            rows = scales.repeat_interleave(torch.tensor(heights))[:, None]
            stored |= {key: (weight / rows).clamp(-448, 448).to(E4M3), f"{key}_scale": scales}
            exact[key] = stored[key].float() * rows
    plain = {key: tensor for key, tensor in (stored | exact).items() if "_scale" not in key}
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True)
    rewrite(folder, stored, settings)
    return model


def rewrite(folder, tensors, settings):
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def ignoring(*names):
    group = {"targets": ["Linear"], "weights": {"type": "float", "strategy": "tensor"}}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, "ignore": names}


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral", "qwen3_moe"])
def test_fused_layers_and_stacked_experts_keep_each_parts_scale(family, tmp_path):
    def is_quantized(key):
        return "layers" in key and ".gate." not in key

    plain = write_fp8(tmp_path, family, is_quantized, {"quant_method": "fp8"})
    model = ops.from_pretrained(tmp_path)
    assert not [n for n, p in model.model.layers.named_parameters() if "proj" in n and p.dim() > 1]
    assert_same(model, plain)
    dtypes = {p.dtype for p in ops.from_pretrained(tmp_path, dtype=torch.bfloat16).parameters()}
    assert dtypes == {torch.bfloat16}


def test_just_the_ignored_layers_load_unquantised(tmp_path):
    names = ("re:.*self_attn.*", "model.layers.0.mlp.gate_up_proj")
    wanted = [f"model.layers.{name}_proj.weight" for name in ("0.mlp.down", "1.mlp.gate")]
    wanted += [f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down")]
    plain = write_fp8(tmp_path, "llama", wanted.__contains__, ignoring(*names))
    model = ops.from_pretrained(tmp_path)
    assert [*weights_of(model)] == wanted
    assert_same(model, plain)
    rewrite(tmp_path, load_file(tmp_path / "model.safetensors"), ignoring(names[0]))
    with pytest.raises(ValueError, match=r"layers.0.mlp.gate_proj.weight_scale` is missing"):
        ops.from_pretrained(tmp_path)


def test_errors_name_the_tensor(tmp_path):
    write_fp8(tmp_path, "qwen3_moe", lambda key: "_proj" in key, {})
    stored = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    key, expert = "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.experts.2"
    gone = {f"{expert}.up_proj.weight": None, f"{expert}.up_proj.weight_scale": None}
    for changes, message in (
        ({f"{key}.weight_scale": None}, f"`{key}.weight_scale` is missing"),
        ({f"{key}.weight": None}, f"`{key}.weight` is missing"),
        ({f"{key}.weight": stored[f"{key}.weight"][:8].clone()}, rf"`{key}.weight` .* \[8, 96\]"),
        ({f"{key}.smoothing": torch.ones(1)}, f"`{key}.smoothing` has no place"),
        ({f"{key}.bias": torch.ones(128)}, f"`{key}.bias` has no place"),
        ({"model.rotation": torch.ones(1)}, "`model.rotation` has no place"),
        ({"model.norm.weight": None}, "`model.norm.weight` is missing"),
        ({"model.embed_tokens.weight_scale": torch.ones(1)}, "embed_tokens.*is quantised, but"),
        (gone, f"`{expert}` lacks a weight"),
    ):
        rewrite(tmp_path, stored | changes, {"quant_method": "fp8"})
        with pytest.raises(ValueError, match=message):
            ops.from_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="one device"):
        ops.from_pretrained(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model.safetensors` is no whole"):
        ops.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="there is no folder"):
        ops.from_pretrained(tmp_path / "typo")
    rewrite(tmp_path, stored, {"quant_method": "bitsandbytes"})
    with pytest.raises(ValueError, match="`quant_method` is 'bitsandbytes'"):
        ops.from_pretrained(tmp_path)


def test_a_config_in_a_file_of_its_own_is_found_and_a_plain_model_loads_too(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    model = ops.from_pretrained(tmp_path, dtype=torch.bfloat16, num_hidden_layers=2)
    generated(model)
    assert (model.dtype, step_of(model).count("fused_rotary")) == (torch.bfloat16, 2)
    plain = write_fp8(tmp_path, "llama", lambda key: "_proj" in key, None)
    with pytest.raises(ValueError, match=r"down_proj.*is quantised, but .* has no"):
        ops.from_pretrained(tmp_path)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert_same(ops.from_pretrained(tmp_path), plain)


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_inputs_of_many_rows_are_quantised_on_request(device):
    model, x = nn.Sequential(nn.Linear(64, 8)).to(device), torch.randn(256, 64, device=device)
    done = ops.accelerate(model, quantize="fp8", quantize_inputs=True)
    exact, rounded = (
        ops.quantized_linear(x, model[0].quantized(), model[0].bias, quantize_input=flag)
        for flag in (False, True)
    )
    assert done.swapped["0"] == "linear, quantised to fp8, with its inputs"
    assert (exact - rounded).abs().max() > 0.01
    assert_close(model(x), rounded)
    assert_close(model(x[:255]), exact[:255])
    done.undo()
    assert_close(model(x), exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "phi3"])
@torch.no_grad()
def test_an_activation_is_made_as_it_is_quantised(family, device):
    model, _, plain = pair(family, "fp8", device, quantize_inputs=True)
    mlp, x = model.model.layers[0].mlp, torch.randn(256, model.config.hidden_size, device=device)
    wanted, seen = plain.model.layers[0].mlp(x), []
    for is_hooked in (False, True):
        assert relative_error(mlp(x), wanted) < 0.07
        assert len(seen) == is_hooked
        assert bool({"swiglu", "silu_and_mul"} & operators_in(lambda: mlp(x))) is is_hooked
        mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.append(given))
