/* One-shot entries that fired on a path, in a set that has since become opaque. The real set cannot
 * disable an entry, and would report its hang-up, so they are remembered to hide that. */
#pragma once

#include "wait/set.h"

/* Both under table_lock. */
void spent_add(struct set *set, const struct watch *watch);
void spent_clear(struct set *set);

/* Drops those with this descriptor or, given `event`, its data. Returns whether there were any. */
bool spent_forget(int set_fd, int fd, const struct epoll_event *event);

/* Takes their hang-ups out of `events`, and returns how many events remain. */
long spent_hide(int set_fd, struct epoll_event *events, long count);
