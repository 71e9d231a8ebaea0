/* Reassembly, the receive window, and when to acknowledge.
 *
 * A burst is acknowledged once: when the stream pauses, or after ACK_BYTES. A sender that has
 * filled its congestion window pauses, so it never waits longer than BURST_GAP. */
#include "proto/tcp/parts.h"

#define ACK_BYTES (UINT64_C(128) * 1024)
#define BURST_GAP (50 * MICROSECOND)
#define ACK_DELAY MILLISECOND
#define QUICK_ACKS 16

static uint64_t buffer_limit(const struct tcp *tcp)
{
    /* A limit below the window's unit would keep the window shut for ever. */
    uint64_t limit = max_u64(tcp->options.receive_limit, UINT64_C(2) << tcp->terms.receive_scale);
    return min_u64(limit, tcp->receive.queue.size);
}

/* The sender is starting or recovering, and needs its ACKs without delay. */
void receive_hurry(struct tcp *tcp)
{
    tcp->receive.ack_at = 0;
    tcp->receive.quick_acks = QUICK_ACKS;
}

static void remove_islands(struct tcp *tcp, uint32_t from, uint32_t to)
{
    memmove(tcp->islands + from, tcp->islands + to,
            (tcp->receive.island_count - to) * sizeof *tcp->islands);
    tcp->receive.island_count -= to - from;
}

/* Returns false if there is no room to remember the range. */
static bool add_island(struct tcp *tcp, uint64_t start, uint64_t end)
{
    struct tcp_receiver *receive = &tcp->receive;
    struct tcp_island *islands = tcp->islands;
    uint32_t to = receive->island_count;

    while (to && islands[to - 1].start > end)
        to--;
    uint32_t from = to;
    while (from && islands[from - 1].end >= start)
        from--;

    if (from == to) {
        if (receive->island_count == TCP_ISLANDS_MAX)
            return false;
        memmove(islands + to + 1, islands + to, (receive->island_count++ - to) * sizeof *islands);
    } else {
        if (start >= islands[from].start && end <= islands[from].end)
            receive->duplicate = (struct tcp_range){start, end};
        start = min_u64(start, islands[from].start);
        end = max_u64(end, islands[to - 1].end);
        remove_islands(tcp, from + 1, to);
    }
    islands[from] = (struct tcp_island){start, end, tcp->counters.segments_in};
    return true;
}

/* Returns where the stream ends once it has joined the islands that `end` reaches. */
static uint64_t join_islands(struct tcp *tcp, uint64_t end)
{
    uint32_t joined = 0;

    while (joined < tcp->receive.island_count && tcp->islands[joined].start <= end)
        end = max_u64(end, tcp->islands[joined++].end);
    remove_islands(tcp, 0, joined);
    return end;
}

static void schedule_ack(struct tcp *tcp, uint64_t now)
{
    struct tcp_receiver *receive = &tcp->receive;
    uint64_t owed = receive->queue.tail - receive->acknowledged;
    bool answer_likely = receive->interactive && owed < ACK_BYTES / 8;

    if (receive->ack_at == FOREVER)
        receive->owed_since = now;
    if (!receive->ack_at || owed >= min_u64(ACK_BYTES, buffer_limit(tcp) / 4) ||
        receive->queue.tail + tcp->terms.mss > receive->edge ||
        (receive->quick_acks && !answer_likely))
        receive->ack_at = 0;
    else if (answer_likely)
        receive->ack_at = receive->owed_since + ACK_DELAY;
    else
        receive->ack_at = min_u64(now + BURST_GAP, receive->owed_since + ACK_DELAY);
}

void receive_data(struct tcp *tcp, const struct segment *segment, uint64_t start, uint64_t now)
{
    struct tcp_receiver *receive = &tcp->receive;
    struct tcp_queue *queue = &receive->queue;
    uint64_t from = max_u64(start, queue->tail);
    uint64_t end = min_u64(start + segment->size, receive->high_edge);

    if (unlikely(start < queue->tail))
        receive->duplicate = (struct tcp_range){start, min_u64(end, queue->tail)};
    if (unlikely(end <= from || end - from < segment->size))
        receive->ack_at = 0;
    if (unlikely(end <= from))
        return;

    if (likely(!receive->island_count))
        queue_rewind(queue);
    bool in_order = from == queue->tail;
    if (unlikely(!in_order || receive->island_count))
        receive_hurry(tcp);
    if (unlikely(!in_order) && !add_island(tcp, from, end))
        return;
    queue_store(tcp, queue, from, segment->payload + (from - start), end - from);
    if (likely(in_order)) {
        if (unlikely(receive->island_count))
            end = join_islands(tcp, end);
        tcp->counters.bytes_in += end - from;
        store_release(&queue->tail, end);
        tcp->send.asked_at = tcp->send.queue.tail;
        schedule_ack(tcp, now);
    }
}

bool receive_has_sacks(const struct tcp *tcp)
{
    return tcp->receive.island_count || tcp->receive.duplicate.end;
}

static void add_sack(struct segment *segment, uint64_t start, uint64_t end)
{
    segment->sacks[segment->sack_count].start = (uint32_t)start;
    segment->sacks[segment->sack_count++].end = (uint32_t)end;
}

/* A duplicate comes first (RFC 2883), then the islands that grew last (RFC 2018). */
void receive_fill_sacks(const struct tcp *tcp, struct segment *segment)
{
    const struct tcp_receiver *receive = &tcp->receive;
    uint64_t before = UINT64_MAX;

    if (receive->duplicate.end)
        add_sack(segment, receive->duplicate.start, receive->duplicate.end);
    while (segment->sack_count < TCP_SACKS_MAX - tcp->terms.stamps) {
        const struct tcp_island *best = NULL;
        for (const struct tcp_island *island = tcp->islands;
             island < tcp->islands + receive->island_count; island++)
            if (island->touched < before && (!best || island->touched > best->touched))
                best = island;
        if (!best)
            return;
        add_sack(segment, best->start, best->end);
        before = best->touched;
    }
}

/* The window field. Its edge moves only by a useful amount, which avoids silly windows. */
uint16_t receive_window(const struct tcp *tcp)
{
    const struct tcp_receiver *receive = &tcp->receive;
    uint64_t limit = buffer_limit(tcp), edge = receive->queue.head + limit;

    if (edge < receive->high_edge + min_u64(limit / 2, tcp->terms.mss))
        edge = receive->high_edge;
    return (uint16_t)min_u64((edge - receive->queue.tail) >> tcp->terms.receive_scale, UINT16_MAX);
}

static uint64_t edge_of(const struct tcp *tcp, uint16_t window)
{
    return tcp->receive.queue.tail + ((uint64_t)window << tcp->terms.receive_scale);
}

void receive_announced(struct tcp *tcp, const struct segment *segment, bool with_data)
{
    struct tcp_receiver *receive = &tcp->receive;

    if (receive->acknowledged != receive->queue.tail && !with_data) {
        receive->interactive = false;
        receive->quick_acks -= receive->quick_acks > 0;
    } else if (with_data) {
        receive->interactive = true;
    }
    tcp->counters.acks_out += !with_data || receive->acknowledged != receive->queue.tail;
    receive->acknowledged = receive->queue.tail;
    receive->edge = edge_of(tcp, segment->window);
    receive->high_edge = max_u64(receive->high_edge, receive->edge);
    receive->ack_at = FOREVER;
    receive->duplicate.end = 0;
}

void tcp_consume(struct tcp *tcp, size_t size)
{
    struct tcp_receiver *receive = &tcp->receive;
    uint64_t tail = receive->queue.tail, left = max_u64(receive->edge, tail) - tail;

    store_release(&receive->queue.head, receive->queue.head + size);
    /* A window that has doubled is worth a segment of its own. */
    if (unlikely(left <= buffer_limit(tcp) / 2) &&
        edge_of(tcp, receive_window(tcp)) - tail > 2 * left)
        receive->ack_at = 0;
}

void tcp_hasten_ack(struct tcp *tcp)
{
    if (tcp->receive.ack_at != FOREVER)
        tcp->receive.ack_at = 0;
}
