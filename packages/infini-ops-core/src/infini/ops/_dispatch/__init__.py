"""The objects that users call, and the cold paths behind them."""

from infini.ops._dispatch.declaring import declare, operator_for
from infini.ops._dispatch.operator_class import make_class

__all__ = ["declare", "make_class", "operator_for"]
