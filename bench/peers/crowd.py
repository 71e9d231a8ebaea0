"""Holds COUNT hot connections, and prints the seconds that each thing done to all of them takes."""

import json
import os
import resource
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable

shunt, count = sys.argv[1], int(sys.argv[2])
pairs: list[tuple[socket.socket, socket.socket]] = []
seconds: dict[str, float] = {}


def timed(name: str, work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    seconds[name] = time.perf_counter() - began


def tool(*words: str) -> bytes:
    return subprocess.check_output([shunt, *words, str(os.getpid())])


def connect() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(count):
            pairs.append((socket.create_connection(listener.getsockname()), listener.accept()[0]))


def talk() -> None:
    for client, server in pairs:
        client.send(b"x")
        server.send(server.recv(1))
        client.recv(1)


def warm() -> None:
    for _ in range(100):
        talk()


def watch() -> None:
    with select.epoll() as epoll:
        for client, _ in pairs:
            epoll.register(client, select.EPOLLIN)
        epoll.poll(0.001)


def fork() -> None:
    os.waitpid(os.fork() or os._exit(0), 0)


def close() -> None:
    for pair in pairs:
        for end in pair:
            end.close()


most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
connect()
timed("promote", warm)
time.sleep(0.3)
talk()
sockets = json.loads(tool("stat", "--json"))["processes"][0]["sockets"]
fast = sum(each["path"] == "local" for each in sockets) / (2 * count)
timed("epoll", watch)
timed("fork", fork)
timed("stat", lambda: tool("stat", "--json"))
timed("off", lambda: tool("off"))
tool("on")
warm()
timed("close", close)
print(json.dumps(seconds | {"fast": fast}))
