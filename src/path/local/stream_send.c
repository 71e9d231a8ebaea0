#include <fcntl.h>
#include <sched.h>

#include "path/local/stream.h"
#include "path/shm.h"
#include "proc/process.h"
#include "proc/thread.h"

/* Published at a time, so that the reader copies out while we copy in. */
#define CHUNK ((uint64_t)32 * 1024)

#define FETCH_AHEAD 2048
#define STREAK_FOR_NO_FENCE 32
#define MOST_BACKLOG 128 /* messages */
/* A lane grows to hold no more, since after a write-back each costs its reader a system call. */
#define MOST_MESSAGES 4096
/* Ends that share a core take turns, which must stay well short of a slice. */
#define TURN_MESSAGES 256
#define READER_STALL (50 * MICROSECOND)
#define MOST_PAUSE (16 * MILLISECOND)
#define SOON (3 * MICROSECOND)
#define RESCUE_WAIT (200 * MILLISECOND)
#define SHRINK_AFTER (2 * SECOND)

static void set_status(struct sender *out, uint32_t status)
{
    out->status = status;
    out->size = lane_size(status);
    store_release(&out->lane->status, status);
}

static bool is_empty(const struct sender *out)
{
    return load_acquire(&out->lane->head) == out->tail;
}

static bool reader_shares_core(const struct sender *out)
{
    return load_relaxed(&out->lane->reader_core) == sched_getcpu();
}

static struct bell_pull bell_of(const struct local_stream *stream)
{
    return peer_their_bell(&stream->peer, load_relaxed(&stream->out.lane->slot));
}

/* Leaves the unread bytes to the reader, which takes them before anything later in the kernel. */
static void freeze(struct local_stream *stream, enum reason reason)
{
    set_status(&stream->out, stream->out.status | LANE_FROZEN | LANE_CLOSED);
    stream->out.limit = stream->out.tail;
    flow_leave(&stream->flow, reason);
}

static NOINLINE uint64_t recount(struct local_stream *stream, int fd)
{
    struct tcp_info info;
    uint64_t sent = kernel_sent_exactly(fd, stream->ends.accepted, &info);

    stream->out.overcount = kernel_sent_by(&info) - sent;
    return sent;
}

/* The guard. Returns the connection's state, or freezes the lane and returns 0 if it cannot take
 * more or has taken bytes that we did not count. It leaves the one-shot error alone. */
static int guard(struct local_stream *stream, int fd)
{
    struct tcp_info info;
    bool is_tcp = tcp_info_of(fd, &info);

    if (is_tcp && info.tcpi_state != STATE_ESTABLISHED && info.tcpi_state != STATE_CLOSE_WAIT)
        freeze(stream, REASON_SHUTDOWN);
    else if (!is_tcp || (kernel_sent_by(&info) - stream->out.overcount != stream->out.kernel_sent &&
                         recount(stream, fd) != stream->out.kernel_sent))
        freeze(stream, REASON_UNSEEN);
    else
        return info.tcpi_state;
    return 0;
}

long local_move_unread(struct lane_move *move, int fd)
{
    int64_t unread = lane_claim(move->lane, move->tail, move->size, move->kernel_sent);
    if (unread <= 0)
        return unread ? -EPROTO : 0;

    struct iovec spans[2];
    struct msghdr message = {.msg_iov = spans, .msg_iovlen = 2};
    uint64_t head = move->tail - (uint64_t)unread;

    lane_spans(move->ring, move->size, head, (uint64_t)unread, spans);
    long result = sys(sendmsg, fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    uint64_t taken = result < 0 ? 0 : (uint64_t)result;

    move->kernel_sent += taken;
    store_relaxed(&move->lane->written_back, load_relaxed(&move->lane->written_back) + taken);
    lane_unclaim(move->lane, head + taken, move->kernel_sent);
    return result >= 0 && result < unread ? -EAGAIN : result;
}

static long send_unread(struct local_stream *stream, int fd)
{
    struct sender *out = &stream->out;
    struct lane_move move = {out->lane, out->ring, out->tail, out->size, out->kernel_sent};
    long result = local_move_unread(&move, fd);

    stream->flow.written_back += move.kernel_sent - out->kernel_sent;
    out->kernel_sent = move.kernel_sent;
    out->limit = out->tail;
    return result;
}

/* most_unread should have left room, but the kernel may be short of memory. */
static long send_unread_by_force(struct local_stream *stream, int fd)
{
    int buffer = sys_option(fd, SOL_SOCKET, SO_SNDBUF);
    int mark = sys_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);

    sys_set_option(fd, SOL_SOCKET, SO_SNDBUF, INT32_MAX / 2);
    sys_set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT32_MAX);
    long result = send_unread(stream, fd);
    sys_set_option(fd, SOL_SOCKET, SO_SNDBUF, buffer / 2);
    sys_set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, mark);
    return result;
}

static void write_back_as_mover(struct local_stream *stream, int fd)
{
    struct sender *out = &stream->out;

    /* A peer that looks dead here cannot read these bytes any more, so look before the state. */
    bool killed =
        life_ended(stream->peer.life) && !(load_acquire(&stream->in.lane->status) & LANE_CLOSED);
    int state = guard(stream, fd);
    if (!state)
        return;

    long result = send_unread(stream, fd);
    if (result == -EAGAIN)
        result = send_unread_by_force(stream, fd);
    /* Had they been in its socket, its death would have reset the connection. */
    int error = result > 0 && killed && state == STATE_CLOSE_WAIT ? ECONNRESET
                                                                  : kernel_error_taken(fd, result);
    if (error)
        stream->flow.error = error;
    out->refused = result == -EAGAIN;
    if (result < 0 && !out->refused)
        freeze(stream, result == -EPROTO ? REASON_PEER_BROKE : REASON_SHUTDOWN);
}

/* Waits for a rescue, and takes over its count, which the guard then checks. */
static bool become_mover(struct local_stream *stream)
{
    struct sender *out = &stream->out;

    for (uint64_t start = 0; !compare_swap(&out->lane->mover, LANE_NOBODY, LANE_SENDER);) {
        start = start ?: clock_now();
        if (load_acquire(&out->lane->mover) > LANE_READER || clock_now() - start > RESCUE_WAIT)
            return false;
        sys_sleep(50 * MICROSECOND);
    }
    if (load_relaxed(&out->lane->attention) & LANE_REVOKED)
        out->kernel_sent = load_relaxed(&out->lane->kernel_sent) & ~LANE_IN_KERNEL;
    return true;
}

/* Afterwards the lane is empty, frozen, or `refused`, which the tick tries again. */
static NOINLINE void write_back(struct local_stream *stream, int fd)
{
    struct sender *out = &stream->out;

    out->refused = false;
    if ((out->status & LANE_FROZEN) || is_empty(out))
        return;
    if (!become_mover(stream)) {
        freeze(stream, REASON_PEER_BROKE);
        return;
    }
    write_back_as_mover(stream, fd);
    store_release(&out->lane->mover, LANE_NOBODY);
}

static void ring_for_kernel(struct local_stream *stream)
{
    if (load_acquire(&stream->out.lane->attention) & LANE_BELL)
        bell_ring(bell_of(stream));
}

/* The set's threads sleep, but one of them is about to come back. */
static bool returns_soon(struct local_stream *stream, struct bell_pull pull)
{
    uint64_t end = clock_now() + SOON;

    while ((load_relaxed(&pull.bell->soon) & pull.bit) && clock_now() < end &&
           (load_relaxed(&pull.bell->asleep) & pull.bit) && !is_empty(&stream->out))
        cpu_relax();
    return !(load_acquire(&pull.bell->asleep) & pull.bit);
}

NOINLINE void local_push(struct flow *flow, int fd)
{
    struct local_stream *stream = local_stream_of(flow);

    full_fence();
    uint32_t attention = load_acquire(&stream->out.lane->attention);
    if ((attention & LANE_USE_KERNEL) || life_ended(stream->peer.life) ||
        ((attention & LANE_BELL) && bell_ring(bell_of(stream)) &&
         !returns_soon(stream, bell_of(stream))))
        write_back(stream, fd);
}

/* Publish before looking for sleepers. The reader does the reverse in local_arm(), so at least one
 * of us sees the other. A steady sender leaves out the fence, which would cost it a cache miss a
 * message, and says so: the reader then waits out a grace before its last look. */
static ALWAYS_INLINE void announce(struct local_stream *stream, int fd, uint32_t before)
{
    struct sender *out = &stream->out;
    bool asleep = false;

    if (before & LANE_BELL) {
        asleep = bell_ring(bell_of(stream));
    } else if (unlikely(!(out->status & LANE_UNFENCED))) {
        if (++out->streak >= STREAK_FOR_NO_FENCE)
            set_status(out, out->status | LANE_UNFENCED);
        full_fence();
    }
    compiler_fence();
    if (unlikely(asleep || load_relaxed(&out->lane->attention) != (before & LANE_BELL)))
        local_push(&stream->flow, fd);
}

static bool resize(struct sender *out, uint32_t doublings)
{
    uint32_t flags = out->status & ((1u << LANE_DOUBLINGS_SHIFT) - 1);
    uint64_t size = LANE_SMALL << doublings;

    if (size > out->size && !shm_populate(out->ring + out->size, size - out->size))
        return false;
    if (size < out->size)
        shm_discard(out->ring + size, out->size - size);
    set_status(out, flags | doublings << LANE_DOUBLINGS_SHIFT);
    out->limit = out->tail;
    return true;
}

/* How much may lie unread on the lane, given what lies unread in the kernel. The reader must be
 * through with that before the lane has filled and been written back, or it never will be. */
static uint64_t window(const struct sender *out, size_t message)
{
    int64_t backlog = (int64_t)(out->kernel_sent - load_relaxed(&out->lane->kernel_read));

    if (backlog >
        (int64_t)min_u64(min_u64(out->most_unread / 2, LANE_SMALL), message * MOST_BACKLOG))
        return 0;
    return out->most_unread - (backlog > 0 ? (uint64_t)backlog : 0);
}

/* There is no room. A reader that is busy reading drains the lane several times faster than it
 * would the kernel, so it is waited for; were we to go on in the kernel, it would never catch up.
 * One that has other things to do is not, for longer each time. */
static enum send_result await_reader(struct sender *out)
{
    uint64_t position = load_relaxed(&out->lane->head) + load_relaxed(&out->lane->kernel_read);
    uint64_t now = clock_now();

    if (now < out->reader.pause_end)
        return SEND_KERNEL;
    if (position != out->reader.position || !out->reader.moved_at) {
        if (out->reader.moved_at)
            out->reader.pause -= out->reader.pause / 4;
        out->reader.position = position;
        out->reader.moved_at = now;
    }
    if (now - out->reader.moved_at < READER_STALL) {
        self.peer_on_core = reader_shares_core(out);
        if (self.peer_on_core)
            store_relaxed(&out->lane->yields, true);
        return SEND_FULL;
    }
    out->reader.pause = min_u64(2 * out->reader.pause + READER_STALL, MOST_PAUSE);
    out->reader.pause_end = now + out->reader.pause - READER_STALL;
    out->reader.moved_at = 0;
    return SEND_KERNEL;
}

/* Moves out->limit as far as the reader allows. SEND_DONE means that there is room to go on. */
static NOINLINE enum send_result make_room(struct local_stream *stream, size_t wanted)
{
    struct sender *out = &stream->out;
    uint64_t unread = out->tail - (load_acquire(&out->lane->head) & ~LANE_CLAIM);
    uint64_t most = window(out, wanted);

    if (load_relaxed(&out->lane->yields))
        store_relaxed(&out->lane->yields, false);
    if (unread > out->size)
        freeze(stream, REASON_PEER_BROKE);
    if ((out->status & LANE_CLOSED) || out->refused)
        return SEND_KERNEL;
    if (!most)
        return await_reader(out);
    if (reader_shares_core(out))
        most = min_u64(most, max_u64(wanted * TURN_MESSAGES, LANE_SMALL));

    out->outgrown |= unread + wanted > out->size && out->size < min_u64(most, LANE_LARGE) &&
                     out->size / MOST_MESSAGES < wanted;
    if (out->outgrown) {
        if (unread)
            return await_reader(out);
        uint32_t doublings = (out->status >> LANE_DOUBLINGS_SHIFT) + 1;
        while (doublings < LANE_MOST_DOUBLINGS && LANE_SMALL << doublings < 2 * wanted)
            doublings++;
        if (!resize(out, doublings))
            out->most_unread = min_u64(out->most_unread, out->size);
        out->outgrown = false;
    }

    most = min_u64(most, out->size);
    if (unread + min_u64(wanted, most / 4) > most || unread == most)
        return await_reader(out);
    out->reader.pause -= out->reader.pause / 4;
    out->reader.moved_at = 0;
    out->limit = out->tail + most - unread;
    return SEND_DONE;
}

static NOINLINE void copy_in_pieces(struct sender *out, struct iov_cursor *data, size_t count)
{
    for (uint64_t at = out->tail, end = at + count; at != end;) {
        uint64_t offset = at & (out->size - 1);
        struct iovec piece = iov_next(data, min_u64(end - at, out->size - offset));

        if (piece.iov_len >= BULK_LEAST)
            bulk_copy(&out->bulk, out->ring + offset, piece.iov_base, piece.iov_len);
        else
            copy_bytes(out->ring + offset, piece.iov_base, piece.iov_len);
        at += piece.iov_len;
    }
}

static ALWAYS_INLINE void publish(struct sender *out, struct iov_cursor *data, size_t count)
{
    uint64_t tail = out->tail, offset = tail & (out->size - 1);

    if (likely(count < BULK_LEAST && count <= data->iov->iov_len - data->skip &&
               offset + count <= out->size)) {
        copy_bytes(out->ring + offset, (const char *)data->iov->iov_base + data->skip, count);
        data->skip += count;
    } else {
        copy_in_pieces(out, data, count);
    }
    out->tail = tail + count;
    store_release(&out->lane->tail, tail + count);
}

/* Returns how many bytes the pipe gave. */
static size_t publish_pipe(struct sender *out, int pipe, size_t count)
{
    struct iovec spans[2];

    lane_spans(out->ring, out->size, out->tail, count, spans);
    long got = sys(vmsplice, pipe, spans, spans[1].iov_len ? 2 : 1, SPLICE_F_NONBLOCK);
    if (got <= 0)
        return 0;
    out->tail += (uint64_t)got;
    store_release(&out->lane->tail, out->tail);
    return (size_t)got;
}

static ALWAYS_INLINE bool set_sleeps(const struct local_stream *stream, uint32_t attention)
{
    if (!(attention & LANE_BELL))
        return false;
    struct bell_pull pull = bell_of(stream);
    return load_relaxed(&pull.bell->asleep) & ~load_relaxed(&pull.bell->soon) & pull.bit;
}

/* With no `data`, the bytes are in `pipe`. */
static NOINLINE enum send_result send_in_steps(struct local_stream *stream, int fd,
                                               struct iov_cursor *data, int pipe, size_t size,
                                               bool more, size_t *sent)
{
    struct sender *out = &stream->out;
    bool guarded = !process_is_clean();

    /* An unseen write must find the reader told of all that came before it. */
    more &= !guarded;
    if (out->lane->descriptor != fd)
        store_relaxed(&out->lane->descriptor, fd);
    while (size) {
        uint32_t attention = load_acquire(&out->lane->attention);
        if ((attention & LANE_REVOKED) || life_ended(stream->peer.life)) {
            local_stream_check_peer(stream);
            return SEND_KERNEL;
        }
        if ((attention & LANE_PARKED) ||
            (!more && ((attention & LANE_ASLEEP) || set_sleeps(stream, attention))))
            return SEND_KERNEL;

        enum send_result room = SEND_DONE;
        if (out->limit - out->tail < min_u64(size, CHUNK))
            room = make_room(stream, size);
        if (room == SEND_FULL && more)
            local_push(&stream->flow, fd);
        if (room != SEND_DONE)
            return room;
        if (guarded && !guard(stream, fd))
            return SEND_KERNEL;
        guarded = false;

        size_t count = min_u64(min_u64(size, CHUNK), out->limit - out->tail);
        size_t moved = data ? count : publish_pipe(out, pipe, count);
        if (data)
            publish(out, data, count);
        if (!moved)
            return *sent ? SEND_DONE : SEND_KERNEL;
        size = moved < count ? 0 : size - count;
        *sent += moved;
        full_fence();
        if (!more || (load_relaxed(&out->lane->attention) & LANE_REVOKED))
            announce(stream, fd, attention);
    }
    return SEND_DONE;
}

static ALWAYS_INLINE bool send_at_once(struct local_stream *stream, int fd, struct iov_cursor *data,
                                       size_t size)
{
    struct sender *out = &stream->out;
    uint32_t attention = load_acquire(&out->lane->attention);

    if (unlikely((attention & ~LANE_BELL) || size > out->limit - out->tail || size > CHUNK ||
                 !process_is_clean() || life_ended(stream->peer.life) ||
                 set_sleeps(stream, attention)))
        return false;
    publish(out, data, size);
    announce(stream, fd, attention);
    /* The reader has had these lines since the last time round. */
    if (out->limit - out->tail > FETCH_AHEAD && size <= FETCH_AHEAD)
        for (size_t back = 0; back < size; back += CACHE_LINE)
            prefetch_for_writing(out->ring + ((out->tail + FETCH_AHEAD - back) & (out->size - 1)));
    return true;
}

bool local_give(struct flow *flow, int fd, const void *data, size_t size)
{
    struct iovec iov = {(void *)data, size};
    struct iov_cursor at = {&iov, 0};

    return send_at_once(local_stream_of(flow), fd, &at, size);
}

enum send_result local_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                            bool more, size_t *sent)
{
    if (more || !send_at_once(local_stream_of(flow), fd, data, size))
        return send_in_steps(local_stream_of(flow), fd, data, -1, size, more, sent);
    *sent += size;
    return SEND_DONE;
}

/* vmsplice() would write to a descriptor that allows it. */
enum send_result local_send_pipe(struct flow *flow, int fd, int pipe, size_t size, bool more,
                                 size_t *sent)
{
    if ((sys(fcntl, pipe, F_GETFL) & O_ACCMODE) != O_RDONLY)
        return SEND_KERNEL;
    return send_in_steps(local_stream_of(flow), fd, NULL, pipe, size, more, sent);
}

static void publish_kernel_sent(struct sender *out)
{
    store_relaxed(&out->lane->sender_core, sched_getcpu());
    store_release(&out->lane->kernel_sent,
                  out->kernel_sent | (out->kernel_calls ? LANE_IN_KERNEL : 0));
}

bool local_write_back(struct flow *flow, int fd)
{
    struct local_stream *stream = local_stream_of(flow);

    write_back(stream, fd);
    if (stream->out.refused)
        return false;
    stream->out.kernel_calls++;
    if (!(stream->out.status & LANE_CLOSED))
        publish_kernel_sent(&stream->out);
    return true;
}

void local_sent_kernel(struct flow *flow, size_t size)
{
    struct local_stream *stream = local_stream_of(flow);
    struct sender *out = &stream->out;

    out->kernel_calls--;
    if (out->status & LANE_CLOSED)
        return;
    out->kernel_sent += size;
    out->limit = out->tail;
    out->streak = 0;
    set_status(out, out->status & ~LANE_UNFENCED);
    publish_kernel_sent(out);
    ring_for_kernel(stream);
}

bool local_writable(struct flow *flow)
{
    struct local_stream *stream = local_stream_of(flow);
    const struct sender *out = &stream->out;

    return !out->refused && !(load_relaxed(&out->lane->attention) & LANE_REVOKED) &&
           !life_ended(stream->peer.life) && (out->limit != out->tail || window(out, LANE_SMALL));
}

void local_start_send(struct flow *flow, int fd)
{
    struct local_stream *stream = local_stream_of(flow);
    struct sender *out = &stream->out;
    int mark = sys_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);

    out->most_unread = (uint64_t)sys_option(fd, SOL_SOCKET, SO_SNDBUF) / 2;
    if (mark > 0)
        out->most_unread = min_u64(out->most_unread, (uint64_t)mark / 2);
    out->limit = out->tail;
    if (out->started)
        return;

    out->started = true;
    out->size = LANE_SMALL;
    out->kernel_sent = recount(stream, fd);
    if (guard(stream, fd))
        publish_kernel_sent(out);
}

void local_stop_send(struct flow *flow, int fd)
{
    struct local_stream *stream = local_stream_of(flow);

    if (stream->inherited || (stream->out.status & LANE_CLOSED))
        return;
    if (stream->out.started)
        write_back(stream, fd);
    set_status(&stream->out,
               stream->out.status | LANE_CLOSED | (stream->out.refused ? LANE_FROZEN : 0));
    stream->out.limit = stream->out.tail;
    ring_for_kernel(stream);
}

bool local_due(struct flow *flow, uint64_t now, bool *again)
{
    struct local_stream *stream = local_stream_of(flow);
    const struct lane *in = stream->in.lane;
    uint64_t head = load_acquire(&stream->out.lane->head), tail = load_relaxed(&stream->out.tail);
    bool was_empty = stream->seen.head == stream->seen.tail;

    local_stream_check_peer(stream);
    flow->capacity = (uint32_t)lane_size(load_relaxed(&in->status));
    flow->unread =
        (uint32_t)min_u64(load_relaxed(&in->tail) - load_relaxed(&in->head), flow->capacity);

    *again = head != tail || tail != stream->seen.tail;
    /* A reader that is working through the kernel's older bytes is on its way here. */
    uint64_t kernel_read = load_relaxed(&stream->out.lane->kernel_read);
    if (head != stream->seen.head ||
        (head != tail && (was_empty || kernel_read != stream->seen.kernel_read)))
        stream->seen.since = now;
    stream->seen.kernel_read = kernel_read;
    stream->seen.head = head;
    stream->seen.tail = tail;
    if (head != tail)
        return now - stream->seen.since >= SERVICE_TICK;
    return load_relaxed(&stream->out.size) > LANE_SMALL && now - stream->seen.since >= SHRINK_AFTER;
}

/* Bytes that lie unread may be waiting for a reader that we cannot see. */
void local_tick(struct flow *flow, int fd, uint64_t now)
{
    struct local_stream *stream = local_stream_of(flow);
    struct sender *out = &stream->out;

    if (out->status & LANE_CLOSED)
        return;
    if (stream->seen.head != stream->seen.tail && !is_empty(out)) {
        fetch_or(&out->lane->attention, LANE_PARKED);
        write_back(stream, fd);
    } else if (is_empty(out) && now - stream->seen.since >= SHRINK_AFTER) {
        resize(out, 0);
    }
}
