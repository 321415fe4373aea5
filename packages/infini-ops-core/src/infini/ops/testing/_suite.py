"""Holds one slot to the reference, which runs on the host."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import infini.ops as ops
from infini.ops._bench.workloads import spell
from infini.ops._config import Config
from infini.ops._errors import UnsupportedError, describe
from infini.ops._operators import DECLARATIONS
from infini.ops._operators.declaration import Kind
from infini.ops.plugin._call import Call
from infini.ops.plugin._registry import REGISTRY
from infini.ops.plugin._runtime import device_module
from infini.ops.plugin._slot import TORCH_SLOT
from infini.ops.testing._guarded import LAYOUTS, Guarded, Layout
from infini.ops.testing._samples import FLOATS, OTHER_DTYPES, Values, samples, with_other_numbers
from infini.ops.testing._subjects import Subject
from infini.ops.tuning._verification import poison

_DENSE = LAYOUTS["dense"]
_SHOWN_FAILURES = 5
_DELAY_CYCLES = 20_000_000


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
            return [f"it declined every call, so nothing was checked: {'; '.join(self.declined)}"]
        hidden = len(self.failures) - _SHOWN_FAILURES
        return self.failures[:_SHOWN_FAILURES] + [f"and {hidden} more"] * (hidden > 0)


class _Sample:
    """A call on the host, with poisoned outputs, and what it should write."""

    def __init__(self, operator: str, values: Values) -> None:
        self.call = call = Call(DECLARATIONS[operator], values, Config())
        self.results = call._declaration.reference(*call.arguments)
        for position, result in zip(call._written, self.results, strict=True):
            if position in call._returned:
                poison(call.arguments[position], result.to(call.arguments[position].dtype))

    def in_place_pairs(self) -> Iterator[tuple[int, int]]:
        """Each input that an output may be, and that output."""
        arguments = self.call.arguments
        for source, parameter in enumerate(self.call._declaration.canonical):
            for target in self.call._returned:
                given, out = arguments[source], arguments[target]
                is_alike = torch.is_tensor(given) and (given.shape, given.dtype) == (
                    out.shape,
                    out.dtype,
                )
                if parameter.in_place and is_alike:
                    yield source, target


class _Trial:
    """A sample, laid out on the device."""

    def __init__(
        self, subject: Subject, sample: _Sample, layout: Layout, pair: tuple[int, int] | None = None
    ) -> None:
        self._subject, self._sample = subject, sample
        declaration = sample.call._declaration
        self._guarded: dict[int, list[Guarded]] = {}
        arguments = list(sample.call.arguments)
        for position, parameter in enumerate(declaration.canonical):
            value, is_list = arguments[position], parameter.kind is Kind.TENSORS
            if pair and position == pair[1]:
                self._guarded[position] = self._guarded.pop(pair[0])
                arguments[position] = arguments[pair[0]]
            elif is_list or torch.is_tensor(value):
                placed = [
                    Guarded(t, layout, subject.device) for t in (value if is_list else [value])
                ]
                tensors = [guarded.tensor for guarded in placed]
                self._guarded[position] = placed
                arguments[position] = tensors if is_list else tensors[0]
        extra = [None] * (len(declaration.parameters) - len(arguments))
        self.call = Call(declaration, [*arguments, *extra], Config())

    def run(self, stream: Any = None) -> None:
        keywords = dict(zip(self.call._declaration.positions, self.call.arguments, strict=True))
        config = Config(implementation_index=self._subject.index, strict=True)
        getattr(ops, self.call.operator)(**keywords, config=config, stream=stream)

    def run_on_another_stream(self) -> None:
        """The tensors get their values on that stream, behind a delay, so an early launch fails."""
        module, device = device_module(self._subject.device), self._subject.device
        buffers = [guarded.buffer for placed in self._guarded.values() for guarded in placed]
        saved, stream = [buffer.clone() for buffer in buffers], module.Stream()
        for buffer in buffers:
            buffer.zero_()
        ballast = torch.zeros(1 << 20).to(device)
        module.synchronize()
        with module.stream(stream):
            with contextlib.suppress(AttributeError, RuntimeError):  # Not every device can.
                module._sleep(_DELAY_CYCLES)
            ballast.copy_(ballast.clone())
            for buffer, values in zip(buffers, saved, strict=True):
                buffer.copy_(values)
        self.run(stream)
        module.synchronize()

    def fault(self) -> str | None:
        call = self.call
        expected = dict(zip(call._written, call._expect(self._sample.results), strict=True))
        for position, placed in self._guarded.items():
            name = call._declaration.parameters[position].name
            for guarded in placed:
                values, is_intact = guarded.read(position in expected)
                if not is_intact:
                    return f"it wrote {'outside' if position in expected else 'to'} `{name}`"
                if position in expected and (fault := expected[position].mismatch(values)):
                    return f"`{name}` holds a {fault}"
        return None


class _Checker:
    def __init__(self, subject: Subject) -> None:
        self._subject, self.report = subject, Report(subject)
        self._platform = REGISTRY.platform(subject.device)
        self._slot = self._platform.slot(subject.operator, subject.index)
        self._may_lack_kernel = False

    def _attempt(self, how: str, trial: _Trial, run: Callable[[_Trial], None] = _Trial.run) -> bool:
        """Whether it passed."""
        prepared = self._slot.prepare(trial.call)
        if isinstance(prepared, str) and not prepared.startswith("raised "):
            self.report.declined[prepared] += 1
            return False
        try:
            run(trial)
            fault = trial.fault()
        except Exception as error:
            # As for integer products on CUDA.
            if self._may_lack_kernel and isinstance(error, UnsupportedError):
                self.report.declined["torch has no kernel for the dtype on this device"] += 1
                return False
            fault = prepared if isinstance(prepared, str) else f"raised {describe(error)}"
        if fault:
            self.report.failures.append(f"{fault} ({how}: {spell(trial.call.arguments)})")
        self.report.passed += not fault and not trial.call._is_empty
        return not fault

    def _check_variations(self, sample: _Sample, values: Values) -> None:
        """The plan of a dense call serves all of these."""
        subject = self._subject
        for pair in sample.in_place_pairs():
            self._attempt("in place", _Trial(subject, sample, _DENSE, pair))
        for varied in with_other_numbers(sample.call._declaration, values):
            self._attempt("plan reused", _Trial(subject, _Sample(subject.operator, varied), _DENSE))

    def _check_dtype(self, dtype: torch.dtype, layouts: Sequence[str]) -> None:
        subject, declaration = self._subject, DECLARATIONS[self._subject.operator]
        self._may_lack_kernel = subject.index == TORCH_SLOT and dtype not in FLOATS
        needs_stream = dtype in FLOATS and hasattr(device_module(subject.device), "Stream")
        for values in samples(declaration, dtype, self._platform.kv_cache_layout):
            try:
                sample = _Sample(subject.operator, values)
            except (IndexError, ValueError, RuntimeError):
                if dtype in FLOATS and all(t.numel() for _, t in declaration.tensors(values)):
                    raise
                continue  # Its indices do not fit once it is emptied, or torch lacks the dtype.
            passed = [self._attempt(n, _Trial(subject, sample, LAYOUTS[n])) for n in layouts]
            if passed[0] and dtype in FLOATS:
                self._check_variations(sample, values)
            if passed[0] and needs_stream and not sample.call._is_empty:
                needs_stream = False
                trial = _Trial(subject, sample, _DENSE)
                self._attempt("on another stream", trial, _Trial.run_on_another_stream)

    def run(self) -> Report:
        with self._platform.placement.on(None), torch.no_grad():
            for dtype in (*FLOATS, *OTHER_DTYPES):
                if _holds(self._subject.device, dtype):
                    self._check_dtype(
                        dtype, list(LAYOUTS) if dtype in FLOATS else ["dense", "stepped"]
                    )
        return self.report


def _holds(device: torch.device, dtype: torch.dtype) -> bool:
    """Some devices refuse a dtype, or quietly narrow it."""
    if dtype is torch.float32:
        return True
    try:
        return torch.ones(1, dtype=dtype, device="cpu").to(device).dtype == dtype
    except (RuntimeError, TypeError):
        return False


def check(subject: Subject) -> Report:
    return _Checker(subject).run()


def assert_conforms(subject: Subject) -> None:
    """Raises `AssertionError` if the slot gets any call wrong, or declines them all."""
    if problems := check(subject).problems:
        raise AssertionError("\n  ".join([f"{subject} does not conform:", *problems]))
