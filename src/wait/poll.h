/* What epoll shares with poll. */
#pragma once

#include "wait/spin.h"
#include "wait/wait.h"

/* Around a real call, for a timeout that has to be left with the time that remains. */
static inline uint64_t timeout_start(uint64_t timeout)
{
    return timeout && timeout != FOREVER ? clock_now() : 0;
}

static inline long timeout_spend(uint64_t *timeout, uint64_t start, long result)
{
    if (start)
        *timeout = result ? clock_left(*timeout, clock_now() - start) : 0;
    return result;
}

#define OUTPUT_EVENTS (POLLOUT | POLLWRNORM | POLLWRBAND)

static inline bool sleep_plan_needs_poll(const struct sleep_plan *plan)
{
    return plan->fd_count || plan->nap || plan->own_output;
}

/* The real call. Returns its result or -errno. */
long poll_kernel(struct pollfd *fds, nfds_t count, uint64_t timeout, const sigset_t *mask);

/* The same, but it follows the plan, whose descriptors it does not count. */
long poll_kernel_and_plan(struct pollfd *fds, nfds_t count, const struct sleep_plan *plan,
                          uint64_t timeout, const sigset_t *mask);

/* Whether a handler has run that would have ended the kernel's wait. */
bool poll_is_interrupted(struct spin *spin, const sigset_t *mask);
