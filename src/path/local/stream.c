#include "path/local/stream.h"

#include "path/local/diag.h"
#include "path/shm.h"
#include "proc/lock.h"

/* Each has a mapping, and the kernel allows a process about 65,000 in all. */
#define MOST_STREAMS 24576

static struct pool streams = POOL_OF(struct local_stream);
static uint32_t stream_count;

void local_stream_check_peer(struct local_stream *stream)
{
    if (life_ended(stream->peer.life) ||
        (load_acquire(&stream->out.lane->attention) & LANE_REVOKED))
        flow_leave(&stream->flow, REASON_PEER_LEFT);
}

static void local_close(struct flow *flow)
{
    struct local_stream *stream = local_stream_of(flow);

    local_offer_withdraw(stream);
    if (stream->lanes) {
        if (!stream->inherited) {
            fetch_or(&stream->in.lane->attention, LANE_REVOKED);
            local_stop_send(flow, -1);
        }
        shm_unmap(stream->lanes, sizeof *stream->lanes);
        peer_free_slot(&stream->peer, stream->in.slot);
        peer_release(&stream->peer);
    }
    heap_put(&streams, stream);
    fetch_sub(&stream_count, 1);
}

/* Flag our end before looking at the other, which does the same. */
static enum reason local_scout(int fd, const struct stream_ends *ends)
{
    struct diag_socket other;
    int diag = diag_flag(fd) ? diag_open() : -1;
    enum reason reason = diag_find_peer(diag, ends, &other);

    sys(close, diag);
    if (reason)
        return reason == REASON_RESOURCES ? REASON_NONE : reason;
    return other.flagged ? REASON_NONE : REASON_PEER_PLAIN;
}

static struct flow *local_open(int fd, const struct stream_ends *ends, const struct flow *header)
{
    struct local_stream *stream = stream_count < MOST_STREAMS ? heap_get(&streams) : NULL;

    if (!stream)
        return NULL;
    diag_flag(fd);
    fetch_add(&stream_count, 1);
    stream->flow = *header;
    stream->ends = *ends;
    if (local_offer_open(stream))
        return &stream->flow;
    stream->offer = NULL;
    local_close(&stream->flow);
    return NULL;
}

static enum retreat_result local_retreat(struct flow *flow, int fd)
{
    local_stop_send(flow, fd);
    return local_stop_receive(local_stream_of(flow));
}

static void local_inherit(struct flow *flow)
{
    local_stream_of(flow)->inherited = true;
}

const struct stream_path local_stream_path = {
    .id = SHUNT_PATH_LOCAL,
    .scout = local_scout,
    .open = local_open,
    .start_send = local_start_send,
    .start_receive = local_start_receive,
    .send = local_send,
    .send_pipe = local_send_pipe,
    .push = local_push,
    .write_back = local_write_back,
    .sent_kernel = local_sent_kernel,
    .writable = local_writable,
    .stop_send = local_stop_send,
    .peek = local_peek,
    .consume = local_consume,
    .read_kernel = local_read_kernel,
    .ready = local_ready,
    .arm = local_arm,
    .bell = local_bell,
    .due = local_due,
    .tick = local_tick,
    .retreat = local_retreat,
    .replay = local_replay,
    .inherit = local_inherit,
    .close = local_close,
};
