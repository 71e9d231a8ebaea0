#include <sys/ioctl.h>

#include "proc/process.h"
#include "sock/stream.h"

/* Consumed at a time, so that the sender refills while we copy. */
#define CHUNK ((size_t)64 * 1024)

/* A program that spins on empty reads hears this soon of what a path cannot know. */
#define ASK_PERIOD (100 * MICROSECOND)

/* A peer can make any step fail, so no loop under the lock goes on for long. */
#define MOST_STEPS 256
#define MOST_ROUNDS 4

enum step {
    STEP_AGAIN,
    STEP_EMPTY,
    STEP_BUSY,
    STEP_DONE,   /* io->result is set */
    STEP_CLOSED, /* the same, and the socket is gone */
};

static ALWAYS_INLINE enum step finish(struct io *io, long result)
{
    io_finish(io, result);
    return STEP_DONE;
}

/* The kernel's stream has ended, cleanly or with `result`, and the path has nothing left. */
static enum step finish_at_end(struct sock *sock, struct io *io, long result)
{
    struct stream *stream = stream_of(sock);

    if (stream->abandoned)
        return finish(io, 0);
    if (io->done || !io->size)
        return finish(io, result);
    /* A peer that died with our bytes unread has reset the connection. */
    if (!result && sock->promoted) {
        sock_lock(sock, true);
        stream_push(sock, io->fd);
        sock_unlock(sock, true);
    }
    /* EPIPE came after the end of the stream, and is not for a reader. */
    int error = stream_error(stream);
    if (!error || error == EPIPE)
        return finish(io, result);
    return finish(io, io->follows ? -error : -stream_take_error(stream, io->fd));
}

static enum step after_kernel_read(struct sock *sock, struct io *io, long result)
{
    struct stream *stream = stream_of(sock);
    struct flow *flow = sock->receive.started ? stream->flow : NULL;

    if (result > 0) {
        if (flow && !(io->flags & MSG_PEEK))
            flow->path->read_kernel(flow, io->fd, result);
        if (flow)
            flow->stalled = false;
        io_advance(io, (size_t)result);
        return STEP_AGAIN;
    }
    if (result == -EPERM && stream->sealed)
        result = 0;
    /* These two follow a reset of our own, the second in a read that was asleep at the time. */
    bool disconnected = result == -ENOTCONN || result == -EPIPE;
    if (!io->size || (result && !is_socket_error(result) && !disconnected))
        return finish(io, result);
    /* The error comes after the path's bytes. */
    if (is_socket_error(result) && !stream->abandoned)
        stream->error = (int)-result;
    if (flow && flow->path->read_kernel(flow, io->fd, 0))
        return STEP_AGAIN;
    return finish_at_end(sock, io, result);
}

/* The program's own call, which may sleep. */
static enum step read_as_asked(struct sock *sock, struct io *io)
{
    long result;

    if (!sock_call_kernel(sock, io, &result)) {
        io->done += result > 0 ? (size_t)result : 0;
        io_finish(io, result);
        return STEP_CLOSED;
    }
    enum step step = after_kernel_read(sock, io, result);
    return result > 0 ? finish(io, 0) : step;
}

static ALWAYS_INLINE void copy_spans(struct io *io, const struct stream_view *view, size_t size)
{
    size_t first = min_u64(size, view->spans[0].iov_len);

    if (unlikely(io->flags & MSG_TRUNC)) {
        iov_advance(&io->at, size);
        return;
    }
    iov_scatter(&io->at, view->spans[0].iov_base, first);
    if (unlikely(size > first))
        iov_scatter(&io->at, view->spans[1].iov_base, size - first);
}

static ALWAYS_INLINE bool read_spans(struct sock *sock, struct io *io,
                                     const struct stream_view *view, bool peeking)
{
    struct iov_cursor before = io->at;
    size_t unread = view_size(view);
    size_t size = min_u64(min_u64(unread, io->size - io->done), peeking ? SIZE_MAX : CHUNK);

    copy_spans(io, view, size);
    if (unlikely(!flow_call(stream_of(sock)->flow, consume, view, peeking ? 0 : size))) {
        io->at = before;
        return false;
    }
    io->done += size;
    io->fast += size;
    if (unlikely(unread > sock->stats.queue_most))
        sock->stats.queue_most = (uint32_t)unread;
    return true;
}

static void rewind_io(struct io *io)
{
    io->at = (struct iov_cursor){io->message->msg_iov, 0};
    io->done = io->fast = 0;
}

static NOINLINE enum step read_older_bytes(struct sock *sock, struct io *io,
                                           const struct stream_view *view)
{
    struct flow *flow = stream_of(sock)->flow;
    long result = io_receive_now(io, min_u64(view->in_kernel, io->size - io->done));

    if (result == -EAGAIN)
        return !sock->receive.in_kernel && flow->path->read_kernel(flow, io->fd, result)
                   ? STEP_AGAIN
                   : STEP_EMPTY;

    enum step step = after_kernel_read(sock, io, result);
    if (result <= 0 || !(io->flags & MSG_PEEK))
        return step;
    if (io->done == view->in_kernel && view_size(view) && !read_spans(sock, io, view, true)) {
        rewind_io(io);
        return STEP_AGAIN;
    }
    return finish(io, 0);
}

static bool is_still_empty(struct flow *flow)
{
    struct stream_view view;

    flow->path->peek(flow, &view);
    return !view_size(&view) && view.state != VIEW_BUSY;
}

static ALWAYS_INLINE bool wants_more(struct sock *sock, const struct io *io)
{
    return !io->done ||
           ((io->flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL && sock_may_block(sock, io));
}

/* The path has nothing, but the kernel may. */
static NOINLINE enum step read_newer_bytes(struct sock *sock, struct io *io, enum view_state state)
{
    size_t limit = io->size - io->done;
    long result = 1;
    int held = 0;

    /* A call that has its result leaves any error in the kernel, where a later poll will look. */
    if (!wants_more(sock, io) && (sys(ioctl, io->fd, FIONREAD, &held) < 0 || !held))
        return STEP_EMPTY;
    if (state == VIEW_LOOSE) {
        char byte;
        result = held ?: sys(recvfrom, io->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
        if (result > 0) {
            if (!held)
                sys(ioctl, io->fd, FIONREAD, &held);
            if (!is_still_empty(stream_of(sock)->flow))
                return STEP_AGAIN;
            limit = min_u64(limit, max_u64((uint64_t)held, 1));
        }
    }
    if (result > 0)
        result = io_receive_now(io, limit);
    if (result == -EAGAIN)
        return STEP_EMPTY;

    enum step step = after_kernel_read(sock, io, result);
    return result > 0 && (io->flags & MSG_PEEK) ? finish(io, 0) : step;
}

/* Takes what there is from both sources: a program may take a short read for "drained". */
static ALWAYS_INLINE enum step gather(struct sock *sock, struct io *io)
{
    struct flow *flow = stream_of(sock)->flow;
    bool peeking = io->flags & MSG_PEEK;
    enum step step = STEP_AGAIN;

    for (int steps = 0; step == STEP_AGAIN; steps++) {
        struct stream_view view;

        if (unlikely(steps == MOST_STEPS))
            return STEP_BUSY;
        flow_call(flow, peek, &view);
        if (unlikely(view.in_kernel)) {
            struct stream_view copy = view;
            step = view.state == VIEW_BUSY && !io->may_sleep ? STEP_BUSY
                                                             : read_older_bytes(sock, io, &copy);
        } else if (view_size(&view)) {
            size_t before = io->done;
            if (read_spans(sock, io, &view, peeking) &&
                (peeking || (view.state == VIEW_QUIET && io->done - before == view_size(&view))))
                step = STEP_EMPTY;
        } else if (unlikely(view.state == VIEW_BUSY)) {
            step = STEP_BUSY;
        } else if (view.state == VIEW_QUIET && (!io->ask_kernel || sock->frozen)) {
            step = STEP_EMPTY;
        } else {
            step = read_newer_bytes(sock, io, view.state);
        }
        if (io->done == io->size)
            return finish(io, 0);
    }
    return step;
}

/* Whether the kernel would not sleep in a read of no bytes. */
static bool is_answered_at_once(struct sock *sock, const struct io *io)
{
    return io->call == IO_PLAIN || !sock_may_block(sock, io) || sys_ready(io->fd, POLLIN);
}

/* A call that has some of its bytes polls for the rest: in a read of its own the kernel would
 * restart it after a handler. */
static NOINLINE enum step sleep_in_kernel(struct sock *sock, struct io *io, enum io_status *status)
{
    struct flow *flow = stream_of(sock)->flow;
    struct sleep_plan plan = {0};
    struct stream_view view;
    enum step step = STEP_AGAIN;
    uint32_t serial = sock->serial;

    sock_arm_self(sock, &plan);
    if (plan.grace)
        await_grace();
    flow->path->peek(flow, &view);
    if (!io->size && (view_size(&view) || (sock->lent && view.state == VIEW_BUSY))) {
        step = finish(io, 0);
    } else if (sock->frozen && !sock_may_block(sock, io)) {
        step = finish(io, -EAGAIN);
    } else if ((plan.fd_count || plan.nap || io->done || (view.in_kernel && view_size(&view))) &&
               !(!io->size && sock->lent && !sock->frozen && is_answered_at_once(sock, io))) {
        *status = IO_POLL;
        step = STEP_BUSY;
    } else if (io->may_sleep && load_relaxed(&self.deferred)) {
        /* Its handler would run just before the real call, and so not interrupt it. */
        *status = IO_WAIT;
        step = STEP_BUSY;
    } else if (!view_size(&view)) {
        step = read_as_asked(sock, io);
    }
    sock_disarm_self(sock, serial);
    return step;
}

static NOINLINE enum step give_up(struct sock *sock, struct io *io)
{
    struct stream *stream = stream_of(sock);
    uint64_t now = clock_now();

    if (io->ask_kernel || now - stream->asked_at < ASK_PERIOD)
        return finish(io, -EAGAIN);
    stream->asked_at = now;
    io->ask_kernel = true;
    return STEP_AGAIN;
}

/* The socket has retreated in the middle of the call. Any error is left for the next one. */
static NOINLINE enum step read_rest(struct sock *sock, struct io *io, enum io_status *status)
{
    bool ended = sys_ready(io->fd, POLLRDHUP);

    for (long got = 1; got > 0 && io->done < io->size && sys_queued(io->fd, FIONREAD);)
        if ((got = io_receive_now(io, io->size - io->done)) > 0)
            io_advance(io, (size_t)got);
    if (ended || io->done == io->size || !wants_more(sock, io))
        return finish(io, 0);
    *status = IO_POLL;
    return STEP_BUSY;
}

static ALWAYS_INLINE enum step receive_once(struct sock *sock, struct io *io,
                                            enum io_status *status)
{
    if (unlikely(!sock->receive.started) && !stream_start(sock, io->fd, false))
        return io->done ? read_rest(sock, io, status) : read_as_asked(sock, io);
    if (unlikely(!io->size))
        return sleep_in_kernel(sock, io, status);

    enum step step = gather(sock, io);
    if (step == STEP_DONE)
        return step;

    /* Bytes that are being written back had arrived, so a read must not stop short of them. */
    bool blocking = sock_may_block(sock, io) && wants_more(sock, io);
    if (!blocking && step == STEP_BUSY && io->may_sleep)
        stream_of(sock)->flow->stalled = true;
    if (io->done && !blocking && (step == STEP_EMPTY || io->may_sleep))
        return finish(io, 0);
    if (blocking && io->may_sleep)
        return sleep_in_kernel(sock, io, status);
    if (!blocking && (step == STEP_EMPTY || io->may_sleep))
        return give_up(sock, io);
    *status = blocking ? IO_WAIT : IO_BUSY;
    return STEP_BUSY;
}

/* Whether the descriptor was closed behind our back, and may now be another's. */
static NOINLINE bool is_stale(struct sock *sock, const struct io *io)
{
    return sock->receive.started && !io->checked && sys_cookie(io->fd) != stream_of(sock)->cookie;
}

static NOINLINE enum io_status receive_unusually(struct sock *sock, struct io *io)
{
    /* The kernel cannot wait for bytes of which some lie on the path. */
    if ((io->flags & MSG_PEEK) && (io->flags & MSG_WAITALL))
        sock_retreat(sock, io->fd, REASON_CALL);
    return io->flags & (MSG_OOB | MSG_ERRQUEUE) ? io_finish(io, io_kernel(io)) : IO_WAIT;
}

__attribute__((flatten)) enum io_status stream_receive(struct sock *sock, struct io *io)
{
    enum io_status status = IO_DONE;
    enum step step;

    if (unlikely(io->flags & (MSG_OOB | MSG_ERRQUEUE | MSG_PEEK)) &&
        receive_unusually(sock, io) == IO_DONE)
        return IO_DONE;
    if (unlikely(!io->size) && sock->frozen)
        wire_stream_settle();

    sock_lock(sock, false);
    bool stale = unlikely(!process_is_clean()) && is_stale(sock, io);
    if (unlikely(stale || table_get(io->fd) != &sock->file)) {
        sock_unlock(sock, false);
        if (stale)
            table_forget(io->fd);
        return io_finish(io, io->done ? 0 : io_kernel(io));
    }
    io->checked = true;
    /* Otherwise the kernel gets the whole call, and fills in the message. */
    bool in_parts = sock->promoted || io->done;
    int rounds = 0;
    do
        step = receive_once(sock, io, &status);
    while (unlikely(step == STEP_AGAIN) && ++rounds < MOST_ROUNDS);
    if (unlikely(step == STEP_AGAIN))
        status = IO_WAIT;
    if (step == STEP_DONE)
        stream_count(sock, io);
    sock_unlock(sock, false);

    if (step == STEP_DONE && io->result >= 0) {
        io->message->msg_namelen = 0;
        self.fast_reads++;
        if (in_parts)
            io->message->msg_controllen = io->message->msg_flags = 0;
        else if (io->result)
            stream_warm(sock, io->fd, (size_t)io->result);
    }
    return status;
}

void stream_end_cold_read(struct sock *sock, struct io *io)
{
    after_kernel_read(sock, io, io->result);
}

bool stream_receive_batch(struct sock *sock, struct io *io)
{
    sock_lock(sock, false);
    bool whole = stream_is_cold(sock, io->fd);
    bool open = whole && sock_call_kernel(sock, io, &io->result);
    if (open && io->result < 0)
        stream_count(sock, io);
    for (long i = 0; open && i < io->result; i++) {
        struct io one = io_of_batch(io, i);
        stream_count(sock, &one);
    }
    sock_unlock(sock, false);

    self.fast_reads += open && io->result > 0;
    for (long i = 0; open && i < io->result && io_batch(io)[i].msg_len; i++)
        stream_warm(sock, io->fd, io_batch(io)[i].msg_len);
    return whole;
}

long stream_unread(struct sock *sock, int fd)
{
    struct stream_view before, after;
    uint64_t start = 0;

    for (;;) {
        int held = 0;

        sock_lock(sock, false);
        struct flow *flow = sock->receive.started ? stream_of(sock)->flow : NULL;
        after = (struct stream_view){.state = VIEW_SAFE};
        if (flow)
            flow_call(flow, peek, &after);
        before = after;
        long result = 0;
        if (before.in_kernel || before.state != VIEW_QUIET) {
            result = sys(ioctl, fd, FIONREAD, &held);
            if (flow)
                flow->path->peek(flow, &after);
        }
        sock_unlock(sock, false);

        bool steady = before.position == after.position && after.state != VIEW_BUSY;
        if (!steady && !result) {
            start = start ?: clock_now();
            if (clock_now() - start < sock_patience(sock, start)) {
                sys(sched_yield);
                continue;
            }
        }
        if (start)
            sock_waited(sock, start);
        return result ?: held + ((uint64_t)held < before.in_kernel ? 0 : (long)view_size(&after));
    }
}
