/* The data of every entry in an epoll set, socket or not. The kernel's events are told apart by
 * their data alone, so a socket can be plugged only if no other entry has the same. */
#pragma once

#include "base/base.h"

/* A zeroed one is empty. All calls are made under the set's lock. */
struct entries {
    struct entry *at; /* by descriptor */
    size_t room;
    bool incomplete; /* memory was short */
};

/* Follow a successful epoll_ctl(). */
void entries_note(struct entries *entries, int fd, uint64_t data);
void entries_forget(struct entries *entries, int fd);

/* Whether an entry may have this data. It makes no system call. */
bool entries_have(const struct entries *entries, uint64_t data);

/* Whether an entry other than that of `fd` may have this data. */
bool entries_share(struct entries *entries, int set_fd, int fd, uint64_t data);

/* A small table is kept for the next set, since some programs make one for every wait. */
void entries_clear(struct entries *entries);

/* `buckets` is a power of two. */
static inline size_t data_bucket(uint64_t data, size_t buckets)
{
    return (data * HASH_MULTIPLIER >> 32) & (buckets - 1);
}
