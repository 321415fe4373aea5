"""Drops the calls that a program can do without, and moves those that it can make early."""

from __future__ import annotations

from typing import Any

from infini.ops._integrations.steps.program import Buffer, Node, Program, Value


def written_in(program: Program) -> set[Buffer]:
    """What these hold depends on when they are read, so calls on them stay as they are."""
    return {buffer for node in program.nodes for buffer in node.writes}


def drop_unused(program: Program) -> None:
    needed, kept = {value.buffer for value in program.results}, []
    for node in reversed(program.nodes):
        if node.writes or needed.intersection(node.makes):
            needed.update(node.reads)
            kept.append(node)
    program.nodes = kept[::-1]


def merge_repeats(program: Program) -> None:
    written, first, same = written_in(program), dict[object, Node](), dict[Buffer, Buffer]()

    def renamed(argument: Any) -> Any:
        if isinstance(argument, list):
            return [renamed(item) for item in argument]
        if isinstance(argument, Value) and argument.buffer in same:
            return argument._replace(buffer=same[argument.buffer])
        return argument

    def key_of(argument: Any) -> object:
        if isinstance(argument, list):
            return tuple(map(key_of, argument))
        return argument if isinstance(argument, Value) else repr(argument)  # 1 is not 1.0.

    for node in program.nodes:
        node.arguments = {name: renamed(given) for name, given in node.arguments.items()}
        if written.isdisjoint([*node.reads, *node.makes]):
            key = node.function, *node.arguments, key_of([*node.arguments.values()])
            same.update(zip(node.makes, first.setdefault(key, node).makes, strict=True))
    program.results = renamed(program.results)


def hoist_all_but(program: Program, storage: Any) -> int:
    """Moves to the front the calls that depend neither on it nor on state, and counts them."""
    late = written_in(program) | {value.buffer for value in program.results}
    late |= {
        b for node in program.nodes for b in node.reads if b.storage and b.storage() is storage
    }
    first, rest = list[Node](), list[Node]()
    for node in program.nodes:
        is_late = not late.isdisjoint([*node.reads, *node.makes])
        late.update(node.makes * is_late)
        (rest if is_late else first).append(node)
    program.nodes = first + rest
    return len(first)


def fold_constants(program: Program) -> None:
    """Computes now what depends on no input and no weight."""
    written, kept = written_in(program), []
    for node in program.nodes:
        if written.isdisjoint(node.makes) and all(buffer.is_constant for buffer in node.reads):
            results = [value for value in node.results if value]
            for value, tensor in zip(results, Program([node], results).bound()(), strict=True):
                value.buffer.hold(tensor.untyped_storage()).is_constant = True
        else:
            kept.append(node)
    program.nodes = kept
