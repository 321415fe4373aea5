"""`infini-ops list-backends`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from rich.table import Table

from infini.ops._cli.output import console
from infini.ops.plugin._platform import Platform
from infini.ops.plugin._plugin import Plugin
from infini.ops.plugin._registry import REGISTRY, devices_of


def _platforms(plugin: Plugin) -> list[Platform]:
    """Those that it might serve, accelerators first."""
    assert plugin.backend is not None
    types = [plugin.backend.device_type]
    if types == [None]:
        usable = [other for other in REGISTRY.plugins() if not other.unavailable]
        types = [other.backend.device_type for other in usable if other.backend]
    devices = [device for name in dict.fromkeys(types) if name for device in devices_of(name)]
    devices.sort(key=lambda device: device.type == "cpu")
    return [REGISTRY.platform(device, warn=False) for device in devices]


def _status(plugin: Plugin) -> dict[str, Any]:
    backend = plugin.backend
    device_type = backend.device_type if backend else None
    slots: dict[int, list[str]] = {}
    refused: list[str] = []
    reason = plugin.unavailable or plugin.failure
    if backend and not reason:
        platforms = _platforms(plugin)
        if platform := next((p for p in platforms if backend in p.backends), None):
            refused = platform.refusals[backend.name]
            for operator, filled in platform.slots.items():
                for slot in filled.values():
                    if slot.backend is backend:
                        slots.setdefault(slot.index, []).append(operator)
        else:
            absences = (plugin.why_absent(p.device, p.runtime) for p in platforms)
            reason = plugin.failure or next(
                filter(None, absences), f"torch sees no `{device_type}` device that it can serve"
            )
    return {
        "name": plugin.name,
        "version": plugin.version,
        "device": device_type or ("any" if backend else None),
        "available": reason is None,
        "reason": reason,
        "slots": {str(index): slots[index] for index in sorted(slots)},
        "refused": refused,
    }


def list_backends(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Show the installed backends and the slots that they fill."""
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
        details += [f"refused {line}" for line in status["refused"]]
        table.add_row(
            status["name"],
            status["version"],
            status["device"] or "unknown",
            "available" if status["available"] else "unavailable",
            status["reason"] or "\n".join(details) or "none",
        )
    console().print(table)
