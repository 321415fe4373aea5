"""`infini-ops install-vllm`."""

from __future__ import annotations

from typing import Annotated

import typer

from infini.ops._cli.output import errors_as_messages, say
from infini.ops._integrations.vllm import releases

ReleaseOption = typer.Option(help=f"vLLM's release. {' and '.join(releases.TRIED)} are tested.")


def install_vllm(release: Annotated[str, ReleaseOption] = releases.TRIED[0]) -> None:
    """Install vLLM into this environment without its kernels, for any device."""
    from infini.ops._integrations.vllm.installing import install

    with errors_as_messages():
        install(release)
    if warning := releases.warning(release):
        say(warning, err=True)
    say(f"vLLM {release} is installed. To serve: INFINI_OPS_VLLM=1 vllm serve MODEL")
