/* The usual receive, with nothing in its way: a clean process reads a healthy lane that its thread
 * has to itself. The first microseconds of the spin are here too, where a turn costs least. */
#pragma once

#include <pthread.h>

#include "proc/process.h"
#include "sock/stream.h"
#include "wait/spin.h"

#define QUICK_TURNS 2048
#define QUICK_RDMA_TURNS 16

static ALWAYS_INLINE long quick_take(const struct stream_path *path, struct flow *flow, void *data,
                                     size_t size, bool again)
{
    return path == &local_stream_path ? local_take(flow, data, size, again)
                                      : rdma_take(flow, data, size, again);
}

/* Returns how much it read from `path`, a constant. With 0 the caller makes the call in full. */
static ALWAYS_INLINE size_t wait_receive_quick(const struct stream_path *path, struct sock *sock,
                                               void *data, size_t size, int flags)
{
    struct biased *lock = &sock->receive.lock;
    long taken = -1;

    if (sock->ops != &stream_ops || !sock->promoted || (flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL)))
        return 0;
    pthread_testcancel();
    if (!biased_try(lock, HOLD_RECEIVE))
        return 0;

    struct flow *flow = stream_of(sock)->flow;
    if (likely(sock->receive.started && flow->path == path && size && process_is_clean()))
        taken = quick_take(path, flow, data, size, false);
    if (!taken && !sock->nonblocking && !(flags & MSG_DONTWAIT) && spin_is_paying()) {
        for (int turns = path == &local_stream_path ? QUICK_TURNS : QUICK_RDMA_TURNS;
             !taken && turns && !load_relaxed(&self.deferred); turns--)
            taken = quick_take(path, flow, data, size, true);
        sock->stats.poll_hits += taken > 0;
        self.record->stats.spin_hits += taken > 0;
    }
    if (likely(taken > 0)) {
        sock->stats.received.fast.bytes += (size_t)taken;
        sock->stats.received.fast.messages++;
        if (unlikely((size_t)taken > sock->stats.queue_most))
            sock->stats.queue_most = (uint32_t)taken;
        self.fast_reads++;
    }
    biased_drop(HOLD_RECEIVE);
    return taken > 0 ? (size_t)taken : 0;
}
