#include "keeper/repair.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sys.h"
#include "keeper/wire.h"

/* What <linux/tcp.h> leaves to <netinet/tcp.h>, which cannot be included beside it. */
#define STATE_ESTABLISHED 1
enum {
    OPTION_MSS = 2,
    OPTION_SCALE = 3,
    OPTION_SACK = 4,
    OPTION_STAMP = 8
};

#define KNOWN_OPTIONS (TCPI_OPT_TIMESTAMPS | TCPI_OPT_SACK | TCPI_OPT_WSCALE | TCPI_OPT_SYN_DATA)
#define BUFFER_MIN (UINT32_C(4) << 20)
#define BUFFER_MAX (UINT32_C(128) << 20)
#define SKB_MAX (UINT32_C(512) << 10)
#define USER_MSS_MAX 32767
#define WORD_SIZE 32

static bool set_tcp(int fd, int name, int value)
{
    return sys_set_option(fd, IPPROTO_TCP, name, value) == 0;
}

static bool established(int fd, struct tcp_info *info)
{
    return sys_get_option(fd, IPPROTO_TCP, TCP_INFO, info, sizeof *info) &&
           info->tcpi_state == STATE_ESTABLISHED;
}

/* Whether a file's first line is `text`. A missing file has an empty one. */
static bool file_says(const char *path, const char *text)
{
    char line[WORD_SIZE] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd >= 0) {
        sys(read, fd, line, sizeof line - 1);
        close(fd);
    }
    line[strcspn(line, "\n")] = '\0';
    return strcmp(line, text) == 0;
}

bool repair_has_legacy_firewall(void)
{
    return !file_says("/proc/net/ip_tables_names", "") ||
           !file_says("/proc/net/ip6_tables_names", "");
}

/* Tracking that has not seen our segments would call all later ones invalid. */
static bool tracking_is_strict(void)
{
    return file_says("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal", "0") &&
           !file_says("/proc/sys/net/netfilter/nf_conntrack_count", "0");
}

/* CUBIC stands in for the system's choice, but not for the program's. */
static bool chose_congestion_control(int fd)
{
    char chosen[WORD_SIZE] = "";

    sys_get_option(fd, IPPROTO_TCP, TCP_CONGESTION, chosen, sizeof chosen - 1);
    return strcmp(chosen, "cubic") != 0 &&
           !file_says("/proc/sys/net/ipv4/tcp_congestion_control", chosen);
}

enum reason repair_check(int fd)
{
    struct tcp_info info = {0};
    struct pollfd state = {fd, POLLPRI | POLLRDHUP, 0};
    uint32_t memory[SK_MEMINFO_VARS] = {0};
    char upper_layer[WORD_SIZE] = "";

    if (sys_option(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP || !established(fd, &info) ||
        poll(&state, 1, 0))
        return state.revents == POLLPRI ? REASON_CALL : REASON_SHUTDOWN;
    if (!(info.tcpi_options & TCPI_OPT_SACK) || info.tcpi_options & ~KNOWN_OPTIONS)
        return REASON_TERMS;
    /* Option memory holds filters, and the keys of TCP-MD5 and TCP-AO. */
    sys_get_option(fd, SOL_SOCKET, SO_MEMINFO, memory, sizeof memory);
    sys_get_option(fd, IPPROTO_TCP, TCP_ULP, upper_layer, sizeof upper_layer);
    if (memory[SK_MEMINFO_OPTMEM] || upper_layer[0] || info.tcpi_max_pacing_rate < UINT32_MAX ||
        sys_option(fd, IPPROTO_TCP, TCP_REPAIR) || sys_option(fd, IPPROTO_IP, IP_MINTTL) ||
        sys_option(fd, IPPROTO_IPV6, IPV6_MINHOPCOUNT) || chose_congestion_control(fd))
        return REASON_OPTION;
    return tracking_is_strict() ? REASON_TRACKED : REASON_NONE;
}

/* Entering or leaving repair mode overwrites SO_REUSEADDR. */
static bool set_repair(int fd, int mode, int reuse)
{
    return set_tcp(fd, TCP_REPAIR, mode) && !sys_set_option(fd, SOL_SOCKET, SO_REUSEADDR, reuse);
}

bool repair_probe(int fd, bool frozen)
{
    int reuse = sys_option(fd, SOL_SOCKET, SO_REUSEADDR);

    return set_repair(fd, TCP_REPAIR_OFF, reuse) &&
           (!frozen || set_repair(fd, TCP_REPAIR_ON, reuse));
}

static void thaw(const struct frozen *frozen)
{
    set_tcp(frozen->fd, TCP_REPAIR_QUEUE, TCP_NO_QUEUE);
    set_repair(frozen->fd, TCP_REPAIR_OFF_NO_WP, frozen->reuse);
    sys_set_option(frozen->fd, SOL_SOCKET, SO_KEEPALIVE, frozen->keepalive);
    sys_set_option(frozen->fd, SOL_SOCKET, SO_DETACH_FILTER, 0);
}

static bool freeze(const struct frozen *frozen)
{
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog filter = {1, &drop};

    return !setsockopt(frozen->fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) &&
           !sys_set_option(frozen->fd, SOL_SOCKET, SO_KEEPALIVE, 0) &&
           set_repair(frozen->fd, TCP_REPAIR_ON, frozen->reuse);
}

static struct address address_of(const union socket_name *name)
{
    struct address address;
    address_from_name(name, sizeof *name, &address);
    return address;
}

/* A socket that failed to connect again would look closed, so a spare one tries first. */
static bool has_route(const struct frozen *frozen)
{
    static const int routing[] = {SO_MARK, SO_BINDTOIFINDEX};
    union socket_name local = frozen->local;
    int fd = socket(local.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return false;
    local.v4.sin_port = 0; /* both families keep it there */
    sys_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    for (size_t i = 0; i < COUNT_OF(routing); i++)
        sys_set_option(fd, SOL_SOCKET, routing[i], sys_option(frozen->fd, SOL_SOCKET, routing[i]));
    bool found =
        !bind(fd, &local.any, sizeof local) && !connect(fd, &frozen->peer.any, sizeof frozen->peer);
    close(fd);
    return found;
}

/* The port is in use, so a spare socket can only tell whether it would be allowed. */
static bool may_bind(const struct frozen *frozen)
{
    int fd = socket(frozen->local.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

    sys_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    bool allowed = !bind(fd, &frozen->local.any, sizeof frozen->local) || errno == EADDRINUSE;
    close(fd);
    return allowed;
}

static bool set_sequence(int fd, int queue, uint32_t seq)
{
    return set_tcp(fd, TCP_REPAIR_QUEUE, queue) && set_tcp(fd, TCP_QUEUE_SEQ, (int)seq);
}

static void disconnect(int fd)
{
    sys_disconnect(fd);
    sys_option(fd, SOL_SOCKET, SO_ERROR);
}

/* Empties the socket and gives it these sequence numbers, which only an unconnected one takes. */
static bool reconnect(const struct frozen *frozen, uint32_t send_seq, uint32_t receive_seq)
{
    const struct tcp_terms *terms = &frozen->start.terms;
    const struct tcp_repair_opt options[] = {
        {OPTION_MSS, (uint32_t)frozen->mss_clamp},
        {OPTION_SCALE, terms->send_scale | (uint32_t)terms->receive_scale << 16},
        {OPTION_SACK, 0},
        {OPTION_STAMP, 0},
    };
    int fd = frozen->fd;

    /* Repair mode lets bind() share the port. connect() sizes segments before the options are
     * back, by TCP_MAXSEG. */
    if (!set_tcp(fd, TCP_REPAIR, TCP_REPAIR_ON))
        return false;
    disconnect(fd);
    set_tcp(fd, TCP_MAXSEG, (int)min_u64((uint64_t)frozen->mss_clamp, USER_MSS_MAX));
    bool done = set_sequence(fd, TCP_SEND_QUEUE, send_seq) &&
                set_sequence(fd, TCP_RECV_QUEUE, receive_seq) &&
                /* A port that the program chose is still bound. */
                (!bind(fd, &frozen->local.any, sizeof frozen->local) || errno == EINVAL) &&
                !connect(fd, &frozen->peer.any, sizeof frozen->peer) &&
                !setsockopt(fd, IPPROTO_TCP, TCP_REPAIR_OPTIONS, options,
                            (COUNT_OF(options) - !terms->stamps) * sizeof *options);
    set_tcp(fd, TCP_MAXSEG, 0);
    /* The lowest bit would ask for microseconds, and the clock must not go back. */
    set_tcp(fd, TCP_TIMESTAMP, (int)((tcp_stamp(terms, clock_now()) + 2) & ~1U));
    sys_set_option(fd, SOL_SOCKET, SO_REUSEADDR, frozen->reuse);
    return done;
}

static uint32_t buffer_for(uint64_t bytes)
{
    uint32_t size = BUFFER_MIN;

    while (size < bytes && size < BUFFER_MAX)
        size *= 2;
    return size;
}

static bool map_connection(struct frozen *frozen, int memory)
{
    frozen->size = offsetof(struct connection, tcp) + TCP_STATE_SIZE + frozen->start.send_size +
                   frozen->start.receive_size + LEFTOVERS_SIZE;
    if (ftruncate(memory, (off_t)frozen->size) ||
        fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return false;
    void *pages = mmap(NULL, frozen->size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    frozen->connection = pages == MAP_FAILED ? NULL : pages;
    return frozen->connection;
}

/* Copies the last `size` bytes of a queue. Its first packet may be partly acknowledged, so the
 * kernel can give more. */
static bool peek_queue(int fd, int queue, char *to, uint32_t size, uint32_t room, uint32_t *seq)
{
    if (!set_tcp(fd, TCP_REPAIR_QUEUE, queue))
        return false;
    *seq = (uint32_t)sys_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ) - size;
    ssize_t got = size ? recv(fd, to, room, MSG_PEEK | MSG_DONTWAIT) : 0;
    if (got > size)
        memmove(to, to + (got - size), size);
    return got >= size;
}

static enum reason read_state(struct frozen *frozen, int memory)
{
    struct tcp_start *start = &frozen->start;
    struct tcp_repair_window window;
    struct tcp_info info = {0};
    int fd = frozen->fd;

    start->unread = sys_queued(fd, SIOCINQ);
    start->queued = sys_queued(fd, SIOCOUTQ);
    if (!sys_get_option(fd, IPPROTO_TCP, TCP_REPAIR_WINDOW, &window, sizeof window))
        return REASON_SHUTDOWN;
    start->send_size = buffer_for((uint64_t)start->queued + SKB_MAX);
    start->receive_size = buffer_for((uint64_t)start->unread + window.rcv_wnd);
    if (!map_connection(frozen, memory))
        return REASON_RESOURCES;

    /* Once the send queue is selected no new byte leaves, so it comes last. */
    char *buffers = (char *)&frozen->connection->tcp + TCP_STATE_SIZE;
    if (!peek_queue(fd, TCP_RECV_QUEUE, buffers + start->send_size, start->unread,
                    start->receive_size, &start->receive_seq) ||
        !peek_queue(fd, TCP_SEND_QUEUE, buffers, start->queued, start->send_size, &start->send_seq))
        return REASON_RESOURCES;
    start->sent = start->queued - sys_queued(fd, SIOCOUTQNSD);
    if (!established(fd, &info))
        return REASON_SHUTDOWN;
    /* A segment may have been past the filter already. */
    if (start->unread != sys_queued(fd, SIOCINQ) || start->queued != sys_queued(fd, SIOCOUTQ))
        return REASON_COLD;

    int32_t open = (int32_t)(window.rcv_wup + window.rcv_wnd - start->receive_seq - start->unread);
    uint32_t stamp = (uint32_t)sys_option(fd, IPPROTO_TCP, TCP_TIMESTAMP) | 1;
    frozen->mss_clamp = sys_option(fd, IPPROTO_TCP, TCP_MAXSEG);
    start->terms = (struct tcp_terms){
        .local_port = address_of(&frozen->local).port,
        .peer_port = address_of(&frozen->peer).port,
        .mss = (uint16_t)info.tcpi_snd_mss,
        .send_scale = info.tcpi_snd_wscale,
        .receive_scale = info.tcpi_rcv_wscale,
        .stamps = info.tcpi_options & TCPI_OPT_TIMESTAMPS,
        .stamp_offset = stamp - (uint32_t)(clock_now() / MILLISECOND),
    };
    start->send_window = window.snd_wnd;
    start->receive_window = open > 0 ? (uint32_t)open : 0;
    start->congestion_window =
        (uint32_t)min_u64((uint64_t)info.tcpi_snd_cwnd * info.tcpi_snd_mss, start->send_size);
    start->threshold =
        (uint32_t)min_u64((uint64_t)info.tcpi_snd_ssthresh * info.tcpi_snd_mss, UINT32_MAX);
    start->srtt = info.tcpi_rtt * MICROSECOND;
    start->rtt_variance = info.tcpi_rttvar * MICROSECOND;
    return REASON_NONE;
}

enum reason repair_take(struct frozen *frozen, int memory)
{
    const struct tcp_start *start = &frozen->start;
    socklen_t size = sizeof frozen->local;
    enum reason reason = repair_check(frozen->fd);

    if (reason)
        return reason;
    if (getsockname(frozen->fd, &frozen->local.any, &size) ||
        getpeername(frozen->fd, &frozen->peer.any, &size))
        return REASON_SHUTDOWN;
    if (!has_route(frozen))
        return REASON_OFF_WIRE;
    if (!may_bind(frozen))
        return REASON_LOW_PORT;
    frozen->reuse = sys_option(frozen->fd, SOL_SOCKET, SO_REUSEADDR);
    frozen->keepalive = sys_option(frozen->fd, SOL_SOCKET, SO_KEEPALIVE);
    reason = freeze(frozen) ? read_state(frozen, memory) : REASON_OPTION;
    if (reason) {
        thaw(frozen);
        return reason;
    }
    tcp_init(&frozen->connection->tcp, start, clock_now());
    /* A socket with bytes in it would send them, and look readable. If this fails, the engine has
     * them all the same, and repair_restore() tries again. */
    if (start->queued || start->unread)
        reconnect(frozen, start->send_seq, start->receive_seq);
    set_tcp(frozen->fd, TCP_REPAIR_QUEUE, TCP_NO_QUEUE);
    return REASON_NONE;
}

static bool write_queue(const struct frozen *frozen, const struct tcp_queue *queue, uint64_t from,
                        uint64_t to)
{
    while (from < to) {
        struct iovec spans[2];
        tcp_spans(&frozen->connection->tcp, queue, from, to - from, spans);
        /* MSG_EOR keeps autocorking from leaving bytes that were sent marked as unsent. */
        ssize_t done = send(frozen->fd, spans[0].iov_base, spans[0].iov_len,
                            MSG_DONTWAIT | MSG_NOSIGNAL | MSG_EOR);
        if (done <= 0)
            return false;
        from += (uint64_t)done;
    }
    return true;
}

static struct tcp_queue checked_queue(const struct tcp_queue *shared, uint32_t size, size_t offset)
{
    struct tcp_queue queue = *shared;

    compiler_fence();
    if (queue.size > size || __builtin_popcount(queue.size) != 1)
        queue.size = size;
    queue.offset = (uint32_t)offset;
    queue.tail = queue.head + min_u64(tcp_queued(&queue), queue.size);
    return queue;
}

static bool refill(struct frozen *frozen, uint64_t *receive_need)
{
    struct tcp *tcp = &frozen->connection->tcp;
    const struct tcp_start *start = &frozen->start;
    struct tcp_queue out = checked_queue(&tcp->send.queue, start->send_size, TCP_STATE_SIZE);
    struct tcp_queue in =
        checked_queue(&tcp->receive.queue, start->receive_size, TCP_STATE_SIZE + start->send_size);
    uint64_t sent = out.head + min_u64(load_relaxed(&tcp->send.high) - out.head, tcp_queued(&out));
    uint32_t send_window = (uint32_t)min_u64(max_u64(tcp->send.edge, out.head) - out.head,
                                             UINT32_C(65535) << start->terms.send_scale);
    struct tcp_repair_window window = {
        .snd_wl1 = (uint32_t)in.tail - 1,
        .snd_wnd = send_window,
        .max_window = (uint32_t)max_u64(send_window, tcp->send.widest_window),
        .rcv_wnd = (uint32_t)min_u64(max_u64(tcp->receive.high_edge, in.tail) - in.tail, in.size),
        .rcv_wup = (uint32_t)in.tail,
    };
    int fd = frozen->fd;

    *receive_need = (tcp_queued(&in) + window.rcv_wnd) * 5 / 4;
    if (!reconnect(frozen, (uint32_t)out.head, (uint32_t)in.head) ||
        !write_queue(frozen, &in, in.head, in.tail) ||
        setsockopt(fd, IPPROTO_TCP, TCP_REPAIR_WINDOW, &window, sizeof window) ||
        !set_tcp(fd, TCP_REPAIR_QUEUE, TCP_SEND_QUEUE) ||
        !write_queue(frozen, &out, out.head, sent) ||
        !set_tcp(fd, TCP_REPAIR_QUEUE, TCP_NO_QUEUE) ||
        !set_repair(fd, TCP_REPAIR_OFF_NO_WP, frozen->reuse))
        return false;
    /* The rest may leave at once, which another try must know. */
    tcp->send.high = out.tail;
    return write_queue(frozen, &out, sent, out.tail);
}

/* The kernel doubles what it is given. */
static void set_buffer(int fd, int name, uint64_t size)
{
    sys_set_option(fd, SOL_SOCKET, name, (int)(size / 2));
}

bool repair_restore(struct frozen *frozen)
{
    int fd = frozen->fd;

    if (!has_route(frozen))
        return false;
    int locks = sys_option(fd, SOL_SOCKET, SO_BUF_LOCK);
    int unsent_limit = sys_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);
    uint64_t send_buffer = (uint64_t)sys_option(fd, SOL_SOCKET, SO_SNDBUF);
    uint64_t receive_buffer = (uint64_t)sys_option(fd, SOL_SOCKET, SO_RCVBUF), receive_need;

    set_buffer(fd, SO_SNDBUFFORCE, 4 * (uint64_t)frozen->start.send_size);
    set_buffer(fd, SO_RCVBUFFORCE, 4 * (uint64_t)frozen->start.receive_size);
    set_tcp(fd, TCP_NOTSENT_LOWAT, INT32_MAX);
    bool done = refill(frozen, &receive_need);

    /* The window that we announced needs a buffer behind it. */
    if (!(locks & SOCK_RCVBUF_LOCK))
        receive_buffer = max_u64(receive_buffer, receive_need);
    set_buffer(fd, SO_SNDBUFFORCE, send_buffer);
    set_buffer(fd, SO_RCVBUFFORCE, receive_buffer);
    sys_set_option(fd, SOL_SOCKET, SO_BUF_LOCK, locks);
    set_tcp(fd, TCP_NOTSENT_LOWAT, unsent_limit);
    if (done)
        thaw(frozen);
    else
        reconnect(frozen, frozen->start.send_seq, frozen->start.receive_seq);
    return done;
}

void repair_abort(const struct frozen *frozen)
{
    disconnect(frozen->fd);
    thaw(frozen);
}

void repair_replay(struct frozen *frozen)
{
    static uint8_t ip[IPV6_HEADER_SIZE + 65535];
    const char *leftovers = connection_leftovers(frozen->connection, frozen->size);
    size_t used = min_u64(load_acquire(&frozen->connection->leftovers_used), LEFTOVERS_SIZE);
    struct address local = address_of(&frozen->local), peer = address_of(&frozen->peer);
    union socket_name to = frozen->local;
    struct packet packet;
    uint32_t size;

    if (address_is_ipv4(&local))
        to.v4 = (struct sockaddr_in){AF_INET, .sin_addr = {local.ip.s6_addr32[3]}};
    to.v4.sin_port = 0;
    int raw = used > frozen->replayed ? wire_raw_socket(to.any.sa_family) : -1;
    if (raw < 0)
        return;
    for (size_t at = exchange(&frozen->replayed, used); at + sizeof size <= used; at += size) {
        memcpy(&size, leftovers + at, sizeof size);
        at += sizeof size;
        if (size > used - at || size > sizeof ip)
            break;
        /* A program may speak only for its own peer, and only to its own socket. */
        memcpy(ip, leftovers + at, size);
        if (!packet_parse(ip, size, &packet) || packet.protocol != IPPROTO_TCP ||
            address_compare(&packet.source, &peer) || address_compare(&packet.destination, &local))
            break;
        packet_seal(ip, size - packet_ip_size(ip), 0);
        packet_finish(ip, size - packet_ip_size(ip));
        sendto(raw, ip, size, MSG_DONTWAIT, &to.any, sizeof to);
    }
    close(raw);
}
