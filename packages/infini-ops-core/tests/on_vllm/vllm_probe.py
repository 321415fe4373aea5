"""What a server's workers answer on `/collective_rpc`."""

import json
import os

import infini.ops as ops
from infini.ops.tuning._store import current_store


class Probe:
    def tuning_state(self):
        choices = {
            f"{key.operator} {key.signature}": repr(entry)
            for key, entry in current_store().snapshot().items()
        }
        stats = ops.tuning.stats()
        return json.dumps({"pid": os.getpid(), "tunings": stats.tunings, "choices": choices})
