/* The process as a whole. */
#pragma once

#include <pthread.h>

#include "base/settings.h"
#include "base/sys.h"
#include "proc/audit.h"

struct process {
    int pid;
    bool sandboxed; /* the program installed a seccomp filter: make no call of our own */
    bool exiting;
    bool executing;    /* it is handing its sockets to the program that replaces it */
    bool lends_memory; /* it has called vfork(), or clone() to the same effect */
    bool cpu_limited;  /* its quota is too small to spin on */
};

extern struct process process;

/* Loads the settings, once. Constructors that run before the library's may already use sockets. */
void process_init(void);

/* False in a vfork child, which has this memory but other descriptors. */
static inline bool process_is_self(void)
{
    return process.sandboxed || sys(getpid) == process.pid;
}

/* Whether every call on a socket passes the hooks. */
static inline bool process_is_clean(void)
{
    return likely(audit_verdict() == VERDICT_CLEAN) || settings.profile == PROFILE_LATENCY;
}

/* Whether it is known to make calls that the hooks miss. */
static inline bool process_has_calls(void)
{
    return audit_verdict() == VERDICT_HAS_CALLS && settings.profile != PROFILE_LATENCY;
}

/* Whether it may yet turn out to. */
static inline bool process_awaits_verdict(void)
{
    return audit_verdict() == VERDICT_PENDING && settings.profile != PROFILE_LATENCY;
}

/* Whether the audit has ended, and not clean. */
static inline bool process_may_have_calls(void)
{
    return audit_verdict() >= VERDICT_UNKNOWN && settings.profile != PROFILE_LATENCY;
}

/* Starts a detached thread with all signals blocked. */
bool process_start_thread(void *(*run)(void *), void *argument);

/* Returns once the thread has left the process. `tid` may be 0. */
void process_await_thread(int tid);

/* Sets cpu_limited. It opens files, so it is for the rendezvous thread. */
void process_read_quota(void);

void process_after_fork(void);
