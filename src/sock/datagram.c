/* A UDP socket's life on its paths. */
#include "sock/datagram.h"

#include <fcntl.h>

#include "base/real.h"
#include "proc/process.h"

/* A hot socket that no path carries turns cold after this long without traffic. */
#define QUIET_FOR (5 * SECOND)

#define FEED_HOT_AFTER 4

static const struct datagram_path *const paths[] = {&local_datagram_path, &wire_datagram_path};

static_assert(COUNT_OF(paths) <= DATAGRAM_PATHS, "each may have a flow");

static struct pool details_pool = POOL_OF(struct datagram_details);

static void notify(void *sock)
{
    sock_attend_now(sock);
}

struct datagram_details *datagram_details(struct sock *sock)
{
    struct datagrams *datagrams = datagrams_of(sock);

    if (!datagrams->details && (datagrams->details = heap_get(&details_pool))) {
        datagrams->details->socket.owner = sock;
        datagrams->details->socket.notify = notify;
    }
    return datagrams->details;
}

/* `fd`, or -1 if the socket was closed behind our back and the number may be another's. */
static int checked(const struct datagrams *datagrams, int fd)
{
    return sys_cookie(fd) == datagrams->details->socket.cookie ? fd : -1;
}

static void count_drops(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    uint32_t in_kernel = (uint32_t)max_u64(datagram_kernel_drops(fd), sock->stats.kernel_drops);
    uint32_t drops = datagrams->details ? datagram_drops(datagrams, in_kernel) : in_kernel;

    sock->stats.drops = drops;
    sock->stats.kernel_drops = in_kernel;
}

static void describe(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_socket *socket = &datagrams->details->socket;

    socket->receive_limit = (uint32_t)sys_option(fd, SOL_SOCKET, SO_RCVBUF);
    socket->device = (uint32_t)sys_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX);
    socket->shares_port = datagrams->reuses;
    sock_name_of(SYS_getsockname, fd, &socket->local);
    if (!sock_name_of(SYS_getpeername, fd, &socket->peer))
        socket->peer = (struct address){0};
    sock->stats.local = socket->local;
    sock->stats.peer = datagrams->peer = socket->peer;
    sock->stats.queue_limit = socket->receive_limit;
}

static void arm(struct sock *sock, struct sleep_plan *plan)
{
    datagrams_of(sock)->quiet_word = NULL;
    each_flow (flow, datagrams_of(sock))
        flow->path->arm(flow, plan);
}

/* Inside a change: makes the socket agree with what its flows now say. */
static void follow_flows(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    enum shunt_path path = SHUNT_PATH_KERNEL;
    enum reason reason = REASON_NONE;
    bool receives = false, listens = false;

    each_flow (flow, datagrams) {
        if (flow->carries && !path)
            path = flow->path->id;
        reason = flow->reason ?: reason;
        receives |= flow->carries && !flow->sends_only;
        listens |= flow->listens;
    }
    if (!listens || sock->leaving)
        datagram_give_back(datagrams, fd);
    if (!receives)
        datagrams->mode = DATAGRAM_KERNEL_ONLY;
    else if (!listens || sock->leaving)
        datagrams->mode = DATAGRAM_MERGING;
    else if (!datagrams->borrowed)
        datagrams->mode = DATAGRAM_MUST_BORROW;
    sock->kernel_due = true;
    datagrams->quiet_word = NULL;
    datagrams->details->kernel_older = 0;

    bool was_promoted = sock->promoted;
    reason = path ? REASON_NONE : reason ?: REASON_PEER_PLAIN;
    if (path != sock->stats.path || reason != sock->stats.reason)
        sock_set_path(sock, path, reason);
    if (sock->promoted != was_promoted && sock->sleepers)
        arm(sock, sock->promoted ? &(struct sleep_plan){0} : NULL);
}

void datagram_changed(struct sock *sock, int fd, const struct in6_addr *group)
{
    if (!sock->hot)
        return;
    if (!group)
        describe(sock, fd);
    each_flow (flow, datagrams_of(sock))
        flow->path->changed(flow, fd, group);
    follow_flows(sock, fd);
}

static enum reason promote(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_details *details = datagram_details(sock);
    long flags = sys(fcntl, fd, F_GETFL);
    size_t count = 0;

    if (!details)
        return REASON_RESOURCES;
    if (flags & O_ASYNC)
        return REASON_OPTION;
    describe(sock, fd);
    if (!details->socket.local.port)
        return REASON_COLD;
    sock->nonblocking = flags & O_NONBLOCK;
    details->socket.cookie = sys_cookie(fd);
    details->socket.ipv6 = datagrams->ipv6 = sys_option(fd, SOL_SOCKET, SO_DOMAIN) == AF_INET6;
    details->quiet_since = clock_now();

    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (settings.paths & 1u << paths[i]->id)
            count += (datagrams->flows[count] = paths[i]->open(&details->socket, fd)) != NULL;
    if (!count)
        return REASON_PATHS;
    follow_flows(sock, fd);
    return REASON_NONE;
}

static void close_flows(struct sock *sock, int fd, bool shared)
{
    struct datagrams *datagrams = datagrams_of(sock);

    datagram_give_back(datagrams, fd);
    each_flow (flow, datagrams) {
        datagrams->details->path_drops += flow->drops;
        datagrams->details->diverted += flow->diverted;
        flow->path->close(flow, fd, shared);
    }
    memset(datagrams->flows, 0, sizeof datagrams->flows);
    datagrams->peeked = NULL;
    datagrams->quiet_word = NULL;
    datagrams->mode = DATAGRAM_KERNEL_ONLY;
    datagrams->lent = datagrams->sent_fast = false;
}

/* A write-back may land behind what the kernel holds. A fork child can read the paths itself, and
 * an epoll set is woken by what the kernel holds, so for their sake one is asked for only if that
 * keeps the order. */
static bool wants_write_back(const struct sock *sock, struct datagram_flow *flow, int fd)
{
    enum reason reason = sock->pinned ?: sock->leaving;

    if (reason == REASON_SHARED || reason == REASON_EPOLL ||
        (reason == REASON_SHUTDOWN && sock->file.share))
        return flow->path->keeps_order ? flow->path->keeps_order(flow, fd) : !sys_ready(fd, POLLIN);
    return reason == REASON_HANDED || reason == REASON_INHERITED || reason == REASON_STDIO ||
           reason == REASON_UNSEEN || reason == REASON_CALL;
}

static enum retreat_result retreat(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    enum retreat_result worst = RETREAT_DONE;

    fd = checked(datagrams, fd);
    each_flow (flow, datagrams) {
        bool handing = fd >= 0 && wants_write_back(sock, flow, fd);
        enum retreat_result result = flow->path->retreat(flow, fd, handing);
        worst = worst == RETREAT_PENDING || result == RETREAT_DONE ? worst : result;
    }
    if (worst == RETREAT_DONE)
        close_flows(sock, fd, sock->file.share);
    else
        follow_flows(sock, fd);
    return worst;
}

/* This process can still read the stranded datagrams, and no reset could tell the other. */
static void abandon(struct sock *sock, int fd, bool surely)
{
    (void)sock, (void)fd, (void)surely;
}

void datagram_before_fork(struct sock *sock)
{
    each_flow (flow, datagrams_of(sock))
        if (flow->path->before_fork)
            flow->path->before_fork(flow);
}

static void inherit(struct sock *sock)
{
    datagrams_of(sock)->quiet_word = NULL;
    if (datagrams_of(sock)->details)
        sock->stats.groups = datagrams_of(sock)->details->socket.groups;
    each_flow (flow, datagrams_of(sock))
        flow->path->inherit(flow);
    if (sock->hot)
        sock->leaving = REASON_SHARED;
}

static void close_datagrams(struct sock *sock, int fd)
{
    struct datagram_details *details = datagrams_of(sock)->details;

    /* A socket that was made for one question and its answer is spared the call. */
    if (!process.sandboxed && (details || sock->stats.received.kernel.messages > 1))
        count_drops(sock, fd);
    if (!details)
        return;
    if (sock->hot)
        close_flows(sock, fd < 0 ? fd : checked(datagrams_of(sock), fd), sock->file.share);
    datagram_forget_groups(&details->socket);
    heap_put(&details_pool, details);
    datagrams_of(sock)->details = NULL;
}

static bool is_selective(const struct datagram_details *details)
{
    return details && (details->socket.only_joined[0] || details->socket.only_joined[1]);
}

/* Returns whether any datagram has passed since the last tick. */
static bool has_had_traffic(struct sock *sock, uint64_t now)
{
    struct datagram_details *details = datagrams_of(sock)->details;
    const struct stats_socket *counts = &sock->stats;
    uint64_t messages = counts->sent.kernel.messages + counts->sent.fast.messages +
                        counts->received.kernel.messages + counts->received.fast.messages;

    if (messages == details->messages)
        return false;
    details->messages = messages;
    details->quiet_since = now;
    return true;
}

static bool tick(struct sock *sock, uint64_t now)
{
    struct datagrams *datagrams = datagrams_of(sock);
    bool again = false, due[DATAGRAM_PATHS] = {false};

    for (int i = 0; i < DATAGRAM_PATHS && datagrams->flows[i]; i++)
        due[i] = datagrams->flows[i]->path->due(datagrams->flows[i], now, &again);
    if (due[0] || due[1]) {
        int fd = checked(datagrams, sock->stats.fd);
        if (fd < 0) {
            sock_leave(sock, REASON_UNSEEN);
            return false;
        }
        sock_change_begin(sock);
        for (int i = 0; i < DATAGRAM_PATHS; i++)
            if (due[i])
                datagrams->flows[i]->path->tick(datagrams->flows[i], fd, now);
        follow_flows(sock, fd);
        sock_change_end(sock);
    }

    if (has_had_traffic(sock, now) && sock->stats.received.kernel.messages)
        count_drops(sock, sock->stats.fd);
    if (!sock->promoted && !is_selective(datagrams->details) &&
        now > datagrams->details->quiet_since + QUIET_FOR)
        sock_leave(sock, REASON_COLD);
    return again;
}

static bool start(struct sock *sock, int fd)
{
    (void)fd;
    return sock->promoted && !sock->leaving;
}

struct visitor {
    struct watcher *watcher;
    void (*visit)(struct watcher *watcher, struct bell_pull pull);
};

static void visit_bell(void *context, struct bell_pull pull)
{
    const struct visitor *visitor = context;

    visitor->visit(visitor->watcher, pull);
}

static bool bells(struct sock *sock, void (*visit)(struct watcher *, struct bell_pull))
{
    struct visitor visitor = {sock->watcher, visit};
    bool all_ring = true;

    datagrams_of(sock)->quiet_word = NULL;
    each_flow (flow, datagrams_of(sock))
        all_ring &= flow->path->bells(flow, visit ? visit_bell : NULL, &visitor);
    return all_ring;
}

/* A feed spreads its traffic over many sockets, so those that have joined a group warm each other.
 */
void datagram_warm(struct sock *sock, int fd, size_t bytes)
{
    static uint32_t feed_heat;

    if (!sock->hot && sock->stats.groups) {
        if (load_relaxed(&feed_heat) < settings.promote_after)
            fetch_add(&feed_heat, 1);
        else
            sock->heat += settings.promote_after / FEED_HOT_AFTER;
    }
    sock_warm(sock, fd, bytes);
}

void datagram_promote_if_selective(struct sock *sock, int fd)
{
    struct address local;

    if (is_selective(datagrams_of(sock)->details) && sock_name_of(SYS_getsockname, fd, &local) &&
        local.port)
        sock_promote(sock, fd, 0);
}

/* A socket that shares its port can take datagrams that a path is carrying past the kernel. */
static void contest(struct sock *sock, int fd)
{
    struct address local;

    if (!datagrams_of(sock)->reuses || !sock_name_of(SYS_getsockname, fd, &local))
        return;
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (paths[i]->contested && (settings.paths & 1u << paths[i]->id))
            paths[i]->contested(&local);
}

static long bind_datagrams(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size)
{
    long result = sys_from_libc(real(bind)(fd, name, size));

    if (result < 0)
        return result;
    contest(sock, fd);
    if (!settings.promote_after)
        sock_warm(sock, fd, 0);
    datagram_promote_if_selective(sock, fd);
    return result;
}

static long connect_datagrams(struct sock *sock, int fd, const struct sockaddr *name,
                              socklen_t size)
{
    if (!name)
        return sys_from_libc(real(connect)(fd, name, size));
    /* A socket that was given its port by the kernel loses it again. */
    if (sock->hot && size >= sizeof name->sa_family && name->sa_family == AF_UNSPEC)
        sock_retreat(sock, fd, REASON_COLD);
    long result = sys_from_libc(real(connect)(fd, name, size));
    if (result < 0)
        return result;

    lock_take(&table_lock);
    if (table_get(fd) == &sock->file) {
        sock_change_begin(sock);
        address_from_name(name, size, &datagrams_of(sock)->peer);
        datagram_changed(sock, fd, NULL);
        sock_change_end(sock);
    }
    lock_release(&table_lock);
    contest(sock, fd);
    return result;
}

static long shutdown_datagrams(struct sock *sock, int fd, int how)
{
    sock_pin(sock, fd, REASON_SHUTDOWN);
    return sys_from_libc(real(shutdown)(fd, how));
}

const struct sock_ops datagram_ops = {
    .send = datagram_send,
    .receive = datagram_receive,
    .ready = datagram_ready,
    .arm = arm,
    .bells = bells,
    .promote = promote,
    .retreat = retreat,
    .abandon = abandon,
    .inherit = inherit,
    .close = close_datagrams,
    .tick = tick,
    .start = start,
    .set_option = datagram_set_option,
    .get_option = datagram_get_option,
    .unread = datagram_unread,
    .bind = bind_datagrams,
    .connect = connect_datagrams,
    .shutdown = shutdown_datagrams,
};
