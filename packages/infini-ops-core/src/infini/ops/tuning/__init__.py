"""Reading and steering the tuner."""

from infini.ops.tuning._distributed import synchronize
from infini.ops.tuning._manager import flush, mode, stats
from infini.ops.tuning._queries import lookup, record

__all__ = ["flush", "lookup", "mode", "record", "stats", "synchronize"]
