"""The HTML report: one file that loads nothing and runs nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from infini.ops._bench.job import Code
from infini.ops._bench.reports import plots
from infini.ops._bench.reports.rows import HEADINGS, LEGEND, Row, rows_of, title_of
from infini.ops._bench.results import Result
from infini.ops._text import printable

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>infini-ops bench</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 8px; text-align: left; white-space: nowrap; }
td:first-child, li { white-space: normal; overflow-wrap: anywhere; min-width: 14em; }
tr > :nth-child(n+4) { text-align: right; }
tr.first { border-top: 1px solid #8885; }
.failed { color: #d33; }
svg { width: 100%; font-size: 12px; fill: currentColor; }
circle { fill-opacity: 0.8; stroke: Canvas; }
.grid { stroke: #8884; }
.roof { stroke: currentColor; stroke-width: 1.5; }
</style></head><body>
<h1>infini-ops bench</h1>
"""


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def _section(title: str, lines: Iterable[str]) -> str:
    items = "".join(_tag("li", line) for line in lines)
    return f"{_tag('h2', title)}<ul>{items}</ul>" if items else ""


def _table(rows: Sequence[Row]) -> str:
    lines = ["".join(_tag("th", heading) for heading in HEADINGS).join(("<tr>", "</tr>"))]
    for row in rows:
        kinds = "first " * row.is_first + "failed" * (row.result.code is not Code.SUCCESS)
        lines.append(f'<tr class="{kinds}">{"".join(_tag("td", c) for c in row.cells())}</tr>')
    return f'<div class="scrolls"><table>{"".join(lines)}</table></div>{_tag("p", LEGEND)}'


def render_page(
    results: Sequence[Result], regressions: Sequence[str], gains: Sequence[str] = ()
) -> str:
    rows = list(rows_of(results))
    colours = plots.colours_of(rows)
    key = " &emsp; ".join(
        f'<span style="color: {colour}">■</span> {escape(name)}' for name, colour in colours.items()
    )
    passed = sum(result.code is Code.SUCCESS for result in results)
    parts = [
        _tag(
            "p",
            f"{passed} of {len(results)} cases succeeded. {title_of(results)} {results[0].time}",
        ),
        _section("A whole model", gains),
        _section("Failures", (result.message for result in results if result.message)),
        _section("Regressions", regressions),
        f"<h2>Speed-up over torch</h2><p>{key}</p>{plots.speed_up_plot(rows, colours)}",
    ]
    environments = {r.details.device: r.environment for r in results if r.details.device}
    for device in environments:
        own = [row for row in rows if row.result.details.device == device]
        parts += [
            _tag("h2", f"Roofline of {device}"),
            f"<p>{key}</p>",
            plots.roofline_plot(own, colours),
        ]
    parts += ["<h2>Cases</h2>", _table(rows)]
    for device, facts in environments.items():
        parts.append(_section(f"Environment of {device}", map(": ".join, facts.items())))
    return _HEAD + "\n".join(parts) + "\n</body></html>\n"
