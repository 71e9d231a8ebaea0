"""UDP and multicast on one host, by sockperf and by the feed in examples/."""

import resource
import subprocess
from dataclasses import dataclass

from rows import CLIENT_CORE, SERVER_CORE, Against, Row, Run, Sample, floor, observe, on_core
from stage import Process, Stage
from tools import PORT, number, sockperf_client


@dataclass(frozen=True)
class PingPong:
    options: str = ""
    groups: int = 0

    def __call__(self, stage: Stage) -> Sample:
        where: list[object] = ["-i", "127.0.0.1", "-p", PORT]
        if self.groups:
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            stage.run("ip", "route", "add", "224.0.0.0/4", "dev", "lo", plain=True)
            feed = "".join(f"U:224.4.{n // 250}.{n % 250 + 1}:{PORT + n}\n"
                           for n in range(self.groups))
            where = ["-f", stage.write("feed", feed), "--mc-loopback-enable"]
        options = [*where, *self.options.split()]
        with on_core(SERVER_CORE):
            stage.start("sockperf", "sr", *options, *["--force-unicast-reply"][:self.groups])
        return sockperf_client(stage, "pp", *options, seconds=3 if self.groups > 100 else 1)


@dataclass(frozen=True)
class Feed:
    """The figures are those of the last interval; `time` is the publisher's, for each send."""
    publisher: str
    subscribers: tuple[str, ...] = ("",)
    groups: int = 100
    interval: int = 1
    pinned: bool = True
    loses_nothing: bool = True  # under Shunt
    sleepers: int = 0  # among the subscribers, from the last
    own_cpu: bool = False  # the first subscriber's, in place of the machine's

    def start(self, stage: Stage, program: str, options: str, core: int,
              sleeps: bool = False) -> Process:
        return stage.start(Run.build / program, "-g", self.groups, "-t", 2 * self.interval,
                           *options.split(), stdout=subprocess.PIPE,
                           before=[*["taskset", "-c", core][:3 * self.pinned],
                                   *["env", "SHUNT_SPIN=0"][:2 * sleeps]])

    def __call__(self, stage: Stage) -> Sample:
        awake = len(self.subscribers) - self.sleepers
        subscribers = [self.start(stage, "feed-subscribe", f"-i {self.interval} {options}",
                                  SERVER_CORE, place >= awake)
                       for place, options in enumerate(self.subscribers)]
        publisher = self.start(stage, "feed-publish", self.publisher, CLIENT_CORE)
        sent, seen = observe(stage, publisher, self.interval)
        reports = [stage.finish(subscriber).decode() for subscriber in subscribers]
        if stage.prefix and self.loses_nothing:
            assert all(report.count("missed 0  out of order 0") == 2 for report in reports), reports
        if self.own_cpu:
            seen["cores"] = number("cpu NUMBER", reports[0]) / 100
        return seen | {"rate": sum(number("rate NUMBER", report) for report in reports),
                       "median": number("median NUMBER", reports[0]),
                       "other": number("median NUMBER", reports[-1]),
                       "time": number("each send NUMBER", sent)}


def groups(way: str, goal: float) -> Row:
    return Row(way, f"sockperf ping-pong over 100 groups, {way}, median", "median",
               PingPong(f"-F {way}", 100), [Against("kernel", goal=goal)], rounds=1)


def members(count: int) -> Feed:
    return Feed("-r 100000 -b 4", (f"-c {count} -k 4096",), groups=1, loses_nothing=False)


PACED = "-r 20000"

ROWS = [
    Row("pingpong", "sockperf UDP ping-pong, 64 B, median", "median", PingPong(),
        [Against("kernel, spinning", PingPong("--nonblocked"), 20), floor()]),
    groups("epoll", 40), groups("poll", 15), groups("select", 15),
    Row("thousand", "the same over 1,000 groups, epoll", "median", PingPong("-F epoll", 1000),
        [Against("Shunt, 100 groups", PingPong("-F epoll", 100), 1 / 1.3, options=())]),
    Row("rate", "the feed, 100 groups, flat out, none lost", "rate", Feed("-r 0 -b 100"),
        [Against("kernel", goal=15)], rounds=1),
    Row("members", "the publisher's cost of a send, 8 member sockets, 100,000/s", "time",
        members(8), [Against("Shunt, one member", members(1), 1 / 1.5, options=())]),
    Row("processes", "the feed, flat out to 8 processes on two cores", "rate",
        Feed("-r 0 -b 100", ("",) * 8, pinned=False, loses_nothing=False),
        [Against("kernel", goal=1)], rounds=1),
    Row("sleeper", "20,000/s to two members of which one sleeps: the other's latency", "median",
        Feed(PACED, ("", ""), sleepers=1),
        [Against("kernel", goal=1), Against("Shunt, no sleeper", Feed(PACED), options=())]),
    Row("slept", "the same: the latency of the one that sleeps", "other",
        Feed(PACED, ("", ""), sleepers=1), [Against("kernel", goal=1)]),
    Row("sparse", "a datagram every 10 ms: latency, and the subscriber's CPU", "median",
        Feed("-r 100", groups=1, interval=2, own_cpu=True), [Against("kernel", goal=0.95)],
        rounds=5, at_once=True),
]
