/* Sending. Bytes are accepted into our own ring, where they stay until the peer has read them, and
 * are posted from there at once. They are held only while the peer's window is shut, or while the
 * program sends faster than requests can be posted: then they merge, until there is a batch, the
 * program looks for input, or the service thread's alarm rings. */
#include "base/sys.h"
#include "path/kernel.h"
#include "path/rdma/stream.h"

#define LARGEST_COPY ((size_t)64 * 1024) /* so that the adapter works while we copy more */
#define BATCHES_A_RING 8
#define SIGNALS_A_QUEUE 4
#define STREAK_TO_TIME 8
#define EAGER_TO_MERGE 8

/* The alarm delays the end of a burst by a small part of the burst's own length. */
#define ALARM_SHARE 8
#define SOONEST_ALARM (50 * MICROSECOND)
#define LATEST_MERGING_ALARM MILLISECOND
#define POSTS_AN_ALARM 16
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

    if (unlikely(out->requests - out->requests_done >= queue->depth)) {
        take_completions(stream);
        if (out->requests - out->requests_done >= queue->depth)
            return false;
    }

    size_t offset = rdma_offset(out->ring, out->posted);
    uint64_t consumed = load_acquire(&stream->in.consumed);
    uint32_t seen = load_acquire(&stream->in.seen), number = out->requests + 1;
    bool signalled = number - out->last_signalled >= queue->depth / SIGNALS_A_QUEUE;
    struct ibv_send_wr *request = &out->request;

    out->bytes.addr = (uintptr_t)rdma_send_ring(stream->ledger) + offset;
    out->bytes.length = (uint32_t)size;
    request->wr_id = number;
    /* Some adapters read a length of 0 as 2 GiB, so credit alone has no list. */
    request->num_sge = size != 0;
    request->send_flags = (size && size <= queue->most_inline ? IBV_SEND_INLINE : 0) |
                          (signalled ? IBV_SEND_SIGNALED : 0);
    request->imm_data = htonl(seen << CREDIT_BYTE_BITS | (consumed & CREDIT_BYTE_MASK));
    request->wr.rdma.remote_addr = stream->peer_ring + offset;
    if (unlikely(!rdma_queue_post(queue, request))) {
        rdma_fail(stream, REASON_RDMA_LINK);
        return false;
    }
    out->requests = number;
    out->messages += size != 0;
    store_relaxed(&out->posted, out->posted + size);
    store_relaxed(&out->told_consumed, consumed);
    store_relaxed(&out->told_seen, seen);
    out->must_credit &= size != 0;
    if (unlikely(signalled)) {
        out->last_signalled = number;
        take_completions(stream);
    }
    return true;
}

static bool window_is_open(const struct rdma_stream *stream)
{
    return ((stream->out.messages - load_acquire(&stream->in.peer_seen)) & CREDIT_MESSAGE_MASK) <
           stream->peer_window;
}

/* An alarm that came more often than a slow adapter takes a batch would leave nothing merged. */
static uint64_t latest_merging_alarm(const struct rdma_sender *out)
{
    return min_u64(max_u64(LATEST_MERGING_ALARM, POSTS_AN_ALARM * out->post_ns), LATEST_ALARM);
}

static void set_alarm(struct rdma_sender *out, uint64_t now)
{
    uint64_t delay = max_u64((now - min_u64(now, out->burst_began)) / ALARM_SHARE, SOONEST_ALARM);

    out->alarm_set_at = now;
    out->streak_at_alarm = out->streak;
    store_release(&out->alarm,
                  now + min_u64(delay, out->merging ? latest_merging_alarm(out) : LATEST_ALARM));
}

static NOINLINE void hold(struct rdma_sender *out)
{
    uint64_t now = clock_now();

    if (now > out->alarm_set_at + 2 * latest_merging_alarm(out))
        out->burst_began = now;
    set_alarm(out, now);
    rdma_alarm_set();
}

static void post_held(struct rdma_stream *stream)
{
    struct rdma_sender *out = &stream->out;

    while (out->posted != out->tail) {
        size_t size = min_u64(rdma_piece(out->ring, out->posted, out->tail - out->posted),
                              stream->queue.most_message);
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

    /* The least of a run, since the thread may have been preempted in any one. */
    uint64_t took = out->posted_at - before;
    out->post_ns = out->eager ? min_u64(out->post_ns, took) : took;
    out->eager = gap < took ? out->eager + 1 : 0;
    out->merging = out->eager >= EAGER_TO_MERGE;
}

static void offer(struct rdma_stream *stream)
{
    struct rdma_sender *out = &stream->out;

    lock_take(&out->lock);
    bool small = out->accepted - out->posted < out->ring / BATCHES_A_RING;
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

    iov_gather(&after, rdma_send_ring(stream->ledger) + rdma_offset(stream->out.ring, position),
               size);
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

    if (rdma_ring_for(fd) < stream->out.ring) {
        rdma_fail(stream, REASON_OPTION);
        return false;
    }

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

    return stream->out.ring -
           min_u64(stream->out.ring, used + (unlikely(!consumed) ? stream->out.backlog : 0));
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

        size_t piece = rdma_piece(out->ring, out->accepted,
                                  min_u64(min_u64(size, LARGEST_COPY), room_of(stream)));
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
        if (!more || out->accepted - out->tail >= out->ring / BATCHES_A_RING)
            offer(stream);
    }
    store_relaxed(&out->refused, false);
    return SEND_DONE;
}

__attribute__((flatten)) bool rdma_give(struct flow *flow, const void *data, size_t size)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct iovec iov = {(void *)data, size};

    /* The socket layer keeps the first bytes. */
    if (unlikely(stream->out.accepted < RDMA_PREFACE + OPENING_SIZE || size > LARGEST_COPY ||
                 room_of(stream) < size ||
                 rdma_piece(stream->out.ring, stream->out.accepted, size) < size ||
                 !accept_bytes(stream, &(struct iov_cursor){&iov, 0}, size)))
        return false;
    offer(stream);
    store_relaxed(&stream->out.refused, false);
    return true;
}

bool rdma_write_back(struct flow *flow, int fd)
{
    (void)fd;
    return !rdma_stream_of(flow)->out.accepted;
}

bool rdma_has_room(const struct rdma_stream *stream)
{
    return room_of(stream) >= stream->out.ring / CREDIT_SHARE;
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
