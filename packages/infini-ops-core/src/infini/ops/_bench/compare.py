"""Finds what has become slower than in stored results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from infini.ops._bench.files.fields import Field, json_files, read_objects
from infini.ops._bench.job import Code
from infini.ops._bench.results import FORMAT, Result
from infini.ops._errors import ArgumentValueError

# Processes differ by more than the rounds within one do.
_LEAST_CHANGE = 0.05
_NOISE_FACTOR = 3
_MAX_RESULTS = 100_000
_MAX_VALUES = 8_000_000
_UNKNOWN_NOISE = 0.1
_SERVED = "as served"


class Figure(NamedTuple):
    latency_ms: float
    noise: float | None


class Change(NamedTuple):
    subject: str  # A slot, or whichever one served the call.
    old_ms: float
    new_ms: float
    allowed: float  # The share by which it may be slower.

    @property
    def is_regression(self) -> bool:
        return self.new_ms > self.old_ms * (1 + self.allowed)

    def __str__(self) -> str:
        return (
            f"{self.subject}: {self.old_ms:.4g} ms became {self.new_ms:.4g} ms "
            f"({self.new_ms / self.old_ms - 1:+.0%}; noise allows {self.allowed:+.0%})"
        )


def _positive(field: Field) -> float:
    if not 0 < field.number() < 1e300:
        raise field.refuse("a positive number")
    return float(field.number())


def _figures(document: Field) -> dict[str, Figure]:
    details, served, metrics = document.fields("details", "implementation_index", "metrics")
    figures = {}
    for slot in details.fields("slots")[0].items():
        index, backend, variant, latency, noise = slot.fields(
            "index", "backend", "variant", "latency_ms", "noise"
        )
        if latency:
            figure = Figure(_positive(latency), noise.number() if noise else None)
            name = f"slot {index.integer()} ({backend.text()}) {variant.value or ''}".strip()
            figures[_SERVED if index.integer() == served.integer() else name] = figure
    for metric, value in (item.fields("name", "value") for item in metrics.items()):
        if metric.value == "operator.latency" and _SERVED in figures:
            figures[_SERVED] = figures[_SERVED]._replace(latency_ms=_positive(value))
    return figures


def _successes(file: Path) -> Iterator[tuple[str, str, str, dict[str, Figure]]]:
    for value in read_objects(file, _MAX_RESULTS, _MAX_VALUES):
        document = Field(value)
        version, code, time, details, environment = document.fields(
            "result_format", "result_code", "time", "details", "environment"
        )
        if version and version.integer() > FORMAT:
            raise ArgumentValueError("a later infini-ops wrote it; upgrade")
        if version and code.integer() == Code.SUCCESS:
            call, device = details.fields("call")[0].text(), environment.fields("device")[0]
            yield time.text(), call, str(device.value), _figures(document)


class Baseline:
    def __init__(self, path: Path) -> None:
        """From `--json` output, or result files. Of a repeated case, the latest counts."""
        found: list[tuple[str, str, str, dict[str, Figure]]] = []
        for file in json_files(path):
            try:
                found += _successes(file)
            except ArgumentValueError as error:
                raise ArgumentValueError(f"{file}: {error}") from None
        if not found:
            raise ArgumentValueError(f"{path} holds no successful result of `infini-ops bench`")
        found.sort(key=lambda entry: entry[0])
        self._figures = {call: figures for _, call, _, figures in found}
        self.devices = {device for _, _, device, _ in found}

    def changes(self, result: Result) -> list[Change]:
        """Empty for a case that failed, or that the baseline lacks."""
        if result.code is not Code.SUCCESS:
            return []
        old, changes = self._figures.get(result.details.call, {}), []
        for subject, new in _figures(Field(result.document())).items():
            if before := old.get(subject):
                noises = [_UNKNOWN_NOISE if f.noise is None else f.noise for f in (before, new)]
                allowed = max(_LEAST_CHANGE, _NOISE_FACTOR * math.hypot(*noises))
                changes.append(Change(subject, before.latency_ms, new.latency_ms, allowed))
        return changes

    def regressions(self, result: Result) -> dict[str, Change]:
        return {change.subject: change for change in self.changes(result) if change.is_regression}
