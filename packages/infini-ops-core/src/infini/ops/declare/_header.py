"""A C and C++ header that names operators and the positions of their operands."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from infini.ops.declare._declaration import Declaration, class_name_of

_PREAMBLE = """\
// The position of each operand in `InfiniOpsCall.values`. Generated from the
// operators' declarations: do not edit it.
// clang-format off
#pragma once
"""


def _identifier(declaration: Declaration) -> str:
    return re.sub(r"\W+", "_", declaration.name)


def _in_cpp(declaration: Declaration) -> Iterator[str]:
    names = [f"k{class_name_of(parameter.name)}" for parameter in declaration.canonical]
    yield f"namespace {_identifier(declaration)} {{"
    yield f'inline constexpr const char* kOperator = "{declaration.name}";'
    yield f"inline constexpr int {', '.join(f'{name} = {i}' for i, name in enumerate(names))};"
    yield "}"


def _in_c(declaration: Declaration) -> Iterator[str]:
    prefix = f"INFINI_OPS_{_identifier(declaration)}".upper()
    yield f'#define {prefix}_OPERATOR "{declaration.name}"'
    yield f"enum {{ {', '.join(f'{prefix}_{p.name.upper()}' for p in declaration.canonical)} }};"


def operand_header(declarations: Sequence[Declaration]) -> str:
    lines = [_PREAMBLE, "#ifdef __cplusplus"]
    lines += ["namespace infini_ops::op {"]
    lines += [line for declaration in declarations for line in _in_cpp(declaration)]
    lines += ["}  // namespace infini_ops::op", "#else"]
    lines += [line for declaration in declarations for line in _in_c(declaration)]
    return "\n".join([*lines, "#endif", ""])
