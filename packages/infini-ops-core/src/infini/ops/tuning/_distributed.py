"""Agreeing on choices across the ranks of a job."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from infini.ops import _native
from infini.ops._interrupts import interruptible
from infini.ops.tuning import _format
from infini.ops.tuning._entry import merge
from infini.ops.tuning._store import current_store


@interruptible
def synchronize(group: Any = None) -> None:
    """Gives every rank of `group` all that any of them knows; the latest result of each wins.

    It is a collective: every rank of the group must call it. With no process group it does nothing.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        return
    store = current_store()
    known = store.snapshot()
    # In the file's format, so that ranks need not run the same release.
    gathered = [b""] * dist.get_world_size(group)
    dist.all_gather_object(gathered, _format.dumps(known)[0], group)
    for key, entry in merge(*map(_format.loads, set(gathered))).items():
        if known.get(key) != entry:
            store.put(key, entry)
    _native.drop_all_plans()
