"""Decides whether a call is looked up, measured or left to the default."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from infini.ops import _native, _settings
from infini.ops._errors import ArgumentValueError
from infini.ops.plugin._call import Call, Guard
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._slot import Slot
from infini.ops.tuning._entry import Entry, Key, Outcome
from infini.ops.tuning._signature import signature
from infini.ops.tuning._store import current_store, flush_all
from infini.ops.tuning._tuner import MEMORY_BUDGET, memory_needed, name_of, tune
from infini.ops.tuning._verification import is_out_of_memory

# With no rival, slot 8 is timed only for the record: up to this many bytes plus operations.
_UNCONTESTED_WORK = 1 << 25
_MAX_RETRY_DELAY = 4096

_mode_overrides: list[list[str]] = []
_tunings = 0
_device_locks: dict[torch.device, threading.RLock] = {}
_memory_failures: collections.Counter[Key] = collections.Counter()

os.register_at_fork(after_in_child=_device_locks.clear)


@dataclass(frozen=True)
class Stats:
    tunings: int  # Signatures that this process has measured.


@dataclass
class Answer:
    entry: Entry | None = None
    is_fresh: bool = False
    guards: list[Guard] = field(default_factory=list)


def stats() -> Stats:
    """What the tuner has done in this process."""
    return Stats(_tunings)


def flush() -> None:
    """Writes pending results now, instead of within a few seconds."""
    flush_all()


def mode(name: str) -> contextlib.AbstractContextManager[None]:
    """Overrides `INFINI_OPS_TUNING` in every thread while the `with` block runs."""
    if name not in _settings.TUNING_MODES:
        raise ArgumentValueError(
            f"the tuning mode must be 'online', 'frozen' or 'off', not {name!r}"
        )
    return _override_mode([name])


@contextlib.contextmanager
def _override_mode(override: list[str]) -> Iterator[None]:
    _mode_overrides.append(override)
    _native.drop_all_plans()
    try:
        yield
    finally:
        # By identity: blocks in different threads need not end in order.
        _mode_overrides[:] = [other for other in _mode_overrides if other is not override]
        _native.drop_all_plans()


def current_mode() -> str:
    return next((name for [name] in reversed(_mode_overrides)), None) or _settings.tuning_mode()


def key_of(call: Call, platform: Platform) -> Key:
    return Key(platform.environment, call.operator, signature(call))


def resolve(
    outcomes: Sequence[Outcome], call: Call, platform: Platform
) -> Iterator[tuple[Slot, Outcome]]:
    """Pairs each outcome whose implementation is installed with its slot."""
    slots = {name_of(slot)[:2]: slot for slot in platform.slots[call.operator].values()}
    for outcome in outcomes:
        if slot := slots.get(outcome[:2]):
            yield slot, outcome


def consult(call: Call, platform: Platform, may_measure: bool) -> Answer:
    active_mode = current_mode()
    # A stored choice rests on timings too, which differ from run to run.
    if active_mode == "off" or call.deterministic or call._is_empty:
        return Answer()
    key, store = key_of(call, platform), current_store()
    answer = Answer(store.get(key))
    contested = len(platform.slots[call.operator]) > 1
    if contested and call.device.type == "cpu":
        answer.guards.append((torch.get_num_threads, torch.get_num_threads()))
    if answer.entry or active_mode == "frozen" or not may_measure:
        return answer
    if not contested and _work(call) > _UNCONTESTED_WORK:
        return answer
    # One at a time on a device: rivals for it would spoil the timings.
    with _device_locks.setdefault(call.device, threading.RLock()):
        answer.entry = store.get(key)
        if answer.entry is None:
            _measure(call, platform, key, answer)
            if answer.entry:
                store.put(key, answer.entry)
    return answer


def _work(call: Call) -> int:
    return call._declaration.bytes_moved(call.arguments) + call._declaration.flops(*call.arguments)


def _measure(call: Call, platform: Platform, key: Key, answer: Answer) -> None:
    global _tunings
    needed = memory_needed(call, platform)
    if needed > MEMORY_BUDGET:
        return
    _settings.tuning_warmup(), _settings.tuning_repeat()  # A bad value is the user's to see.
    try:
        with platform.runtime.measuring(call.device):
            if not platform.runtime.has_memory(call.device, 2 * needed):
                raise MemoryError
        answer.entry, answer.is_fresh = tune(call, platform), True
    except Exception as error:
        if is_out_of_memory(error):
            answer.guards.append(_retry_later(key))
        # Otherwise torch cannot compute the reference, and the call itself will say why.
        return
    _tunings += 1
    _memory_failures.pop(key, None)


def _retry_later(key: Key) -> Guard:
    """Expires after a number of calls that doubles with each failure."""
    delay = min(2 ** _memory_failures[key], _MAX_RETRY_DELAY) - 1
    _memory_failures[key] += 1
    calls = itertools.count()
    return (lambda: next(calls) < delay), True
