/* What epoll shares with poll. */
#pragma once

#include "wait/spin.h"
#include "wait/wait.h"

/* The real call. Returns its result or -errno. */
long poll_kernel(struct pollfd *fds, nfds_t count, uint64_t timeout, const sigset_t *mask);

/* The same, but it also wakes for the plan's descriptors, which it does not count. */
long poll_kernel_and_plan(struct pollfd *fds, nfds_t count, const struct sleep_plan *plan,
                          uint64_t timeout, const sigset_t *mask);

/* Whether a handler has run that would have ended the kernel's wait. */
bool poll_is_interrupted(struct spin *spin, const sigset_t *mask);
