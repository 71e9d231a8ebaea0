/* Receiving, and sleeping. All that the peer says is checked here. */
#include <poll.h>

#include "base/sys.h"
#include "path/kernel.h"
#include "path/rdma/stream.h"

#define COLLECT_BATCH 16
#define SPINNING_POLLS 32

#define REARM_PERIOD MILLISECOND
#define SHORTEST_NAP (100 * MICROSECOND)
#define REFUSED_NAP (20 * MILLISECOND)
#define LONGEST_NAP SECOND

static ALWAYS_INLINE enum reason take_message(struct rdma_stream *stream,
                                              const struct ibv_wc *message)
{
    struct rdma_receiver *in = &stream->in;

    if (unlikely(message->status != IBV_WC_SUCCESS))
        return REASON_RDMA_LINK;

    uint32_t credit = ntohl(message->imm_data);
    uint64_t peer_consumed = in->peer_consumed + ((credit - in->peer_consumed) & CREDIT_BYTE_MASK);
    uint64_t arrived = in->arrived + message->byte_len;
    if (unlikely(message->opcode != IBV_WC_RECV_RDMA_WITH_IMM ||
                 peer_consumed > load_acquire(&stream->out.tail) ||
                 arrived - load_acquire(&in->consumed) > in->ring))
        return REASON_PEER_BROKE;

    store_release(&in->peer_consumed, peer_consumed);
    store_release(&in->peer_seen, credit >> CREDIT_BYTE_BITS);
    store_release(&in->arrived, arrived);
    store_release(&in->seen, in->seen + (message->byte_len != 0));
    /* The first credit alone says that the peer's reader has started. */
    if (!message->byte_len)
        store_release(&in->peer_listens, true);
    return REASON_NONE;
}

static NOINLINE enum reason expect_more(struct rdma_stream *stream)
{
    return rdma_queue_expect(&stream->queue, exchange(&stream->in.spent, 0)) ? REASON_NONE
                                                                             : REASON_RDMA_LINK;
}

/* Polls an empty queue up to `polls` times. */
static ALWAYS_INLINE void collect(struct rdma_stream *stream, unsigned polls)
{
    struct rdma_receiver *in = &stream->in;
    struct ibv_wc messages[COLLECT_BATCH];
    enum reason reason = REASON_NONE;

    lock_take(&in->lock);
    /* All that had come by now, and no more: a peer that ignores its credits must not hold us. */
    for (int count = COLLECT_BATCH, left = (int)stream->queue.depth;
         count == COLLECT_BATCH && left > 0 && !in->failed; left -= count, polls = 1) {
        do
            count = ibv_poll_cq(stream->queue.received, COLLECT_BATCH, messages);
        while (!count && --polls);
        if (unlikely(count < 0))
            reason = REASON_RDMA_LINK;
        for (int i = 0; i < count && !reason; i++)
            reason = take_message(stream, &messages[i]);
        store_relaxed(&in->completions, in->completions + count);
        in->spent += count;
        /* Sooner if there is nothing else to do, so that it seldom delays a message. */
        if (!reason && in->spent >= (count ? EXPECT_BATCH : EXPECT_BATCH / 2))
            reason = expect_more(stream);
        in->failed = reason;
    }
    lock_release(&in->lock);
    if (unlikely(reason))
        rdma_fail(stream, reason);
}

NOINLINE __attribute__((flatten)) void rdma_collect(struct rdma_stream *stream)
{
    collect(stream, 1);
}

/* Without a position the peer is not told, and keeps to the kernel. */
void rdma_start_receive(struct flow *flow, int fd)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    if (rdma_frozen(stream->ledger) || !kernel_position(fd, &stream->in.kernel_read))
        return;
    stream->in.listening = true;
    rdma_credit(stream, true);
}

static bool advance(struct rdma_stream *stream, size_t size)
{
    uint64_t position = stream->in.consumed;

    if (unlikely(!compare_swap(&stream->ledger->consumed, position, position + size)))
        return false;
    store_release(&stream->in.consumed, position + size);
    return true;
}

/* The preface counts as read once all that the kernel carried before it has been. */
static NOINLINE void follow_preface(struct rdma_stream *stream)
{
    struct rdma_receiver *in = &stream->in;
    uint64_t preface;

    if (!in->listening || load_acquire(&in->arrived) < RDMA_PREFACE)
        return;
    if (!in->prefaced) {
        memcpy(&preface, stream->queue.ring, sizeof preface);
        in->kernel_total = preface & ~PREFACE_LANDED;
        store_relaxed(&in->landed, preface & PREFACE_LANDED);
        store_release(&in->prefaced, true);
    }
    if (in->kernel_read > in->kernel_total) {
        rdma_fail(stream, REASON_PEER_BROKE);
    } else if (in->kernel_read == in->kernel_total && advance(stream, RDMA_PREFACE)) {
        store_relaxed(&in->landed, true);
        rdma_credit(stream, true);
    }
}

/* The view, but for its spans. Returns the ring's unread bytes. */
static ALWAYS_INLINE size_t look(struct rdma_stream *stream, struct stream_view *view,
                                 unsigned polls)
{
    struct rdma_receiver *in = &stream->in;

    view->in_kernel = 0;
    view->position = max_u64(in->consumed, RDMA_PREFACE);
    view->state = VIEW_SAFE;
    if (likely(!rdma_frozen(stream->ledger))) {
        uint32_t streak = load_relaxed(&stream->out.streak);
        if (unlikely(streak > 1 || rdma_holds_bytes(stream)))
            rdma_flush(stream);
        else if (streak)
            store_relaxed(&stream->out.streak, 0);
        collect(stream, polls);
        if (unlikely(!in->consumed))
            follow_preface(stream);
        if (unlikely(rdma_owes_credit(stream)))
            rdma_credit(stream, false);
    }

    uint64_t arrived = max_u64(load_acquire(&in->arrived), view->position);
    if (unlikely(rdma_frozen(stream->ledger))) {
        if (rdma_is_settling(stream) && arrived > view->position)
            view->state = VIEW_BUSY;
        return 0;
    }
    if (likely(in->consumed))
        view->state = VIEW_QUIET;
    else if (load_relaxed(&in->landed) && !in->ended)
        view->in_kernel = in->kernel_total - in->kernel_read;
    else
        return 0;
    return arrived - view->position;
}

__attribute__((flatten)) void rdma_peek(struct flow *flow, struct stream_view *view)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    size_t unread = look(stream, view, 1), ring = stream->in.ring;
    size_t first = rdma_piece(ring, view->position, unread);

    view->spans[0] = (struct iovec){stream->queue.ring + rdma_offset(ring, view->position), first};
    view->spans[1] = (struct iovec){stream->queue.ring, unread - first};
}

bool rdma_consume(struct flow *flow, const struct stream_view *view, size_t size)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    (void)view;
    if (unlikely(!advance(stream, size)))
        return false;
    if (unlikely(rdma_owes_credit(stream)))
        rdma_credit(stream, false);
    return true;
}

__attribute__((flatten)) long rdma_take(struct flow *flow, void *data, size_t size, bool again)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct stream_view view;
    size_t unread = look(stream, &view, again ? SPINNING_POLLS : 1), ring = stream->in.ring;

    size = min_u64(size, unread);
    /* The socket layer keeps the first bytes, and joins the two halves of a read. */
    if (view.state != VIEW_QUIET || view.position < RDMA_PREFACE + OPENING_SIZE ||
        rdma_piece(ring, view.position, size) < size)
        return -1;
    copy_bytes(data, stream->queue.ring + rdma_offset(ring, view.position), size);
    return !size || rdma_consume(flow, &view, size) ? (long)size : -1;
}

bool rdma_read_kernel(struct flow *flow, int fd, long result)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct rdma_receiver *in = &stream->in;

    (void)fd;
    if (rdma_frozen(stream->ledger))
        return result > 0;
    if (result > 0) {
        in->kernel_read += (uint64_t)result;
        follow_preface(stream);
        return true;
    }
    if (result < 0)
        return false;
    if (!in->ended)
        return in->ended = true;

    /* A sender's keeper has us freeze before it lets the socket go. So it was killed as well, and
     * bytes may be missing. */
    if (load_acquire(&in->arrived)) {
        flow->error = ECONNRESET;
        rdma_fail(stream, REASON_PEER_BROKE);
    }
    return false;
}

__attribute__((flatten)) unsigned rdma_ready(struct flow *flow, struct edges *edges)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct stream_view view;
    size_t unread = look(stream, &view, 1);

    if (edges) {
        edges->arrivals = edges->news = unread ? view.position + unread : edges->arrivals;
        edges->echoes = 0;
    }
    return (unread || view.state == VIEW_BUSY ? POLLIN : 0) |
           (view.state == VIEW_QUIET ? 0 : READY_ASK_KERNEL);
}

/* The keeper's freeze wakes nobody, and of two threads on one channel, one can take the event
 * before the other has seen it. So a sleep is bounded, and more tightly where that can matter. */
static uint64_t nap_of(const struct rdma_stream *stream, uint64_t now)
{
    uint64_t nap = load_relaxed(&stream->out.refused) ? REFUSED_NAP : LONGEST_NAP;

    if (stream->in.crowded)
        nap = min_u64(nap, SHORTEST_NAP + (now - stream->in.busy_at) / 4);
    return nap;
}

/* The caller looks again after this, so an arrival is either seen or makes an event. */
void rdma_arm(struct flow *flow, struct sleep_plan *plan)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct rdma_receiver *in = &stream->in;

    in->crowded |= plan && in->sleeper && in->sleeper != &self;
    in->sleeper = plan ? &self : NULL;
    if (!plan)
        return;
    if (rdma_frozen(stream->ledger)) {
        sleep_plan_nap(plan, rdma_is_settling(stream) ? MILLISECOND : REFUSED_NAP);
        return;
    }

    uint64_t now = clock_now();
    if (rdma_holds_bytes(stream))
        rdma_flush(stream);
    rdma_collect(stream);
    uint32_t completions = load_relaxed(&in->completions);
    if (completions != in->armed_completions)
        in->busy_at = now;
    /* A queue with no news is still armed, unless an event for older news has come late. */
    if (completions != in->armed_completions || now > in->armed_at + REARM_PERIOD) {
        in->armed_completions = completions;
        in->armed_at = now;
        if (!rdma_queue_arm(&stream->queue))
            rdma_fail(stream, REASON_RDMA_LINK);
    }
    sleep_plan_add(plan, hidden_fd(&stream->queue.channel_fd));
    sleep_plan_nap(plan, nap_of(stream, now));
}
