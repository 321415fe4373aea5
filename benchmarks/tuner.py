"""How well and how cheaply the tuner chooses. Takes the device as its argument."""

from __future__ import annotations

import itertools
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


def remeasure(operator: Any, arguments: Arguments, configs: list[Any]) -> list[float]:
    """Relative times: medians over 21 rounds of about 3 ms of public calls each, weights cold."""
    sets = [arguments]
    if operator is ops.linear and arguments[1].nbytes >= 1 << 20:
        copies = COLD_BYTES // arguments[1].nbytes
        sets += [(arguments[0], arguments[1].clone(), *arguments[2:]) for _ in range(copies)]
    rotation = itertools.cycle(sets)

    def run(config: Any, calls: int) -> None:
        for operands in itertools.islice(rotation, calls):
            operator(*operands, config=config)

    quickest = min(wall_seconds(run, config, 2) / 2 for config in configs * 2)
    calls = int(min(400, 2 + 3e-3 / quickest))
    samples = [[wall_seconds(run, config, calls) for config in configs] for _ in range(21)]
    return [statistics.median(row[i] / row[0] for row in samples) for i in range(len(configs))]


def choice_rows() -> list[Row]:
    regrets, winners, losses = {}, [], []
    for label, operator, arguments in mixed_cases():
        choice = ops.explain(operator, *arguments)
        slots = list(choice.timings)
        configs = [ops.Config(implementation_index=slot, strict=True) for slot in slots]
        # A pin takes a slot's plain variant, so another variant is timed through the tuned call.
        times = remeasure(operator, arguments, configs + [ops.Config()] * bool(choice.variant))
        chosen = times[-1 if choice.variant else slots.index(choice.implementation_index)]
        regrets[label] = chosen / min(times[: len(slots)]) - 1
        winners.append(choice.implementation_index)
        if regrets[label] > 0.05:
            seen = ", ".join(
                f"{slot}: {time * 1e6:.1f} us" for slot, time in choice.timings.items()
            )
            again = ", ".join(f"{time / chosen:.2f}" for time in times[: len(slots)])
            case = f"{label} in slot {choice.implementation_index} {choice.variant}"
            losses.append(Row(case, f"tuned at {seen}", f"now {again}", regrets[label]))
    worst = max(regrets, key=regrets.__getitem__)
    wins = ", ".join(f"slot {slot}: {winners.count(slot)}" for slot in sorted(set(winners)))

    def share(limit: float) -> float:
        return sum(regret <= limit for regret in regrets.values()) / len(regrets)

    return [
        Row(
            f"share of {len(regrets)} cases within 5% of the best pin", wins, "", share(0.05), 0.95
        ),
        Row("share within 2%", "", "", share(0.02), None, 0.99),
        Row("worst loss to the best pin", worst, "", regrets[worst], 0.15, None, True),
        *losses,
    ]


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
        rows = choice_rows()
        ops.tuning.flush()
        again = subprocess.check_output([sys.executable, __file__, DEVICE, "--count-tunings"])
        rows.append(Row("tunings in a second process", "", "", int(again), 0, None, True))
        rows += cost_rows(folder) + load_rows(folder)
        ops.tuning.flush()
    machine = "CPU" if ON_CPU else torch.cuda.get_device_name()
    print_table(f"The tuner: {machine}, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
