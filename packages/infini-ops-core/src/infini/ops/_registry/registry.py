"""Finds the installed backends, on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from infini.ops import _native
from infini.ops._errors import ArgumentValueError
from infini.ops._interrupts import interruptible
from infini.ops._registry import operators
from infini.ops._text import printable
from infini.ops.declare._declaration import Declaration

if TYPE_CHECKING:  # They load with the first backend.
    from infini.ops._registry.kv_cache import KVCacheLayout
    from infini.ops._registry.platform import Platform
    from infini.ops._registry.plugin import Plugin

ENTRY_POINT_GROUP = "infini_ops.backends"
# The device types that we have wheels for.
_EXTRAS = {"cuda": "`nvidia` or `metax`", "npu": "`ascend`", "mlu": "`cambricon`"}


class Registry:
    def __init__(self) -> None:
        self.built_in: Sequence[str] = ()  # Module names.
        self._plugins: list[Plugin] | None = None
        self._platforms: dict[torch.device, Platform] = {}
        self._warned: set[tuple[object, str]] = set()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def plugins(self) -> list[Plugin]:
        """The built-in ones, then the rest by name."""
        with self._lock:
            return self._discover() if self._plugins is None else self._plugins

    @interruptible
    def _discover(self) -> list[Plugin]:
        from infini.ops._registry.plugin import Plugin

        try:
            # Set first: a backend's import may call `register`.
            self._plugins = [
                Plugin(name, "", functools.partial(importlib.import_module, name))
                for name in self.built_in
            ]
            points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
            for point in sorted(points, key=lambda point: point.name):
                version = point.dist.version if point.dist else ""
                self._add(Plugin(point.name, version, point.load))
        except BaseException:
            self._plugins = None  # Interrupted, so the next call looks again.
            raise
        return self._plugins

    def _add(self, plugin: Plugin) -> None:
        plugins = self.plugins()
        if plugin.module is not None and any(p.module is plugin.module for p in plugins):
            return
        if not plugin.failure and any(p.name == plugin.name and not p.failure for p in plugins):
            plugin.failure = f"another backend is already named `{plugin.name}`"
        fixed = len(self.built_in)
        plugins[fixed:] = sorted([*plugins[fixed:], plugin], key=lambda plugin: plugin.name)
        self.forget_platforms()

    def forget_platforms(self) -> None:
        # With no platform there is no plan, and the first call's must survive the discovery.
        if self._platforms:
            self._platforms = {}
            _native.drop_all_plans()

    def register(self, module: object) -> None:
        from infini.ops._registry.plugin import Plugin

        with self._lock:
            plugin = Plugin(getattr(module, "__name__", type(module).__name__), "", lambda: module)
            if plugin.failure is None:
                self.plugins()  # An installed package may declare what it serves.
                plugin.failure = _unknown_operator(plugin)
            if plugin.failure is None:
                self._add(plugin)
            if plugin.failure is not None:
                self._plugins = [other for other in self.plugins() if other is not plugin]
                raise ArgumentValueError(f"backend `{plugin.name}` {plugin.failure}")

    def unregister(self, module: object) -> None:
        with self._lock:
            self._plugins = [plugin for plugin in self.plugins() if plugin.module is not module]
            self.forget_platforms()

    def platform(self, device: torch.device, warn: bool = True) -> Platform:
        if platform := self._platforms.get(device):
            return platform
        return self._open(device, warn)

    @interruptible
    def _open(self, device: torch.device, warn: bool) -> Platform:
        from infini.ops._registry.platform import Platform

        with self._lock:
            plugins = self.plugins()
            if device not in self._platforms:
                platform = Platform(device, plugins)
                self._platforms[device] = platform
            platform = self._platforms[device]
            for trouble in _troubles(platform, plugins) if warn else ():
                if trouble not in self._warned:
                    self._warned.add(trouble)
                    warnings.warn(printable(trouble[1]), RuntimeWarning, stacklevel=2)
            return platform

    def declaration(self, name: str) -> Declaration | None:
        """Of ours, of an installed package's or of ATen's."""
        if name not in operators.DECLARATIONS:
            self.plugins()
        return operators.find(name)

    def declarations(self, wanted: Sequence[str] = ()) -> list[Declaration]:
        """Those with these names or in these families. With none, all but ATen's."""
        self.plugins()
        everything = list(operators.DECLARATIONS.values())
        found = [] if wanted else everything
        for name in wanted:
            matches = [d for d in everything if name in (d.name, d.family, d.name.split("::")[0])]
            if not (matches := matches or list(filter(None, [operators.find(name)]))):
                families = ", ".join(sorted({d.family for d in everything if d.family}))
                raise ArgumentValueError(
                    f"no operator or family is named `{name}`; the families are {families}"
                )
            found += matches
        return list(dict.fromkeys(found))

    def platforms_for(self, plugin: Plugin) -> list[Platform]:
        """Those that it might serve, accelerators first."""
        if plugin.backend is None or plugin.unavailable or plugin.failure:
            return []
        types = [plugin.backend.device_type]
        if types == [None]:
            usable = [other for other in self.plugins() if not other.unavailable]
            types = [other.backend.device_type for other in usable if other.backend]
        devices = [device for name in dict.fromkeys(types) if name for device in devices_of(name)]
        devices.sort(key=lambda device: device.type == "cpu")
        return [self.platform(device, warn=False) for device in devices]

    def find_platform(self, name: str | torch.device) -> Platform | None:
        """By torch device or by its owner's name; `None` if there is no such device here."""
        text = str(name).lower()
        for plugin in self.plugins():
            backend = plugin.backend
            if backend and backend.name.lower() == text and backend.device_type not in (None, text):
                served = filter(plugin.serves, devices_of(backend.device_type))
                return next(map(self.platform, served), None)
        device_type, _, index = text.partition(":")
        for device in devices_of(device_type):
            if index in ("", str(device.index or 0)):
                return self.platform(device)
        return None


def _troubles(platform: Platform, plugins: Sequence[Plugin]) -> Iterator[tuple[object, str]]:
    """Each with what it is about, which is warned of once."""
    for plugin in plugins:
        if plugin.failure:
            yield plugin, f"infini-ops skips backend `{plugin.name}`: {plugin.failure}"
    kind = platform.device.type
    if platform.owner or kind == "cpu" or not devices_of(kind):
        return
    reasons = [
        f"`{plugin.name}`: {plugin.unavailable or plugin.failure or 'it refuses this device'}"
        for plugin in plugins
        if plugin.backend and plugin.backend.device_type == kind and plugin.backend.owns
    ]
    if not reasons and kind in _EXTRAS:
        reasons = [f"Install its vendor's, such as our extra {_EXTRAS[kind]}"]
    if reasons:
        text = f"infini-ops has no backend for this `{kind}` device, so PyTorch runs its calls"
        yield kind, ". ".join([text, *reasons])


def _unknown_operator(plugin: Plugin) -> str | None:
    """Only a backend that can run here is asked for its implementations."""
    if plugin.backend and devices_of(plugin.backend.device_type) and not plugin.unavailable:
        for implementation in plugin.implementations or ():
            if operators.find(implementation.operator) is None:
                return (
                    f"implements `{implementation.operator}`, but there is no such operator; "
                    "correct the name, or declare it first"
                )
    return plugin.failure


def devices_of(device_type: str | None) -> list[torch.device]:
    """The devices of that type that torch can use."""
    if device_type in (None, "cpu"):
        return [torch.device("cpu")]
    assert device_type is not None
    try:
        torch.device(device_type)
    except RuntimeError:
        return []
    module = getattr(torch, device_type, None)
    if module is None or not getattr(module, "is_available", bool)():
        return []
    count = getattr(module, "device_count", lambda: 1)()
    return [torch.device(device_type, index) for index in range(count)]


REGISTRY = Registry()


def register(module: object) -> None:
    """Adds a plugin without packaging it. `module` holds the hooks."""
    REGISTRY.register(module)


def kv_cache_layout(device: str | torch.device) -> KVCacheLayout:
    """The layout that this device's kernels want. `device` may also be its backend's name."""
    if platform := REGISTRY.find_platform(device):
        return platform.kv_cache_layout
    raise ArgumentValueError(f"there is no device `{device}` here; see `infini-ops list-backends`")
