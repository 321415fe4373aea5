"""The page's two plots, as SVG. A plotting library would outweigh the rest of the install."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape

from infini.ops._bench.reports.rows import Row
from infini.ops._text import printable

_WIDTH = 960
_BAR = 20
_LABEL_WIDTH = 430
_LABEL_LETTERS = 62
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


class _LogAxis:
    def __init__(self, values: Iterable[float], start: float, end: float, base: int) -> None:
        powers = [math.log(value, base) for value in values]
        self._low = math.floor(min(powers) - 0.05)
        self._high = math.ceil(max(powers) + 0.05)
        self._start, self._end, self._base = start, end, base
        step = 1 + (self._high - self._low) // 12
        self.ticks = [float(base) ** power for power in range(self._low, self._high + 1, step)]
        self.least, self.most = float(base) ** self._low, float(base) ** self._high

    def __call__(self, value: float) -> float:
        share = (math.log(value, self._base) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {extra}>{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "grid") -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" class="{kind}"/>'


def _slot_name(row: Row) -> str:
    assert row.slot is not None
    return printable(f"{row.slot.index} {row.slot.backend}")


def _tip(row: Row, figure: str) -> str:
    return f"<title>{escape(f'{printable(row.result.label)}, {_slot_name(row)}: {figure}')}</title>"


def colours_of(rows: Sequence[Row]) -> dict[str, str]:
    names = dict.fromkeys(_slot_name(row) for row in rows if row.latency_ms)
    return {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(names)}


def _svg(name: str, height: float, parts: Iterable[str]) -> str:
    box = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{name}"'
    return f"<svg {box}>{''.join(parts)}</svg>"


def speed_up_plot(rows: Sequence[Row], colours: dict[str, str]) -> str:
    bars = [(row, row.speed_up) for row in rows if row.speed_up]
    if not bars:
        return "<p>No case was timed beside torch.</p>"
    x = _LogAxis([1, *(gain for _, gain in bars)], _LABEL_WIDTH + 50, _WIDTH - 50, 2)
    bottom, parts, previous = 30 + _BAR * len(bars), [], None
    for tick in x.ticks:
        parts += [_line(x(tick), 24, x(tick), bottom), _text(x(tick), 16, f"{tick:.3g}x")]
    for i, (row, gain) in enumerate(bars):
        y, (left, right) = 28 + _BAR * i, sorted((x(1), x(gain)))
        if row.result is not previous:
            label, previous = printable(row.result.label), row.result
            short = label if len(label) <= _LABEL_LETTERS else label[: _LABEL_LETTERS - 1] + "…"
            parts += [_line(0, y - 3, _WIDTH, y - 3), _text(_LABEL_WIDTH, y + 11, short, "end")]
        figure = f"{gain:.2f}x{' *' * row.is_chosen}"
        box = f'x="{left}" y="{y}" width="{max(right - left, 1):.1f}" height="{_BAR - 6}"'
        parts.append(f'<rect {box} fill="{colours[_slot_name(row)]}">{_tip(row, figure)}</rect>')
        place = (right + 4, "start") if gain >= 1 else (left - 4, "end")
        parts.append(_text(place[0], y + 11, figure, place[1]))
    return _svg("Speed-up over torch", bottom + 4, [*parts, _line(x(1), 24, x(1), bottom, "roof")])


def roofline_plot(rows: Sequence[Row], colours: dict[str, str]) -> str:
    """Of rows from one device."""
    points, bandwidths, rates = [], [], set()
    for row in rows:
        work = row.result.details
        if row.latency_ms and work.flops and work.bytes and work.ceiling_bytes_per_second:
            points.append((row, work.flops / work.bytes, work.flops / row.latency_ms / 1e9))
            bandwidths.append(work.ceiling_bytes_per_second / 1e12)
            if work.ceiling_flops_per_second:
                rates.add(float(f"{work.ceiling_flops_per_second / 1e12:.2g}"))
    if not points:
        return "<p>No timed case does arithmetic.</p>"
    bandwidth, left, right, top, bottom = max(bandwidths), 80, _WIDTH - 30, 20, 420
    x = _LogAxis([*(p[1] for p in points), *(r / bandwidth for r in rates)], left, right, 10)
    peak = max(rates, default=x.most * bandwidth)
    y = _LogAxis([*(p[2] for p in points), *rates, peak, x.least * bandwidth], bottom, top, 10)
    parts = [
        _text((left + right) / 2, bottom + 40, "FLOPs per byte"),
        _text(-(top + bottom) / 2, 16, "TFLOPS", extra='transform="rotate(-90)"'),
    ]
    for tick in x.ticks:
        parts += [_line(x(tick), top, x(tick), bottom), _text(x(tick), bottom + 18, f"{tick:g}")]
    for tick in y.ticks:
        parts += [
            _line(left, y(tick), right, y(tick)),
            _text(left - 6, y(tick) + 4, f"{tick:g}", "end"),
        ]
    start = y(x.least * bandwidth)
    parts.append(_line(left, start, x(peak / bandwidth), y(peak), "roof"))
    slope = f"Slope: the fastest copy, {bandwidth * 1e3:,.0f} GB/s"
    parts.append(_text(left + 6, top + 16, slope, "start"))
    for rate in rates:
        parts.append(_line(x(rate / bandwidth), y(rate), right, y(rate), "roof"))
        parts.append(_text(right - 4, y(rate) - 8, f"a product, {rate:g} TFLOPS", "end"))
    for row, intensity, rate in points:
        circle = f'cx="{x(intensity)}" cy="{y(rate)}" r="{6 if row.is_chosen else 4}"'
        tip = _tip(row, f"{rate:.3g} TFLOPS")
        parts.append(f'<circle {circle} fill="{colours[_slot_name(row)]}">{tip}</circle>')
    return _svg("Roofline", bottom + 50, parts)
