"""What `import infini.ops` adds to `import torch`: the median of 7 new processes."""

from __future__ import annotations

import statistics
import subprocess
import sys

from report import Row, print_table

PROBE = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import infini.ops
print(middle - start, time.perf_counter() - middle)
"""


def main() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", PROBE]).split() for _ in range(7)]
    theirs, ours = (
        statistics.median(map(float, column)) * 1e3 for column in zip(*runs, strict=True)
    )
    row = Row("import (extra ms)", f"{ours:.0f} ms", f"{theirs:.0f} ms", ours, 100, None, True)
    print_table("Import time", [row])


if __name__ == "__main__":
    main()
