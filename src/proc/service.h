/* The service thread does what cannot wait for the program's next call: write-back and retreat. It
 * shares the program's descriptor table and owns no descriptor. It starts at first need together
 * with the rendezvous thread, blocks all signals, and ends when no socket needs it. */
#pragma once

#include "base/clock.h"
#include "base/sys.h"

#define SERVICE_TICK (20 * MILLISECOND)
#define SERVICE_SWEEP SECOND

/* A page that peers map read-only. It is new each time the service thread starts. */
struct life {
    uint32_t owner; /* a robust futex: the kernel marks it before it closes the process's sockets */
    uint32_t clean; /* the process has no writer that the hooks miss */
    OWN_LINE uint32_t wake;
};

static inline bool life_ended(const struct life *life)
{
    return load_acquire(&life->owner) & FUTEX_OWNER_DIED;
}

/* Asks that process for a tick. The request can be missed: repeat it while waiting. */
static inline void life_poke(const struct life *life)
{
    futex_wake(&life->wake);
}

enum service_need {
    SERVICE_UNNEEDED,
    SERVICE_SWEEPS, /* once a second is enough */
    SERVICE_TICKS,
};

struct service_client {
    /* A tick visits the sockets that asked for one, a sweep all of them. */
    enum service_need (*tick)(uint64_t now, bool sweep);
    /* Moves every socket to the kernel. */
    void (*retreat)(bool for_good);
};

/* Starts the threads unless they run. It fails in a signal handler, a vfork child or a sandbox,
 * and when resources are short. `fd` is any open descriptor. The caller holds no lock. */
bool service_start(const struct service_client *client, int fd);

/* False once a quiesce has begun. Checked under the lock that its retreat takes. */
bool service_is_running(void);

/* Asks for a tick, or a sweep, at once. Both are safe anywhere. */
void service_wake(void);
void service_sweep(void);

/* Has the thread run `chore` now, with no lock, and from then on at each of its turns and once more
 * before it ends. A chore returns the time by which it wants the next turn, or FOREVER. */
void service_chore(uint64_t (*chore)(uint64_t now));

/* How many sockets are frozen or on rdma, and so would fail a call that the hooks miss. */
extern uint32_t service_frozen_count;

/* The audit's verdict has just become worse: waits a bounded time for those to retreat. */
void service_await_thaw(void);

/* Retreats every socket and waits until the library's threads are gone: they would break unshare()
 * and setns(), keep privileges, outlive the program's threads or trip a seccomp filter. */
void service_quiesce(bool for_good);

/* Has the kernel mark one more word as it does the life page's, when the running thread ends. */
void service_mark_at_death(uint32_t *word);

/* The life page's descriptor, in the rendezvous thread's table. */
int service_life_fd(void);

void service_after_fork(void);
