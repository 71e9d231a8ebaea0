#include "path/local/netlink.h"

#include "base/sys.h"
#include "proc/rendezvous.h"

int netlink_open(int protocol)
{
    return (int)sys(socket, AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, protocol);
}

int netlink_ask(int fd, uint16_t type, uint16_t flags, const void *request, size_t size,
                void (*visit)(const struct nlmsghdr *reply, void *context), void *context)
{
    union {
        struct nlmsghdr header;
        char bytes[8192]; /* a dump comes in pieces of at most this size */
    } buffer;

    buffer.header = (struct nlmsghdr){NLMSG_LENGTH(size), type, NLM_F_REQUEST | flags, 0, 0};
    memcpy(NLMSG_DATA(&buffer.header), request, size);
    long left = fd < 0 ? fd : sys(write, fd, &buffer, buffer.header.nlmsg_len);

    while (left >= 0 && (left = sys(read, fd, &buffer, sizeof buffer)) >= 0) {
        for (struct nlmsghdr *at = &buffer.header; NLMSG_OK(at, left); at = NLMSG_NEXT(at, left)) {
            if (at->nlmsg_type == NLMSG_DONE || at->nlmsg_type == NLMSG_ERROR)
                return *(const int *)NLMSG_DATA(at);
            visit(at, context);
        }
        if (!(flags & NLM_F_DUMP))
            return 0;
    }
    return (int)left;
}

const struct rtattr *netlink_attribute(const struct nlmsghdr *reply, size_t fixed, unsigned type)
{
    const struct rtattr *at = (const void *)((const char *)reply + NLMSG_SPACE(fixed));

    for (long left = (long)NLMSG_PAYLOAD(reply, fixed); RTA_OK(at, left); at = RTA_NEXT(at, left))
        if (at->rta_type == type)
            return at;
    return NULL;
}

struct route_request {
    struct rtmsg fixed;
    char attributes[64];
    size_t used;
};

static void add_attribute(struct route_request *request, uint16_t type, const void *data,
                          size_t size)
{
    struct rtattr header = {(uint16_t)RTA_LENGTH(size), type};

    memcpy(request->attributes + request->used, &header, sizeof header);
    memcpy(request->attributes + request->used + sizeof header, data, size);
    request->used += RTA_SPACE(size);
}

static void read_route(const struct nlmsghdr *reply, void *context)
{
    struct route *route = context;
    const struct rtmsg *fixed = NLMSG_DATA(reply);
    const struct rtattr *source = netlink_attribute(reply, sizeof *fixed, RTA_PREFSRC);
    const struct rtattr *device = netlink_attribute(reply, sizeof *fixed, RTA_OIF);

    route->is_local = fixed->rtm_type == RTN_LOCAL;
    if (device)
        memcpy(&route->ifindex, RTA_DATA(device), sizeof route->ifindex);
    if (source && address_is_any(&route->source))
        route->source =
            address_from_ip(RTA_DATA(source), fixed->rtm_family == AF_INET6, route->source.port);
}

bool route_find(const struct address *source, const struct address *destination, uint32_t ifindex,
                struct route *route)
{
    static uint32_t epoch;
    static int fd;
    bool ipv6 = !address_is_ipv4(destination);
    size_t size = ipv6 ? 16 : 4;
    struct route_request request = {
        .fixed = {.rtm_family = ipv6 ? AF_INET6 : AF_INET, .rtm_dst_len = (uint8_t)(size * 8)}};

    if (epoch != rendezvous_epoch || fd < 0)
        fd = netlink_open(NETLINK_ROUTE);
    epoch = rendezvous_epoch;

    *route = (struct route){.source = address_from_ip(&in6addr_any, ipv6, source->port)};
    add_attribute(&request, RTA_DST, destination->ip.s6_addr + 16 - size, size);
    add_attribute(&request, RTA_OIF, &ifindex, sizeof ifindex);
    if (!address_is_any(source)) {
        route->source = *source;
        request.fixed.rtm_src_len = request.fixed.rtm_dst_len;
        add_attribute(&request, RTA_SRC, source->ip.s6_addr + 16 - size, size);
    }
    return netlink_ask(fd, RTM_GETROUTE, 0, &request, sizeof request.fixed + request.used,
                       read_route, route) == 0;
}
