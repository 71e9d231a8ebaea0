"""Reads that do not line up with the sends, where a ring's speed can swing from run to run."""

import statistics

from rows import Workload, digits, markdown, medians, show, show_distance, take_turns

AXES = "test=stream size=512 read=1047"


def report() -> str:
    sides = {"Shunt": (Workload(AXES), ()), "kernel": (Workload(AXES), None),
             "floor": (Workload(f"{AXES} protocol=ring"), None)}
    taken = dict(zip(sides, take_turns(list(sides.values()), 10)))
    lines = []
    for label, samples in taken.items():
        rates, usual = [each["bits"] for each in samples], medians(samples)
        spread = (max(rates) - min(rates)) / statistics.median(rates)
        lines.append([label, show_distance(usual), str(len(rates)), show("bits", usual["bits"]),
                      show("bits", min(rates)),
                      show("bits", max(rates)), f"{spread:.0%}", f"{usual['cores']:.1f}",
                      f"{usual['fast']:.0%}",
                      f"{digits(usual['bits'] / medians(taken['kernel'])['bits'])}x"])
    return markdown(lines, ["", "distance", "runs", "median", "least", "most", "spread", "CPU",
                            "fast path", "against the kernel"])
