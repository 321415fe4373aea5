"""Slot 10 compiled for sm_90, and launched into a recorder."""

import dataclasses
import re
import struct
import sys

import pytest
import torch

import infini.ops as ops
from infini.ops._registry.operators import DECLARATIONS
from infini.ops._registry.registry import REGISTRY
from infini.ops.plugin.triton import _compiler
from infini.ops.tuning import _candidates
from infini.ops.tuning._queries import describe_call
from infini_ops_nvidia._cubin import parameter_count
from infini_ops_nvidia._triton import CudaTriton
from support import BASIC_TRITON, FLOATS, TRITON, Target, float_samples, pinned
from support.layouts import LAYOUTS
from support.oracles import map_tensors
from support.quantized import random_weight

pytestmark = [pytest.mark.triton, pytest.mark.compiled]

JIT = Target("cpu", "triton")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def declared_bytes(kernel):
    entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]


def assert_parameters_agree(offline):
    assert offline.compiled
    for kernel, binary in zip(offline.compiled, offline.loaded, strict=True):
        assert ".target sm_90" in kernel.asm["ptx"]
        assert declared_bytes(kernel) == [*binary.parameter_bytes, 8, 8]


@pytest.mark.parametrize("name", BASIC_TRITON)
def test_each_operator_compiles_with_the_parameters_that_we_pass(offline, name):
    for position, dtype in enumerate(FLOATS):
        samples = list(float_samples(DECLARATIONS[name], lambda *s, d=dtype: empty(*s, dtype=d)))
        layout = list(LAYOUTS.values())[2 * position]
        JIT.call(name, **map_tensors(lambda t, lay=layout: lay(t).tensor, samples[-1 - position]))
    assert_parameters_agree(offline)


@pytest.mark.parametrize("name", [name for name in TRITON if name not in BASIC_TRITON])
def test_each_transformer_operator_compiles(offline, name):
    samples = list(float_samples(DECLARATIONS[name], empty))
    for keywords in samples[1:3]:
        with JIT.unless_declined():
            JIT.call(name, **keywords)
    assert_parameters_agree(offline)


@pytest.mark.parametrize(
    "name",
    [
        "flash_attn_varlen_func",
        "flash_attn_with_kvcache",
        "rotary_embedding",
        "concat_and_cache_mla",
    ],
)
def test_the_later_options_compile(offline, name):
    for keywords in [*DECLARATIONS[name].samples(empty)][-4 if "cache" in name else -2 :]:
        JIT.call(name, **keywords)
    assert_parameters_agree(offline)


def test_a_long_delta_rule_runs_on_the_tensor_cores(offline):
    """With keys of 64, all factors have one shape, which `refuse_namesakes` is there for."""
    keys, values, gates = empty(1, 512, 2, 64), empty(1, 512, 4, 128), empty(1, 512, 4)
    state, offsets = empty(2, 4, 64, 128, dtype=torch.float32), torch.tensor([0, 9, 512])
    JIT.call("gated_delta_rule", keys, keys, values, gates, gates, state, cu_seqlens=offsets)
    assert [kernel.name for kernel in offline.compiled] == ["solve_chunks", "scan_chunks"]
    assert all("wgmma" in kernel.asm["ptx"] for kernel in offline.compiled)
    assert_parameters_agree(offline)


def test_one_long_sequence_is_split(offline):
    cache = empty(1, 32768, 8, 128)
    JIT.call("flash_attn_with_kvcache", empty(1, 1, 32, 128), cache, cache)
    assert [kernel.name for kernel in offline.compiled] == ["attention", "join"]
    assert (
        ops.explain(
            ops.flash_attn_with_kvcache, empty(1, 1, 32, 128), cache, cache, config=pinned(10)
        ).note
        == ""
    )
    assert_parameters_agree(offline)


@pytest.mark.parametrize(
    ("name", "shapes", "instruction"),
    [
        ("add", [(7, 4099), (7, 4099)], "ld.global.v4"),
        ("add", [(7, 4096), (4096,)], "ld.global.v4"),
        ("rms_norm", [(7, 4096), (4096,)], "ld.global.v4"),
        ("silu_and_mul", [(7, 4096)], "ld.global.v4"),
        ("causal_softmax", [(7, 4096)], "ld.global.v4"),
        ("mm", [(256, 256), (256, 256)], "wgmma"),
        ("linear", [(250, 256), (256, 256)], "cp.async.cg"),
    ],
)
def test_aligned_operands_get_wide_instructions(offline, name, shapes, instruction):
    JIT.call(name, *(empty(*shape) for shape in shapes))
    assert instruction in offline.compiled[0].asm["ptx"]


def test_a_misaligned_operand_gets_no_wide_load(offline):
    JIT.call("cast", empty(4097)[1:], empty(4096, dtype=torch.float16))
    assert "ld.global.v" not in offline.compiled[0].asm["ptx"]


def test_a_warm_call_passes_its_own_arguments_and_runs_no_python(offline):
    config, frames = {"constexprs": {"BLOCK_SIZE": 128}}, []
    ops.add(empty(300), empty(300), 0.5, empty(300), config=config)
    a, b, out = (empty(300) for _ in range(3))
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    ops.add(a, b, -2.5, out, config=config)
    sys.setprofile(None)
    alpha = int.from_bytes(struct.pack("<f", -2.5), "little")
    addresses = [tensor.data_ptr() for tensor in (a, b, out)]
    assert offline.last_launch() == ([3, 1, 1], [*addresses, alpha, 300, 0, 0])
    assert frames == []
    assert ops.explain(ops.add, a, b, out, config=config).note == ""


def test_options_reach_the_compiler(offline):
    ops.add(empty(8), 1, config={"num_warps": 2, "num_stages": 5})
    metadata = offline.loaded[0].metadata
    assert (metadata["num_warps"], metadata["num_stages"]) == (2, 5)


@pytest.mark.parametrize(
    ("tile", "reason"),
    [({"BLOCK_K": 1 << 20}, "could not compile"), ({"BLOCK_K": 1024}, "too much shared memory")],
)
def test_a_compilation_that_cannot_run_says_why(offline, tile, reason):
    config = ops.Config(strict=True, extension={"constexprs": tile})
    with pytest.raises(ops.InfiniOpsError, match=reason):
        ops.mm(empty(64, 4096), empty(4096, 64), config=config)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"triton_version": "4.0.0"}, "Triton 4.0.0 is not known"),
        ({"global_scratch_size": 128}, "`global_scratch_size` is 128"),
        ({"num_ctas": 2}, "`num_ctas` is 2"),
        ({"name": "point"}, "the cubin lists 0 parameters, not 7"),
    ],
)
def test_an_unknown_convention_is_left_to_tritons_launcher(offline, change, reason):
    JIT.call("add", empty(8), 1)
    binary = dataclasses.replace(offline.loaded[0], metadata=offline.loaded[0].metadata | change)
    assert reason in CudaTriton.load(offline, torch.device("cuda", 0), binary)


@pytest.mark.parametrize("arch", [80, 100, 120])
def test_parameters_are_counted_for_other_gpus_too(offline, monkeypatch, arch):
    monkeypatch.setattr(offline, "target", lambda device: ("cuda", arch, 32))
    JIT.call("add", empty(8), 1)
    code = offline.loaded[0].code
    assert parameter_count(code, "pointwise") == len(declared_bytes(offline.compiled[0])) == 7
    assert [parameter_count(code[:end], "pointwise") for end in (0, 60, 900)] == [0] * 3


def field_of(thorough):
    call, _ = describe_call(ops.add, (empty(64), empty(64)), {})
    field = _candidates.offered(call, REGISTRY.platform(call.device), thorough)
    return [name.variant for name in field.candidates if name.backend == "triton"], field


def test_a_first_call_keeps_to_the_compile_budget(offline, monkeypatch):
    monkeypatch.setattr(_candidates, "COMPILE_BUDGET", 0)
    variants, field = field_of(thorough=False)
    assert (variants, field.is_partial, len(offline.loaded)) == ([""], True, 1)
    variants, field = field_of(thorough=True)
    assert (len(variants), field.is_partial) == (7, False)


def test_a_variant_that_fails_is_dropped_with_its_reason(offline, monkeypatch):
    compile_with_triton = _compiler.compile_with_triton

    def fail_wide_blocks(source, leaves, options, target):
        if options.constexprs["BLOCK_SIZE"] > 1024:
            raise RuntimeError("out of registers")
        return compile_with_triton(source, leaves, options, target)

    monkeypatch.setattr(_compiler, "compile_with_triton", fail_wide_blocks)
    monkeypatch.setattr(_candidates, "COMPILE_BUDGET", 1e3)
    variants, field = field_of(thorough=False)
    assert variants == [""]
    assert ["out of registers" in reason for reason in field.failures.values()] == [True]


def test_the_tuner_rejects_a_kernel_that_writes_nothing(without_cpu_kernels, offline):
    a = torch.ones(8)
    assert torch.equal(ops.add(a, a), 2 * a)
    choice = ops.explain(ops.add, a, a)
    assert (choice.implementation_index, list(choice.declined)) == (8, [10])
    assert ops.explain(ops.add, a, a, config=pinned(10)).implementation_index == 10


def test_block_fp8_is_converted_and_multiplied_by_the_hardware(offline):
    codes, scales = JIT.call("per_token_group_quant_fp8", empty(512, 256), 128)
    JIT.call("w8a8_block_scaled_mm", codes, codes, scales, scales[:4], output_dtype=torch.bfloat16)
    quantizer, product = (kernel.asm["ptx"] for kernel in offline.compiled)
    assert "ld.global.v4" in quantizer
    assert re.search(r"wgmma\S+f32\.e4m3\.e4m3", product)
    assert_parameters_agree(offline)


@pytest.mark.parametrize("kind", ["fp8_block", "nvfp4"])
def test_a_quantized_weight_reaches_the_tensor_cores_in_registers(offline, kind):
    ops.quantized_linear(empty(64, 256), random_weight(kind, 64, 256), config=pinned(10))
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]+\}, \{", offline.compiled[0].asm["ptx"])
    assert_parameters_agree(offline)
