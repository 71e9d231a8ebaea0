"""TCP on one host, by the usual benchmark tools."""

from rows import Against, Row, Sample, Workload, floor
from stage import Stage
from tools import Iperf3, Sockperf, Ucx

LATENCY = ("--profile", "latency")
PINGPONG, SPINNING = Sockperf("pp"), Sockperf("pp", "--nonblocked")


def watched(stage: Stage) -> Sample:
    stage.start(stage.prefix[0], "stat", "--interval", "0.1", plain=True)
    return Workload("")(stage)


ROWS = [
    Row("pingpong", "sockperf ping-pong, 64 B, median", "median", PINGPONG,
        [Against("kernel, blocking"), Against("kernel, spinning", SPINNING, 4),
         Against("UCX tag_lat", Ucx("tag_lat", 3_000_000), 1), floor(goal=1 / 1.4)],
        rounds=2),
    Row("tail", "the same, 99.9th percentile", "tail", PINGPONG,
        [Against("the spinning kernel's median", SPINNING, 1, "median")]),
    Row("latency-profile", "sockperf ping-pong, median, `--profile latency`", "median", PINGPONG,
        [floor(goal=1 / 2)], LATENCY, rounds=2),
    # sockperf takes at most 1,023 connections on a port.
    Row("epoll", "ping-pong by epoll, 10,000 idle connections in each set", "median",
        Workload("wait=epoll idle=10000"),
        [Against("Shunt, none idle", Workload("wait=epoll"), 1 / 1.3, options=()),
         Against("kernel")]),
    Row("watched", "ping-pong while `shunt stat` reads it ten times a second", "median", watched,
        [Against("Shunt, unwatched", Workload(""), 0.95, options=())], rounds=5),
    Row("throughput", "sockperf throughput, 64 B", "rate", Sockperf("tp"),
        [Against("kernel"), Against("UCX tag_bw", Ucx("tag_bw", 12_000_000), 1.5),
         floor("test=stream")], rounds=2),
    Row("bulk", "iperf3, 128 KiB writes", "bits", Iperf3(131072),
        [Against("kernel", goal=4), floor("test=stream size=131072", 0.6)]),
    Row("small-writes", "iperf3, 512 B writes, `--profile latency`", "bits", Iperf3(512),
        [Against("kernel", goal=5), floor("test=stream size=512")], LATENCY),
]
