"""Prints measured ratios beside their targets."""

from __future__ import annotations

from typing import NamedTuple


class Row(NamedTuple):
    case: str
    ours: str
    baseline: str
    figure: float
    required: float | None = None
    goal: float | None = None
    lower_is_better: bool = False

    @property
    def verdict(self) -> str:
        if self.required is None:
            return ""
        sign = -1 if self.lower_is_better else 1
        if self.goal is not None and sign * self.figure >= sign * self.goal:
            return "goal"
        return "met" if sign * self.figure >= sign * self.required else "MISSED"


def print_table(title: str, rows: list[Row]) -> None:
    """As Markdown, to paste into the docs."""
    print(f"\n{title}\n\n| Case | Ours | Baseline | Figure | Required | Goal | |\n{'|---' * 7}|")
    for row in rows:
        sign = "<=" if row.lower_is_better else ">="
        targets = ["" if bar is None else f"{sign} {bar}" for bar in (row.required, row.goal)]
        cells = [row.case, row.ours, row.baseline, f"{row.figure:.3f}", *targets, row.verdict]
        print("| " + " | ".join(cells) + " |")
