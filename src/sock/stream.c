#include "sock/stream.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>

#include "base/real.h"
#include "control/rules.h"
#include "proc/process.h"
#include "sock/promote.h"

/* About this often a message takes the kernel, so that a firewall rule added later takes hold. */
#define FIREWALL_PERIOD SECOND

/* In the order in which they are tried. */
static const struct stream_path *const paths[] = {&local_stream_path, &wire_stream_path,
                                                  &rdma_stream_path};

uint32_t sock_rebuilds;

static void notify(void *sock)
{
    sock_attend_now(sock);
}

/* `fd`, or -1 if the socket was closed behind our back and the number may be another's. */
static int checked(const struct stream *stream, int fd)
{
    return sys_cookie(fd) == stream->cookie ? fd : -1;
}

static struct stream_ends ends_of(struct sock *sock)
{
    return (struct stream_ends){sock->stats.local, sock->stats.peer, stream_of(sock)->cookie, NULL,
                                sock->accepted};
}

static enum reason open_next_path(struct sock *sock, int fd, enum reason so_far)
{
    struct stream *stream = stream_of(sock);
    struct stream_ends ends = ends_of(sock);

    if (stream->untried & 1u << SHUNT_PATH_RDMA && !(ends.opening = stream_opening(stream)))
        return REASON_RESOURCES;

    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        struct flow header = {.path = paths[i],
                              .reason = REASON_MEETING,
                              .tcp = &sock->stats.tcp,
                              .owner = sock,
                              .notify = notify};
        if (!(stream->untried & 1u << paths[i]->id))
            continue;
        stream->untried &= ~(1u << paths[i]->id);
        stream->flow = paths[i]->open(fd, &ends, &header);
        if (stream->flow) {
            sock->lent = paths[i]->exclusive;
            sock_set_path(sock, SHUNT_PATH_KERNEL, REASON_MEETING);
            return REASON_NONE;
        }
        so_far = REASON_RESOURCES;
    }
    return so_far;
}

/* Learns the connection's ends and the paths that it may try, or says why it can take none. */
static enum reason qualify(struct sock *sock, int fd)
{
    struct stream *stream = stream_of(sock);
    uint8_t state = 0;

    sys_get_option(fd, IPPROTO_TCP, TCP_INFO, &state, sizeof state);
    if (state == TCP_LISTEN)
        return REASON_LISTENER;
    if (state == TCP_SYN_SENT || state == TCP_SYN_RECV)
        return REASON_COLD;
    if (state != TCP_ESTABLISHED || !sock_name_of(SYS_getsockname, fd, &sock->stats.local) ||
        !sock_name_of(SYS_getpeername, fd, &sock->stats.peer))
        return sock->stats.sent.kernel.bytes + sock->stats.received.kernel.bytes ? REASON_SHUTDOWN
                                                                                 : REASON_COLD;

    stream->cookie = sys_cookie(fd);
    unsigned role = sock->accepted ? ROLE_TCP_SERVER : ROLE_TCP_CLIENT;
    stream->untried =
        rules_paths(role | (sock->sdp ? ROLE_SDP : 0), &sock->stats.local, &sock->stats.peer);
    return stream->untried ? REASON_NONE : REASON_RULE;
}

static enum reason scout(struct sock *sock, int fd)
{
    enum reason reason = qualify(sock, fd);
    struct stream_ends ends = ends_of(sock);

    if (reason || stream_of(sock)->untried != 1u << SHUNT_PATH_LOCAL)
        return reason;
    return local_stream_path.scout(fd, &ends);
}

static enum reason promote(struct sock *sock, int fd)
{
    enum reason reason = qualify(sock, fd);
    if (reason)
        return reason;

    long flags = sys(fcntl, fd, F_GETFL);
    if ((flags & O_ASYNC) || stream_needs_kernel(fd))
        return REASON_OPTION;
    sock->nonblocking = flags & O_NONBLOCK;
    stream_of(sock)->send_stopped = false;
    return open_next_path(sock, fd, REASON_PATHS);
}

static void count_written_back(struct sock *sock)
{
    struct stream *stream = stream_of(sock);
    uint64_t total = load_relaxed(&stream->flow->written_back);

    sock->stats.written_back += total - stream->written_back;
    stream->written_back = total;
}

static void close_flow(struct sock *sock)
{
    struct stream *stream = stream_of(sock);
    struct flow *flow = stream->flow;

    count_written_back(sock);
    stream->written_back = 0;
    stream->error = stream->error ?: flow->error;
    stream->sealed |= sock->frozen && flow->error == ECONNABORTED;
    stream->flow = NULL;
    sock->lent = false;
    stream->quick = false;
    sock->stats.queue_now = sock->stats.queue_limit = 0;
    flow->path->close(flow);
}

bool stream_start(struct sock *sock, int fd, bool sending)
{
    struct stream *stream = stream_of(sock);
    struct side *side = sending ? &sock->send : &sock->receive;
    const struct watcher *watcher = load_relaxed(&sock->watcher);

    if (side->started || !sock->promoted || sock->leaving || side->in_kernel)
        return side->started;
    /* A reader that we cannot see would never get a killed sender's last bytes from a path. */
    if (sending ? stream->send_stopped : process_awaits_verdict() || process_has_calls())
        return false;
    if (!sending && watcher && watcher->unsure)
        return false;
    (sending ? stream->flow->path->start_send : stream->flow->path->start_receive)(stream->flow,
                                                                                   fd);
    return side->started = true;
}

static void meet(struct sock *sock, int fd)
{
    struct flow *flow = load_relaxed(&stream_of(sock)->flow);

    if (flow && !sock->promoted && flow->path->meet)
        flow->path->meet(flow, fd);
    if (flow && !sock->promoted && flow->path->seize && !signal_in_handler()) {
        lock_take(&table_lock);
        if (table_get(fd) == &sock->file && sock->hot && !sock->promoted)
            sock_tick(sock, clock_now());
        lock_release(&table_lock);
    }
}

void stream_warm(struct sock *sock, int fd, size_t bytes)
{
    sock_warm(sock, fd, bytes);
    if (unlikely(sock->lent))
        meet(sock, fd);
}

static bool start(struct sock *sock, int fd)
{
    bool judged = !process_awaits_verdict();

    meet(sock, fd);
    for (int sending = 0; sending < 2; sending++) {
        sock_lock(sock, sending);
        if (table_get(fd) == &sock->file)
            stream_start(sock, fd, sending);
        sock_unlock(sock, sending);
    }
    return judged && sock->promoted && !sock->leaving;
}

/* The receiving side starts at the program's next read or wait: until then a thread may be in a
 * poll() that knows nothing of the flow. */
static void attach(struct sock *sock, int fd, uint64_t now)
{
    struct stream *stream = stream_of(sock);
    struct sleep_plan unused = {0};

    stream->firewall_at = now;
    stream->firewall_due = false;
    stream_shadow_options(sock, fd);
    sock_set_path(sock, stream->flow->path->id, REASON_NONE);
    stream_start(sock, fd, true);
    if (sock->sleepers)
        stream->flow->path->arm(stream->flow, &unused);
}

/* Inside a change: keeps waits from seeing the socket while it looks closed. */
static bool begin_rebuild(struct sock *sock)
{
    fetch_add(&sock_rebuilds, 1);
    return !sock->watcher || sock->watcher->hide(sock->watcher);
}

static void seize(struct sock *sock)
{
    struct flow *flow = stream_of(sock)->flow;
    int fd = checked(stream_of(sock), sock->stats.fd);

    if (!flow->path->may_seize(flow, fd))
        return;
    sock_change_begin(sock);
    /* Announce before looking for a poller. note_poller() does the reverse. */
    store_fenced(&sock->frozen, true);
    const struct thread *poller = load_relaxed(&sock->poller);
    if (!sock->send.in_kernel && !sock->receive.in_kernel &&
        !(poller && load_relaxed(&poller->polling))) {
        if (begin_rebuild(sock)) {
            flow->path->seize(flow, fd);
        } else {
            flow->reason = REASON_EPOLL;
            flow->state = FLOW_FAILED;
        }
        fetch_add(&sock_rebuilds, 1);
    }
    sock->frozen = flow->state == FLOW_OPEN;
    if (sock->frozen) {
        sock->send.started = sock->receive.started = sock->own_output = true;
        stream_of(sock)->firewall_at = clock_now();
        sock_set_path(sock, flow->path->id, REASON_NONE);
        sock_attend_later(sock);
    }
    sock_change_end(sock);
}

static void follow_meeting(struct sock *sock, uint64_t now)
{
    struct stream *stream = stream_of(sock);

    if (stream->flow->path->seize && stream->flow->state == FLOW_MEETING)
        seize(sock);
    if (sock->promoted)
        return;

    enum flow_state state = load_acquire(&stream->flow->state);
    enum reason reason = load_relaxed(&stream->flow->reason);

    if (state == FLOW_MEETING && (!reason || reason == sock->stats.reason))
        return;

    int fd = checked(stream, sock->stats.fd);
    sock_change_begin(sock);
    if (fd < 0 || state == FLOW_FAILED) {
        close_flow(sock);
        reason = fd < 0 ? REASON_UNSEEN : open_next_path(sock, fd, reason);
        if (reason)
            sock_cool(sock, reason);
    } else if (state == FLOW_MEETING) {
        sock_set_path(sock, SHUNT_PATH_KERNEL, reason);
    } else {
        attach(sock, fd, now);
    }
    sock_change_end(sock);
}

static bool tick(struct sock *sock, uint64_t now)
{
    struct stream *stream = stream_of(sock);
    bool again = false;

    if (!sock->promoted)
        follow_meeting(sock, now);
    if (!sock->promoted)
        return false;

    struct flow *flow = stream->flow;
    if (now >= stream->firewall_at + FIREWALL_PERIOD && !sock->lent) {
        stream->firewall_at = now;
        store_relaxed(&stream->firewall_due, true);
    }
    store_relaxed(&stream->quick, false);
    if (flow->path->due(flow, now, &again) && sock->send.started) {
        sock_lock(sock, true);
        flow->path->tick(flow, checked(stream, sock->stats.fd), now);
        sock_unlock(sock, true);
    }
    count_written_back(sock);
    sock->stats.queue_now = flow->unread;
    sock->stats.queue_limit = flow->capacity;

    enum reason reason = load_relaxed(&flow->reason);
    if (reason == REASON_UNSEEN || reason == REASON_PEER_BROKE)
        sock->pinned = sock->pinned ?: reason;
    if (!reason && sock->receive.started && process_has_calls())
        reason = REASON_UNSEEN;
    if (reason)
        sock_leave(sock, reason);
    return again && !reason;
}

/* Returns whether the retreat can now finish. */
static bool replay(struct sock *sock, int fd, bool forced)
{
    struct stream *stream = stream_of(sock);
    struct flow *flow = stream->flow;

    if (!flow->path->replay || fd < 0 || sock->receive.in_kernel || stream->abandoned ||
        process.sandboxed ||
        !flow->path->replay(flow, fd, forced, stream_error(stream), stream->send_stopped))
        return false;
    stream->error = flow->error = 0;
    if (sock->file.share)
        sock->file.share->stranded = false;
    return true;
}

/* Whether its unread bytes may be wanted where our flow cannot serve them. */
static bool has_other_readers(const struct sock *sock)
{
    return (sock->pinned && sock->pinned != REASON_SHUTDOWN) || sock_is_shared(sock) ||
           (sock->file.share && (!sock->file.descriptors || process.exiting));
}

static enum retreat_result retreat(struct sock *sock, int fd)
{
    struct stream *stream = stream_of(sock);
    enum retreat_result result = RETREAT_DONE;

    if (sock->frozen) {
        /* A stay that has paid for its making is no failure. */
        if (clock_now() - stream->firewall_at > FIREWALL_PERIOD / 2)
            sock->failures = 0;
        /* Until it is done, the path still carries both sides. */
        begin_rebuild(sock);
        result = stream->flow->path->retreat(stream->flow, checked(stream, fd));
        fetch_add(&sock_rebuilds, 1);
    } else if (sock->promoted || sock->lent) {
        fd = checked(stream, fd);
        stream->quick = sock->send.started = false;
        result = stream->flow->path->retreat(stream->flow, fd);
        stream_restore_options(sock, fd);
        if (result == RETREAT_STRANDED && has_other_readers(sock) && replay(sock, fd, false))
            result = RETREAT_DONE;
        /* The stream may have a hole, which must not pass for data or a clean end. */
        if (stream->flow->reason == REASON_PEER_BROKE && result == RETREAT_DONE)
            sys_disconnect(fd);
        /* Only the flow can tell a wait of an error that we have taken from the kernel. */
        if (result == RETREAT_DONE && stream->flow->path == &local_stream_path &&
            stream_error(stream) && sock->leaving && !sock->pinned)
            result = RETREAT_STRANDED;
    }
    if (result == RETREAT_DONE && stream->flow)
        close_flow(sock);
    return result;
}

static void abandon(struct sock *sock, int fd, bool surely)
{
    struct stream *stream = stream_of(sock);
    struct stream_view view;

    /* The bytes are with another process, which forked this one before it had a flow. */
    if (!sock->hot)
        stream->error = ECONNRESET;
    if (!sock->receive.started || stream->abandoned)
        return;
    fd = checked(stream, fd);
    if (replay(sock, fd, true))
        return;
    flow_call(stream->flow, peek, &view);
    /* The reset also drops what the kernel holds, which this process may still want. */
    if (surely || !view.in_kernel) {
        sys_disconnect(fd);
        stream->abandoned = true;
    }
}

static void inherit(struct sock *sock)
{
    struct stream *stream = stream_of(sock);

    stream->quick = stream->shadow.on = sock->send.started = false;
    if (!stream->flow)
        return;
    stream->flow->written_back = stream->written_back = 0;
    sock->receive.started &= !sock->lent;
    stream->flow->path->inherit(stream->flow);
    sock->leaving = REASON_SHARED;
}

static void close_stream(struct sock *sock, int fd)
{
    struct stream *stream = stream_of(sock);
    struct linger reset = {1, 0};

    /* Closing with unread input resets the connection. */
    if (sock->promoted && fd >= 0 && retreat(sock, fd) != RETREAT_DONE && !sock->file.share &&
        !sock->pinned && !sock->lent)
        sys(setsockopt, checked(stream, fd), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    if (stream->flow)
        close_flow(sock);
    stream_forget_opening(stream);
}

/* A peer that died with our bytes unread has reset the connection. The kernel learns that only when
 * they are written back. */
static NOINLINE void draw_reset(struct sock *sock)
{
    if (!sock->send.started || flow_call(stream_of(sock)->flow, writable))
        return;
    sock_lock(sock, true);
    if (sock->send.started)
        flow_call(stream_of(sock)->flow, push, sock->stats.fd);
    sock_unlock(sock, true);
}

static unsigned ready(struct sock *sock, unsigned events, struct edges *edges)
{
    struct stream *stream = stream_of(sock);
    struct flow *flow = stream->flow;
    unsigned found = 0;

    if (likely(sock->receive.started) ||
        ((events & POLLIN) && stream_start(sock, sock->stats.fd, false)))
        found = flow_call(flow, ready, edges);
    if (unlikely(flow->reason || !sock->receive.started))
        draw_reset(sock);
    if (found & POLLIN)
        found |= POLLRDNORM;
    if (unlikely(sock->own_output) && edges)
        edges->refusals = load_relaxed(&stream->refusals);
    if ((events & (POLLOUT | POLLWRNORM)) && unlikely(sock->own_output))
        found |= flow->path->writable(flow) ? POLLOUT | POLLWRNORM : 0;
    else if (events & (POLLOUT | POLLWRNORM))
        found |= sock->send.started && !sock->send.in_kernel && !process_has_calls() &&
                         flow_call(flow, writable)
                     ? POLLOUT | POLLWRNORM
                     : READY_ASK_KERNEL;
    if (unlikely(stream->error | flow->error))
        found |= POLLERR | READY_ASK_KERNEL;
    return found & (events | POLLERR | READY_ASK_KERNEL);
}

static void arm(struct sock *sock, struct sleep_plan *plan)
{
    if (plan)
        plan->own_output |= sock->own_output;
    flow_call(stream_of(sock)->flow, arm, plan);
}

static bool bells(struct sock *sock, void (*visit)(struct watcher *, struct bell_pull))
{
    struct flow *flow = stream_of(sock)->flow;

    if (!flow->path->bell)
        return false;
    struct bell_pull pull = flow->path->bell(flow, visit != NULL);
    if (visit)
        visit(sock->watcher, pull);
    return true;
}

static long bind_stream(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size)
{
    (void)sock;
    return sys_from_libc(real(bind)(fd, name, size));
}

static long connect_stream(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size)
{
    if (sock->hot && name && size >= sizeof name->sa_family && name->sa_family == AF_UNSPEC)
        sock_retreat(sock, fd, REASON_COLD);

    long result = sys_from_libc(real(connect)(fd, name, size));
    if (!result && !settings.promote_after)
        sock_warm(sock, fd, 0);
    return result;
}

static long shutdown_stream(struct sock *sock, int fd, int how)
{
    struct stream *stream = stream_of(sock);

    if (how == SHUT_RD || how == SHUT_RDWR)
        sock_pin(sock, fd, REASON_SHUTDOWN);
    if (how == SHUT_WR) {
        sock_lock(sock, true);
        if (sock->promoted && !sock->leaving)
            stream->flow->path->stop_send(stream->flow, fd);
        stream->quick = sock->send.started = false;
        stream->send_stopped = true;
        sock_unlock(sock, true);
        if (sock->own_output)
            sock_retreat(sock, fd, REASON_SHUTDOWN);
    }
    return sys_from_libc(real(shutdown)(fd, how));
}

int stream_take_error(struct stream *stream, int fd)
{
    int error = exchange(&stream->error, 0);

    if (stream->flow && !error)
        error = exchange(&stream->flow->error, 0);
    /* It stands in for any that our own write-back has drawn. */
    if (error)
        sys_option(fd, SOL_SOCKET, SO_ERROR);
    return error;
}

const struct sock_ops stream_ops = {
    .send = stream_send,
    .receive = stream_receive,
    .ready = ready,
    .arm = arm,
    .bells = bells,
    .scout = scout,
    .promote = promote,
    .retreat = retreat,
    .abandon = abandon,
    .inherit = inherit,
    .close = close_stream,
    .tick = tick,
    .start = start,
    .set_option = stream_set_option,
    .get_option = stream_get_option,
    .unread = stream_unread,
    .bind = bind_stream,
    .connect = connect_stream,
    .shutdown = shutdown_stream,
};
