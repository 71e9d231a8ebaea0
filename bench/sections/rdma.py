"""The rdma path beside verbs alone and rsockets, in one guest of the lab."""

import statistics

from guest import ADDRESS, in_guest, output_of_pair, perftest, under_shunt
from rows import Run, Sample, digits, markdown, show, speedup


def rstream_ns(options: str) -> float:
    """The mean time for one message."""
    output = output_of_pair(f"rstream -b {ADDRESS} {options}", f"rstream -s {ADDRESS} {options}")
    return 1000 * float(output.split()[-1])


def on_rdma(axes: str) -> Sample:
    sample = under_shunt(axes)
    assert sample["fast"] > 0.7, "the stream stayed on the kernel"
    return sample


def measure() -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {}

    def note(name: str, value: float) -> None:
        samples.setdefault(name, []).append(value)

    for _ in range(1 if Run.quick else 3):
        note("write_lat", 1000 * perftest("ib_write_lat", "-s 64 -n 10000")[4])
        note("send_lat", 1000 * perftest("ib_send_lat", "-s 64 -n 10000")[4])
        latency = on_rdma("size=64")
        note("median", latency["median"])
        note("mean", 1e9 / latency["rate"] / 2)
        note("rstream", rstream_ns("-S 64 -C 1 -I 10000"))
        note("write_bw", 1e9 * perftest("ib_write_bw", "-s 65536 -n 1000 --report_gbits")[3])
        note("bits", on_rdma("test=stream size=65536")["bits"])
    for _ in range(1 if Run.quick else 10):
        note("rsockets_rate", 1e9 / rstream_ns("-S 512 -C 10000 -I 1"))
        note("rate", on_rdma("test=stream size=512")["rate"])
    return samples


LINES = [
    ("64 B latency, median", "median", "median", "`ib_write_lat`", "write_lat", 1 / 1.2),
    ("", "median", "median", "`ib_send_lat`", "send_lat", None),
    ("64 B latency, mean", "time", "mean", "`rstream`", "rstream", 1),
    ("64 KiB bandwidth", "bits", "bits", "`ib_write_bw`", "write_bw", 0.9),
    ("512 B sends", "rate", "rate", "`rstream`", "rsockets_rate", 2),
]


def report() -> str:
    samples = in_guest(measure)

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
