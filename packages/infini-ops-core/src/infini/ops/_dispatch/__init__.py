"""The objects that users call, and the cold paths behind them."""

from infini.ops._dispatch.explain import explain
from infini.ops._dispatch.operator import Operator
from infini.ops._dispatch.operator_class import make_class
from infini.ops._dispatch.torch_library import define
from infini.ops._operators import DECLARATIONS

__all__ = ["explain", "public_objects"]


def public_objects() -> dict[str, object]:
    """Each operator and its class, by name. Also fills `torch.ops.infini`."""
    objects: dict[str, object] = {}
    for declaration in DECLARATIONS.values():
        operator = Operator(declaration)
        define(declaration, operator)
        objects[declaration.name] = operator
        objects[declaration.class_name] = make_class(operator)
    return objects
