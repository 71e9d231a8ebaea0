"""The rdma path beside verbs alone and rsockets, in one guest of the lab.

report() runs this file again in the guest, where it measures."""

import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rows import Run, Sample, digits, markdown, read_workload, show, speedup

ROOT = Path(__file__).resolve().parents[2]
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


def rstream_ns(options: str) -> float:
    """The mean time for one message."""
    output = output_of_pair(f"rstream -b {ADDRESS} {options}", f"rstream -s {ADDRESS} {options}")
    return 1000 * float(output.split()[-1])


def under_shunt(axes: str) -> Sample:
    command: list[str | Path] = [Run.build / "shunt", "run", "--paths", "rdma", "--",
                                 Run.build / "shunt-workload", f"address={ADDRESS}", "time=700"]
    for warm in (1500, 4000, 10000):
        sample = read_workload(subprocess.check_output([*command, f"warm={warm}", *axes.split()]))
        if sample["fast"] > 0.7:
            return sample
    raise AssertionError("the stream stayed on the kernel")


def measure() -> dict[str, list[float]]:
    for driver in Path("/etc/libibverbs.d").iterdir():
        if driver.stem != "rxe":
            driver.unlink()
    samples: dict[str, list[float]] = {}

    def note(name: str, value: float) -> None:
        samples.setdefault(name, []).append(value)

    for _ in range(1 if Run.quick else 3):
        note("write_lat", 1000 * perftest("ib_write_lat", "-s 64 -n 10000")[4])
        note("send_lat", 1000 * perftest("ib_send_lat", "-s 64 -n 10000")[4])
        latency = under_shunt("size=64")
        note("median", latency["median"])
        note("mean", 1e9 / latency["rate"] / 2)
        note("rstream", rstream_ns("-S 64 -C 1 -I 10000"))
        note("write_bw", 1e9 * perftest("ib_write_bw", "-s 65536 -n 1000 --report_gbits")[3])
        note("bits", under_shunt("test=stream size=65536")["bits"])
    for _ in range(1 if Run.quick else 10):
        note("rsockets_rate", 1e9 / rstream_ns("-S 512 -C 10000 -I 1"))
        note("rate", under_shunt("test=stream size=512")["rate"])
    return samples


LINES = [
    ("64 B latency, median", "median", "median", "`ib_write_lat`", "write_lat", 1 / 1.2),
    ("", "median", "median", "`ib_send_lat`", "send_lat", None),
    ("64 B latency, mean", "time", "mean", "`rstream`", "rstream", 1),
    ("64 KiB bandwidth", "bits", "bits", "`ib_write_bw`", "write_bw", 0.9),
    ("512 B sends", "rate", "rate", "`rstream`", "rsockets_rate", 2),
]


def report() -> str:
    samples = json.loads(subprocess.check_output(
        [ROOT / "lab/run", "--timeout", "600", "env", f"PYTHONPATH={ROOT / 'bench'}",
         sys.executable, "-B", __file__, Run.build, "quick" if Run.quick else "full"]))

    def spread(figure: str, name: str) -> str:
        run = samples[name]
        low, middle, high = (show(figure, x) for x in (min(run), statistics.median(run), max(run)))
        return f"{middle} ({low} to {high})"

    lines = []
    for title, figure, ours, label, theirs, goal in LINES:
        ratio = speedup(figure, *(statistics.median(samples[name]) for name in (ours, theirs)))
        verdict = f"{goal:.3g}x: {'met' if ratio >= goal else '**missed**'}" if goal else ""
        lines.append([title, spread(figure, ours) if title else "", label, spread(figure, theirs),
                      f"{digits(ratio)}x", verdict])
    return markdown(lines, ["work", "Shunt", "beside", "its figure", "Shunt's speed", "goal"])


if __name__ == "__main__":
    Run.build, Run.quick = Path(sys.argv[1]), sys.argv[2] == "quick"
    print(json.dumps(measure()))
