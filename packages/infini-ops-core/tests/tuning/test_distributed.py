"""`ops.tuning.synchronize`, under `torchrun` with gloo on loopback."""

import json
import socket

import torch

import infini.ops as ops
from support import run_python

RANK = """
import json, os, sys, torch, torch.distributed as dist, infini.ops as ops
from infini.ops import plugin
from support.backends import make_backend

rank, folder = int(os.environ["RANK"]), sys.argv[1]
os.environ["INFINI_OPS_TUNING_PATH"] = f"{folder}/tuning{rank}.json"  # As on separate machines.

def marking(slot):
    return plugin.Implementation("add", slot, lambda input, other, alpha, out: out.fill_(slot))

plugin.register(make_backend("marks", *map(marking, (20, 21, 22))))
dist.init_process_group("gloo")
pair, x, report = dist.new_group([0, 1]), torch.ones(4), {}

for turn in range(3):
    if turn == rank:
        ops.tuning.record(ops.add, x, x, implementation_index=20 + rank)
    dist.barrier()
for size in range(rank + 1):  # Uneven numbers of cold calls: a collective among them would hang.
    ops.mul(torch.ones(10 ** (rank + 1) << size), 2)

report["before"] = ops.add(x, x)[0].item()
ops.tuning.synchronize(pair)
report["pair"] = ops.add(x, x)[0].item()
ops.tuning.synchronize()
report["world"] = ops.add(x, x)[0].item()
report["sources"] = [ops.explain(ops.mul, torch.ones(n), 2).source for n in (10, 200, 4000)]
report["tunings"] = ops.tuning.stats().tunings
with open(f"{folder}/report{rank}.json", "w") as file:
    json.dump(report, file)
dist.barrier()  # Torch 2.1 can deadlock in destroying a gloo group that still holds Python tensors.
dist.destroy_process_group()
"""


def test_ranks_end_with_the_same_choices(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_python(
        "from torch.distributed.run import main; main()",
        *(
            "--nproc-per-node=3",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            script,
            tmp_path,
        ),
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    reports = [json.loads((tmp_path / f"report{rank}.json").read_text()) for rank in range(3)]
    assert [[report[stage] for report in reports] for stage in ("before", "pair", "world")] == [
        [20, 21, 22],
        [21, 21, 22],
        [22, 22, 22],
    ]
    assert [report["tunings"] for report in reports] == [1, 2, 3]
    assert all(report["sources"] == ["stored"] * 3 for report in reports)
    assert len({(tmp_path / f"tuning{rank}.json").read_text() for rank in range(3)}) == 1


def test_without_a_process_group_it_changes_nothing():
    ops.add(torch.ones(4), 1)
    ops.tuning.synchronize()
    assert ops.tuning.lookup(ops.add, torch.ones(4), 1) in (0, 8)
