/* A connection's bytes and timers.
 *
 * Whoever is at hand runs the engine: the program in its calls, or else the service thread at each
 * tick. A connection that cannot wait for a tick is **hurried**, and served every millisecond. */
#include <poll.h>

#include "path/wire/stream.h"
#include "proc/service.h"

#define HURRY_TICK MILLISECOND
#define LOOKS_A_CLOCK 32
#define SETTLE_WAIT (200 * MILLISECOND)

/* Under wire_lock. */
static struct list hurried;
static uint32_t ending_count;

void wire_stream_after_fork(void)
{
    hurried = (struct list){0};
    ending_count = 0;
}

static struct wire_stream *stream_of_tap(struct wire_tap *tap)
{
    return container_of(tap, struct wire_stream, tap);
}

static bool emit(void *context, struct tcp_packet *packet)
{
    struct wire_stream *stream = context;
    struct wire_packet out = {.header = packet->header,
                              .header_size = packet->header_size,
                              .payload = packet->payload,
                              .pieces = packet->payload[1].iov_len ? 2 : 1,
                              .payload_size = packet->size,
                              .segment_size = (uint16_t)packet->mss};

    if (unlikely(!wire_stream_has_route(stream))) {
        flow_leave(&stream->flow, REASON_ROUTE);
        return false;
    }
    return wire_send(&stream->route, &out) == 0;
}

/* Under the lock. */
static void output(struct wire_stream *stream, uint64_t now)
{
    static const enum reason reasons[] = {
        [TCP_UNUSUAL] = REASON_SHUTDOWN, [TCP_STALLED] = REASON_SILENT, [TCP_IDLE] = REASON_COLD};
    struct tcp *tcp = &stream->connection->tcp;

    stream->now = now;
    if (likely(stream->running))
        tcp_output(tcp, now, emit, stream);
    if (unlikely(tcp->verdict))
        flow_leave(&stream->flow, reasons[tcp->verdict]);
    store_relaxed(&stream->deadline, stream->flow.reason ? FOREVER : tcp_deadline(tcp));
}

/* A delayed ACK can wait for a tick: the kernel's would take longer. */
static bool needs_hurry(const struct wire_stream *stream)
{
    const struct tcp_sender *send = &stream->connection->tcp.send;

    if (!stream->running || stream->flow.reason)
        return false;
    if (send->timer == TCP_TIMER_PROBE || send->timer == TCP_TIMER_REORDER)
        return true;
    return send->next != send->queue.tail && send->timer != TCP_TIMER_PERSIST &&
           !(send->corked_at && stream->connection->tcp.options.cork);
}

static uint64_t serve_hurried(uint64_t now)
{
    if (!load_relaxed(&hurried.first))
        return FOREVER;
    wire_pump();
    lock_take(&wire_lock);
    list_each (struct wire_stream, stream, &hurried, hurried) {
        lock_take(&stream->lock);
        output(stream, clock_now());
        if (!needs_hurry(stream) && !exchange(&stream->unattended, false))
            list_remove(&hurried, &stream->hurried);
        lock_release(&stream->lock);
    }
    bool again = hurried.first;
    lock_release(&wire_lock);
    return again ? now + HURRY_TICK : FOREVER;
}

/* Under wire_lock. */
static void hurry(struct wire_stream *stream)
{
    bool first = !hurried.first;

    if (!link_listed(&stream->hurried))
        list_append(&hurried, &stream->hurried);
    if (first)
        service_chore(serve_hurried);
}

void wire_stream_stop_hurrying(struct wire_stream *stream)
{
    lock_take(&wire_lock);
    list_remove(&hurried, &stream->hurried);
    lock_release(&wire_lock);
}

/* Without wire_lock: runs the engine and releases its lock. */
static void output_and_unlock(struct wire_stream *stream, uint64_t now)
{
    output(stream, now);
    bool wanted = unlikely(needs_hurry(stream)) && !link_listed(&stream->hurried);
    lock_release(&stream->lock);
    if (wanted) {
        lock_take(&wire_lock);
        hurry(stream);
        lock_release(&wire_lock);
    }
}

void wire_stream_run(struct wire_stream *stream, bool acknowledge)
{
    lock_take(&stream->lock);
    if (acknowledge && stream->running)
        tcp_hasten_ack(&stream->connection->tcp);
    output_and_unlock(stream, clock_now());
}

void wire_stream_ended(struct wire_stream *stream)
{
    if (exchange(&stream->ending, false) && fetch_sub(&ending_count, 1) == 1)
        futex_wake(&ending_count);
}

void wire_stream_settle(void)
{
    uint64_t deadline = 0;

    wire_pump();
    for (uint32_t count; (count = load_acquire(&ending_count));) {
        uint64_t now = clock_now();
        deadline = deadline ?: now + SETTLE_WAIT;
        if (now >= deadline)
            return;
        futex_wait(&ending_count, count, deadline - now);
    }
}

void wire_stream_advance(struct wire_stream *stream)
{
    stream->called = true;
    wire_pump();
    /* A program that spins would spend most of its time on the exact clock. */
    uint64_t now = ++stream->looks % LOOKS_A_CLOCK ? clock_coarse() : clock_now();
    if (unlikely(now >= load_relaxed(&stream->deadline)))
        wire_stream_run(stream, false);
}

static void keep_leftover(struct wire_stream *stream, const struct packet *packet)
{
    struct connection *connection = stream->connection;
    uint32_t size =
        (uint32_t)packet_ip_size(packet->ip) + packet->header_size + packet->payload_size;
    uint32_t used = connection->leftovers_used;

    if (used + sizeof size + size > LEFTOVERS_SIZE)
        return;
    char *at = connection_leftovers(connection, stream->size) + used;
    memcpy(mempcpy(at, &size, sizeof size), packet->ip, size);
    store_release(&connection->leftovers_used, used + (uint32_t)sizeof size + size);
}

/* The peer repeats a FIN that we are slow to answer. The kernel would acknowledge each, and the
 * second ACK could draw a reset from a peer that has forgotten the connection. */
static bool repeats_fin(struct wire_stream *stream, const struct segment *segment)
{
    uint64_t fin = (uint64_t)segment->seq << 32 | (segment->size + 1);

    return segment->flags & SEGMENT_FIN && exchange(&stream->last_fin, fin) == fin;
}

static void deliver(struct wire_tap *tap, const struct wire_frame *frame)
{
    struct wire_stream *stream = stream_of_tap(tap);
    const struct packet *packet = &frame->packet;
    struct segment segment;

    if (!stream->connection ||
        !segment_parse(packet->transport, packet->header_size + packet->payload_size, &segment))
        return;

    struct tcp *tcp = &stream->connection->tcp;
    lock_take(&stream->lock);
    if (likely(stream->running)) {
        tcp_input(tcp, &segment, stream->now = clock_now());
        if (unlikely(tcp->verdict == TCP_UNUSUAL)) {
            stream->running = false;
            stream->ending = true;
            fetch_add(&ending_count, 1);
        }
    }
    if (unlikely(!stream->running) && !repeats_fin(stream, &segment))
        keep_leftover(stream, packet);
    lock_release(&stream->lock);
}

static void flush(struct wire_tap *tap)
{
    struct wire_stream *stream = stream_of_tap(tap);

    if (!stream->connection)
        return;
    lock_take(&stream->lock);
    if (unlikely(self.is_library) && stream->away && stream->running) {
        stream->unattended = true;
        tcp_hasten_ack(&stream->connection->tcp);
    }
    output(stream, stream->now);
    if (unlikely(stream->unattended || needs_hurry(stream)))
        hurry(stream);
    lock_release(&stream->lock);
}

static void learned(struct wire_tap *tap, const struct wire_route *route, const struct packet *sent)
{
    struct wire_stream *stream = stream_of_tap(tap);

    lock_take(&stream->lock);
    if (address_compare(&sent->source, &stream->ends.local) ||
        address_compare(&sent->destination, &stream->ends.peer))
        stream->translated = true;
    /* After a change, incoming packets too must pass the firewall again. */
    else if (!stream->connection || generation_holds(stream->route.generation))
        stream->route = *route;
    lock_release(&stream->lock);
}

const struct wire_tap_ops wire_stream_tap_ops = {deliver, flush, learned};

enum send_result wire_stream_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                                  bool more, size_t *sent)
{
    struct wire_stream *stream = wire_stream_of(flow);
    struct tcp *tcp = &stream->connection->tcp;

    (void)fd;
    stream->called = true;
    while (size) {
        /* A reset that has arrived must fail the send. */
        wire_pump();
        lock_take(&stream->lock);
        if (unlikely(!stream->running)) {
            lock_release(&stream->lock);
            return SEND_KERNEL;
        }
        uint64_t now = clock_now();
        size_t step = min_u64(min_u64(size, tcp_room(tcp)), tcp->options.burst_limit);

        for (size_t left = step; left;) {
            struct iovec piece = iov_next(data, left);
            tcp_write(tcp, piece.iov_base, piece.iov_len, now);
            left -= piece.iov_len;
        }
        *sent += step;
        size -= step;
        /* The tail of one step waits for the next. */
        tcp->options.cork = stream->cork || more || (size && step);
        output_and_unlock(stream, now);
        if (!step)
            return SEND_FULL;
    }
    return SEND_DONE;
}

void wire_stream_push(struct flow *flow, int fd)
{
    struct wire_stream *stream = wire_stream_of(flow);

    (void)fd;
    lock_take(&stream->lock);
    if (stream->running)
        tcp_push(&stream->connection->tcp);
    output_and_unlock(stream, clock_now());
}

bool wire_stream_writable(struct flow *flow)
{
    struct wire_stream *stream = wire_stream_of(flow);

    return tcp_writable(&stream->connection->tcp);
}

/* Needs no lock: while the queue has bytes, only the reader moves them or its origin. */
void wire_stream_peek(struct flow *flow, struct stream_view *view)
{
    struct wire_stream *stream = wire_stream_of(flow);
    struct tcp *tcp = &stream->connection->tcp;
    const struct tcp_queue *queue = &tcp->receive.queue;

    if (unlikely(load_relaxed(&tcp->send.deferred)))
        wire_stream_push(flow, -1);
    wire_stream_advance(stream);
    *view = (struct stream_view){.position = queue->head,
                                 .state = stream->ending ? VIEW_BUSY : VIEW_QUIET};
    tcp_spans(tcp, queue, queue->head, load_acquire(&queue->tail) - queue->head, view->spans);
}

bool wire_stream_consume(struct flow *flow, const struct stream_view *view, size_t size)
{
    struct wire_stream *stream = wire_stream_of(flow);
    struct tcp *tcp = &stream->connection->tcp;

    (void)view;
    lock_take(&stream->lock);
    tcp_consume(tcp, size);
    if (unlikely(!tcp->receive.ack_at))
        output_and_unlock(stream, clock_now());
    else
        lock_release(&stream->lock);
    return true;
}

unsigned wire_stream_ready(struct flow *flow, struct edges *edges)
{
    struct wire_stream *stream = wire_stream_of(flow);
    const struct tcp_queue *queue = &stream->connection->tcp.receive.queue;

    wire_stream_advance(stream);
    uint64_t tail = load_acquire(&queue->tail);
    if (edges)
        *edges = (struct edges){.arrivals = tail, .news = tail};
    return tail != queue->head ? POLLIN : 0;
}

void wire_stream_arm(struct flow *flow, struct sleep_plan *plan)
{
    struct wire_stream *stream = wire_stream_of(flow);

    if (!plan) {
        wire_disarm(&stream->tap);
        return;
    }
    if (!wire_arm(&stream->tap, plan))
        flow_leave(&stream->flow, REASON_WIRE_FULL);
    /* Nothing would tell a writer that the connection has gone back to the kernel. */
    if (flow->reason || !wire_stream_writable(flow))
        sleep_plan_nap(plan, SERVICE_TICK);
    if (load_relaxed(&stream->connection->tcp.send.deferred))
        wire_stream_push(flow, -1);
    if (load_relaxed(&stream->connection->tcp.receive.ack_at) != FOREVER)
        wire_stream_run(stream, true);
}
