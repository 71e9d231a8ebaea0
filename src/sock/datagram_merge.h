/* Which datagram is next: the paths' and the real socket's, merged by their time of arrival. All is
 * under the receiving lock. */
#pragma once

#include "sock/datagram.h"

/* Senders that no path knows get their turn after a run of datagrams and empty looks, which doubles
 * each time that the kernel has nothing. */
#define RUN_LEAST 32
#define RUN_DOUBLINGS 9
#define RUN_OF_A_DATAGRAM 32

/* After so many empty answers, a loop that drains the socket is spared the next ones. */
#define FRUITLESS_ENOUGH 16

/* What is next. `flow` is NULL unless a path has a datagram. */
struct next {
    struct datagram_flow *flow;
    struct datagram datagram;
    bool coming;
};

enum step {
    STEP_PATH,
    STEP_KERNEL,
    STEP_EMPTY,
    STEP_AGAIN,
    STEP_DONE,   /* io->result is set */
    STEP_CLOSED, /* the same, and the socket is gone */
};

static ALWAYS_INLINE bool is_only_local(const struct datagrams *datagrams)
{
    return datagrams->flows[0]->path == &local_datagram_path && !datagrams->flows[1];
}

/* Asks the paths. Returns whether one says that a datagram has gone, or may go, to the kernel. */
bool datagram_look(struct sock *sock, struct next *next);

/* Asks the kernel too, where that could matter; with `thorough`, "empty" is the kernel's word as
 * well. STEP_DONE means that `*error` is the socket's. */
enum step datagram_choose(struct sock *sock, int fd, bool thorough, struct next *next, long *error);
