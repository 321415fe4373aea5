"""How to describe an operator. `infini.ops.declare(...)`, which this module also is, adds one."""

from infini.ops.declare._call import Call
from infini.ops.declare._declaration import (
    Accuracy,
    Autocast,
    Case,
    Declaration,
    Gradient,
    Kind,
    Make,
    Parameter,
    Residence,
    Result,
    Run,
    ShortForm,
    Values,
    Work,
    output,
)
from infini.ops.declare._sizes import bucket
from infini.ops.declare._terms import Terms

__all__ = [
    "Accuracy",
    "Autocast",
    "Call",
    "Case",
    "Declaration",
    "Gradient",
    "Kind",
    "Make",
    "Parameter",
    "Residence",
    "Result",
    "Run",
    "ShortForm",
    "Terms",
    "Values",
    "Work",
    "bucket",
    "output",
]
