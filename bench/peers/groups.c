/* groups publish|follow|drain LINKS SECONDS: a feed of 100,000 datagrams a second over 100 groups,
 * which take turns on the first LINKS of 239.7.0.0/24 and 239.7.1.0/24.
 *
 * A subscriber has a socket for each group in one epoll set. `follow` waits in it; `drain` comes by
 * every 2 ms and reads what is there, so that its time is all work. Each second either prints the
 * datagrams that it got and missed, its nanoseconds of CPU, and its resident pages. */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"

#define GROUPS 100
#define RATE 100000
#define FIRST_PORT 12000

static int links;
static uint64_t seconds;

struct message {
    uint64_t number, padding[7];
};

static struct sockaddr_in group(int index)
{
    uint32_t address = 0xef070000 | (uint32_t)(index % links) << 8 | (uint32_t)index;
    return (struct sockaddr_in){AF_INET, htons(FIRST_PORT + index), {htonl(address)}, {0}};
}

/* After a stall it carries on from where it is, since a burst would be another test. */
static void publish(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    uint64_t due = clock_now(), end = due + seconds * SECOND;

    for (uint64_t sent = 0, now; due < end; sent++) {
        struct sockaddr_in to = group((int)(sent % GROUPS));
        struct message message = {sent / GROUPS + 1, {0}};

        while ((now = clock_now()) < due)
            continue;
        due = (now > due + MILLISECOND ? now : due) + SECOND / RATE;
        if (sendto(fd, &message, sizeof message, 0, (struct sockaddr *)&to, sizeof to) < 0)
            err(1, "cannot send");
    }
}

static int join(int index)
{
    struct sockaddr_in name = group(index);
    struct ip_mreq request = {.imr_multiaddr = name.sin_addr};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);

    if (bind(fd, (struct sockaddr *)&name, sizeof name) ||
        setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request))
        err(1, "cannot join");
    return fd;
}

static long resident_pages(void)
{
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");

    if (!file || !fgets(text, sizeof text, file))
        err(1, "cannot read its own size");
    fclose(file);
    return strtol(strchr(text, ' '), NULL, 10);
}

static void subscribe(int patience_ms)
{
    int set = epoll_create1(0), fds[GROUPS];
    uint64_t last[GROUPS] = {0}, got = 0, missed = 0, cpu = 0;
    struct epoll_event events[GROUPS];

    for (int i = 0; i < GROUPS; i++)
        epoll_ctl(set, EPOLL_CTL_ADD, fds[i] = join(i), &(struct epoll_event){EPOLLIN, {.fd = i}});
    for (uint64_t report = clock_now() + SECOND; seconds;) {
        int count = epoll_wait(set, events, GROUPS, patience_ms);
        for (int i = 0; i < count; i++) {
            int index = events[i].data.fd;
            struct message message;
            if (recv(fds[index], &message, sizeof message, 0) != sizeof message)
                continue;
            if (message.number <= last[index])
                errx(1, "group %d is out of order", index);
            missed += last[index] ? message.number - last[index] - 1 : 0;
            last[index] = message.number;
            got++;
        }
        if (!patience_ms && count < GROUPS / 2)
            usleep(2000);
        if (clock_coarse() >= report) {
            uint64_t used = clock_read(CLOCK_PROCESS_CPUTIME_ID);
            printf("%lu %lu %lu %ld\n", got, missed, used - cpu, resident_pages());
            got = missed = 0;
            cpu = used;
            report += SECOND;
            seconds--;
        }
    }
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "use: groups publish|follow|drain LINKS SECONDS");
    links = (int)strtol(argv[2], NULL, 10);
    seconds = strtoul(argv[3], NULL, 10);
    if (strcmp(argv[1], "publish") == 0)
        publish();
    else
        subscribe(strcmp(argv[1], "follow") == 0 ? 100 : 0);
    return 0;
}
