#include "sock/table.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/reason.h"
#include "proc/process.h"
#include "sock/sock.h"

struct lock table_lock;
struct file *table_first[TABLE_LEAF];
struct file **table_leaves[TABLE_LEAF] = {table_first};
int table_end;

static struct file **slot_of(int fd)
{
    return &table_leaves[fd / TABLE_LEAF][fd % TABLE_LEAF];
}

bool table_put(int fd, struct file *file)
{
    if (fd >= TABLE_SIZE)
        return false;
    if (!table_leaves[fd / TABLE_LEAF])
        store_release(&table_leaves[fd / TABLE_LEAF], pages_get(sizeof table_first));
    if (!table_leaves[fd / TABLE_LEAF])
        return false;
    file->descriptors++;
    store_release(slot_of(fd), file);
    if (fd >= table_end)
        table_end = fd + 1;
    return true;
}

int table_descriptor_of(const struct file *file)
{
    for (int fd = 0; fd < table_end; fd++)
        if (table_get(fd) == file)
            return fd;
    return -1;
}

static void remove_entry(int fd, bool open)
{
    lock_take(&table_lock);
    struct file *file = table_get(fd);
    if (file) {
        store_release(slot_of(fd), NULL);
        file->descriptors--;
        file->ops->closed(file, fd, open);
    }
    lock_release(&table_lock);
}

static void close_entry(int fd)
{
    struct file *file = table_get(fd);

    if (file) {
        file->ops->before_close(file, fd);
        remove_entry(fd, true);
    }
}

/* A child made unseen can harm only promoted sockets, and no clean process makes one. */
bool table_is_ours(void)
{
    return (!process.lends_memory && (!load_relaxed(&sock_promoted_count) || process_is_clean())) ||
           process_is_self();
}

/* A vfork child closes its own descriptors, not those that the table describes. */
void table_close(int fd)
{
    if (table_get(fd) && table_is_ours())
        close_entry(fd);
}

void table_close_range(unsigned first, unsigned last)
{
    if (first >= (unsigned)table_end || !process_is_self())
        return;
    for (unsigned fd = first; fd <= last && fd < (unsigned)table_end; fd++)
        close_entry((int)fd);
}

void table_forget(int fd)
{
    if (unlikely(table_get(fd)) && process_is_self())
        remove_entry(fd, false);
}

void table_dup(int fd, int copy)
{
    if (!table_get(fd) && !table_get(copy))
        return;
    /* A vfork child is about to exec, and must not find our socket under its new descriptor. */
    if (!process_is_self()) {
        table_hand_over(fd, REASON_HANDED);
        return;
    }

    table_forget(copy);
    lock_take(&table_lock);
    struct file *file = table_get(fd);
    bool entered = file && table_put(copy, file);
    lock_release(&table_lock);
    if (!entered)
        table_hand_over(fd, REASON_RESOURCES);
    else if (copy <= STDERR_FILENO)
        table_hand_over(fd, REASON_STDIO);
}

void table_hand_over(int fd, int cause)
{
    struct file *file = table_get(fd);

    if (file)
        file->ops->hand_over(file, fd, cause);
}

void table_hand_over_all(bool all)
{
    for (int fd = 0; fd < table_end; fd++)
        if (table_get(fd) && (all || sys(fcntl, fd, F_GETFD) == 0))
            table_hand_over(fd, REASON_INHERITED);
}
