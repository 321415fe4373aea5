"""When a shape gets the quicker candidate that stalls on each new one.

It does once the calls on that shape would have saved what the stall costs. So a prompt's length
seldom pays it, and an image's fixed size loses at most that much by the wait.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from infini.ops.declare._call import Call, Guard
from infini.ops.tuning._entry import Outcome
from infini.ops.tuning._race import MARGIN


@functools.lru_cache(maxsize=4096)
def _countdown(shape: tuple[object, ...], calls: int) -> Iterator[bool]:
    """It outlives the plan that runs it down."""
    return itertools.repeat(True, calls)


def with_stalls_counted(
    ranking: Sequence[Outcome], call: Call
) -> tuple[Sequence[Outcome], Guard | None]:
    """The ranking for this shape now, and a guard that ends when it changes."""
    usual = ranking[0].seconds if ranking else None
    for outcome in ranking[1:] if usual else ():
        seconds, stall = outcome.seconds, outcome.shape_seconds
        if usual and stall and seconds is not None and seconds < usual * (1 - MARGIN):
            layouts = [(t.shape, t.stride()) for _, t in call.declaration.tensors(call.arguments)]
            calls = math.ceil(min(stall / (usual - seconds), 1e18))
            remaining = _countdown((call.operator, call.device, outcome, *layouts), calls)
            if operator.length_hint(remaining):
                return ranking, (functools.partial(next, remaining, False), True)
            return [outcome, *ranking], None
    return ranking, None
