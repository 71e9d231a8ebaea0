#!/usr/bin/python3
"""Measures Shunt beside its baselines, and writes the figures into docs/performance.md.

Each file in sections/ fills the block of its name in that page, with a table of its ROWS, or else
with what its report() returns. What is not measured stays as it is. A section that sets LONG runs
only when it is named."""

import argparse
import importlib
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType

from rows import HEADING, Row, Run, Sample, Side, markdown, measure_row
from stage import isolate

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"


def block_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- figures: {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read_block(name: str) -> str:
    found = block_pattern(name).search(PAGE.read_text())
    if not found:
        sys.exit(f"{PAGE} needs the lines <!-- figures: {name} --> and <!-- end -->")
    return found[0]


def write_block(name: str, text: str) -> None:
    if not Run.quick:
        PAGE.write_text(block_pattern(name).sub(lambda _: f"\n{text}\n", PAGE.read_text(), 1))


def old_lines(block: str, row: Row) -> str:
    found = re.search(rf"^\| {re.escape(row.title)} \|.*\n(\|  \|.*\n)*", block, re.MULTILINE)
    return found[0] if found else ""


@contextmanager
def attempt(name: str, failed: list[str]) -> Iterator[None]:
    """One tool's failure does not lose the rest of a long run."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        failed.append(name)


def measure_rows(name: str, rows: list[Row], chosen: list[str], failed: list[str]) -> None:
    last: dict[Side, Sample] = {}
    block = read_block(name)
    lines = {row.name: old_lines(block, row) for row in rows}
    for row in rows:
        if f"{name}/{row.name}" not in chosen:
            continue
        with attempt(f"{name}/{row.name}", failed):
            lines[row.name] = markdown(measure_row(row, last))
            print(lines[row.name], end="", flush=True)
            write_block(name, markdown([], HEADING) + "".join(lines.values()))


def names_in(name: str, section: ModuleType) -> list[str]:
    return [f"{name}/{row.name}" for row in section.ROWS] if hasattr(section, "ROWS") else [name]


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
            f"Linux {platform.release().split('-')[0]}, {' '.join(platform.libc_ver())}.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="SECTION[/ROW]", help="with wildcards")
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--quick", action="store_true", help="one round, and write nothing")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    arguments = parser.parse_args()
    Run.build, Run.quick = arguments.build.resolve(), arguments.quick

    sections = {file.stem: importlib.import_module(f"sections.{file.stem}")
                for file in sorted(HERE.glob("sections/[a-z]*.py"))}
    names = [each for name, section in sections.items() for each in names_in(name, section)]
    usual = [name for name, section in sections.items() if not hasattr(section, "LONG")]
    chosen = []
    for pattern in arguments.patterns or (sections if arguments.list else usual):
        matches = [name for name in names
                   if fnmatch(name, pattern) or fnmatch(name, f"{pattern}/*")]
        chosen += matches or sys.exit(f"nothing is named {pattern}: see --list")
    if arguments.list:
        print("\n".join(chosen))
        return

    isolate()
    failed: list[str] = []
    for name, section in sections.items():
        if not set(chosen) & set(names_in(name, section)):
            continue
        print(f"\n## {name}", flush=True)
        began = time.monotonic()
        if hasattr(section, "ROWS"):
            print(markdown([], HEADING), end="", flush=True)
            measure_rows(name, section.ROWS, chosen, failed)
        else:
            read_block(name)
            with attempt(name, failed):
                print(text := section.report(), flush=True)
                write_block(name, text)
        print(f"({time.monotonic() - began:.0f} s)")
    write_block("machine", describe_machine())
    sys.exit(f"could not measure {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
