/* A TCP connection on the rdma path. meet.c makes it, send.c and receive.c move its bytes,
 * stream.c ends it, and ledger.h says what the keeper does for it.
 *
 * There is one kind of message: an RDMA write with immediate data, into the peer's ring at the
 * stream's position. The receiver learns of bytes from the completion alone, since an adapter may
 * place them in any order. The immediate data is the credit for the other direction: how far that
 * has been read, and how many of its messages were seen. A message with no bytes is only credit. */
#pragma once

#include "base/sys.h"
#include "path/path.h"
#include "path/rdma/queue.h"
#include "proc/lock.h"
#include "proc/process.h"

#define CREDIT_BYTE_BITS 23
#define CREDIT_BYTE_MASK ((1U << CREDIT_BYTE_BITS) - 1)
#define CREDIT_MESSAGE_MASK (~0U >> CREDIT_BYTE_BITS)
static_assert(RDMA_MOST_RING <= CREDIT_BYTE_MASK && RDMA_MOST_DEPTH <= CREDIT_MESSAGE_MASK,
              "credits must not be ambiguous");

/* Credit is sent alone only for a quarter of the ring or of the window. So a peer that is not
 * looking gets about eight such messages, and they need no credit themselves. */
#define CREDIT_SHARE 4
#define CREDIT_RESERVE 16
#define EXPECT_BATCH 16

/* In the preface: the peer's kernel has acknowledged all the bytes that it counts. */
#define PREFACE_LANDED (UINT64_C(1) << 63)

struct rdma_sender {
    struct lock lock;
    uint32_t ring;         /* its size */
    uint64_t tail, posted; /* the bytes between the two are held */
    uint32_t messages;     /* posted, with bytes */
    uint32_t requests, requests_done, last_signalled;
    uint64_t told_consumed;
    uint32_t told_seen;
    bool must_credit;
    struct ibv_send_wr request; /* what is the same in each is set once */
    struct ibv_sge bytes;

    /* Merging. */
    bool merging;
    uint32_t streak; /* sends since the program last looked for input */
    uint32_t eager;  /* sends in a row that came sooner than a post takes */
    uint32_t streak_at_alarm;
    uint64_t post_ns, posted_at, burst_began;
    uint64_t alarm, alarm_set_at; /* when the service thread posts what is held; 0 if not set */

    /* Under the socket's sending lock. */
    uint64_t accepted; /* beyond `tail` lie the bytes sent with `more` */
    uint64_t backlog;  /* at least what the real socket held at the preface */
    bool refused;      /* the program waits for room */
};

struct rdma_receiver {
    struct lock lock;
    uint32_t ring; /* its size */
    uint64_t arrived;
    uint32_t seen;  /* messages with bytes */
    uint32_t spent; /* receive requests to replace */
    uint32_t completions;
    bool peer_listens;
    bool failed;
    uint64_t peer_consumed;
    uint32_t peer_seen;

    /* Under the socket's receiving lock. */
    bool listening;
    bool prefaced;
    bool landed; /* the real socket has all the bytes that come before the ring's */
    bool ended;
    uint64_t consumed, kernel_read, kernel_total;
    const void *sleeper; /* the last thread to arm it, until all have woken */
    bool crowded;        /* two threads have slept on it at once */
    uint32_t armed_completions;
    uint64_t armed_at, busy_at;
};

enum rdma_life {
    RDMA_FREE,
    RDMA_LIVE,
    RDMA_CLOSED, /* the service thread frees it */
};

struct rdma_stream {
    struct flow flow;
    struct rdma_ledger *ledger;
    const struct opening *opening;
    uint64_t cookie;
    bool accepted;       /* the connection was */
    uint32_t life;       /* enum rdma_life */
    uint32_t generation; /* of the process that made it */
    uint32_t window, peer_window;
    uint64_t peer_ring;
    struct rdma_queue queue;

    OWN_LINE struct rdma_sender out;
    OWN_LINE struct rdma_receiver in;

    /* Under table_lock. */
    OWN_LINE uint64_t last_accepted, accepted_at; /* as the last tick saw it, and when it changed */
    uint64_t credit, credited_at;                 /* the same for the peer's credit */
    uint64_t reminded_at;
    uint64_t frozen_at; /* when that was first seen; any thread sets it */
    void *pool_link;
};

static ALWAYS_INLINE struct rdma_stream *rdma_stream_of(struct flow *flow)
{
    return container_of(flow, struct rdma_stream, flow);
}

struct flow *rdma_open(int fd, const struct stream_ends *ends, const struct flow *header);
void rdma_meet(struct flow *flow, int fd);
void rdma_close(struct flow *flow);

/* Has the keeper look at the ledger. Returns false if it is gone. */
bool rdma_tell_keeper(const struct rdma_stream *stream);

static inline enum reason rdma_keepers_reason(const struct rdma_ledger *ledger)
{
    enum reason reason = load_acquire(&ledger->reason);
    return reason == REASON_MEETING && rdma_frozen(ledger) ? REASON_SHARED : reason;
}

/* A program may count on its send buffer, and a write-back must fit in it. */
static inline uint32_t rdma_ring_for(int fd)
{
    return rdma_ring_within((uint64_t)sys_option(fd, SOL_SOCKET, SO_SNDBUF) / 8 * 7);
}

/* Freezes the stream and asks the socket layer for a retreat. */
void rdma_fail(struct rdma_stream *stream, enum reason reason);

/* Has the service thread call rdma_ring_alarm(). */
void rdma_alarm_set(void);

/* Of a frozen stream: asks for a retreat, and says whether the keepers are still at work and should
 * be done in a moment. */
bool rdma_is_settling(struct rdma_stream *stream);

enum send_result rdma_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                           bool more, size_t *sent);
void rdma_push(struct flow *flow, int fd);
bool rdma_write_back(struct flow *flow, int fd);
bool rdma_writable(struct flow *flow);
bool rdma_has_room(const struct rdma_stream *stream);

/* Posts held bytes and the credit that is owed. */
void rdma_flush(struct rdma_stream *stream);

/* Posts credit alone. */
void rdma_credit(struct rdma_stream *stream, bool owed_or_not);

/* Returns the next alarm, or FOREVER. */
uint64_t rdma_ring_alarm(struct rdma_stream *stream, uint64_t now);

static ALWAYS_INLINE bool rdma_holds_bytes(const struct rdma_stream *stream)
{
    return load_relaxed(&stream->out.posted) != load_relaxed(&stream->out.tail);
}

static ALWAYS_INLINE bool rdma_owes_credit(const struct rdma_stream *stream)
{
    return load_relaxed(&stream->in.consumed) - load_relaxed(&stream->out.told_consumed) >=
               stream->in.ring / CREDIT_SHARE ||
           load_relaxed(&stream->in.seen) - load_relaxed(&stream->out.told_seen) >=
               stream->window / CREDIT_SHARE;
}

/* Takes in what has arrived. Any thread may, with or without the sender's lock. */
void rdma_collect(struct rdma_stream *stream);

void rdma_start_receive(struct flow *flow, int fd);
void rdma_peek(struct flow *flow, struct stream_view *view);
bool rdma_consume(struct flow *flow, const struct stream_view *view, size_t size);
bool rdma_read_kernel(struct flow *flow, int fd, long result);
unsigned rdma_ready(struct flow *flow, struct edges *edges);
void rdma_arm(struct flow *flow, struct sleep_plan *plan);
