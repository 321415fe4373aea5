"""An operator, and a backend with a C kernel for it."""

from pathlib import Path

import torch

import infini.ops as ops
from infini.ops.plugin import Backend, Implementation, Library, hookimpl


@ops.declare("acme::softcap", samples=lambda make: [{"x": make(4, 64)}, {"x": make(7)}])
def softcap(x: torch.Tensor, cap: float = 30.0) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


@hookimpl
def infini_ops_operators() -> list[object]:
    return [softcap]


@hookimpl
def infini_ops_backend() -> Backend:
    return Backend("acme", "0.1.0", "cpu")


@hookimpl
def infini_ops_implementations() -> list[Implementation]:
    return Library(str(Path(__file__).with_name("libacme.so"))).implementations()
