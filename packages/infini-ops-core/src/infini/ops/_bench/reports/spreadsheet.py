"""The CSV report."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import Any

from infini.ops._bench.reports.rows import Row, rows_of
from infini.ops._bench.results import Result
from infini.ops._text import printable


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _columns(row: Row) -> dict[str, Any]:
    result, slot, latency = row.result, row.slot, row.latency_ms
    share, ceiling = row.share or (None, None)
    return {
        "run_id": str(result.case["run_id"]),
        "case": result.label,
        "device": result.details.device,
        "result_code": int(result.code),
        "slot": slot and slot.index,
        "backend": slot and slot.backend,
        "variant": slot and slot.variant,
        "chosen": int(row.is_chosen),
        "accuracy": row.status,
        "relative_error": slot and slot.relative_error,
        "latency_ms": latency,
        "noise": slot and slot.noise,
        "torch_latency_ms": result.details.torch_latency_ms,
        "over_torch": row.speed_up and 1 / row.speed_up,
        "tflops": latency and result.details.flops / latency / 1e9,
        "gb_per_s": latency and result.details.bytes / latency / 1e6,
        "ceiling_share": share,
        "ceiling": ceiling,
        "message": slot.message if slot else result.message,
        "speed_up": row.speed_up,
        "model": result.model,
    }


def render_csv(results: Sequence[Result]) -> str:
    table, text = [_columns(row) for row in rows_of(results)], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(table[0])
    writer.writerows(map(_inert, columns.values()) for columns in table)
    return text.getvalue()
