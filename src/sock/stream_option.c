#include <linux/tcp.h>

#include "base/real.h"
#include "base/sys.h"
#include "sock/stream.h"

/* Options that only the kernel honours, and the value at which each does nothing. */
static const struct kernel_option {
    int level, name, idle;
} kernel_options[] = {
    {SOL_SOCKET, SO_RCVLOWAT, 1},         {SOL_SOCKET, SO_PEEK_OFF, -1},
    {SOL_SOCKET, SO_TIMESTAMP, 0},        {SOL_SOCKET, SO_TIMESTAMPNS, 0},
    {SOL_SOCKET, SO_TIMESTAMPING, 0},     {SOL_SOCKET, SO_ZEROCOPY, 0},
    {SOL_SOCKET, SO_MAX_PACING_RATE, -1}, {IPPROTO_TCP, TCP_INQ, 0},
    {IPPROTO_TCP, TCP_REPAIR, 0},         {IPPROTO_TCP, TCP_ULP, 0},
};

bool stream_needs_kernel(int fd)
{
    for (size_t i = 0; i < COUNT_OF(kernel_options); i++) {
        int value = kernel_options[i].idle;
        sys_get_option(fd, kernel_options[i].level, kernel_options[i].name, &value, sizeof value);
        if (value != kernel_options[i].idle)
            return true;
    }

    /* With no room given, this counts a filter's instructions; an eBPF one gives EACCES. */
    socklen_t length = 0;
    return sys(getsockopt, fd, SOL_SOCKET, SO_GET_FILTER, NULL, &length) == -EACCES || length;
}

static bool is_kernel_option(int level, int name)
{
    for (size_t i = 0; i < COUNT_OF(kernel_options); i++)
        if (kernel_options[i].level == level && kernel_options[i].name == name)
            return true;
    return level == SOL_SOCKET && (name == SO_ATTACH_FILTER || name == SO_ATTACH_BPF);
}

void stream_share_shadow(struct sock *sock)
{
    if (sock->file.share && stream_of(sock)->shadow.on)
        sock->file.share->shadow = stream_of(sock)->shadow;
}

void stream_shadow_options(struct sock *sock, int fd)
{
    struct shadow *shadow = &stream_of(sock)->shadow;

    *shadow = (struct shadow){true, sys_option(fd, IPPROTO_TCP, TCP_NODELAY),
                              sys_option(fd, IPPROTO_TCP, TCP_CORK)};
    stream_share_shadow(sock);
    if (shadow->cork)
        sys_set_option(fd, IPPROTO_TCP, TCP_CORK, 0);
    sys_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
}

void shadow_put_back(struct shadow *shadow, int fd)
{
    if (!shadow->nodelay)
        sys_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 0);
    if (shadow->cork)
        sys_set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
    shadow->on = false;
}

void stream_restore_options(struct sock *sock, int fd)
{
    struct stream *stream = stream_of(sock);

    stream->kernel_holds_more = false;
    if (!stream->shadow.on)
        return;
    shadow_put_back(&stream->shadow, fd);
    if (sock->file.share && fd >= 0)
        sock->file.share->shadow.on = false;
}

static bool *shadow_of(struct stream *stream, int level, int name)
{
    struct shadow *shadow = &stream->shadow;

    if (!shadow->on || level != IPPROTO_TCP)
        return NULL;
    return name == TCP_NODELAY ? &shadow->nodelay : name == TCP_CORK ? &shadow->cork : NULL;
}

static bool limits_sending(int level, int name)
{
    return level == SOL_SOCKET ? name == SO_SNDBUF || name == SO_SNDBUFFORCE
                               : level == IPPROTO_TCP && name == TCP_NOTSENT_LOWAT;
}

long stream_set_option(struct sock *sock, int fd, int level, int name, const void *value,
                       socklen_t size)
{
    struct stream *stream = stream_of(sock);
    long result = 0;

    /* An rdma ring is made to fit the send buffer. */
    if (sock->hot && (is_kernel_option(level, name) ||
                      (sock->stats.path == SHUNT_PATH_RDMA && limits_sending(level, name))))
        sock_retreat(sock, fd, REASON_OPTION);

    sock_lock(sock, true);
    while (unlikely(sock->frozen) && !stream->flow->path->honours(level, name)) {
        sock_unlock(sock, true);
        sock_retreat(sock, fd, REASON_OPTION);
        sock_lock(sock, true);
    }
    bool *shadow = shadow_of(stream, level, name);
    bool relimit = sock->send.started && limits_sending(level, name);
    if (shadow && value && size >= sizeof(int)) {
        int on;
        memcpy(&on, value, sizeof on);
        *shadow = on;
        stream_share_shadow(sock);
        stream->quick = false;
        if (name == TCP_CORK ? !on : on)
            stream_push(sock, fd);
    } else {
        if (relimit && stream->flow->path->write_back(stream->flow, fd))
            stream->flow->path->sent_kernel(stream->flow, 0);
        result = sys_from_libc(real(setsockopt)(fd, level, name, value, size));
        if (relimit)
            stream->flow->path->start_send(stream->flow, fd);
        if (unlikely(sock->frozen) && !result)
            stream->flow->path->set_option(stream->flow, fd, level, name);
    }
    sock_unlock(sock, true);
    return result;
}

static void add_earlier_totals(const struct stats_tcp *tcp, void *value, size_t size)
{
    struct tcp_info info = {0};

    size = min_u64(size, sizeof info);
    memcpy(&info, value, size);
    info.tcpi_total_retrans += (uint32_t)tcp->earlier.retransmissions;
    info.tcpi_bytes_received += tcp->earlier.received;
    info.tcpi_bytes_acked += tcp->earlier.delivered;
    memcpy(value, &info, size);
}

long stream_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size)
{
    struct stream *stream = stream_of(sock);
    bool is_error = level == SOL_SOCKET && name == SO_ERROR;

    if (is_error && sock->frozen)
        wire_stream_settle();
    if (!is_error && !sock_may_freeze() &&
        (level != IPPROTO_TCP || (name != TCP_NODELAY && name != TCP_CORK)))
        return sys_from_libc(real(getsockopt)(fd, level, name, value, size));

    sock_lock(sock, true);
    if (is_error && sock->send.started && !stream->shadow.cork && !sock->frozen)
        stream->flow->path->push(stream->flow, fd);
    long result = sys_from_libc(real(getsockopt)(fd, level, name, value, size));
    if (unlikely(sock->frozen) && !result)
        stream->flow->path->amend_option(stream->flow, level, name, value, *size);
    if (sock->stats.tcp.rtt_ns && !result && level == IPPROTO_TCP && name == TCP_INFO)
        add_earlier_totals(&sock->stats.tcp, value, *size);
    bool *shadow = shadow_of(stream, level, name);
    if (!result && (shadow || (is_error && stream_error(stream)))) {
        int ours = shadow ? *shadow : stream_take_error(stream, fd);
        memcpy(value, &ours, min_u64(*size, sizeof ours));
    }
    sock_unlock(sock, true);
    return result;
}
