#include "wait/entries.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <string.h>

#include "base/pool.h"
#include "proc/process.h"

#define FIRST_ROOM 1024

/* The array is also a hash table of itself. A link is a descriptor plus one, or 0. */
struct entry {
    uint64_t data;
    uint32_t next;  /* in this entry's bucket */
    uint32_t first; /* in the bucket that has this entry's number */
};

static uint32_t *bucket_of(const struct entries *entries, uint64_t data)
{
    return &entries->at[data_bucket(data, entries->room)].first;
}

static void insert(struct entries *entries, uint32_t fd, uint64_t data)
{
    uint32_t *first = bucket_of(entries, data);

    entries->at[fd].data = data;
    entries->at[fd].next = *first;
    *first = fd + 1;
}

static bool grow(struct entries *entries, size_t fd)
{
    struct entries old = *entries, grown = {.room = FIRST_ROOM, .incomplete = old.incomplete};

    while (grown.room <= fd)
        grown.room *= 2;
    if (process.sandboxed || !(grown.at = pages_get(grown.room * sizeof *grown.at)))
        return false;
    for (size_t i = 0; i < old.room; i++)
        for (uint32_t link = old.at[i].first; link; link = old.at[link - 1].next)
            insert(&grown, link - 1, old.at[link - 1].data);
    *entries = grown;
    if (old.at)
        pages_put(old.at, old.room * sizeof *old.at);
    return true;
}

void entries_forget(struct entries *entries, int fd)
{
    if ((size_t)fd >= entries->room)
        return;

    uint32_t *link = bucket_of(entries, entries->at[fd].data);
    while (*link && *link != (uint32_t)fd + 1)
        link = &entries->at[*link - 1].next;
    if (*link)
        *link = entries->at[fd].next;
}

void entries_note(struct entries *entries, int fd, uint64_t data)
{
    entries_forget(entries, fd);
    if ((size_t)fd < entries->room || grow(entries, (size_t)fd))
        insert(entries, (uint32_t)fd, data);
    else
        entries->incomplete = true;
}

bool entries_have(const struct entries *entries, uint64_t data)
{
    uint32_t link = entries->room ? *bucket_of(entries, data) : 0;

    while (link && entries->at[link - 1].data != data)
        link = entries->at[link - 1].next;
    return link || entries->incomplete;
}

/* A file that is not in our table leaves the set unseen when it is closed, and its number may
 * have been used again. */
static bool has_left(int set_fd, int fd)
{
    struct kcmp_epoll_slot slot = {.efd = (uint32_t)set_fd, .tfd = (uint32_t)fd};
    long tid = sys(gettid);

    return sys(fcntl, fd, F_GETFD) < 0 ||
           sys(kcmp, tid, tid, KCMP_EPOLL_TFD, set_fd, &slot) == -ENOENT;
}

bool entries_share(struct entries *entries, int set_fd, int fd, uint64_t data)
{
    for (uint32_t link = entries->room ? *bucket_of(entries, data) : 0; link;) {
        int other = (int)link - 1;

        link = entries->at[other].next;
        if (other == fd || entries->at[other].data != data)
            continue;
        if (!has_left(set_fd, other))
            return true;
        entries_forget(entries, other);
    }
    return entries->incomplete;
}

void entries_clear(struct entries *entries)
{
    if (entries->room > FIRST_ROOM && !process.sandboxed) {
        pages_put(entries->at, entries->room * sizeof *entries->at);
        *entries = (struct entries){0};
    } else if (entries->room) {
        memset(entries->at, 0, entries->room * sizeof *entries->at);
    }
    entries->incomplete = false;
}
