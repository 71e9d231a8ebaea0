/* Taking a connection over from the kernel, and handing it back. */
#include "path/wire/stream.h"

#include <sys/mman.h>

#include "path/kernel.h"
#include "proc/process.h"
#include "proc/service.h"

/* The peer may answer only two probes a second. */
#define PROBE_INTERVAL (130 * MILLISECOND)
#define MEETING_PATIENCE (2 * SECOND)
#define MOST_REPLAYS 8

static struct pool streams = POOL_OF(struct wire_stream);

static bool is_inherited(const struct wire_stream *stream)
{
    return stream->process_generation != stats.generation;
}

static int tell_keeper(struct wire_stream *stream, enum connection_op op)
{
    struct keeper_message request = {.service = KEEPER_WIRE_STREAM,
                                     .op = op,
                                     .notice = op == CONNECTION_RENEW,
                                     .body = &stream->ends.cookie,
                                     .size = sizeof stream->ends.cookie};
    return wire_keeper_call(&request, NULL);
}

static enum reason show_keeper(int fd, enum connection_op op, struct keeper_message *reply)
{
    struct keeper_message request = {
        .service = KEEPER_WIRE_STREAM, .op = op, .fds = {fd}, .fd_count = 1};
    int result = wire_keeper_call(&request, reply);

    return result >= 0 && result < REASON_COUNT ? (enum reason)result : REASON_KEEPER;
}

static struct tcp_info kernel_info(int fd)
{
    struct tcp_info info;

    tcp_info_of(fd, &info);
    return info;
}

static struct flow *open_stream(int fd, const struct stream_ends *ends, const struct flow *header)
{
    struct wire_stream *stream = heap_get(&streams);

    (void)fd;
    if (!stream)
        return NULL;
    stream->flow = *header;
    stream->ends = *ends;
    stream->process_generation = stats.generation;
    stream->deadline = FOREVER;
    stream->tap.ops = &wire_stream_tap_ops;
    stream->opened_at = clock_now();
    return &stream->flow;
}

static void doubt_admission(struct wire_stream *stream, int fd)
{
    stream->generation = wire_generation();
    stream->segments_in = kernel_info(fd).tcpi_segs_in;
    stream->probed_at = 0;
}

/* The firewall must have let a packet out, which gave us the route, and one in. A probe and its
 * answer do for both. Returns REASON_MEETING until then. */
static enum reason await_admission(struct wire_stream *stream, int fd)
{
    uint64_t now = clock_now();

    if (process_may_have_calls())
        return REASON_UNSEEN;
    /* Descriptors come from the keeper, which is for the program's own calls: see wire_open(). */
    if (self.is_library)
        return now - stream->opened_at < 2 * MEETING_PATIENCE ? REASON_MEETING : REASON_COLD;
    if (!stream->tap.slot) {
        enum reason reason = wire_claim(&stream->tap, fd);
        if (reason)
            return reason;
        now = stream->opened_at = clock_now();
        doubt_admission(stream, fd);
    }
    if (!generation_holds(stream->generation))
        doubt_admission(stream, fd);
    if (now - stream->probed_at >= PROBE_INTERVAL) {
        stream->probed_at = now;
        wire_learn(&stream->tap);
        enum reason reason = show_keeper(fd, CONNECTION_PROBE, NULL);
        if (reason)
            return reason;
    }
    wire_pump();
    if (stream->translated)
        return REASON_TRACKED;
    bool admitted = generation_holds(stream->generation) && wire_stream_has_route(stream) &&
                    kernel_info(fd).tcpi_segs_in != stream->segments_in;
    if (admitted && process_is_clean())
        return REASON_NONE;
    if (!stream->route.expires && now - stream->opened_at >= 2 * PROBE_INTERVAL)
        return REASON_OFF_WIRE;
    return admitted || now - stream->opened_at < MEETING_PATIENCE ? REASON_MEETING : REASON_SILENT;
}

/* Under wire_lock, so that what the tap takes meanwhile waits for the engine. */
static enum reason take_over(struct wire_stream *stream, int fd)
{
    struct tcp_options options = wire_stream_read_options(stream, fd);
    uint64_t size = 0;
    struct keeper_message reply = {.body = &size, .size = sizeof size};

    wire_steer(&stream->tap);
    struct tcp_info info = kernel_info(fd);
    enum reason reason = show_keeper(fd, CONNECTION_TAKE, &reply);
    if (reason)
        return reason;
    long memory = sys(mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED,
                      reply.fd_count ? reply.fds[0] : -1, 0);
    keeper_close_fds(&reply);
    if (memory < 0) {
        tell_keeper(stream, CONNECTION_RESTORE);
        tell_keeper(stream, CONNECTION_FINISH);
        return REASON_RESOURCES;
    }
    stream->flow.tcp->earlier.retransmissions += info.tcpi_total_retrans;
    stream->flow.tcp->earlier.received += info.tcpi_bytes_received;
    stream->flow.tcp->earlier.delivered += info.tcpi_bytes_acked;
    stream->connection = (struct connection *)memory;
    stream->size = size;
    stream->connection->tcp.options = options;
    stream->flow.capacity =
        (uint32_t)min_u64(options.receive_limit, stream->connection->tcp.receive.queue.size);
    stream->running = true;
    fetch_add(&service_frozen_count, 1);
    return REASON_NONE;
}

static bool may_seize(struct flow *flow, int fd)
{
    struct wire_stream *stream = wire_stream_of(flow);
    enum reason reason = await_admission(stream, fd);

    if (reason && reason != REASON_MEETING) {
        flow->reason = reason;
        flow->state = FLOW_FAILED;
    }
    return !reason;
}

static void seize(struct flow *flow, int fd)
{
    struct wire_stream *stream = wire_stream_of(flow);

    wire_stop_learning(&stream->tap);
    lock_take(&wire_lock);
    enum reason reason = take_over(stream, fd);
    lock_release(&wire_lock);
    flow->reason = reason;
    flow->state = reason ? FLOW_FAILED : FLOW_OPEN;
    if (!reason) {
        wire_pump();
        wire_stream_run(stream, true);
    }
}

void wire_stream_count(struct wire_stream *stream)
{
    const struct tcp *tcp = &stream->connection->tcp;
    struct stats_tcp *shown = stream->flow.tcp;
    struct tcp_counters now = tcp->counters;

    shown->bytes_acknowledged += now.bytes_in - stream->counted.bytes_in;
    shown->acks += now.acks_out - stream->counted.acks_out;
    shown->retransmissions += now.retransmissions - stream->counted.retransmissions;
    shown->earlier.retransmissions += now.retransmissions - stream->counted.retransmissions;
    shown->earlier.received += now.bytes_in - stream->counted.bytes_in;
    shown->earlier.delivered += now.bytes_out - stream->counted.bytes_out;
    shown->rtt_ns = tcp->recovery.guessed ? shown->rtt_ns ?: 1 : tcp->recovery.srtt;
    shown->congestion_window = tcp->cubic.window;
    shown->peer_window = (uint32_t)(tcp->send.edge - min_u64(tcp->send.edge, tcp->send.queue.head));
    stream->counted = now;
    stream->flow.unread = (uint32_t)tcp_queued(&tcp->receive.queue);
}

/* All of a tick's work is here, since none of it needs the socket's locks. */
static bool due(struct flow *flow, uint64_t now, bool *again)
{
    struct wire_stream *stream = wire_stream_of(flow);

    stream->away = !stream->called;
    wire_stream_advance(stream);
    stream->called = false;
    lock_take(&stream->lock);
    wire_stream_count(stream);
    lock_release(&stream->lock);
    if (!wire_stream_has_route(stream)) {
        flow_leave(&stream->flow, REASON_ROUTE);
    } else if (!process_is_clean()) {
        flow_leave(&stream->flow, process_awaits_verdict() ? REASON_COLD : REASON_UNSEEN);
    } else if (now >= stream->probed_at + SERVICE_TICK &&
               (stream->route.expires < clock_coarse() + WIRE_TRUST_NS / 2 ||
                stream->route.generation != wire_generation())) {
        stream->probed_at = now;
        wire_learn(&stream->tap);
        tell_keeper(stream, CONNECTION_RENEW);
    }
    *again = true;
    return false;
}

static void set_running(struct wire_stream *stream, bool running)
{
    lock_take(&stream->lock);
    stream->running = running;
    lock_release(&stream->lock);
}

/* The tap stays steered until a moment when the kernel has all that it took, so that nothing
 * overtakes: a reset that did would destroy the bytes and the FIN before it. A stream that never
 * pauses can stand some reordering. */
static int give_back(struct wire_stream *stream)
{
    for (int round = 1;; round++) {
        uint32_t given = load_acquire(&stream->connection->leftovers_used);
        int error = tell_keeper(stream, CONNECTION_RESTORE);
        uint64_t mark = wire_catch_up(&stream->tap);

        if (error || round == MOST_REPLAYS ||
            (given == load_acquire(&stream->connection->leftovers_used) &&
             wire_unsteer_at(&stream->tap, mark)))
            return error;
    }
}

/* Returns false if the connection stays with us for now. */
static bool restore(struct wire_stream *stream, int fd)
{
    wire_stop_learning(&stream->tap);
    wire_catch_up(&stream->tap);
    wire_stream_run(stream, true);
    set_running(stream, false);

    int error = give_back(stream);
    if (error == -EAGAIN) {
        uint64_t now = clock_now();
        stream->unreachable_since = stream->unreachable_since ?: now;
        if (now - stream->unreachable_since < stream->patience) {
            set_running(stream, stream->connection->tcp.verdict != TCP_UNUSUAL);
            wire_stream_ended(stream);
            return false;
        }
        tell_keeper(stream, CONNECTION_ABORT);
        stream->flow.error = ETIMEDOUT;
    } else if (error) {
        /* Without the keeper nothing can thaw the socket, but it can still show an error. */
        sys_disconnect(fd);
        stream->flow.error = ECONNABORTED;
    }
    return true;
}

static enum retreat_result retreat(struct flow *flow, int fd)
{
    struct wire_stream *stream = wire_stream_of(flow);

    if (!stream->connection)
        return RETREAT_DONE;
    bool done =
        is_inherited(stream) ? load_acquire(&stream->connection->returned) : restore(stream, fd);

    return done ? RETREAT_DONE : RETREAT_PENDING;
}

static void inherit(struct flow *flow)
{
    struct wire_stream *stream = wire_stream_of(flow);

    stream->lock = (struct lock){0};
    stream->running = false;
}

static void close_stream(struct flow *flow)
{
    struct wire_stream *stream = wire_stream_of(flow);

    set_running(stream, false);
    if (!is_inherited(stream)) {
        wire_stop_learning(&stream->tap);
        wire_release(&stream->tap);
        wire_stream_stop_hurrying(stream);
        if (stream->connection) {
            wire_stream_count(stream);
            /* The kernel counts the unread bytes again. */
            flow->tcp->earlier.received -= flow->unread;
            tell_keeper(stream, CONNECTION_FINISH);
            fetch_sub(&service_frozen_count, 1);
        }
        wire_stream_ended(stream);
    }
    if (stream->connection)
        sys(munmap, stream->connection, stream->size);
    heap_put(&streams, stream);
}

/* Unsent bytes reach the kernel only by a retreat. */
static bool write_back(struct flow *flow, int fd)
{
    (void)flow;
    (void)fd;
    return false;
}

const struct stream_path wire_stream_path = {
    .id = SHUNT_PATH_WIRE,
    .exclusive = true,
    .open = open_stream,
    .may_seize = may_seize,
    .seize = seize,
    .send = wire_stream_send,
    .push = wire_stream_push,
    .write_back = write_back,
    .stop_send = wire_stream_push,
    .writable = wire_stream_writable,
    .peek = wire_stream_peek,
    .consume = wire_stream_consume,
    .ready = wire_stream_ready,
    .arm = wire_stream_arm,
    .set_option = wire_stream_set_option,
    .honours = wire_stream_honours,
    .amend_option = wire_stream_amend_option,
    .due = due,
    .retreat = retreat,
    .inherit = inherit,
    .close = close_stream,
};
