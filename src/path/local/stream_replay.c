/* A replay gives the real socket the bytes that their sender can no longer write back. Only a peer
 * can put bytes in a socket, so we drain it, connect it anew to a stand-in of our own at the peer's
 * address, and send it all again from there. It stays the same socket, to every process and epoll
 * set that has it; only its ports change. */
#include "base/pool.h"
#include "path/local/diag.h"
#include "path/local/stream.h"

#define MOST_BYTES ((size_t)8 << 20)
#define STEP_WAIT (200 * MILLISECOND)
#define BACKLOG 8

struct name {
    union socket_name name;
    socklen_t size;
};

struct remains {
    char *bytes;
    size_t size;
    bool whole; /* they reach to a clean end of the stream */
};

static bool name_of(long call, int fd, struct name *name)
{
    name->size = sizeof name->name;
    return sys_call(call, fd, (long)&name->name, (long)&name->size, 0, 0, 0) == 0;
}

static struct name name_at(const struct address *address, int fd)
{
    struct name ours = {0}, name;
    struct address host = {.ip = address->ip};

    name_of(SYS_getsockname, fd, &ours);
    bool ipv6 = ours.name.any.sa_family == AF_INET6;
    name.size = address_to_name(&host, ipv6, ipv6 ? ours.name.v6.sin6_scope_id : 0, &name.name);
    return name;
}

static uint64_t network_of(int fd)
{
    uint64_t cookie = 0;

    sys_get_option(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, sizeof cookie);
    return cookie;
}

/* Returns a listener, or -1. In another network namespace its port would be somebody else's. */
static int listen_as_peer(const struct local_stream *stream, int fd)
{
    struct name name = name_at(&stream->ends.peer, fd);
    int listener =
        (int)sys(socket, name.name.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    sys_set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (network_of(fd) && network_of(fd) == network_of(listener) &&
        sys(bind, listener, &name.name, name.size) == 0 && sys(listen, listener, BACKLOG) == 0)
        return listener;
    sys(close, listener);
    return -1;
}

/* Reads the stream in order, as far as it goes. A dying process's FIN is waited for. */
static void drain(struct flow *flow, int fd, struct remains *remains)
{
    uint64_t deadline = clock_now() + STEP_WAIT;
    bool failed = false;

    while (remains->size + LANE_LARGE < MOST_BYTES && clock_now() < deadline) {
        char *end = remains->bytes + remains->size;
        struct stream_view view;

        local_peek(flow, &view);
        size_t size = view_size(&view);
        if (size && !view.in_kernel) {
            iov_gather(&(struct iov_cursor){view.spans, 0}, end, size);
            remains->size += local_consume(flow, &view, size) ? size : 0;
            continue;
        }
        if (view.state == VIEW_BUSY && !view.in_kernel)
            return;

        long got =
            sys(recvfrom, fd, end, min_u64(view.in_kernel ?: LANE_LARGE, LANE_LARGE), MSG_DONTWAIT);
        if (got == -EAGAIN) {
            sys_await_input(fd, deadline);
            continue;
        }
        failed |= got < 0;
        if (got > 0) {
            remains->size += (size_t)got;
            deadline = clock_now() + STEP_WAIT;
        }
        if (!local_read_kernel(flow, fd, got < 0 ? 0 : got)) {
            remains->whole = !failed && !local_stream_of(flow)->in.broken;
            return;
        }
    }
}

static void connect_within(int fd, const struct name *name, uint64_t ns)
{
    struct timeval own = {0}, ours = {0, (long)(ns / MICROSECOND)};

    sys_get_option(fd, SOL_SOCKET, SO_SNDTIMEO, &own, sizeof own);
    sys(setsockopt, fd, SOL_SOCKET, SO_SNDTIMEO, &ours, sizeof ours);
    /* The second call completes a non-blocking socket's first. */
    if (sys(connect, fd, &name->name, name->size) == -EINPROGRESS)
        sys(connect, fd, &name->name, name->size);
    sys(setsockopt, fd, SOL_SOCKET, SO_SNDTIMEO, &own, sizeof own);
}

/* Returns the other end of the new connection, or -1. Any other caller is turned away. */
static int reconnect(const struct local_stream *stream, int fd, int listener)
{
    struct name ours = name_at(&stream->ends.local, fd), theirs, caller;
    uint64_t deadline = clock_now() + STEP_WAIT;

    sys_disconnect(fd);
    sys(bind, fd, &ours.name, ours.size);
    if (name_of(SYS_getsockname, listener, &theirs))
        connect_within(fd, &theirs, STEP_WAIT);
    for (int i = 0; i <= BACKLOG && sys_await_input(listener, deadline); i++) {
        int other = (int)sys(accept4, listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (name_of(SYS_getsockname, fd, &ours) && name_of(SYS_getpeername, other, &caller) &&
            !memcmp(&ours.name, &caller.name, ours.size))
            return other;
        sys(close, other);
    }
    return -1;
}

/* A stream with anything missing ends in a reset. */
static void send_again(int stand_in, const struct remains *remains)
{
    struct linger reset = {1, 0};

    sys_set_option(stand_in, IPPROTO_TCP, TCP_NODELAY, 1);
    long sent = sys(sendto, stand_in, remains->bytes, remains->size, MSG_NOSIGNAL);
    if (sent != (long)remains->size || !remains->whole)
        sys(setsockopt, stand_in, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    sys(close, stand_in);
}

/* A process that shares the dead sender's socket may go on with the connection. */
static bool peer_is_gone(const struct local_stream *stream)
{
    if (!life_ended(stream->peer.life))
        return false;

    struct diag_socket other;
    int diag = diag_open();
    int error = diag_find_stream(diag, &stream->ends.peer, &stream->ends.local, &other);
    sys(close, diag);
    return error == -ENOENT || (!error && !other.inode);
}

bool local_replay(struct flow *flow, int fd, bool forced, int error, bool send_stopped)
{
    struct local_stream *stream = local_stream_of(flow);
    int listener = forced || peer_is_gone(stream) ? listen_as_peer(stream, fd) : -1;
    struct remains remains = {.bytes = listener < 0 ? NULL : pages_get(MOST_BYTES)};

    if (remains.bytes) {
        uint32_t before = sys_ready(fd, 0);

        drain(flow, fd, &remains);
        remains.whole &= !error || error == EPIPE;
        stream->in.counting = false;

        int stand_in = reconnect(stream, fd, listener);
        bool broken_pipe = remains.whole && (error || (before & POLLERR));
        if (!broken_pipe && (send_stopped || (remains.whole && (before & POLLHUP))))
            sys(shutdown, fd, SHUT_WR);
        if (stand_in >= 0)
            send_again(stand_in, &remains);
        else
            sys_disconnect(fd);
        /* A byte that follows the other end's close leaves EPIPE pending, as it was. */
        if (broken_pipe)
            sys(sendto, fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        pages_put(remains.bytes, MOST_BYTES);
    }
    sys(close, listener);
    return remains.bytes;
}
