"""Compiles CUDA sources for the host: `build.py LIBRARY CUDA_INCLUDE SOURCE...`.

Inline PTX becomes calls into `ptx.h`. An instruction that is not listed here fails the build, if
a kernel uses it.
"""

import hashlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from infini.ops.plugin import get_include

HERE = Path(__file__).resolve().parent
PORTABLE = Path(get_include()) / "infini_ops"
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-w"]
FLAGS += ["-U_FORTIFY_SOURCE"]  # It forbids a `longjmp` to another stack.
FLAGS += ["-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"]
INSTRUCTIONS = {
    r"bar\.sync": "Meet(@)",
    r"bar\.arrive": "Pass(@)",
    r"bra": "goto @",
    r"cp\.async\.bulk\.tensor\.4d\..*": "CopyBoxAsync(@)",
    r"cp\.async\.cg\..*": "CopyAsync(@)",
    r"cp\.async\.commit_group": "self->copies.Commit()",
    r"cp\.async\.mbarrier\.arrive\.noinc\..*": "WaitForCopies(), Arrive(@)",
    r"cp\.async\.wait_all": "WaitForCopies()",
    r"cp\.async\.wait_group": "self->copies.Wait(@)",
    r"cvt\.rn\.(b?f16)x2\.f32": r"RoundTwo<\1>(@)",
    r"ex2\.approx\.ftz\.f32": "PowerOfTwo(@)",
    r"fma\.rn\.(b?f16)x2": r"MultiplyAddTwo<\1>(@)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16": "LoadMatrices<false>(@)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared\.b16": "LoadMatrices<true>(@)",
    r"mbarrier\.arrive\..*": "Arrive(@)",
    r"mbarrier\.init\..*": "Expect(@)",
    r"mbarrier\.(try|test)_wait\.parity\..*": "TryWait(@)",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32": r"Multiply<\1>(@)",
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "Transpose(@)",
    r"prmt\.b32": "Permute(@)",
    r"setp\.eq\.b\d+": "[](bool& is, auto a, auto b) { is = a == b; }(@)",
    r"st\.shared\.v4\.b32": "StoreShared(@)",
    r"wgmma\.commit_group\..*": "self->products.Commit()",
    r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.(b?f16)\.\1": r"MultiplyAsync<\1>(@)",
    r"wgmma\.wait_group\..*": "self->products.Wait(@)",
    r"((cp\.async\.bulk\.)?prefetch|(wgmma\.)?fence)\..*": "0",
    r"(createpolicy|griddepcontrol|nanosleep|setmaxnreg)\..*": "0",
}
STRINGS = r'(?:"(?:[^"\\]|\\.)*"\s*)+'


def statement(text):
    opening, label, guard, opcode, operands = re.fullmatch(
        r"([\s{}]*)(\w+:\s)?(@!?\w+)?\s*([\w.:]*)(.*)", text, re.DOTALL
    ).groups("")
    if opcode == ".reg":
        kind, name = operands.split()
        return f"{opening} {'bool' if kind == '.pred' else 'uint64_t'} {name}{{}};"
    operands = re.sub(r"[][]|\b_,", "", operands).replace("%", "operand")
    operands = re.sub(
        r"\{(.*?)\}", lambda m: f"std::array{{&{m[1].replace(', ', ', &')}}}", operands
    )
    call = "NotEmulated()" if opcode else ""
    for pattern, replacement in INSTRUCTIONS.items():
        if match := re.fullmatch(pattern, opcode):
            call = re.sub(r"(^| )(?=[A-Z])", " emulator::", match.expand(replacement))
            call = call.replace("@", operands)
    return f"{opening} {label} if ({guard[1:] or 'true'}) {call};"


def translated(match):
    text = "".join(re.findall(r'"(.*?)"', match[1])).replace(r"\n", " ")
    operands = re.findall(r'"([=+]?)\w"\s*(\(.*?\))\s*(?=[,:]\s*[":]|:?\s*$)', match[2], re.DOTALL)
    named = (f"auto{'&' * bool(kind)} operand{i} = {e};" for i, (kind, e) in enumerate(operands))
    steps = map(statement, text.split(";"))
    return f"{{ using namespace emulator; {' '.join(named)} {' '.join(steps)} }}"


def for_the_host(source):
    source = re.sub(rf"\basm(?: volatile)?\(\s*({STRINGS})([^;]*)\);", translated, source)
    source = re.sub(
        r"extern __shared__ .*?(\w+)\[\];", r"char* \1 = emulator::dynamic_memory;", source
    )
    source = re.sub(r"__grid_constant__ (\w+)", r"\1&", source).replace("__shared__", "static")
    return f"namespace emulator {{ void NotEmulated(); }} {source}"


def build(library, cuda_include, *sources):
    sources = [*map(Path, sources), PORTABLE / "host/view.cc", HERE / "driver.cc"]
    folders = [HERE.parents[1] / "csrc", PORTABLE / "host", PORTABLE / "gpu", PORTABLE.parent]
    Path(library).parent.mkdir(parents=True, exist_ok=True)

    def compile_one(source):
        arch = 900 if source.stem.endswith("_hopper") else 800
        command = ["c++", "-E", "-P", "-xc++", *FLAGS, "-include", HERE / "device.h"]
        command += [f"-DEMULATED_ARCH={arch}", "-DINFINI_OPS_DEVICE_TYPE=1", f"-I{cuda_include}"]
        command += [*(f"-I{folder}" for folder in folders), source]
        text = for_the_host(subprocess.check_output(command, text=True)).encode()
        target = Path(library).with_name(f"{source.stem}.{hashlib.sha256(text).hexdigest()[:16]}.o")
        if not target.exists():
            command = ["c++", "-c", "-xc++-cpp-output", *FLAGS, "-", "-o", target]
            subprocess.run(command, input=text, check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.check_call(["c++", "-shared", *FLAGS, "-Wl,-z,defs", *objects, "-o", library])


if __name__ == "__main__":
    build(*sys.argv[1:])
