"""What a call's `extension` asks of the implementation that takes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Search(NamedTuple):
    variants: Sequence[str]  # The first that runs serves, unless they are measured.
    is_measured: bool = False
    sizes: Mapping[str, object] | None = None  # In place of the signature's coarse sizes.
    warmup_seconds: float | None = None
    timed_seconds: float | None = None  # Per variant.
