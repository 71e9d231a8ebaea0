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

/* Starts a detached thread with all signals blocked. */
bool process_start_thread(void *(*run)(void *), void *argument);

/* Returns once the thread has left the process. `tid` may be 0. */
void process_await_thread(int tid);

void process_after_fork(void);
