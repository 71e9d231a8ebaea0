"""A program for the tools to look at. It runs each line of its input, and answers in JSON."""

import json
import os  # noqa: F401
import socket
import struct
import sys
import time

SOL_SHUNT, SHUNT_SO_PROMOTE = 0x5348, 3


def listen(port, host="127.0.0.1"):
    return socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0])


def pair(port, host="127.0.0.1"):
    with listen(port, host) as listener:
        return socket.create_connection((host, port)), listener.accept()[0]


def promote(*ends):
    """Returns whether every end reached a fast path."""

    def ask(end, wait_ms):
        try:
            return end.setsockopt(SOL_SHUNT, SHUNT_SO_PROMOTE, wait_ms) is None
        except OSError:
            return False

    for end in ends:
        ask(end, 0)
    return all(ask(end, 15000) for end in ends)


def carry(source, sink, count, size=100):
    for i in range(count):
        message = (b"%d " % i * size)[:size]
        assert source.send(message) == size
        assert sink.recv(size, socket.MSG_WAITALL) == message


def echo(end):
    while data := end.recv(1000):
        end.sendall(data)


def chatter(end, until):
    """Trades numbered messages with echo() until the file exists, and returns how many."""
    count = 0
    while count % 50 or not os.path.exists(until):
        end.sendall(b"%16d" % count)
        assert int(end.recv(16, socket.MSG_WAITALL)) == count
        count += 1
        if count % 50 == 0:
            time.sleep(0.001)
    return count


def udp(port, *groups):
    end = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    end.bind(("", port))
    for group in groups:
        membership(end, socket.IP_ADD_MEMBERSHIP, group)
    return end


def membership(end, option, group):
    end.setsockopt(socket.IPPROTO_IP, option, socket.inet_aton(group) + struct.pack("4xi", 1))


for line in sys.stdin:
    *steps, last = line.strip().split("; ")
    exec("\n".join(steps))
    print(json.dumps(eval(last)), flush=True)
