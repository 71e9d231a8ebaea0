/* The differential tester runs one random sequence of calls in two worlds, the kernel's and
 * Shunt's, and compares each result. A world is a few actors: processes that make whatever call
 * the driver puts in their mailbox. Descriptor numbers must agree too, so ops name them directly.
 *
 * The kernel's world goes first and never blocks. Its result tells the driver whether Shunt's may
 * be asked to block, so the driver needs no model of TCP. */
#pragma once

#include <errno.h>
#include <net/if.h>
#include <semaphore.h>
#include <sys/types.h>

#include "base/base.h"

enum {
    ACTORS = 4,
    FDS = 64, /* ops use descriptors below this; those of the tester itself lie above */
    FD_MAILBOXES = 100,
    FD_TEXT,    /* a file of random bytes, from which all sends take theirs */
    FD_PASS_IN, /* a Unix socket pair that the actors of one world share */
    FD_PASS_OUT,
    TEXT_SIZE = 8 << 20,
    EVENTS = 2 * FDS,
};

/* clang-format off */
#define CALLS(X)                                                                                   \
    X(WRITE) X(SEND) X(SENDTO) X(WRITEV) X(SENDMSG) X(SENDMMSG) X(SENDFILE) X(SEND_MORE)           \
    X(SEND_CORKED) X(SEND_SYSCALL) X(SEND_SPLICE) X(SEND_STDIO) X(SEND_ALL)                        \
    X(READ) X(RECV) X(RECVFROM) X(READV) X(RECVMSG) X(RECVMMSG) X(RECV_SYSCALL) X(RECV_SPLICE)     \
    X(RECV_ALL)                                                                                    \
    X(POLL) X(PPOLL) X(SELECT) X(PSELECT) X(EPOLL_WAIT) X(EPOLL_PWAIT) X(EPOLL_CTL)                \
    X(LISTEN) X(CONNECT) X(ACCEPT) X(UNIX_PAIR) X(EPOLL_CREATE) X(PROMOTE) X(SHUTDOWN)             \
    X(FIONREAD) X(NONBLOCK) X(GET_OPTION) X(SET_OPTION) X(LINGER)                                  \
    X(DUP) X(DUP_ONTO) X(CLOSE) X(PASS) X(TAKE)                                                    \
    X(FORK) X(SPAWN) X(EXEC) X(EXIT)
/* clang-format on */

enum call {
#define X(name) CALL_##name,
    CALLS(X)
#undef X
};

enum {
    EXIT_BY_EXIT,
    EXIT_AT_ONCE,
    EXIT_KILLED
};
enum {
    WAIT_BLOCKING,
    WAIT_POLL,
    WAIT_EDGE,
    WAIT_KINDS
};

struct op {
    enum call call;
    int actor, fd;
    int end;         /* which socket that is, for the reader of a trace: 2n and 2n + 1 are peers */
    int other;       /* a second descriptor, an actor, a port, or an option's name */
    int how;         /* which variant of the call, or an option's level */
    uint32_t flags;  /* MSG_ flags, events, or an option's value */
    uint32_t size;   /* in bytes */
    uint32_t random; /* decides where the text starts and how it is split */
    uint64_t fds;    /* a bit for each descriptor to wait for */
    int timeout_ms;
    bool in_thread;
    bool never_block; /* give WOULD_BLOCK instead */
};

#define WOULD_BLOCK (-2)

/* An epoll entry's data says whether it is edge-triggered. */
#define KEY_EDGE 1

struct event {
    uint32_t key, events;
};

struct result {
    long value;
    int error; /* errno, also after success */
    int sigpipes;
    uint64_t detail; /* whatever else the call gives: a hash of the bytes, lengths and flags */
    uint32_t event_count;
    struct event events[EVENTS]; /* in order of key */

    /* The rest is not compared. */
    int port;
    uint64_t fast_bytes; /* that this socket has received */
};

struct mailbox {
    sem_t posted, done;
    pid_t pid;
    struct op op;
    struct result result;
};

/* The actor's side. Each returns the call's value. */
long transfer_send(const struct op *op);
long transfer_receive(const struct op *op, struct result *result);
long waits_call(const struct op *op, struct result *result);
long sockets_call(const struct op *op, struct result *result);
extern const char *text;

/* Whether TCP takes the wire path: see ../wire-tcp/detour.sh. Three things then depend on timing,
 * and are left out: Nagle's rule, the moment after a process ends, and sets shared by fork. */
static inline bool is_on_detour(void)
{
    int saved = errno;
    bool found = if_nametoindex("out");

    errno = saved;
    return found;
}
