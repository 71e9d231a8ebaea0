/* Socket options. The real socket has them all; one that is not known here keeps it on the kernel.
 */
#include <linux/net_tstamp.h>

#include "base/sys.h"
#include "sock/datagram.h"

#define ARRIVAL_STAMPS (SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE)
#define HARDWARE_STAMPS \
    (SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE | SOF_TIMESTAMPING_BIND_PHC)

enum effect {
    EFFECT_NONE,
    EFFECT_CHANGE, /* of where its datagrams go, or of which it gets */
    EFFECT_REPORT,
    EFFECT_REUSE,
    EFFECT_FRAGMENTS,
    EFFECT_INTERFACE,
    EFFECT_SELECT,
    EFFECT_JOIN,
    EFFECT_LEAVE,
    EFFECT_FILTER,
};

static const struct option {
    int16_t level, name;
    uint8_t effect;
    uint8_t group_at; /* the offset of the group's address, or of its socket address */
} options[] = {
#define GROUP_REQUEST offsetof(struct group_req, gr_group)
#define EITHER_FAMILY(name, effect)           \
    {SOL_IP, name, effect, GROUP_REQUEST},    \
    {                                         \
        SOL_IPV6, name, effect, GROUP_REQUEST \
    }
    {SOL_SOCKET, SO_SNDBUF, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_SNDBUFFORCE, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_RCVTIMEO, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_SNDTIMEO, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_KEEPALIVE, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_LINGER, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_BUSY_POLL, EFFECT_NONE, 0},
    {SOL_SOCKET, SO_RCVBUF, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_RCVBUFFORCE, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_BROADCAST, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_PRIORITY, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_BINDTODEVICE, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_BINDTOIFINDEX, EFFECT_CHANGE, 0},
    {SOL_SOCKET, SO_REUSEADDR, EFFECT_REUSE, 0},
    {SOL_SOCKET, SO_REUSEPORT, EFFECT_REUSE, 0},
    {SOL_SOCKET, SO_TIMESTAMP, EFFECT_REPORT, 0},
    {SOL_SOCKET, SO_TIMESTAMPNS, EFFECT_REPORT, 0},
    {SOL_SOCKET, SO_TIMESTAMPING, EFFECT_REPORT, 0},
    {SOL_SOCKET, SO_RXQ_OVFL, EFFECT_REPORT, 0},
    {SOL_IP, IP_PKTINFO, EFFECT_REPORT, 0},
    {SOL_IP, IP_RECVERR, EFFECT_NONE, 0},
    {SOL_IP, IP_FREEBIND, EFFECT_NONE, 0},
    {SOL_IP, IP_BIND_ADDRESS_NO_PORT, EFFECT_NONE, 0},
    {SOL_IP, IP_TOS, EFFECT_CHANGE, 0},
    {SOL_IP, IP_TTL, EFFECT_CHANGE, 0},
    {SOL_IP, IP_MTU_DISCOVER, EFFECT_FRAGMENTS, 0},
    {SOL_IP, IP_MULTICAST_TTL, EFFECT_CHANGE, 0},
    {SOL_IP, IP_MULTICAST_LOOP, EFFECT_CHANGE, 0},
    {SOL_IP, IP_MULTICAST_IF, EFFECT_INTERFACE, 0},
    {SOL_IP, IP_MULTICAST_ALL, EFFECT_SELECT, 0},
    {SOL_IP, IP_ADD_MEMBERSHIP, EFFECT_JOIN, 0},
    {SOL_IP, IP_ADD_SOURCE_MEMBERSHIP, EFFECT_JOIN, 0},
    {SOL_IP, IP_DROP_MEMBERSHIP, EFFECT_LEAVE, 0},
    {SOL_IP, IP_DROP_SOURCE_MEMBERSHIP, EFFECT_FILTER, 0},
    {SOL_IP, IP_BLOCK_SOURCE, EFFECT_FILTER, 0},
    {SOL_IP, IP_UNBLOCK_SOURCE, EFFECT_FILTER, 0},
    {SOL_IP, IP_MSFILTER, EFFECT_FILTER, 0},
    {SOL_IPV6, IPV6_RECVPKTINFO, EFFECT_REPORT, 0},
    {SOL_IPV6, IPV6_RECVERR, EFFECT_NONE, 0},
    {SOL_IPV6, IPV6_V6ONLY, EFFECT_NONE, 0},
    {SOL_IPV6, IPV6_TCLASS, EFFECT_CHANGE, 0},
    {SOL_IPV6, IPV6_UNICAST_HOPS, EFFECT_CHANGE, 0},
    {SOL_IPV6, IPV6_MTU_DISCOVER, EFFECT_FRAGMENTS, 0},
    {SOL_IPV6, IPV6_DONTFRAG, EFFECT_FRAGMENTS, 0},
    {SOL_IPV6, IPV6_MULTICAST_HOPS, EFFECT_CHANGE, 0},
    {SOL_IPV6, IPV6_MULTICAST_LOOP, EFFECT_CHANGE, 0},
    {SOL_IPV6, IPV6_MULTICAST_IF, EFFECT_CHANGE, 0},
    {SOL_IPV6, IPV6_MULTICAST_ALL, EFFECT_SELECT, 0},
    {SOL_IPV6, IPV6_JOIN_GROUP, EFFECT_JOIN, 0},
    {SOL_IPV6, IPV6_LEAVE_GROUP, EFFECT_LEAVE, 0},
    EITHER_FAMILY(MCAST_JOIN_GROUP, EFFECT_JOIN),
    EITHER_FAMILY(MCAST_JOIN_SOURCE_GROUP, EFFECT_JOIN),
    EITHER_FAMILY(MCAST_LEAVE_GROUP, EFFECT_LEAVE),
    EITHER_FAMILY(MCAST_LEAVE_SOURCE_GROUP, EFFECT_FILTER),
    EITHER_FAMILY(MCAST_BLOCK_SOURCE, EFFECT_FILTER),
    EITHER_FAMILY(MCAST_UNBLOCK_SOURCE, EFFECT_FILTER),
    EITHER_FAMILY(MCAST_MSFILTER, EFFECT_FILTER),
};

static struct pool group_pool = POOL_OF(struct stats_group);

static const struct option *find_option(int level, int name)
{
    for (size_t i = 0; i < COUNT_OF(options); i++)
        if (options[i].level == level && options[i].name == name)
            return &options[i];
    return NULL;
}

/* Of a request that the kernel has accepted. */
static struct in6_addr group_of(const struct option *option, const char *value)
{
    struct sockaddr_in6 name;
    struct address group;

    if (!option->group_at)
        return address_from_ip(value, option->level == SOL_IPV6, 0).ip;
    memcpy(&name, value + option->group_at, sizeof name);
    address_from_name(&name, sizeof name, &group);
    return group.ip;
}

static bool note_membership(struct datagram_socket *socket, const struct in6_addr *ip, bool joins)
{
    struct stats_group **link = &socket->groups, *group;

    lock_take(&leaf_lock);
    if (joins && (group = pool_get(&group_pool))) {
        *group = (struct stats_group){*ip, *link};
        *link = group;
    } else if (!joins) {
        while ((group = *link) && !IN6_ARE_ADDR_EQUAL(&group->ip, ip))
            link = &group->next;
        if (group) {
            *link = group->next;
            pool_put(&group_pool, group);
        }
    }
    lock_release(&leaf_lock);
    return group || !joins;
}

void datagram_forget_groups(struct datagram_socket *socket)
{
    while (socket->groups)
        note_membership(socket, &socket->groups->ip, false);
}

static void note_interface(struct datagram_socket *socket, const void *value, socklen_t size)
{
    struct ip_mreqn request = {0};

    if (size >= sizeof(struct ip_mreq))
        memcpy(&request, value, size >= sizeof request ? sizeof request : sizeof(struct ip_mreq));
    else
        memcpy(&request.imr_address, value, sizeof request.imr_address);
    socket->multicast_ifindex = (uint32_t)request.imr_ifindex;
    socket->multicast_source = request.imr_address;
}

static void read_reports(struct datagrams *datagrams, int fd)
{
    uint32_t timestamping = (uint32_t)sys_option(fd, SOL_SOCKET, SO_TIMESTAMPING);
    struct datagram_socket *socket = &datagrams->details->socket;

    datagrams->details->timestamping = timestamping;
    datagrams->stamps_sends = timestamping & SOF_TIMESTAMPING_TX_RECORD_MASK;
    datagrams->reports =
        (sys_option(fd, SOL_SOCKET, SO_TIMESTAMP) ? REPORT_MICROSECONDS : 0) |
        (sys_option(fd, SOL_SOCKET, SO_TIMESTAMPNS) ? REPORT_NANOSECONDS : 0) |
        ((timestamping & ARRIVAL_STAMPS) == ARRIVAL_STAMPS ? REPORT_TIMESTAMPING : 0) |
        (sys_option(fd, SOL_SOCKET, SO_RXQ_OVFL) ? REPORT_DROPS : 0) |
        (sys_option(fd, SOL_IP, IP_PKTINFO) ? REPORT_ROUTE_V4 : 0) |
        (sys_option(fd, SOL_IPV6, IPV6_RECVPKTINFO) ? REPORT_ROUTE_V6 : 0);
    /* With SO_TIMESTAMP every datagram has a stamp, and this flag alone then shows it. */
    if ((timestamping & SOF_TIMESTAMPING_SOFTWARE) &&
        (datagrams->reports & (REPORT_MICROSECONDS | REPORT_NANOSECONDS)))
        datagrams->reports |= REPORT_TIMESTAMPING;
    socket->stamps =
        datagrams->reports & (REPORT_MICROSECONDS | REPORT_NANOSECONDS | REPORT_TIMESTAMPING);
    socket->packet_info = datagrams->reports & REPORT_ROUTE_V4;
}

static void set_borrowed(const struct datagrams *datagrams, int fd, bool on)
{
    if (datagrams->borrowed & REPORT_TIMESTAMPING)
        sys_set_option(fd, SOL_SOCKET, SO_TIMESTAMPING,
                       (int)datagrams->details->timestamping | (on ? ARRIVAL_STAMPS : 0));
    if (datagrams->borrowed & REPORT_ROUTE_V4)
        sys_set_option(fd, SOL_IP, IP_PKTINFO, on);
    if (datagrams->borrowed & REPORT_ROUTE_V6)
        sys_set_option(fd, SOL_IPV6, IPV6_RECVPKTINFO, on);
}

/* SO_TIMESTAMPNS would not do: it gives a datagram that has no stamp the time of its reading. */
void datagram_borrow(struct datagrams *datagrams, int fd)
{
    datagrams->borrowed =
        (REPORT_TIMESTAMPING | (datagrams->ipv6 ? REPORT_ROUTE_V6 : REPORT_ROUTE_V4)) &
        ~datagrams->reports;
    set_borrowed(datagrams, fd, true);
}

void datagram_give_back(struct datagrams *datagrams, int fd)
{
    set_borrowed(datagrams, fd, false);
    datagrams->borrowed = 0;
}

/* Inside a change, once the kernel has taken the option. False if the socket must be pinned. */
static bool note(struct sock *sock, int fd, const struct option *option, const void *value,
                 socklen_t size)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_details *details = datagram_details(sock);
    struct in6_addr group;

    if (!details)
        return false;
    switch (option->effect) {
    case EFFECT_REPORT:
        read_reports(datagrams, fd);
        if (details->timestamping & HARDWARE_STAMPS)
            return false;
        break;
    case EFFECT_FRAGMENTS:
        details->socket.may_not_fragment = true;
        break;
    case EFFECT_INTERFACE:
        note_interface(&details->socket, value, size);
        break;
    case EFFECT_SELECT:
        store_relaxed(&details->socket.only_joined[option->level == SOL_IPV6],
                      !sys_option(fd, option->level, option->name));
        break;
    case EFFECT_JOIN:
    case EFFECT_LEAVE:
    case EFFECT_FILTER:
        group = group_of(option, value);
        bool noted = option->effect == EFFECT_FILTER ||
                     note_membership(&details->socket, &group, option->effect == EFFECT_JOIN);
        sock->stats.groups = details->socket.groups;
        datagram_changed(sock, fd, &group);
        return noted;
    default:
        break;
    }
    datagram_changed(sock, fd, NULL);
    return true;
}

/* Some programs set an option again before every send. */
static bool is_already(int fd, const struct option *option, const void *value, socklen_t size)
{
    int now, wanted = 0;

    if (option->effect != EFFECT_CHANGE || option->level == SOL_SOCKET || !value ||
        (size != sizeof wanted && (size != 1 || option->level != SOL_IP)))
        return false;
    memcpy(&wanted, value, size);
    return sys_get_option(fd, option->level, option->name, &now, sizeof now) && now == wanted;
}

long datagram_set_option(struct sock *sock, int fd, int level, int name, const void *value,
                         socklen_t size)
{
    struct datagrams *datagrams = datagrams_of(sock);
    const struct option *option = find_option(level, name);

    if (!option && level != IPPROTO_TCP) /* programs set TCP_NODELAY blindly, and it fails */
        sock_pin(sock, fd, REASON_OPTION);
    if (!option || option->effect == EFFECT_NONE || (sock->pinned && !sock->hot) ||
        (sock->hot && is_already(fd, option, value, size))) {
        datagrams->reuses |= option && option->effect == EFFECT_REUSE;
        return sys(setsockopt, fd, level, name, value, size);
    }

    lock_take(&table_lock);
    if (table_get(fd) != &sock->file) {
        lock_release(&table_lock);
        return sys(setsockopt, fd, level, name, value, size);
    }
    sock_change_begin(sock);
    if (option->effect == EFFECT_REPORT && datagrams->mode == DATAGRAM_MERGING) {
        datagram_give_back(datagrams, fd);
        datagrams->mode = DATAGRAM_MUST_BORROW;
    }
    datagrams->reuses |= option->effect == EFFECT_REUSE;
    long result = sys(setsockopt, fd, level, name, value, size);
    bool noted = result < 0 || note(sock, fd, option, value, size);
    sock_change_end(sock);
    lock_release(&table_lock);

    if (!noted)
        sock_pin(sock, fd, REASON_OPTION);
    else if (option->effect == EFFECT_SELECT)
        datagram_promote_if_selective(sock, fd);
    return result;
}

long datagram_get_option(struct sock *sock, int fd, int level, int name, void *value,
                         socklen_t *size)
{
    struct datagrams *datagrams = datagrams_of(sock);
    unsigned report = datagram_report_of(
        level, level == SOL_IPV6 && name == IPV6_RECVPKTINFO ? IPV6_PKTINFO : name);
    if (!report)
        return sys(getsockopt, fd, level, name, value, size);

    sock_lock(sock, false);
    long result = sys(getsockopt, fd, level, name, value, size);
    if (!result && table_get(fd) == &sock->file && (report & datagrams->borrowed)) {
        uint32_t own = report == REPORT_TIMESTAMPING ? datagrams->details->timestamping : 0;
        memcpy(value, &own, min_u64(*size, sizeof own));
    }
    sock_unlock(sock, false);
    return result;
}
