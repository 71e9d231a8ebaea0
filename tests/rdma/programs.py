#!/usr/bin/python3
"""programs.py BUILD: real programs over the rdma path, in a guest of the lab."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import unittest
from pathlib import Path

SHUNT = str(Path(sys.argv.pop(1)) / "shunt")
ADDRESS = os.environ["LAB_ADDRESS"]
PATIENCE = 200
ON_RDMA = ("--paths", "rdma")


def packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").read_text())


def command(words, options):
    return [SHUNT, "run", *options, "--", *(words.split() if isinstance(words, str) else words)]


class Programs(unittest.TestCase):
    def serve(self, words, port, options=ON_RDMA):
        server = subprocess.Popen(command(words, options), stdout=subprocess.DEVNULL)
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        deadline = time.monotonic() + PATIENCE
        while not subprocess.check_output(["ss", "-Hltn", f"sport = {port}"]):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.2)
        return server

    def over_rdma(self, words, options=ON_RDMA):
        """Returns the output of the first run that is long enough to be promoted."""
        for _ in range(4):
            before = packets()
            output = subprocess.check_output(command(words, options), text=True, timeout=PATIENCE)
            if packets() - before > 2000:
                return output
        self.fail("the device carried nothing")

    def test_sockperf(self):
        self.serve(f"sockperf sr --tcp -i {ADDRESS} -p 5001", 5001)
        output = self.over_rdma(f"sockperf pp --tcp -i {ADDRESS} -p 5001 -t 8 -m 1000 -r 900 "
                                "--data-integrity")
        self.assertIn("Summary: Latency", output)
        self.assertNotIn("ERROR", output)

    def test_iperf3(self):
        self.serve("iperf3 -s -p 5002", 5002)
        end = json.loads(self.over_rdma(f"iperf3 -c {ADDRESS} -p 5002 -t 8 -J"))["end"]
        self.assertGreater(end["sum_received"]["bytes"], 0.8 * end["sum_sent"]["bytes"])

    def test_qperf_by_sdp_sockets(self):
        self.serve("qperf", 19765)
        self.assertRegex(self.over_rdma(f"qperf {ADDRESS} -t 8 sdp_lat"), r"latency += +\d")
        self.assertRegex(self.over_rdma(f"qperf {ADDRESS} -t 8 sdp_bw"), r"bw += +\d")

    def test_redis_through_a_background_save(self):
        server = self.serve("redis-server --port 5003 --protected-mode no --dir /run --save 1 1",
                            5003)
        count = f"redis-benchmark -h {ADDRESS} -p 5003 -c 4 -n 10000 -q incr count"
        self.over_rdma(["sh", "-c", f"redis-cli -p 5003 del count; {count}"])
        total = subprocess.check_output("redis-cli -p 5003 get count".split())
        self.assertEqual(int(total), 10000)
        self.assertTrue(Path("/run/dump.rdb").exists())
        self.assertIsNone(server.poll())

    def test_a_forking_server_by_libsdp_rules(self):
        rules = Path("/run/libsdp.conf")
        rules.write_text("use sdp server * *:5004\nuse both client * *:5004\nuse tcp server * *:*")
        os.environ["LIBSDP_CONFIG_FILE"] = str(rules)
        self.addCleanup(os.environ.pop, "LIBSDP_CONFIG_FILE")
        self.serve("socat TCP-LISTEN:5004,fork,reuseaddr EXEC:cat", 5004)
        client = f"socat -b 1000 -t 100 - TCP:{ADDRESS}:5004"
        sums = self.over_rdma(["sh", "-c", f"seq 1000000 | {client} | cksum; seq 1000000 | cksum"])
        self.assertEqual(*sums.splitlines())

    def test_stat_and_top_show_the_path_and_a_plain_peer_works(self):
        server = self.serve(f"sockperf sr --tcp -i {ADDRESS} -p 5005", 5005)
        client = subprocess.Popen(command(f"sockperf pp --tcp -i {ADDRESS} -p 5005 -t 100",
                                          ON_RDMA), stdout=subprocess.DEVNULL)
        self.addCleanup(client.kill)
        self.await_text(lambda: self.stat(server), r"on rdma")
        tmux = ["tmux", "-S", "/run/tmux", "-f", "/dev/null"]
        subprocess.check_call([*tmux, "new", "-d", "-x", "160", "-y", "12", f"{SHUNT} top"])
        self.addCleanup(subprocess.call, [*tmux, "kill-server"])
        self.await_text(lambda: subprocess.check_output([*tmux, "capture-pane", "-p"], text=True),
                        r"sockperf .*:5005 .* rdma ")
        client.kill()
        client.wait()

        server = self.serve("socat TCP-LISTEN:5006 PIPE", 5006, ("--rdma", "--paths", "kernel"))
        with socket.create_connection((ADDRESS, 5006)) as plain:
            for _ in range(300):
                plain.sendall(b"x")
                self.assertEqual(plain.recv(1), b"x")
            for _ in range(PATIENCE):
                plain.sendall(b"x")
                self.assertEqual(plain.recv(1), b"x")
                if "has not answered over RDMA" in self.stat(server):
                    return
            self.fail(self.stat(server))

    def stat(self, process):
        return subprocess.check_output([SHUNT, "stat", str(process.pid)], text=True)

    def await_text(self, read, pattern):
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, text := read()):
            self.assertLess(time.monotonic(), deadline, text)
            time.sleep(0.5)


if __name__ == "__main__":
    unittest.main(verbosity=2)
