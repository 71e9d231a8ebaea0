"""What the command's tests share. A test file runs as `FILE BUILD [TEST...]`, in namespaces."""

import json
import os
import select
import subprocess
import sys
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOP = HERE.parent.parent
sys.path.insert(0, str(HERE.parent / "programs"))
from stage import PATIENCE, Stage, isolate, wait_until  # noqa: E402, F401

BUILD = Path(sys.argv[1]).resolve()
needs_root = unittest.skipIf(os.geteuid(), "only root can act as other users")


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


class Puppet:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def tell(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def hear(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the puppet is silent"
        return json.loads(self.process.stdout.readline())

    def __call__(self, line):
        """Runs statements divided by "; ", and returns the value of the last."""
        self.tell(line)
        return self.hear()

    def end(self):
        """Returns its exit status and what it wrote to standard error."""
        _, errors = self.process.communicate(timeout=PATIENCE)
        return self.process.returncode, errors.decode()


class Case(unittest.TestCase):
    def setUp(self):
        self.stage = Stage(BUILD)
        self.addCleanup(self.stage.__exit__, None)
        self.folder = self.stage.folder
        self.program = self.folder / "shunt"
        self.stage.write("puppet.py", (HERE / "puppet.py").read_bytes())

    def call(self, *command, status=0, env=None, **options):
        done = subprocess.run(
            [str(word) for word in command], capture_output=True, text=True, timeout=5 * PATIENCE,
            env=os.environ | (env or {}), **({"cwd": self.folder} | options),
        )
        if status is not None:
            self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done

    def shunt(self, *words, before=(), **options):
        return self.call(*before, self.program, *words, **options)

    def puppet(self, *flags, plain=False, before=(), env=None):
        launcher = [] if plain else [self.program, "run", *flags, "--"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        puppet = Puppet(
            self.stage.start(
                *before, *launcher, sys.executable, "-S", "puppet.py", plain=True,
                env=os.environ | (env or {}), **pipes,
            )
        )
        puppet("0")
        return puppet

    def promoted(self, *flags, **options):
        """A puppet that holds both ends, `a` and `b`, of a promoted connection."""
        puppet = self.puppet(*flags, **options)
        self.assertTrue(puppet("a, b = pair(5000); promote(a, b)"))
        return puppet

    def stat(self, *words, **options):
        return json.loads(self.shunt("stat", "--json", *words, **options).stdout)["processes"]

    def socket(self, puppet, name, **options):
        return self.stat(puppet.pid, "-s", puppet(f"{name}.fileno()"), **options)[0]["sockets"][0]


def total(direction, key):
    return direction["fast"][key] + direction["kernel"][key]


def main():
    isolate()
    result = unittest.main(argv=[sys.argv[0], "-v", *sys.argv[2:]], exit=False, warnings="ignore")
    sys.exit(not result.result.wasSuccessful())
