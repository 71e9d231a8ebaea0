#!/usr/bin/python3
"""shunt stat, metrics, off, on, doctor and top, against live programs."""

import json
import os
import re
import subprocess

from bed import Case, as_user, main, needs_root, total, wait_until


class Stat(Case):
    def test_counts_equal_what_was_sent(self):
        puppet = self.puppet()
        puppet("a, b = pair(5000); carry(a, b, 7, 10)")
        cold = self.socket(puppet, "a")
        self.assertEqual(
            (cold["path"], cold["reason"], cold["peer"], cold["state"]),
            ("kernel", "cold", "127.0.0.1:5000", "established"),
        )
        self.assertEqual(
            cold["sent"]["kernel"], {"bytes": 70, "messages": 7, "eagains": 0, "errors": 0}
        )
        self.assertTrue(puppet("promote(a, b)"))
        puppet(
            "carry(a, b, 1000); carry(b, a, 30, 1); b.setblocking(False); "
            "exec('try: b.recv(1)\\nexcept BlockingIOError: pass')"
        )
        a, b = self.socket(puppet, "a"), self.socket(puppet, "b")
        self.assertEqual((a["path"], a["reason"]), ("local", None))
        self.assertGreater(a["sent"]["fast"]["bytes"], 0)
        for one, other, size, count in ((a, b, 100070, 1007), (b, a, 30, 30)):
            for direction in (one["sent"], other["received"]):
                self.assertEqual(
                    (total(direction, "bytes"), total(direction, "messages")), (size, count)
                )
        self.assertEqual(total(b["received"], "eagains"), 1)
        self.assertGreaterEqual(b["queue"]["limit"], b["queue"]["most"])
        self.assertGreaterEqual(b["queue"]["most"], 100)

        puppet("a.close(); b.close()")
        [process] = self.stat(puppet.pid)
        self.assertEqual((process["sockets"], total(process["sent"], "bytes")), ([], 100100))
        self.assertGreater(process["memory"]["private"], 0)

    def test_errors_and_drops_are_counted(self):
        puppet = self.puppet()
        puppet(
            "a, b = udp(0), udp(5000); b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4000); "
            "[a.sendto(bytes(1000), ('127.0.0.1', 5000)) for _ in range(50)]; "
            "exec('try: a.send(bytes(1))\\nexcept OSError: pass'); b.setblocking(False); "
            "exec('try:\\n while True: b.recv(1000)\\nexcept BlockingIOError: pass')"
        )
        b = self.socket(puppet, "b")
        self.assertGreater(b["drops"], 0)
        self.assertEqual(b["drops"] + total(b["received"], "messages"), 50)
        self.assertEqual(total(self.socket(puppet, "a")["sent"], "errors"), 1)
        self.assertIn(f"dropped {b['drops']} datagrams", self.shunt("doctor", puppet.pid).stdout)
        puppet("b.close()")
        self.assertEqual(self.stat(puppet.pid)[0]["drops"], b["drops"])

    def test_the_views(self):
        puppet = self.promoted()
        fd = puppet(
            "carry(a, b, 5); l = listen(6000, '::1'); c, d = pair(5001); c.send(b'abc'); "
            "m = udp(7000, '239.1.1.1', '239.1.1.2', '239.1.1.3'); "
            "membership(m, socket.IP_DROP_MEMBERSHIP, '239.1.1.2'); m.fileno()"
        )
        basic, extra, full, multicast, netstat = (
            self.shunt("stat", "-p", puppet.pid, "-v", view).stdout for view in range(1, 6)
        )
        self.assertRegex(basic, r"tcp 127.0.0.1:\d+ to 127.0.0.1:5000, on local\n")
        self.assertRegex(basic, r"tcp6 \[::1\]:6000, on the kernel\n +because it only accepts")
        self.assertIn("to change that: more traffic", basic)
        self.assertRegex(extra, r"queue \d+ bytes now, \d+ at most, limit [1-9]")
        self.assertRegex(full, r"memory: [1-9]\d* KiB private, [1-9]")
        self.assertEqual(
            sorted(line.split()[:3] for line in multicast.splitlines()[1:]),
            [["239.1.1.1", "7000", str(fd)], ["239.1.1.3", "7000", str(fd)]],
        )
        self.assertRegex(
            netstat, rf"tcp +kernel +3 +0 +127.0.0.1:5001 .* established +\d+ +{puppet.pid}/python"
        )

    def test_deltas_and_zero(self):
        puppet = self.promoted()
        puppet("carry(a, b, 40)")
        watcher = self.stage.start(
            self.program, "stat", puppet.pid, "-j", "-d", 2, "-i", 0.05, plain=True,
            stdout=subprocess.PIPE,
        )
        reports = (json.loads(line)["processes"][0] for line in watcher.stdout)
        self.assertEqual(total(next(reports)["sent"], "bytes"), 0)
        puppet("carry(a, b, 25)")
        seen = 0
        while seen < 2500:
            seen += sum(total(socket["sent"], "bytes") for socket in next(reports)["sockets"])
        self.assertEqual((seen, total(next(reports)["sent"], "bytes")), (2500, 0))

        self.shunt("stat", "-z", puppet.pid)
        puppet("carry(a, b, 3)")
        self.assertEqual(total(self.socket(puppet, "a")["sent"], "bytes"), 300)
        self.assertEqual(len(self.shunt("stat", "-j", "-i", 0.01, "-c", 3).stdout.splitlines()), 3)
        puppet.end()
        self.stage.finish(watcher)

    def test_workers_are_included_with_counts_of_their_own(self):
        puppet = self.puppet()
        self.puppet()
        worker = puppet(
            "a, b = pair(5000); carry(a, b, 9); r, w = os.pipe(); pid = os.fork(); "
            "pid or (carry(*pair(5001), 4), os.write(w, b'x'), time.sleep(60)); "
            "os.read(r, 1); pid"
        )
        self.addCleanup(os.kill, worker, 9)
        sent = {
            process["pid"]: total(process["sent"], "bytes") for process in self.stat(puppet.pid)
        }
        self.assertEqual(sent, {puppet.pid: 900, worker: 400})
        self.assertEqual(len(self.stat("-n", "python3")), 3)

    def test_threads_spins_and_sleeps_are_counted(self):
        server, client = self.puppet("--spin", "200"), self.puppet()
        server("l = listen(5000); 0")
        client("a = socket.create_connection(('127.0.0.1', 5000)); 0")
        server.tell("b = l.accept()[0]; promote(b); echo(b)")
        client("promote(a); [(time.sleep(0.005), carry(a, a, 1)) for _ in range(20)]")
        [thread] = [
            each for each in self.stat(server.pid)[0]["threads"] if each["tid"] == server.pid
        ]
        self.assertGreater(thread["sleeps"], 0)
        self.assertIn(thread["sleeps"] - thread["wakeups"], (0, 1))
        self.assertEqual(thread["spin_ns"] > 0, thread["spin_hits"] + thread["spin_misses"] > 0)

    def test_it_says_why_it_shows_nothing(self):
        self.assertIn("No process", self.shunt("stat").stdout)
        self.assertIn("is not running\n", self.shunt("stat", 99999, status=1).stderr)
        self.assertIn(
            "not running under Shunt",
            self.shunt("stat", self.puppet(plain=True).pid, status=1).stderr,
        )
        self.assertIn("is empty", self.shunt("off", "", status=2).stderr)
        for words in (("-v", 6), ("-i", "nan"), ("-s", "4-"), ("-p", "x"), ("-c", "-1")):
            self.assertIn("cannot be", self.shunt("stat", *words, status=2).stderr)

    @needs_root
    def test_another_user_sees_and_switches_nothing(self):
        puppet = self.promoted(before=as_user(1234))
        self.assertEqual(self.stat(before=as_user(4321)), [])
        for command in ("stat", "off", "doctor", "metrics"):
            done = self.shunt(command, puppet.pid, before=as_user(4321), status=1)
            self.assertIn("may not be read", done.stderr)
        for viewer in (as_user(1234), ()):
            self.assertEqual(self.socket(puppet, "a", before=viewer)["path"], "local")

    @needs_root
    def test_the_owner_is_answered_where_memory_may_not_be_read(self):
        """A process that is not dumpable is closed to its owner, as every process is under Yama."""
        owner = {"before": as_user(1234)}
        puppet = self.promoted(**owner)
        puppet("import ctypes; ctypes.CDLL(None).prctl(4, 0); carry(a, b, 50)")
        self.call(*as_user(1234), "cat", f"/proc/{puppet.pid}/maps", status=1)
        seen = self.socket(puppet, "a", **owner)
        self.assertEqual((seen["peer"], total(seen["sent"], "bytes")), ("127.0.0.1:5000", 5000))
        self.shunt("stat", puppet.pid, before=as_user(4321), status=1)
        self.shunt("off", puppet.pid, **owner)
        self.assertEqual(self.socket(puppet, "a", **owner)["path"], "kernel")
        self.shunt("on", puppet.pid, **owner)
        self.assertTrue(puppet("promote(a, b)"))

    def test_a_hostile_name_stays_text(self):
        puppet = self.promoted()
        puppet(r"""carry(a, b, 12)""")
        puppet(r"""open('/proc/self/comm', 'wb', 0).write(b'a"\\\n\x1b[2J) \xff')""")
        self.assertEqual(self.stat(puppet.pid)[0]["name"], 'a"\\\n\x1b[2J) ?')
        for words in (("stat",), ("stat", "-v", 5), ("doctor", puppet.pid)):
            self.assertIn('a"\\??[2J) ?', self.shunt(*words).stdout)

        metrics = self.shunt("metrics").stdout
        self.call("promtool", "check", "metrics", input=metrics)
        sent = re.findall(r'^shunt_bytes_total{.*direction="sent".*} (\d+)', metrics, re.M)
        self.assertEqual(sum(map(int, sent)), 1200)
        self.assertRegex(metrics, r'shunt_sockets{.*path="local",reason=""} 2\n')


class Conversation(Case):
    def converse(self, *flags, plain_server=False, before=()):
        server = self.puppet(*flags, plain=plain_server, before=before)
        client = self.puppet(*flags, before=before)
        server("l = listen(5000); 0")
        client("a = socket.create_connection(('127.0.0.1', 5000)); 0")
        server.tell("b = l.accept()[0]; l.close(); echo(b)")
        client.tell("chatter(a, 'stop')")
        return server, client

    def await_path(self, puppet, path):
        return wait_until(
            lambda: [each for each in self.stat(puppet.pid)[0]["sockets"] if each["path"] == path],
            path,
        )[0]

    def await_growth(self, puppet, kind):
        def sent():
            return self.stat(puppet.pid)[0]["sent"]

        before = sent()
        wait_until(lambda: sent()[kind]["messages"] > before[kind]["messages"] + 300, kind)
        return before, sent()

    def test_off_and_on_lose_nothing(self):
        server, client = self.converse()
        for switched in (server, client, server):
            self.await_path(switched, "local")
            self.await_growth(switched, "fast")
            self.assertIn(
                "all its sockets are on the kernel", self.shunt("off", switched.pid).stdout
            )
            before, after = self.await_growth(switched, "kernel")
            self.assertEqual(before["fast"], after["fast"])
            self.assertEqual(self.await_path(switched, "kernel")["reason"], "off")
            self.shunt("on", switched.pid)
        self.await_path(client, "local")
        self.stage.write("stop", "")
        count = client.hear()
        self.assertEqual(total(self.stat(server.pid)[0]["received"], "bytes"), 16 * count)

    def await_finding(self, puppet, words):
        wait_until(
            lambda: words in " ".join(self.shunt("doctor", puppet.pid).stdout.split()), words
        )

    def test_doctor_names_a_plain_peer(self):
        self.await_finding(self.converse(plain_server=True)[1], "fix: run the peer under Shunt")

    def test_doctor_names_a_shared_core(self):
        cpu = min(os.sched_getaffinity(0))
        server, client = self.converse(before=("taskset", "-c", cpu))
        self.await_finding(client, f"(pid {server.pid}) are both bound to CPU {cpu}")

    def test_doctor_names_a_sleeping_reader(self):
        server, client = self.puppet("--profile", "efficient"), self.puppet()
        server("l = listen(5000); 0")
        server.tell("b = l.accept()[0]; promote(b); echo(b)")
        client.tell(
            "a = socket.create_connection(('127.0.0.1', 5000)); promote(a); "
            "[(time.sleep(0.0002), carry(a, a, 1)) for _ in range(100000)]"
        )
        self.await_finding(server, "finds the reader asleep")

    def test_doctor_names_spinning_that_never_hits(self):
        puppet = self.promoted()
        self.assertIn("Nothing is wasting", self.shunt("doctor", puppet.pid).stdout)
        puppet(
            "import ctypes, select; "
            "ctypes.CDLL(None).setsockopt(-1, SOL_SHUNT, 4, ctypes.byref(ctypes.c_int(50)), 4); "
            "[select.select([b], [], [], 0.001) for _ in range(30)]"
        )
        self.await_finding(puppet, f"Thread {puppet.pid} spins in vain: 30 of 30")

    def test_top_fits_the_terminal_and_sorts(self):
        server, client = self.converse()
        tmux = ("tmux", "-u", "-S", self.folder / "tmux", "-f", "/dev/null")
        self.call(
            *tmux, "new", "-d", "-x", 160, "-y", 12, f"{self.program} top -i 0.05",
            env={"SHELL": "/bin/sh"},
        )
        self.addCleanup(self.call, *tmux, "kill-server", status=None)

        def await_screen(pattern):
            return wait_until(
                lambda: re.search(pattern, self.call(*tmux, "capture-pane", "-p").stdout), pattern
            )

        await_screen(
            r"2 of 2 sockets fast(.|\n)*LOCAL +PEER(.|\n)*127.0.0.1:5000 .*local .*[▁-█]{3}"
        )
        self.call(*tmux, "resize-window", "-x", 40)
        self.call(*tmux, "send-keys", ">", ">", ">")
        await_screen(rf"PID +PROGRAM.*MSG/S.*\n *{client.pid} .*\n *{server.pid} +python3 .*local")
        self.call(*tmux, "send-keys", "r")
        await_screen(rf"\n *{server.pid} .*\n *{client.pid} ")
        self.call(*tmux, "send-keys", "q")
        wait_until(lambda: self.call(*tmux, "has", status=None).returncode, "top to end")
        self.assertIn("needs a terminal", self.shunt("top", status=1).stderr)


class Machine(Case):
    def test_doctor_passes_only_when_local_works(self):
        self.assertIn("The local path works", self.shunt("doctor").stdout)
        done = self.shunt("doctor", before=("unshare", "--net"), status=1)
        self.assertRegex(done.stdout, r"NO +a trial connection.*\n +fix: bring loopback up")
        (self.folder / "libshunt.so").unlink()
        self.assertRegex(self.shunt("doctor", status=1).stdout, r"NO +libshunt.so.*\n +fix: ")


if __name__ == "__main__":
    main()
