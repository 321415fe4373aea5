"""What differs between the SDKs that follow CUDA's, as fields of the templates in `whole/`."""

from __future__ import annotations

from typing import NamedTuple


class Toolchain(NamedTuple):
    vendor: str
    device_type: str
    dlpack_code: int
    torch_build: str
    monitor: str
    usual_sdk: str
    compiler: str
    architecture: str
    architecture_flag: str
    sdk_variable: str
    # The rest are Python source.
    sdk_variables: str
    is_vendors_torch: str
    warp_sizes: str
    flags: str
    link_flags: str
    command: str = "[find_compiler(sdk)]"


TOOLCHAINS = {
    "corex": Toolchain(
        vendor="Iluvatar",
        device_type="cuda",
        dlpack_code=2,
        torch_build="Iluvatar's CoreX build",
        monitor="ixsmi",
        usual_sdk="/usr/local/corex",
        compiler="clang++",
        architecture="ivcore20",
        architecture_flag="--cuda-gpu-arch",
        sdk_variable="COREX_HOME",
        sdk_variables='["COREX_HOME"]',
        is_vendors_torch='hasattr(torch, "corex") or "corex" in torch.__version__',
        warp_sizes='{"ivcore11": 64, "ivcore20": 64}',
        flags='"-x", "ivcore", f"--cuda-path={sdk}", *targets',
        link_flags='f"-L{sdk}/lib64", f"-L{sdk}/lib", "-lcublas", "-lcudart"',
    ),
    "musa": Toolchain(
        vendor="Moore Threads",
        device_type="musa",
        dlpack_code=12,
        torch_build="extended by `torch_musa`",
        monitor="mthreads-gmi",
        usual_sdk="/usr/local/musa",
        compiler="mcc",
        architecture="mp_31",
        architecture_flag="--offload-arch",
        sdk_variable="MUSA_ROOT",
        sdk_variables='["MUSA_ROOT", "MUSA_HOME", "MUSA_PATH"]',
        is_vendors_torch='hasattr(torch, "musa") and hasattr(torch.musa, "is_available")',
        warp_sizes='{"mp_22": 128, "mp_31": 32}',
        flags='"-x", "musa", *targets',
        link_flags='f"-L{sdk}/lib", "-lmublas", "-lmusart"',
    ),
    "hip": Toolchain(
        vendor="Hygon",
        device_type="cuda",
        dlpack_code=10,
        torch_build="Hygon's DTK build",
        monitor="hy-smi",
        usual_sdk="/opt/dtk",
        compiler="hipcc",
        architecture="gfx936",
        architecture_flag="--offload-arch",
        sdk_variable="DTK_ROOT",
        sdk_variables='["DTK_ROOT"]',
        # `torch.version.hip` is set on AMD's too.
        is_vendors_torch='hasattr(torch, "__hcu_version__") or "dtk" in torch.__version__',
        warp_sizes='dict.fromkeys(["gfx906", "gfx926", "gfx928", "gfx936", "gfx938"], 64)',
        flags='"-x", "hip", *targets',
        link_flags='f"-L{sdk}/lib", "-lhipblas"',
        # Unless it is told, `hipcc` prefers any nvcc that it finds, and looks for a device.
        command='["env", "HIP_PLATFORM=amd", find_compiler(sdk), *targets]',
    ),
}
