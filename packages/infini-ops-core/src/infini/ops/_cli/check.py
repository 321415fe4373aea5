"""`infini-ops check`."""

from __future__ import annotations

import collections
import faulthandler
import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich import box
from rich.markup import escape
from rich.table import Table

from infini.ops._cli.bench import OperatorOption
from infini.ops._cli.output import backends_aside, console, errors_as_messages, progress, say
from infini.ops._text import printable
from infini.ops.testing import _suite, subjects
from infini.ops.testing._subjects import chosen_plugins, served_platforms


def _document(report: _suite.Report) -> dict[str, Any]:
    return asdict(report.subject) | {
        "device": str(report.subject.device),
        "conforms": not report.problems,
        "passed": report.passed,
        "declined": report.declined,
        "failures": report.failures,
    }


def _print_table(reports: list[_suite.Report], refusals: dict[str, list[str]]) -> None:
    slots = collections.defaultdict(list)
    for report in reports:
        slots[report.subject.backend, str(report.subject.device), report.subject.index].append(
            report
        )
    headings = ("Backend", "Device", "Slot", "Operators", "Passed", "Declined", "Failed", "Result")
    table = Table(*headings, box=box.SIMPLE_HEAD, caption="Counts are of calls.")
    for slot, own in sorted(slots.items()):
        counts = [(r.passed, r.declined.total(), len(r.failures)) for r in own]
        cells = (*slot, len(own), *map(sum, zip(*counts, strict=True)))
        table.add_row(
            *(printable(str(cell)) for cell in cells),
            "FAIL" if slot[0] in refusals or any(r.problems for r in own) else "PASS",
        )
    for name in refusals.keys() - {slot[0] for slot in slots}:
        table.add_row(printable(name), *[""] * (len(headings) - 2), "FAIL")
    console().print(table)


def _refusals(backend: str | None) -> dict[str, list[str]]:
    """By backend: why it did not load, or why slots of it were refused."""
    found = {}
    for plugin in chosen_plugins(backend):
        platforms = served_platforms(plugin)[:1]
        refused = [line for p in platforms if plugin.backend for line in p.refusals(plugin.backend)]
        if lines := [plugin.failure] if plugin.failure else refused:
            found[plugin.name] = lines
    return found


def check(
    backend: Annotated[str | None, typer.Option(help="Only this one. Default: all.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    operator: Annotated[list[str] | None, OperatorOption] = None,
) -> None:
    """Hold every installed slot to the reference."""
    faulthandler.enable(2)  # A kernel that crashes shows where.
    reports = []
    with errors_as_messages(), progress() as bar, backends_aside():
        chosen = subjects(backend, operator or ())
        task = bar.add_task("", total=len(chosen))
        for subject in chosen:
            bar.update(task, description=escape(printable(str(subject))), refresh=True)
            reports.append(_suite.check(subject))
            bar.advance(task)
        refusals = _refusals(backend)
    if as_json:
        typer.echo(json.dumps([_document(report) for report in reports], indent=2))
    else:
        _print_table(reports, refusals)
    problems = [f"{report.subject}: {problem}" for report in reports for problem in report.problems]
    problems += [f"{name}: {line}" for name, lines in refusals.items() for line in lines]
    for problem in problems:
        say(problem, err=True)
    if problems:
        raise typer.Exit(1)
