#!/usr/bin/python3
"""programs.py SCENE [BUILD]: a real program does real work, under Shunt if BUILD is given.

Each scene checks the work's output, and by Shunt's counters which path carried it.
"""

import json
import random
import re
import signal
import sys
from pathlib import Path
from subprocess import PIPE

import servers
from stage import Stage, is_listening, isolate, wait_until

PEERS = Path(__file__).resolve().parent / "peers"
HOST, PORT, OTHER_PORT = "127.0.0.1", 7001, 7002
BLOB = random.Random(1).randbytes(8 << 20)


def scene_sockperf(stage):
    address = ("--tcp", "-i", HOST, "-p", PORT)
    stage.start("sockperf", "sr", *address, port=PORT)
    for size in (64, 30000):
        output = stage.run("sockperf", "pp", *address, "--data-integrity", "-m", size, "-t", 1,
                           "--mps=2000000").decode()
        assert "dropped messages = 0; # duplicated messages = 0; # out-of-order" in output, output
        assert "ERROR" not in output and "integrity test failed" not in output, output
    stage.await_fast("sockperf")


def scene_sockperf_groups(stage):
    stage.run("ip", "route", "add", "224.0.0.0/4", "dev", "lo", plain=True)
    feed = stage.write("feed", "".join(f"U:224.4.4.{n}:{PORT + n}\n" for n in range(1, 21)))
    options = ("-f", feed, "-F", "epoll", "--mc-loopback-enable")
    stage.start("sockperf", "sr", *options, "--force-unicast-reply")
    wait_until(lambda: len(Path("/proc/net/udp").read_text().splitlines()) > 20, "the server")
    output = stage.run("sockperf", "pp", *options, "--data-integrity", "-t", 1,
                       "--mps=2000000").decode()
    assert "dropped messages = 0; # duplicated messages = 0; # out-of-order" in output, output
    assert "ERROR" not in output and "integrity test failed" not in output, output


def full_buffer_drops():
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()
                     if line.startswith("Udp:"))
    return int(counts[names.index("RcvbufErrors")])


def scene_iperf_multicast(stage):
    group = "239.1.1.1"
    stage.run("ip", "route", "add", "224.0.0.0/4", "dev", "lo", "src", HOST, plain=True)
    stage.start("iperf", "-s", "-u", "-B", group, "-p", PORT, "-w", "4M", "-l", 200)
    wait_until(lambda: f":{PORT:04X}" in Path("/proc/net/udp").read_text(), "the server")
    client = stage.start("iperf", "-c", group, "-u", "-p", PORT, "-l", 200, "-b", "60M", "-t", 2)
    stage.await_fast("iperf")
    stage.finish(client)
    log = stage.folder / "iperf.log"
    lost = wait_until(lambda: re.search(r"ms +(\d+)/ *\d+", log.read_text()), "the report")[1]
    assert int(lost) <= full_buffer_drops() and "out-of-order" not in log.read_text(), lost


def scene_iperf_udp(stage):
    stage.start("iperf3", "-s", "-p", PORT, port=PORT)

    # On a busy machine the receiver mostly sleeps, and so one run may not be enough.
    def run():
        wait_until(lambda: is_listening(PORT), "the server")
        output = stage.run("iperf3", "-c", HOST, "-p", PORT, "-u", "-b", "100M", "-l", 200, "-w",
                           "2M", "-t", 2, "--json")
        udp = json.loads(output)["end"]["streams"][0]["udp"]
        assert udp["lost_packets"] <= full_buffer_drops() and not udp["out_of_order"], udp
        return not stage.prefix or stage.carried("iperf3") >= 1 << 20
    wait_until(run, "iperf3 to receive by a fast path")


def scene_netpipe(stage):
    options = ("-i", "-P", PORT, "-n", 100, "-u", 1 << 20)
    stage.start("NPtcp", *options, port=PORT)
    sender = stage.start("NPtcp", *options, "-h", HOST)
    stage.await_fast("NPtcp")
    stage.finish(sender)
    log = (stage.folder / "NPtcp.log").read_text()
    assert log.count("Integrity check passed") >= 30 and "failed" not in log, log


def scene_redis(stage):
    def ask(port, *words):
        return stage.run("redis-cli", "-p", port, *words).decode().strip()

    debug = ("--enable-debug-command", "yes", "--repl-diskless-sync-delay", 0)
    servers.redis(stage, PORT, *debug)
    ask(PORT, "debug", "populate", 20000)
    load = [stage.start("redis-benchmark", "-p", PORT, "-q", "-c", 5, "-n", 40000, *words)
            for words in (("incr", "count"), ("-P", 16, "-r", 9999, "rpush", "l", "__rand_int__"))]
    wait_until(lambda: ask(PORT, "get", "count"), "the load")
    assert ask(PORT, "bgsave") == "Background saving started"
    servers.redis(stage, OTHER_PORT, *debug, "--replicaof", HOST, PORT)
    for client in load:
        stage.finish(client)

    assert (ask(PORT, "get", "count"), ask(PORT, "llen", "l")) == ("40000", "40000")
    wait_until(lambda: ask(OTHER_PORT, "debug", "digest") == ask(PORT, "debug", "digest"),
               "the replica to agree")
    assert "rdb_last_bgsave_status:ok" in ask(PORT, "info", "persistence")
    stage.run("redis-check-rdb", f"{PORT}.rdb", plain=True)
    stage.await_fast("redis-server", 100000)


def start_wrk(stage, port):
    """Fetches a small and a large page until it is interrupted, and checks each answer."""
    stage.write("small", BLOB[:1000])
    stage.write("large", BLOB[:300000])
    return stage.start("wrk", "-t1", "-c8", "-d300", "--timeout", 60, "-s", PEERS / "check.lua",
                       f"http://{HOST}:{port}/", stdout=PIPE)


def finish_wrk(stage, wrk):
    """Returns how many connections broke."""
    wait_until((stage.folder / "answered").exists, "answers")
    wrk.send_signal(signal.SIGINT)
    output = stage.finish(wrk).decode()
    counts = re.search(r"right (\d+) wrong (\d+) broken (\d+)", output)
    right, wrong, broken = map(int, counts.groups())
    assert right >= 2000 and wrong == 0, output
    return broken


def scene_nginx(stage):
    master = servers.nginx(stage, PORT)
    wrk = start_wrk(stage, PORT)

    def workers():
        return set(Path(f"/proc/{master.pid}/task/{master.pid}/children").read_text().split())

    wait_until((stage.folder / "answered").exists, "answers")
    stage.await_fast("nginx")
    old = workers()
    master.send_signal(signal.SIGHUP)
    wait_until(lambda: len(workers()) == 2 and not workers() & old, "new workers")
    (stage.folder / "answered").unlink()
    stage.await_fast("nginx")
    # An old worker closes its idle connections, and a request may be on its way to each.
    assert finish_wrk(stage, wrk) <= 8
    assert "[alert]" not in (stage.folder / "nginx.log").read_text()


def through_haproxy(stage, splice):
    servers.nginx(stage, OTHER_PORT)
    servers.haproxy(stage, PORT, OTHER_PORT, splice)
    wrk = start_wrk(stage, PORT)
    if splice:
        stage.await_reason("haproxy", "call")
    else:
        stage.await_fast("haproxy", 100000)
    assert finish_wrk(stage, wrk) == 0
    stage.write("blob", BLOB)
    assert stage.run("curl", "-q", "-sS", "--noproxy", "*", f"http://{HOST}:{PORT}/blob") == BLOB


def scene_haproxy(stage):
    through_haproxy(stage, splice=False)


def scene_haproxy_splice(stage):
    through_haproxy(stage, splice=True)


def scene_postgres(stage):
    servers.postgres(stage, PORT)
    pgbench, psql = map(servers.postgres_program, ("pgbench", "psql"))
    login = ("-h", HOST, "-p", PORT, "-U", "postgres", "postgres")
    stage.run(pgbench, *login, "-i", "-q")
    assert b"processed: 1500/1500" in stage.run(pgbench, *login, "-c", 3, "-j", 2, "-t", 500)
    sums = stage.run(psql, *login, "-XAt", "-c", "select sum(abalance) from pgbench_accounts",
                     "-c", "select sum(delta) from pgbench_history").split()
    assert len(sums) == 2 and sums[0] == sums[1], sums
    rows = stage.run(psql, *login, "-XAt", "-c", "select generate_series(1, 200000)")
    assert list(map(int, rows.split())) == list(range(1, 200001))
    stage.start(pgbench, *login, "-S", "-T", 300)
    stage.await_fast("postgres")


def scene_memcached(stage):
    servers.memcached(stage, PORT)
    stage.run("/usr/bin/python3", PEERS / "client.py", "memcached", PORT)
    stage.await_fast("memcached")


def scene_ssh(stage):
    """The session's process gets the socket by exec, in a sandbox and without the preload."""
    servers.sshd(stage, PORT)
    stage.write("blob", BLOB)
    stage.run("scp", "-F", "ssh_config", "blob", f"server:{stage.folder}/there")
    stage.run("scp", "-F", "ssh_config", f"server:{stage.folder}/there", "back")
    assert (stage.folder / "back").read_bytes() == BLOB
    session = stage.start("ssh", "-F", "ssh_config", "server", "cat", stdin=PIPE, stdout=PIPE)
    converse(session)
    stage.await_reason("ssh", "peer-plain", "peer-left", "peer-user")
    assert stage.finish(session, BLOB) == BLOB


def converse(process, answer=lambda line: line):
    for number in range(2000):
        line = b"line %d\n" % number
        process.stdin.write(line)
        process.stdin.flush()
        assert process.stdout.readline() == answer(line)


def start_socat(stage, action):
    stage.start("socat", "-t", 60, f"TCP-LISTEN:{PORT},bind={HOST},fork", action, port=PORT)
    return stage.start("socat", "-t", 60, "-", f"TCP:{HOST}:{PORT}", stdin=PIPE, stdout=PIPE)


def scene_socat(stage):
    client = start_socat(stage, "EXEC:cat")
    converse(client)
    stage.await_fast("socat")
    assert stage.finish(client, BLOB) == BLOB


def scene_socat_exec(stage):
    """sed has the socket itself, and uses it through stdio."""
    client = start_socat(stage, "EXEC:sed -u s/line/LINE/,nofork")
    converse(client, bytes.upper)
    stage.await_reason("socat", "peer-plain", "peer-left")
    assert stage.finish(client, b"last line\n") == b"last LINE\n"


def scene_bash(stage):
    stage.start("socat", f"TCP-LISTEN:{PORT},bind={HOST}", "PIPE", port=PORT)
    script = f"""
        exec 3<>/dev/tcp/{HOST}/{PORT}
        while read -r line; do
            echo "$line" >&3
            read -r -u 3 answer
            echo "$answer"
        done
        echo "by other programs" | cat >&3
        head -n 1 <&3"""
    shell = stage.start("bash", "-ec", script, stdin=PIPE, stdout=PIPE)
    converse(shell)
    stage.await_reason("bash", "stdio")
    assert stage.finish(shell) == b"by other programs\n"


def echo_through(stage):
    stage.run("/usr/bin/python3", PEERS / "client.py", "echo", PORT)


def echo_through_plain_peer(stage):
    echo_through(stage)
    client = stage.start("socat", "-t", 60, "-", f"TCP:{HOST}:{PORT}", stdin=PIPE, stdout=PIPE)
    converse(client)
    stage.await_reason("socat", "peer-plain")
    assert stage.finish(client, BLOB) == BLOB


def scene_node(stage):
    """The primary accepts each connection and passes it to a worker, so it keeps to the kernel."""
    stage.start("node", PEERS / "cluster.js", PORT, port=PORT)
    echo_through_plain_peer(stage)


def scene_node_alone(stage):
    stage.start("node", PEERS / "cluster.js", PORT, "alone", port=PORT)
    echo_through(stage)
    stage.await_fast("node")


def scene_java(stage):
    stage.start("java", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", PEERS / "Echo.java", PORT,
                port=PORT)
    echo_through(stage)
    stage.await_fast("java")


def scene_go(stage):
    """Go makes its own system calls, so it is a plain peer even with the library loaded."""
    stage.run("env", f"GOCACHE={stage.folder}/cache", f"GOPATH={stage.folder}/go", "go", "build",
              "-o", "echo", PEERS / "echo.go", plain=True)
    stage.start("./echo", PORT, port=PORT)
    echo_through_plain_peer(stage)


def scene_mpi(stage):
    """A job that is killed in mid-flight leaves nothing for a clean-up tool."""
    stage.run("mpicc", "-o", "ring", PEERS / "ring.c", plain=True)
    stage.run("mount", "-t", "tmpfs", "none", "/dev/shm", plain=True)
    mpirun = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, "--mca", "pml", "ob1",
              "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo", "--mca",
              "oob_tcp_if_include", "lo", "--mca", "orte_tmpdir_base", stage.folder,
              "--mca", "odls_base_sigkill_timeout", 0, "./ring")
    assert stage.run(*mpirun, 300).split()[-1] == b"right"

    for victim in range(3):
        job = stage.start(*mpirun, 1 << 30, stdout=PIPE)
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        stage.await_fast("ring")
        stage.run("sh", "-c", f"kill -9 {[*ranks, job.pid][victim]}", plain=True)
        assert job.wait(60) != 0
        wait_until(lambda: not any(Path(f"/proc/{rank}/exe").exists() for rank in ranks),
                   "the ranks to end")
    assert not list(Path("/dev/shm").iterdir())
    for table in ("/proc/sysvipc/shm", "/proc/net/unix"):
        wait_until(lambda: len(Path(table).read_text().splitlines()) == 1, f"an empty {table}")


if __name__ == "__main__":
    isolate()
    with Stage(sys.argv[2] if len(sys.argv) > 2 else None) as the_stage:
        globals()[f"scene_{sys.argv[1]}"](the_stage)
