"""Decides whether a call is looked up, measured or left to the default."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from infini.ops import _native, _settings
from infini.ops._config import TORCH_SLOT
from infini.ops._errors import ArgumentValueError, describe
from infini.ops._interrupts import interruptible, raise_if_interrupted
from infini.ops._profiling import named_range
from infini.ops._registry.platform import Platform
from infini.ops._registry.slot import Slot
from infini.ops._text import printable
from infini.ops.declare._call import Call, Guard
from infini.ops.tuning._entry import Entry, Key, Outcome, name_of
from infini.ops.tuning._signature import signature
from infini.ops.tuning._store import current_store, flush_all

_UNCONTESTED_WORK = 1 << 25
_MAX_RETRY_DELAY = 4096

_mode_overrides: list[list[str]] = []
_tunings = 0
misses: set[Key] = set()
_device_locks: dict[torch.device, threading.RLock] = {}
_memory_failures: collections.Counter[Key] = collections.Counter()

os.register_at_fork(after_in_child=_device_locks.clear)


@dataclass(frozen=True)
class Stats:
    tunings: int  # Signatures that this process has measured.
    misses: int = 0  # Signatures that ran unmeasured, because nothing was stored.


@dataclass(eq=False, repr=False)
class Answer:
    entry: Entry | None = None
    is_fresh: bool = False
    missed: Key | None = None  # What `infini-ops tune` would have to store.
    guards: list[Guard] = field(default_factory=list)


def stats() -> Stats:
    """What the tuner has done in this process."""
    return Stats(_tunings, len(misses))


@interruptible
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
    latest = _mode_overrides[-1:]
    return latest[0][0] if latest else _settings.tuning_mode()


def key_of(call: Call, platform: Platform) -> Key:
    if found := platform.search(call):
        slot, search = found
        text = f"{signature(call, search.sizes)} in={slot.backend.name}.{slot.implementation.name}"
        return Key(platform.environment, call.operator, text)
    return Key(platform.environment, call.operator, signature(call))


def stored(key: Key, platform: Platform) -> Entry | None:
    """It may be from where other backends were installed, if none of ours for it was missing."""
    store = current_store()
    if entry := store.get(key):
        return entry
    others = [known for known in store.environments() if known != key.environment]
    if not others:
        return None
    ignored = platform.bystanders(key.operator)
    needed = {fact for fact in key.environment if fact[0] not in ignored}
    entries = (
        store.get(key._replace(environment=known))
        for known in others
        if needed <= set(known) and all(n.startswith("backend.") for n, _ in set(known) - needed)
    )
    return max(filter(None, entries), key=lambda entry: entry.recorded, default=None)


def resolve(
    outcomes: Sequence[Outcome], call: Call, platform: Platform
) -> Iterator[tuple[Slot, Outcome]]:
    """Pairs each outcome whose implementation is installed with its slot."""
    for outcome in outcomes:
        if slot := platform.named(call.operator, outcome.backend, outcome.implementation):
            yield slot, outcome


def consult(call: Call, platform: Platform, may_measure: bool) -> Answer:
    active_mode = current_mode()
    if call._is_empty:
        return Answer()
    if workload := _settings.workload_path():
        from infini.ops.tuning._workload import record_call

        record_call(call, key_of(call, platform).signature, workload)
    # A stored choice rests on timings too, which differ from run to run.
    if active_mode == "off" or call.deterministic:
        return Answer()
    key = key_of(call, platform)
    answer = Answer(stored(key, platform))
    if call._on_cpu and _is_contested(call, platform):
        answer.guards.append((torch.get_num_threads, torch.get_num_threads()))
    is_frozen = active_mode == "frozen"
    if answer.entry or not (is_frozen or _is_worth_measuring(call, platform)):
        return answer
    from infini.ops.tuning import _tuner, _verification  # Not loaded while every choice is stored.

    if (model := _tuner.measurable(call)) is None:
        return answer
    answer.missed = key
    if is_frozen or not may_measure or _tuner.memory_needed(model, platform) > _tuner.MEMORY_BUDGET:
        return answer
    _settings.tuning_warmup(), _settings.tuning_repeat()  # A bad one is the caller's error.
    try:
        answer.entry, answer.is_fresh = _measure(model, platform, key)
        _memory_failures.pop(key, None)
    except _verification.NoKernelError:
        pass  # The call will say so.
    except Exception as error:
        raise_if_interrupted()
        if _verification.is_out_of_memory(error):
            answer.guards.append(_retry_later(key))
        elif key not in misses and not platform.search(call):
            text = f"`{call.operator}` cannot be tuned for {key.signature}: {describe(error)}"
            warnings.warn(printable(f"{text}; it runs unmeasured"), RuntimeWarning, stacklevel=2)
    return answer


def tune_ahead(call: Call, platform: Platform) -> bool:
    """Times every variant, in any mode and within free memory. False if that was done before."""
    from infini.ops.tuning._tuner import measurable

    key, store = key_of(call, platform), current_store()
    if call._is_empty or _is_complete(stored(key, platform), platform):
        return False
    if _is_worth_measuring(call, platform):
        model = measurable(call)
        return model is not None and _measure(model, platform, key, thorough=True)[1]
    only = name_of(platform.slot(call.operator, TORCH_SLOT))
    store.put(key, Entry(round(time.time(), 3), (only,)))
    return True


def _is_complete(entry: Entry | None, platform: Platform) -> bool:
    """Earlier releases timed nothing for graphs."""
    if entry is None or entry.partial:
        return False
    is_timed = any(outcome.seconds for outcome in entry.ranking[:1])
    return bool(entry.in_graph) or not (is_timed and platform.runtime.hold(platform.device, 0))


def _is_contested(call: Call, platform: Platform) -> bool:
    return len(platform.slots[call.operator]) > 1


def _is_worth_measuring(call: Call, platform: Platform) -> bool:
    """With no rival, slot 8 is timed for the record only where that disturbs nothing."""
    if _is_contested(call, platform):
        return True
    return call._on_cpu and call._work <= _UNCONTESTED_WORK


def _measure(
    call: Call, platform: Platform, key: Key, thorough: bool = False
) -> tuple[Entry, bool]:
    """The entry, and whether this thread measured it."""
    from infini.ops.tuning._sampler import Runs
    from infini.ops.tuning._tuner import tune

    global _tunings
    store, runs = current_store(), Runs(_settings.tuning_warmup(), _settings.tuning_repeat())
    # One at a time on a device: rivals for it would spoil the timings.
    with _device_locks.setdefault(call.device, threading.RLock()):
        if (entry := store.get(key)) and (not thorough or _is_complete(entry, platform)):
            return entry, False
        with named_range("tuning.measure"):
            entry = tune(call, platform, runs, thorough)
        raise_if_interrupted()
        store.put(key, entry)
        _tunings += 1
    return entry, True


def _retry_later(key: Key) -> Guard:
    """Expires after a number of calls that doubles with each failure."""
    delay = min(2 ** _memory_failures[key], _MAX_RETRY_DELAY) - 1
    _memory_failures[key] += 1
    calls = itertools.count()
    return (lambda: next(calls) < delay), True
