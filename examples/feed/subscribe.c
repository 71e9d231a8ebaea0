/* Joins each group with a socket of its own, waits by epoll, and reports gaps and latency at an
 * interval, with its own CPU and memory. See feed.h. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "feed.h"

#define USAGE \
    "usage: subscribe [-g GROUPS] [-c SOCKETS_A_GROUP] [-k BUFFER_KIB] [-i INTERVAL] [-t SECONDS]"

/* Latencies are counted in buckets that are each a 32nd of a power of two wide. */
#define STEPS 32

struct subscription {
    int fd;
    uint64_t expected; /* 0 until the first tick */
};

static struct {
    uint64_t received, missed, out_of_order, timed;
    uint64_t latencies[64 * STEPS];
} counts;

static void count_latency(uint64_t ns)
{
    int shift = 58 - __builtin_clzll(ns | STEPS);

    counts.latencies[(uint64_t)shift * STEPS + (ns >> shift)]++;
    counts.timed++;
}

static unsigned long long latency_at(double share)
{
    uint64_t below = 0, bucket = 0;

    while (counts.timed &&
           (double)(below += counts.latencies[bucket]) < share * (double)counts.timed)
        bucket++;
    return bucket < STEPS ? bucket : (STEPS + bucket % STEPS) << (bucket / STEPS - 1);
}

static long resident_kib(void)
{
    char sizes[128] = "", *resident;
    FILE *file = fopen("/proc/self/statm", "r");

    if (!file || !fgets(sizes, sizeof sizes, file) || !(resident = strchr(sizes, ' ')))
        err(1, "/proc/self/statm");
    fclose(file);
    return strtol(resident, NULL, 10) * getpagesize() / 1024;
}

static void report(uint64_t elapsed)
{
    static uint64_t cpu_before;
    uint64_t cpu = read_clock(CLOCK_PROCESS_CPUTIME_ID);

    printf("received %llu  rate %.0f/s  missed %llu  out of order %llu  median %llu ns  "
           "p99 %llu ns  cpu %.2f%%  resident %ld KiB\n",
           (unsigned long long)counts.received, (double)counts.received * SECOND / (double)elapsed,
           (unsigned long long)counts.missed, (unsigned long long)counts.out_of_order,
           latency_at(0.5), latency_at(0.99), 100.0 * (double)(cpu - cpu_before) / (double)elapsed,
           resident_kib());
    fflush(stdout);
    memset(&counts, 0, sizeof counts);
    cpu_before = cpu;
}

static void subscribe(struct subscription *subscription, int set, long group, int buffer)
{
    struct sockaddr_in address = group_address(group);
    struct ip_mreq request = {address.sin_addr, {htonl(INADDR_LOOPBACK)}};
    struct epoll_event event = {EPOLLIN, {.ptr = subscription}};
    int fd = subscription->fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), on = 1;

    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
        (buffer && setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof buffer) < 0) ||
        bind(fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request) < 0 ||
        epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) < 0)
        err(1, "joining %s", inet_ntoa(address.sin_addr));
}

/* Returns when the tick was sent, or 0 if there was none. */
static uint64_t take_tick(struct subscription *subscription)
{
    struct tick tick;

    if (recv(subscription->fd, &tick, sizeof tick, 0) != sizeof tick)
        return 0;
    counts.received++;
    if (tick.sequence < subscription->expected)
        counts.out_of_order++;
    else if (subscription->expected)
        counts.missed += tick.sequence - subscription->expected;
    subscription->expected = tick.sequence + 1;
    return tick.sent_at;
}

int main(int count, char **words)
{
    long groups = 100, copies = 1, buffer_kib = 0, interval = 1, seconds = 5;

    for (int flag; (flag = getopt(count, words, "g:c:k:i:t:")) != -1;) {
        if (flag == 'g')
            groups = number_in(optarg, 1, GROUPS_MOST);
        else if (flag == 'c')
            copies = number_in(optarg, 1, 100);
        else if (flag == 'k')
            buffer_kib = number_in(optarg, 1, 1 << 20);
        else if (flag == 'i')
            interval = number_in(optarg, 1, SECOND);
        else if (flag == 't')
            seconds = number_in(optarg, 1, SECOND);
        else
            errx(2, USAGE);
    }

    struct subscription *subscriptions = calloc((size_t)(groups * copies), sizeof *subscriptions);
    int set = epoll_create1(0);
    if (!subscriptions || set < 0)
        err(1, "starting");
    for (long i = 0; i < groups * copies; i++)
        subscribe(&subscriptions[i], set, i / copies, (int)buffer_kib * 1024);

    /* Each batch of events gives one sample of latency: that of its last tick. */
    uint64_t reported = read_clock(CLOCK_MONOTONIC);
    while (seconds > 0) {
        struct epoll_event events[128];
        uint64_t sent_at = 0;
        int ready = epoll_wait(set, events, 128, 100);

        if (ready < 0 && errno != EINTR)
            err(1, "waiting");
        for (int i = 0; i < ready; i++)
            sent_at = take_tick(events[i].data.ptr);
        uint64_t now = read_clock(CLOCK_MONOTONIC);
        if (sent_at)
            count_latency(now - sent_at);
        if (now - reported >= (uint64_t)interval * SECOND) {
            report(now - reported);
            reported = now;
            seconds -= interval;
        }
    }
    free(subscriptions);
    return 0;
}
