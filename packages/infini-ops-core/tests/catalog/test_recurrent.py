"""The gated delta rule, the causal convolution and the gated norm, held to loops in fp64."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

import infini.ops as ops
from support import FLOATS, Target, pinned
from support.layouts import aligned_layout, random_layout
from support.variants import each_variant

RULE, CONV, NORM = "gated_delta_rule", "causal_conv1d", "rms_norm_gated"
BOTH = pytest.mark.parametrize("name", [RULE, CONV])
SLOW = pytest.mark.exhaustive_if_interpreted
BY_TOKEN = ("q", "k", "v", "g", "beta", "x")


def rule_step(a, state, q, k, v, g, beta):
    if "A_log" in a:
        g, beta = -a["A_log"].exp() * functional.softplus(g + a["dt_bias"]), beta.sigmoid()
    if a.get("use_qk_l2norm"):
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    out = torch.empty_like(v)
    for head, held in enumerate(state):
        shared = head * len(k) // len(v)
        held *= g[head].exp()
        held += torch.outer(k[shared], beta[head] * (v[head] - k[shared] @ held))
        out[head] = q[shared] @ held / math.sqrt(len(held))
    return out


def conv_step(a, state, x):
    latest = torch.cat([state, x[:, None]], 1)
    state.copy_(latest[:, 1:])
    return functional.silu((latest[:, -a["weight"].shape[1] :] * a["weight"]).sum(1) + a["bias"])


def looped(name, given):
    """The outputs and the states, a token at a time."""
    a = {key: value.cpu() if torch.is_tensor(value) else value for key, value in given.items()}
    a |= {k: v.double() for k, v in a.items() if torch.is_tensor(v) and v.is_floating_point()}
    out, rows = torch.zeros_like(a.get("v", a.get("x"))), [a[key] for key in BY_TOKEN if key in a]
    batch, tokens = out.shape[:2]
    offsets = a.get("cu_seqlens", torch.arange(batch + 1) * tokens).tolist()
    for i, (first, end) in enumerate(itertools.pairwise(offsets)):
        slot = int(a["state_indices"][i]) if "state_indices" in a else i
        for token in range(first, end) if slot >= 0 else ():
            if token == first and "has_initial_state" in a and not a["has_initial_state"][i]:
                a["state"][slot] = 0
            place, step = divmod(token, tokens), rule_step if name == RULE else conv_step
            out[place] = step(a, a["state"][slot], *(row[place] for row in rows))
    return out, a["state"]


def problem(target, name, batch, tokens, states, dtype=torch.float32, depth=16, width=24):
    def randn(*shape):
        return target.randn(*shape, dtype=dtype)

    if name == CONV:
        given = {"weight": randn(width, 4), "bias": randn(width), "activation": "silu"}
        return given | {"x": randn(batch, tokens, width), "state": randn(states, width, 3)}
    given = {key: randn(batch, tokens, 2, depth) for key in "qk"}
    given |= {"v": randn(batch, tokens, 4, width), "state": target.randn(states, 4, depth, width)}
    given |= {"g": -target.randn(batch, tokens, 4).abs() / 16, "use_qk_l2norm": True}
    return given | {"beta": randn(batch, tokens, 4).sigmoid()}


def placed(target, **lists):
    return {key: torch.tensor(values, device=target.device) for key, values in lists.items()}


def assert_near(actual, wanted):
    slack = 2e-5 if actual.dtype is torch.float32 else torch.finfo(actual.dtype).eps
    bound = slack * (wanted.abs() + wanted.nan_to_num().square().mean().sqrt())
    assert actual.isnan().cpu().equal(wanted.isnan())
    assert not ((actual.cpu().double() - wanted).abs() > bound).any()


def assert_as_looped(target, name, given):
    out, state = looped(name, given)
    actual = target.call(name, **given)
    assert_near(actual, out)
    assert_near(given["state"], state)
    return actual


@BOTH
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=SLOW) for s in (1, 2, 3))])
def test_random_problems(target, name, dtype, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 1, 2, 5, 67]) for _ in range(4)] if seed % 2 else None
    batch, tokens = (1, sum(lengths) + 2) if lengths else (4, [1, 66][seed // 2])
    depth, width = rng.choice([(16, 24), (40, 150), (7, 3)])
    given = problem(target, name, batch, tokens, 6, dtype, depth, width)
    given |= placed(target, state_indices=rng.sample(range(-1, 6), 4))
    given |= placed(target, has_initial_state=[rng.random() < 0.7 for _ in range(4)])
    if lengths:
        given |= placed(target, cu_seqlens=[*itertools.accumulate(lengths, initial=1)])
    if name == RULE and seed in (0, 3):
        given |= {"A_log": target.randn(4) - 2, "dt_bias": target.randn(4, dtype=dtype)}
    given["out"] = torch.full_like(given.get("v", given.get("x")), math.nan)
    guarded = {
        key: (aligned_layout if (name, key) == (RULE, "state") else random_layout)(value, rng)
        for key, value in given.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    assert_as_looped(target, name, given | {key: g.tensor for key, g in guarded.items()})
    for each in guarded.values():
        each.assert_guards_intact()


@pytest.mark.parametrize("name", [RULE])
@pytest.mark.parametrize("decays", [[-30.0], [-3e4, 0, -0.01, -0.02], [-math.inf, 0, 0, 0, -0.1]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@SLOW
def test_steep_decays(target, name, decays, dtype):
    given = problem(target, name, 1, 64, 1, dtype)
    given["g"][0] = torch.tensor((decays * 64)[:64])[:, None]
    assert assert_as_looped(target, name, given).isfinite().all()


@pytest.mark.parametrize("name", [RULE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0, 0.2])
@SLOW
def test_one_key_that_is_written_again_and_again(target, name, dtype, spread):
    """The system of a chunk is then all ones, whose powers grow past 1e17."""
    given = problem(target, name, 1, 64, 1, dtype)
    given["k"][:] = given["k"][:, :1] + spread * given["k"]
    given["g"][:], given["beta"][:] = 0, 1
    assert_as_looped(target, name, given)


@pytest.mark.parametrize("name", [RULE])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[130], pytest.param([63, 1, 0, 64, 129, 2, 65], marks=SLOW)])
def test_long_sequences_end_anywhere_in_a_chunk(target, name, dtype, lengths):
    count = len(lengths)
    given = problem(target, name, 1, sum(lengths) + 70, count, dtype, 128, 72)
    given |= placed(target, cu_seqlens=[*itertools.accumulate(lengths, initial=66)])
    given |= placed(target, state_indices=[0, 1, 2, -1, 6, 5, 4][:count])
    for key in given.keys() & BY_TOKEN:
        given[key][0, :66] = given[key][0, -4:] = math.nan
    assert_as_looped(target, name, given | {"out": torch.full_like(given["v"], math.nan)})


@pytest.mark.parametrize("name", [RULE])
@pytest.mark.parametrize("lengths", [[1, 0, 3, 1], [300, 33]])
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (40, 136)])
@SLOW
def test_each_variant(target, name, lengths, depth, width):
    if target.maker in ("torch", "cpu"):
        pytest.skip("it has none")
    given = problem(target, name, 1, sum(lengths), len(lengths), torch.bfloat16, depth, width)
    given |= placed(target, cu_seqlens=[*itertools.accumulate(lengths, initial=0)])
    given |= {"A_log": target.randn(4) - 4, "dt_bias": target.randn(4)}
    (out, state), before = looped(name, given), given["state"].clone()
    count = 0
    for actual in each_variant(name, target.slot(name), given):
        assert_near(actual, out)
        assert_near(given["state"], state)
        given["state"].copy_(before)
        count += 1
    if target.maker == "vendor":  # Two that go by token, and the one for chunks.
        assert count == 3


@BOTH
@pytest.mark.parametrize(("depth", "width"), [(128, 128), (16, 24)])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@SLOW
def test_another_slot_carries_on_from_the_state(target, name, depth, width, is_first, dtype):
    given = problem(target, name, 1, 70, 1, dtype, depth, width)
    out, state = looped(name, given)
    for part in (slice(65), slice(65, 66), slice(66, 70)):
        some = given | {key: given[key][:, part] for key in BY_TOKEN if key in given}
        if (part.start is None) == is_first:
            actual = target.call(name, **some)
        else:
            actual = getattr(ops, name)(**some, config=pinned(8))
        assert_near(actual, out[:, part])
    assert_near(given["state"], state)


@pytest.mark.parametrize("name", [RULE])
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, -1])
def test_a_nan_in_a_state_reaches_its_column_and_no_other(target, name, bits):
    given = problem(target, name, 1, 32, 1, torch.bfloat16)
    given["state"].view(torch.int32)[0, 1, 2, 3] = bits
    assert assert_as_looped(target, name, given).isnan().sum() == 32


@BOTH
def test_padding_gives_zeros_and_changes_no_state(target, name):
    given = problem(target, name, 3, 1, 5) | placed(target, state_indices=[-1, 0, 3])
    for key in given.keys() & BY_TOKEN:
        given[key][0] = math.nan
    before = given["state"].clone()
    assert not assert_as_looped(target, name, given)[0].any()
    assert [not a.equal(b) for a, b in zip(before, given["state"], strict=True)] == [1, 0, 0, 1, 0]


@BOTH
def test_a_sequence_sees_nothing_of_its_neighbour_or_of_an_old_state(target, name):
    given = problem(target, name, 1, 7, 2)
    given |= placed(target, cu_seqlens=[0, 2, 7], has_initial_state=[False, False])
    given["state"][:] = math.nan
    assert assert_as_looped(target, name, given).isfinite().all()
    for key in given.keys() & BY_TOKEN:
        given[key][0, :2] = math.nan
    assert_near(target.call(name, **given)[:, 2:], looped(name, given)[0][:, 2:])


@BOTH
@pytest.mark.parametrize("slot", [0, 8])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"state_indices": [0, 2]}, "`state_indices` must be under 2"),
        *(
            ({"cu_seqlens": c}, "must rise within 0 to 4")
            for c in ([0, 3, 2], [0, 2, 5], [-1, 0, 4])
        ),
    ],
)
def test_on_the_host_a_bad_index_raises_before_anything_is_written(name, slot, wrong, message):
    host = Target("cpu")
    given = problem(host, name, 1, 4, 2) | placed(host, **{"cu_seqlens": [0, 1, 4]} | wrong)
    before = given["state"].clone()
    with pytest.raises(IndexError, match=message):
        getattr(ops, name)(**given, config=pinned(slot))
    assert given["state"].equal(before)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (RULE, lambda a: {"state": a["state"].mT}, r"`state` must have shape \[2, 4, 16, 24\]"),
        (RULE, lambda a: {"state": a["state"].half()}, "`state` must have dtype torch.float32"),
        (RULE, lambda a: {"v": a["v"][:, :, :3]}, "`v` has 3 heads"),
        (RULE, lambda a: {"dt_bias": torch.ones(4)}, "`dt_bias` needs `A_log`"),
        (RULE, lambda a: {"cu_seqlens": torch.arange(3)}, "a batch of 1"),
        (CONV, lambda a: {"state": a["state"][..., :2]}, "at least 3 inputs"),
        (CONV, lambda a: {"state": None, "state_indices": torch.arange(2)}, "need a `state`"),
        (CONV, lambda a: {"activation": "relu"}, "`activation` must be one of"),
    ],
)
def test_errors(name, change, message):
    given = problem(Target("cpu"), name, 2, 3, 2)
    with pytest.raises(ops.InfiniOpsError, match=message):
        getattr(ops, name)(**given | change(given))


@pytest.mark.parametrize("name", [CONV])
def test_a_convolution_without_a_state_is_torchs(target, name):
    x, weight = target.randn(2, 33, 9).mT, target.randn(33, 4)
    wanted = functional.conv1d(
        x.mT.cpu().double(), weight[:, None].cpu().double(), padding=3, groups=33
    )
    assert_near(target.call(name, x, weight), wanted[..., :9].mT)


@pytest.mark.parametrize("name", [NORM])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_norm_comes_before_the_gate(target, name, dtype):
    (x, g), (weight, bias) = target.randn(2, 5, 128, dtype=dtype), target.randn(2, 128)
    wide = [tensor.cpu().double() for tensor in (x, g, weight, bias)]
    norm = wide[0] / (wide[0].square().mean(1, keepdim=True) + 0.25).sqrt()
    wanted = (norm * wide[2] + wide[3]) * wide[1] * wide[1].sigmoid()
    assert_near(target.call(name, x, g, weight, bias, 0.25), wanted)
