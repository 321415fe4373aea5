"""Layers that no small model has give what vLLM's own code does."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.rotary_embedding import get_rope

import infini.ops as ops
from infini.ops._integrations.vllm.experts import routing_of
from infini.ops._integrations.vllm.layers import adopt
from infini.ops._integrations.vllm.linears import Product


@pytest.fixture(autouse=True)
def _config():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.inference_mode():
        yield


def assert_same(layer, operator, *inputs):
    expected = layer.forward_native(*(tensor.clone() for tensor in inputs))
    assert adopt(layer).endswith("Left to vLLM: none.")
    with ops.profile() as profile:
        assert_close(layer(*inputs), expected)
    assert f"infini::{operator}" in profile.counts


@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (activation.GELU, "gelu"),
        (activation.GELUTanh, "gelu"),
        (activation.NewGELU, "gelu"),
        (activation.GeluAndMul, "gelu_and_mul"),
        (lambda: activation.GeluAndMul("tanh"), "gelu_and_mul"),
        (lambda: layernorm.RMSNorm(16, has_weight=False), "rms_norm"),
    ],
)
def test_a_layer_of_one_input(make, operator):
    assert_same(make(), operator, 3 * torch.randn(5, 16))


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        ({"partial_rotary_factor": 0.5}, ()),
        ({"mrope_section": [4, 6, 6]}, ()),
        ({"mrope_section": [4, 6, 6]}, (3,)),
        ({"mrope_section": [6, 5, 5], "mrope_interleaved": True}, (3,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_neox", [True, False])
def test_rotary(settings, axes, is_neox):
    layer = get_rope(32, 64, is_neox, {"rope_type": "default", "rope_theta": 100.0} | settings)
    inputs = torch.randint(64, (*axes, 5)), torch.randn(5, 128), torch.randn(5, 64)
    assert_same(layer, "rotary_embedding", *inputs)


@pytest.mark.parametrize("rows", [128, 129])
def test_many_rows_are_multiplied_in_fp8(rows, monkeypatch):
    weight, x = ops.quantize(torch.randn(128, 256), "fp8_block"), torch.randn(rows, 256)
    expected = ops.quantized_linear(x, weight, quantize_input=rows > 128)
    product = mock.Mock(wraps=ops.w8a8_block_scaled_mm)
    monkeypatch.setattr(ops, "w8a8_block_scaled_mm", product)
    assert_close(Product(weight, quantizes_inputs=True)(x), expected, atol=1e-4, rtol=1e-5)
    assert [len(call.args[0]) for call in product.call_args_list] == [rows] * (rows > 128)


def test_a_layer_that_computes_otherwise_is_left_and_named():
    class Doubling(layernorm.RMSNorm):
        def forward_native(self, x):
            return 2 * x

    layers = torch.nn.Sequential(Doubling(8), activation.QuickGELU(), activation.SiluAndMul())
    assert adopt(layers) == "activation (1). Left to vLLM: Doubling (1), QuickGELU (1)."
    assert layers[0](torch.ones(8)).tolist() == [2] * 8


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_routers_bias_only_chooses(scoring, dtype):
    logits, bias = torch.randn(5, 8), torch.randn(8, dtype=dtype)
    settings = {"e_score_correction_bias": bias, "routed_scaling_factor": 2.5}
    router = create_fused_moe_router(2, 8, scoring_func=scoring, **settings)
    weights, ids = routing_of(router)(logits, logits, None)
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    assert ids.tolist() == (scores + bias).topk(2).indices.tolist()
    chosen = scores.gather(1, ids.long())
    assert_close(weights, 2.5 * chosen / chosen.sum(1, keepdim=True))
