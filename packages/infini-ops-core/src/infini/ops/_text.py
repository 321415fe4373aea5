"""Other people's text: reading it within limits, and printing it."""

from __future__ import annotations

import json
from pathlib import Path

from infini.ops._errors import ArgumentValueError


def read_text(
    path: Path, max_bytes: int, max_values: int | None = None, errors: str = "surrogatepass"
) -> str:
    """Of a JSON file, in any of its encodings. An error says what is wrong with "it"."""
    too_large = ArgumentValueError(f"it is over the limit of {max_bytes >> 20} MiB")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # A pipe has no size.
    except OSError as error:
        raise ArgumentValueError(f"it cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise too_large
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError:
        raise ArgumentValueError("it is not Unicode text; save it as UTF-8") from None
    if max_values is not None and count_values(text) > max_values:
        raise ArgumentValueError(f"it is over the limit of {max_values:,} values")
    return text


def count_values(text: str) -> int:
    """At least as many as parsing it as JSON would make, in a hundredth of the time."""
    return sum(map(text.count, ",[{"))


def printable(text: str) -> str:
    """It can then neither steer the terminal, forge a line nor fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
