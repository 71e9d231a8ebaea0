"""Work that gains nothing from Shunt, and must lose next to nothing."""

import subprocess
from dataclasses import dataclass

from rows import Against, Measure, Row, Sample, Workload, read_workload, workload_command
from stage import Stage


@dataclass(frozen=True)
class PlainPeer:
    axes: str

    def __call__(self, stage: Stage) -> Sample:
        stage.start(*workload_command(f"{self.axes} role=server"), plain=True)
        return read_workload(stage.run(*workload_command(f"{self.axes} role=client")))


def crowd(stage: Stage) -> Sample:
    pairs = [stage.start(*workload_command(f"pin=none time=600 port={11111 + pair}"),
                         stdout=subprocess.PIPE) for pair in range(4)]
    samples = [read_workload(stage.finish(pair)) for pair in pairs]
    total = {key: sum(each[key] for each in samples) for key in ("rate", "cores", "fast")}
    return total | {"fast": total["fast"] / len(samples)}


def row(name: str, title: str, measure: Measure) -> Row:
    return Row(name, title, "rate", measure, [Against("kernel", goal=0.95)], rounds=7)


ROWS = [
    row("connect", "connect, request, close", Workload("test=connect")),
    row("plain-peer", "ping-pong with a peer without Shunt", PlainPeer("")),
    row("plain-peer-stream", "64 B stream to a peer without Shunt", PlainPeer("test=stream")),
    row("one-core", "ping-pong, both ends on one core", Workload("pin=together")),
    row("one-core-stream", "64 B stream, both ends on one core",
        Workload("pin=together test=stream")),
    row("crowd", "ping-pong, eight busy processes on two cores", crowd),
    row("file", "64 B writes and reads of a file", Workload("test=file")),
    row("pipe", "64 B writes and reads of a pipe", Workload("test=pipe")),
]
