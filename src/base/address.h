/* An IP address and port in one form for both families: IPv4 is mapped into IPv6. */
#pragma once

#include <netinet/in.h>
#include <string.h>

#include "base/base.h"

struct address {
    struct in6_addr ip;
    uint16_t port; /* host order */
    uint16_t zero; /* no padding, so that addresses compare and travel as bytes */
};

static inline bool address_is_ipv4(const struct address *address)
{
    return IN6_IS_ADDR_V4MAPPED(&address->ip);
}

static inline bool address_is_multicast(const struct address *address)
{
    return address_is_ipv4(address) ? IN_MULTICAST(ntohl(address->ip.s6_addr32[3]))
                                    : IN6_IS_ADDR_MULTICAST(&address->ip);
}

static inline int address_compare(const struct address *a, const struct address *b)
{
    return memcmp(a, b, sizeof *a);
}

/* Returns false unless `name` is a whole IPv4 or IPv6 socket address. */
static inline bool address_from_name(const void *name, size_t size, struct address *out)
{
    const struct sockaddr_in *v4 = name;
    const struct sockaddr_in6 *v6 = name;

    *out = (struct address){0};
    if (size >= sizeof *v4 && v4->sin_family == AF_INET) {
        out->ip.s6_addr16[5] = 0xffff;
        out->ip.s6_addr32[3] = v4->sin_addr.s_addr;
        out->port = ntohs(v4->sin_port);
        return true;
    }
    if (size >= offsetof(struct sockaddr_in6, sin6_scope_id) && v6->sin6_family == AF_INET6) {
        out->ip = v6->sin6_addr;
        out->port = ntohs(v6->sin6_port);
        return true;
    }
    return false;
}
