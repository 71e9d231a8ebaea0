"""A place to run real programs: private namespaces, a scratch folder, and Shunt on or off."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

PATIENCE = 60

Process = subprocess.Popen[bytes]


def isolate() -> None:
    """Runs this script again as process 1 of new namespaces, so that all it starts ends with it."""
    os.environ.clear()
    os.environ.update(PATH="/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", HOME="/nonexistent",
                      LANG="C.UTF-8")
    if os.getpid() == 1:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    os.execvp("unshare", ["unshare", *user, "--net", "--ipc", "--pid", "--mount-proc",
                          "--kill-child", sys.executable, "-B", *sys.argv])


def wait_until(condition: Callable[[], Any], what: object) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def is_listening(port: int) -> bool:
    """Looks without connecting, since some servers take only one client."""
    tables = "".join(Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = map(str.split, tables.splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


class Stage:
    """Programs run under the Shunt in the folder `build`, or on the kernel if that is None."""

    def __init__(self, build: str | Path | None, options: Sequence[str] = ()) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="shunt-"))
        self.folder.chmod(0o777)
        self.started: list[Process] = []
        self.prefix: list[str | Path] = []
        if build:
            # Servers that drop root may be unable to read the build tree.
            for file in (Path(build, "libshunt.so"), *Path(build).glob("shunt*")):
                shutil.copy(file, self.folder)
            self.prefix = [self.folder / "shunt", "run", *options, "--"]

    def __enter__(self) -> "Stage":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for process in reversed(self.started):
            process.terminate()
            try:
                process.communicate(timeout=5)
            except (subprocess.TimeoutExpired, ValueError):
                process.kill()
        for log in sorted(self.folder.glob("*.log")) if failure else ():
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
        shutil.rmtree(self.folder, ignore_errors=True)

    def write(self, name: str, content: str | bytes) -> Path:
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def start(self, *command: object, plain: bool = False, port: int = 0,
              before: Sequence[object] = (), **options: Any) -> Process:
        """Starts a program, with its output in NAME.log, and waits until it listens on `port`.

        `before` is a command that runs it, and Shunt, such as taskset or nsenter."""
        words = [str(word) for word in (*before, *([] if plain else self.prefix), *command)]
        with open(self.folder / f"{Path(str(command[0])).name}.log", "ab") as log:
            defaults: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process: Process = subprocess.Popen(words, cwd=self.folder, **(defaults | options))
        self.started.append(process)
        if port:
            wait_until(lambda: is_listening(port) or process.poll() is not None, command[0])
            assert process.poll() is None, f"{command[0]} ended with {process.returncode}"
        return process

    def finish(self, process: Process, feed: bytes | None = None) -> bytes:
        """Waits for success, and returns what the process wrote to a pipe."""
        output, _ = process.communicate(feed, timeout=5 * PATIENCE)
        assert process.returncode == 0, f"{process.args!r} ended: {process.returncode}, {output!r}"
        return output

    def run(self, *command: object, feed: bytes = b"", **options: Any) -> bytes:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return self.finish(self.start(*command, **pipes, **options), feed)

    def processes(self) -> Any:
        """What `shunt stat` says of each process that runs under Shunt here."""
        return json.loads(self.run(self.prefix[0], "stat", "--json", plain=True))["processes"]

    def carried(self, name: str) -> Any:
        """The bytes that processes of this name have received by a fast path."""
        return sum(process["received"]["fast"]["bytes"] for process in self.processes()
                   if process["name"].startswith(name))

    def await_fast(self, name: str, least: int = 1) -> None:
        self.await_stat(lambda: self.carried(name) >= least, f"{name} to receive by a fast path")

    def await_reason(self, name: str, *reasons: str) -> None:
        """Waits until a process of this name has a socket on the kernel for one of the reasons."""
        def found() -> bool:
            return any(socket.get("reason") in reasons for process in self.processes()
                       if process["name"].startswith(name) for socket in process["sockets"])
        self.await_stat(found, f"{name} to give the reason {' or '.join(reasons)}")

    def await_stat(self, condition: Callable[[], Any], what: str) -> None:
        if not self.prefix:
            return
        try:
            wait_until(condition, what)
        except AssertionError:
            print(self.run(self.prefix[0], "stat", plain=True).decode())
            raise
