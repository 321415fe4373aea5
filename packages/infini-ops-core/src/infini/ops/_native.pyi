from typing import Any

import torch
from typing_extensions import Self

ALIGNMENT: int
PLAN_CAPACITY: int

class Operator:
    def __new__(cls, declaration: Any) -> Self: ...

class Kernel: ...

class Program:
    def _bind(
        self,
        call: Any,
        grid: tuple[int, int, int],
        constants: list[int],
        positions: list[tuple[int, int]],
    ) -> Kernel | str: ...

class Library:
    def __init__(self, path: str) -> None: ...
    def prepare(self, call: Any, index: int, variant: str) -> Kernel | str: ...
    def list_variants(self, call: Any, index: int) -> list[str]: ...
    def load_program(
        self,
        *,
        binary: bytes,
        name: str,
        parameter_bytes: list[int],
        threads: int,
        shared_bytes: int,
        device_id: int,
    ) -> Program | str: ...

class Placement:
    def __init__(self, source: Any) -> None: ...

class Plan:
    def __init__(
        self,
        runner: Any,
        count: int,
        written: int,
        returned: int,
        placement: Placement,
        outputs: list[Any],
        guards: list[Any],
        guards_read_stream: bool,
        runs_in_torch: bool,
        releases_gil: bool,
        label: str,
        trace_line: str | None,
        /,
    ) -> None: ...
    def repeat(self, operand_sets: list[tuple[Any, ...]], count: int) -> None: ...

def call_natively(subclass: type[Operator]) -> None: ...
def call_below_torch(operator: Operator, arguments: tuple[Any, ...], config: Any) -> Any: ...
def count_plans(operator: Operator) -> int: ...
def drop_plans(operator: Operator) -> None: ...
def drop_all_plans() -> None: ...
def use_routes(symbols: bool, dlpack: bool) -> bool: ...
def overlaps_itself(tensor: torch.Tensor) -> bool: ...
def misalignment(tensor: torch.Tensor) -> int: ...
def layout_class(tensor: torch.Tensor) -> str: ...
def getenv(name: str) -> str: ...
