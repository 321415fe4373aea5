"""What a new user does. The argument is where the choice must come from: `tuned` or `stored`."""

import sys
from pathlib import Path

import torch

import infini.ops as ops
from infini.ops.plugin import Library
from infini_ops_nvidia._builds import LIBRARY_PATH


def main(source: str) -> None:
    assert Path(ops.__file__).is_relative_to(sys.prefix), ops.__file__
    Library(str(LIBRARY_PATH))
    a, b = torch.randn(2, 64, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    choice = ops.explain(ops.add, a, b)
    torch.testing.assert_close(ops.add(a, b), a + b)
    assert (choice.source, ops.tuning.stats().tunings) == (source, int(source == "tuned")), choice
    print(choice)


if __name__ == "__main__":
    main(sys.argv[1])
