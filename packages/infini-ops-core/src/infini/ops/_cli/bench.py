"""`infini-ops bench`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Table

from infini.ops import _settings
from infini.ops._bench.compare import Baseline
from infini.ops._bench.declared import declared_jobs
from infini.ops._bench.devices import choose_platform
from infini.ops._bench.files.reader import read_jobs
from infini.ops._bench.generation import gain_of
from infini.ops._bench.isolation import Workload, run_jobs
from infini.ops._bench.job import Code
from infini.ops._bench.model import Source, built_in_model, read_dtype, read_model
from infini.ops._bench.recorded import recorded_jobs
from infini.ops._bench.reports import rows
from infini.ops._bench.reports.page import render_page
from infini.ops._bench.reports.spreadsheet import render_csv
from infini.ops._bench.results import Result
from infini.ops._cli.output import backends_aside, console, errors_as_messages, progress, say
from infini.ops._errors import ArgumentValueError, InfiniOpsError, describe

_DEFAULT_OUTPUT = Path("bench-results")
_STDOUT = Path("-")
_MAX_TOKENS = 1 << 17

ModelOption = typer.Option(
    help="Take the calls from this model: a config.json, its folder, or a hub name."
)
DeviceOption = typer.Option(help="A torch device or a platform. Default: the best one present.")
OperatorOption = typer.Option(help="Only this operator or family. It may be repeated.")
_CASES = typer.Argument(help="InfiniBench case files, or folders of them.", show_default=False)
_DEVICE = typer.Option(help="A torch device or a platform. Default: each case's, or the best one.")
_OUTPUT = typer.Option(help=f"Write a result file per case here. For files: ./{_DEFAULT_OUTPUT}")
_JSON = typer.Option("--json", help="Print the results as a JSON list.")
_CSV = typer.Option(help="Write the table as CSV to this file, or - to print it.")
_HTML = typer.Option(help="Write a page with plots to this file, or - to print it.")
_COMPARE = typer.Option(help="Flag what is slower than in this --json output or result folder.")
_TIMEOUT = typer.Option(min=1, max=10**6, help="Seconds that one step of a case may take.")
_TOKENS = typer.Option(help="Counts of tokens, such as 1,64: for --model, or a built-in one.")
_DTYPE = typer.Option(help="fp32, fp16 or bf16. Default: the model's, or each case's.")
_WORKLOAD = typer.Option(help="Time the calls recorded through INFINI_OPS_RECORD_WORKLOAD.")
_GENERATE = typer.Option(
    help="Also time a whole model before and after `accelerate`. Default: if no cases are chosen.",
    show_default=False,
)


def bench(
    cases: Annotated[list[Path] | None, _CASES] = None,
    model: Annotated[Path | None, ModelOption] = None,
    device: Annotated[str | None, _DEVICE] = None,
    output: Annotated[Path | None, _OUTPUT] = None,
    as_json: Annotated[bool, _JSON] = False,
    csv: Annotated[Path | None, _CSV] = None,
    html: Annotated[Path | None, _HTML] = None,
    compare: Annotated[Path | None, _COMPARE] = None,
    timeout: Annotated[int, _TIMEOUT] = 600,
    operator: Annotated[list[str] | None, OperatorOption] = None,
    tokens: Annotated[list[str] | None, _TOKENS] = None,
    dtype: Annotated[str | None, _DTYPE] = None,
    workload: Annotated[Path | None, _WORKLOAD] = None,
    generate: Annotated[bool | None, _GENERATE] = None,
) -> None:
    """Check and time every slot beside torch."""
    with errors_as_messages():
        _settings.validate()
        output = output or (_DEFAULT_OUTPUT if cases else None)
        chosen = {"`--model`": model, "`--tokens`": tokens, "`--workload`": workload}
        _refuse_together("case files", cases, chosen | {"`--operator`": operator})
        _refuse_together("`--workload`", workload, {"`--model`": model, "`--tokens`": tokens})
        _refuse_together("`--dtype`", dtype, {"case files": cases, "`--workload`": workload})
        counts, floats = _counts(tokens or []), read_dtype(dtype, "--dtype") if dtype else None
        source = read_model(model, floats) if model else None
        jobs: Workload
        if cases and output:
            jobs = functools.partial(list, read_jobs(cases, device, output))
        elif workload:
            jobs = functools.partial(recorded_jobs, workload, operator or [], device)
        else:
            jobs = functools.partial(declared_jobs, operator or [], source, device, counts, floats)
        baseline = Baseline(compare) if compare else None
        printed = as_json + [csv, html].count(_STDOUT)
        _prepare_destinations(output, [path for path in (csv, html) if path], printed)
        results = []
        for result in _run(jobs, timeout, "Timing"):
            results.append(result)
            if output:
                with _writing(output):
                    result.write(output)
        regressions = _regressions(baseline, results, jobs, timeout) if baseline else []
        gains, failed = [], any(result.code is not Code.SUCCESS for result in results)
        is_plain = not (cases or operator or any(chosen.values()) or as_json or csv == _STDOUT)
        if generate or (generate is None and is_plain):
            line, went_wrong = _whole_model(source, device, floats, is_required=bool(generate))
            gains, failed = [line], failed or went_wrong
        if as_json:
            typer.echo(json.dumps([result.document() for result in results], indent=2))
        if not printed:
            _print_table(results)
        if csv:
            _deliver(csv, render_csv(results))
        if html:
            _deliver(html, render_page(results, regressions, gains))
        for line in gains:
            say(line, err=bool(printed))
        for line in [result.message for result in results if result.message] + regressions:
            say(line, err=True)
        if output:
            say(f"Results are in {output}", err=True)
        if baseline:
            _report_coverage(baseline, results, len(regressions), is_required=not failed)
    if failed or regressions:
        raise typer.Exit(1)


def _refuse_together(name: str, value: object, others: Mapping[str, object]) -> None:
    for other, given in others.items():
        if value and given:
            raise ArgumentValueError(f"give {name} or {other}, not both")


def _counts(given: Sequence[str]) -> list[int]:
    words = [word.strip() for text in given for word in text.split(",")]
    for word in words:
        if not (re.fullmatch("[0-9]{1,9}", word) and 1 <= int(word) <= _MAX_TOKENS):
            raise ArgumentValueError(f"`--tokens` takes 1 to {_MAX_TOKENS}, not {word!r:.60}")
    return list(dict.fromkeys(map(int, words)))


def _whole_model(
    source: Source | None, device: str | None, dtype: torch.dtype | None, is_required: bool
) -> tuple[str, bool]:
    """A line for the report, and whether it is a failure. The cases' results outlive one."""
    with backends_aside(), progress() as bar:
        bar.add_task("Generating", total=None)
        try:
            platform = choose_platform(device)
            source = source or built_in_model(platform.device, dtype)
            if not source.is_buildable:
                return "To time a whole model, install a transformers 5 that has it.", is_required
            return str(gain_of(source, platform)), False
        except Exception as error:
            reason = error if isinstance(error, InfiniOpsError) else describe(error)
            return f"The whole model could not be timed: {reason}", True


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentValueError(f"cannot write to {path}: {error.strerror}") from None


def _prepare_destinations(output: Path | None, reports: list[Path], printed: int) -> None:
    """Before the run, which may be long."""
    files = [path for path in reports if path != _STDOUT]
    if printed > 1 or len(set(files)) < len(files):
        raise ArgumentValueError("two reports would go to one place; give each a file of its own")
    for path in files:
        if path.suffix.lower() == ".json" or path.is_dir():
            raise ArgumentValueError(
                f"`--csv` and `--html` take the file to write, and {path} looks like an input"
            )
    for folder in [path.parent for path in files] + ([output] if output else []):
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise ArgumentValueError(f"cannot write to {folder}: permission denied")


def _deliver(path: Path, text: str) -> None:
    if path == _STDOUT:
        typer.echo(text, nl=False)
        return
    with _writing(path):
        path.write_text(text, encoding="utf-8")


def _run(
    workload: Workload, timeout: int, description: str, wanted: Sequence[int] | None = None
) -> Iterator[Result]:
    with progress() as bar:
        task = bar.add_task(description, total=None)
        for result, total in run_jobs(workload, timeout, wanted):
            bar.update(task, total=total, advance=1)
            yield result


def _regressions(
    baseline: Baseline, results: list[Result], workload: Workload, timeout: int
) -> list[str]:
    """Only those that show again in a new process: a burst of load passes."""
    suspects = [i for i, result in enumerate(results) if baseline.regressions(result)]
    lines = []
    for again, i in zip(_run(workload, timeout, "Confirming", suspects), suspects, strict=True):
        for subject, change in baseline.regressions(results[i]).items():
            if again.code is not Code.SUCCESS or subject in baseline.regressions(again):
                lines.append(f"Regression in {results[i].label}, {change}")
    return lines


def _report_coverage(
    baseline: Baseline, results: list[Result], regressions: int, is_required: bool
) -> None:
    compared = sum(bool(baseline.changes(result)) for result in results)
    if not compared and is_required:
        raise ArgumentValueError("`--compare` holds none of these cases, so nothing was compared")
    if not baseline.devices & {result.environment.get("device") for result in results}:
        typer.echo("The old results are from another kind of device.", err=True)
    typer.echo(f"Compared {compared} of {len(results)} cases. Regressions: {regressions}", err=True)


def _print_table(results: list[Result]) -> None:
    table = Table(
        title=rows.title_of(results),
        caption=rows.LEGEND,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    table.add_column(rows.HEADINGS[0], overflow="fold")
    for position, heading in enumerate(rows.HEADINGS[1:]):
        table.add_column(heading, justify="left" if position < 2 else "right", no_wrap=True)
    for row in rows.rows_of(results):
        table.add_row(*row.cells())
    console().print(table)
