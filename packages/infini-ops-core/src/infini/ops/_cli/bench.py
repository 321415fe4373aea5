"""`infini-ops bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from infini.ops._bench.measure import Measurement, measure
from infini.ops._bench.model import read_model
from infini.ops._bench.model_cases import model_cases
from infini.ops._bench.workloads import built_in_cases, choose_platform
from infini.ops._cli.output import console, duration, errors_as_messages, progress

ModelOption = typer.Option(
    help="Take the shapes from this Hugging Face config.json, or its folder."
)
DeviceOption = typer.Option(help="A torch device or a platform. Default: the best one present.")


def _cells(result: Measurement) -> list[str]:
    if result.slot is None:
        return ["FAIL", "", "", ""]
    return [
        f"{'FAIL' if result.failure else 'PASS'} {result.error:.0e}",
        result.slot,
        duration(result.seconds),
        f"{result.seconds / result.torch_seconds:.2f}",
    ]


def bench(
    model: Annotated[Path | None, ModelOption] = None,
    device: Annotated[str | None, DeviceOption] = None,
) -> None:
    """Check and time the operators beside torch."""
    with errors_as_messages():
        platform = choose_platform(device)
        cases = (
            model_cases(read_model(model), platform.device)
            if model
            else built_in_cases(platform.device)
        )
        with progress() as bar:
            results = [measure(case, platform) for case in bar.track(cases, description="Timing")]
    table = Table(
        title=f"{dict(platform.environment).get('device', '')} ({platform.device})",
        caption="Accuracy: relative error against the reference. Under 1.00 is faster than torch.",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    table.add_column("Case", overflow="fold")
    table.add_column("Accuracy", no_wrap=True)
    table.add_column("Slot", no_wrap=True)
    table.add_column("Latency", justify="right", no_wrap=True)
    table.add_column("x torch", justify="right", no_wrap=True)
    for case, result in zip(cases, results, strict=True):
        table.add_row(case.label, *_cells(result))
    console().print(table)
    for case, result in zip(cases, results, strict=True):
        if result.failure:
            typer.echo(f"{case.label}: {result.failure}", err=True)
    if any(result.failure for result in results):
        raise typer.Exit(1)
