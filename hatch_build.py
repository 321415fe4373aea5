"""Points the meta-package at its members.

None of them is on a public index, where a stranger could take the name. So an install from a
checkout names their folders, while an sdist, and any wheel built from one, names version ranges.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

CORE = "infini-ops-core"
EXTRAS = {name: f"infini-ops-{name}" for name in ("ascend", "cambricon", "metax", "nvidia")}


def released(name: str) -> str:
    return f"{name}>=0.3,<1"


class MembersHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def requirement(name: str) -> str:
            folder = Path(self.root).resolve() / "packages" / name
            return f"{name} @ {folder.as_uri()}" if folder.is_dir() else released(name)

        metadata["dependencies"] = [requirement(CORE)]
        metadata["optional-dependencies"] = {
            extra: [requirement(name)] for extra, name in EXTRAS.items()
        }


class SdistHook(BuildHookInterface[Any]):
    """A metadata hook is not told what is being built, so this one corrects it."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.metadata.core.dependencies[:] = [released(CORE)]
        for extra, name in EXTRAS.items():
            self.metadata.core.optional_dependencies[extra][:] = [released(name)]
