/* A stream's making and freeing. The keeper finds the peer; the queue is made during the program's
 * own calls, because libibverbs opens descriptors and another thread's would race with the
 * program's; and the service thread frees it, because close() may come from a signal handler. */
#include "base/sys.h"
#include "control/keeper.h"
#include "path/rdma/stream.h"
#include "path/shm.h"
#include "proc/process.h"
#include "proc/service.h"

#define FREE_RETRY MILLISECOND
#define AUDIT_REMINDER (5 * MILLISECOND)
#define FORK_WAIT (200 * MILLISECOND)
#define DEVICE_PERIOD (500 * MILLISECOND)

static struct pool streams = POOL_OF(struct rdma_stream);

static struct {
    uint32_t generation; /* of the process that the rest belongs to */
    uint32_t busy;       /* a thread is making or freeing queues */
    bool forking;        /* or a fork keeps them from it */
    bool audited;        /* once, with libibverbs */
    uint64_t reminded_at, devices_heard_at;
    struct lock link_lock;
    struct hidden link;
} path;

/* Under table_lock. */
static void notice_fork(void)
{
    if (path.generation == stats.generation)
        return;
    rdma_queue_after_fork(path.busy);
    memset(&path, 0, sizeof path);
    path.generation = stats.generation;
}

/* A child that is made while a thread is inside libibverbs can never use it. The wait is bounded,
 * since that thread may need the forker's locks. */
void rdma_before_fork(void)
{
    if (path.generation != stats.generation)
        return;
    for (uint64_t waited = 0; waited < FORK_WAIT; waited += FREE_RETRY) {
        if ((path.forking = !exchange(&path.busy, true)))
            return;
        sys_sleep(FREE_RETRY);
    }
}

void rdma_after_fork(void)
{
    if (exchange(&path.forking, false))
        store_release(&path.busy, false);
}

/* Returns the keeper's answer, or -errno. */
static int call_keeper(const struct rdma_stream *stream, struct keeper_message *request)
{
    uint64_t cookie = stream->cookie;
    int result = 0;

    request->service = KEEPER_RDMA;
    request->body = &cookie;
    request->size = sizeof cookie;
    lock_take(&path.link_lock);
    if (!link_listed(&path.link.link)) {
        result = keeper_connect();
        if (result >= 0 && !hidden_keep(&path.link, result))
            result = -EMFILE;
    }
    if (result >= 0)
        result = keeper_call(hidden_fd(&path.link), request, NULL);
    lock_release(&path.link_lock);
    request->body = NULL;
    return result;
}

bool rdma_tell_keeper(const struct rdma_stream *stream)
{
    notice_fork();
    int result = call_keeper(stream, &(struct keeper_message){.op = RDMA_LOOK, .notice = true});

    return result != -EPIPE && result != -ECONNRESET && result != -ECONNREFUSED;
}

static uint64_t do_chores(uint64_t now);

struct flow *rdma_open(int fd, const struct stream_ends *ends, const struct flow *header)
{
    struct rdma_stream *stream = heap_get(&streams);

    (void)fd;
    if (!stream)
        return NULL;
    notice_fork();
    stream->flow = *header;
    stream->opening = ends->opening;
    stream->cookie = ends->cookie;
    stream->accepted = ends->accepted;
    stream->generation = stats.generation;
    store_release(&stream->life, RDMA_LIVE);
    service_chore(do_chores);
    return &stream->flow;
}

static bool is_here(const struct rdma_stream *stream, enum rdma_life life)
{
    return load_acquire(&stream->life) == life && stream->generation == stats.generation;
}

static void conclude(struct rdma_stream *stream, enum flow_state state, enum reason reason)
{
    store_relaxed(&stream->flow.reason, reason);
    store_release(&stream->flow.state, state);
    stream->flow.notify(stream->flow.owner);
}

static enum reason hand_to_keeper(struct rdma_stream *stream, int fd)
{
    int memory = shm_create("shunt-rdma", RDMA_MEMORY);
    if (memory < 0)
        return REASON_RESOURCES;

    struct rdma_ledger *ledger = shm_map(memory, RDMA_MEMORY, true);
    int result = ledger && shm_populate(ledger, sizeof *ledger) ? 0 : -ENOMEM;
    if (!result) {
        ledger->opening = *stream->opening;
        ledger->accepted = stream->accepted;
        ledger->wish = rdma_ring_for(fd);
        result = call_keeper(
            stream, &(struct keeper_message){.op = RDMA_OPEN, .fds = {fd, memory}, .fd_count = 2});
    }
    sys(close, memory);
    if (!result)
        store_release(&stream->ledger, ledger);
    else if (ledger)
        shm_unmap(ledger, RDMA_MEMORY);
    if (result == -ENOENT || result == -ECONNREFUSED || result == -EPIPE)
        return REASON_RDMA_KEEPER;
    return result ? REASON_RESOURCES : REASON_NONE;
}

static enum reason prepare(struct rdma_stream *stream)
{
    struct rdma_queue *queue = &stream->queue;
    enum reason reason = rdma_queue_open(queue, stream->ledger);

    if (reason)
        return reason;
    stream->window = queue->depth - CREDIT_RESERVE - EXPECT_BATCH;
    stream->ledger->own = (struct rdma_endpoint){.address = (uintptr_t)queue->ring,
                                                 .key = queue->receive_region->rkey,
                                                 .queue_pair = queue->pair->qp_num,
                                                 .window = stream->window,
                                                 .mtu = queue->mtu,
                                                 .send_ring = queue->send_ring,
                                                 .receive_ring = queue->receive_ring};
    return REASON_NONE;
}

static enum reason connect_pair(struct rdma_stream *stream)
{
    const struct rdma_endpoint *peer = &stream->ledger->peer;

    stream->out.ring = rdma_ring_between(&stream->ledger->own, peer);
    stream->in.ring = rdma_ring_between(peer, &stream->ledger->own);
    stream->peer_ring = peer->address;
    stream->out.bytes.lkey = stream->queue.send_region->lkey;
    stream->out.request = (struct ibv_send_wr){.sg_list = &stream->out.bytes,
                                               .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                                               .wr.rdma.rkey = peer->key};
    stream->peer_window = min_u64(peer->window, RDMA_MOST_DEPTH);
    return rdma_queue_connect(&stream->queue, stream->ledger) ? REASON_NONE : REASON_RDMA_DEVICE;
}

/* Nothing writes back behind this path, so it needs a clean verdict. Loading libibverbs has renewed
 * the audit, which the service thread would start only at its next sweep. */
static bool is_audited(void)
{
    uint64_t now = clock_now();

    if (!process_is_clean() && now > path.reminded_at + AUDIT_REMINDER) {
        path.reminded_at = now;
        if (!path.audited)
            audit_hurry();
        service_wake();
    }
    path.audited |= process_is_clean();
    return process_is_clean();
}

static void take_step(struct rdma_stream *stream)
{
    struct rdma_ledger *ledger = stream->ledger;
    uint32_t stage = ledger->stage;

    if (rdma_frozen(ledger) || !load_acquire(&ledger->found) ||
        load_acquire(&ledger->peer_stage) < stage || (stage != RDMA_SEEKING && !is_audited()))
        return;
    if (stage == RDMA_CONNECTED) {
        fetch_add(&service_frozen_count, 1);
        conclude(stream, FLOW_OPEN, REASON_NONE);
        return;
    }

    enum reason reason = stage == RDMA_SEEKING ? prepare(stream) : connect_pair(stream);
    if (!reason) {
        store_release(&ledger->stage, stage + 1);
        reason = rdma_tell_keeper(stream) ? REASON_NONE : REASON_RDMA_KEEPER;
    }
    if (reason)
        conclude(stream, FLOW_FAILED, reason);
}

static bool is_meeting(const struct rdma_stream *stream)
{
    return is_here(stream, RDMA_LIVE) && load_acquire(&stream->flow.state) == FLOW_MEETING;
}

static void follow_keeper(struct rdma_stream *stream, int fd)
{
    enum reason reason = process_may_have_calls() ? REASON_UNSEEN : REASON_NONE;

    if (!reason && !stream->ledger)
        reason = hand_to_keeper(stream, fd);
    if (reason) {
        conclude(stream, FLOW_FAILED, reason);
        return;
    }

    struct rdma_ledger *ledger = stream->ledger;
    bool frozen = rdma_frozen(ledger);
    reason = rdma_keepers_reason(ledger);
    if (frozen || reason != stream->flow.reason)
        conclude(stream, frozen ? FLOW_FAILED : FLOW_MEETING, reason);
    ledger->opening = *stream->opening;
    if (!load_acquire(&ledger->found))
        return;

    /* The peer may be another socket of this thread's. */
    int cancel_state, error = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pool_each (struct rdma_stream, any, &streams)
        if (is_meeting(any) && any->ledger)
            take_step(any);
    pthread_setcancelstate(cancel_state, NULL);
    errno = error;
}

/* Taking a lock of our own holds signals back, so no handler jumps out of libibverbs. */
void rdma_meet(struct flow *flow, int fd)
{
    struct rdma_stream *stream = rdma_stream_of(flow);
    struct lock calm = {0};

    if (signal_in_handler() || !is_meeting(stream))
        return;
    lock_take(&calm);
    /* Any later step can be left to whichever thread is at work, but only this call has `fd`. */
    bool busy;
    while ((busy = exchange(&path.busy, true)) && !stream->ledger && is_meeting(stream))
        sys_sleep(50 * MICROSECOND);
    if (!busy) {
        if (is_meeting(stream))
            follow_keeper(stream, fd);
        store_release(&path.busy, false);
    }
    lock_release(&calm);
}

static void free_stream(struct rdma_stream *stream)
{
    if (stream->ledger)
        shm_unmap(stream->ledger, RDMA_MEMORY);
    store_release(&stream->life, RDMA_FREE);
    heap_put(&streams, stream);
}

static void stop_keeper(struct rdma_stream *stream)
{
    struct rdma_ledger *ledger = load_acquire(&stream->ledger);

    if (ledger && !load_acquire(&ledger->released)) {
        rdma_freeze(ledger);
        rdma_tell_keeper(stream);
    }
}

static bool free_closed(struct rdma_stream *stream)
{
    if (exchange(&path.busy, true))
        return false;
    /* Another thread may have been handing it over while it was closed. */
    stop_keeper(stream);
    fetch_sub(&service_frozen_count, stream->flow.state == FLOW_OPEN);
    rdma_queue_close(&stream->queue);
    free_stream(stream);
    store_release(&path.busy, false);
    return true;
}

/* The keeper takes the end of the link for the program's death, so it stays while any stream does.
 */
static void drop_idle_link(void)
{
    bool needed = false;

    if (exchange(&path.busy, true))
        return;
    lock_take(&path.link_lock);
    pool_each (struct rdma_stream, stream, &streams)
        needed |= is_here(stream, RDMA_LIVE);
    if (!needed)
        hidden_close(&path.link);
    lock_release(&path.link_lock);
    store_release(&path.busy, false);
}

static void hear_devices(uint64_t now)
{
    if (now < path.devices_heard_at + DEVICE_PERIOD || exchange(&path.busy, true))
        return;
    path.devices_heard_at = now;
    rdma_queue_hear_devices();
    store_release(&path.busy, false);
}

static uint64_t do_chores(uint64_t now)
{
    uint64_t next = FOREVER;

    if (path.generation == stats.generation)
        hear_devices(now);
    pool_each (struct rdma_stream, stream, &streams) {
        uint64_t alarm = is_here(stream, RDMA_LIVE) ? load_acquire(&stream->out.alarm) : 0;
        if (alarm)
            next = min_u64(next, alarm > now ? alarm : rdma_ring_alarm(stream, now));
        /* The program waits for this retreat before it makes a call that we cannot see. */
        if (process_may_have_calls() && is_here(stream, RDMA_LIVE) &&
            load_acquire(&stream->flow.state) == FLOW_OPEN)
            rdma_fail(stream, REASON_UNSEEN);
        if (!is_here(stream, RDMA_CLOSED))
            continue;
        if (free_closed(stream))
            drop_idle_link();
        else
            next = min_u64(next, now + FREE_RETRY);
    }
    return next;
}

void rdma_alarm_set(void)
{
    service_chore(do_chores);
}

void rdma_close(struct flow *flow)
{
    struct rdma_stream *stream = rdma_stream_of(flow);

    if (stream->generation != stats.generation) {
        free_stream(stream);
        notice_fork();
        drop_idle_link();
        return;
    }
    stop_keeper(stream);
    store_release(&stream->life, RDMA_CLOSED);
    service_chore(do_chores);
}
