"""A 100-group feed from another host over two interfaces, for ten minutes."""

import statistics

from rows import Run, markdown
from sections.wire import feed
from stage import Stage

LONG = True


def report() -> str:
    minute = 1 if Run.quick else 60
    with Stage(Run.build, ("--wire", "eth0,eth1")) as stage:
        seconds = feed(stage, "follow", 2, 10 * minute)

    def line(title: str, part: list[list[int]]) -> list[str]:
        got, missed, cpu, pages = zip(*part)
        return [title, f"{sum(got):,}", f"{sum(missed):,}", f"{statistics.mean(cpu) / 1e9:.2f}",
                f"{max(pages) * 4:,} KiB"]

    return markdown([line("second minute", seconds[minute:2 * minute]),
                     line("last minute", seconds[-minute:]), line("all", seconds)],
                    ["time", "datagrams", "missed", "CPU", "resident memory"])
