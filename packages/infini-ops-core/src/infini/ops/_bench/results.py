"""What was measured of a case, and the JSON document that says it."""

from __future__ import annotations

import datetime
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from infini.ops._bench.job import METRIC_UNITS, Code, Job

FORMAT = 1

_MAX_NAME = 100


@dataclass
class SlotResult:
    index: int
    backend: str
    variant: str = ""
    accuracy: str | None = None  # "PASS" or "FAIL"; `None` if it declined.
    relative_error: float | None = None
    latency_ms: float | None = None
    noise: float | None = None
    message: str | None = None


@dataclass
class Details:
    call: str = ""  # Equal for the cases that do the same thing.
    device: str = ""
    slots: list[SlotResult] = field(default_factory=list)
    torch_latency_ms: float | None = None
    flops: int = 0
    bytes: int = 0
    ceiling_bytes_per_second: float | None = None
    ceiling_flops_per_second: float | None = None  # Only for products and attention.

    def share_of_ceiling(self, latency_ms: float) -> tuple[float, str] | None:
        """Of the ceiling that it is nearer to, and which that is."""
        limits = (
            (self.bytes, self.ceiling_bytes_per_second, "memory"),
            (self.flops, self.ceiling_flops_per_second, "FLOPs"),
        )
        shares = [(1e3 * work / rate / latency_ms, name) for work, rate, name in limits if rate]
        return max(shares, default=None)


def _now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="milliseconds")


@dataclass
class Result:
    label: str
    case: Mapping[str, Any]
    source: str
    metrics: tuple[str, ...]
    code: Code = Code.SUCCESS
    message: str | None = None
    slot: SlotResult | None = None  # The one that serves the call.
    details: Details = field(default_factory=Details)
    environment: dict[str, str] = field(default_factory=dict)
    time: str = field(default_factory=_now)

    @classmethod
    def of(cls, job: Job) -> Result:
        return cls(job.label, job.document, job.source, tuple(job.metrics))

    @property
    def model(self) -> str:
        """The one that the case is from, if any."""
        config = self.case.get("config")
        return str(config.get("model") or "") if isinstance(config, Mapping) else ""

    def fail(self, code: Code, message: str) -> Result:
        self.code, self.time = code, _now()
        self.message = f"{self.source or self.label}: {message}"
        return self

    def metric_values(self) -> list[Any]:
        """In the order of `METRIC_UNITS`. A wrong result has no speed."""
        latency = self.slot and self.slot.latency_ms
        if self.code is not Code.SUCCESS or not latency:
            return [None, "FAIL" if self.code is Code.FAILED else None, None, None]
        work = self.details
        return [latency, "PASS", work.flops / latency / 1e9, work.bytes / latency / 1e6]

    def document(self) -> dict[str, Any]:
        values = dict(zip(METRIC_UNITS, self.metric_values(), strict=True))
        own = {
            "time": self.time,
            "result_code": int(self.code),
            "error_msg": self.message,
            "metrics": [
                {"name": name, "value": values[name], "unit": METRIC_UNITS[name]}
                for name in self.metrics
            ],
            "implementation_index": self.slot and self.slot.index,
            "backend": self.slot and self.slot.backend,
            "environment": self.environment,
            "result_format": FORMAT,
            "details": asdict(self.details),
        }
        document = {name: value for name, value in self.case.items() if name.lower() not in own}
        return document | {k: v for k, v in own.items() if k != "error_msg" or v is not None}

    def write(self, folder: Path) -> Path:
        """Named after its `run_id`, and never over another file."""
        name = re.sub(r"[^A-Za-z0-9._-]+", "_", str(self.case["run_id"]))[:_MAX_NAME]
        name, text = name.strip("._-") or "case", json.dumps(self.document(), indent=2) + "\n"
        for number in itertools.count(1):
            path = folder / (f"{name}.json" if number == 1 else f"{name}-{number}.json")
            try:
                with path.open("x", encoding="utf-8") as file:
                    file.write(text)
            except FileExistsError:
                continue
            break
        return path
