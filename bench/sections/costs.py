"""What the library costs a process in time and memory, as the difference from the kernel."""

import os
import statistics
import time
from pathlib import Path

from rows import CLIENT_CORE, Measure, Run, Sample, Workload, markdown, on_core, sample
from stage import Stage

IDLER = """
import socket, sys
listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
server, _ = listener.accept()
for _ in range(50000):
    client.send(b"x")
    server.recv(1)
print(flush=True)
server.recv(1)
"""


def start_up() -> float:
    environments: tuple[dict[str, str], ...] = (
        {}, {"LD_PRELOAD": str(Run.build / "libshunt.so")})
    times: tuple[list[float], ...] = ([], [])
    with on_core(CLIENT_CORE):
        for turn in range(1000):
            began = time.perf_counter()
            os.waitpid(os.posix_spawn("/bin/true", ["true"], environments[turn % 2]), 0)
            times[turn % 2].append(time.perf_counter() - began)
    return statistics.median(times[1]) - statistics.median(times[0])


def idle(stage: Stage) -> Sample:
    """A process that sleeps in recv, with a connection that was hot two seconds ago."""
    def used() -> int:
        tasks = Path(f"/proc/{idler.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks)

    idler = stage.start("python3", "-c", IDLER)
    stage.await_fast("python3")
    time.sleep(2)
    before = used()
    time.sleep(3)
    return {"cores": (used() - before) / 3e9}


def bytes_each(few: Measure, many: Measure, difference: int) -> float:
    def growth(options: tuple[str, ...] | None) -> float:
        return sample(many, options)["resident"] - sample(few, options)["resident"]
    return (growth(()) - growth(None)) / difference


def report() -> str:
    cold = bytes_each(Workload("idle=1000"), Workload("idle=10000"), 9000)
    busy = "wait=epoll time=2000 connections="
    promoted = bytes_each(Workload(f"{busy}10"), Workload(f"{busy}110"), 100)
    costs = [("start of a program that opens no socket", start_up() * 1e3, 0.5, "ms"),
             ("CPU of an idle process", sample(idle, ())["cores"] * 100, 0.1, "% of a core"),
             ("memory of a cold socket", cold / 1024, 1, "KiB"),
             ("memory of a promoted socket, both lanes, 64 B messages", promoted / 1024, 64, "KiB")]
    return markdown([[what, f"{cost:.2g} {unit}",
                      f"{most} {unit}: {'met' if cost <= most else '**missed**'}"]
                     for what, cost, most, unit in costs], ["cost", "added by Shunt", "at most"])
