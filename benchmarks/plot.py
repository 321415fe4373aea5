"""Draws `docs/speed.svg` from the tables of `docs/performance.md`. Needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#0072b2", "#a8a8a8"
MODELS = (
    *("Gemma-3-12B", "Qwen3.5-9B", "Llama-3.1-8B"),
    *("Qwen3-30B-A3B", "gpt-oss-20b", "DeepSeek-V2-Lite"),
)
ATTENTION = "Attention and sampling"
# For each rival's colour: a label, the section, how the row begins, and the column of its speed.
KERNELS = {
    ("FlashInfer", OURS): (
        ("Decoding, uneven batch", ATTENTION, "Decode, 63", 0),
        ("Decoding, even batch", ATTENTION, "Decode, 32 ", 0),
        ("Prefill, 16,384 tokens", ATTENTION, "Prefill, 1 ", 0),
        ("Latent decoding", ATTENTION, "Latent decode, 48", 0),
        ("Top-p sampling, batch 32", ATTENTION, "Top-p", 1),
    ),
    ("Liger and torch", "#d55e00"): (
        ("rms_norm, both passes", "Training", "rms_norm", 3),
        ("swiglu, both passes", "Training", "swiglu", 3),
        ("Loss, both passes", "Training", "The loss", 3),
    ),
    ("fla", "#009e73"): (
        ("Delta rule, decoding", "The gated delta rule", "Speed", 0),
        ("Delta rule, prefill", "The gated delta rule", "Speed", 2),
    ),
}


def figure_in(heading: str, row: str, column: int) -> float:
    """The first number of a cell, in the first row of that section that begins so."""
    section = (DOCS / "performance.md").read_text().split(f"## {heading}\n")[1]
    lines = section.replace("`", "").splitlines()
    cell = next(line for line in lines if line.startswith(f"| {row}")).split("|")[2 + column]
    return float(re.findall(r"[\d.]+", cell)[0])


def draw_models(axes: Any) -> None:
    for place, name, colour, column in ((-1, "accelerate", OURS, 1), (1, "Eager", THEIRS, 0)):
        rates = [figure_in("Whole models", f"{model} |", column) for model in MODELS]
        heights = [index + 0.19 * place for index in range(len(MODELS))]
        axes.bar_label(axes.barh(heights, rates, 0.38, color=colour, label=name), fmt=" %.0f")
    axes.set_yticks(range(len(MODELS)), MODELS)
    axes.set_title("transformers' generate, tokens/s at batch 1")


def draw_kernels(axes: Any) -> None:
    for (rival, colour), rows in KERNELS.items():
        labels, speeds = [row[0] for row in rows], [figure_in(*row[1:]) for row in rows]
        bars = axes.barh(labels, speeds, 0.7, color=colour, label=f"Over {rival}")
        axes.bar_label(bars, fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title("Kernels' speed, where the line is the rival's")


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    for draw, axes, corner in ((draw_models, left, "upper"), (draw_kernels, right, "center")):
        draw(axes)
        axes.invert_yaxis()
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.legend(loc=f"{corner} right", frameon=False, fontsize=8)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
