"""Outside benchmark tools, each as a Measure."""

import json
import re
from dataclasses import dataclass

from rows import SERVER_CORE, Sample, on_core, run_client
from stage import Stage

PORT = 11111


def number(pattern: str, output: str) -> float:
    found = re.findall(pattern.replace("NUMBER", r"([\d.]+)"), output)
    assert found, f"no {pattern} in: {output}"
    return float(found[-1])


def read_sockperf(output: str) -> Sample:
    if "Message Rate" in output:
        return {"rate": number("Message Rate is NUMBER", output)}
    return {"median": 1e3 * number("percentile 50.000 = +NUMBER", output),
            "tail": 1e3 * number("percentile 99.900 = +NUMBER", output)}


def sockperf_client(stage: Stage, mode: str, *options: object, seconds: int = 1) -> Sample:
    """It sleeps for 2 s before it starts, and its ping-pong needs room for each sample."""
    room = ["--mps=12000000"] if mode == "pp" else []
    output, seen = run_client(stage, "sockperf", mode, "-m", 64, "-t", seconds, *room,
                              *options, delay=1.5 + seconds)
    return seen | read_sockperf(output)


@dataclass(frozen=True)
class Sockperf:
    mode: str
    options: str = ""  # for both ends

    def __call__(self, stage: Stage) -> Sample:
        options = ["--tcp", "-i", "127.0.0.1", "-p", PORT, *self.options.split()]
        with on_core(SERVER_CORE):
            stage.start("sockperf", "sr", *options, port=PORT)
        return sockperf_client(stage, self.mode, *options)


@dataclass(frozen=True)
class Iperf3:
    size: int

    def __call__(self, stage: Stage) -> Sample:
        with on_core(SERVER_CORE):
            stage.start("iperf3", "-s", "-1", "-p", PORT, port=PORT)
        output, seen = run_client(stage, "iperf3", "-c", "127.0.0.1", "-p", PORT, "-t", 1, "-l",
                                  self.size, "--json")
        return seen | {"bits": json.loads(output)["end"]["sum_received"]["bits_per_second"]}


@dataclass(frozen=True)
class Ucx:
    """UCX over its own shared memory, at 64 bytes."""
    test: str
    count: int

    def __call__(self, stage: Stage) -> Sample:
        program = ("env", "UCX_TLS=posix,self", "ucx_perftest", "-p", PORT)
        with on_core(SERVER_CORE):
            stage.start(*program, port=PORT)
        output, seen = run_client(stage, *program, "127.0.0.1", "-t", self.test, "-s", 64, "-n",
                                  self.count, "-f", "-v", delay=0.2)
        fields = output.split()[-1].split(",")
        return seen | {"median": 1e3 * float(fields[1]), "rate": float(fields[-1])}
