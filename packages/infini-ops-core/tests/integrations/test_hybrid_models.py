"""Models with linear attention, held to themselves without `accelerate`."""

import copy
import functools
import inspect
import pickle
import sys

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._integrations.steps.replay import Replay
from infini.ops._integrations.transformers import recurrent_layer
from support import DEVICES
from support.models import PROMPTS, generated, operators_in, small_model, transformers

pytestmark = pytest.mark.usefixtures("untuned")
each_device = pytest.mark.parametrize("device", DEVICES)
OURS = {"gated_delta_rule", "causal_conv1d", "rms_norm_gated"}
SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
SIZES |= {"linear_value_head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def pair(family="qwen3_5_text", device="cpu", **settings):
    plain = small_model(family, device, **SIZES | settings)
    for name, parameter in plain.named_parameters():
        if name.endswith("A_log"):  # A state then lasts for tens of tokens.
            parameter.data -= 3
        elif name.endswith("conv1d.weight"):
            parameter.data *= 5
    model = copy.deepcopy(plain)
    return model, ops.accelerate(model), plain


def assert_same(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=1e-4)


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def assert_same_states(ours, theirs):
    ours, theirs = map(cache_of, (ours, theirs))
    assert ours.get_seq_length() == theirs.get_seq_length()
    for name in ("conv_states", "recurrent_states"):
        states = (getattr(cache.layers[0], name) for cache in (ours, theirs))
        assert_close(*states, atol=2e-5, rtol=1e-4)


def step_of(model):
    return model.generate._shelf.steps[-1]._replay._program.nodes


def has_kernels(device):
    return ops.GatedDeltaRule.active_implementation_indices(device) != [8]


@each_device
@pytest.mark.parametrize(("family", "settings"), [("qwen3_5_text", {}), ("qwen3_next", EXPERTS)])
def test_one_step_serves_padded_batches_of_any_length(device, family, settings):
    model, done, plain = pair(family, device, **settings)
    for prompts, padding in ((PROMPTS, 4), (PROMPTS[:, :2], 1), (PROMPTS.repeat(1, 8), 67)):
        ours, theirs = (generated(m, prompts, padding, 8) for m in (model, plain))
        assert_same(ours, theirs)
        assert_same_states(ours, theirs)
    assert "decoding" in done.swapped
    assert len(model.generate._shelf.steps) == 1
    assert done.swapped["model.layers.0.linear_attn"] == "convolution and delta rule"
    assert done.swapped["model.layers.0.linear_attn.norm"] == "gated norm"
    assert (operators_in(lambda: generated(model, count=1)) >= OURS) == has_kernels(device)
    assert not operators_in(lambda: generated(plain))


@each_device
def test_the_step_leaves_gates_heads_and_state_to_the_operator(device):
    if not has_kernels(device):
        pytest.skip("the model keeps its own code")
    model, _, plain = pair(device=device, dtype=torch.bfloat16)
    ours, theirs = (generated(m, PROMPTS[:1], 0, 3).logits[1] for m in (model, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    names = [node.function.__name__ for node in step_of(model)]
    first, last = names.index("causal_conv1d"), names.index("rms_norm_gated")
    assert names[first + 1 : last] == ["gated_delta_rule"]
    given = step_of(model)[last - 1].arguments
    assert given["A_log"].buffer.storage
    assert given["state"].buffer.storage
    assert given["q"].shape == (1, 1, 2, 16)


@each_device
def test_a_cache_that_is_handed_back_is_not_a_step_ahead(monkeypatch, device):
    """On a GPU a step runs when it is launched, so here the CPU's does too."""
    launch, results, pending = Replay.launch, Replay.results, []
    monkeypatch.setattr(Replay, "launch", lambda s, **_: (launch(s), pending.append(results(s))))
    monkeypatch.setattr(Replay, "results", lambda _: pending.pop())
    model, done, plain = pair(device=device)
    stop = {"stopping_criteria": [lambda tokens, *_, **__: tokens[:, 0] * 0 + tokens.shape[1] > 13]}
    ours, theirs = (generated(m, count=20, **stop) for m in (model, plain))
    assert_same_states(ours, theirs)
    name = next(name for name, value in ours.items() if value is cache_of(ours))
    longer = torch.cat([ours.sequences.cpu(), PROMPTS], 1)
    both = (model, ours), (plain, theirs)
    assert_same(*(generated(m, longer, **{name: cache_of(result)}) for m, result in both))
    assert "decoding" in done.swapped
    tokens = generated(model, count=20, return_dict_in_generate=False, **stop)
    assert tokens.equal(theirs.sequences)


@each_device
def test_states_carry_over_when_the_cache_grows(monkeypatch, device):
    monkeypatch.setattr("infini.ops._integrations.transformers.decoding.ROOM", 4)
    model, done, plain = pair(device=device)
    model.generate._shelf.least_capacity = 16
    assert_same(generated(model, count=30), generated(plain, count=30))
    assert [step.cache.capacity for step in model.generate._shelf.steps] == [64]
    assert "decoding" in done.swapped


def test_a_state_that_is_replaced_and_not_updated_is_decoded_eagerly(monkeypatch):
    def assign(layer, states, *_, **__):
        layer.recurrent_states[0] = states
        return states

    kind = transformers.cache_utils.LinearAttentionLayer
    monkeypatch.setattr(kind, "update_recurrent_state", assign)
    model, done, plain = pair()
    assert_same(generated(model), generated(plain))
    assert done.left["decoding"] == "a step does not update its recurrent states in place"


def test_beam_search_gradients_and_pickles_keep_working():
    model, _, plain = pair()
    assert generated(model, num_beams=2).sequences.equal(generated(plain, num_beams=2).sequences)
    assert_same(generated(pickle.loads(pickle.dumps(model))), generated(plain))
    for each in (model, plain):
        each(PROMPTS, labels=PROMPTS, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("torch_chunk_gated_delta_rule", {"use_qk_l2norm_in_kernel": False}),
        ("causal_conv1d_update", {"activation": "relu"}),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_function_that_computes_something_else_is_left(monkeypatch, name, change, is_first):
    model, done, plain = pair()
    source = sys.modules[type(model).__module__]
    theirs = recurrent_layer._in_plain_torch(getattr(source, name))

    def other(*args, **keywords):
        bound = other.__signature__.bind(*args, **keywords)
        bound.arguments.update(change)
        return theirs(*bound.args, **bound.kwargs)

    other.__signature__, before = inspect.signature(theirs), generated(plain)
    monkeypatch.setattr(source, name, other)
    if is_first:
        done.undo()
        fresh = functools.cache(recurrent_layer._with_ours.__wrapped__)
        monkeypatch.setattr(recurrent_layer, "_with_ours", fresh)
        ops.accelerate(model)
    assert_same(ours := generated(model), generated(plain))
    assert not torch.allclose(ours.logits[-1], before.logits[-1], atol=1e-3)


def test_a_norm_with_another_gate_is_left():
    model = small_model("qwen3_5_text", **SIZES)
    model.model.layers[0].linear_attn.norm.activation = "sigmoid"
    assert "model.layers.0.linear_attn.norm" in ops.accelerate(model).left


def test_a_kernelized_convolution_still_runs():
    model, _, plain = pair()
    wrappers = getattr(model.model.layers[0].linear_attn, "_kernel_funcs", {})
    if (helper := wrappers.get("causal_conv1d_forward")) is None:
        pytest.skip("this transformers has no such function")
    theirs, calls = type(helper).forward, []
    plain_torch = inspect.getclosurevars(theirs).nonlocals["func"]
    helper.forward = (lambda _, *a, **k: calls.append(1) or plain_torch(*a, **k)).__get__(helper)
    assert_same(generated(model, count=1), generated(plain, count=1))
    assert calls
