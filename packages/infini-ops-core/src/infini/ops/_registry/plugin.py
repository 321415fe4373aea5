"""One backend module, kept at arm's length: whatever it raises becomes its status."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from infini.ops._errors import describe
from infini.ops._interrupts import raise_if_interrupted
from infini.ops._registry import operators
from infini.ops._registry.records import API_VERSION, Backend, Implementation
from infini.ops._registry.runtime import Runtime
from infini.ops.declare._declaration import Declaration

_FAILURES = (Exception, SystemExit)


class Plugin:
    def __init__(self, name: str, version: str, load: Callable[[], object]) -> None:
        """`name` and `version` stand in until the module has given its own."""
        import pluggy

        from infini.ops._registry import hooks

        self.name, self.version = name, version
        self.module: object = None
        self.backend: Backend | None = None
        self.operators: list[Declaration] = []
        self.failure: str | None = None
        # Its own manager: a shared one stops at the first plugin that raises.
        self._manager = pluggy.PluginManager(hooks.PROJECT)
        self._manager.add_hookspecs(hooks)
        self._attempt("could not be loaded", lambda: self._load(load))

    def _load(self, load: Callable[[], object]) -> None:
        self.module = load()
        self._manager.register(self.module, self.name)
        for operator in (o for found in self._manager.hook.infini_ops_operators() for o in found):
            if (declaration := operators.declaration_of(operator)) is None:
                raise TypeError("`infini_ops_operators` must return what `ops.declare` does")
            operators.add(declaration)
            self.operators.append(declaration)
        answers = self._manager.hook.infini_ops_backend()
        if self.operators and not answers and not self.implementations:
            return
        if not answers or not isinstance(answers[0], Backend):
            raise TypeError("it needs a `@hookimpl` `infini_ops_backend` that returns a `Backend`")
        backend = answers[0]
        self.name, self.version, self.backend = backend.name, backend.version, backend
        if backend.api_version != API_VERSION:
            self.failure = (
                f"written for plugin API version {backend.api_version}, but this infini-ops-core "
                f"has version {API_VERSION}; upgrade the older of the two"
            )

    def _attempt(self, problem: str, action: Callable[[], Any]) -> Any:
        if self.failure is not None:
            return None
        try:
            answer = action()
        except _FAILURES as error:
            raise_if_interrupted()
            self.failure = f"{problem}: {describe(error)}"
            return None
        raise_if_interrupted()
        return answer

    @cached_property
    def unavailable(self) -> str | None:
        """The backend's own reason for not running here, which is no failure."""
        if self.backend is None or self.backend.unavailable is None:
            return None
        reason = self._attempt("could not check its device", self.backend.unavailable)
        return str(reason) if reason else None

    def notes(self) -> list[str]:
        if self.failure or self.backend is None or self.backend.notes is None:
            return []
        try:
            return [str(note) for note in self.backend.notes()]
        except _FAILURES as error:
            return [f"its `notes` raised {describe(error)}"]

    def serves(self, device: torch.device) -> bool:
        backend = self.backend
        if backend is None or backend.device_type not in (None, device.type) or self.unavailable:
            return False
        owns = backend.owns
        if owns and not self._attempt("could not check its device", lambda: owns(device)):
            return False
        return self.implementations is not None and self.failure is None

    @property
    def builds_on_owner(self) -> bool:
        return bool(self.backend and self.backend._why_absent)

    def why_absent(self, device: torch.device, runtime: Runtime) -> str | None:
        """Why it cannot build on that runtime."""
        check = self.backend and self.backend._why_absent
        reason = check and self._attempt(
            "could not check its device", lambda: check(device, runtime)
        )
        return str(reason) if reason else None

    @cached_property
    def implementations(self) -> list[Implementation] | None:
        def collect() -> list[Implementation]:
            answers = self._manager.hook.infini_ops_implementations()
            found = [item for answer in answers for item in answer]
            if not all(isinstance(item, Implementation) for item in found):
                raise TypeError("`infini_ops_implementations` must return `Implementation` objects")
            return found

        found: list[Implementation] | None = self._attempt("could not load its kernels", collect)
        return found
