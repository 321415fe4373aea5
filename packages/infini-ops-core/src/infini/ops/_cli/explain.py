"""`infini-ops explain`."""

from __future__ import annotations

from typing import Annotated

import torch
import typer

from infini.ops import _settings
from infini.ops._bench.devices import choose_platform
from infini.ops._bench.files.fields import Field
from infini.ops._bench.files.words import job_of
from infini.ops._bench.job import CaseError
from infini.ops._bench.measure import allocated_call, bound_to
from infini.ops._bench.workloads import label_of
from infini.ops._cli.bench import DeviceOption
from infini.ops._cli.output import backends_aside, errors_as_messages, say
from infini.ops._dispatch import explain as explaining
from infini.ops._dispatch import operator_for
from infini.ops._errors import ArgumentValueError

_OPERATOR = typer.Argument(help="Such as rms_norm.", show_default=False)
_ARGUMENTS = typer.Argument(
    help="Shapes in order (8x4096), by name (bias=4096) or with a dtype (8:int32), and other "
    "arguments by name (dim=-1).",
    show_default=False,
)
_DTYPE = typer.Option(help="Of the tensors that name none, but for indices.")


def explain(
    operator: Annotated[str, _OPERATOR],
    arguments: Annotated[list[str] | None, _ARGUMENTS] = None,
    dtype: Annotated[str, _DTYPE] = "fp32",
    device: Annotated[str | None, DeviceOption] = None,
) -> None:
    """Show which slot a call gets, and why. It tunes as the call would."""
    with errors_as_messages(), backends_aside():
        _settings.validate()
        job = job_of(operator, arguments or [], Field(dtype, "--dtype").dtype())
        platform = choose_platform(device)
        with platform.placement.on(None), torch.no_grad():
            try:
                call = allocated_call(job, platform)
            except CaseError as error:
                raise ArgumentValueError(str(error)) from None
            choice = bound_to(call, explaining.explain, operator_for(call.declaration))()
    tensors = call.declaration.tensors(call.arguments)
    given = ", ".join(label_of(p.name, t.dtype, [tuple(t.shape)]) for p, t in tensors)
    for line in [f"{operator} on {platform.device}: {given}", *str(choice).splitlines()]:
        say(line)
