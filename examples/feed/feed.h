/* A market-data feed in plain socket code: what its publisher and its subscriber share.
 *
 *     cc -O2 publish.c -o publish && cc -O2 subscribe.c -o subscribe
 *     unshare -rn sh -c 'ip link set lo up
 *         shunt run -- ./subscribe -t 6 & shunt run -- ./publish -t 5; wait'
 *
 * Leave out `shunt run --` to see the kernel's figures. Both use the loopback device only. */
#pragma once

#include <arpa/inet.h>
#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define SECOND 1000000000
#define GROUPS_MOST 10000
#define FIRST_GROUP 0xef640001 /* 239.100.0.1 */
#define FIRST_PORT 20000

struct tick {
    uint64_t sequence; /* within its group */
    uint64_t sent_at;
    char quote[48];
};

static inline uint64_t read_clock(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

static inline struct sockaddr_in group_address(long group)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)(FIRST_PORT + group)),
                                .sin_addr = {htonl((uint32_t)(FIRST_GROUP + group))}};
}

static inline long number_in(const char *text, long least, long most)
{
    char *end;
    long number = strtol(text, &end, 10);

    if (end == text || *end || number < least || number > most)
        errx(2, "%s is not a number from %ld to %ld", text, least, most);
    return number;
}
