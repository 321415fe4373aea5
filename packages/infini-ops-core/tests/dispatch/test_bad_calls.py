"""A bad call raises an error that names its cause, and writes nothing."""

import itertools
import random

import pytest
import torch

import infini.ops as ops
from infini.ops import _native
from support import DEVICES

# The call, in terms of `t(*shape)` and a [13, 4] `out`; the builtin; a part of the message.
BAD_CALLS = [
    ("add(t(13, 4), t(5, 9), out)", ValueError, r"`input` \[13, 4\] and `other` \[5, 9\]"),
    ("add(t(13, 4), t(13, 4), out[0, :1])", ValueError, r"`out` has shape \[1\]"),
    ("add(t(4), t(4), out)", ValueError, "`out` has shape"),
    ("add(t(13, 4), t(13, 4).to('meta'), out)", ValueError, "`other` is on meta"),
    ("add(t(13, 4), 1, out, implementation_index=17)", ValueError, "17 is not a registered slot"),
    ("add(t(13, 4), 1, out, implementation_index=-1)", ValueError, "from 0 to 31"),
    ("add(t(13, 4), 1, out, implementation_index='8')", TypeError, "must be an integer"),
    ("add(t(13, 4), 1, out, config=8)", TypeError, "`config` must be"),
    ("add(t(13, 4), 1, out, stream='s')", TypeError, "`stream` must be"),
    ("add(t(13, 4), 1, out, stream=-1)", ValueError, "no stream's handle"),
    ("add(t(13, 4))", TypeError, "`other` is missing"),
    ("add(t(13, 4), 1, 1, out, out)", TypeError, "at most 4"),
    ("add(t(13, 4), 1, out=out, input=1)", TypeError, "`input` is given twice"),
    ("add(t(13, 4), 1, output=out)", TypeError, "no parameter `output`"),
    ("add([1], 1, out)", TypeError, "`input` must be a tensor"),
    ("add(t(13, 4), 1, t(13, 4), out=out)", TypeError, "`alpha` must be a number"),
    ("add(t(13, 4).long(), 1, 0.5, out)", TypeError, "`alpha` cannot be a float"),
    ("add(t(13, 4), 1, out.long())", TypeError, "`out` has dtype torch.int64"),
    ("add(t(13, 4).to_sparse(), 1, out)", TypeError, "`input` is sparse"),
    ("sub(t(13, 4).bool(), 1, out)", TypeError, "booleans"),
    ("div(t(13, 4), 1, 'up', out)", ValueError, "`rounding_mode`"),
    ("cast(t(4))", TypeError, "`out` or `dtype`"),
    ("cast(t(13, 4), out, dtype=torch.half)", TypeError, "`out` has dtype"),
    ("cast(t(4), out)", ValueError, "`out` has shape"),
    ("copy(t(2, 13, 4), out=out)", ValueError, "does not broadcast"),
    ("copy(t(13, 4).to('meta'), out=out)", ValueError, "meta"),
    ("copy(t(13, 4), out)", TypeError, "`non_blocking` must be a bool"),
    ("fill(t(13, 4), t(2), out)", ValueError, "0-d tensor"),
    ("cat([], 0, out)", ValueError, "is empty"),
    ("cat([t(13, 4), 3], 0, out)", TypeError, "holds a int"),
    ("cat([t(13, 4)], 2, out)", IndexError, "`dim` is 2"),
    ("cat([t(13, 4)], 2**70, out)", IndexError, "`dim` is"),
    ("cat([t(), t()])", IndexError, "0 dimensions"),
    ("cat([t(6, 4), t(7, 5)], 0, out)", ValueError, "only in dimension 0"),
    ("mm(t(13, 3), t(5, 4), out)", ValueError, "inner sizes"),
    ("mm(t(1, 13, 3), t(3, 4), out)", ValueError, "2 dimensions"),
    ("mm(t(13, 3), t(3, 4).half(), out)", TypeError, "`mat2` has torch.float16"),
    ("bmm(t(1, 2, 2), t(3, 2, 2))", ValueError, "batch sizes"),
    ("matmul(t(3), t(3, 4), out, True, False)", ValueError, "to be transposed"),
    ("gemm(t(13, 3), t(3, 4), t(5), y=out)", ValueError, "`c`"),
    ("linear(t(13, 3), t(4, 3), t(13), out)", ValueError, "`bias`"),
    ("rms_norm(t(13, 4), t(5), out)", ValueError, "`weight` has shape"),
    ("rms_norm(t(13, 4).long(), t(4), out)", TypeError, "floating-point"),
    ("silu_and_mul(t(13, 9), out)", ValueError, "must be even"),
    ("add(out[1:], out[1:], out[:-1])", ValueError, "`out` overlaps `input`"),
    ("add(t(13, 4), out[0], out)", ValueError, "`out` overlaps `other`"),
    ("add(t(13, 4), 1, out[0].expand(13, 4))", ValueError, "overlaps itself"),
    ("add(t(3, 3), 1, out.as_strided((3, 3), (2, 1)))", ValueError, "overlaps itself"),
    ("copy(out[:4].T, out=out[:4])", ValueError, "overlaps `src`"),
    ("mm(out, t(4, 4), out)", ValueError, "`out` overlaps `input`"),
    ("cat([out[:6], t(7, 4)], 0, out)", ValueError, "overlaps `tensors`"),
    ("rms_norm(t(13, 4), out[3], out)", ValueError, "overlaps `weight`"),
    ("silu_and_mul(out, out[:, :2])", ValueError, "overlaps `input`"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("source", "builtin", "cause"), BAD_CALLS, ids=[row[0] for row in BAD_CALLS]
)
def test_bad_call(route, device, source, builtin, cause):
    out = torch.randn(13, 4, device=device)
    before = out.clone()
    names = {"t": lambda *shape: torch.ones(shape, device=device), "out": out, "torch": torch}
    for _ in range(2):
        with pytest.raises(builtin, match=cause) as caught:
            eval(source, vars(ops) | names)
        assert isinstance(caught.value, ops.InfiniOpsError)
        assert str(caught.value).startswith(f"`{source.partition('(')[0]}`")
    assert torch.equal(out, before)


@pytest.mark.gpu
def test_host_and_gpu_tensors_do_not_mix():
    host, gpu = torch.ones(4), torch.ones(4, device="cuda")
    for arguments in [(host, gpu, gpu), (gpu, gpu, host), (gpu[0], gpu[0], host[0])]:
        with pytest.raises(ValueError, match="move them to one device"):
            ops.add(*arguments)
    assert host.tolist() == gpu.tolist() == [1] * 4


def test_a_failed_build_leaves_no_plan():
    with pytest.raises(ValueError, match="broadcast"):
        ops.add(torch.ones(2), torch.ones(3))
    assert _native.count_plans(ops.add) == 0


def test_torchs_own_errors_name_the_operator():
    with pytest.raises(ops.InfiniOpsError, match="`div` failed in slot 8: ZeroDivisionError"):
        ops.div(torch.ones(2).long(), 0, "floor")


@pytest.mark.parametrize(
    "options",
    [
        {"auto_select": "no"},
        {"implementation_index": 32},
        {"strict": None},
        {"extension": {"a": ...}},
    ],
    ids=str,
)
def test_bad_config(options):
    with pytest.raises(ops.InfiniOpsError, match=next(iter(options))):
        ops.Config(**options)


@pytest.mark.parametrize(
    "name",
    [
        "INFINI_OPS_TUNING",
        "INFINI_OPS_TUNING_WARMUP",
        "INFINI_OPS_TUNING_REPEAT",
        "INFINI_OPS_TRACE_CALLS",
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "-3")
    with pytest.raises(ValueError, match=f"`{name}` is '-3'"):
        ops.add(torch.ones(2), 1)


def test_overlap_is_checked_on_a_warm_plan(target):
    x, y = target.randn(2, 64)
    target.call("add", x[4:], x[4:], y[:-4])
    with pytest.raises(ValueError, match="overlaps"):
        target.call("add", x[4:], x[4:], x[:-4])


def test_overlap_verdicts_match_enumeration():
    rng, buffer = random.Random(0), torch.zeros(400)
    config = ops.Config(auto_select=False)

    def view(shape):
        strides, start = [rng.randint(0, 14) for _ in shape], rng.randint(0, 12)
        places = [
            start + sum(i * stride for i, stride in zip(index, strides, strict=True))
            for index in itertools.product(*map(range, shape))
        ]
        return buffer.as_strided(shape, strides, start), places

    verdicts = set()
    for _ in range(1500):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        (source, read), (out, written) = view(shape), view(shape)
        is_bad = len(set(written)) < len(written) or bool(read != written and {*read} & {*written})
        try:
            ops.mul(source, 2, out, config=config)
        except ValueError:
            assert is_bad, (shape, source.stride(), out.stride())
        else:
            assert not is_bad, (shape, source.stride(), out.stride())
        verdicts.add(is_bad)
    assert verdicts == {True, False}
