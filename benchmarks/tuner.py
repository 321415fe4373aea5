"""How well and how cheaply the tuner chooses. Takes the device as its argument."""

from __future__ import annotations

import functools
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from report import Row, print_table

import infini.ops as ops
from infini.ops.tuning import _file, _format
from infini.ops.tuning._entry import Entry, Key, Outcome

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
ON_CPU = DEVICE == "cpu"
DTYPE = torch.float32 if ON_CPU else torch.bfloat16
COLD_BYTES = 128 << 20

Arguments = tuple[Any, ...]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


BUILDERS: dict[str, Callable[[int, int], tuple[Any, Arguments]]] = {
    "add": lambda m, n: (ops.add, (randn(m, n), randn(m, n), randn(m, n))),
    "add row": lambda m, n: (ops.add, (randn(m, n), randn(n), randn(m, n))),
    "transpose": lambda m, n: (ops.copy, (randn(n, m).T, False, randn(m, n))),
    "cat": lambda m, n: (ops.cat, ([randn(m, n), randn(m, n)], 1, randn(m, 2 * n))),
    "rms_norm": lambda m, n: (ops.rms_norm, (randn(m, n), randn(n), randn(m, n))),
    "silu_and_mul": lambda m, n: (ops.silu_and_mul, (randn(m, 2 * n), randn(m, n))),
    "linear": lambda m, n: (ops.linear, (randn(m, n), randn(n, n), None, randn(m, n))),
    "linear bias": lambda m, n: (ops.linear, (randn(m, n), randn(2 * n, n), randn(2 * n))),
}


def mixed_cases() -> Iterator[tuple[str, Any, Arguments]]:
    rows = (1, 6, 24, 100, 400) if ON_CPU else (1, 12, 100, 1000, 6000)
    widths = (64, 200, 768) if ON_CPU else (200, 1024, 4096)
    for (name, build), m, n in itertools.product(BUILDERS.items(), rows, widths):
        operator, arguments = build(m, n)
        yield f"{name} {m}x{n}", operator, arguments
        if operator is ops.linear and m >= 100:  # Served by the entry just stored.
            yield f"{name} {m * 4 // 5}x{n}", operator, build(m * 4 // 5, n)[1]


def wall_seconds(work: Callable[..., object], *arguments: Any, wait: bool = True) -> float:
    if not ON_CPU:
        torch.cuda.synchronize()
    started = time.perf_counter()
    work(*arguments)
    if wait and not ON_CPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def captured(work: Callable[..., object], *arguments: Any) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), side_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()  # `torch.cuda.graph` would collect garbage each time.
        work(*arguments)
        graph.capture_end()
    return graph.replay


@functools.cache
def side_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # cuBLAS cannot make its workspace during a capture.
        torch.addmm(randn(8), randn(8, 8), randn(8, 8)), randn(8, 8) @ randn(8, 8)
    return stream


def remeasure(
    operator: Any, arguments: Arguments, configs: list[Any], in_graph: bool
) -> list[float]:
    """Relative times: medians over 15 rounds of about 2 ms of public calls each, weights cold."""
    sets = [arguments]
    if operator is ops.linear and arguments[1].nbytes >= 1 << 20:
        copies = COLD_BYTES // arguments[1].nbytes
        sets += [(arguments[0], arguments[1].clone(), *arguments[2:]) for _ in range(copies)]
    rotation = itertools.cycle(sets)

    def run(config: Any, calls: int) -> None:
        for operands in itertools.islice(rotation, calls):
            operator(*operands, config=config)

    quickest = min(wall_seconds(run, config, 2) / 2 for config in configs * 2)
    calls = int(min(400, 2 + 2e-3 / quickest))
    runs: list[Callable[[], None]] = [functools.partial(run, config, calls) for config in configs]
    if in_graph:
        runs = [captured(run, config, max(calls, len(sets))) for config in configs]
    samples = [[wall_seconds(each) for each in runs] for _ in range(15)]
    return [statistics.median(row[i] / row[0] for row in samples) for i in range(len(configs))]


def explain_and_call(choices: list[Any], operator: Any, arguments: Arguments) -> None:
    choices.append(ops.explain(operator, *arguments))
    operator(*arguments)


def choice_rows(in_graph: bool) -> list[Row]:
    """The tuned call beside each slot's pin, which takes the slot's plain variant."""
    regrets, winners, losses = {}, [], []
    for label, operator, arguments in mixed_cases():
        choices = [ops.explain(operator, *arguments)]
        if in_graph:
            captured(explain_and_call, choices, operator, arguments)
        choice = choices[-1]
        timings = choice.device_timings if in_graph else choice.timings
        configs = [ops.Config(implementation_index=slot, strict=True) for slot in timings]
        *pinned, chosen = remeasure(operator, arguments, [*configs, ops.Config()], in_graph)
        others = [
            seconds
            for slot, seconds in zip(timings, pinned, strict=True)
            if choice.variant or slot != choice.implementation_index  # Else it is the same code.
        ]
        regrets[label] = chosen / min(chosen, *others, math.inf) - 1
        winners.append(choice.implementation_index)
        if regrets[label] > 0.05:
            seen = ", ".join(f"{slot}: {time * 1e6:.1f} us" for slot, time in timings.items())
            again = ", ".join(f"{time / chosen:.2f}" for time in pinned)
            case = f"{label} in slot {choice.implementation_index} {choice.variant}"
            losses.append(Row(case, f"tuned at {seen}", f"now {again}", regrets[label]))
    worst = max(regrets, key=regrets.__getitem__)
    wins = ", ".join(f"slot {slot}: {winners.count(slot)}" for slot in sorted(set(winners)))
    cases = f"{len(regrets)} {'replayed' if in_graph else 'eager'} cases"

    def share(limit: float) -> float:
        return sum(regret <= limit for regret in regrets.values()) / len(regrets)

    return [
        Row(f"share of {cases} within 5% of the best pin", wins, "", share(0.05), 0.97),
        Row("share within 2%", "", "", share(0.02), None, 0.99),
        Row("worst loss to the best pin", worst, "", regrets[worst], 0.15, None, True),
        *losses,
    ]


def prompt_rows() -> list[Row]:
    """The slowest first call of 24 causal prompt lengths, in a bucket that is tuned or is not."""
    rows = []
    for depth, mode in itertools.product((80, 96), ("online", "off")):
        stalls = []
        with ops.tuning.mode(mode):
            for tokens in range(1000 - (mode == "off"), 600, -16):
                q, k, v = randn(3, 1, tokens, 32, depth).transpose(2, 3)
                stalls.append(
                    wall_seconds(ops.scaled_dot_product_attention, q, k, v, None, 0, True)
                )
        case = f"a new prompt length, heads of {depth}, tuning {mode} (ms)"
        usual = f"median {statistics.median(stalls[1:]) * 1e3:.2f}"
        rows.append(Row(case, usual, "", max(stalls[1:]) * 1e3, 2, None, True))
    return rows


def unmeasured_rows() -> list[Row]:
    """Causal varlen attention with 32 heads of 96 and tuning off."""
    rows = []
    for lengths in ([4096] * 4, [1024] * 2, list(range(30, 800, 12))):
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE).int()
        given, most = (*randn(3, sum(lengths), 32, 96), offsets, offsets), max(lengths)
        flash = torch.ops.aten._flash_attention_forward
        calls = (
            functools.partial(
                ops.flash_attn_varlen_func, *given, None, None, most, most, causal=True
            ),
            functools.partial(flash, *given, most, most, 0.0, True, False),
        )
        with ops.tuning.mode("off"):
            samples = [
                [wall_seconds(lambda run: [run() for _ in range(10)], call) / 10 for call in calls]
                for _ in range(7)
            ]
        ours, theirs = (statistics.median(column) * 1e6 for column in zip(*samples, strict=True))
        case = f"unmeasured varlen, {len(lengths)} of up to {most}, time over torch's flash"
        rows.append(Row(case, f"{ours:.0f} us", f"{theirs:.0f} us", ours / theirs, 1.5, None, True))
    return rows


def cost_rows(folder: Path) -> list[Row]:
    """Each figure is the median over shapes, for the operator where that is highest.

    The operators take turns, so that a burst of noise does not fall on one alone. A new shape is
    set against its repeat. So is the same shape on its next turn, which has a plan but cold caches.
    """

    def sample(rows: Iterable[int], cost: Callable[[Any, Arguments], float]) -> list[list[float]]:
        return [[cost(*build(m, 256)) for build in BUILDERS.values()] for m in rows]

    def medians(samples: list[list[float]]) -> dict[str, float]:
        return dict(zip(BUILDERS, map(statistics.median, zip(*samples, strict=True)), strict=True))

    def first_call(operator: Any, arguments: Arguments) -> float:
        return wall_seconds(operator, *arguments) * 1e3

    def over_repeat(operator: Any, arguments: Arguments) -> float:
        cold, warm = (wall_seconds(operator, *arguments, wait=False) for _ in range(2))
        return (cold - warm) * 1e6

    for attempt in ("loading", "timed"):  # The first pass loads libraries and kernels.
        use_file(folder / f"{attempt}.json")
        first_calls = medians(sample((1, 2, 4, 8, 64), first_call))
    turns = sample(sorted(2 * list(range(33, 64))), over_repeat)
    new, known = medians(turns[::2]), medians(turns[1::2])

    def row(
        case: str, figures: dict[str, float], required: float | None, goal: float | None
    ) -> Row:
        listed = ", ".join(f"{name} {figure:.0f}" for name, figure in figures.items())
        return Row(case, listed, "", max(figures.values()), required, goal, True)

    return [
        row("first call of a small signature (ms)", first_calls, 30, 5),
        row("a new shape in a tuned bucket (extra us)", new, 150, 20),
        row("of which a known shape pays, on new tensors", known, None, None),
    ]


def load_rows(folder: Path) -> list[Row]:
    ranking = tuple(Outcome("vendor", "kernels", f"variant{i}", 1e-5) for i in range(3))
    signature = "m=64 n={} k=4096 input=bfloat16 weight=bfloat16 out=bfloat16"
    seconds = []
    for count in (10_000, 100_000):
        keys = (Key((("device", "any"),), "linear", signature.format(n)) for n in range(count))
        path = folder / f"{count}.json"
        path.write_bytes(_format.dumps(dict.fromkeys(keys, Entry(1.7e9, ranking)))[0])
        assert len(_file.read(path)) == count
        seconds.append(statistics.median(wall_seconds(_file.read, path) for _ in range(3)))
    return [
        Row("loading 10,000 entries (s)", "", "", seconds[0], 0.2, None, True),
        Row("loading 100,000, over that", f"{seconds[1]:.2f} s", "", seconds[1] / seconds[0]),
    ]


def use_file(path: Path) -> None:
    ops.tuning.flush()
    os.environ["INFINI_OPS_TUNING_PATH"] = str(path)
    with ops.tuning.mode("online"):  # Drops the plans.
        pass


def main() -> None:
    if "--count-tunings" in sys.argv:
        for _, operator, arguments in mixed_cases():
            operator(*arguments)
        print(ops.tuning.stats().tunings)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        use_file(folder / "mixed.json")
        rows = choice_rows(in_graph=False)
        if not ON_CPU:
            rows += choice_rows(in_graph=True) + prompt_rows() + unmeasured_rows()
        ops.tuning.flush()
        again = subprocess.check_output([sys.executable, __file__, DEVICE, "--count-tunings"])
        rows.append(Row("tunings in a second process", "", "", int(again), 0, None, True))
        rows += cost_rows(folder) + load_rows(folder)
        ops.tuning.flush()
    machine = "CPU" if ON_CPU else torch.cuda.get_device_name()
    print_table(f"The tuner: {machine}, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
