"""One row for each slot of each case, which every report shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from infini.ops._bench.job import Code
from infini.ops._bench.results import Result, SlotResult
from infini.ops._text import printable

HEADINGS = ("Case", "Slot", "Accuracy", "Latency", "Torch", "x torch", "Ceiling")
LEGEND = (
    "* serves the call. Accuracy is the relative error against the reference. x torch is the "
    "speed-up: over 1.00 is faster than torch. Ceiling is the share of a product's rate, or of a "
    "copy's in the cache or memory that holds the data."
)
_STATUS = {Code.BAD_CASE: "BAD CASE", Code.FAILED: "FAIL", Code.UNAVAILABLE: "UNAVAILABLE"}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


class Row(NamedTuple):
    result: Result
    slot: SlotResult | None  # `None`: the case failed apart from any slot.
    is_first: bool

    @property
    def is_chosen(self) -> bool:
        return self.slot is not None and self.slot is self.result.slot

    @property
    def latency_ms(self) -> float | None:
        return self.slot.latency_ms if self.slot else None

    @property
    def status(self) -> str:
        return (self.slot.accuracy or "declines") if self.slot else _STATUS[self.result.code]

    @property
    def speed_up(self) -> float | None:
        torch_ms = self.result.details.torch_latency_ms
        return torch_ms / self.latency_ms if self.latency_ms and torch_ms else None

    @property
    def share(self) -> tuple[float, str] | None:
        return self.result.details.share_of_ceiling(self.latency_ms) if self.latency_ms else None

    def cells(self) -> list[str]:
        """Under `HEADINGS`."""
        slot, torch_ms, share = self.slot, self.result.details.torch_latency_ms, self.share
        error = slot.relative_error if slot else None
        return [
            printable(self.result.label) if self.is_first else "",
            printable(f"{slot.index} {slot.backend}{' *' * self.is_chosen}") if slot else "",
            self.status if error is None else f"{self.status} {error:.0e}",
            duration(self.latency_ms / 1e3) if self.latency_ms else "",
            duration(torch_ms / 1e3) if torch_ms and self.is_first else "",
            f"{self.speed_up:.2f}" if self.speed_up else "",
            f"{share[0]:.0%} {share[1]}" if share else "",
        ]


def rows_of(results: Sequence[Result]) -> Iterator[Row]:
    for result in results:
        slots: list[SlotResult | None] = list(result.details.slots)
        if result.code is not Code.SUCCESS and not any(s and s.accuracy == "FAIL" for s in slots):
            slots.append(None)
        yield from (Row(result, slot, i == 0) for i, slot in enumerate(slots))


def title_of(results: Sequence[Result]) -> str:
    devices = (
        f"{result.environment.get('device', '')} ({result.details.device})"
        for result in results
        if result.details.device
    )
    models = filter(None, (result.model for result in results))
    parts = (", ".join(dict.fromkeys(names)) for names in (models, devices))
    return printable(" on ".join(filter(None, parts)))
