#include "proc/hidden.h"

#include <fcntl.h>
#include <sys/resource.h>

#include "proc/lock.h"
#include "proc/process.h"

/* A higher number would make the kernel's table, which every fork copies, larger. */
#define CEILING 4096
#define ROOM 64

int hidden_lowest = INT_MAX;
static struct list all; /* under leaf_lock */

static int copy_high(int fd)
{
    struct rlimit limit = {0};

    sys(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
    uint64_t top = min_u64(limit.rlim_cur, CEILING);
    long copy = sys(fcntl, fd, F_DUPFD_CLOEXEC, top - min_u64(ROOM, top / 2));
    if (copy < 0)
        copy = sys(fcntl, fd, F_DUPFD_CLOEXEC, top / 2);
    if (copy >= 0 && copy < hidden_lowest)
        store_relaxed(&hidden_lowest, (int)copy);
    return copy < 0 ? -1 : (int)copy;
}

bool hidden_keep(struct hidden *hidden, int fd)
{
    lock_take(&leaf_lock);
    store_relaxed(&hidden->fd, copy_high(fd));
    if (hidden->fd >= 0)
        list_append(&all, &hidden->link);
    lock_release(&leaf_lock);
    sys(close, fd);
    return hidden->fd >= 0;
}

static void forget(struct hidden *hidden)
{
    if (!link_listed(&hidden->link))
        return;
    list_remove(&all, &hidden->link);
    sys(close, exchange(&hidden->fd, -1));
}

void hidden_close(struct hidden *hidden)
{
    lock_take(&leaf_lock);
    forget(hidden);
    lock_release(&leaf_lock);
}

int hidden_release(struct hidden *hidden)
{
    lock_take(&leaf_lock);
    int fd = link_listed(&hidden->link) ? exchange(&hidden->fd, -1) : -1;
    list_remove(&all, &hidden->link);
    lock_release(&leaf_lock);
    return fd;
}

int hidden_from(unsigned first)
{
    unsigned lowest = -1U;

    if (load_relaxed(&hidden_lowest) == INT_MAX || !process_is_self())
        return -1;
    lock_take(&leaf_lock);
    list_each (struct hidden, hidden, &all, link) {
        if ((unsigned)hidden->fd >= first && (unsigned)hidden->fd < lowest)
            lowest = (unsigned)hidden->fd;
    }
    lock_release(&leaf_lock);
    return (int)lowest;
}

void hidden_make_way(int fd)
{
    if (!hidden_is(fd))
        return;
    lock_take(&leaf_lock);
    list_each (struct hidden, hidden, &all, link) {
        if (hidden->fd == fd) {
            store_relaxed(&hidden->fd, copy_high(fd));
            sys(close, fd);
        }
    }
    lock_release(&leaf_lock);
}

void hidden_after_fork(void)
{
    list_each (struct hidden, hidden, &all, link)
        if (!hidden->forked)
            forget(hidden);
    while (all.first) {
        struct hidden *hidden = container_of(all.first, struct hidden, link);
        forget(hidden);
        if (hidden->forked)
            hidden->forked();
    }
    hidden_lowest = INT_MAX;
}
