"""Measuring in one guest of the lab: in_guest() runs this file there."""

import importlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rows import Run, Sample, read_workload

ROOT = Path(__file__).resolve().parents[1]
ADDRESS = "10.9.0.1"


def output_of_pair(server: str, client: str) -> str:
    with subprocess.Popen(["taskset", "1", *server.split()], stdout=subprocess.DEVNULL):
        for _ in range(100):
            time.sleep(0.3)
            done = subprocess.run(["taskset", "2", *client.split()], capture_output=True, text=True)
            if done.returncode == 0:
                return done.stdout
        raise AssertionError(f"{client}: {done.stderr}")


def perftest(tool: str, options: str) -> list[float]:
    command = f"{tool} -F -d rxe0 -x 1 {options}"
    output = output_of_pair(command, f"{command} {ADDRESS}")
    line = re.findall(r"^ \d+\s.*", output, re.MULTILINE)[0]
    return [float(word) for word in line.split()]


def under_shunt(axes: str) -> Sample:
    """Warms for longer while the kernel carries much of it."""
    command: list[str | Path] = [Run.build / "shunt", "run", "--paths", "rdma", "--",
                                 Run.build / "shunt-workload", f"address={ADDRESS}", "time=700"]
    for warm in (1500, 4000, 10000):
        sample = read_workload(subprocess.check_output([*command, f"warm={warm}", *axes.split()]))
        if sample["fast"] > 0.7:
            break
    return sample


def in_guest(measure: Callable[[], Any]) -> Any:
    """Returns what the function does, by way of JSON."""
    done = subprocess.run(
        [ROOT / "lab/run", "--timeout", "900", sys.executable, "-B", __file__, measure.__module__,
         measure.__name__, Run.build, "quick" if Run.quick else "full"],
        stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


if __name__ == "__main__":
    Run.build, Run.quick = Path(sys.argv[3]), sys.argv[4] == "quick"
    # Each program would load and audit every provider, which under emulation takes seconds.
    for driver in Path("/etc/libibverbs.d").iterdir():
        if driver.stem != "rxe":
            driver.unlink()
    print(json.dumps(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()))
