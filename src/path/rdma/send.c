/* Sending. Bytes are accepted into our own ring, where they stay until the peer has read them, and
 * are posted from there at once. They are held only while the peer's window is shut, or while the
 * program sends faster than requests can be posted: then they merge, until there is a batch, the
 * program looks for input, or the service thread's alarm rings. */
#include "base/sys.h"
#include "path/kernel.h"
#include "path/rdma/stream.h"

#define LARGEST_POST ((size_t)64 * 1024)
#define BATCH ((size_t)32 * 1024)
#define SIGNALS_A_QUEUE 4
#define STREAK_TO_TIME 8
#define EAGER_TO_MERGE 8

/* The alarm delays the end of a burst by a small part of the burst's own length. */
#define ALARM_SHARE 8
#define SOONEST_ALARM (50 * MICROSECOND)
#define LATEST_MERGING_ALARM MILLISECOND
#define LATEST_ALARM (20 * MILLISECOND)

/* Requests complete in order, so a signalled one answers for all before it. */
static NOINLINE void take_completions(struct rdma_stream *stream)
{
    struct ibv_wc done[SIGNALS_A_QUEUE];
    int count = ibv_poll_cq(stream->queue.sent, COUNT_OF(done), done);
    bool failed = count < 0;

    for (int i = 0; i < count; i++) {
        failed |= done[i].status != IBV_WC_SUCCESS;
        stream->out.requests_done = (uint32_t)done[i].wr_id;
    }
    if (failed)
        rdma_fail(stream, REASON_RDMA_LINK);
}

/* Posts the next `size` bytes, which may be none, and all credit. */
static bool post(struct rdma_stream *stream, size_t size)
{
    struct rdma_sender *out = &stream->out;
    struct rdma_queue *queue = &stream->queue;

    if (unlikely(out->requests - out->requests_done >= queue->depth / 2)) {
        take_completions(stream);
        if (out->requests - out->requests_done >= queue->depth)
            return false;
    }

    size_t offset = out->posted % RDMA_RING;
    uint64_t consumed = load_acquire(&stream->in.consumed);
    uint32_t seen = load_acquire(&stream->in.seen), number = out->requests + 1;
    struct ibv_sge bytes = {(uintptr_t)rdma_send_ring(stream->ledger) + offset, (uint32_t)size,
                            queue->local_key};
    /* Some adapters read a length of 0 as 2 GiB, so credit alone has no list. */
    struct ibv_send_wr request = {
        .wr_id = number,
        .sg_list = &bytes,
        .num_sge = size != 0,
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = (size && size <= queue->most_inline ? IBV_SEND_INLINE : 0) |
                      (number % (queue->depth / SIGNALS_A_QUEUE) ? 0 : IBV_SEND_SIGNALED),
        .imm_data = htonl(seen << CREDIT_BYTE_BITS | (consumed & CREDIT_BYTE_MASK)),
        .wr.rdma = {stream->peer_ring + offset, stream->peer_key},
    };
    if (unlikely(!rdma_queue_post(queue, &request))) {
        rdma_fail(stream, REASON_RDMA_LINK);
        return false;
    }
    out->requests = number;
    out->messages += size != 0;
    store_relaxed(&out->posted, out->posted + size);
    store_relaxed(&out->told_consumed, consumed);
    store_relaxed(&out->told_seen, seen);
    out->must_credit &= size != 0;
    return true;
}

static bool window_is_open(const struct rdma_stream *stream)
{
    return ((stream->out.messages - load_acquire(&stream->in.peer_seen)) & CREDIT_MESSAGE_MASK) <
           stream->peer_window;
}

static void set_alarm(struct rdma_sender *out, uint64_t now)
{
    uint64_t delay = max_u64((now - min_u64(now, out->burst_began)) / ALARM_SHARE, SOONEST_ALARM);

    out->alarm_set_at = now;
    out->streak_at_alarm = out->streak;
    store_release(&out->alarm,
                  now + min_u64(delay, out->merging ? LATEST_MERGING_ALARM : LATEST_ALARM));
}

static NOINLINE void hold(struct rdma_sender *out)
{
    uint64_t now = clock_now();

    if (now > out->alarm_set_at + 2 * LATEST_MERGING_ALARM)
        out->burst_began = now;
    set_alarm(out, now);
    rdma_alarm_set();
}

static void post_held(struct rdma_stream *stream)
{
    struct rdma_sender *out = &stream->out;

    while (out->posted != out->tail) {
        size_t size = min_u64(rdma_piece(out->posted, out->tail - out->posted),
                              min_u64(LARGEST_POST, stream->queue.most_message));
        if (unlikely(!window_is_open(stream)))
            rdma_collect(stream);
        if (unlikely(!window_is_open(stream) || !post(stream, size)))
            return;
    }
}

static bool has_work(const struct rdma_stream *stream)
{
    return stream->out.posted != stream->out.tail || rdma_owes_credit(stream) ||
           stream->out.must_credit;
}

static void post_credit(struct rdma_stream *stream)
{
    if (rdma_owes_credit(stream) || stream->out.must_credit)
        post(stream, 0);
}

static void release(struct rdma_stream *stream)
{
    if (unlikely(has_work(stream)) && !stream->out.alarm)
        hold(&stream->out);
    lock_release(&stream->out.lock);
}

NOINLINE void rdma_credit(struct rdma_stream *stream, bool owed_or_not)
{
    lock_take(&stream->out.lock);
    stream->out.must_credit |= owed_or_not;
    post_credit(stream);
    release(stream);
}

NOINLINE void rdma_flush(struct rdma_stream *stream)
{
    lock_take(&stream->out.lock);
    stream->out.merging = false;
    stream->out.streak = stream->out.eager = 0;
    post_held(stream);
    post_credit(stream);
    release(stream);
}

uint64_t rdma_ring_alarm(struct rdma_stream *stream, uint64_t now)
{
    struct rdma_sender *out = &stream->out;

    lock_take(&out->lock);
    uint64_t busy = (uint64_t)(out->streak - out->streak_at_alarm) * out->post_ns;
    if (out->merging && 4 * busy < now - min_u64(now, out->alarm_set_at)) {
        out->merging = false;
        out->eager = 0;
    }
    store_relaxed(&out->alarm, 0);
    if (!rdma_frozen(stream->ledger)) {
        post_held(stream);
        post_credit(stream);
        if (out->merging || has_work(stream))
            set_alarm(out, clock_now());
    }
    uint64_t next = out->alarm ?: FOREVER;
    lock_release(&out->lock);
    return next;
}

/* Posts, and notices if the program spends most of its time in here. */
static NOINLINE void post_timed(struct rdma_stream *stream)
{
    struct rdma_sender *out = &stream->out;
    uint64_t before = clock_now(), gap = before - out->posted_at;

    post_held(stream);
    out->posted_at = clock_now();
    out->post_ns = out->posted_at - before;
    out->eager = gap < out->post_ns ? out->eager + 1 : 0;
    out->merging = out->eager >= EAGER_TO_MERGE;
}

static void offer(struct rdma_stream *stream)
{
    struct rdma_sender *out = &stream->out;

    lock_take(&out->lock);
    bool small = out->accepted - out->posted < BATCH;
    store_relaxed(&out->tail, out->accepted);
    if (++out->streak < STREAK_TO_TIME || !small)
        post_held(stream);
    else if (!out->merging)
        post_timed(stream);
    release(stream);
}

NOINLINE void rdma_push(struct flow *flow, int fd)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    (void)fd;
    if (stream->out.accepted != stream->out.tail && !rdma_frozen(stream->ledger)) {
        offer(stream);
        rdma_flush(stream);
    }
}

/* Copies in bytes that fit before the ring's end. The keeper's freeze either counts them or is
 * seen here. */
static ALWAYS_INLINE bool accept_bytes(struct rdma_stream *stream, struct iov_cursor *data,
                                       size_t size)
{
    uint64_t position = stream->out.accepted;
    struct iov_cursor after = *data;

    iov_gather(&after, rdma_send_ring(stream->ledger) + position % RDMA_RING, size);
    if (unlikely(!compare_swap(&stream->ledger->tail, position, position + size)))
        return false;
    *data = after;
    store_relaxed(&stream->out.accepted, position + size);
    return true;
}

/* Leaves the kernel, once the peer's reader has said that it looks here. */
static NOINLINE bool send_preface(struct rdma_stream *stream, int fd)
{
    struct tcp_info info;

    rdma_collect(stream);
    if (!load_acquire(&stream->in.peer_listens) || sys_cookie(fd) != stream->cookie)
        return false;

    uint64_t preface = kernel_sent_exactly(fd, stream->accepted, &info);
    if (!info.tcpi_unacked && !info.tcpi_notsent_bytes)
        preface |= PREFACE_LANDED;
    else
        stream->out.backlog =
            info.tcpi_notsent_bytes + (uint64_t)info.tcpi_unacked * info.tcpi_snd_mss;
    struct iovec iov = {&preface, sizeof preface};
    return accept_bytes(stream, &(struct iov_cursor){&iov, 0}, sizeof preface);
}

/* A write-back must fit in the real socket, beside any backlog from before the preface. That is
 * gone once the peer has read the preface. */
static ALWAYS_INLINE size_t room_of(const struct rdma_stream *stream)
{
    uint64_t consumed = load_acquire(&stream->in.peer_consumed);
    uint64_t used = load_relaxed(&stream->out.accepted) - consumed;

    return RDMA_RING - min_u64(RDMA_RING, used + (unlikely(!consumed) ? stream->out.backlog : 0));
}

__attribute__((flatten)) enum send_result
rdma_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size, bool more, size_t *sent)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct rdma_sender *out = &stream->out;

    if (unlikely(!out->accepted) && (rdma_frozen(stream->ledger) || !send_preface(stream, fd)))
        return SEND_KERNEL;
    while (size) {
        if (unlikely(room_of(stream) < size))
            rdma_collect(stream);

        size_t piece =
            rdma_piece(out->accepted, min_u64(min_u64(size, LARGEST_POST), room_of(stream)));
        if (unlikely(!piece) && !rdma_frozen(stream->ledger)) {
            rdma_push(flow, fd);
            store_relaxed(&out->refused, true);
            return SEND_FULL;
        }
        if (unlikely(!piece || !accept_bytes(stream, data, piece))) {
            rdma_is_settling(stream);
            return SEND_KERNEL;
        }
        *sent += piece;
        size -= piece;
        if (!more || out->accepted - out->tail >= BATCH)
            offer(stream);
    }
    store_relaxed(&out->refused, false);
    return SEND_DONE;
}

bool rdma_write_back(struct flow *flow, int fd)
{
    (void)fd;
    return !rdma_stream_of(flow)->out.accepted;
}

bool rdma_has_room(const struct rdma_stream *stream)
{
    return room_of(stream) >= RDMA_RING / CREDIT_SHARE;
}

bool rdma_writable(struct flow *flow)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    if (!load_relaxed(&stream->out.accepted))
        return false;
    if (unlikely(rdma_frozen(stream->ledger)))
        return rdma_is_settling(stream) || load_acquire(&stream->ledger->released);
    if (rdma_has_room(stream))
        return true;
    rdma_collect(stream);
    bool writable = rdma_has_room(stream);
    store_relaxed(&stream->out.refused, !writable);
    return writable;
}
