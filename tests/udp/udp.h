/* Numbered datagrams, and flows that are brought onto the fast path and proved so. */
#pragma once

#include "support/net.h"
#include "support/path.h"

#define PORT 7000
#define GROUP "239.1.1.1"
#define SMALL 64

/* With `port` 0 the kernel picks one. */
int udp_bound(const char *host, int port);
int udp_shared(const char *host, int port); /* with SO_REUSEADDR */
/* Routes IPv4 multicast to loopback, and adds the device v0, which leads to the namespace's v1. */
void multicast_network(void);
/* A source-specific request if `source` is not NULL. */
void membership(int fd, int option, const char *group, const char *source, const char *device);
/* Bound to the wildcard, and joined on loopback. */
int udp_member(const char *group, int port);

struct flow {
    int sender;
    struct endpoint to; /* its size is 0 if the sender is connected */
    int members[16];
    int member_count;
    uint32_t sent, taken;
};

/* Warm flows to one new socket. */
struct flow unicast_flow(const char *host);
struct flow multicast_flow(int members);

void send_numbered(int fd, const struct endpoint *to, uint32_t number, size_t size);
void expect_numbered(int fd, uint32_t number, size_t size);
void expect_nothing(int fd);

void flow_send(struct flow *flow, int count);
/* Every member receives all that has been sent, and then has nothing. */
void flow_drain(struct flow *flow);
/* Sends and drains until a datagram has taken the fast path, if one is expected. */
void flow_warm(struct flow *flow);
/* Leaves `count` datagrams unread, all on the fast path. */
void flow_leave_unread(struct flow *flow, int count);

uint64_t fast_sent(int fd);
uint64_t fast_received(int fd);

/* Repeats its body until `count` of the datagrams that `fd` receives in one round are fast. Now and
 * then one rightly takes the kernel. */
#define UNTIL_FAST(fd, count)                                                               \
    for (uint64_t began_ = clock_now(), before_ = fast_received(fd), again_ = true; again_; \
         again_ = try_again(fast_received(fd) - before_, count, began_),                    \
                  before_ = fast_received(fd))
bool try_again(uint64_t fast, uint64_t wanted, uint64_t began);

/* The case's own program, without Shunt. Datagram `number` and those after it must reach `fd`. */
[[noreturn]] void exec_plain_reader(int fd, uint32_t number, uint32_t count);
