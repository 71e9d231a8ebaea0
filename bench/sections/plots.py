"""The distribution of latency, and the rate by size."""

import math
from pathlib import Path
from typing import Any

from rows import Run, Sample, Workload, medians, show_distance, take_turns

DOCS = Path(__file__).resolve().parents[2] / "docs"
SIZES = [4**power for power in range(13)]

# Each has its axes, its options for `shunt run`, and the look of its line.
CARRIERS: dict[str, tuple[str, tuple[str, ...] | None, dict[str, Any]]] = {
    "kernel, blocking": ("", None, {"color": "#d55e00"}),
    "kernel, spinning": ("wait=spin", None, {"color": "#e69f00"}),
    "Unix sockets": ("protocol=unix", None, {"color": "#009e73"}),
    "Shunt": ("", (), {"color": "#0072b2", "linewidth": 3}),
    "floor: a bare ring": ("protocol=ring", None, {"color": "#777777", "linestyle": "--"}),
}


def measure(works: list[str], rounds: int) -> list[Sample]:
    sides = [(Workload(f"{axes} {own}"), options)
             for own, options, _ in CARRIERS.values() for axes in works]
    return [medians(samples) for samples in take_turns(sides, rounds)]


def draw(name: str, title: str, places: list[float], ticks: dict[float, str],
         curves: list[list[float]], labels: tuple[str, str]) -> str:
    from matplotlib.figure import Figure  # type: ignore

    figure = Figure(figsize=(8, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, (_, _, look)), curve in zip(CARRIERS.items(), curves):
        axes.plot(places, curve, label=label, **look)
    axes.set(title=title, yscale="log", xlabel=labels[0], ylabel=labels[1])
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    if not Run.quick:
        figure.savefig(DOCS / f"{name}.png", metadata={"Software": None})
    return f"![{title}]({name}.png)\n"


def nines(percentile: float) -> float:
    return -math.log10(1 - percentile / 100)


def latency() -> str:
    samples = measure(["time=500"], 3)
    keys = [key for key in samples[0] if key.startswith("p")]
    return draw("latency", f"TCP ping-pong, 64 B (cores' distance: {show_distance(samples[0])})",
                [nines(float(key[1:])) for key in keys],
                {nines(each): f"{each:g}%" for each in (1, 50, 90, 99, 99.9, 99.99)},
                [[each[key] / 1e3 for key in keys] for each in samples],
                ("percentile", "one-way latency, µs"))


def rate() -> str:
    samples = measure([f"test=stream size={size} warm=60 time=80" for size in SIZES], 1)
    names = ["1 B", "16 B", "256 B", "4 KiB", "64 KiB", "1 MiB", "16 MiB"]
    return draw("rate", f"One TCP stream (cores' distance: {show_distance(samples[0])})",
                [math.log2(size) for size in SIZES],
                {4.0 * place: name for place, name in enumerate(names)},
                [[each["bits"] / 1e9 for each in samples[first:first + len(SIZES)]]
                 for first in range(0, len(samples), len(SIZES))],
                ("bytes in each send and receive", "Gbit/s"))


def report() -> str:
    return f"{latency()}\n{rate()}"
