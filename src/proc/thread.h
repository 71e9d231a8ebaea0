/* What the library keeps for each of the program's threads. */
#pragma once

#include "control/stats.h"

/* A thread holds at most one biased lock of each kind, and takes them in this order. */
enum hold {
    HOLD_SET,
    HOLD_RECEIVE,
    HOLD_SEND,
    HOLD_KINDS,
};

/* The part that other threads and `shunt stat` read. It is made at first need, from a pool. */
struct thread {
    OWN_LINE struct stats_thread stats;
    const void *holding[HOLD_KINDS];
    const void *spinning_on; /* a socket that it is about to sleep on */
    bool polling;            /* it is inside poll() or select(), where sockets could be frozen */
    char *buffer;            /* THREAD_BUFFER_SIZE bytes, once thread_buffer() has run */
    void *pool_link;
};

/* See debt.h. */
struct debt {
    void (*settle)(void *object, uint32_t serial);
    void *object;
    uint32_t serial; /* the object's, which may have been freed since */
};

struct debts {
    struct debt *all;
    uint32_t count, room;
    uint32_t unrecorded; /* for lack of memory */
    struct debt first[4];
};

struct thread_self {
    struct thread *record;
    uint32_t locks;        /* plain locks held */
    uint32_t signals;      /* handlers run */
    uint64_t deferred;     /* signals held back until the last lock is released, a bit each */
    int last_signal;       /* the handler that ran last */
    uint32_t kernel_calls; /* calls that may have made a descriptor ready in the kernel */
    uint32_t fast_reads;   /* receives that a fast path served */
    const char *handler_frame;
    bool peer_on_core; /* a path has just seen so, and the next spin takes note */
    bool is_library;   /* one of our own threads */
    struct debts debts;
};

extern thread_local struct thread_self self;

/* The record of every thread that has none of its own. No lock is ever biased to it. */
extern struct thread thread_nobody;

struct thread *thread_enrol(void);

/* Without memory this is still thread_nobody. */
static inline struct thread *thread_record(void)
{
    return likely(self.record != &thread_nobody) ? self.record : thread_enrol();
}

#define THREAD_BUFFER_SIZE ((size_t)64 * 1024)

/* Scratch space, or NULL. A signal handler must leave it alone. */
char *thread_buffer(void);

/* Whether another thread spins on `object`. */
bool thread_spins_on(const void *object);

/* The main thread has called pthread_exit(). */
void thread_main_left(void);

void thread_after_fork(void);
