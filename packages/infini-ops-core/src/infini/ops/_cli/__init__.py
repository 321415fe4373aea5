"""The `infini-ops` command."""

import typer

from infini.ops._cli import cache
from infini.ops._cli.backends import list_backends
from infini.ops._cli.bench import bench
from infini.ops._cli.check import check
from infini.ops._cli.install_vllm import install_vllm
from infini.ops._cli.new_backend import new_backend
from infini.ops._cli.tune import tune

app = typer.Typer(
    help="Tuned operators for PyTorch on any accelerator.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("list-backends")(list_backends)
app.command("bench")(bench)
app.command("tune")(tune)
app.command("check")(check)
app.command("new-backend")(new_backend)
app.command("install-vllm")(install_vllm)
app.add_typer(cache.app, name="cache")
