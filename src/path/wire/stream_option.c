/* The socket options that the engine honours, and those that a frozen socket would misreport. */
#include <linux/tcp.h>

#include "base/settings.h"
#include "base/sys.h"
#include "path/wire/stream.h"

#define IDLE_LIMIT (3 * SECOND)
#define STALL_LIMIT (2 * SECOND)

/* What the kernel's 15 retransmissions come to. */
#define USUAL_PATIENCE (924 * SECOND)

/* Keepalive and TCP_USER_TIMEOUT are left to the kernel, which gets the connection back after this
 * part of their time. */
#define TIMEOUT_PART 8

/* A size that the program has set counts the kernel's overhead too, about half. */
static uint32_t buffer_limit(int fd, int name, int lock)
{
    bool chosen = sys_option(fd, SOL_SOCKET, SO_BUF_LOCK) & lock;
    return chosen ? (uint32_t)sys_option(fd, SOL_SOCKET, name) / 2 : UINT32_MAX;
}

static uint64_t tcp_number(int fd, int name)
{
    return (uint32_t)sys_option(fd, IPPROTO_TCP, name);
}

struct tcp_options wire_stream_read_options(struct wire_stream *stream, int fd)
{
    uint64_t user_timeout = tcp_number(fd, TCP_USER_TIMEOUT) * MILLISECOND;
    struct tcp_options options = {
        .send_limit = buffer_limit(fd, SO_SNDBUF, SOCK_SNDBUF_LOCK),
        .receive_limit = buffer_limit(fd, SO_RCVBUF, SOCK_RCVBUF_LOCK),
        .unsent_limit = (uint32_t)tcp_number(fd, TCP_NOTSENT_LOWAT) ?: UINT32_MAX,
        .burst_limit = WIRE_PAYLOAD_MAX,
        .no_delay = tcp_number(fd, TCP_NODELAY),
        .cork = stream->cork = tcp_number(fd, TCP_CORK),
        .stall_limit = min_u64(STALL_LIMIT, (user_timeout ?: FOREVER) / TIMEOUT_PART),
        .idle_limit = settings.profile == PROFILE_LATENCY ? FOREVER : IDLE_LIMIT,
    };

    stream->patience = USUAL_PATIENCE;
    stream->keepalive = sys_option(fd, SOL_SOCKET, SO_KEEPALIVE);
    if (stream->keepalive) {
        uint64_t idle = tcp_number(fd, TCP_KEEPIDLE) * SECOND;
        uint64_t probing = tcp_number(fd, TCP_KEEPINTVL) * tcp_number(fd, TCP_KEEPCNT) * SECOND;
        options.idle_limit = min_u64(options.idle_limit, idle / TIMEOUT_PART);
        stream->patience = min_u64(stream->patience, idle + probing);
    }
    stream->patience = user_timeout ?: stream->patience;
    return options;
}

bool wire_stream_honours(int level, int name)
{
    if (level == SOL_SOCKET)
        return name == SO_RCVTIMEO || name == SO_SNDTIMEO || name == SO_LINGER;
    return level == IPPROTO_TCP &&
           (name == TCP_NODELAY || name == TCP_CORK || name == TCP_QUICKACK);
}

void wire_stream_set_option(struct flow *flow, int fd, int level, int name)
{
    struct wire_stream *stream = wire_stream_of(flow);
    struct tcp *tcp = &stream->connection->tcp;

    if (level != IPPROTO_TCP)
        return;
    bool value = tcp_number(fd, name);
    lock_take(&stream->lock);
    if (name == TCP_NODELAY)
        tcp->options.no_delay = value;
    if (name == TCP_CORK)
        tcp->options.cork = stream->cork = value;
    if (name == TCP_QUICKACK && value)
        tcp->receive.interactive = false;
    if (name == TCP_CORK ? !value : name == TCP_NODELAY && value)
        tcp_push(tcp);
    lock_release(&stream->lock);
    wire_stream_run(stream, name == TCP_QUICKACK && value);
}

/* The socket layer adds the totals, from the statistics. */
static void amend_info(const struct tcp *tcp, struct tcp_info *info)
{
    const struct tcp_sender *send = &tcp->send;
    uint32_t mss = tcp->terms.mss;
    uint64_t now = clock_now();

    info->tcpi_retransmits = info->tcpi_backoff = send->backoff;
    info->tcpi_unacked = (uint32_t)(send->next - send->queue.head + mss - 1) / mss;
    info->tcpi_notsent_bytes = (uint32_t)(send->queue.tail - send->next);
    info->tcpi_last_data_sent = (uint32_t)((now - send->sent_at) / MILLISECOND);
    info->tcpi_last_ack_recv = (uint32_t)((now - tcp->receive.heard_at) / MILLISECOND);
    info->tcpi_last_data_recv = info->tcpi_last_ack_recv;
    info->tcpi_rtt = (uint32_t)(tcp->recovery.srtt / MICROSECOND);
    info->tcpi_rttvar = (uint32_t)(tcp->recovery.rtt_variance / MICROSECOND);
    info->tcpi_min_rtt = (uint32_t)(tcp->recovery.min_rtt / MICROSECOND);
    info->tcpi_snd_cwnd = tcp->cubic.window / mss;
    info->tcpi_snd_ssthresh = tcp->cubic.threshold / mss;
    info->tcpi_snd_wnd = (uint32_t)(send->edge - min_u64(send->edge, send->queue.head));
    info->tcpi_total_retrans = info->tcpi_bytes_received = info->tcpi_bytes_acked = 0;
}

void wire_stream_amend_option(struct flow *flow, int level, int name, void *value, size_t size)
{
    struct wire_stream *stream = wire_stream_of(flow);
    union {
        struct tcp_info info;
        int number;
    } ours = {0};

    size = min_u64(size, sizeof ours);
    memcpy(&ours, value, size);
    lock_take(&stream->lock);
    wire_stream_count(stream);
    if (level == IPPROTO_TCP && name == TCP_INFO)
        amend_info(&stream->connection->tcp, &ours.info);
    else if (level == IPPROTO_TCP && name == TCP_MAXSEG)
        ours.number = stream->connection->tcp.terms.mss;
    else if (level == SOL_SOCKET && name == SO_KEEPALIVE)
        ours.number = stream->keepalive;
    else if (level == IPPROTO_TCP && name == TCP_REPAIR)
        ours.number = 0;
    lock_release(&stream->lock);
    memcpy(value, &ours, size);
}
