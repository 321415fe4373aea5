"""`infini-ops tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from infini.ops import InfiniOpsError
from infini.ops._bench.ahead import Job, model_jobs, workload_jobs
from infini.ops._bench.files.workload import read_workload
from infini.ops._bench.model import read_model
from infini.ops._cli.bench import DeviceOption, ModelOption
from infini.ops._cli.output import errors_as_messages, progress, say
from infini.ops._errors import ArgumentValueError, ExecutionError, describe
from infini.ops.tuning._store import current_store

WorkloadOption = typer.Option(help="Replay the calls recorded through INFINI_OPS_RECORD_WORKLOAD.")
MaxTokensOption = typer.Option(
    min=1, max=1 << 24, help="With --model: the most tokens in one step."
)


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
        store, added = current_store(), []
        with progress() as bar:
            for job in bar.track(jobs, description="Tuning"):
                try:
                    added.append(job.run())
                except InfiniOpsError as error:
                    problems.append(f"{job.label}: {error}")
                except Exception as error:  # One call's trouble spoils no other's tuning.
                    problems.append(f"{job.label}: {describe(error)}")
        store.flush()
        if store.has_pending:
            raise ExecutionError(f"the results could not be written to {store.path}")
    for problem in problems:
        say(f"Not tuned: {problem}", err=True)
    say(f"{added.count(True)} added, {added.count(False)} already stored: {store.path}")
    if problems:
        raise typer.Exit(1)
