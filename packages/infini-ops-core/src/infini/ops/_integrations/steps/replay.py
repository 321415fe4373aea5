"""Runs a program again and again: as a graph where the device has them, and else call by call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infini.ops._integrations.steps.program import Program, Run
from infini.ops._integrations.steps.pruning import hoist_all_but
from infini.ops._integrations.swaps import Declined
from infini.ops._registry.runtime import device_module


def _graph_class(device: torch.device) -> Any:
    return getattr(device_module(device), f"{device.type.upper()}Graph", None)


def require_replay(device: torch.device) -> None:
    if device.type != "cpu" and _graph_class(device) is None:
        raise Declined(f"torch has no graphs for `{device.type}`")


class Replay:
    """Each run ends with `then`. The results of one last until the next is launched.

    `latest` is the input that is known last, if there is one.
    """

    def __init__(
        self,
        program: Program,
        then: Callable[[], object],
        latest: Tensor | None,
        device: torch.device,
    ) -> None:
        self._program, self._then, self._device = program, then, device
        self._early_calls = (
            0 if latest is None else hoist_all_but(program, latest.untyped_storage())
        )
        self._run: Run | None = None

    def rehearse(self) -> list[Tensor]:
        """One run without `then`, which tunes its calls."""
        return self._program.bound()()

    def launch(self, has_only_latest_changed: bool = False) -> None:
        """Its inputs must stay as they are until `results` or `rest`."""
        self._run = self._run or self._program.bound()

    def results(self) -> list[Tensor]:
        assert self._run is not None
        results = self._run()
        self._then()
        return results

    def rest(self) -> None:
        """Lets go of the weights."""
        self._run = None


class _GraphReplay(Replay):
    """It has a stream of its own, so the caller can wait for a token while the next step runs.

    What needs no token, such as masks and angles, is a graph apart, and runs while one is chosen.
    """

    def rehearse(self) -> list[Tensor]:
        self._torch = device_module(self._device)
        self._stream, self._caller = self._torch.Stream(self._device), None
        self._ready, self._done = self._torch.Event(), self._torch.Event()
        self._graphs: list[Any] = []

        def begin_graph() -> None:
            if self._graphs:
                self._graphs[-1].capture_end()
            graph = _graph_class(self._device)()
            graph.capture_begin(capture_error_mode="thread_local")
            self._graphs.append(graph)

        run = self._program.bound(dict.fromkeys((0, self._early_calls), begin_graph))
        self._stream.wait_stream(self._torch.current_stream(self._device))
        try:
            with self._torch.stream(self._stream):
                rehearsed = super().rehearse()
                try:
                    self._results = run()
                    self._then()
                finally:
                    if self._graphs:
                        self._graphs[-1].capture_end()
        finally:
            self._stream.synchronize()
        return rehearsed

    def launch(self, has_only_latest_changed: bool = False) -> None:
        self._caller = self._caller or self._torch.current_stream(self._device)
        self._ready.record(self._caller)
        self._torch.set_stream(self._stream)  # A context manager takes four times as long.
        try:
            for graph in self._graphs:
                if graph is self._graphs[-1] or not has_only_latest_changed:
                    self._stream.wait_event(self._ready)
                graph.replay()
        finally:
            self._torch.set_stream(self._caller)
            self._done.record(self._stream)

    def results(self) -> list[Tensor]:
        self._done.wait(self._caller)
        return self._results

    def rest(self) -> None:
        if self._caller is not None:
            self._done.synchronize()  # The next caller may be on any stream.
        self._caller = None


def replay_of(
    program: Program, then: Callable[[], object], latest: Tensor | None, device: torch.device
) -> Replay:
    for node in program.nodes:
        if any(b.device != device and not b.is_constant for b in node.reads):
            raise Declined(f"a step uses tensors that are not on {device}")
    return (Replay if device.type == "cpu" else _GraphReplay)(program, then, latest, device)
