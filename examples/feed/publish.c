/* Sends numbered ticks to each group in turn. See feed.h. */
#include <stdio.h>
#include <unistd.h>

#include "feed.h"

#define USAGE \
    "usage: publish [-g GROUPS] [-r TICKS_A_SECOND, or 0 for all it can] [-b BURST] [-t SECONDS]"

/* A sleep may run this much over, so the rest of a wait is spun. */
#define SLEEP_FROM 200000

static uint64_t wait_until(uint64_t due)
{
    uint64_t now;

    while ((now = read_clock(CLOCK_MONOTONIC)) < due)
        if (due - now > SLEEP_FROM)
            usleep((useconds_t)((due - now) / 1000));
    return now;
}

int main(int count, char **words)
{
    long groups = 100, rate = 100000, burst = 1, seconds = 5;

    for (int flag; (flag = getopt(count, words, "g:r:b:t:")) != -1;) {
        if (flag == 'g')
            groups = number_in(optarg, 1, GROUPS_MOST);
        else if (flag == 'r')
            rate = number_in(optarg, 0, SECOND);
        else if (flag == 'b')
            burst = number_in(optarg, 1, SECOND);
        else if (flag == 't')
            seconds = number_in(optarg, 1, SECOND);
        else
            errx(2, USAGE);
    }

    struct in_addr loopback = {htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &loopback, sizeof loopback) < 0)
        err(1, "choosing the loopback device");

    uint64_t start = read_clock(CLOCK_MONOTONIC), now = start, sent = 0;
    uint64_t timed = 0, in_send = 0; /* in the second half of the run */
    struct tick tick = {0};
    for (long group = 0; now < start + (uint64_t)seconds * SECOND;) {
        if (rate)
            now = wait_until(start + (uint64_t)((double)sent * SECOND / (double)rate));
        tick.sent_at = now;
        for (long i = 0; i < burst; i++, sent++) {
            struct sockaddr_in to = group_address(group);
            if (sendto(fd, &tick, sizeof tick, 0, (struct sockaddr *)&to, sizeof to) < 0)
                err(1, "sending");
            group = group + 1 < groups ? group + 1 : 0;
            tick.sequence += !group;
        }
        now = read_clock(CLOCK_MONOTONIC);
        if (now - start > (uint64_t)seconds * SECOND / 2) {
            in_send += now - tick.sent_at;
            timed += (uint64_t)burst;
        }
    }
    printf("sent %llu  rate %.0f/s  each send %.1f ns\n", (unsigned long long)sent,
           (double)sent * SECOND / (double)(now - start), (double)in_send / (double)timed);
    return 0;
}
