"""What a backend says of itself and of its implementations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from infini.ops import _native
from infini.ops._config import checked_index
from infini.ops._errors import ArgumentTypeError, ArgumentValueError
from infini.ops._native import Kernel
from infini.ops._registry.kv_cache import KVCacheLayout
from infini.ops._registry.runtime import Runtime
from infini.ops._registry.search import Search
from infini.ops.declare._call import Call
from infini.ops.declare._declaration import Make

API_VERSION = 1
EVERY_OPERATOR = "*"  # Slot 8's.


class Library(_native.Library):
    """A shared object behind `infini_ops_abi.h`."""

    def implementations(self, *names: str, **fields: Any) -> list[Implementation]:
        """One for each entry that it lists, with these fields. `names` are its slots', in order."""
        entries = self._entries()
        if not entries:
            raise ArgumentValueError("the library lists no entry; give it a `list_entries`")
        named = dict(zip(sorted({index for _, index, _ in entries}), names, strict=False))
        return [
            Implementation(
                operator,
                index,
                library=self,
                name=named.get(index, ""),
                schema_version=version,
                **fields,
            )
            for operator, index, version in entries
        ]


@dataclass(frozen=True)
class Backend:
    """A provider of implementations.

    Args:
        name: Unique among the installed backends.
        version: Part of the environment that tuning results hold for.
        device_type: A torch device type, or `None` for every device.
        unavailable: Returns why the backend cannot run here, or `None`.
        owns: Returns whether a device is this vendor's. Only a device's owner fills its slots 0
            to 7, and a backend with `owns` serves no other device.
        runtime: Replaces the default `Runtime` on the devices that it owns.
        hardware_tested: Its slots have passed on real hardware, so they may serve unmeasured.
        kv_cache_layout: What its kernels want, on the devices that it owns.
        notes: Returns remarks for `list-backends`, such as why a slot is missing.
        api_version: The version of this interface that it was written for.
    """

    name: str
    version: str
    device_type: str | None
    _: KW_ONLY
    unavailable: Callable[[], str | None] | None = None
    owns: Callable[[torch.device], bool] | None = None
    runtime: Runtime | None = None
    hardware_tested: bool = False
    kv_cache_layout: KVCacheLayout = field(default_factory=KVCacheLayout)
    notes: Callable[[], Iterable[str]] | None = None
    api_version: int = 1
    # For a backend that builds on the runtime of a device's owner.
    _why_absent: Callable[[torch.device, Runtime], str | None] | None = field(
        default=None, repr=False
    )

    def __post_init__(self) -> None:
        if not (self.name and isinstance(self.name, str) and isinstance(self.version, str)):
            raise ArgumentTypeError("a backend's `name` and `version` must be strings")
        if not isinstance(self.device_type, str | None):
            raise ArgumentTypeError("a backend's `device_type` must be a string such as 'cpu'")


@dataclass(frozen=True)
class Implementation:
    """One operator in one slot. Give exactly one of `run`, `prepare` and `library`.

    Args:
        operator: The name of an operator: ours, a declared one or ATen's.
        index: The slot.
        run: Takes every parameter of the canonical form, in order. It writes the outputs or returns
            them, and if it returns them it may leave out their parameters.
        prepare: Returns a `run` for one plan and variant, or a string that says why it cannot. It
            must keep no tensor of the call.
        library: Prepares and runs the call through the C interface, with no Python.
        name: Identifies it in the tuning file. The default is made from the slot.
        declines: Returns why it cannot serve a call, or `None`.
        variants: Returns the names, beside `""`, that `prepare` should be timed with.
        extra_variants: Returns more such names, which only `infini-ops tune` times.
        synchronizes: It waits for the device, so it cannot be captured in a graph.
        schema_version: The version of the operator's parameters that it was written for. It is
            passed over for calls that use a later one's additions.
        unmeasured: It may be the default, if its backend is `hardware_tested`. Turn this off if
            it is slow to meet a new shape.
        samples: More calls for `infini-ops check`, as a declaration gives them.
    """

    operator: str
    index: int
    run: Callable[..., Any] | None = None
    _: KW_ONLY
    prepare: Callable[[Call, str], Callable[..., Any] | Kernel | str] | None = None
    library: Library | None = None
    name: str = ""
    declines: Callable[[Call], str | None] | None = None
    variants: Callable[[Call], Iterable[str]] | None = None
    extra_variants: Callable[[Call], Iterable[str]] | None = None
    synchronizes: bool = False
    schema_version: int = 1
    unmeasured: bool = True
    samples: Callable[[Make], Iterable[dict[str, Any]]] | None = None
    # Reads the call's `extension`, and raises if that is not valid for it.
    _search: Callable[[Call], Search] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "index", checked_index(self.index))
        object.__setattr__(self, "name", str(self.name or f"slot{self.index}"))
        if [self.run, self.prepare, self.library].count(None) != 2:
            raise ArgumentTypeError(
                f"`{self.operator}`: an implementation needs exactly one of `run`, `prepare` and "
                "`library`"
            )
