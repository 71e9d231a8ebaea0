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

static inline bool address_is_loopback(const struct address *address)
{
    return address_is_ipv4(address) ? address->ip.s6_addr[12] == IN_LOOPBACKNET
                                    : IN6_IS_ADDR_LOOPBACK(&address->ip);
}

/* The wildcard of either family. */
static inline bool address_is_any(const struct address *address)
{
    return address_is_ipv4(address) ? !address->ip.s6_addr32[3]
                                    : IN6_IS_ADDR_UNSPECIFIED(&address->ip);
}

static inline uint32_t address_hash(const struct address *address)
{
    const uint32_t *ip = address->ip.s6_addr32;
    uint64_t folded = (uint64_t)address->port << 32 | ntohl(ip[0] ^ ip[1] ^ ip[2] ^ ip[3]);

    return (uint32_t)__builtin_bswap64(folded * HASH_MULTIPLIER);
}

static inline int address_compare(const struct address *a, const struct address *b)
{
    return memcmp(a, b, sizeof *a);
}

/* `ip` has 16 bytes or 4. */
static inline struct address address_from_ip(const void *ip, bool ipv6, uint16_t port)
{
    struct address address = {.ip.s6_addr16[5] = 0xffff, .port = port};

    memcpy(address.ip.s6_addr + (ipv6 ? 0 : 12), ip, ipv6 ? 16 : 4);
    return address;
}

union socket_name {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Returns the name's size. */
static inline socklen_t address_to_name(const struct address *address, bool ipv6, uint32_t scope,
                                        union socket_name *name)
{
    if (ipv6)
        name->v6 = (struct sockaddr_in6){AF_INET6, htons(address->port), 0, address->ip, scope};
    else
        name->v4 =
            (struct sockaddr_in){AF_INET, htons(address->port), {address->ip.s6_addr32[3]}, {0}};
    return ipv6 ? sizeof name->v6 : sizeof name->v4;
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
