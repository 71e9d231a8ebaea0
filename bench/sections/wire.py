"""UDP and multicast between two hosts, on veth."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from hosts import DEDICATED, SERVER_ADDRESS, SHARED, Across, make_hosts
from rows import CLIENT_CORE, SERVER_CORE, Against, Row, Sample, observe, on_core
from stage import Stage, wait_until
from tools import PORT, read_sockperf

BENCH = Path(__file__).resolve().parents[1]

# Keeps a socket on the wire path, and so the BPF programs on the interface.
BYSTANDER = """
import socket, time
sender = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(1000):
    sender.sendto(b"x", ("239.7.0.1", 9))
time.sleep(60)
"""


def compiled(stage: Stage, name: str) -> Path:
    stage.run("cc", "-O2", "-D_GNU_SOURCE", f"-I{BENCH.parent / 'src'}",
              BENCH / "peers" / f"{name}.c", "-o", name, plain=True)
    return stage.folder / name


@dataclass(frozen=True)
class PingPong:
    options: str = ""
    plain_server: bool = False

    def __call__(self, stage: Stage) -> Sample:
        client, server = make_hosts(stage)
        options = ["-i", SERVER_ADDRESS, "-p", PORT, *self.options.split()]
        with on_core(SERVER_CORE):
            server.start("sockperf", "sr", *options, plain=self.plain_server)
        server.await_port("udp", PORT)
        with on_core(CLIENT_CORE):
            asker = client.start("sockperf", "pp", "-m", 64, "-t", 1, *options,
                                 stdout=subprocess.PIPE)
        output, seen = observe(stage, asker, 2.5)
        return seen | read_sockperf(output)


def raw_frames(stage: Stage) -> Sample:
    program = compiled(stage, "frames")
    client, server = make_hosts(stage)
    with on_core(SERVER_CORE):
        server.start(program, "server")
    wait_until(lambda: "88b5" in Path(f"/proc/{server.pid}/net/packet").read_text(), "the server")
    with on_core(CLIENT_CORE):
        asker = client.start(program, "client", stdout=subprocess.PIPE)
    return {"median": float(stage.finish(asker)), "cores": 2}


def feed(stage: Stage, mode: str, links: int, seconds: int) -> list[list[int]]:
    """For each second: datagrams received and missed, nanoseconds of CPU, resident pages."""
    program = compiled(stage, "groups")
    publisher, subscriber = make_hosts(stage, links)
    with on_core(CLIENT_CORE):
        publisher.start(program, "publish", links, seconds + 2, plain=True)
    with on_core(SERVER_CORE):
        reader = subscriber.start(program, mode, links, seconds, stdout=subprocess.PIPE)
    output, _ = reader.communicate(timeout=seconds + 60)
    assert reader.returncode == 0, "the subscriber failed"
    return [list(map(int, line.split())) for line in output.splitlines()]


@dataclass(frozen=True)
class Subscriber:
    mode: str

    def __call__(self, stage: Stage) -> Sample:
        got, missed, cpu, _ = feed(stage, self.mode, 1, 2)[-1]
        assert not missed, f"{missed} datagrams were missed"
        return {"time": cpu / got, "cores": cpu / 1e9}


def beside_a_user(stage: Stage) -> Sample:
    client, server = make_hosts(stage)
    server.start("python3", "-c", BYSTANDER)
    stage.await_stat(lambda: any(socket["path"] == "wire" for process in stage.processes()
                                 for socket in process["sockets"]), "a socket on the wire")
    sample = Across("protocol=udp wait=spin").between(client, server, plain=True)
    return {key: sample[key] for key in ("median", "cores")}


SPINNING = PingPong("--nonblocked")
STREAM = Across("protocol=udp test=stream")

ROWS = [
    Row("pingpong", "sockperf UDP ping-pong, 64 B, both ends shared", "median", PingPong(),
        [Against("kernel, blocking"), Against("kernel, spinning", SPINNING, 2),
         Against("raw frames", raw_frames, 1 / 1.15)], SHARED),
    Row("dedicated", "the same, both ends dedicated", "median", PingPong(),
        [Against("kernel, spinning", SPINNING, 2)], DEDICATED),
    Row("plain-peer", "the same, with a plain spinning peer", "median",
        PingPong("--nonblocked", True), [Against("kernel, spinning", SPINNING, 1.2)], SHARED),
    Row("rate", "datagrams delivered, 64 B", "rate", STREAM,
        [Against("kernel, blocking"),
         Against("kernel, spinning", Across("protocol=udp test=stream wait=spin"), 1.7)], SHARED),
    Row("work", "a subscriber's CPU for each datagram, 100 groups on epoll, read every 2 ms",
        "time", Subscriber("drain"), [Against("kernel", goal=5)], SHARED),
    Row("waiting", "the same, waiting in epoll", "time", Subscriber("follow"), options=SHARED),
    Row("others", "plain UDP ping-pong on an interface that a Shunt process shares", "median",
        beside_a_user, [Against("kernel", goal=0.9)], SHARED, rounds=5),
    Row("sparse", "a datagram every 10 ms", "median",
        Across("protocol=udp gap=10000 time=1000"), [Against("kernel", goal=0.95)],
        (*SHARED, "--promote-after", "8")),
]
