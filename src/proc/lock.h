/* Locks. A signal that arrives while its thread holds one is held back until the last is released,
 * so handlers may use sockets and may jump out. No lock is held across a call that can sleep.
 *
 * The order is: table_lock, then the biased locks by enum hold, then leaf_lock. */
#pragma once

#include "proc/signal.h"
#include "proc/thread.h"

struct lock {
    uint32_t state;
};

void lock_take(struct lock *lock);
void lock_release(struct lock *lock);

/* Guards pools and other small shared lists, and is held across fork. */
extern struct lock leaf_lock;

/* pool_get() and pool_put() under leaf_lock. heap_get() zeroes the object. */
void *heap_get(struct pool *pool);
void heap_put(struct pool *pool, void *object);

/* A lock that its usual user takes with no locked instruction. Any other thread takes the plain
 * lock, removes the bias, and uses membarrier() in place of the fence that the owner left out. */
struct biased {
    struct thread *owner;
    struct thread *last;
    struct lock lock;
    uint16_t streak;  /* times in a row that `last` took the plain lock */
    uint16_t revoked; /* each revocation makes the next bias harder to earn */
};

static ALWAYS_INLINE void biased_drop(enum hold kind)
{
    store_release(&self.record->holding[kind], NULL);
    signal_release();
}

/* Succeeds only for the owner of the bias. */
static ALWAYS_INLINE bool biased_try(struct biased *lock, enum hold kind)
{
    struct thread *me = self.record;

    if (load_relaxed(&lock->owner) != me)
        return false;
    /* Announce before looking again. revoke_bias() does the reverse. */
    store_relaxed(&me->holding[kind], lock);
    compiler_fence();
    if (likely(load_relaxed(&lock->owner) == me))
        return true;
    biased_drop(kind);
    return false;
}

void biased_take_plain(struct biased *lock, enum hold kind);

static ALWAYS_INLINE void biased_take(struct biased *lock, enum hold kind)
{
    if (!biased_try(lock, kind))
        biased_take_plain(lock, kind);
}

void biased_release_plain(struct biased *lock);

static ALWAYS_INLINE void biased_release(struct biased *lock, enum hold kind)
{
    if (likely(self.record->holding[kind] == lock))
        biased_drop(kind);
    else
        biased_release_plain(lock);
}

/* Takes and releases the lock, leaving it with no bias and no history. */
void biased_forget(struct biased *lock, enum hold kind);

/* Asks the kernel for membarrier(), which may take milliseconds. No lock is biased before. */
void biased_enable(void);
void biased_disable(void);
