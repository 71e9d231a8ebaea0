"""Two hosts on a stage, joined by veth pairs: eth0 is 10.7.0.HOST, and eth1 is 10.7.1.HOST."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rows import Sample, read_workload, workload_command
from stage import Process, Stage, wait_until

SHARED, DEDICATED = ("--wire", "eth0"), ("--wire", "eth0:dedicated")
SERVER_ADDRESS = "10.7.0.2"


class Host:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.pid = stage.start("unshare", "--net", "sleep", "infinity", plain=True).pid
        self.enter = ("nsenter", "--target", self.pid, "--net")
        wait_until(lambda: os.readlink(f"/proc/{self.pid}/ns/net")
                   != os.readlink("/proc/self/ns/net"), "a network namespace")

    def start(self, *command: object, **options: Any) -> Process:
        return self.stage.start(*command, before=self.enter, **options)

    def shell(self, script: str) -> None:
        self.stage.run("sh", "-ec", script, before=self.enter, plain=True)

    def await_port(self, protocol: str, port: int) -> None:
        table = Path(f"/proc/{self.pid}/net/{protocol}")
        wait_until(lambda: f":{port:04X} " in table.read_text(), f"port {port}")


def make_hosts(stage: Stage, links: int = 1) -> tuple[Host, Host]:
    """Returns the client's and the server's."""
    client, server = Host(stage), Host(stage)
    for link in range(links):
        client.shell(f"ip link add eth{link} type veth peer name eth{link} netns {server.pid}")
        for number, host in enumerate((client, server), 1):
            host.shell(f"ip address add 10.7.{link}.{number}/24 dev eth{link};"
                       f"ip link set lo up; ip link set eth{link} up; ip link show eth{link};"
                       f"ip route add 239.7.{link}.0/24 dev eth{link}")
        client.shell(f"ip link show eth{link}")
    return client, server


@dataclass(frozen=True)
class Across:
    """A Measure: shunt-workload from one host to the other."""
    axes: str

    def __call__(self, stage: Stage) -> Sample:
        return self.between(*make_hosts(stage))

    def between(self, client: Host, server: Host, plain: bool = False) -> Sample:
        def command(role: str) -> list[object]:
            return workload_command(f"warm=300 {self.axes} address={SERVER_ADDRESS} role={role}")

        server.start(*command("server"), plain=plain)
        asker = client.start(*command("client"), plain=plain, stdout=subprocess.PIPE)
        return read_workload(client.stage.finish(asker))
