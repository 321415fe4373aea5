"""Holds one slot to the reference, which runs on the host."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from infini.ops._bench.workloads import spell
from infini.ops._config import TORCH_SLOT
from infini.ops._errors import InfiniOpsError, UnsupportedError, describe
from infini.ops._registry.registry import REGISTRY
from infini.ops._registry.runtime import device_module
from infini.ops.declare._declaration import Declaration
from infini.ops.declare._dtypes import FLOATS
from infini.ops.testing._guarded import LAYOUTS
from infini.ops.testing._samples import Values, samples, with_other_numbers
from infini.ops.testing._subjects import Subject
from infini.ops.testing._trial import Sample, Trial
from infini.ops.testing._unplanned import fault_of

_DENSE = LAYOUTS["dense"]
_SHOWN_FAILURES = 5
_REFUSALS = (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError)
# Each variant of a kernel that compiles is checked on this many calls.
_COMPILED_VARIANT_CALLS = 2


@dataclass
class Report:
    subject: Subject
    passed: int = 0
    declined: collections.Counter[str] = field(default_factory=collections.Counter)
    failures: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """The first few."""
        if not self.passed and not self.failures:
            if not self.declined:
                return ["no sample is valid, so nothing was checked; give it `samples`"]
            return [f"it declined every call, so nothing was checked: {'; '.join(self.declined)}"]
        hidden = len(self.failures) - _SHOWN_FAILURES
        return self.failures[:_SHOWN_FAILURES] + [f"and {hidden} more"] * (hidden > 0)


def _spell(declaration: Declaration, values: Sequence[Any]) -> str:
    given = zip(declaration.parameters, values, strict=False)
    return ", ".join(f"{p.name}={spell([value])}" for p, value in given)


class _Checker:
    def __init__(self, subject: Subject) -> None:
        self._subject, self.report = subject, Report(subject)
        self._platform = REGISTRY.platform(subject.device)
        self._slot = self._platform.slot(subject.operator, subject.index)
        declaration = REGISTRY.declaration(subject.operator)
        assert declaration is not None
        self._declaration = declaration
        self._may_lack_kernel = False
        self._variant_calls = collections.Counter[str]()

    def _record(self, fault: str | None, how: str, values: Sequence[Any]) -> None:
        if fault:
            self.report.failures.append(f"{fault} ({how}: {_spell(self._declaration, values)})")

    def _attempt(
        self, how: str, trial: Trial, run: Callable[[Trial], None] = Trial.run, variant: str = ""
    ) -> bool:
        """Whether it passed."""
        prepared = self._slot.prepare(trial.call, variant)
        if isinstance(prepared, str) and not prepared.startswith("raised "):
            self.report.declined[prepared] += 1
            return False
        try:
            if variant and not isinstance(prepared, str):
                plan = prepared.plan(trial.call, self._platform.placement)
                plan.repeat([trial.call.arguments], 1)
            else:
                run(trial)
            fault = prepared if isinstance(prepared, str) else trial.fault()
        except Exception as error:
            # As for integer products on CUDA.
            if self._may_lack_kernel and isinstance(error, UnsupportedError):
                self.report.declined["torch has no kernel for the dtype on this device"] += 1
                return False
            fault = prepared if isinstance(prepared, str) else f"raised {describe(error)}"
        self._record(fault, how, trial.call.arguments)
        self.report.passed += not fault and not trial.call._is_empty
        return not fault

    def _check_variants(self, sample: Sample) -> None:
        call = Trial(self._subject, sample, _DENSE).call
        try:
            variants = [*self._slot.variants(call), *self._slot.extra_variants(call)]
        except Exception as error:
            self._record(f"raised {describe(error)}", "listing variants", call.arguments)
            return
        for variant in dict.fromkeys(filter(None, variants)):
            self._variant_calls[variant] += 1
            if not self._slot.compiles or self._variant_calls[variant] <= _COMPILED_VARIANT_CALLS:
                trial = Trial(self._subject, sample, _DENSE)
                self._attempt(f"variant `{variant}`", trial, variant=variant)

    def _check_variations(self, sample: Sample, values: Values) -> None:
        """The choice for a dense call serves all of these."""
        for pair in sample.in_place_pairs():
            self._attempt("in place", Trial(self._subject, sample, _DENSE, pair))
        for how, varied in with_other_numbers(sample.call, values):
            try:
                other = Sample(self._declaration, varied)
            except _REFUSALS:
                continue  # The operator does not take that number.
            self._attempt(how, Trial(self._subject, other, _DENSE))

    def _check_unplanned(self, values: Values) -> None:
        try:
            fault = fault_of(self._subject, self._declaration, values)
        except UnsupportedError as error:
            self.report.declined[str(error)] += 1
            return
        self._record(fault, "dense", values)
        self.report.passed += not fault

    def _check_dtype(self, dtype: torch.dtype, layouts: Sequence[str]) -> None:
        subject, declaration = self._subject, self._declaration
        is_usual = dtype in FLOATS
        self._may_lack_kernel = subject.index == TORCH_SLOT and not is_usual
        needs_stream = is_usual and hasattr(device_module(subject.device), "Stream")
        for values in samples(self._slot, declaration, dtype, self._platform.kv_cache_layout):
            if not declaration.writable:
                self._check_unplanned(values)
                continue
            tensors = [tensor for _, tensor in declaration.tensors(values)]
            try:
                sample = Sample(declaration, values)
            except _REFUSALS as error:
                # Else its indices do not fit once it is emptied, or torch lacks the dtype.
                if dtype is declaration.dtypes[0] and all(tensor.numel() for tensor in tensors):
                    self._record(f"the reference raised {describe(error)}", "sample", values)
                continue
            tensors += sample.call._written_tensors
            if not all(_holds(subject.device, tensor.dtype) for tensor in tensors):
                continue
            passed = [self._attempt(n, Trial(subject, sample, LAYOUTS[n])) for n in layouts]
            if not passed[0]:
                continue
            if not sample.call._is_empty:
                self._check_variants(sample)
            if is_usual:
                self._check_variations(sample, values)
            if needs_stream and not sample.call._is_empty:
                needs_stream = False
                trial = Trial(subject, sample, _DENSE)
                self._attempt("on another stream", trial, Trial.run_on_another_stream)

    def run(self) -> Report:
        with self._platform.placement.on(None), torch.no_grad():
            for dtype in self._declaration.dtypes:
                try:
                    if _holds(self._subject.device, dtype):
                        layouts = list(LAYOUTS) if dtype in FLOATS else ["dense", "stepped"]
                        self._check_dtype(dtype, layouts)
                except InfiniOpsError as error:
                    self.report.failures.append(f"its samples of {dtype} are not valid: {error}")
        return self.report


@functools.cache
def _holds(device: torch.device, dtype: torch.dtype) -> bool:
    """Some devices refuse a dtype, or quietly narrow it."""
    if dtype is torch.float32:
        return True
    try:
        zero = torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
        return zero.to(device).dtype == dtype
    except (RuntimeError, TypeError):
        return False


def check(subject: Subject) -> Report:
    return _Checker(subject).run()


def assert_conforms(subject: Subject) -> None:
    """Raises `AssertionError` if the slot gets any call wrong, or declines them all."""
    if problems := check(subject).problems:
        raise AssertionError("\n  ".join([f"{subject} does not conform:", *problems]))
