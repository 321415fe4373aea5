"""`infini-ops tune`."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from infini.ops import InfiniOpsError
from infini.ops._bench.ahead import Job, Tuned, model_jobs, workload_jobs
from infini.ops._bench.files.workload import read_workload
from infini.ops._bench.model import read_model
from infini.ops._cli.bench import DeviceOption, ModelOption
from infini.ops._cli.output import console, errors_as_messages, progress, say
from infini.ops._errors import ArgumentValueError, ExecutionError, describe
from infini.ops._text import printable
from infini.ops.tuning._entry import Key
from infini.ops.tuning._store import current_store

WorkloadOption = typer.Option(help="Replay the calls recorded through INFINI_OPS_RECORD_WORKLOAD.")
MaxTokensOption = typer.Option(
    min=1, max=1 << 24, help="With --model: the most tokens in one step."
)


def _print_winners(done: Iterable[Tuned]) -> None:
    wins = collections.defaultdict[tuple[str, str], list[float | None]](list)
    for key, entry, _ in done:
        if entry and entry.ranking:
            best = entry.ranking[0]
            torchs = next((o.seconds for o in entry.ranking if o.backend == "torch"), None)
            gain = torchs / best.seconds if torchs and best.seconds else None
            wins[key.operator, f"{best.backend} {best.implementation}"].append(gain)
    caption = (
        "Speed-up is the median over slot 8, the operator as written in PyTorch. In small calls "
        "that is mostly Python; `bench` compares with torch's own call."
    )
    table = Table("Operator", "Winner", box=box.SIMPLE_HEAD, caption=caption)
    for heading in ("Signatures", "Speed-up", "Range"):
        table.add_column(heading, justify="right")
    for names, won in sorted(wins.items()):
        cells = [*map(printable, names), str(len(won))]
        if gains := sorted(filter(None, won)):
            cells += [f"{statistics.median(gains):.2f}", f"{gains[0]:.2f} to {gains[-1]:.2f}"]
        table.add_row(*cells)
    console().print(table)


def tune(
    model: Annotated[Path | None, ModelOption] = None,
    max_tokens: Annotated[int, MaxTokensOption] = 2048,
    workload: Annotated[Path | None, WorkloadOption] = None,
    device: Annotated[str | None, DeviceOption] = None,
) -> None:
    """Fill the tuning file before deployment."""
    with errors_as_messages():
        if model is None and workload is None:
            raise ArgumentValueError("give `--model`, `--workload` or both")
        jobs: list[Job] = model_jobs(read_model(model), max_tokens, device) if model else []
        problems: list[str] = []
        if workload:
            calls, problems = read_workload(workload)
            jobs += workload_jobs(calls, device)
        store, done = current_store(), dict[Key, Tuned]()
        with progress() as bar:
            for job in bar.track(jobs, description="Tuning"):
                try:
                    tuned = job.run()
                    done.setdefault(tuned.key, tuned)  # Several calls may share a signature.
                except InfiniOpsError as error:
                    problems.append(f"{job.label}: {error}")
                except Exception as error:  # One call's trouble spoils no other's tuning.
                    problems.append(f"{job.label}: {describe(error)}")
        store.flush()
        if store.has_pending:
            raise ExecutionError(f"the results could not be written to {store.path}")
    for problem in problems:
        say(f"Not tuned: {problem}", err=True)
    new = [tuned.is_new for tuned in done.values() if tuned.entry]
    counts = f"{new.count(True)} added, {new.count(False)} already stored"
    if len(done) > len(new):
        counts += f", {len(done) - len(new)} empty or impossible to check"
    say(f"{counts}: {store.path}")
    if new:
        _print_winners(done.values())
    if problems:
        raise typer.Exit(1)
