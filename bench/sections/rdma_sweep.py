"""The rdma path's interfaces, sizes and crowds, ranked by their speed against verbs alone."""

import functools
import statistics
from itertools import product

from guest import in_guest, perftest, under_shunt
from rows import Sample, digits, markdown, show

from .sweep import SENDS, TESTS, WAITS


def cells() -> list[tuple[str, int, str]]:
    shapes = [(333, f"wait={wait}") for wait in WAITS]
    shapes += [(333, f"send={send}") for send in SENDS[1:-1]]
    shapes += [(size, "wait=block") for size in (37, 9001, 300000)]
    shapes += [(333, "wait=epoll connections=7"), (333, "threads=2 connections=2")]
    return [(test, *shape) for test, shape in product(TESTS, shapes)]


@functools.cache
def verbs_rate(test: str, size: int) -> float:
    """Messages, or round trips, a second on one queue pair."""
    options = f"-s {size} -n {min(10000, 50000000 // size)}"
    if test == "pingpong":
        return 1e6 / perftest("ib_write_lat", options)[5] / 2
    return 1e6 * perftest("ib_write_bw", options)[4]


def measure() -> list[tuple[str, Sample, float]]:
    return [(axes := f"test={test} size={size} {rest}", under_shunt(axes), verbs_rate(test, size))
            for test, size, rest in cells()]


def report() -> str:
    ranked = sorted((ours["rate"] / verbs, axes, ours, verbs)
                    for axes, ours, verbs in in_guest(measure))
    lines = [[f"`{axes}`", show("rate", ours["rate"]), f"{ours['fast']:.0%}", show("rate", verbs),
              f"{digits(ratio)}x"] for ratio, axes, ours, verbs in ranked]
    print(markdown(lines[5:]), flush=True)
    return (f"Of {len(ranked)} cells the median is "
            f"{digits(statistics.median(cell[0] for cell in ranked))}x and the best "
            f"{digits(ranked[-1][0])}x. The five slowest:\n\n"
            + markdown(lines[:5], ["cell", "Shunt", "fast path", "verbs", "Shunt's speed"]))
