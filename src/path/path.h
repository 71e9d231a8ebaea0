/* The contract between sockets and paths.
 *
 * A path finds peers and moves bytes. It knows nothing of MSG_ flags, blocking or signals, and no
 * call here blocks. A flow is one socket's state on one path. The socket layer does the locking:
 * the sending and the receiving side each have a lock, and a call marked "both" has both. */
#pragma once

#include <errno.h>

#include "base/address.h"
#include "base/clock.h"
#include "base/iov.h"
#include "base/opening.h"
#include "base/reason.h"
#include "control/stats.h"
#include "shunt.h"

/* How an epoll set finds its ready flows without visiting the idle ones. Each flow has one bit. */
struct bell {
    OWN_LINE uint64_t ready;  /* set by senders, cleared by the set */
    OWN_LINE uint64_t asleep; /* the set is asleep in the kernel: send through the kernel */
    uint64_t soon;            /* ...but a thread of it is expected back in a moment */
};

struct bell_pull {
    struct bell *bell;
    uint64_t bit;
};

/* Call after publishing. Returns whether the set sleeps and so will not see the data. A set marks
 * itself asleep before its last look at `ready`, so at least one of the two sees the other. */
static inline bool bell_ring(struct bell_pull pull)
{
    fetch_or(&pull.bell->ready, pull.bit);
    fence_after_atomic();
    return load_relaxed(&pull.bell->asleep) & pull.bit;
}

#define SLEEP_MOST_FDS 288

/* What a thread must do before and while it sleeps, gathered from its flows. */
struct sleep_plan {
    bool grace;      /* a sender skips its fence: let its stores land, then look again */
    bool own_output; /* a socket is writable only when its path says so */
    uint64_t nap;    /* unless it is 0, look again after this long */
    unsigned fd_count;
    int fds[SLEEP_MOST_FDS]; /* wake when one of these is readable */
};

static inline void sleep_plan_add(struct sleep_plan *plan, int fd)
{
    for (unsigned i = 0; i < plan->fd_count; i++)
        if (plan->fds[i] == fd)
            return;
    if (plan->fd_count < SLEEP_MOST_FDS)
        plan->fds[plan->fd_count++] = fd;
}

/* Far longer than a store can wait in a processor's buffer. Were it ever too short, the next tick
 * would deliver the bytes. */
#define GRACE (2 * MICROSECOND)

static inline void await_grace(void)
{
    for (uint64_t end = clock_now() + GRACE; clock_now() < end;)
        cpu_relax();
}

static inline void sleep_plan_nap(struct sleep_plan *plan, uint64_t ns)
{
    plan->nap = plan->nap ? min_u64(plan->nap, ns) : ns;
}

/* Beside the POLL bits in a readiness mask: the kernel has more to say, so ask it now. */
#define READY_ASK_KERNEL (1u << 27)

/* For edge-triggered waits. */
struct edges {
    uint64_t refusals; /* grows when a send finds an exclusive path full */
    uint64_t arrivals; /* changes when the path gets data that the kernel will not announce */
    uint64_t news;     /* grows whenever the peer sends, on any path */
    uint64_t echoes;   /* grows when old data moves into the kernel; 0 if unsure of `news` */
};

enum flow_state {
    FLOW_MEETING, /* `reason` says what it waits for */
    FLOW_OPEN,
    FLOW_FAILED, /* `reason` says why */
};

struct flow {
    const struct stream_path *path;
    uint8_t state;  /* enum flow_state; stored with release by whichever thread finds the peer */
    uint8_t reason; /* enum reason; in an open flow, a request to retreat */
    bool stalled;   /* a VIEW_BUSY outlasted our patience: say VIEW_SAFE until bytes come */
    int error;      /* the socket's one-shot error, if a call of the path's consumed it */
    uint64_t written_back;
    uint32_t unread, capacity; /* for the statistics; `due` keeps them fresh */
    struct stats_tcp *tcp;     /* the socket's, for a path that has a TCP of its own */
    void *owner;
    void (*notify)(void *owner); /* asks for a tick; safe on any thread, and after close */
};

/* Asks the socket layer for a retreat, on any thread. The first reason stands. */
static inline void flow_leave(struct flow *flow, enum reason reason)
{
    if (!load_relaxed(&flow->reason) && compare_swap(&flow->reason, REASON_NONE, reason))
        flow->notify(flow->owner);
}

/* Whether -errno from a call on the real socket was its one-shot error. */
static inline bool is_socket_error(long result)
{
    return result == -ECONNRESET || result == -ETIMEDOUT || result == -ECONNABORTED ||
           result == -EHOSTUNREACH || result == -ENETUNREACH;
}

struct stream_ends {
    struct address local, peer;
    uint64_t cookie;
    const struct opening *opening; /* if the settings allow rdma; it grows with the traffic */
    bool accepted;
};

enum send_result {
    SEND_DONE,   /* all of it was taken */
    SEND_FULL,   /* room may come soon */
    SEND_KERNEL, /* the rest should take the kernel */
};

enum view_state {
    VIEW_QUIET, /* the kernel has nothing beyond the view, and no end of stream or error */
    VIEW_SAFE,  /* it may have: if the view is empty, read it freely */
    VIEW_LOOSE, /* it may have, but read only what it held before the view was seen empty */
    VIEW_BUSY,  /* bytes are on their way into the kernel: wait a moment */
};

/* The unread bytes, oldest first: `in_kernel` bytes in the real socket, then the spans. */
struct stream_view {
    uint64_t in_kernel;
    struct iovec spans[2];
    uint64_t position;
    enum view_state state;
};

static ALWAYS_INLINE size_t view_size(const struct stream_view *view)
{
    return view->spans[0].iov_len + view->spans[1].iov_len;
}

enum retreat_result {
    RETREAT_DONE,     /* the kernel has everything */
    RETREAT_PENDING,  /* ask again */
    RETREAT_STRANDED, /* unread bytes can no longer reach the kernel; peek still gives them */
};

struct stream_path {
    enum shunt_path id;

    /* Once such a path has answered a send with anything but SEND_KERNEL, it alone carries that
     * side until its retreat is done: SEND_FULL is EAGAIN or a sleep, `writable` is the only word
     * on POLLOUT, and a send that needs the kernel retreats first, as does shutdown. The keeper
     * holds the socket too, and finishes a retreat that a close does not wait for. */
    bool exclusive;

    /* Optional. Both, in a process with one thread. Says what `open` would only find out with the
     * library's threads: why there is no peer to meet yet, or REASON_NONE if there may be. */
    enum reason (*scout)(int fd, const struct stream_ends *ends);

    /* Both. Starts to look for the peer; NULL if resources are short. */
    struct flow *(*open)(int fd, const struct stream_ends *ends, const struct flow *header);

    /* Optional. With no lock, after each of the program's calls on a flow that is meeting. The flow
     * may have been closed meanwhile. */
    void (*meet)(struct flow *flow, int fd);

    /* Optional, for an exclusive path that takes both sides from the kernel at once and leaves the
     * real socket **frozen**: it may be neither read nor written, and while `seize` or a retreat
     * rebuilds it, it looks closed. Such a path never sees start_send, start_receive, sent_kernel
     * or read_kernel. While the flow is meeting, `may_seize` is asked again and again, with neither
     * lock. `seize` follows, with both, when no thread waits in the kernel for the socket. */
    bool (*may_seize)(struct flow *flow, int fd);
    void (*seize)(struct flow *flow, int fd);
    /* With seize, on the sending side. The first follows an option that the real socket has taken;
     * for any that `honours` denies, the flow retreats beforehand. The last corrects what the real
     * socket has answered. */
    void (*set_option)(struct flow *flow, int fd, int level, int name);
    bool (*honours)(int level, int name);
    void (*amend_option)(struct flow *flow, int level, int name, void *value, size_t size);

    /* Each side of an open flow starts when no kernel call of that side is under way. Until then
     * only arm, bell, due, tick, retreat and close are called. start_send also follows each change
     * of a socket option. */
    void (*start_send)(struct flow *flow, int fd);
    void (*start_receive)(struct flow *flow, int fd);

    /* Sending. Adds what it took to `*sent`. With `more`, the reader need not be told yet. */
    enum send_result (*send)(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                             bool more, size_t *sent);
    /* Optional. The same for the bytes in a pipe; with SEND_DONE it may have held fewer. */
    enum send_result (*send_pipe)(struct flow *flow, int fd, int pipe, size_t size, bool more,
                                  size_t *sent);
    /* Tells the reader of what was sent with `more`. */
    void (*push)(struct flow *flow, int fd);
    /* Moves unread bytes into the kernel. True means that none is left, and that the caller makes
     * its own kernel call and reports it with sent_kernel. */
    bool (*write_back)(struct flow *flow, int fd);
    void (*sent_kernel)(struct flow *flow, size_t size);
    /* Whether a send would be taken at once; if not, the kernel is asked. Under the receiving
     * lock. */
    bool (*writable)(struct flow *flow);
    /* The last write-back: nothing more is sent on the flow. */
    void (*stop_send)(struct flow *flow, int fd);

    /* Receiving. The spans hold only until consume, which may refuse: then discard the copy. */
    void (*peek)(struct flow *flow, struct stream_view *view);
    bool (*consume)(struct flow *flow, const struct stream_view *view, size_t size);
    /* The result of a kernel read: bytes, 0 at the end of the stream or after an error, or -EAGAIN
     * when the view promised bytes and no other read is under way. Returns whether to look again.
     */
    bool (*read_kernel)(struct flow *flow, int fd, long result);
    /* POLLIN and READY_ASK_KERNEL. `edges` may be NULL. */
    unsigned (*ready)(struct flow *flow, struct edges *edges);
    /* With a plan, a thread is about to sleep in the kernel; with NULL, the last one has woken. */
    void (*arm)(struct flow *flow, struct sleep_plan *plan);
    /* Optional. Starts or stops the ringing. A flow with no bell is polled, and armed for each
     * sleep. */
    struct bell_pull (*bell)(struct flow *flow, bool on);

    /* On the service thread. `due`, with neither lock, says whether `tick`, on the sending side,
     * has work, and sets `*again` if it wants to be asked at the next tick. */
    bool (*due)(struct flow *flow, uint64_t now, bool *again);
    void (*tick)(struct flow *flow, int fd, uint64_t now);

    /* Both. Takes one step back to the kernel. `fd` is -1 if the socket was closed unseen. */
    enum retreat_result (*retreat)(struct flow *flow, int fd);
    /* Optional. Both, when a retreat cannot finish; it may wait a moment. Gives the real socket all
     * its unread bytes and then the end of the stream, with `error` if we have taken one. That ends
     * the connection, so unless it is `forced` it does so only if nobody has the other end. Returns
     * whether the retreat can now finish. */
    bool (*replay)(struct flow *flow, int fd, bool forced, int error, bool send_stopped);
    /* Both, in a fork child. Keeps only what is needed to retreat and to read stranded bytes. */
    void (*inherit)(struct flow *flow);
    /* Both. Frees the flow in any state. */
    void (*close)(struct flow *flow);
};

extern const struct stream_path local_stream_path, wire_stream_path, rdma_stream_path;

/* With no lock. Only the kernel can report a FIN or a reset: this waits for it to get any that has
 * reached the wire path. */
void wire_stream_settle(void);

/* send, for a healthy lane with room. Returns false, having done nothing, if it is not that simple.
 */
bool local_give(struct flow *flow, int fd, const void *data, size_t size);
bool rdma_give(struct flow *flow, const void *data, size_t size);

/* peek, a copy and consume in one, for a healthy lane. Returns the bytes taken, 0 if there are none
 * yet, or -1 if it is not that simple. `again` says that the last call returned 0. */
long local_take(struct flow *flow, void *data, size_t size, bool again);
long rdma_take(struct flow *flow, void *data, size_t size, bool again);

/* Under table_lock, around a fork. */
void rdma_before_fork(void);
void rdma_after_fork(void);

/* Calls a flow's path. Naming the local one lets link-time optimisation inline it. */
#define flow_call(flow, call, ...)                                                            \
    (likely((flow)->path == &local_stream_path) ? local_stream_path.call(flow, ##__VA_ARGS__) \
                                                : (flow)->path->call(flow, ##__VA_ARGS__))
