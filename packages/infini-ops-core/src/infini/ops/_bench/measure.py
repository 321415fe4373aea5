"""Runs one case: each slot's accuracy, and its time beside eager torch."""

from __future__ import annotations

import contextlib
import functools
import platform as host
from collections.abc import Callable
from typing import Any

import torch

from infini.ops._bench import ceilings
from infini.ops._bench.devices import choose_platform
from infini.ops._bench.job import CaseError, Code, Job, Tensors
from infini.ops._bench.results import Result, SlotResult
from infini.ops._bench.timing import time_in_turn
from infini.ops._bench.verdict import Judge
from infini.ops._bench.workloads import spell
from infini.ops._config import Config
from infini.ops._dispatch import operator_for
from infini.ops._dispatch.explain import explain
from infini.ops._errors import InfiniOpsError, UnsupportedError, describe
from infini.ops._registry.platform import Platform
from infini.ops._registry.registry import REGISTRY
from infini.ops._registry.slot import Slot
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Work
from infini.ops.declare._sizes import span_bytes, stored_bytes
from infini.ops.tuning._verification import is_out_of_memory

Announce = Callable[[str], None]


def measure(job: Job, announce: Announce) -> Result:
    """`announce` hears of each step, so that a crash can be laid to one."""
    result = Result.of(job)
    if job.problem:
        return result.fail(Code.BAD_CASE, job.problem)
    try:
        announce("opening the device")
        platform = _platform_of(job)
        result.details.device = str(platform.device)
        result.environment = dict(platform.environment, python=host.python_version())
        with platform.placement.on(None), torch.no_grad(), job.switches():
            _Run(job, platform, result, announce).run()
    except CaseError as error:
        result.fail(error.code, str(error))
    except Exception as error:
        remedy = "free some memory" if is_out_of_memory(error) else "check the device and driver"
        result.fail(Code.FAILED, f"{describe(error)}; {remedy}, and run the case again")
    return result


def _platform_of(job: Job) -> Platform:
    try:
        return choose_platform(job.device)
    except InfiniOpsError as error:
        raise CaseError(Code.UNAVAILABLE, str(error)) from None


def work_of(call: Call) -> Work:
    """Unless it says otherwise, each tensor moves once, and twice if it is changed in place."""
    declaration = call.declaration
    if declaration.work:
        return declaration.work(call)
    tensors = declaration.tensors(call.arguments)
    moved = sum(stored_bytes(tensor) * (1 + parameter.mutated) for parameter, tensor in tensors)
    return Work(declaration.flops(*call.arguments), moved)


def eager_call(call: Call) -> Callable[[], Any] | None:
    """Runs it once. `None` if torch has no such call, or refuses these arguments."""
    try:
        if (eager := call.declaration.eager and call.declaration.eager(call)) is None:
            return None
        run = functools.partial(eager, *call.arguments)
        run()
    except (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    return run


def allocated_call(job: Job, platform: Platform) -> Call:
    """Refuses a case that is invalid or too large before it allocates."""
    declaration, device = REGISTRY.declaration(job.operator), platform.device
    assert declaration is not None
    assert job.values is not None
    planned = []
    try:
        with contextlib.suppress(UnsupportedError):  # Its outputs are known only from real tensors.
            planned = declaration.tensors(job.values(Tensors(torch.device("meta"))))
        # Each tensor and its fp32 copy; for those written, also the reference and the comparison.
        size = sum(
            span_bytes(tensor) + tensor.numel() * (24 if p.is_output or p.mutated else 4)
            for p, tensor in planned
        )
        if not platform.runtime.has_memory(device, size):
            raise CaseError(
                Code.BAD_CASE,
                f"it needs {size / 2**30:.1f} GiB, more than {device} has free; make it smaller",
            )
        return Call(declaration, job.values(Tensors(device)), Config())
    except InfiniOpsError as error:
        raise CaseError(Code.BAD_CASE, str(error)) from None


def bound_to(
    call: Call, function: Callable[..., Any], *leading: Any, **controls: Any
) -> Callable[[], Any]:
    given = list(zip(call.declaration.canonical, call.arguments, strict=True))
    keywords = {parameter.name: value for parameter, value in given if parameter.keyword_only}
    arguments = [value for parameter, value in given if not parameter.keyword_only]
    return functools.partial(function, *leading, *arguments, **keywords, **controls)


class _Run:
    def __init__(self, job: Job, platform: Platform, result: Result, announce: Announce) -> None:
        self._job, self._platform, self._result, self._announce = job, platform, result, announce
        self._slots = list(platform.slots[job.operator].values())
        if job.slot is not None:
            try:
                self._slots = [platform.slot(job.operator, job.slot)]
            except InfiniOpsError as error:
                raise CaseError(Code.UNAVAILABLE, str(error)) from None
        announce("making the tensors and the reference")
        self._call = call = allocated_call(job, platform)
        if call.declaration.substitutes(*call.arguments) is None:
            raise CaseError(
                Code.BAD_CASE,
                "its result cannot be checked; use no dropout, give each sequence its own "
                "blocks, and keep a loss to 2**26 logits",
            )
        try:
            self._judge = Judge(call, job.tolerance)
        except (ValueError, IndexError, TypeError, NotImplementedError, OverflowError) as error:
            message = f"`{job.operator}` cannot take these values: {error}; correct the case"
            raise CaseError(Code.BAD_CASE, message) from None
        self._operator = operator_for(call.declaration)
        self._runs: dict[int, Callable[[], object]] = {}

    def _check(self, entry: SlotResult, **controls: Any) -> None:
        self._announce(f"running slot {entry.index} (`{entry.backend}`)")
        run = self._runs[entry.index] = bound_to(self._call, self._operator, **controls)
        try:
            entry.message, entry.relative_error = self._judge.check(run)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            entry.message = f"raised {describe(error)}"
        entry.accuracy = "FAIL" if entry.message else "PASS"

    def _try_slot(self, slot: Slot) -> SlotResult:
        entry = SlotResult(slot.index, slot.backend.name)
        self._announce(f"preparing slot {entry.index} (`{entry.backend}`)")
        prepared = slot.prepare(self._call)
        if not isinstance(prepared, str):
            self._check(entry, config=Config(implementation_index=slot.index, strict=True))
        else:
            entry.message = prepared
            entry.accuracy = "FAIL" if prepared.startswith("raised ") else None
        return entry

    def _require_right(self, entry: SlotResult) -> None:
        """At once: after a device fault, nothing that follows can be trusted."""
        if entry.accuracy == "FAIL":
            raise CaseError(
                Code.FAILED,
                f"slot {entry.index} (`{entry.backend}`): {entry.message}; report it to that "
                "backend's maintainers with this case",
            )

    def run(self) -> None:
        job, result, details = self._job, self._result, self._result.details
        pin = [] if job.slot is None else [f"slot={job.slot}"]
        words = [job.operator, self._platform.device.type, *pin, spell(self._call.arguments)]
        details.call = " ".join(words)
        details.flops, details.bytes = work_of(self._call)
        for slot in self._slots:
            details.slots.append(self._try_slot(slot))
            self._require_right(details.slots[-1])
        result.slot = self._choose()
        self._time()

    def _choose(self) -> SlotResult:
        """The slot that serves a plain call is checked and timed through one."""
        entries = {entry.index: entry for entry in self._result.details.slots}
        if self._job.slot is not None:
            entry = entries[self._job.slot]
            if entry.accuracy is None:
                raise CaseError(
                    Code.UNAVAILABLE,
                    f"slot {entry.index} (`{entry.backend}`) declines the call: {entry.message}; "
                    "change the case, or remove `implementation_index`",
                )
            return entry
        self._announce("tuning")
        self._judge.reset()
        choice = bound_to(self._call, explain, self._operator)()
        entry = entries[choice.implementation_index]
        entry.variant = choice.variant
        self._check(entry)
        self._require_right(entry)
        return entry

    def _time(self) -> None:
        job, platform, details = self._job, self._platform, self._result.details
        self._announce("running torch's own call")
        runs, eager = list(self._runs.values()), eager_call(self._call)
        self._announce("timing")
        self._judge.reset()
        timings = time_in_turn(
            platform, [*runs, eager] if eager else runs, job.warmup, job.iterations
        )
        entries = [entry for entry in details.slots if entry.index in self._runs]
        for entry, timing in zip(entries, timings, strict=False):
            entry.latency_ms, entry.noise = timing.seconds * 1e3, timing.noise
        details.torch_latency_ms = timings[-1].seconds * 1e3 if eager else None
        details.ceiling_bytes_per_second = ceilings.bytes_per_second(platform, details.bytes)
        if self._call.declaration.accuracy.is_product and details.flops:
            dtype = self._call.results[0].dtype
            details.ceiling_flops_per_second = ceilings.flops_per_second(platform, dtype)
