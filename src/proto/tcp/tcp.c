/* Starting a connection, and deciding which segments belong to it (RFC 9293, 7323 and 5961). */
#include "proto/tcp/parts.h"

/* Positions start here, so that none that a segment can name is zero or wraps. */
#define FIRST_LAP (UINT64_C(1) << 33)
#define RTT_GUESS (100 * MILLISECOND)
#define CHALLENGE_INTERVAL (500 * MILLISECOND)
#define STAMP_LIFETIME (SECOND * 24 * 24 * 3600)

static struct tcp_queue queue_at(uint32_t seq, uint32_t used, uint32_t size, size_t offset)
{
    uint64_t head = FIRST_LAP + seq;
    return (struct tcp_queue){head, head + used, head, size, (uint32_t)offset};
}

void tcp_init(struct tcp *tcp, const struct tcp_start *start, uint64_t now)
{
    struct tcp_sender *send = &tcp->send;
    struct tcp_receiver *receive = &tcp->receive;

    tcp->terms = start->terms;
    receive->queue = queue_at(start->receive_seq, start->unread, start->receive_size,
                              TCP_STATE_SIZE + start->send_size);
    receive->acknowledged = receive->queue.tail;
    receive->edge = receive->high_edge = min_u64(receive->queue.tail + start->receive_window,
                                                 receive->queue.head + start->receive_size);
    receive->heard_at = now;
    /* The other stack may have owed an ACK. */
    receive_hurry(tcp);

    tcp->recovery.guessed = !start->srtt;
    tcp->recovery.srtt = tcp->recovery.min_rtt = start->srtt ?: RTT_GUESS;
    tcp->recovery.rtt_variance = start->rtt_variance;
    tcp->recovery.reorder_steps = 1;
    tcp->cubic.window = (uint32_t)max_u64(start->congestion_window, start->terms.mss);
    tcp->cubic.threshold = start->threshold;

    send->queue = queue_at(start->send_seq, start->queued, start->send_size, TCP_STATE_SIZE);
    send->capacity = start->send_size;
    send->next = send->asked_at = send->queue.head;
    send->high = send->next + start->sent;
    send->edge = send->next + start->send_window;
    send->widest_window = start->send_window;
    send->sent_at = send->waiting_since = now;
    if (start->sent) {
        flights_append(tcp, start->sent, now);
        /* Nobody knows when they left, so they must give no sample of the round trip. */
        tcp->flights[0].resent = true;
    }
    recovery_arm(tcp, now);
}

/* Answers a segment that does not fit. Without data it may be forged, or be the peer's own answer,
 * so the rate is limited. */
static void challenge(struct tcp *tcp, const struct segment *segment, uint64_t now)
{
    struct tcp_receiver *receive = &tcp->receive;

    if (!segment->size || segment->flags & (SEGMENT_SYN | SEGMENT_RST)) {
        if (receive->challenged_at && now - receive->challenged_at < CHALLENGE_INTERVAL)
            return;
        receive->challenged_at = now;
    }
    receive->ack_at = 0;
}

static bool stamp_is_old(const struct tcp *tcp, const struct segment *segment, uint64_t now)
{
    const struct tcp_receiver *receive = &tcp->receive;

    /* One tick of grace, as in Linux, spares segments that were merely reordered. */
    return tcp->terms.stamps && segment->stamped && receive->recent_at &&
           (int32_t)(segment->stamp - receive->recent) < -1 &&
           now - receive->recent_at < STAMP_LIFETIME;
}

static void take_stamp(struct tcp *tcp, const struct segment *segment, uint64_t start, uint64_t now)
{
    struct tcp_receiver *receive = &tcp->receive;

    if (segment->stamped && start <= receive->acknowledged &&
        (!receive->recent_at || segment->stamp - receive->recent != UINT32_MAX)) {
        receive->recent = segment->stamp;
        receive->recent_at = now;
    }
}

static void take_window(struct tcp *tcp, const struct segment *segment, uint64_t start,
                        uint64_t ack)
{
    struct tcp_sender *send = &tcp->send;
    uint32_t window = (uint32_t)segment->window << tcp->terms.send_scale;

    if (ack > send->queue.head || start > send->edge_seq || ack + window > send->edge ||
        (start == send->edge_seq && !window)) {
        send->edge = ack + window;
        send->edge_seq = start;
        send->widest_window = (uint32_t)max_u64(send->widest_window, window);
    }
}

void tcp_input(struct tcp *tcp, const struct segment *segment, uint64_t now)
{
    struct tcp_sender *send = &tcp->send;
    struct tcp_receiver *receive = &tcp->receive;
    uint64_t start = position_of(segment->seq, receive->queue.tail);
    uint64_t ack = position_of(segment->ack, send->queue.head);
    bool in_window = start + segment->size >= receive->acknowledged && start <= receive->high_edge;

    tcp->counters.segments_in++;
    if (unlikely(segment->flags & SEGMENT_RST)) {
        if (start == receive->queue.tail || start == receive->acknowledged)
            tcp->verdict = TCP_UNUSUAL;
        else if (in_window)
            challenge(tcp, segment, now);
        return;
    }
    if (unlikely(!(segment->flags & (SEGMENT_ACK | SEGMENT_SYN))))
        return;
    if (unlikely(segment->flags & SEGMENT_SYN || ack > send->next ||
                 ack + send->widest_window < send->queue.head)) {
        challenge(tcp, segment, now);
        return;
    }
    if (unlikely(!in_window || stamp_is_old(tcp, segment, now))) {
        if (segment->size && start + segment->size <= receive->queue.tail)
            receive->duplicate = (struct tcp_range){start, start + segment->size};
        challenge(tcp, segment, now);
        return;
    }

    receive->heard_at = now;
    take_stamp(tcp, segment, start, now);
    if (ack >= send->queue.head) {
        take_window(tcp, segment, start, ack);
        recovery_ack(tcp, segment, ack, now);
    }
    if (unlikely(segment->flags & (SEGMENT_FIN | SEGMENT_URG)))
        tcp->verdict = TCP_UNUSUAL;
    else if (segment->size)
        receive_data(tcp, segment, start, now);
    else if (unlikely(start < receive->queue.tail))
        challenge(tcp, segment, now);
}
