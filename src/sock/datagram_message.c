/* The name and the control messages of a received datagram, byte for byte as the kernel's. */
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "sock/datagram.h"

struct control {
    struct msghdr *message;
    size_t used;
};

static void put_control(struct control *control, int level, int type, const void *data, size_t size)
{
    struct msghdr *message = control->message;
    size_t room = message->msg_control ? message->msg_controllen - control->used : 0;
    struct cmsghdr header = {min_u64(CMSG_LEN(size), room), level, type};

    if (room < CMSG_LEN(size))
        message->msg_flags |= MSG_CTRUNC;
    if (room < sizeof header)
        return;
    char *at = (char *)message->msg_control + control->used;
    memcpy(at, &header, sizeof header);
    memcpy(at + sizeof header, data, header.cmsg_len - sizeof header);
    control->used += min_u64(CMSG_SPACE(size), room);
}

uint32_t datagram_kernel_drops(int fd)
{
    uint32_t info[SK_MEMINFO_VARS] = {0};

    sys_get_option(fd, SOL_SOCKET, SO_MEMINFO, info, sizeof info);
    return info[SK_MEMINFO_DROPS];
}

uint32_t datagram_drops(const struct datagrams *datagrams, uint32_t kernel_drops)
{
    uint32_t diverted = datagrams->details->diverted, drops = datagrams->details->path_drops;

    for (int i = 0; i < DATAGRAM_PATHS && datagrams->flows[i]; i++) {
        diverted += load_relaxed(&datagrams->flows[i]->diverted);
        drops += load_relaxed(&datagrams->flows[i]->drops);
    }
    return drops + (kernel_drops - diverted <= INT32_MAX ? kernel_drops - diverted : 0);
}

/* The count never falls, and is left out while it is 0. */
static void put_drops(struct control *control, struct datagrams *datagrams)
{
    struct datagram_details *details = datagrams->details;
    uint32_t drops = datagram_drops(datagrams, details->kernel_drops);

    if (drops - details->drops_told <= INT32_MAX)
        details->drops_told = drops;
    if (details->drops_told)
        put_control(control, SOL_SOCKET, SO_RXQ_OVFL, &details->drops_told, sizeof drops);
}

static ALWAYS_INLINE void copy_name(struct msghdr *message, const void *name, socklen_t size)
{
    if (likely(message->msg_namelen >= size))
        memcpy(message->msg_name, name, size);
    else
        memcpy(message->msg_name, name, message->msg_namelen);
    message->msg_namelen = size;
}

void message_put_name(struct msghdr *message, const struct datagram_route *route, bool ipv6)
{
    union socket_name name;
    uint32_t scope = ipv6 && IN6_IS_ADDR_LINKLOCAL(&route->source.ip) ? route->ifindex : 0;
    socklen_t size = address_to_name(&route->source, ipv6, scope, &name);

    copy_name(message, &name, size);
}

NOINLINE void message_put_reports(struct msghdr *message, struct datagrams *datagrams,
                                  const struct datagram_route *route, uint64_t stamp)
{
    struct timespec times[3] = {clock_to_timespec(stamp)};
    struct timeval time = {times->tv_sec, times->tv_nsec / 1000};
    struct in6_pktinfo v6 = {route->destination.ip, route->ifindex};
    struct in_pktinfo v4 = {(int)route->ifindex, route->specific, {v6.ipi6_addr.s6_addr32[3]}};
    struct control control = {message, 0};
    unsigned reports = datagrams->reports;

    if (reports & REPORT_MICROSECONDS)
        put_control(&control, SOL_SOCKET, SO_TIMESTAMP, &time, sizeof time);
    if (reports & REPORT_NANOSECONDS)
        put_control(&control, SOL_SOCKET, SO_TIMESTAMPNS, times, sizeof *times);
    if (reports & REPORT_TIMESTAMPING)
        put_control(&control, SOL_SOCKET, SO_TIMESTAMPING, times, sizeof times);
    if (reports & REPORT_DROPS)
        put_drops(&control, datagrams);
    if (reports & REPORT_ROUTE_V6)
        put_control(&control, SOL_IPV6, IPV6_PKTINFO, &v6, sizeof v6);
    if ((reports & REPORT_ROUTE_V4) && address_is_ipv4(&route->destination))
        put_control(&control, SOL_IP, IP_PKTINFO, &v4, sizeof v4);
    message->msg_controllen = control.used;
}

void overheard_prepare(struct overheard *heard, const struct datagrams *datagrams,
                       struct iovec *iov, size_t count)
{
    heard->hidden = datagrams->borrowed;
    heard->message = (struct msghdr){&heard->name,   sizeof heard->name,    iov, count,
                                     heard->control, sizeof heard->control, 0};
}

unsigned datagram_report_of(int level, int type)
{
    static const struct {
        int level, type;
    } kinds[] = {{SOL_SOCKET, SO_TIMESTAMP},    {SOL_SOCKET, SO_TIMESTAMPNS},
                 {SOL_SOCKET, SO_TIMESTAMPING}, {SOL_SOCKET, SO_RXQ_OVFL},
                 {SOL_IP, IP_PKTINFO},          {SOL_IPV6, IPV6_PKTINFO}}; /* as in enum report */

    for (unsigned i = 0; i < COUNT_OF(kinds); i++)
        if (level == kinds[i].level && type == kinds[i].type)
            return 1u << i;
    return 0;
}

#define each_control(name, heard)                                       \
    for (struct cmsghdr *name = CMSG_FIRSTHDR(&(heard)->message); name; \
         name = CMSG_NXTHDR((struct msghdr *)&(heard)->message, name))

void overheard_parse(struct overheard *heard, struct datagrams *datagrams)
{
    struct datagram_route *route = &heard->route;
    uint16_t port = datagrams->details->socket.local.port;

    *route = (struct datagram_route){0};
    heard->stamp = heard->drops = 0;
    address_from_name(&heard->name, heard->message.msg_namelen, &route->source);
    each_control (header, heard) {
        const void *data = CMSG_DATA(header);
        const struct in_pktinfo *v4 = data;
        const struct in6_pktinfo *v6 = data;

        switch (datagram_report_of(header->cmsg_level, header->cmsg_type)) {
        case REPORT_TIMESTAMPING:
            heard->stamp = clock_from_timespec(*(const struct timespec *)data);
            break;
        case REPORT_DROPS:
            heard->drops = *(const uint32_t *)data;
            break;
        case REPORT_ROUTE_V4:
            route->destination = address_from_ip(&v4->ipi_addr, false, port);
            route->ifindex = (uint32_t)v4->ipi_ifindex;
            route->specific = v4->ipi_spec_dst;
            break;
        case REPORT_ROUTE_V6:
            route->destination = address_from_ip(&v6->ipi6_addr, true, port);
            route->ifindex = v6->ipi6_ifindex;
            break;
        default:
            break;
        }
    }
}

void overheard_pass_on(const struct overheard *heard, struct datagrams *datagrams,
                       struct msghdr *message)
{
    struct control control = {message, 0};
    bool drops_due = datagrams && (datagrams->reports & REPORT_DROPS) &&
                     !(heard->message.msg_flags & MSG_ERRQUEUE);

    message->msg_flags = heard->message.msg_flags;
    if (message->msg_name)
        copy_name(message, &heard->name, heard->message.msg_namelen);
    if (drops_due && heard->drops)
        datagrams->details->kernel_drops = heard->drops;

    each_control (header, heard) {
        unsigned report = datagram_report_of(header->cmsg_level, header->cmsg_type);
        if (drops_due && header->cmsg_level != SOL_SOCKET) {
            put_drops(&control, datagrams);
            drops_due = false;
        }
        if (report != REPORT_DROPS && !(report & heard->hidden))
            put_control(&control, header->cmsg_level, header->cmsg_type, CMSG_DATA(header),
                        header->cmsg_len - CMSG_LEN(0));
    }
    if (drops_due)
        put_drops(&control, datagrams);
    message->msg_controllen = control.used;
}
