"""JSON values as people write them. Each error names its field."""

from __future__ import annotations

import difflib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from infini.ops._errors import ArgumentValueError
from infini.ops._text import read_text

_MAX_BYTES = 64 << 20
_MAX_DEPTH = 32
_MAX_ITEMS = 10_000  # In a list or an object.
_MAX_DIMENSIONS = 64
_SHORT_DTYPES = {"fp": "float", "f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for name, _ in pairs:
        if name.lower() in seen:
            raise ValueError(f"the field `{name}` is given twice")
        seen.add(name.lower())
    return dict(pairs)


def _finite(text: str) -> float | str:
    """Others stay text, so that a result which repeats them is valid JSON."""
    return float(text) if math.isfinite(float(text)) else text


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def read_objects(path: Path, max_objects: int, max_values: int) -> list[Any]:
    """The file's one object, or its list."""
    text = read_text(path, _MAX_BYTES, max_values)
    try:
        value = json.loads(text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=str)
        _check_depth(value)
    except RecursionError:
        raise ArgumentValueError(f"it nests more than {_MAX_DEPTH} deep") from None
    except ValueError as error:
        raise ArgumentValueError(f"it is not valid JSON: {error}") from None
    if isinstance(value, list) and len(value) > max_objects:
        raise ArgumentValueError(f"its list is over the limit of {max_objects:,} items; split it")
    return value if isinstance(value, list) else [value]


def json_files(path: Path) -> list[Path]:
    """Those under a folder, less hidden ones, such as what macOS adds to an archive."""
    if not path.is_dir():
        return [path]
    return sorted(
        found
        for found in path.rglob("*")
        if found.suffix.lower() == ".json"
        and not any(part.startswith(".") for part in found.relative_to(path).parts)
        and found.is_file()
    )


def plain(name: str) -> str:
    """One spelling for `RmsNorm`, `rms_norm` and `RMS-NORM`."""
    return re.sub(r"[\s_-]", "", name).lower()


class Field:
    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self.path = value, path

    def __bool__(self) -> bool:
        """Whether it is given."""
        return self.value is not None

    def refuse(self, expected: str) -> ArgumentValueError:
        subject = f"`{self.path}`" if self.path else "a case"
        if self.value is None and self.path:
            return ArgumentValueError(f"{subject} is missing; give {expected}")
        return ArgumentValueError(f"{subject} must be {expected}, not {json.dumps(self.value):.60}")

    def _limit(self, most: int) -> None:
        if len(self.value) > most:
            subject = f"`{self.path}`" if self.path else "a case"
            raise ArgumentValueError(f"{subject} is over the limit of {most:,} items")

    def _child(self, name: str, value: Any) -> Field:
        return Field(value, f"{self.path}.{name}".lstrip("."))

    def members(self) -> list[tuple[str, Field]]:
        if not isinstance(self.value, dict):
            raise self.refuse("an object")
        self._limit(_MAX_ITEMS)
        return [(name, self._child(name, value)) for name, value in self.value.items()]

    def fields(self, *names: str) -> list[Field]:
        """Other fields are ignored, as other tools add their own, unless one looks like a typo."""
        given = {plain(name): field for name, field in self.members()}
        known = {plain(name): name for name in names}
        for name in given.keys() - known.keys():
            if meant := difflib.get_close_matches(name, known.keys() - given.keys(), 1, 0.88):
                raise ArgumentValueError(
                    f"`{given[name].path}` is unknown; did you mean `{known[meant[0]]}`?"
                )
        return [given.get(key, self._child(name, None)) for key, name in known.items()]

    def items(self) -> list[Field]:
        """A lone object stands for a list of it."""
        values = [self.value] if isinstance(self.value, dict) else self.value
        if not isinstance(values, list):
            raise self.refuse("a list")
        self._limit(_MAX_ITEMS)
        return [Field(value, f"{self.path}[{i}]") for i, value in enumerate(values)]

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.refuse("a string")
        return self.value.strip()

    def choice(self, choices: Collection[str]) -> str:
        wanted = plain(self.value) if isinstance(self.value, str) else None
        for choice in choices:
            if plain(choice) == wanted:
                return choice
        raise self.refuse(f"one of {', '.join(choices)}")

    def number(self) -> int | float:
        if type(self.value) in (int, float, str):
            for parse in (int, float):
                try:
                    return parse(str(self.value))
                except ValueError:
                    continue
        raise self.refuse("a number")

    def integer(self, least: int = -(1 << 63), most: int = (1 << 64) - 1) -> int:
        number = self.number()
        if not least <= number <= most or number != int(number):
            bounds = f" from {least} to {most}" if least >= 0 else ""
            raise self.refuse(f"a whole number{bounds}")
        return int(number)

    def sizes(self) -> tuple[int, ...]:
        if not isinstance(self.value, list):
            raise self.refuse("a list of whole numbers, such as [64, 64]")
        self._limit(_MAX_DIMENSIONS)
        return tuple(item.integer(0, 1 << 62) for item in self.items())

    def flag(self) -> bool:
        word = str(self.value).strip().lower().removesuffix(".0")
        if word not in _FLAG_WORDS:
            raise self.refuse("true or false")
        return _FLAG_WORDS[word]

    def dtype(self) -> torch.dtype:
        name = str(self.value).strip().lower().removeprefix("torch.")
        if short := re.fullmatch(r"(fp|f|bf|i|u)(\d+)", name):
            name = _SHORT_DTYPES[short[1]] + short[2]
        dtype = vars(torch).get(name)
        try:
            if isinstance(dtype, torch.dtype) and torch.ones(1).to(dtype).numel():
                return dtype
        except RuntimeError:  # Quantized and packed types hold no plain numbers.
            pass
        raise self.refuse('a dtype such as "float16", "bf16" or "torch.int32"')
