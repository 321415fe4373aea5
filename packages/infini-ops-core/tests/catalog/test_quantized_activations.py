"""The FP8 quantisers and the products of two 8-bit factors in every slot, and Marlin's order."""

import itertools
import math

import pytest
import torch

import infini.ops as ops
from infini.ops._cases.judging import Judge
from infini.ops._catalog.quantized import scaled
from infini.ops._registry.operators import DECLARATIONS
from infini.ops.declare import Call
from infini.ops.declare._binding import bind
from support import DEVICES, FLOATS, pinned
from support.layouts import LAYOUTS, Guarded
from support.quantized import E4M3, assert_near, laid_out

SCALED, GROUPED = "scaled_fp8_quant", "per_token_group_quant_fp8"
BLOCKS, LINES = "w8a8_block_scaled_mm", "cutlass_scaled_mm"
QUANTIZERS = [
    pytest.param(SCALED, {}, id="tensor"),
    pytest.param(SCALED, {"use_per_token_if_dynamic": True}, id="token"),
    pytest.param(GROUPED, {"group_size": 128}, id="group"),
    pytest.param(GROUPED, {"group_size": 48, "use_ue8m0": True}, id="ue8m0"),
]
SIZES = torch.arange(127, dtype=torch.uint8).view(E4M3).double()


def assert_nearest(codes, quotients, slack=1e-6):
    wanted = quotients.clamp(-448, 448)
    best = (wanted.abs()[..., None] - SIZES).abs().amin(-1)
    assert ((codes.cpu().double() - wanted).abs() <= best + slack * wanted.abs()).all()


@pytest.mark.parametrize(("name", "options"), QUANTIZERS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_codes_are_the_nearest_and_scales_fit_the_peaks(target, name, options, dtype):
    x = (target.randn(19, 384) * (2 * target.randn(19, 384)).exp()).to(dtype)
    guarded = LAYOUTS["padded"](x.new_zeros(x.shape, dtype=torch.uint8))
    codes, scales = target.call(name, x, **options, out=guarded.tensor.view(E4M3))
    guarded.assert_guards_intact()
    runs = x.cpu().double().view(-1, options.get("group_size", 384 if options else x.numel()))
    wanted = runs.abs().amax(1) / 448
    wanted = 2 ** wanted.log2().ceil() if "use_ue8m0" in options else wanted
    torch.testing.assert_close(scales.cpu().double().flatten(), wanted, rtol=2e-7, atol=0)
    assert_nearest(codes.reshape(runs.shape), runs / scales.cpu().view(-1, 1))


@pytest.mark.parametrize("name", [GROUPED])
@pytest.mark.parametrize(("width", "size"), [(384, 128), (40_000, 40_000)])
def test_a_gate_is_applied_without_rounding(target, name, width, size):
    gate, x = (3 * target.randn(3, 2 * width, dtype=torch.bfloat16)).chunk(2, 1)
    gate[0, :2] = torch.tensor([-200, 200])
    codes, scales = target.call(name, x.contiguous(), size, gate=gate)
    runs = (x.double() * torch.nn.functional.silu(gate.double())).cpu().view(-1, size)
    wanted = runs.abs().amax(1) / 448
    torch.testing.assert_close(scales.cpu().double().flatten(), wanted, rtol=2e-6, atol=0)
    assert_nearest(codes.reshape(runs.shape), runs / scales.cpu().view(-1, 1), 1e-5)


@pytest.mark.parametrize("name", [SCALED])
def test_a_given_scale_rounds_once_and_saturates(target, name):
    ties = (SIZES[1:] + SIZES[:-1]) / 2
    x = torch.cat([ties, ties * (1 + 2**-15), -ties * (1 - 2**-15), torch.tensor([470, -math.inf])])
    scale = torch.tensor(0.25, device=target.device)
    codes, returned = target.call(name, (x / 4).float().to(target.device), scale)
    assert returned.tolist() == [0.25]
    assert_nearest(codes, x)
    assert not (codes.view(torch.uint8)[: len(ties)] % 2).any()


@pytest.mark.parametrize("name", [SCALED])
@pytest.mark.parametrize("options", [{}, {"use_per_token_if_dynamic": True}])
def test_the_peak_may_end_a_long_row(target, name, options):
    x = target.randn(1, 40_000, dtype=torch.bfloat16)
    x[0, -1] = -896
    codes, scales = target.call(name, x, **options)
    assert scales.item() == 2
    assert_nearest(codes, x.cpu().double() / 2)


@pytest.mark.parametrize(("name", "options"), QUANTIZERS)
@pytest.mark.parametrize("value", [0, 1e-37])
def test_a_row_of_zeros_or_tiny_values_stays_finite(target, name, options, value):
    codes, scales = target.call(
        name, torch.full((2, 384), value * 1.0).to(target.device), **options
    )
    assert not codes.float().any()
    assert ((scales > 0) & (1 / scales).isfinite() & scales.isfinite()).all()


@pytest.mark.parametrize(("name", "options"), QUANTIZERS)
def test_padding_changes_no_real_row(target, name, options):
    x = target.randn(4, 384, dtype=torch.bfloat16)
    x[3], x[3, 5] = math.nan, math.inf
    (codes, scales), (alone, theirs) = (target.call(name, t, **options) for t in (x, x[:3]))
    assert codes[:3].float().equal(alone.float())
    assert scales[:3].equal(theirs)
    assert codes[3].float().isnan().sum() == 383


@pytest.mark.parametrize(("name", "options"), QUANTIZERS)
def test_the_judge_refuses_wrong_codes_and_scales(name, options):
    x, declaration = torch.randn(4, 384).bfloat16(), DECLARATIONS[name]
    x[0] *= 1e-6
    judge = Judge(Call(declaration, bind(declaration, (x,), options), ops.Config()))
    codes, scales = getattr(ops, name)(x, **options)
    assert judge.fault([codes, scales]) is None
    one_step = codes.clone()
    one_step.view(torch.uint8)[2, 7] ^= 1
    assert judge.fault([one_step, scales])[0] == "out"
    larger = scales.clone()
    larger[0] *= 1.2
    requantized = (x.view(scales.numel(), -1) / larger.view(-1, 1)).to(E4M3).view(x.shape)
    assert judge.fault([requantized, larger])[0] == "out_scale"


def random_codes(dtype, *shape):
    return (30 * torch.randn(shape)).clamp(-128, 127).to(dtype)


@pytest.mark.parametrize("name", [BLOCKS])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("codes", "rows", "width", "depth", "block", "layout"),
    [
        (E4M3, 132, 256, 512, (128, 128), "contiguous"),
        (E4M3, 3, 200, 300, (128, 128), "misaligned"),
        (E4M3, 70, 72, 192, (1, 64), "reversed"),
        (torch.int8, 21, 50, 700, (24, 256), "stepped"),
    ],
)
def test_a_block_product_against_fp64(
    target, name, dtype, codes, rows, width, depth, block, layout
):
    A, B = random_codes(codes, rows, depth), random_codes(codes, width, depth)
    groups, blocks = torch.arange(depth) // block[1], torch.arange(width) // block[0]
    As, Bs = (torch.rand(count, groups[-1] + 1) / 30 for count in (rows, blocks[-1] + 1))
    expected = (A.double() * As[:, groups]) @ (B.double() * Bs[blocks][:, groups]).T
    operands = [laid_out(t.to(target.device), LAYOUTS[layout]) for t in (A, B, As, Bs)]
    out = LAYOUTS[layout](target.randn(rows, width, dtype=dtype))
    assert_near(target.call(name, *operands, block, out=out.tensor), expected)
    out.assert_guards_intact()


@pytest.mark.parametrize("name", [BLOCKS, LINES])
@pytest.mark.parametrize(("dtype", "total"), [(torch.float32, 65792), (torch.bfloat16, 256)])
def test_small_terms_survive_a_large_one(target, name, dtype, total):
    a = torch.full((1, 1 + 16384), 1 / 8)
    a[0, 0] = 256
    a = torch.nn.functional.pad(a, (0, 511)).to(target.device)
    rows = 64 if a.is_cuda else 1  # Enough for Hopper's instructions with the short sums.
    a, b = (a.repeat(count, 1).to(E4M3) for count in (rows, 2 * rows))
    if dtype is torch.bfloat16:  # It would hide them, so the large one is taken away again.
        a[:, -1], b[:, -1] = 256, -256
    ones = torch.ones(rows, a.shape[1] // 128, device=target.device)
    rest = (b, ones, ones[:1], (128, 128)) if name == BLOCKS else (b.T, *ones[0, :2], None)
    assert ((target.call(name, a, *rest, dtype) - total).abs() <= 4).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [3, 4])
def test_slot_8_gives_whole_blocks_to_torchs_kernel(device, tokens, monkeypatch):
    def on_the_host(a, b, scale_a, scale_b, out_dtype, out):
        assert (a.stride(), b.stride()) == ((512, 1), (1, 512))
        assert (scale_a.stride(), scale_b.stride()) == ((1, 12), (1, 4))
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        out.copy_(a.float() * scale_a.repeat_interleave(128, 1) @ (b.float() * scale_b))

    if device == "cpu":
        monkeypatch.setattr(scaled, "_torch_scales_blocks", lambda device: True)
    elif not scaled._torch_scales_blocks(torch.device(device, 0)):
        pytest.skip("this torch has no such kernel for this GPU")
    kernel, calls = on_the_host if device == "cpu" else torch._scaled_mm, []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: calls.append(kernel(*a, **k)))
    A, B = random_codes(E4M3, 3, tokens, 512), random_codes(E4M3, 256, 512)
    As, Bs = torch.rand(3, tokens, 4), torch.rand(2, 4)
    given = (tensor.to(device) for tensor in (A, B, As, Bs))
    actual = ops.w8a8_block_scaled_mm(*given, output_dtype=torch.bfloat16, config=pinned(8))
    assert len(calls) == 1
    weight = B.double() * Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_near(actual, A.double() * As.repeat_interleave(128, -1) @ weight.T)


@pytest.mark.parametrize("name", [LINES])
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("codes", [torch.int8, E4M3])
@pytest.mark.parametrize(("by_row", "by_column"), [(True, True), (True, False), (False, True)])
def test_a_scaled_product_against_fp64(target, name, dtype, codes, by_row, by_column):
    a, b, bias = random_codes(codes, 37, 272), random_codes(codes, 72, 272).T, torch.randn(72)
    scale_a = torch.rand((37, 1) if by_row else (1,)) / 30
    scale_b, bias = torch.rand((1, 72) if by_column else (1,)) / 30, bias.to(dtype)
    expected = a.double() @ b.double() * scale_a * scale_b + (bias if by_row else 0)
    operands = [t.to(target.device) for t in (a, b, scale_a, scale_b, bias)]
    out = Guarded(target.randn(37, 72, dtype=dtype), padding=8)
    target.call(name, *operands[:4], operands[4] if by_row else None, dtype, out.tensor)
    assert_near(out.tensor, expected)
    out.assert_guards_intact()


def packed(values, bits, order=None):
    """A list in int32 words, from the low bits."""
    count = 32 // bits
    words = [
        sum(values[first + i] << bits * place for place, i in enumerate(order or range(count)))
        for first in range(0, len(values), count)
    ]
    return torch.tensor(words).int()


def in_marlins_order(codes, bits, is_a_8bit):
    R, C, r = (32, 32, 4) if is_a_8bit else (16, 64, 2)
    listed = [
        codes[top + u * R // 2 + r * (t % 4) + i][left + 16 * s + 8 * h + t // 4]
        for top, left in itertools.product(range(0, len(codes), R), range(0, len(codes[0]), C))
        for t, s, h, u, i in itertools.product(*map(range, (32, C // 16, 2, 2, r)))
    ]
    order = {4: ("02461357", "04152637"), 8: ("0213", "0123")}[bits][is_a_8bit]
    return packed(listed, bits, list(map(int, order))).view(len(codes) // 16, -1)


@pytest.mark.parametrize("name", ["gptq_marlin_repack", "awq_marlin_repack"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("is_a_8bit", [False, True])
def test_marlins_order(target, name, bits, is_a_8bit):
    codes = torch.randint(2**bits, (64, 128))
    if name.startswith("awq"):
        order = list(map(int, "02461357" if bits == 4 else "0213"))
        calls = [([packed(codes.flatten().tolist(), bits, order).view(64, -1)], codes)]
    else:
        words, perm = packed(codes.T.flatten().tolist(), bits).view(128, -1).T, torch.randperm(64)
        calls = [([words, perm[:0].int()], codes), ([words, perm.int()], codes[perm])]
    for tensors, rows in calls:
        given = (tensor.to(target.device) for tensor in tensors)
        actual = target.call(name, *given, 64, 128, bits, is_a_8bit)
        assert actual.cpu().equal(in_marlins_order(rows.tolist(), bits, is_a_8bit))


X, BYTES, ONE = torch.ones(4, 64), torch.ones(4, 64, dtype=torch.int8), torch.ones(1, 1)
WORDS = torch.zeros(2, 64, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (SCALED, (X, torch.ones(4)), "`scale` must hold one value"),
        (SCALED, (X.double(),), "`input` must have dtype"),
        (GROUPED, (X, 48), "`group_size` must divide 64"),
        (GROUPED, (X, 32, 0.0), "`eps` must be from"),
        (BLOCKS, (BYTES, X.to(E4M3), X[:, :1], ONE), "`B` must have dtype torch.int8"),
        (BLOCKS, (BYTES, BYTES, X[:, :2], ONE, (128, 32)), r"`Bs` must have shape \[1, 2\]"),
        (LINES, (BYTES, BYTES.T, X[:1, :4], ONE, None, torch.half), "`scale_a` must have shape"),
        (LINES, (BYTES, BYTES.T, ONE, ONE, None, torch.int32), "must be fp16, bf16 or fp32"),
        ("gptq_marlin_repack", (WORDS, WORDS[0, :0], 16, 64, 4, True), "multiples of 32 and 32"),
        ("gptq_marlin_repack", (WORDS, WORDS[0, :16] + 16, 16, 64, 4), "`perm` must be from 0"),
        ("awq_marlin_repack", (WORDS, 16, 64, 4), r"must have shape \[16, 8\]"),
    ],
)
def test_a_bad_call_names_its_fault(name, arguments, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        getattr(ops, name)(*arguments)
