"""bench.py BUILD: the benchmarks measure what they say. Nothing here depends on speed."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(sys.argv.pop(1))
ROOT = Path(__file__).resolve().parents[2]
BRIEF = ("warm=20", "time=60")


def bench(*words):
    return subprocess.run([BUILD / "shunt", "bench", *words], capture_output=True, text=True)


class ShuntBench(unittest.TestCase):
    def test_only_shunts_row_takes_a_fast_path(self):
        table = json.loads(bench("--json", "--promote-after=0", "--spin=forever", "warm=100",
                                 "time=60").stdout)
        self.assertEqual(list(table), ["kernel-blocking", "kernel-spinning", "unix", "shunt",
                                       "floor"])
        for name, row in table.items():
            self.assertEqual(list(row), ["latency", "rate", "bulk"])
            self.assertEqual(any(work["fast_share"] for work in row.values()), name == "shunt")
            percentiles = list(row["latency"]["latency_ns"].values())
            self.assertEqual(percentiles, sorted(percentiles))
            self.assertAlmostEqual(row["bulk"]["bytes_per_s"] / 131072,
                                   row["bulk"]["messages_per_s"], delta=0.1)

    def test_the_table_has_every_carrier(self):
        rows = re.findall(r"^(\S.*?)(?: +[\d.]+){8}$", bench(*BRIEF, "wait=edge").stdout, re.M)
        self.assertEqual(rows, ["kernel, blocking", "kernel, spinning", "Unix sockets", "Shunt",
                                "floor: a bare ring"])

    def test_help_lists_the_axes(self):
        result = bench("help")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("block spin poll", result.stdout)

    def test_a_bad_axis_is_refused(self):
        for word, message in (("wait=often", "block spin poll"), ("size=0", "size=1.."),
                              ("threads=2", "needs a connection")):
            result = bench(word)
            self.assertEqual((result.returncode, result.stdout), (2, ""))
            self.assertIn(message, result.stderr)


class MakeBench(unittest.TestCase):
    def test_a_partial_run_rewrites_only_its_row(self):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(ROOT / "bench", Path(folder, "bench"))
            Path(folder, "bench/sections/trial.py").write_text(
                "from rows import Against, Row\n"
                "def work(stage): return {'time': 250 if stage.prefix else 1000}\n"
                "ROWS = [Row(name, name, 'time', work, [Against('kernel', goal=goal)], rounds=1)\n"
                "        for name, goal in (('a', 4), ('b', 5))]\n")
            page = Path(folder, "docs/performance.md")
            page.parent.mkdir()
            page.write_text("<!-- figures: machine -->\n<!-- end -->\n<!-- figures: trial -->\n"
                            "| a | old |\n|  | older |\n| b | old |\n<!-- end -->\nprose\n")
            subprocess.run([Path(folder, "bench/run.py"), "--build", BUILD, "trial/b"], check=True)
            text = re.sub(r"(?<=\| b \| )[^|]+", "- ", page.read_text())
            self.assertIn("| a | old |\n|  | older |\n"
                          "| b | - | 250 ns |  |  | kernel | 1.00 µs |  | 4.00x | 5x: **missed** |"
                          "\n\n<!-- end -->\nprose\n", text)


unittest.main()
