#include "proc/lock.h"

#include <linux/membarrier.h>
#include <sys/single_threaded.h>

#include "base/sys.h"

#define SPINS_BEFORE_SLEEP 100
#define STREAK_FOR_BIAS 64u
#define MOST_REVOKED 8

enum {
    UNLOCKED,
    LOCKED,
    CONTENDED,
};

struct lock leaf_lock;

static bool bias_enabled;

void lock_take(struct lock *lock)
{
    self.locks++;
    compiler_fence();
    if (__libc_single_threaded && lock->state == UNLOCKED) {
        lock->state = LOCKED;
        compiler_fence();
        return;
    }
    for (int i = 0; i < SPINS_BEFORE_SLEEP; i++) {
        if (load_relaxed(&lock->state) == UNLOCKED && compare_swap(&lock->state, UNLOCKED, LOCKED))
            return;
        cpu_relax();
    }
    while (exchange(&lock->state, CONTENDED) != UNLOCKED)
        sys(futex, &lock->state, FUTEX_WAIT_PRIVATE, CONTENDED);
}

void lock_release(struct lock *lock)
{
    if (__libc_single_threaded)
        store_release(&lock->state, UNLOCKED);
    else if (exchange(&lock->state, UNLOCKED) == CONTENDED)
        sys(futex, &lock->state, FUTEX_WAKE_PRIVATE, 1);
    self.locks--;
    signal_release();
}

void *heap_get(struct pool *pool)
{
    lock_take(&leaf_lock);
    void *object = pool_get(pool);
    lock_release(&leaf_lock);
    return object ? memset(object, 0, pool->object_size) : NULL;
}

void heap_put(struct pool *pool, void *object)
{
    lock_take(&leaf_lock);
    pool_put(pool, object);
    lock_release(&leaf_lock);
}

/* Clear the bias before looking at its owner. biased_try() does the reverse, and the membarrier
 * stands in for its fence. */
static void revoke_bias(struct biased *lock, struct thread *owner, enum hold kind)
{
    store_relaxed(&lock->owner, NULL);
    if (owner == self.record)
        return;
    sys(membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    for (int i = 0; load_acquire(&owner->holding[kind]) == lock; i++)
        if (i < SPINS_BEFORE_SLEEP)
            cpu_relax();
        else
            sys_sleep(10 * MICROSECOND);
    if (!self.is_library && lock->revoked < MOST_REVOKED)
        lock->revoked++;
}

NOINLINE void biased_take_plain(struct biased *lock, enum hold kind)
{
    lock_take(&lock->lock);
    if (unlikely(lock->owner))
        revoke_bias(lock, lock->owner, kind);
    if (lock->last != self.record) {
        lock->last = self.record;
        lock->streak = 0;
    }
}

NOINLINE void biased_release_plain(struct biased *lock)
{
    if (++lock->streak >= STREAK_FOR_BIAS << lock->revoked) {
        lock->streak = 0;
        if (load_relaxed(&bias_enabled) && self.record != &thread_nobody)
            store_relaxed(&lock->owner, self.record);
    }
    lock_release(&lock->lock);
}

void biased_forget(struct biased *lock, enum hold kind)
{
    biased_take_plain(lock, kind);
    lock->streak = lock->revoked = 0;
    lock_release(&lock->lock);
}

void biased_enable(void)
{
    if (!bias_enabled && sys(membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0)
        store_relaxed(&bias_enabled, true);
}

void biased_disable(void)
{
    store_relaxed(&bias_enabled, false);
}
