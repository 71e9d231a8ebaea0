"""TCP between two hosts, on veth."""

import json
import subprocess
from dataclasses import dataclass

from hosts import SERVER_ADDRESS, SHARED, Across, Host, make_hosts
from rows import CLIENT_CORE, SERVER_CORE, Against, Row, Sample, observe, on_core
from stage import Process, Stage
from tools import PORT, number, read_sockperf

SMALL_FRAMES = "ip link set eth0 mtu 2044; ethtool -K eth0 tso off gso off gro off tx off rx off"


def serve(host: Host, *command: object, port: int = PORT, plain: bool = False) -> None:
    with on_core(SERVER_CORE):
        host.start(*command, plain=plain)
    host.await_port("tcp", port)


def ask(host: Host, *command: object, plain: bool = False) -> Process:
    with on_core(CLIENT_CORE):
        return host.start(*command, plain=plain, stdout=subprocess.PIPE)


@dataclass(frozen=True)
class PingPong:
    options: str = ""

    def __call__(self, stage: Stage) -> Sample:
        client, server = make_hosts(stage)
        options = ["--tcp", "-i", SERVER_ADDRESS, "-p", PORT, *self.options.split()]
        serve(server, "sockperf", "sr", *options)
        asker = ask(client, "sockperf", "pp", "-m", 64, "-t", 1, *options)
        output, seen = observe(stage, asker, 2.5)
        return seen | read_sockperf(output)


def iperf3(client: Host, server: Host, seconds: int, port: int = PORT, plain_sender: bool = False,
           plain_receiver: bool = False) -> Process:
    serve(server, "iperf3", "-s", "-4", "-1", "-p", port, port=port, plain=plain_receiver)
    return ask(client, "iperf3", "-c", SERVER_ADDRESS, "-p", port, "-t", seconds, "-C", "cubic",
               "--json", plain=plain_sender)


def read_iperf3(output: str | bytes) -> Sample:
    return {"bits": json.loads(output)["end"]["sum_received"]["bits_per_second"]}


@dataclass(frozen=True)
class Bulk:
    setup: str = "true"
    plain_sender: bool = False

    def __call__(self, stage: Stage) -> Sample:
        client, server = make_hosts(stage)
        client.shell(self.setup)
        server.shell(self.setup)
        sender = iperf3(client, server, 1, plain_sender=self.plain_sender)
        output, seen = observe(stage, sender, 0.3)
        return seen | read_iperf3(output)


def redis(stage: Stage) -> Sample:
    client, server = make_hosts(stage)
    serve(server, "redis-server", "--port", PORT, "--bind", SERVER_ADDRESS, "--save", "",
          "--protected-mode", "no")
    output, seen = observe(stage, ask(client, "redis-benchmark", "-h", SERVER_ADDRESS, "-p", PORT,
                                      "-t", "get", "-c", 50, "--csv", "-n", 250_000), 0.2)
    return seen | {"rate": number('"GET","NUMBER"', output)}


def switched_hosts(stage: Stage, setup: str) -> tuple[Host, Host]:
    """The hosts send single segments through a bridge, whose ports are port1 and port2."""
    client, server = Host(stage), Host(stage)
    script = "ip link add switch up type bridge;"
    for n, host in enumerate((client, server), 1):
        script += (f"ip link add port{n} up master switch type veth "
                   f"peer name eth0 netns {host.pid};"
                   f"nsenter --target {host.pid} --net sh -ec 'ip link set lo up;"
                   f"ip address add 10.7.0.{n}/24 dev eth0; ethtool -K eth0 tso off;"
                   f"ip link set eth0 up; ip link show eth0'; ip link show port{n};")
    stage.run("sh", "-ec", script + setup, plain=True)
    return client, server


@dataclass(frozen=True)
class Lossy:
    percent: int
    sending: bool

    def __call__(self, stage: Stage) -> Sample:
        hosts = switched_hosts(stage, f"""nft 'table netdev t {{ chain c {{
            type filter hook ingress device port1 priority 0;
            meta length > 1000 numgen random mod 100 < {self.percent} drop; }}; }}'""")
        sender = iperf3(*hosts, 1, plain_sender=not self.sending, plain_receiver=self.sending)
        output, seen = observe(stage, sender, 0.3)
        return {"cores": seen["cores"]} | read_iperf3(output)


def shared_link(stage: Stage) -> Sample:
    """The rate of one flow beside a plain one."""
    hosts = switched_hosts(stage,
                           "tc qdisc add dev port2 root tbf rate 200mbit burst 16k limit 150k")
    flows = [iperf3(*hosts, 4, PORT + plain, plain, True) for plain in (False, True)]
    return [read_iperf3(stage.finish(flow)) for flow in flows][0]


ROWS = [
    Row("pingpong", "sockperf TCP ping-pong, 64 B, both ends on `wire`", "median", PingPong(),
        [Against("kernel, blocking"), Against("kernel, spinning", PingPong("--nonblocked"), 2)],
        SHARED),
    Row("bulk", "iperf3, both ends on `wire`, offloads on", "bits", Bulk(),
        [Against("kernel", goal=2)], SHARED),
    Row("small-frames", "the same at MTU 2044, offloads off", "bits", Bulk(SMALL_FRAMES),
        [Against("kernel", goal=2)], SHARED),
    Row("plain-sender", "the same, from a plain sender", "bits", Bulk(SMALL_FRAMES, True),
        [Against("kernel", goal=1)], SHARED),
    Row("redis", "redis GET, 50 clients", "rate", redis, [Against("kernel", goal=2)], SHARED),
    Row("connect", "connect, request, close", "rate", Across("test=connect"),
        [Against("kernel", goal=0.95)], SHARED),
    *(Row(f"loss-{percent}-{verb}", f"{verb} with {percent}% loss, the other end plain", "bits",
          Lossy(percent, verb == "sending"), [Against("kernel, CUBIC", goal=0.8)], SHARED)
      for percent in (1, 5) for verb in ("sending", "receiving")),
    Row("fairness", "sending at 200 Mbit/s beside a kernel flow", "bits", shared_link,
        [Against("kernel, CUBIC, in its place")], SHARED),
]
