"""What a compiled kernel is told of narrow dtypes and of lists."""

import re
from pathlib import Path

import pytest
import torch
from torch import Tensor

from infini.ops.plugin import Implementation, Library, get_include
from support import pinned
from support.backends import compile_c

HEADER = Path(get_include(), "infini_ops_abi.h").read_text()


@pytest.fixture
def echo(declare, install, tmp_path):
    @declare(samples=lambda make: [], parameters={"later": {"since": 2}})
    def op(x: Tensor, numbers: list[int], *, later: int = 0) -> Tensor:
        return torch.zeros(4 + len(numbers), dtype=torch.int64, device=x.device)

    library = Library(str(compile_c(Path(__file__).with_name("echo.c"), tmp_path / "libecho.so")))
    with pytest.raises(ValueError, match="lists no entry"):
        library.implementations()
    install("acme", Implementation(op.__name__, 21, library=library))
    return lambda *arguments: op(*arguments, config=pinned(21)).tolist()


def test_dtype_codes(echo, route):
    names = re.findall(r"INFINI_OPS_(FLOAT[48]_\w+) = (\d+)", HEADER)
    assert len(names) == 6
    for name, code in names:
        lanes = 2 if name.startswith("FLOAT4") else 1
        if dtype := getattr(torch, name.lower() + "_x2" * (lanes - 1), None):
            x = torch.zeros(4, dtype=torch.uint8).view(dtype)
            assert echo(x, [])[:3] == [int(code), 8 // lanes, lanes]


def test_lists_of_integers(echo):
    for numbers in (
        [],
        [5],
        [1, 2],
        (1, 3),
        [1, 1 << 40],
        [1, (1 << 40) + 1],
        list(range(-50, 50)),
    ):
        assert echo(torch.ones(1), numbers)[3:] == [1, *numbers]
