"""client.py echo|memcached PORT: four threads send random messages and check every answer."""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor


def echo(_, value):
    return value, value


def memcached(key, value):
    return (b"set %d 0 0 %d\r\n%s\r\nget %d\r\n" % (key, len(value), value, key),
            b"STORED\r\nVALUE %d 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value))


def talk(seed):
    chance = random.Random(seed)
    protocol = {"echo": echo, "memcached": memcached}[sys.argv[1]]
    with socket.create_connection(("127.0.0.1", int(sys.argv[2]))) as connection:
        answers = connection.makefile("rb")
        for _ in range(2000):
            size = chance.randint(1, 30000 if chance.random() < 0.05 else 300)
            question, answer = protocol(seed, chance.randbytes(size))
            connection.sendall(question)
            assert answers.read(len(answer)) == answer
        connection.shutdown(socket.SHUT_WR)
        assert answers.read() == b""


with ThreadPoolExecutor() as pool:
    list(pool.map(talk, range(4)))
