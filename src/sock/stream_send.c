#include <fcntl.h>

#include "base/settings.h"
#include "path/kernel.h"
#include "sock/stream.h"

#define RUN_STEP 1024
#define LONG_RUN_MS 50

/* A fast one-way stream that keeps taking the kernel, as when both ends share a core, pays for its
 * path and has lost Nagle's rule, for nothing. A stalled reader's run is short. */
static void follow_kernel_run(struct sock *sock)
{
    struct stream *stream = stream_of(sock);
    const struct stats_direction *received = &sock->stats.received;
    uint16_t replies =
        load_relaxed(&received->fast.messages) + load_relaxed(&received->kernel.messages);

    stream->run.sends = replies == stream->run.replies ? stream->run.sends + 1 : 1;
    stream->run.replies = replies;
    if (stream->run.sends % RUN_STEP)
        return;

    uint32_t now = clock_now() / MILLISECOND, length = now - stream->run.began_ms;
    if (stream->run.sends == RUN_STEP || length >= 2 * LONG_RUN_MS)
        stream->run.began_ms = now;
    else if (length >= LONG_RUN_MS)
        flow_leave(stream->flow, REASON_NO_GAIN);
}

void stream_push(struct sock *sock, int fd)
{
    struct stream *stream = stream_of(sock);

    if (stream->kernel_holds_more)
        sys_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    stream->kernel_holds_more = false;
    if (sock->send.started)
        flow_call(stream->flow, push, fd);
}

static bool says_more(const struct io *io)
{
    return (io->flags & MSG_MORE) || (io->transfer && (io->transfer->splice_flags & SPLICE_F_MORE));
}

/* Returns false if the socket was closed meanwhile. */
static bool send_by_kernel(struct sock *sock, struct io *io, enum io_status *status)
{
    struct stream *stream = stream_of(sock);
    bool on_path = sock->send.started && (io->size || !sock->own_output);
    long result;

    if (on_path && !stream->flow->path->write_back(stream->flow, io->fd)) {
        *status = sock_may_block(sock, io) ? IO_POLL : io_finish(io, -EAGAIN);
        return true;
    }
    /* The kernel gives EPIPE again, and with it the signal. */
    if (unlikely(stream_error(stream) == EPIPE) && !io->done && !sock->frozen)
        stream_take_error(stream, io->fd);
    if (unlikely(stream_error(stream))) {
        result = io->done ? 0 : -stream_take_error(stream, io->fd);
    } else if (unlikely(sock->frozen)) {
        result = 0; /* only an empty send gets here */
    } else {
        stream->quick = stream->firewall_due = false;
        if (stream->shadow.on && stream->shadow.cork && io->call != IO_TRANSFER) {
            io->call = IO_MESSAGE;
            io->flags |= MSG_MORE;
        }
        if (on_path && stream->shadow.on && !sock->insisted && settings.promote_after)
            follow_kernel_run(sock);
        if (stream->shadow.on && io->size)
            stream->kernel_holds_more = says_more(io);
        if (!sock_call_kernel(sock, io, &result)) {
            *status = io_finish(io, result);
            io->result += io->done && result > 0 ? result : 0;
            return false;
        }
        /* The kernel would have kept it for the next call. */
        if (io->done && result < 0)
            stream->error = stream->error ?: kernel_error_taken(io->fd, result);
    }
    if (on_path && sock->send.started)
        stream->flow->path->sent_kernel(stream->flow, result > 0 ? (size_t)result : 0);
    io->done += result > 0 ? (size_t)result : 0;
    *status = io_finish(io, result);
    return true;
}

static bool path_takes(const struct flow *flow, const struct io_transfer *transfer)
{
    return flow->path->send_pipe && transfer->splices && !transfer->offset &&
           !(transfer->splice_flags & ~(SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE));
}

static bool needs_kernel(struct sock *sock, const struct io *io)
{
    const struct stream *stream = stream_of(sock);

    return !io->size || (io->transfer && !path_takes(stream->flow, io->transfer)) ||
           (io->flags & ~(STREAM_PLAIN_FLAGS | MSG_MORE)) || io->message->msg_controllen ||
           (sock->send.in_kernel && !sock->own_output) || stream->kernel_holds_more ||
           load_relaxed(&stream->firewall_due) || stream_error(stream) || sock_is_shared(sock);
}

static enum send_result send_by_path(struct sock *sock, struct io *io)
{
    struct stream *stream = stream_of(sock);
    bool more = stream->shadow.cork || says_more(io);
    size_t sent = 0, size = io->size - io->done;
    enum send_result result =
        unlikely(io->transfer) ? stream->flow->path->send_pipe(
                                     stream->flow, io->fd, io->transfer->from, size, more, &sent)
                               : flow_call(stream->flow, send, io->fd, &io->at, size, more, &sent);

    io->done += sent;
    io->fast += sent;
    if (unlikely(sock->lent)) {
        sock->own_output |= sent || result != SEND_KERNEL;
        stream->refusals += result == SEND_FULL;
    }
    if (sent) {
        stream->run.sends = 0;
        /* Set before attending. A tick does the reverse, so a quick send is always attended. */
        if (!stream->quick && !stream->shadow.cork && !sock->file.share && !sock->frozen)
            store_fenced(&stream->quick, stream->flow->path->id);
        sock_attend_later(sock);
    }
    return result;
}

/* With no lock. The send needs the kernel, which must first have all that the path was given. */
static NOINLINE enum io_status leave_path(struct sock *sock, struct io *io, enum reason reason)
{
    if (sock_retreat_within(sock, io->fd, reason ?: REASON_CALL, 0) == RETREAT_DONE ||
        !io->may_sleep)
        return IO_BUSY;
    return sock_may_block(sock, io) ? IO_POLL : io_finish(io, -EAGAIN);
}

/* The kernel lets another thread's bytes into the middle of a send only when it is full. */
static NOINLINE bool must_wait_its_turn(struct stream *stream, const struct io *io)
{
    if (stream->mid_call != &self && !io->may_sleep && sys_ready(io->fd, POLLOUT))
        return true;
    stream->mid_call = NULL;
    return false;
}

enum io_status stream_send(struct sock *sock, struct io *io)
{
    struct stream *stream = stream_of(sock);
    enum send_result result = SEND_KERNEL;
    enum io_status status;

    if (unlikely(io->flags & MSG_OOB))
        sock_pin(sock, io->fd, REASON_CALL);
    if (unlikely(!io->size) && sock->frozen)
        wire_stream_settle();

    sock_lock(sock, true);
    if (unlikely(table_get(io->fd) != &sock->file)) {
        sock_unlock(sock, true);
        return io_finish(io, io->done ? 0 : io_kernel(io));
    }
    if (unlikely(stream->mid_call) && must_wait_its_turn(stream, io)) {
        sock_unlock(sock, true);
        return IO_BUSY;
    }
    if ((sock->send.started || (sock->promoted && stream_start(sock, io->fd, true))) &&
        !needs_kernel(sock, io))
        result = send_by_path(sock, io);

    if (unlikely(result == SEND_KERNEL) && sock->own_output && io->size) {
        enum reason reason = sock_is_shared(sock) ? REASON_SHARED : stream_of(sock)->flow->reason;
        sock_unlock(sock, true);
        return leave_path(sock, io, reason);
    }

    bool open = true;
    if (result != SEND_DONE && io->done) {
        stream->mid_call = &self;
        stream->quick = false;
    }
    if (result == SEND_DONE)
        status = io_finish(io, 0);
    else if (result == SEND_FULL && !io->may_sleep)
        status = IO_WAIT;
    else
        open = send_by_kernel(sock, io, &status);
    if (open && status != IO_WAIT && stream->mid_call == &self)
        stream->mid_call = NULL;
    if (open && status == IO_DONE)
        stream_count(sock, io);
    sock_unlock(sock, true);

    if (open && status == IO_DONE && io->result > 0 && !io->fast)
        stream_warm(sock, io->fd, (size_t)io->result);
    return status;
}
