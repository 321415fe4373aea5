"""Loads Triton's cubins into our own library, which launches them through the driver."""

from __future__ import annotations

import torch

from infini.ops.plugin import Library, Program, TritonBinary, TritonRuntime
from infini_ops_nvidia._cubin import parameter_count

_WARP_SIZE = 32
# The releases whose launcher does nothing that ours does not, given the metadata below.
_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
_PLAIN_LAUNCH = {
    "num_ctas": 1,
    "global_scratch_size": 0,
    "profile_scratch_size": 0,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
    "instrumentation_mode": "",
}
# Those releases append the addresses of the two scratch buffers, which are then null.
_SCRATCH_PARAMETERS = (8, 8)
_TENSOR_MEMORY_COLUMNS = 512


class CudaTriton(TritonRuntime):
    def __init__(self, library: Library | None) -> None:
        self._library = library

    def target(self, device: torch.device) -> tuple[str, int, int]:
        major, minor = torch.cuda.get_device_capability(device)
        return "cuda", 10 * major + minor, _WARP_SIZE

    def load(self, device: torch.device, binary: TritonBinary) -> Program | str:
        metadata = binary.metadata
        # Triton checks this in its own launcher, which we go around.
        if (columns := metadata.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
            raise RuntimeError(
                f"it needs {columns} columns of tensor memory, but the device offers "
                f"{_TENSOR_MEMORY_COLUMNS}"
            )
        if self._library is None:
            return "the driver is too old for this wheel's launcher"
        version = str(metadata.get("triton_version"))
        if not version.startswith(_KNOWN_RELEASES):
            return f"the calling convention of Triton {version} is not known"
        for name, plain in _PLAIN_LAUNCH.items():
            if metadata.get(name) != plain:
                return f"the kernel's `{name}` is {metadata.get(name)!r}"
        parameter_bytes = [*binary.parameter_bytes, *_SCRATCH_PARAMETERS]
        if (count := parameter_count(binary.code, metadata["name"])) != len(parameter_bytes):
            return f"the cubin lists {count} parameters, not {len(parameter_bytes)}"
        return self._library.load_program(
            binary=binary.code,
            name=metadata["name"],
            parameter_bytes=parameter_bytes,
            threads=metadata["num_warps"] * _WARP_SIZE,
            shared_bytes=metadata["shared"],
            device_id=device.index,
        )
