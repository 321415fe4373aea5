"""Who makes and who reads each buffer of a program."""

from __future__ import annotations

import collections
from typing import Any

from infini.ops._integrations.steps import pruning
from infini.ops._integrations.steps.program import Buffer, Node, Program, Value


class Uses:
    def __init__(self, program: Program) -> None:
        self.written = pruning.written_in(program)
        self.order = {node: index for index, node in enumerate(program.nodes)}
        self.makers = {buffer: node for node in program.nodes for buffer in node.makes}
        self.readers: dict[Buffer, list[Any]] = collections.defaultdict(list)
        for node in program.nodes:
            for buffer in node.reads:
                self.readers[buffer].append(node)
        for value in program.results:
            self.readers[value.buffer].append(None)

    def is_movable(self, node: Node) -> bool:
        return self.written.isdisjoint([*node.reads, *node.makes])

    def source(self, value: Any, *functions: Any, is_shared: bool = False) -> Node | None:
        """The call of one of those whose whole result `value` is, if nothing else reads that."""
        node = self.makers.get(value.buffer) if isinstance(value, Value) else None
        if node is None or node.function not in functions or not self.is_movable(node):
            return None
        (result,) = (r for r in node.results if r and r.buffer is value.buffer)
        is_whole = value.is_dense and result.is_dense and value.size == result.size
        is_whole &= value.dtype is result.dtype and value.shape[-1:] == result.shape[-1:]
        return node if is_whole and (is_shared or len(self.readers[value.buffer]) == 1) else None
