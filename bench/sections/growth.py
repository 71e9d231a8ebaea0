"""Time and memory at ten times the usual load."""

import json
from pathlib import Path

from rows import Run, Sample, Workload, digits, markdown, medians, sample, show, take_turns
from stage import Stage

CROWD = Path(__file__).resolve().parents[1] / "peers" / "crowd.py"
FEW = 500

# Each has its axes at both loads, and how much more one message then carries.
LOADS = (
    ("busy connections, 300 and 3,000", "wait=epoll connections=300 warm=1500",
     "wait=epoll connections=3000 warm=9000", 1),
    ("busy UDP sockets, 100 and 1,000", "protocol=udp wait=epoll connections=100 warm=500",
     "protocol=udp wait=epoll connections=1000 warm=3000", 1),
    ("threads at each end, 8 and 80", "threads=8 connections=8 warm=300",
     "threads=80 connections=80 warm=1000", 1),
    ("message size, 1.6 and 16 MB", "test=stream size=1600000", "test=stream size=16000000", 10),
    ("a stream's length, 0.3 and 3 s", "test=stream", "test=stream time=3000", 1),
    ("connect, request, close for 0.3 and 3 s", "test=connect", "test=connect time=3000", 1),
)
CHORES = {"promote": "making them hot", "epoll": "adding them to an epoll set", "fork": "fork",
          "stat": "`shunt stat`", "off": "`shunt off`", "close": "closing them"}


def chores(count: int) -> Sample:
    def measure(stage: Stage) -> Sample:
        taken: Sample = json.loads(stage.run("python3", CROWD, stage.prefix[0], count))
        assert taken["fast"] > 0.99, "the connections are not on their lanes"
        return taken
    return medians([sample(measure, ()) for _ in range(1 if Run.quick or count > FEW else 3)])


def report() -> str:
    lines = []
    for title, usual, heavy, bigger in LOADS:
        few, many = map(medians, take_turns([(Workload(usual), ()), (Workload(heavy), ())], 1))
        lines.append([title, f"{digits(few['rate'] / many['rate'] / bigger)}x",
                      *(f"{digits(each['resident'] / 2**20)} MiB" for each in (few, many))])
    few, many = chores(FEW), chores(10 * FEW)
    return (markdown(lines, ["load", "time for the same bytes", "memory", "memory at ten times"])
            + "\n" + markdown([[title, *(show("time", each[name] * 1e9) for each in (few, many)),
                                f"{digits(many[name] / few[name])}x"]
                               for name, title in CHORES.items()],
                              ["with both ends in one process", f"{FEW} connections",
                               f"{10 * FEW:,}", "growth"]))
