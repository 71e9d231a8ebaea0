"""A row is one piece of work under Shunt, beside its baselines, measured in turn in one run."""

import ctypes
import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stage import Process, Stage

CLONE_NEWNET = 0x40000000
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = CORES[0], CORES[-1]


class Run:
    """What the command line chose."""
    build = Path("build")
    quick = False


# A sample holds whichever of these its tool gives, and "cores" and "fast" (a share of the bytes).
# Each has units from the largest down, and says whether less is better.
TIMES = ((1e6, "ms"), (1e3, "µs"), (1.0, "ns"))
FIGURES: dict[str, tuple[Sequence[tuple[float, str]], bool]] = {
    "median": (TIMES, True),
    "tail": (TIMES, True),  # the 99.9th percentile
    "other": (TIMES, True),  # a second receiver's median
    "time": (TIMES, True),
    "rate": (((1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")), False),
    "bits": (((1e9, "Gbit/s"), (1e6, "Mbit/s")), False),
}
Sample = dict[str, float]
Measure = Callable[[Stage], Sample]


@dataclass(frozen=True)
class Against:
    label: str
    measure: Measure | None = None  # the row's own work, unless given
    goal: float | None = None  # Shunt's least speed, as a multiple of this one's
    figure: str | None = None  # the row's, unless given
    options: tuple[str, ...] | None = None  # for `shunt run`; None runs it without Shunt


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    figure: str
    measure: Measure
    against: Sequence[Against] = field(default=(Against("kernel"),))
    options: tuple[str, ...] = ()
    rounds: int = 3
    at_once: bool = False  # see side_by_side()


def digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:#.3g}".rstrip(".")


def show(figure: str, value: float) -> str:
    units = FIGURES[figure][0]
    scale, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    return f"{digits(value / scale)} {unit}"


def speedup(figure: str, ours: float, theirs: float) -> float:
    if not ours or not theirs:
        return 0.0
    return theirs / ours if FIGURES[figure][1] else ours / theirs


def core_distance() -> float:
    """The floor's latency now. A virtual machine's cores move, and every figure moves with them."""
    for _ in range(5):
        probe = workload_command("protocol=ring warm=1 time=2 port=11110")
        if median := read_workload(subprocess.check_output(list(map(str, probe))))["median"]:
            break
    return median


def are_alike(distance: float, other: float) -> bool:
    return 0 < max(distance, other) < 1.6 * min(distance, other)


def apart(measure: Measure, options: tuple[str, ...] | None) -> Sample:
    """In a new network namespace, free of the last one's ports and settings."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0, "cannot make a network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with Stage(None if options is None else Run.build, options or ()) as stage:
        return measure(stage)


def sample(measure: Measure, options: tuple[str, ...] | None) -> Sample:
    """Its "distance" is 0 if the cores moved. A measure that is slow to begin gives its own."""
    taken = {"distance": core_distance()} | apart(measure, options)
    after = core_distance()
    return taken | {"distance": after if are_alike(taken["distance"], after) else 0}


def medians(samples: Sequence[Sample]) -> Sample:
    return {key: statistics.median(each[key] for each in samples) for key in samples[0]}


Side = tuple[Measure, tuple[str, ...] | None]


def like_with_like(samples: list[list[Sample]]) -> list[list[Sample]]:
    """Keeps the samples at the distance where the sides have most in common."""
    choices = [[[each for each in side if are_alike(each["distance"], model["distance"])]
                for side in samples] for model in itertools.chain(*samples)]
    return max(choices, key=lambda kept: sorted(map(len, kept)))


def take_turns(sides: Sequence[Side], rounds: int) -> list[list[Sample]]:
    """Every other round goes backwards, so that no side always follows the same one.

    A side with no sample at the others' distance gets a few more tries. Failing that, all samples
    are returned, with a distance of 0."""
    samples: list[list[Sample]] = [[] for _ in sides]
    for turn in range(1 if Run.quick else rounds):
        for place in range(len(sides))[::-1 if turn % 2 else 1]:
            samples[place].append(sample(*sides[place]))
    for _ in range(len(sides) + 2):
        if all(like_with_like(samples)):
            break
        # If the cores have moved since, it is the others that are behind.
        now = core_distance()
        place = min(range(len(sides)), key=lambda place: sum(
            are_alike(each["distance"], now) for each in samples[place]))
        samples[place].append(sample(*sides[place]))
    kept = like_with_like(samples)
    return kept if all(kept) else [[each | {"distance": 0} for each in side] for side in samples]


def side_by_side(sides: Sequence[Side], rounds: int) -> list[list[Sample]]:
    """For work that is mostly asleep. Its latency is that of waking a core, which the host changes
    by a third from one second to the next, so the sides run at the same time."""
    samples: list[list[Sample]] = [[] for _ in sides]
    with ProcessPoolExecutor(len(sides)) as pool:
        for _ in range(1 if Run.quick else rounds):
            for side, taken in zip(samples, pool.map(apart, *zip(*sides))):
                side.append(taken | {"distance": 0})
    return samples


def show_cores(taken: Sample) -> str:
    return f"{taken['cores']:.{1 if taken['cores'] > 0.1 else 3}f}" if "cores" in taken else ""


def show_distance(taken: Sample) -> str:
    return show("time", taken["distance"]) if taken["distance"] else "varied"


HEADING = ["work", "distance", "Shunt", "CPU", "fast path", "beside", "its figure", "its CPU",
           "Shunt's speed", "goal"]


def measure_row(row: Row, last: dict[Side, Sample]) -> list[list[str]]:
    """Returns its lines of the table. A row with no new work reads the samples of the last one."""
    sides = [(row.measure, row.options),
             *((other.measure or row.measure, other.options) for other in row.against)]
    if not all(side in last for side in sides):
        last.clear()
        method = side_by_side if row.at_once else take_turns
        last.update(zip(sides, map(medians, method(sides, row.rounds))))

    ours = last[sides[0]]
    lines = []
    first = [row.title, show_distance(ours), show(row.figure, ours[row.figure]), show_cores(ours),
             f"{ours['fast']:.0%}" if "fast" in ours else ""]
    for other, side in zip(row.against, sides[1:]):
        theirs = last[side][other.figure or row.figure]
        ratio = speedup(row.figure, ours[row.figure], theirs)
        goal = f"{other.goal:.3g}x: {'met' if ratio >= other.goal else '**missed**'}" \
            if other.goal else ""
        lines.append([*first, other.label, show(row.figure, theirs), show_cores(last[side]),
                      f"{digits(ratio)}x", goal])
        first = [""] * len(first)
    return lines


def markdown(lines: Sequence[Sequence[str]], heading: Sequence[str] = ()) -> str:
    rule = [heading, ["---"] * len(heading)] if heading else []
    return "".join(f"| {' | '.join(line)} |\n" for line in (*rule, *lines))


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """What starts meanwhile is pinned."""
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def idle_seconds() -> float:
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    names = {f"cpu{core}" for core in (SERVER_CORE, CLIENT_CORE)}
    ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names)
    return ticks / os.sysconf("SC_CLK_TCK")


def observe(stage: Stage, client: Process, delay: float) -> tuple[str, Sample]:
    """Returns the client's output, and what it and its server did for 0.4 s after `delay`."""
    time.sleep(max(delay - 0.6, 0))
    seen = {"distance": core_distance()} if delay > 0.6 else {}
    time.sleep(min(delay, 0.6))
    began, idle = time.monotonic(), idle_seconds()
    time.sleep(0.4)
    idle = (idle_seconds() - idle) / (time.monotonic() - began)
    seen["cores"] = len({SERVER_CORE, CLIENT_CORE}) - idle
    if stage.prefix:
        received = [process["received"] for process in stage.processes()]
        fast, kernel = (sum(each[path]["bytes"] for each in received)
                        for path in ("fast", "kernel"))
        seen["fast"] = fast / max(fast + kernel, 1)
    return stage.finish(client).decode(), seen


def run_client(stage: Stage, *command: object, delay: float = 0.3) -> tuple[str, Sample]:
    """For an outside tool that is at work from `delay` seconds until half a second later."""
    with on_core(CLIENT_CORE):
        client = stage.start(*command, stdout=subprocess.PIPE)
    return observe(stage, client, delay)


def workload_command(axes: str) -> list[object]:
    return [Run.build / "shunt-workload", "warm=100", "time=300", *axes.split()]


def read_workload(output: bytes) -> Sample:
    """Percentiles of latency are there too, as "p50" and so on."""
    result = json.loads(output)
    latency = result["latency_ns"]
    return {"median": latency["50"], "tail": latency["99.9"], "rate": result["messages_per_s"],
            "bits": 8 * result["bytes_per_s"], "cores": result["cores"],
            "fast": result["fast_share"], "resident": result["resident_bytes"],
            **{f"p{name}": value for name, value in latency.items()}}


@dataclass(frozen=True)
class Workload:
    """A Measure: shunt-workload with these axes."""
    axes: str

    def __call__(self, stage: Stage) -> Sample:
        return read_workload(stage.run(*workload_command(self.axes)))


def floor(axes: str = "", goal: float | None = None) -> Against:
    return Against("floor", Workload(f"protocol=ring {axes}"), goal)
