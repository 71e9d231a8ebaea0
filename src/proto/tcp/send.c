/* The send queue, what leaves it and when (RFC 9293, and 6675's pipe), and the timers. */
#include "proto/tcp/parts.h"

#define CORK_LIMIT (200 * MILLISECOND)
#define DEVICE_RETRY (100 * MICROSECOND)
#define BURST_TIME MILLISECOND
#define LEAST_RING (UINT32_C(16) * 1024)
#define STREAMING_AFTER (UINT64_C(1) << 20)
#define DEFER_LIMIT (50 * MICROSECOND)

struct output {
    struct tcp *tcp;
    uint64_t now;
    tcp_emit *emit;
    void *context;
};

static uint64_t send_limit(const struct tcp *tcp)
{
    return min_u64(tcp->options.send_limit, tcp->send.capacity);
}

static uint64_t unsent(const struct tcp *tcp)
{
    return tcp->send.queue.tail - tcp->send.next;
}

size_t tcp_room(const struct tcp *tcp)
{
    uint64_t limit = send_limit(tcp), queued = tcp_queued(&tcp->send.queue);
    return queued < limit && unsent(tcp) < tcp->options.unsent_limit ? limit - queued : 0;
}

bool tcp_writable(const struct tcp *tcp)
{
    return tcp_room(tcp) > tcp_queued(&tcp->send.queue) / 2 &&
           2 * unsent(tcp) < tcp->options.unsent_limit;
}

/* In a ring of twice the size, each byte lies where it did or one old size further on. */
static void double_ring(struct tcp *tcp, struct tcp_queue *queue)
{
    struct iovec spans[2];
    bool upper_half = (queue->head - queue->origin) & queue->size;

    tcp_spans(tcp, queue, queue->head, tcp_queued(queue), spans);
    const struct iovec *moving = &spans[!upper_half];
    memcpy((char *)moving->iov_base + queue->size, moving->iov_base, moving->iov_len);
    store_release(&queue->size, 2 * queue->size);
}

/* A steady stream never lets the ring start again, so only a small ring stays in the cache. */
static void fit_ring(struct tcp *tcp, struct tcp_queue *queue, size_t adding)
{
    uint64_t queued = tcp_queued(queue), offset = (queue->head - queue->origin) & (queue->size - 1);

    while (queued + adding > queue->size)
        double_ring(tcp, queue);
    while (queue->size > LEAST_RING && queued + adding <= queue->size / 4 &&
           offset + queued <= queue->size / 2)
        store_release(&queue->size, queue->size / 2);
}

void tcp_write(struct tcp *tcp, const void *bytes, size_t size, uint64_t now)
{
    struct tcp_queue *queue = &tcp->send.queue;

    if (!tcp_queued(queue))
        tcp->send.waiting_since = now;
    queue_rewind(queue);
    fit_ring(tcp, queue, size);
    queue_store(tcp, queue, queue->tail, bytes, size);
    store_release(&queue->tail, queue->tail + size);
}

void tcp_push(struct tcp *tcp)
{
    tcp->send.push_end = tcp->send.queue.tail;
}

/* Only a packet without data carries SACK blocks, so that every full segment has one size. */
static bool transmit(const struct output *out, uint64_t start, uint32_t size)
{
    struct tcp *tcp = out->tcp;
    struct tcp_packet packet;
    struct segment segment = {
        .source = tcp->terms.local_port,
        .destination = tcp->terms.peer_port,
        .seq = (uint32_t)start,
        .ack = (uint32_t)tcp->receive.queue.tail,
        .window = receive_window(tcp),
        .flags = SEGMENT_ACK,
        .stamped = tcp->terms.stamps,
        .stamp = tcp_stamp(&tcp->terms, out->now),
        .echo = tcp->receive.recent,
    };

    if (!size)
        receive_fill_sacks(tcp, &segment);
    else if (size > tcp->terms.mss || start + size == tcp->send.queue.tail)
        segment.flags |= SEGMENT_PSH;
    packet.header_size = (uint32_t)segment_build(&segment, packet.header);
    packet.size = size;
    packet.mss = tcp->terms.mss;
    tcp_spans(tcp, &tcp->send.queue, start, size, packet.payload);
    uint64_t high = tcp->send.high;
    store_release(&tcp->send.high, max_u64(high, start + size));
    if (unlikely(!out->emit(out->context, &packet))) {
        /* The kernel would take these bytes for sent, and wait for a timeout. */
        tcp->send.high = high;
        tcp->send.retry_at = out->now + DEVICE_RETRY;
        return false;
    }
    receive_announced(tcp, &segment, size);
    if (size) {
        tcp->send.sent_at = out->now;
        tcp->send.forced = false;
    }
    return true;
}

static void send_ack(const struct output *out)
{
    const struct tcp_sender *send = &out->tcp->send;
    uint64_t unit = UINT64_C(1) << out->tcp->terms.send_scale;

    /* The peer would refuse a number beyond a window that has shrunk. But an edge that only fell
     * back by rounding may lie before what the peer has, and it would refuse that too. */
    transmit(out, send->next < send->edge + unit ? send->next : send->edge, 0);
}

/* How much of `wanted` may leave as one packet: all of it, or whole segments. */
static uint32_t allowance(struct tcp *tcp, uint64_t wanted)
{
    const struct tcp_sender *send = &tcp->send;
    uint64_t mss = tcp->terms.mss, window = tcp->cubic.window;
    uint64_t pipe = send->next - send->queue.head - send->sacked - send->lost;
    uint64_t room = max_u64(window > pipe ? window - pipe : 0, send->forced ? mss : 0);

    if (wanted > room)
        tcp->cubic.limited_until = send->next + room;
    if (wanted <= mss)
        return wanted <= room ? (uint32_t)wanted : 0;
    /* A burst is lost as a whole, so it takes at most half of the window. On a slow path it is
     * also kept short in time. */
    uint64_t burst = min_u64(window / 2, window * BURST_TIME / (tcp->recovery.min_rtt + 1));
    burst = min_u64(max_u64(burst, 2 * mss), max_u64(tcp->options.burst_limit, mss));
    room = min_u64(room, burst);
    return (uint32_t)(wanted <= room ? wanted : room - room % mss);
}

static bool resend(const struct output *out, uint64_t start, uint32_t size)
{
    struct tcp_flight *flight = size ? flights_isolate(out->tcp, start, start + size) : NULL;

    if (!flight || !transmit(out, start, size))
        return false;
    recovery_resent(out->tcp, flight, out->now);
    return true;
}

static bool resend_lost(const struct output *out)
{
    struct tcp *tcp = out->tcp;
    /* Into a window that has shrunk to nothing, the first byte goes as a probe. */
    uint64_t edge = max_u64(tcp->send.edge, tcp->send.queue.head + 1);

    flights_each(flight, tcp)
    {
        if (flight->start >= edge)
            break;
        if (flight->lost)
            return resend(out, flight->start,
                          allowance(tcp, min_u64(flight->size, edge - flight->start)));
    }
    return false;
}

/* Whether a segment shorter than the MSS may leave, and end at `end`. */
static bool may_send_short(const struct output *out, uint64_t end)
{
    struct tcp *tcp = out->tcp;
    struct tcp_sender *send = &tcp->send;

    if (end < send->queue.tail) /* the peer's window cuts it short */
        return send->next == send->queue.head && end - send->next < tcp->terms.mss;
    if (end - (end - send->next) % tcp->terms.mss < send->push_end)
        return true;
    if (tcp->options.cork) {
        if (!send->corked_at)
            send->corked_at = out->now;
        return false;
    }
    /* Nagle's rule in Minshall's form: one short segment may be unacknowledged. */
    return tcp->options.no_delay || send->small_end <= send->queue.head;
}

/* A packet costs much the same whatever its size. So in a long one-way stream of large writes, what
 * is left of one write waits for the next. */
static bool should_defer(const struct output *out, uint32_t size)
{
    const struct tcp *tcp = out->tcp;
    const struct tcp_sender *send = &tcp->send;

    return send->bursting && size == unsent(tcp) &&
           size + tcp->terms.mss <= tcp->options.burst_limit && !tcp->options.no_delay &&
           !send->forced && send->next != send->queue.head && send->next >= send->push_end &&
           send->next >= send->asked_at + STREAMING_AFTER && out->now < send->sent_at + DEFER_LIMIT;
}

static bool send_new(const struct output *out)
{
    struct tcp *tcp = out->tcp;
    struct tcp_sender *send = &tcp->send;
    uint64_t end = min_u64(send->queue.tail, send->edge);

    if (end <= send->next)
        return false;
    uint32_t size = allowance(tcp, end - send->next), rest = size % tcp->terms.mss;
    if ((send->deferred = should_defer(out, size)))
        return false;
    if (rest && !may_send_short(out, end)) {
        size -= rest;
        rest = 0;
    }
    if (!size || !transmit(out, send->next, size))
        return false;
    flights_append(tcp, size, out->now);
    send->bursting = size > tcp->terms.mss && size > tcp->options.burst_limit / 2;
    if (rest)
        send->small_end = send->next;
    if (!unsent(tcp))
        send->corked_at = 0;
    if (send->timer != TCP_TIMER_REORDER &&
        (send->timer != TCP_TIMER_RETRANSMIT || !(send->backoff || tcp->recovery.probed)))
        recovery_arm(tcp, out->now);
    return true;
}

/* A tail loss probe draws an ACK: new data if there is any, or else the last segment again. */
static void probe_tail(const struct output *out)
{
    struct tcp *tcp = out->tcp;
    const struct tcp_flight *last = &tcp->flights[tcp->send.last - 1];

    tcp->recovery.probed = tcp->send.forced = true;
    if (tcp->send.lost || send_new(out))
        return;
    last -= last->sacked;
    uint32_t size = (uint32_t)min_u64(last->size, tcp->terms.mss);
    uint64_t end = flight_end(last);
    if (resend(out, end - size, size) && !tcp->recovery.end)
        tcp->recovery.probe_end = end;
}

static void run_timer(const struct output *out)
{
    struct tcp *tcp = out->tcp;
    struct tcp_sender *send = &tcp->send;

    switch (send->timer) {
    case TCP_TIMER_REORDER:
        recovery_detect_loss(tcp, out->now);
        return;
    case TCP_TIMER_PROBE:
        probe_tail(out);
        break;
    case TCP_TIMER_RETRANSMIT:
        recovery_timeout(tcp);
        send->backoff += send->backoff < UINT8_MAX;
        break;
    default:
        /* An old sequence number draws an ACK, and with it the window. */
        transmit(out, send->queue.head - 1, 0);
        send->backoff += send->backoff < UINT8_MAX;
        break;
    }
    recovery_arm(tcp, out->now);
}

static uint64_t after(uint64_t time, uint64_t limit)
{
    return limit == FOREVER ? FOREVER : time + limit;
}

static uint64_t verdict_time(const struct tcp *tcp)
{
    if (tcp_queued(&tcp->send.queue))
        return after(tcp->send.waiting_since, tcp->options.stall_limit);
    return after(tcp->receive.heard_at, tcp->options.idle_limit);
}

void tcp_output(struct tcp *tcp, uint64_t now, tcp_emit *emit, void *context)
{
    const struct output out = {tcp, now, emit, context};
    struct tcp_sender *send = &tcp->send;

    if (unlikely(now >= verdict_time(tcp)) && !tcp->verdict)
        tcp->verdict = tcp_queued(&send->queue) ? TCP_STALLED : TCP_IDLE;
    if (unlikely(now < send->retry_at))
        return;
    send->retry_at = 0;
    send->deferred = false;
    if (unlikely(receive_has_sacks(tcp)) && now >= tcp->receive.ack_at)
        send_ack(&out);
    if (unlikely(now >= send->timer_at))
        run_timer(&out);
    if (unlikely(send->corked_at) && now - send->corked_at >= CORK_LIMIT) {
        send->corked_at = 0;
        tcp_push(tcp);
    }

    while (unlikely(send->lost) && resend_lost(&out))
        ;
    if (unsent(tcp) && !send->lost) {
        if (send->next == send->queue.head)
            cubic_restart(tcp, now - send->sent_at);
        if (unlikely(send->timer == TCP_TIMER_PERSIST) && send->edge > send->next) {
            send->backoff = 0;
            recovery_arm(tcp, now);
        }
        while (send_new(&out))
            ;
        if (send->timer == TCP_TIMER_NONE && send->edge <= send->next) {
            send->timer = TCP_TIMER_PERSIST;
            send->timer_at = now + recovery_rto(tcp);
        }
    }
    if (now >= tcp->receive.ack_at && !send->retry_at)
        send_ack(&out);
}

uint64_t tcp_deadline(const struct tcp *tcp)
{
    const struct tcp_sender *send = &tcp->send;
    uint64_t deadline = min_u64(min_u64(tcp->receive.ack_at, send->timer_at), verdict_time(tcp));

    if (unlikely(send->corked_at))
        deadline = min_u64(deadline, send->corked_at + CORK_LIMIT);
    if (send->deferred)
        deadline = min_u64(deadline, send->sent_at + DEFER_LIMIT);
    return unlikely(send->retry_at) ? send->retry_at : deadline;
}
