"""What a signal handler raises reaches the caller, and is never taken for a slot's fault."""

import signal

import pytest
import torch

import infini.ops as ops
from infini.ops.plugin import Implementation
from support import run_python
from support.backends import plain_add


@pytest.fixture(params=[TimeoutError, RuntimeError, SystemExit])
def error(request):
    def handler(number, frame):
        raise request.param("time is up")

    before = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    assert signal.signal(signal.SIGUSR1, before) is handler


@pytest.mark.parametrize(
    "step", ["declines", "prepare", "variants", "check", "timing", "swallowed"]
)
def test_it_passes_through_each_step_of_a_tuning(install, error, step):
    pending, runs = {step}, []

    def reach(name):
        if name in pending:
            pending.clear()
            signal.raise_signal(signal.SIGUSR1)

    def run(*arguments):
        runs.append(1)
        reach("check" if len(runs) < 6 else "timing")
        try:
            reach("swallowed")
        except BaseException:
            raise KeyError("unrelated") from None
        plain_add(*arguments)

    hooks = {
        "declines": lambda call: reach("declines"),
        "prepare": lambda call, variant: reach("prepare") or run,
        "variants": lambda call: reach("variants") or [],
    }
    install("acme", Implementation("add", 21, **hooks))
    x = torch.ones(4)
    with pytest.raises(error, match=r"^time is up$") as caught:
        ops.add(x, x)
    assert (caught.type, ops.tuning.lookup(ops.add, x, x)) == (error, None)
    assert list(ops.explain(ops.add, x, x).timings) == [0, 8, 21]


def test_a_backend_is_not_dropped_for_one_that_it_wraps(install, error):
    pending = [signal.SIGUSR1]

    def owns(device):
        try:
            while pending:
                signal.raise_signal(pending.pop())
        except BaseException as cause:
            raise ImportError("wrapped") from cause
        return True

    install("acme", Implementation("add", 21, plain_add), owns=owns)
    x = torch.ones(4)
    with pytest.raises(error, match=r"^time is up$"):
        ops.add(x, x)
    assert 21 in ops.explain(ops.add, x, x).timings


def test_a_slots_own_timeout_is_its_fault(install, error):
    def run(*arguments):
        raise TimeoutError("its lock")

    install("acme", Implementation("add", 21, run))
    assert "its lock" in ops.explain(ops.add, torch.ones(4), 1).declined[21]


def test_an_alarm_at_any_moment_of_a_first_call_is_raised():
    code = """
    import os, signal, sys, time, torch, infini.ops as ops

    def handler(number, frame):
        fired.append(1)
        raise TimeoutError

    def attempt(delay):
        x, raised = torch.ones(8, 64), False
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            ops.linear(x, x)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except TimeoutError:
            raised = True
        choice = ops.explain(ops.linear, x, x)
        result = ops.linear(x, x).unique().item()
        print(raised, bool(fired), list(choice.timings), result, flush=True)

    fired = []
    signal.signal(signal.SIGALRM, handler)
    torch.set_num_threads(1)
    for step in range(30):
        os.environ["INFINI_OPS_TUNING_PATH"] += "x"
        if os.fork() == 0:
            attempt(2e-4 * 1.25**step)
            os._exit(0)
        os.wait()
    """
    finished = run_python(code, fresh=True, CUDA_VISIBLE_DEVICES="")
    lines = finished.stdout.splitlines()
    assert len(lines) == 30, finished.stderr
    assert set(lines) - {"False False [0, 8] 64.0"} == {"True True [0, 8] 64.0"}
