"""Every interface, size, crowd and gap, ranked by its speed against the kernel's."""

import os
import re
import statistics
from dataclasses import dataclass
from itertools import product

from hosts import SHARED, Across
from rows import (Measure, Run, Sample, Workload, digits, markdown, medians, show, show_cores,
                  show_distance, side_by_side, speedup, take_turns)

LEAST = 0.95
WIRE = "wire: "
WAITS = ("block", "spin", "poll", "select", "epoll", "edge")
SENDS = ("send", "writev", "mmsg", "sendfile", "splice")
TESTS = ("pingpong", "stream")


def tcp_cells() -> list[str]:
    """The sizes are odd on purpose: nothing has been tuned to them."""
    cells = [f"test={test} wait={wait} send={send} size=333"
             for test, wait, send in product(TESTS, WAITS, SENDS)]
    cells += [f"test={test} wait={wait} size={size}" for test, wait, size in product(
        TESTS, ("block", "edge"), (1, 37, 1500, 9001, 70000, 300000, 1500000, 16777216))]
    cells += [f"test={test} send={send} size={size}"
              for test, send, size in product(TESTS, SENDS[1:], (20000, 3000000))]
    cells += [f"test={test} wait={wait} connections={count} size=200 warm={100 + count}"
              for test, wait, count in product(TESTS, WAITS[2:], (7, 100, 900))]
    # 10,000 connections take 7 s on the kernel to turn hot. They are measured before that, and
    # while they are promoted.
    cells += [f"wait=edge connections=10000 size=200 warm={warm} time=500" for warm in (500, 10000)]
    cells += [f"wait={wait} idle=900 warm=200" for wait in WAITS[2:]]
    cells += [f"test={test} wait={wait} threads={threads} connections={threads * each} size=700"
              for test, (wait, each), threads in product(TESTS, (("block", 1), ("epoll", 5)),
                                                         (2, 4, 8))]
    cells += [f"wait={wait} gap={gap} warm={max(gap // 500, 100)} "
              f"time={min(max(gap // 5, 200), 5000)}"
              for wait, gap in product(("block", "epoll"), (3, 30, 150, 1000, 10000, 100000))]
    return cells


def udp_cells() -> list[str]:
    cells = [f"test={test} wait={wait} send={send} size=333"
             for test, wait, send in product(TESTS, ("block", "poll", "edge"), SENDS[:3])]
    cells += [f"test={test} size={size}" for test, size in product(TESTS, (1, 9001, 65507))]
    cells += ["wait=epoll connections=100", "threads=4 connections=4", "gap=30", "gap=1000"]
    cells += ["wait=epoll connections=1000 warm=2500"]
    return [f"protocol=udp {cell}" for cell in cells]


def wire_cells() -> list[str]:
    """Between two hosts on a veth pair, which needs root."""
    shapes = ("size=333", "wait=poll send=writev size=1300", "wait=edge send=mmsg size=37",
              "wait=epoll connections=20 size=200", "size=20000")
    cells = [f"test={test} {shape}" for test, shape in product(TESTS, shapes)] + ["gap=1000"]
    return [f"{WIRE}protocol={protocol} {cell} warm=200"
            for protocol, cell in product(("tcp", "udp"), cells) if os.geteuid() == 0]


@dataclass
class Cell:
    axes: str
    shunt: Sample
    kernel: Sample

    @property
    def figure(self) -> str:
        """A gap fixes the rate."""
        return "median" if "gap=" in self.axes else "rate"

    @property
    def ratio(self) -> float:
        return speedup(self.figure, self.shunt[self.figure], self.kernel[self.figure])

    def line(self) -> list[str]:
        axes = " ".join(word for word in self.axes.split() if not word.startswith("time="))
        return [f"`{axes}`", show_distance(self.shunt), show(self.figure, self.shunt[self.figure]),
                show_cores(self.shunt), f"{self.shunt['fast']:.0%}",
                show(self.figure, self.kernel[self.figure]), show_cores(self.kernel),
                f"{digits(self.ratio)}x"]


def measure(axes: str, rounds: int) -> Cell:
    """Only promotion needs the longest warming."""
    def work(words: str) -> Measure:
        words = f"{'warm=60 time=60' if rounds == 1 else 'warm=120 time=150'} {words}"
        if WIRE in words:
            return Across(words.replace(WIRE, ""))
        return Workload(words)

    sides = [(work(axes), SHARED if WIRE in axes else ()),
             (work(re.sub(r"warm=\d{4,}", "warm=500", axes)), None)]
    method = side_by_side if re.search(r"gap=\d{5}", axes) else take_turns
    return Cell(axes, *map(medians, method(sides, rounds)))


def report() -> str:
    """One short look at a cell is noisy, so those that come out slow get five longer ones."""
    cells = []
    for axes in tcp_cells() + udp_cells() + wire_cells():
        cell = measure(axes, 1)
        cells.append(cell if cell.ratio > 1 or Run.quick else measure(axes, 5))
        print(markdown([cells[-1].line()]), end="", flush=True)
    cells.sort(key=lambda cell: cell.ratio)
    ratios = [cell.ratio for cell in cells]
    return (f"Of {len(cells)} cells, {sum(ratio < LEAST for ratio in ratios)} are under {LEAST} of "
            f"the kernel. The median is {digits(statistics.median(ratios))}x and the best "
            f"{digits(ratios[-1])}x. The five slowest:\n\n"
            + markdown([cell.line() for cell in cells[:5]],
                       ["cell", "distance", "Shunt", "CPU", "fast path", "kernel", "its CPU",
                        "Shunt's speed"]))
