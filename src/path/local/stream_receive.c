#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>

#include "path/local/stream.h"
#include "proc/thread.h"

#define EMPTY_LOOKS 2 /* that one receive can take */
#define FETCH_AHEAD 2048
#define CHASING_STREAK 2
#define CHASING_PAUSE MICROSECOND

/* A sender that takes this long to write back is probably stopped. */
#define RESCUE_AFTER (100 * MILLISECOND)

/* More is consumed in steps, so that the sender refills meanwhile. */
#define TAKE_MOST ((size_t)64 * 1024)

static void unpark(struct receiver *in)
{
    if (in->counting && (load_relaxed(&in->lane->attention) & LANE_PARKED))
        fetch_and(&in->lane->attention, ~LANE_PARKED);
}

/* Without a position the lane stays parked, and so empty. */
void local_start_receive(struct flow *flow, int fd)
{
    struct receiver *in = &local_stream_of(flow)->in;
    uint64_t position;

    in->counting = kernel_position(fd, &position);
    if (in->counting)
        store_relaxed(&in->lane->kernel_read, position);
    unpark(in);
}

/* Whether the lane tells of all that the kernel has for us. */
static ALWAYS_INLINE bool sender_tells_all(const struct local_stream *stream)
{
    return !life_ended(stream->peer.life) && load_relaxed(&stream->peer.life->clean) &&
           stream->in.counting && !stream->in.ended;
}

/* The look of anything but a healthy lane. Returns the state of the kernel beyond it. */
static NOINLINE enum view_state look_closely(struct local_stream *stream, struct lane_look *look)
{
    struct receiver *in = &stream->in;
    bool dead = life_ended(stream->peer.life);

    if (dead && in->ended)
        lane_break_claim(in->lane);
    if (!in->broken && !lane_look(in->lane, look)) {
        in->broken = true;
        stream->flow.error = ECONNRESET;
        flow_leave(&stream->flow, REASON_PEER_BROKE);
    }
    if (dead || (look->status & LANE_CLOSED))
        local_stream_check_peer(stream);

    /* Bytes behind a gap that a reset has left are lost, as they would be in the kernel. */
    if (in->broken || !in->counting || (in->ended && look->in_kernel)) {
        *look = (struct lane_look){0};
        return VIEW_SAFE;
    }
    /* The reader that a write-back wakes often runs before its sender can lift the claim. */
    if (look->claimed && lane_claim_read(in->lane) >= look->unread)
        *look = (struct lane_look){.head = look->head + look->unread, .status = look->status};
    if (look->claimed) {
        look->unread = 0;
        return dead || stream->flow.stalled ? VIEW_SAFE : VIEW_BUSY;
    }
    if (!look->unread && (dead || (look->status & LANE_CLOSED))) {
        /* The status is read after the tail, so the last bytes may have come in between. */
        if (load_acquire(&in->lane->tail) != look->head)
            return VIEW_BUSY;
        look->in_kernel = 0;
        return VIEW_SAFE;
    }
    return load_relaxed(&stream->peer.life->clean) ? VIEW_SAFE : VIEW_LOOSE;
}

static ALWAYS_INLINE bool is_quiet(struct local_stream *stream, struct lane_look *look)
{
    return lane_look(stream->in.lane, look) && !look->claimed && !look->sender_in_kernel &&
           !(look->status & LANE_CLOSED) && sender_tells_all(stream);
}

/* While we spin, this fetches the next message's lines beside the tail's, not after it. */
static ALWAYS_INLINE void prefetch_next(const struct receiver *in)
{
    __builtin_prefetch(in->next);
    __builtin_prefetch(in->next + CACHE_LINE - 1);
}

/* The sender waits for room on our core. A program that keeps looking at an empty lane is
 * spinning, and would keep the core for the rest of its slice. */
static NOINLINE void give_way(struct receiver *in)
{
    struct lane_look look;

    self.peer_on_core = true;
    if (!lane_look(in->lane, &look) || look.unread || look.in_kernel)
        in->found_empty = 0;
    else if (++in->found_empty > EMPTY_LOOKS)
        sys(sched_yield);
}

static ALWAYS_INLINE enum view_state look_at(struct local_stream *stream, struct lane_look *look)
{
    prefetch_next(&stream->in);
    if (unlikely(load_relaxed(&stream->in.lane->yields)))
        give_way(&stream->in);
    if (likely(is_quiet(stream, look)))
        return VIEW_QUIET;

    struct lane_look close = *look;
    enum view_state state = look_closely(stream, &close);
    *look = close;
    return state;
}

void local_peek(struct flow *flow, struct stream_view *view)
{
    struct local_stream *stream = local_stream_of(flow);
    struct lane_look look;

    view->state = look_at(stream, &look);
    view->in_kernel = look.in_kernel;
    view->position = look.head;
    lane_spans(stream->in.ring, lane_size(look.status), look.head, look.unread, view->spans);
}

bool local_consume(struct flow *flow, const struct stream_view *view, size_t size)
{
    struct receiver *in = &local_stream_of(flow)->in;

    in->head = in->tail;
    in->next = (char *)view->spans[0].iov_base + size;
    return lane_consume(in->lane, view->position, size);
}

/* A reader on a streaming sender's heels takes each cache line from under it, and slows it to a
 * fraction of its speed. Such a reader lets a batch gather first. */
static NOINLINE void keep_distance(struct receiver *in)
{
    uint64_t now = clock_now();

    for (; now - in->looked_at < CHASING_PAUSE; now = clock_now())
        cpu_relax();
    in->looked_at = now;
}

long local_take(struct flow *flow, void *data, size_t size, bool again)
{
    struct local_stream *stream = local_stream_of(flow);
    struct receiver *in = &stream->in;
    struct lane_look look;
    struct iovec spans[2];

    if (again) {
        prefetch_next(in);
        if (load_relaxed(&in->lane->tail) == in->tail)
            return 0;
    }
    /* Bytes seen before are still the oldest unless `head` has moved. The consume would notice that
     * too, but only after older bytes had been left in the buffer, beyond the result. */
    if (in->tail - in->head < size || load_relaxed(&in->lane->head) != in->head) {
        if (!again) {
            in->chases = in->sent == load_relaxed(&stream->out.tail) ? in->chases + 1 : 0;
            in->sent = load_relaxed(&stream->out.tail);
            if (in->chases > CHASING_STREAK)
                keep_distance(in);
        }
        if (unlikely(!is_quiet(stream, &look) || look.in_kernel))
            return -1;
        in->head = look.head;
        in->tail = look.head + look.unread;
        in->size = lane_size(look.status);
        if (!look.unread) {
            in->chases = 0;
            return 0;
        }
    }

    size = min_u64(size, in->tail - in->head);
    if (unlikely(size > TAKE_MOST))
        return -1;
    lane_spans(in->ring, in->size, in->head, size, spans);
    copy_bytes(data, spans[0].iov_base, spans[0].iov_len);
    if (unlikely(spans[1].iov_len))
        memcpy((char *)data + spans[0].iov_len, spans[1].iov_base, spans[1].iov_len);
    if (unlikely(!lane_consume(in->lane, in->head, size))) {
        in->head = in->tail;
        return -1;
    }
    in->head += size;
    in->next = in->ring + (in->head & (in->size - 1));
    /* A reader that is behind will want as much again. */
    for (size_t at = 0; at < min_u64(min_u64(size, FETCH_AHEAD), in->tail - in->head);
         at += CACHE_LINE)
        __builtin_prefetch(in->next + at);
    return (long)size;
}

static void note_end(struct receiver *in, int fd)
{
    struct lane_look look;
    struct tcp_info info;

    in->ended = true;
    /* What the lane still expects from the kernel was read by somebody else, if it came at all. */
    if (lane_look(in->lane, &look) && look.in_kernel && tcp_info_of(fd, &info) &&
        info.tcpi_bytes_received >= load_relaxed(&in->lane->kernel_read) + look.in_kernel)
        fetch_add(&in->lane->kernel_read, look.in_kernel);
}

bool local_read_kernel(struct flow *flow, int fd, long result)
{
    struct local_stream *stream = local_stream_of(flow);
    struct receiver *in = &stream->in;
    uint64_t position;

    if (result > 0) {
        fetch_add(&in->lane->kernel_read, (uint64_t)result);
        int core = sched_getcpu();
        store_relaxed(&in->lane->reader_core, core);
        self.peer_on_core |= load_relaxed(&in->lane->sender_core) == core;
        unpark(in);
        return true;
    }
    if (result == 0) {
        if (in->ended)
            return false;
        note_end(in, fd);
        return true;
    }
    if (!kernel_position(fd, &position) || position <= load_relaxed(&in->lane->kernel_read))
        return false;
    store_relaxed(&in->lane->kernel_read, position);
    flow_leave(&stream->flow, REASON_UNSEEN);
    return true;
}

unsigned local_ready(struct flow *flow, struct edges *edges)
{
    struct local_stream *stream = local_stream_of(flow);
    const struct lane *lane = stream->in.lane;
    struct lane_look look;

    /* Bytes seen before spare us the sender's cache line. */
    if (!edges && stream->in.head != stream->in.tail &&
        load_relaxed(&lane->head) == stream->in.head && !life_ended(stream->peer.life))
        return POLLIN;

    enum view_state state = look_at(stream, &look);
    bool calm = !look.sender_in_kernel && !(look.status & LANE_CLOSED) && !stream->in.broken &&
                !life_ended(stream->peer.life);

    if (edges) {
        uint64_t echoes = load_relaxed(&lane->written_back);
        uint64_t direct = (load_acquire(&lane->kernel_sent) & ~LANE_IN_KERNEL) - echoes;
        edges->arrivals = state == VIEW_BUSY ? load_acquire(&lane->tail) : look.head + look.unread;
        edges->news = edges->arrivals + direct;
        /* A write-back wakes the reader before it lifts its claim. */
        edges->echoes = calm ? echoes + (look.claimed ? edges->arrivals - look.head : 0) : 0;
    }
    /* Bytes behind the kernel's are readable only once those have come, but they are an edge. */
    bool readable = state == VIEW_BUSY || (look.unread && (!look.in_kernel || edges));
    return (readable ? POLLIN : 0) | (look.in_kernel || !calm ? READY_ASK_KERNEL : 0);
}

static bool sender_is_unfenced(const struct lane *lane)
{
    fence_after_atomic();
    return (load_acquire(&lane->status) & (LANE_UNFENCED | LANE_CLOSED)) == LANE_UNFENCED;
}

/* Mark before the last look. announce() does the reverse. */
void local_arm(struct flow *flow, struct sleep_plan *plan)
{
    struct lane *lane = local_stream_of(flow)->in.lane;

    if (plan) {
        fetch_or(&lane->attention, LANE_ASLEEP);
        plan->grace |= sender_is_unfenced(lane);
    } else {
        fetch_and(&lane->attention, ~LANE_ASLEEP);
    }
}

struct bell_pull local_bell(struct flow *flow, bool on)
{
    struct local_stream *stream = local_stream_of(flow);
    struct lane *lane = stream->in.lane;

    if (!on)
        fetch_and(&lane->attention, ~LANE_BELL);
    else if (!(fetch_or(&lane->attention, LANE_BELL) & LANE_BELL) && sender_is_unfenced(lane))
        await_grace();
    return peer_our_bell(&stream->peer, stream->in.slot);
}

/* A rescue opens descriptors, so it is for the program's own threads. */
static void rescue_if_due(struct local_stream *stream)
{
    uint64_t now = clock_now(), *due = &stream->in.rescue_at;

    if (*due && (now < *due || self.is_library || life_ended(stream->peer.life)))
        return;
    if (*due)
        local_rescue(stream);
    *due = now + RESCUE_AFTER;
}

enum retreat_result local_stop_receive(struct local_stream *stream)
{
    struct lane *lane = stream->in.lane;
    struct lane_look look = {0};

    if (!(fetch_or(&lane->attention, LANE_REVOKED) & LANE_REVOKED) && sender_is_unfenced(lane))
        await_grace();
    rescue_if_due(stream);

    bool dead = life_ended(stream->peer.life);
    enum view_state state = look_closely(stream, &look);
    if (!look.unread && !look.claimed && state != VIEW_BUSY)
        return RETREAT_DONE;
    if (dead || (look.status & LANE_FROZEN))
        return RETREAT_STRANDED;
    life_poke(stream->peer.life);
    return RETREAT_PENDING;
}
