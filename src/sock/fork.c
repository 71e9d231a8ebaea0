/* fork. Each file gets a share: a record, in memory that stays common to parent and child, that
 * counts the processes which go on to use it. A socket is promoted only while it has one user, so a
 * child that leaves it alone, or a parent that closes it, costs it nothing. The child takes over
 * its copies one by one, as it touches them. */
#include <sys/mman.h>

#include "path/path.h"
#include "proc/process.h"
#include "sock/table.h"

/* The shares made for one fork. */
struct share_block {
    struct share *shares;
    size_t size;
    size_t files; /* of this process, that point into it */
    void *pool_link;
};

static struct pool blocks = POOL_OF(struct share_block);

static struct share_block *block_make(size_t count)
{
    struct share_block *block = heap_get(&blocks);
    if (!block)
        return NULL;

    block->size = count * sizeof(struct share);
    long shares =
        sys(mmap, NULL, block->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shares < 0) {
        heap_put(&blocks, block);
        return NULL;
    }
    block->shares = (struct share *)shares;
    return block;
}

void share_join(struct file *file)
{
    if (file->share && !file->counted)
        fetch_add(&file->share->users, 1);
    file->counted = true;
}

void share_leave(struct file *file)
{
    struct share_block *block = file->share_block;

    if (!block)
        return;
    if (file->counted)
        fetch_sub(&file->share->users, 1);
    if (!--block->files && !process.sandboxed) {
        sys(munmap, block->shares, block->size);
        heap_put(&blocks, block);
    }
}

void share_own(struct file *file)
{
    if (file->share) {
        file->share->wake_tid = stats.wake_tid;
        store_fenced(&file->share->pid, process.pid);
    }
}

void share_disown(struct file *file)
{
    if (file->share)
        compare_swap(&file->share->pid, process.pid, 0);
}

/* The owner notices within a sweep even if we may not signal it. If it is stopped we go on, and it
 * finds the second user before it sends again. */
void share_await_owner(const struct share *share)
{
    int pid = share ? load_acquire(&share->pid) : 0;
    if (!pid || pid == process.pid || process.sandboxed)
        return;

    uint64_t deadline = clock_now() + RETREAT_WAIT;
    bool alive = sys(tgkill, pid, share->wake_tid, RENDEZVOUS_SIGNAL) != -ESRCH;
    while (alive && load_acquire(&share->pid) == pid && clock_now() < deadline) {
        sys_sleep(50 * MICROSECOND);
        alive = sys(tgkill, pid, share->wake_tid, 0) != -ESRCH;
    }
}

static size_t count_unshared(void)
{
    size_t count = 0;

    for (int fd = 0; fd < table_end; fd++)
        count += table_get(fd) && !table_get(fd)->share;
    return count;
}

void share_before_fork(void)
{
    lock_take(&table_lock);
    if (table_end)
        audit_before_fork();
    size_t count = process.sandboxed ? 0 : count_unshared();
    struct share_block *block = count ? block_make(count) : NULL;

    if (count && !block) {
        lock_release(&table_lock);
        table_hand_over_all(true);
        lock_take(&table_lock);
    }
    for (int fd = 0; fd < table_end; fd++) {
        struct file *file = table_get(fd);
        if (!file || file->epoch != stats.generation)
            continue;

        bool first = block && !file->share;
        if (first) {
            file->share = &block->shares[block->files++];
            file->share_block = block;
            file->counted = false;
        }
        if (file->ops->before_fork(file))
            share_join(file);
        else if (first)
            file->epoch = 0;
    }
    rdma_before_fork();
    lock_take(&leaf_lock);
}

void share_after_fork(bool in_child)
{
    if (in_child)
        process_after_fork();
    rdma_after_fork();
    lock_release(&leaf_lock);
    lock_release(&table_lock);
}

static void in_parent(void)
{
    share_after_fork(false);
}

static void in_child(void)
{
    share_after_fork(true);
}

__attribute__((constructor)) void share_watch_forks(void)
{
    static bool watching;

    if (unlikely(!load_relaxed(&watching)) && !exchange(&watching, true))
        pthread_atfork(share_before_fork, in_parent, in_child);
}
