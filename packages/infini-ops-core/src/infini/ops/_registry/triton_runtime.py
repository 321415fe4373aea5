"""What a backend supplies so that Triton kernels run on its devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from infini.ops._native import Program


@dataclass(frozen=True)
class TritonBinary:
    """A compiled kernel."""

    code: bytes
    metadata: Mapping[str, Any]  # Triton's own, with `name`, `shared` and `triton_version`.
    parameter_bytes: tuple[int, ...]  # Of the parameters that the source declares, less constants.


class TritonRuntime:
    """Leaves everything to Triton's active driver. Override both for calls without Python."""

    def target(self, device: torch.device) -> tuple[str, int | str, int]:
        """The `backend`, `arch` and `warp_size` of a `GPUTarget`. The device is current."""
        import triton

        target = triton.runtime.driver.active.get_current_target()
        return target.backend, target.arch, target.warp_size

    def load(self, device: torch.device, binary: TritonBinary) -> Program | str:
        """The result of `Library.load_program`, or why Triton's own launcher must be used.

        Parameters past the declared ones are passed as zeros. Raises if the device cannot run it.
        """
        return "the backend has no direct launch"
