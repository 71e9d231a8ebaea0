#include "wait/spent.h"

struct spent {
    struct link link;
    int fd;
    uint64_t data;
};

/* Under table_lock. */
static struct pool pool = POOL_OF(struct spent);

void spent_add(struct set *set, const struct watch *watch)
{
    struct spent *spent = pool_get(&pool);

    if (!spent)
        return;
    *spent = (struct spent){.fd = watch->watcher.fd, .data = watch->data};
    list_append(&set->spent, &spent->link);
}

static void drop(struct set *set, struct spent *spent)
{
    list_remove(&set->spent, &spent->link);
    pool_put(&pool, spent);
}

void spent_clear(struct set *set)
{
    while (set->spent.first)
        drop(set, container_of(set->spent.first, struct spent, link));
}

static struct set *set_with_any(int set_fd)
{
    struct file *file = table_get(set_fd);
    struct set *set = file && file->kind == FILE_SET ? set_of(file) : NULL;

    return set && load_relaxed(&set->spent.first) ? set : NULL;
}

bool spent_forget(int set_fd, int fd, const struct epoll_event *event)
{
    bool found = false;

    if (likely(!set_with_any(set_fd)))
        return false;
    lock_take(&table_lock);
    struct set *set = set_with_any(set_fd);
    if (set)
        list_each (struct spent, spent, &set->spent, link)
            if (spent->fd == fd || (event && spent->data == event->data.u64)) {
                drop(set, spent);
                found = true;
            }
    lock_release(&table_lock);
    return found;
}

/* Such an entry asks for no event, so any other is from one that has been armed again. */
long spent_hide(int set_fd, struct epoll_event *events, long count)
{
    long kept = 0;

    for (long i = 0; i < count; i++)
        if ((events[i].events & ~(EPOLLERR | EPOLLHUP)) || !spent_forget(set_fd, -1, &events[i]))
            events[kept++] = events[i];
    return kept;
}
