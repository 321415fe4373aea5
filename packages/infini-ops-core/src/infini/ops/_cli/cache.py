"""`infini-ops cache`."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from infini.ops import _settings
from infini.ops._bench.reports.rows import duration
from infini.ops._cli.output import console, errors_as_messages, say
from infini.ops._errors import ExecutionError
from infini.ops._text import printable
from infini.ops.tuning import _file
from infini.ops.tuning._entry import Entries, Outcome
from infini.ops.tuning._entry import merge as merge_entries
from infini.ops.tuning._format import DamagedError, FormatError, entry_record

app = typer.Typer(help="Inspect and manage the tuning file.", no_args_is_help=True)


@contextlib.contextmanager
def _handling(file: Path) -> Iterator[None]:
    with errors_as_messages():
        try:
            yield
        except (OSError, FormatError) as error:
            raise ExecutionError(f"cannot use {file}: {error}") from None


def _name(outcome: Outcome) -> str:
    return " ".join(filter(None, outcome[:3]))


@app.command()
def path() -> None:
    """Print where the tuning file is."""
    (say if sys.stdout.isatty() else typer.echo)(_settings.tuning_path())


@app.command()
def show(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of entries.")] = False,
) -> None:
    """List the stored choices."""
    file = _settings.tuning_path()
    with _handling(file):
        entries = sorted(_file.read(file).items())
    if as_json:
        records = [{"environment": dict(k.environment), **entry_record(k, e)} for k, e in entries]
        typer.echo(json.dumps(records, indent=2))
        return
    for environment, group in itertools.groupby(entries, lambda item: item[0].environment):
        table = Table(
            title=printable(", ".join(f"{name}={value}" for name, value in environment)),
            title_justify="left",
            box=box.SIMPLE_HEAD,
            pad_edge=False,
        )
        for title in ("Operator", "Signature", "Choice", "Time", "Rejected"):
            table.add_column(title, overflow="fold")
        for key, entry in group:
            best = entry.ranking[0] if entry.ranking else Outcome("none", "")
            time = "" if best.seconds is None else duration(best.seconds)
            rejected = ", ".join(map(_name, entry.rejected))
            table.add_row(
                *map(printable, (key.operator, key.signature, _name(best), time, rejected))
            )
        console().print(table)
    say(f"{len(entries)} entries in {file}")


@app.command()
def clear() -> None:
    """Delete the tuning file."""
    file = _settings.tuning_path()
    if not (file.exists() or _file.queued(file)):
        say(f"There is no {file}")
        return
    with _handling(file), _file.locked(file):
        with contextlib.suppress(DamagedError):
            _file.read(file)  # Raises for a file that is not ours to delete.
        for path in (file, *_file.queued(file)):
            path.unlink(missing_ok=True)
    say(f"Deleted {file}")


@app.command()
def merge(files: Annotated[list[Path], typer.Argument(metavar="FILE...")]) -> None:
    """Add other tuning files' entries. The later result of each signature wins."""
    additions: list[Entries] = []
    for source in files:
        with _handling(source):
            source.stat()
            additions.append(_file.read(source))
    file = _settings.tuning_path()

    def notify(message: str) -> None:
        say(f"{file} {message}", err=True)

    with _handling(file):
        merged = _file.update(file, merge_entries(*additions), notify, notify) or _file.read(file)
    say(f"{len(merged)} entries in {file}")
