/* The program's signal handlers run inside a wrapper, which lets a spin notice them and holds them
 * back while a lock is held. */
#pragma once

#include <signal.h>

#include "proc/thread.h"

/* sigaction() as the program sees it. */
int signal_action(int number, const struct sigaction *action, struct sigaction *old);

/* Follows a call like signal(), which reaches libc's sigaction() unseen: wraps the new handler,
 * and returns `old` as the program knows it. */
sighandler_t signal_adopt(int number, sighandler_t old);

/* Whether the kernel would restart a call after the handler that ran last. */
bool signal_restarts(void);

bool signal_in_handler(void);
bool signal_holds_lock(void);

void signal_deliver_deferred(void);

static ALWAYS_INLINE void signal_release(void)
{
    compiler_fence();
    if (unlikely(load_relaxed(&self.deferred)))
        signal_deliver_deferred();
}
