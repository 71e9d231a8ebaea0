/* What an ACK says: the round trip (RFC 6298), what was delivered (RFC 2018), what was lost
 * (RACK-TLP, RFC 8985), and whether a recovery was needless (RFC 3522 and 3708). */
#include "proto/tcp/parts.h"

#define RTO_MIN (200 * MILLISECOND)
#define RTO_MAX (120 * SECOND)
#define PROBE_SLACK (2 * MILLISECOND)
#define BACKOFF_MAX 10
#define DUPLICATE_THRESHOLD 3
#define REORDER_PERSIST 16

uint64_t recovery_rto(const struct tcp *tcp)
{
    uint64_t rto = tcp->recovery.srtt + max_u64(4 * tcp->recovery.rtt_variance, RTO_MIN);
    return min_u64(rto << min_u64(tcp->send.backoff, BACKOFF_MAX), RTO_MAX);
}

static void set_timer(struct tcp *tcp, enum tcp_timer timer, uint64_t at)
{
    tcp->send.timer = timer;
    tcp->send.timer_at = at;
}

/* Starts the timer that watches the bytes in flight. */
void recovery_arm(struct tcp *tcp, uint64_t now)
{
    uint64_t flying = tcp->send.next - tcp->send.queue.head;

    if (!flying) {
        set_timer(tcp, TCP_TIMER_NONE, FOREVER);
        return;
    }
    uint64_t rto = recovery_rto(tcp), probe = 2 * tcp->recovery.srtt + PROBE_SLACK;
    /* The peer may delay its ACK of a lone segment, and then the probe would be no sooner. */
    if (tcp->recovery.probed || tcp->send.backoff || flying <= tcp->terms.mss || probe >= rto)
        set_timer(tcp, TCP_TIMER_RETRANSMIT, now + rto);
    else
        set_timer(tcp, TCP_TIMER_PROBE, now + probe);
}

static void take_rtt(struct tcp *tcp, uint64_t rtt)
{
    struct tcp_recovery *recovery = &tcp->recovery;

    if (unlikely(recovery->guessed)) {
        recovery->guessed = false;
        recovery->srtt = recovery->min_rtt = rtt;
        recovery->rtt_variance = rtt / 2;
    }
    uint64_t error = max_u64(rtt, recovery->srtt) - min_u64(rtt, recovery->srtt);

    recovery->rtt_variance = (3 * recovery->rtt_variance + error) / 4;
    recovery->srtt = (7 * recovery->srtt + rtt) / 8;
    recovery->min_rtt = min_u64(recovery->min_rtt, rtt);
    cubic_sample(tcp, rtt);
}

static bool sent_before_newest(const struct tcp_recovery *recovery, uint64_t sent_at, uint64_t end)
{
    return sent_at < recovery->newest_sent_at ||
           (sent_at == recovery->newest_sent_at && end < recovery->newest_end);
}

/* What one ACK newly covers. */
struct delivery {
    uint64_t now;
    uint64_t highest;
    uint64_t rtt; /* of the last flight that was sent only once, or FOREVER */
};

static void deliver(struct tcp *tcp, const struct tcp_flight *flight, uint64_t end,
                    struct delivery *delivery)
{
    struct tcp_recovery *recovery = &tcp->recovery;
    uint64_t rtt = delivery->now - flight->sent_at;

    delivery->highest = max_u64(delivery->highest, end);
    if (!flight->resent) {
        delivery->rtt = min_u64(delivery->rtt, rtt);
        recovery->reordering |= end < recovery->highest_delivered;
    } else if (rtt < recovery->min_rtt || !flight->sent_at) {
        return; /* an earlier copy arrived */
    }
    if (!sent_before_newest(recovery, flight->sent_at, end)) {
        recovery->newest_sent_at = flight->sent_at;
        recovery->newest_end = end;
        recovery->newest_rtt = rtt;
    }
}

static void undo(struct tcp *tcp)
{
    struct tcp_recovery *recovery = &tcp->recovery;

    tcp->cubic.window = (uint32_t)max_u64(tcp->cubic.window, recovery->undo_window);
    tcp->cubic.threshold = (uint32_t)max_u64(tcp->cubic.threshold, recovery->undo_threshold);
    tcp->cubic.epoch = 0;
    recovery->undo_start = recovery->end = 0;
    flights_each(flight, tcp) flights_mark(tcp, flight, flight->sacked, false);
}

static void take_duplicate(struct tcp *tcp, uint64_t start, uint64_t end)
{
    struct tcp_recovery *recovery = &tcp->recovery;

    if (end == recovery->probe_end) {
        recovery->probe_end = 0;
        return;
    }
    recovery->reordering = true;
    if (tcp->send.queue.head >= recovery->widened_until) {
        recovery->widened_until = tcp->send.next;
        recovery->reorder_steps += recovery->reorder_steps < UINT8_MAX;
        recovery->reorder_persist = REORDER_PERSIST;
    }
    if (recovery->undo_start && start >= recovery->undo_start && recovery->undo_bytes) {
        recovery->undo_bytes -= (uint32_t)min_u64(recovery->undo_bytes, end - start);
        if (!recovery->undo_bytes)
            undo(tcp);
    }
}

static void take_sacks(struct tcp *tcp, const struct segment *segment, uint64_t ack,
                       struct delivery *delivery)
{
    for (unsigned i = 0; i < segment->sack_count; i++) {
        uint64_t start = position_of(segment->sacks[i].start, ack);
        uint64_t end = position_of(segment->sacks[i].end, ack);

        if (start >= end || end > tcp->send.next)
            continue;
        if (i == 0 && (end <= ack || (segment->sack_count > 1 &&
                                      start >= position_of(segment->sacks[1].start, ack) &&
                                      end <= position_of(segment->sacks[1].end, ack)))) {
            take_duplicate(tcp, start, end);
            continue;
        }
        struct tcp_flight *flight = start > ack ? flights_isolate(tcp, start, end) : NULL;
        for (; flight && start < end; start += flight++->size) {
            if (!flight->sacked)
                deliver(tcp, flight, flight_end(flight), delivery);
            flights_mark(tcp, flight, true, false);
        }
    }
    flights_join_sacked(tcp);
}

static void begin_recovery(struct tcp *tcp)
{
    struct tcp_recovery *recovery = &tcp->recovery;

    if (!recovery->end) {
        recovery->undo_start = tcp->send.queue.head;
        recovery->undo_window = tcp->cubic.window;
        recovery->undo_threshold = tcp->cubic.threshold;
        recovery->undo_bytes = 0;
        recovery->after_timeout = false;
        recovery->probe_end = 0;
        recovery->end = tcp->send.next;
        cubic_reduce(tcp);
        tcp->send.forced = true;
    }
}

static uint64_t reorder_window(const struct tcp *tcp)
{
    const struct tcp_recovery *recovery = &tcp->recovery;

    if (!recovery->reordering &&
        (recovery->end || tcp->send.sacked >= DUPLICATE_THRESHOLD * tcp->terms.mss))
        return 0;
    return min_u64(recovery->reorder_steps * recovery->min_rtt / 4, recovery->srtt);
}

/* A flight is lost once a later one was delivered, and a round trip and a little more have passed.
 * This sets the timer too. */
void recovery_detect_loss(struct tcp *tcp, uint64_t now)
{
    const struct tcp_recovery *recovery = &tcp->recovery;
    uint64_t patience = recovery->newest_rtt + reorder_window(tcp), next = FOREVER;

    flights_each(flight, tcp)
    {
        if (flight->sacked || flight->lost ||
            !sent_before_newest(recovery, flight->sent_at, flight_end(flight)))
            continue;
        if (flight->sent_at + patience <= now) {
            flights_mark(tcp, flight, false, true);
            begin_recovery(tcp);
        } else {
            next = min_u64(next, flight->sent_at + patience);
        }
    }
    if (next != FOREVER)
        set_timer(tcp, TCP_TIMER_REORDER, next);
    else
        recovery_arm(tcp, now);
}

void recovery_resent(struct tcp *tcp, struct tcp_flight *flight, uint64_t now)
{
    struct tcp_recovery *recovery = &tcp->recovery;

    if (!recovery->undo_bytes)
        recovery->undo_stamp = tcp_stamp(&tcp->terms, now);
    recovery->undo_bytes += flight->size;
    tcp->counters.retransmissions += (flight->size + tcp->terms.mss - 1U) / tcp->terms.mss;
    flights_mark(tcp, flight, false, false);
    flight->resent = true;
    flight->sent_at = now;
}

void recovery_timeout(struct tcp *tcp)
{
    begin_recovery(tcp);
    tcp->recovery.end = tcp->send.next;
    tcp->recovery.after_timeout = true;
    tcp->cubic.window = tcp->terms.mss;
    tcp->cubic.epoch = 0;
    tcp->counters.timeouts++;
    flights_lose_all(tcp);
}

static void advance(struct tcp *tcp, const struct segment *segment, uint64_t ack, uint64_t now)
{
    struct tcp_sender *send = &tcp->send;
    struct tcp_recovery *recovery = &tcp->recovery;
    uint64_t head = send->queue.head;

    store_release(&send->queue.head, ack);
    tcp->counters.bytes_out += ack - head;
    send->waiting_since = now;
    send->backoff = 0;
    if (likely(!recovery->end || recovery->after_timeout))
        cubic_grow(tcp, (uint32_t)(ack - head), now);

    if (unlikely(recovery->end)) {
        /* The hole was filled by a segment older than our first retransmission. */
        if (head == recovery->undo_start &&
            (!recovery->undo_bytes || (tcp->terms.stamps && segment->stamped && segment->echo &&
                                       (int32_t)(segment->echo - recovery->undo_stamp) < 0))) {
            undo(tcp);
        } else if (ack >= recovery->end) {
            recovery->end = 0;
            if (recovery->reorder_persist && !--recovery->reorder_persist)
                recovery->reorder_steps = 1;
        }
    } else if (unlikely(recovery->probe_end) && ack > recovery->probe_end) {
        /* No duplicate was reported, so the probe repaired a real loss. */
        recovery->probe_end = 0;
        cubic_reduce(tcp);
    }
}

void recovery_ack(struct tcp *tcp, const struct segment *segment, uint64_t ack, uint64_t now)
{
    struct tcp_sender *send = &tcp->send;
    struct tcp_recovery *recovery = &tcp->recovery;
    struct delivery delivery = {.now = now, .rtt = FOREVER};
    bool advanced = ack > send->queue.head;

    if (advanced) {
        flights_each(flight, tcp)
        {
            if (flight->start >= ack)
                break;
            if (!flight->sacked)
                deliver(tcp, flight, min_u64(flight_end(flight), ack), &delivery);
        }
        flights_drop_before(tcp, ack);
    }
    if (unlikely(segment->sack_count))
        take_sacks(tcp, segment, ack, &delivery);
    if (!advanced && !delivery.highest)
        return;

    recovery->highest_delivered = max_u64(recovery->highest_delivered, delivery.highest);
    recovery->probed = false;
    if (delivery.rtt != FOREVER)
        take_rtt(tcp, delivery.rtt);
    if (advanced)
        advance(tcp, segment, ack, now);
    /* The peer has dropped what it reported, as it does when it changes stacks. */
    if (unlikely(send->sacked) && tcp->flights[send->first].sacked) {
        begin_recovery(tcp);
        flights_lose_all(tcp);
    }
    if (unlikely(send->sacked || recovery->end))
        recovery_detect_loss(tcp, now);
    else
        recovery_arm(tcp, now);
}
