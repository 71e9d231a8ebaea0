#!/usr/bin/python3
"""cpython.py BUILD [SUITE...]: each test of CPython's suites ends under Shunt as on the kernel."""

import os
import re
import sys
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor

from stage import Stage, isolate

SUITES = ("test_socket", "test_selectors", "test_epoll", "test_poll", "test_select",
          "test_socketserver", "test_ftplib")
WITH_TCP_DATA = ("test_socket", "test_ftplib")
OPTIONS = ("--promote-after", "0", "--report", "--log-file", "report")


def start(stage, suite):
    # Neither the VSOCK tests nor their probe may run: no namespace confines that family.
    hide = "mount --bind /dev/null /dev/vsock && " if os.path.exists("/dev/vsock") else ""
    return stage.start("unshare", "--net", "--mount", "sh", "-c",
                       hide + 'ip link set lo up && exec "$@"', "sh", *stage.prefix,
                       "/usr/bin/python3", "-m", "test", "-W", "-u", "network", "-i", "*VSOCK*",
                       "-i", "*UDPLITE*", "--junit-xml", "results.xml", "--tempdir", stage.folder,
                       suite, plain=True)


def outcomes(stage, process):
    process.wait(400)
    verdicts = ("skipped", "failure", "error")
    return {case.get("name"): next((part.tag for part in case if part.tag in verdicts), "ok")
            for case in ElementTree.parse(stage.folder / "results.xml").iter("testcase")}


def check(suite, build):
    with Stage(None) as kernel, Stage(build, OPTIONS) as shunt:
        runs = [(stage, start(stage, suite)) for stage in (kernel, shunt)]
        expected, got = (outcomes(*run) for run in runs)
        passed = list(got.values()).count("ok")
        report = "".join(path.read_text() for path in shunt.folder.glob("report"))
        fast = sum(map(int, re.findall(r"sent (\d+) bytes in \d+ messages? fast", report)))
        print(f"{suite}: {passed} of {len(got)} pass, with {fast} bytes sent by a fast path")
        # A test that is timed may fail on the kernel of a busy machine, which is not our fault.
        wrong = {name: (outcome, got.get(name)) for name, outcome in expected.items()
                 if got.get(name) not in (outcome, "ok")}
        assert passed and not wrong, wrong
        assert fast or suite not in WITH_TCP_DATA


if __name__ == "__main__":
    isolate()
    # They mostly sleep, so all run at once.
    with ThreadPoolExecutor(len(SUITES)) as pool:
        list(pool.map(lambda suite: check(suite, sys.argv[1]), sys.argv[2:] or SUITES))
