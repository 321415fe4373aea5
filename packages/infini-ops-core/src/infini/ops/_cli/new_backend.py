"""`infini-ops new-backend`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from infini.ops._cli.output import errors_as_messages
from infini.ops._errors import ArgumentValueError
from infini.ops._scaffold import GPU_COMPILERS, write_package, write_whole_package


def new_backend(
    name: Annotated[str, typer.Argument(help="Such as `acme`.", show_default=False)],
    device_type: Annotated[
        str | None, typer.Option(help="Start with one kernel, for this torch device type.")
    ] = None,
    toolchain: Annotated[
        str | None,
        typer.Option(
            help="Or with a whole backend: `corex` (Iluvatar), `musa` (Moore Threads) or `hip` "
            "(Hygon)."
        ),
    ] = None,
) -> None:
    """Write the package infini-ops-NAME into this folder."""
    with errors_as_messages():
        if toolchain is not None and device_type is None:
            folder = write_whole_package(name, toolchain, Path())
        elif device_type is not None and toolchain is None:
            folder = write_package(name, device_type, Path())
        else:
            raise ArgumentValueError("give one of `--device-type` and `--toolchain`")
    typer.echo(f"Wrote {folder}. Next:\n")
    if device_type not in (None, "cpu", *GPU_COMPILERS):
        typer.echo(f"  Replace the host loop in csrc/add.h with a launch on `{device_type}`")
    typer.echo(f"  pip install {shlex.quote(f'./{folder}')}\n  infini-ops check --backend {name}")
