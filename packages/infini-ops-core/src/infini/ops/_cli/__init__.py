"""The `infini-ops` command."""

from typing import Annotated

import typer

from infini import ops
from infini.ops._cli import cache
from infini.ops._cli.backends import list_backends
from infini.ops._cli.bench import bench
from infini.ops._cli.check import check
from infini.ops._cli.explain import explain
from infini.ops._cli.install_vllm import install_vllm
from infini.ops._cli.new_backend import new_backend
from infini.ops._cli.tune import tune

app = typer.Typer(
    help="Tuned operators for PyTorch on any accelerator.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        typer.echo(f"infini-ops {ops.__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the core's version."
)


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


app.command("list-backends")(list_backends)
app.command("bench")(bench)
app.command("explain")(explain)
app.command("tune")(tune)
app.command("check")(check)
app.command("new-backend")(new_backend)
app.command("install-vllm")(install_vllm)
app.add_typer(cache.app, name="cache")
