"""`infini-ops list-backends`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from rich.table import Table

from infini.ops._cli.output import backends_aside, console
from infini.ops._registry.plugin import Plugin
from infini.ops._registry.registry import REGISTRY
from infini.ops._text import printable


def _status(plugin: Plugin) -> dict[str, Any]:
    backend = plugin.backend
    device_type = backend.device_type if backend else None
    slots: dict[int, list[str]] = {}
    refused: list[str] = []
    reason = plugin.unavailable or plugin.failure
    if backend and not reason:
        platforms = REGISTRY.platforms_for(plugin)
        if platform := next((p for p in platforms if backend in p.backends), None):
            refused = platform.refusals(backend)
            for slot in platform.slots_of(backend):
                slots.setdefault(slot.index, []).append(slot.implementation.operator)
        else:
            absences = (plugin.why_absent(p.device, p.runtime) for p in platforms)
            reason = plugin.failure or next(
                filter(None, absences), f"torch sees no `{device_type}` device that it can serve"
            )
    return {
        "name": plugin.name,
        "version": plugin.version,
        "device": device_type or ("any" if backend or plugin.operators else None),
        "available": reason is None,
        "reason": reason,
        "slots": {str(index): slots[index] for index in sorted(slots)},
        "refused": refused,
        "declares": [declaration.name for declaration in plugin.operators],
        "hardware_tested": bool(backend and backend.hardware_tested),
        "notes": plugin.notes(),
    }


def list_backends(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Show the installed backends and the slots that they fill."""
    with backends_aside():
        statuses = [_status(plugin) for plugin in list(REGISTRY.plugins())]
    if as_json:
        typer.echo(json.dumps(statuses, indent=2))
        return
    table = Table(show_lines=True)
    for title in ("Backend", "Version", "Device", "Status"):
        table.add_column(title, no_wrap=True)
    table.add_column("Operators per slot, or reason", overflow="fold")
    for status in statuses:
        details = [f"{index}: {', '.join(names)}" for index, names in status["slots"].items()]
        details += [f"declares {', '.join(status['declares'])}"] * bool(status["declares"])
        details += [f"refused {line}" for line in status["refused"]]
        details = [status["reason"]] if status["reason"] else details or ["none"]
        details += status["notes"]
        if status["device"] not in (None, "any") and not status["hardware_tested"]:
            details.append("Not tested on real hardware: used only once the tuner has checked it.")
        table.add_row(
            *map(printable, (status["name"], status["version"], status["device"] or "unknown")),
            "available" if status["available"] else "unavailable",
            "\n".join(printable(line) for detail in details for line in detail.split("\n")),
        )
    console().print(table)
