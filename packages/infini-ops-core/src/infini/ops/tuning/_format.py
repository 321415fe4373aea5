"""The tuning file's text. `docs/tuning.md` describes it."""

from __future__ import annotations

import collections
import json
import re
from typing import Any

from infini.ops._collector import collections_paused
from infini.ops._errors import InfiniOpsError
from infini.ops._text import count_values
from infini.ops.tuning._entry import Entries, Entry, Environment, Key, Outcome

FORMAT = "infini-ops-tuning"
VERSION = 1
MAX_BYTES = 64 << 20
MAX_DEPTH = 16
MAX_VALUES = 8_000_000  # More than `MAX_BYTES` of entries have.

_OPENING = f'{{"format": "{FORMAT}"'
_NUMBERS = (float, int)
_new = tuple.__new__  # A named tuple's own constructor is in Python.
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')


class FormatError(InfiniOpsError, ValueError):
    """A file that we cannot read and must leave alone."""


class DamagedError(FormatError):
    """A file of ours that is broken, and so may be moved aside."""


def _is_too_deep(data: bytes) -> bool:
    """Checked first, since the parser recurses."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(None, _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"?', b"", marks.replace(b'""', b""))
    brackets = brackets.translate(bytes.maketrans(b"{}", b"[]"))
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets or brackets.count(b"[") > MAX_DEPTH


def loads(data: bytes) -> Entries:
    # Collections would take half the time, and more as the file grows. Nothing here is cyclic.
    with collections_paused():
        return _parse(data)


def _parse(data: bytes) -> Entries:
    text = data.decode(json.detect_encoding(data), errors="replace").strip()
    if not text:
        return {}
    if count_values(text) > MAX_VALUES:
        raise FormatError(f"it holds more than {MAX_VALUES:,} values")
    if _is_too_deep(text.encode()):
        raise FormatError(f"it nests more than {MAX_DEPTH} levels deep")
    try:
        document = json.loads(text)
    except ValueError as error:
        is_ours = FORMAT in text or _OPENING.startswith(text)
        raise (DamagedError if is_ours else FormatError)(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f'it is not a tuning file: it lacks "format": "{FORMAT}"')
    if document.get("version") != VERSION:
        raise FormatError(
            f"it has format version {document.get('version')!r}, but this infini-ops reads version "
            f"{VERSION}"
        )
    return _read_entries(document)


def _field(record: Any, name: str, kind: Any) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"`{name}` is missing or has the wrong type")
    return value


def _read_outcomes(records: Any) -> tuple[Outcome, ...]:
    """Checks inline: most of a file is outcomes."""
    outcomes = []
    for record in records:
        get = record.get if type(record) is dict else {}.get
        backend, implementation, seconds = get("backend"), get("implementation"), get("seconds")
        variant, reason = get("variant", ""), get("reason", "")
        if not type(backend) is type(implementation) is type(variant) is type(reason) is str:
            raise ValueError("`backend`, `implementation`, `variant` and `reason` must be strings")
        if seconds is not None and not (type(seconds) in _NUMBERS and 0 <= seconds < 1e18):
            raise ValueError("`seconds` must be a number that is not negative")
        stall = get("shape_seconds")
        if stall is not None and not (type(stall) in _NUMBERS and 0 <= stall < 1e18):
            raise ValueError("`shape_seconds` must be a number that is not negative")
        outcomes.append(_new(Outcome, (backend, implementation, variant, seconds, reason, stall)))
    return tuple(outcomes)


def _read_entry(record: Any, environment: Environment) -> tuple[Key, Entry]:
    get = record.get if type(record) is dict else {}.get
    operator, signature, recorded = get("operator"), get("signature"), get("recorded", 0)
    ranking, rejected, in_graph = get("ranking"), get("rejected", []), get("in_graph", [])
    if not type(operator) is type(signature) is str:
        raise ValueError("`operator` and `signature` must be strings")
    if not type(ranking) is type(rejected) is type(in_graph) is list:
        raise ValueError("`ranking`, `rejected` and `in_graph` must be lists")
    if not (type(recorded) in _NUMBERS and 0 <= recorded < 1e18):
        raise ValueError("`recorded` must be a Unix time")
    outcomes = _read_outcomes(ranking), _read_outcomes(rejected) if rejected else ()
    replayed = _read_outcomes(in_graph) if in_graph else ()
    return (
        _new(Key, (environment, operator, signature)),
        _new(Entry, (recorded, *outcomes, get("partial") is True, replayed)),
    )


def _read_entries(document: dict[str, Any]) -> Entries:
    entries: Entries = {}
    group_number = entry_number = 0
    try:
        for group in _field(document, "environments", list):
            group_number, entry_number = group_number + 1, 0
            facts = _field(group, "environment", dict)
            environment = tuple(sorted((name, _field(facts, name, str)) for name in facts))
            for record in _field(group, "entries", list):
                entry_number += 1
                key, entry = _read_entry(record, environment)
                if entries.setdefault(key, entry).recorded < entry.recorded:
                    entries[key] = entry
    except ValueError as error:
        raise DamagedError(
            f"in environment {group_number}, entry {entry_number}: {error}"
        ) from None
    return entries


def outcome_record(outcome: Outcome) -> dict[str, Any]:
    defaults = Outcome._field_defaults
    return {k: v for k, v in outcome._asdict().items() if k not in defaults or v != defaults[k]}


def entry_record(key: Key, entry: Entry) -> dict[str, Any]:
    record = {
        "operator": key.operator,
        "signature": key.signature,
        "recorded": entry.recorded,
        "ranking": [outcome_record(outcome) for outcome in entry.ranking],
    }
    if entry.in_graph:
        record["in_graph"] = [outcome_record(outcome) for outcome in entry.in_graph]
    if entry.rejected:
        record["rejected"] = [outcome_record(outcome) for outcome in entry.rejected]
    if entry.partial:
        record["partial"] = True
    return record


def _render(lines: dict[Key, str]) -> bytes:
    groups: dict[Environment, list[str]] = collections.defaultdict(list)
    for key in sorted(lines):
        groups[key.environment].append(lines[key])
    body = ",\n".join(
        f' {{"environment": {json.dumps(dict(environment))}, "entries": [\n'
        + ",\n".join(group)
        + "\n ]}"
        for environment, group in groups.items()
    )
    return f'{_OPENING}, "version": {VERSION}, "environments": [\n{body}\n]}}\n'.encode()


def dumps(entries: Entries) -> tuple[bytes, list[Key]]:
    """One entry a line, and the keys that were left out to stay within `MAX_BYTES`.

    Those are whole environments, least recently added to first; then the last one's oldest entries.
    """
    lines = {key: "  " + json.dumps(entry_record(key, entry)) for key, entry in entries.items()}
    data = _render(lines)
    if len(data) <= MAX_BYTES:
        return data, []
    latest: dict[Environment, float] = collections.defaultdict(float)
    for key, entry in entries.items():
        latest[key.environment] = max(latest[key.environment], entry.recorded)
    order = sorted(
        entries, key=lambda k: (latest[k.environment], k.environment, entries[k].recorded)
    )
    excess, dropped = len(data) - MAX_BYTES, list[Key]()
    for key in order:
        finishes_environment = dropped and key.environment == dropped[-1].environment
        if excess <= 0 and (key.environment == order[-1].environment or not finishes_environment):
            break
        excess -= len(lines.pop(key))
        dropped.append(key)
    return _render(lines), dropped
