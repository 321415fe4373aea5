"""What the commands share in how they print."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.progress import Progress

from infini.ops import InfiniOpsError
from infini.ops._text import printable

_PIPED_WIDTH = 160


def say(line: object, err: bool = False) -> None:
    """For one line, which may hold a file's or a backend's text."""
    typer.echo(printable(str(line)), err=err)


@contextlib.contextmanager
def backends_aside() -> Iterator[None]:
    """What a backend prints, from Python or from C, goes to stderr and not into a report."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


def console() -> Console:
    """Markup is off: shapes and error messages hold brackets."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = _PIPED_WIDTH
    return plain


def progress() -> Progress:
    errors = Console(stderr=True)
    return Progress(console=errors, transient=True, disable=not errors.is_terminal)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except InfiniOpsError as error:
        say(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
