/* shunt-workload AXIS=VALUE...: one measurement, printed as a line of JSON.
 *
 * It is an ordinary socket program, which its callers run with and without Shunt. So it is apart
 * from `shunt`, whose own system calls would fail the audit. The ends warm up and then measure for
 * the same time, each by its own timer, so that the loops only count. */
#pragma once

#include <err.h>
#include <sys/types.h>

#include "base/base.h"
#include "base/clock.h"

enum test {
    TEST_PINGPONG,
    TEST_STREAM,
    TEST_CONNECT,
    TEST_FILE,
    TEST_PIPE
};
enum protocol {
    PROTOCOL_TCP,
    PROTOCOL_UDP,
    PROTOCOL_UNIX,
    PROTOCOL_RING
};
enum wait {
    WAIT_BLOCK,
    WAIT_SPIN,
    WAIT_POLL,
    WAIT_SELECT,
    WAIT_EPOLL,
    WAIT_EDGE
};
enum send {
    SEND_SEND,
    SEND_WRITEV,
    SEND_MMSG,
    SEND_SENDFILE,
    SEND_SPLICE
};
enum role {
    ROLE_BOTH,
    ROLE_SERVER,
    ROLE_CLIENT
};
enum pin {
    PIN_APART,
    PIN_TOGETHER,
    PIN_NONE
};

/* The table in axes.c says what each means. */
struct axes {
    uint64_t test, protocol, wait, send, role, pin;
    uint64_t size, read, connections, idle, threads, gap, warm, time, port;
    const char *address;
};

extern struct axes axes;
void axes_read(int count, char **words);

/* The result of a call that must succeed. */
#define NEED(call)               \
    ({                           \
        auto result_ = (call);   \
        if (result_ < 0)         \
            err(1, "%s", #call); \
        result_;                 \
    })

void *zeroed(size_t size);

/* One end of a connection, in the middle of sending or of receiving a message. */
struct link {
    int fd;
    bool sending, wants_room;
    size_t left;
    uint64_t began;
};

struct ends {
    bool is_client;
    int control, listener;
    struct link *links; /* the busy ones, then the idle */
};

/* For the role `both` it forks, and returns in each process. */
struct ends ends_open(void);
int ends_connect(void);

/* Round trips in nanoseconds, in buckets less than 1% wide. */
#define BUCKET_BITS 7
#define BUCKETS (40 << BUCKET_BITS)

struct worker {
    OWN_LINE uint64_t received; /* bytes */
    const struct ends *ends;
    struct link *links, *idle;
    size_t count, idle_count;
    char *out, *in;
    int file, pipe[2], epoll;
    size_t piped;
    uint64_t trips[BUCKETS];
};

enum phase {
    PHASE_WARMING,
    PHASE_MEASURING,
    PHASE_OVER
};
extern enum phase phase;

void worker_prepare(struct worker *worker);
[[noreturn]] void worker_run(struct worker *worker);
/* The round trip that this part of all were shorter than. */
double trips_quantile(const uint64_t *trips, double part);

/* The floor: a bare ring each way, with no socket semantics. Both calls spin until they can move
 * something. */
void ring_open(void);
size_t ring_send(bool is_client, const char *from, size_t size);
size_t ring_receive(bool is_client, char *to, size_t size);
