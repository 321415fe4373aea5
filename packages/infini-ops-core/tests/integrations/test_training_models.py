"""`accelerate(model, training=True)` keeps a model's loss and gradients."""

import copy
import pickle
import socket

import pytest
import torch
from torch.testing import assert_close

import infini.ops as ops
from infini.ops._integrations import training
from infini.ops._integrations.transformers import attention, experts
from support import DEVICES, run_python
from support.every_model import build
from support.models import PROMPTS, operators_in, relative_error, small_model, transformers

pytestmark = pytest.mark.usefixtures("untuned")
TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# A capped loss, a scaled one, layer norms, a head with a bias, experts and sinks.
USUAL = ("gemma2", "granite", "cohere", "gpt2", "phi", "phi3", "qwen3_moe", "gpt_oss")
MASK = (torch.arange(9) >= torch.tensor([[4], [0]])).long()
BACKWARD = {"rms_norm_backward", "gated_activation_backward", "linear_cross_entropy_rows"}


@pytest.fixture(autouse=True)
def every_backward_operator(monkeypatch):
    """The CPU would leave these to torch, as it has only slot 8 for them."""
    if not torch.cuda.is_available():
        for module in (training, experts):
            monkeypatch.setattr(module, "has_kernel", lambda *_: True)
        monkeypatch.setattr(attention, "_trains_in_kernels", lambda *_: True)


def pair(family="qwen3", *args, **settings):
    theirs = small_model(family, *args, **settings).train()
    ours = copy.deepcopy(theirs)
    return ours, theirs, ops.accelerate(ours, training=True)


def step(model, mask=None, autocast=None, **options):
    """The loss, and then the gradients."""
    device = next(model.parameters()).device
    # A padded token sees nothing, so what it predicts is not defined.
    labels = PROMPTS if mask is None else PROMPTS.where(mask.roll(1, 1).bool(), -100)
    mask = None if mask is None else mask.to(device)
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast(device.type, autocast, enabled=bool(autocast)):
        given = {"input_ids": PROMPTS.to(device), "labels": labels.to(device)}
        loss = model(**given, attention_mask=mask, **options).loss
    loss.backward()
    grads = [p.grad.flatten().float() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(grads)


def assert_same_step(ours, theirs, tolerance=2e-5, **options):
    """Returns the operators that ran."""
    results = []
    ran = operators_in(lambda: results.extend(step(ours, **options)))
    for actual, expected in zip(results, step(theirs, **options), strict=True):
        assert relative_error(actual, expected) < tolerance
    return ran


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", [None, MASK, MASK.flip(1)], ids=["none", "left", "right"])
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_each_part_is_ours(device, mask, family):
    is_narrow = device == "cuda"
    ours, theirs, done = pair(family, device, torch.bfloat16 if is_narrow else torch.float32)
    ran = assert_same_step(ours, theirs, 0.04 if is_narrow else 2e-5, mask=mask)
    assert ran >= BACKWARD | {"fused_rotary", "embedding_backward"}
    if mask is None or (is_narrow and mask is MASK):
        assert "flash_attn_backward" in ran
    assert "loss" in done.swapped


@pytest.mark.parametrize(
    "model_type",
    [t if t in USUAL else pytest.param(t, marks=pytest.mark.exhaustive) for t in TYPES],
)
def test_any_model_keeps_its_gradients(model_type):
    def trial(model):
        """Its own steps must repeat, which those that seed their own dropout do not."""
        assert_close(*(step(copy.deepcopy(model.train()), MASK) for _ in range(2)))

    if (built := build(model_type, transformers.AutoModelForCausalLM, trial)) is None:
        pytest.skip("transformers cannot build and train it small")
    ours = copy.deepcopy(built[0])
    ops.accelerate(ours, training=True)
    for mask in (None, MASK):
        ran = assert_same_step(ours, built[0], 1e-4, mask=mask)
    assert model_type not in USUAL or "linear_cross_entropy_rows" in ran
    assert model_type not in ("qwen3_moe", "gpt_oss") or "grouped_outer" in ran


def test_without_the_flag_or_after_undo_training_is_torchs():
    ours, theirs, done = pair()
    done.undo()
    assert "_loss_function" not in vars(ours)
    ops.accelerate(ours)
    assert not operators_in(lambda: step(ours))
    assert_close(step(ours), step(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3", "llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast(device, family, dtype):
    routed = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    ours, theirs, _ = pair(family, device, dtype, **routed if "moe" in family else {})
    ran = assert_same_step(ours, theirs, 0.04, autocast=torch.bfloat16)
    assert ran >= BACKWARD | {"fused_rotary", "flash_attn_backward"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpoints_and_after_pickling(reentrant):
    ours, theirs, _ = pair()
    ours = pickle.loads(pickle.dumps(ours))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_same_step(ours, theirs) >= BACKWARD


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["up_proj", "lm_head"]])
def test_adapters_get_their_gradients(is_first, targets):
    peft = pytest.importorskip("peft")
    models = [small_model("llama").train()]
    models.append(copy.deepcopy(models[0]))
    if is_first:
        ops.accelerate(models[0], training=True)
    for index, model in enumerate(models):
        torch.manual_seed(0)
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        models[index] = peft.get_peft_model(model, config)
    if not is_first:
        ops.accelerate(models[0], training=True)
    ran = assert_same_step(*models)
    assert "gated_activation_backward" in ran
    assert ("linear_cross_entropy_rows" in ran) == ("lm_head" not in targets)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_it_compiles_whole(autocast):
    ours, theirs, _ = pair(num_hidden_layers=1, use_cache=False)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    ran = assert_same_step(compiled, theirs, 0.04 if autocast else 2e-5, autocast=autocast)
    assert ran >= BACKWARD - ({"rms_norm_backward"} if autocast else set())


def test_logits_are_made_if_they_are_used():
    ours, theirs, _ = pair("gemma2")
    actual, expected = (model(PROMPTS, labels=PROMPTS).logits for model in (ours, theirs))
    assert not operators_in(lambda: (actual.shape, actual.float(), actual / 2))
    for use in (lambda t: t[:, 1:], lambda t: t.argmax(-1), lambda t: torch.softmax(1 - t, 2)):
        assert_close(use(actual), use(expected))
    assert type(ours(PROMPTS).logits) is type(ours.eval()(PROMPTS, labels=PROMPTS).logits)
    assert type(ours(PROMPTS).logits) is torch.Tensor
    stale = ours.train()(PROMPTS, labels=PROMPTS).logits
    with torch.no_grad():
        ours.lm_head.weight += 1
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        stale.sum()


def test_a_hook_on_the_head_or_a_loss_of_ones_own_sees_real_logits():
    ours, theirs, _ = pair()
    for model in (ours, theirs):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
    assert "linear_cross_entropy_rows" not in assert_same_step(ours, theirs)
    ours, theirs, _ = pair()
    ours.loss_function = theirs.loss_function = lambda logits, *_, **__: logits.square().mean()
    assert "linear_cross_entropy_rows" not in assert_same_step(ours, theirs)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_accumulates_uneven_batches(tmp_path, bf16):
    rows = torch.randint(3, 200, (8, 9))
    data = [
        {"input_ids": r, "labels": r.where(torch.arange(9) > i, -100)} for i, r in enumerate(rows)
    ]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": bf16}
    settings |= {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "num_train_epochs": 2, "disable_tqdm": True}
    logs, ran = [], []
    for model in pair()[:2]:
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        ran.append(operators_in(trainer.train))
        logs.append([[row["loss"], row["grad_norm"]] for row in trainer.state.log_history[:4]])
    assert ran[0] >= BACKWARD
    assert_close(*logs, rtol=0.02 if bf16 else 1e-3, atol=0)


RANK = """
import copy, torch, torch.distributed as dist, infini.ops as ops
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from support.models import PROMPTS, operators_in, small_model

dist.init_process_group("gloo")
torch.manual_seed(0)
plain, own = small_model("llama").train(), PROMPTS[dist.get_rank(), None]
mesh = init_device_mesh("cpu", (2,))
models = [copy.deepcopy(plain) for _ in range(4)]
plain(PROMPTS, labels=PROMPTS).loss.backward()

def sharded(model, *others):
    for part in (*model.model.layers, *others, model):
        fully_shard(part, mesh=mesh)

for model in models[:3]:
    ops.accelerate(model, training=True)
models[0] = torch.nn.parallel.DistributedDataParallel(models[0])
sharded(models[1]), sharded(models[2], models[2].lm_head), sharded(models[3])
ops.accelerate(models[3], training=True)
for model, fuses in zip(models, (True, True, False, True)):
    for _ in range(2):
        model.zero_grad()
        ran = operators_in(lambda: model(own, labels=own).loss.backward())
    assert {"rms_norm_backward", "gated_activation_backward"} <= ran, ran
    assert ("linear_cross_entropy_rows" in ran) == fuses, ran
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        grad = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
        torch.testing.assert_close(grad, theirs.grad)
dist.destroy_process_group()
"""


def test_two_ranks_with_ddp_and_fsdp2(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ("--master-addr=127.0.0.1", f"--master-port={port}", tmp_path / "rank.py")
    code = "from torch.distributed.run import main; main()"
    run_python(code, "--nproc-per-node=2", *where, GLOO_SOCKET_IFNAME="lo")
