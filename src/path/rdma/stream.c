/* A stream's health, and its way back to the kernel. */
#include "path/rdma/stream.h"

#include "base/sys.h"
#include "path/kernel.h"

#define SETTLING_PATIENCE (200 * MILLISECOND)
#define REMINDER_PERIOD (20 * MILLISECOND)
#define CORK_PATIENCE (200 * MILLISECOND)

/* The kernel's buffers can grow beyond a ring. A program may count on that, so a sender that the
 * peer keeps waiting this long goes back to them. */
#define STALL_PATIENCE SECOND

/* After that, the sweep finds a send that has failed. */
#define WATCH_AFTER_TRAFFIC (100 * MILLISECOND)

NOINLINE void rdma_fail(struct rdma_stream *stream, enum reason reason)
{
    /* Once the peer has left, its queue is gone too, and that is no fault of the link's. */
    if (rdma_frozen(stream->ledger))
        reason = rdma_keepers_reason(stream->ledger);
    flow_leave(&stream->flow, reason);
    rdma_freeze(stream->ledger);
}

NOINLINE bool rdma_is_settling(struct rdma_stream *stream)
{
    uint64_t now = clock_now();

    flow_leave(&stream->flow, rdma_keepers_reason(stream->ledger));
    compare_swap(&stream->frozen_at, 0, now);
    return !load_acquire(&stream->ledger->released) &&
           now < load_relaxed(&stream->frozen_at) + SETTLING_PATIENCE;
}

static bool awaits_landing(const struct rdma_stream *stream)
{
    return load_acquire(&stream->in.prefaced) && !load_relaxed(&stream->in.landed);
}

static bool rdma_due(struct flow *flow, uint64_t now, bool *again)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    if (rdma_frozen(stream->ledger)) {
        rdma_is_settling(stream);
        return false;
    }

    if (rdma_queue_is_broken(&stream->queue))
        rdma_fail(stream, REASON_RDMA_LINK);

    /* A dead link has to be found while the program is away too. */
    uint64_t accepted = load_relaxed(&stream->out.accepted);
    if (accepted != stream->last_accepted)
        stream->accepted_at = now;
    else
        rdma_collect(stream);
    stream->last_accepted = accepted;

    uint64_t peer_consumed = load_relaxed(&stream->in.peer_consumed);
    uint64_t credit = peer_consumed + load_relaxed(&stream->in.peer_seen);
    bool waiting =
        rdma_holds_bytes(stream) || (load_relaxed(&stream->out.refused) && !rdma_has_room(stream));
    if (!waiting || credit != stream->credit)
        stream->credited_at = now;
    stream->credit = credit;
    if (now > stream->credited_at + STALL_PATIENCE)
        rdma_fail(stream, REASON_RDMA_STALLED);

    bool corked = accepted != load_relaxed(&stream->out.tail);
    flow->unread =
        (uint32_t)(load_relaxed(&stream->in.arrived) - load_relaxed(&stream->in.consumed));
    flow->capacity = stream->in.ring;
    *again = waiting || corked || awaits_landing(stream) ||
             now < stream->accepted_at + WATCH_AFTER_TRAFFIC;
    return awaits_landing(stream) || (corked && now > stream->accepted_at + CORK_PATIENCE);
}

/* A reader that only peeks or counts never drains the kernel, and must still see the ring. */
static void rdma_tick(struct flow *flow, int fd, uint64_t now)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct tcp_info info;

    if (awaits_landing(stream) && tcp_info_of(fd, &info) &&
        info.tcpi_bytes_received >= stream->in.kernel_total)
        store_relaxed(&stream->in.landed, true);
    if (now > stream->accepted_at + CORK_PATIENCE)
        rdma_push(flow, fd);
}

static enum retreat_result rdma_retreat(struct flow *flow, int fd)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct rdma_ledger *ledger = load_acquire(&stream->ledger);
    uint64_t now = clock_now();

    (void)fd;
    if (!ledger)
        return RETREAT_DONE;
    rdma_freeze(ledger);
    if (load_acquire(&ledger->released)) {
        if (stream->generation == stats.generation)
            flow->written_back = ledger->written_back;
        return RETREAT_DONE;
    }
    if (stream->reminded_at && now < stream->reminded_at + REMINDER_PERIOD)
        return RETREAT_PENDING;
    stream->reminded_at = now;
    if (rdma_tell_keeper(stream) || load_acquire(&ledger->released))
        return RETREAT_PENDING;

    /* With the keeper gone, nobody can say where the stream stands. */
    if (ledger->stage == RDMA_CONNECTED)
        flow->reason = REASON_PEER_BROKE;
    return RETREAT_DONE;
}

/* The queue and the ring stayed with the parent. A retreat comes next, and needs neither. */
static void rdma_inherit(struct flow *flow)
{
    rdma_stream_of(flow)->reminded_at = 0;
}

static void rdma_nothing(struct flow *flow, int fd)
{
    (void)flow;
    (void)fd;
}

static void rdma_sent_kernel(struct flow *flow, size_t size)
{
    (void)flow;
    (void)size;
}

const struct stream_path rdma_stream_path = {
    .id = SHUNT_PATH_RDMA,
    .exclusive = true,
    .open = rdma_open,
    .meet = rdma_meet,
    .start_send = rdma_nothing,
    .start_receive = rdma_start_receive,
    .send = rdma_send,
    .push = rdma_push,
    .write_back = rdma_write_back,
    .sent_kernel = rdma_sent_kernel,
    .writable = rdma_writable,
    .stop_send = rdma_nothing,
    .peek = rdma_peek,
    .consume = rdma_consume,
    .read_kernel = rdma_read_kernel,
    .ready = rdma_ready,
    .arm = rdma_arm,
    .due = rdma_due,
    .tick = rdma_tick,
    .retreat = rdma_retreat,
    .inherit = rdma_inherit,
    .close = rdma_close,
};
