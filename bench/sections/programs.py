"""Real servers, each with its own usual client."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import servers
from rows import (CLIENT_CORE, SERVER_CORE, Against, Row, Sample, observe, on_core, run_client)
from stage import Stage, wait_until
from tools import PORT, number

PEERS = Path(__file__).resolve().parent.parent / "peers"


@dataclass(frozen=True)
class Redis:
    clients: int

    def __call__(self, stage: Stage) -> Sample:
        """It takes a count and not a time, so a first run finds how many make a second."""
        command = ("redis-benchmark", "-p", PORT, "-t", "get", "-c", self.clients, "--csv", "-n")
        rate = '"GET","NUMBER"'
        with on_core(SERVER_CORE):
            servers.redis(stage, PORT)
        with on_core(CLIENT_CORE):
            count = number(rate, stage.run(*command, 5000 + 1500 * self.clients).decode())
        output, seen = run_client(stage, *command, int(1.5 * count), delay=0.1)
        return seen | {"rate": number(rate, output)}


@dataclass(frozen=True)
class Nginx:
    path: str

    def __call__(self, stage: Stage) -> Sample:
        stage.write("file", "x" * 1024)
        with on_core(SERVER_CORE):
            servers.nginx(stage, PORT, 1, f"""sendfile on; tcp_nopush on; open_file_cache max=10;
                server {{ listen 127.0.0.1:{PORT + 1}; return 200 {"x" * 1024}; }}""")
        port = PORT if self.path == "file" else PORT + 1
        output, seen = run_client(stage, "wrk", "-t1", "-c50", "-d1",
                                  f"http://127.0.0.1:{port}/{self.path}")
        assert "Non-2xx" not in output and "errors" not in output, output
        return seen | {"rate": number("Requests/sec: +NUMBER", output)}


def pgbench(stage: Stage) -> Sample:
    command = (servers.postgres_program("pgbench"), "-h", "127.0.0.1", "-p", PORT, "-U", "postgres",
               "postgres")
    with on_core(SERVER_CORE):
        servers.postgres(stage, PORT)
    stage.run(*command, "-i", "-q", plain=True)
    output, seen = run_client(stage, *command, "-n", "-S", "-M", "prepared", "-T", 2)
    return seen | {"rate": number("tps = NUMBER", output)}


@dataclass(frozen=True)
class NetPipe:
    transport: str

    def command(self, stage: Stage, *options: object) -> tuple[object, ...]:
        settings = {"pml": "ob1", "btl": f"{self.transport},self", "btl_tcp_if_include": "lo",
                    "oob_tcp_if_include": "lo", "orte_tmpdir_base": stage.folder}
        return ("mpirun", "--allow-run-as-root", "-n", 2, "--bind-to", "core",
                *(word for pair in settings.items() for word in ("--mca", *pair)),
                "NPopenmpi", "-l", 8, "-u", 8, "-p", 0, *options)

    def __call__(self, stage: Stage) -> Sample:
        """Its file gives the time to 10 ns and the rate, in units of 2^20 bit/s, more finely."""
        def seconds() -> float:
            return 64 / 2**20 / float((stage.folder / "np.out").read_text().split()[1])

        stage.run(*self.command(stage))
        client = stage.start(*self.command(stage, "-n", int(0.25 / seconds())),
                             stdout=subprocess.PIPE)
        log = stage.folder / "mpirun.log"
        wait_until(lambda: log.read_text().count("main loop") == 2, "NPopenmpi")
        return observe(stage, client, 0.05)[1] | {"time": 1e9 * seconds()}


@dataclass(frozen=True)
class Echo:
    """Both ends are this program. The client warms up for a second, and measures for one."""
    command: tuple[object, ...]

    def __call__(self, stage: Stage) -> Sample:
        with on_core(SERVER_CORE):
            stage.start(*self.command, "server", PORT, port=PORT)
        output, seen = run_client(stage, *self.command, "client", PORT, delay=1.5)
        return seen | {"rate": float(output)}


def beside_kernel(goal: float) -> list[Against]:
    return [Against("kernel", goal=goal)]


ROWS = [
    Row("redis-1", "redis GET, 1 client", "rate", Redis(1), beside_kernel(10)),
    Row("redis-50", "redis GET, 50 clients", "rate", Redis(50), beside_kernel(4)),
    Row("nginx-memory", "nginx, 1 KB from memory, 50 connections", "rate", Nginx(""),
        beside_kernel(3)),
    Row("nginx-sendfile", "nginx, 1 KB by sendfile, 50 connections", "rate", Nginx("file"),
        beside_kernel(2)),
    Row("postgres", "`pgbench -S -M prepared`, 1 client", "rate", pgbench, beside_kernel(3),
        rounds=2),
    Row("mpi", "NPopenmpi, 8 B, `btl tcp,self`", "time", NetPipe("tcp"),
        [*beside_kernel(4), Against("`btl vader,self`", NetPipe("vader"))], rounds=2),
    Row("java", "Java echo, 64 B, with the guard", "rate", Echo(("java", PEERS / "Pingpong.java")),
        beside_kernel(3), rounds=2),
    Row("node", "node echo, 64 B, with the guard", "rate", Echo(("node", PEERS / "pingpong.js")),
        beside_kernel(3), rounds=2),
]
