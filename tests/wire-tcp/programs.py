#!/usr/bin/python3
"""programs.py SCENE BUILD: real programs work across two hosts, with TCP on the wire path."""

import json
import random
import re
import sys
from subprocess import PIPE

from hosts import SERVER_ADDRESS, SHARED, make_hosts
from stage import Stage, isolate

PORT = 7001


def run(host, *command, **options):
    return host.stage.finish(host.start(*command, stdout=PIPE, **options))


def scene_redis(stage, client, server):
    def ask(*words):
        return run(client, "redis-cli", "-h", SERVER_ADDRESS, "-p", PORT, *words).decode().strip()

    server.start("redis-server", "--port", PORT, "--bind", SERVER_ADDRESS, "--protected-mode", "no")
    server.await_port("tcp", PORT)
    load = client.start("redis-benchmark", "-h", SERVER_ADDRESS, "-p", PORT, "-q", "-c", 10, "-n",
                        60000, "incr", "count")
    stage.await_fast("redis-server", 10000)
    assert ask("bgsave") == "Background saving started"
    stage.finish(load)
    assert ask("get", "count") == "60000"


def scene_nginx(stage, client, server):
    """Its worker is not root, and the client is a plain one."""
    page = random.Random(1).randbytes(300000)
    stage.write("page", page)
    temporary = " ".join(f"{use}_temp_path temp;"
                         for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = stage.write("nginx.conf", f"""
        daemon off; pid nginx.pid; events {{}}
        http {{
            access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000; {temporary}
            server {{ listen {SERVER_ADDRESS}:{PORT}; root {stage.folder}; }}
        }}""")
    server.start("nginx", "-p", stage.folder, "-e", "stderr", "-c", config)
    server.await_port("tcp", PORT)

    def carried():
        pages = run(client, "curl", "-s", f"http://{SERVER_ADDRESS}:{PORT}/page?[1-200]",
                    plain=True)
        assert pages == 200 * page
        return any(process["sent"]["fast"]["bytes"] > 10 * len(page)
                   for process in stage.processes())
    stage.await_stat(carried, "nginx to send on the wire")


def scene_iperf(stage, client, server):
    server.start("iperf3", "-s", "-4", "-p", PORT)
    server.await_port("tcp", PORT)
    sender = client.start("iperf3", "-c", SERVER_ADDRESS, "-p", PORT, "-t", 2, "-b", "1G",
                          "--bidir", "--json", stdout=PIPE)
    stage.await_fast("iperf3", 1 << 20)
    end = json.loads(stage.finish(sender))["end"]
    assert 0 < end["sum_received"]["bytes"] <= end["sum_sent"]["bytes"], end
    assert end["sum_sent"]["retransmits"] < 100000, end


def scene_tools(stage, client, server):
    """stat, top and doctor show a connection on the wire, and one that takes another interface."""
    def shunt(*words):
        return stage.run(stage.prefix[0], *words, plain=True).decode()

    client.shell(f"ip link add far up type veth peer name far netns {server.pid};"
                 "ip address add 10.8.0.1/24 dev far")
    server.shell("ip address add 10.8.0.2/24 dev far; ip link set far up; ip link show far")
    server.start("redis-server", "--port", PORT, "--protected-mode", "no", plain=True)
    server.await_port("tcp", PORT)
    near, far = (client.start("redis-cli", "-h", address, "-p", PORT, "-r", 60000, "-i", 0.001,
                              "ping") for address in (SERVER_ADDRESS, "10.8.0.2"))
    stage.await_fast("redis-cli")
    stage.await_reason("redis-cli", "off-wire")
    tmux = ("tmux", "-u", "-S", "tmux", "-f", "/dev/null")
    stage.run(*tmux, "new", "-d", "-x", 160, f"{stage.prefix[0]} top -i 0.05", plain=True)
    for show, pattern in (
            (lambda: shunt("stat", near.pid), r"on the wire: \d+ bytes an ACK, .* RTT [\d.]+ "),
            (lambda: shunt("doctor", far.pid), rf"10.8.0.2:{PORT}, is on the kernel(.|\n)*--wire"),
            (lambda: stage.run(*tmux, "capture-pane", "-p", plain=True).decode(),
             rf"{near.pid} .*{SERVER_ADDRESS}:{PORT} .*wire ")):
        stage.await_stat(lambda: re.search(pattern, show()), pattern)
    assert "on the kernel" not in shunt("doctor", near.pid)


if __name__ == "__main__":
    isolate()
    with Stage(sys.argv[2], SHARED) as the_stage:
        globals()[f"scene_{sys.argv[1]}"](the_stage, *make_hosts(the_stage))
