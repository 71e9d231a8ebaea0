/* Questions to the kernel over netlink. It answers within the call, so nothing here waits. */
#pragma once

#include <linux/rtnetlink.h>

#include "base/address.h"

/* Returns a descriptor or -errno. */
int netlink_open(int protocol);

/* Sends a request, of at most 128 bytes, and shows `visit` each reply. Returns 0 or -errno. */
int netlink_ask(int fd, uint16_t type, uint16_t flags, const void *request, size_t size,
                void (*visit)(const struct nlmsghdr *reply, void *context), void *context);

/* The attribute of that type which follows a reply's `fixed` bytes, or NULL. */
const struct rtattr *netlink_attribute(const struct nlmsghdr *reply, size_t fixed, unsigned type);

struct route {
    struct address source; /* the one asked for, or else the kernel's choice; may be a wildcard */
    uint32_t ifindex;
    bool is_local; /* the destination is an address of this host */
};

/* How the kernel would send from `source`, which may be a wildcard. For the rendezvous thread. */
bool route_find(const struct address *source, const struct address *destination, uint32_t ifindex,
                struct route *route);
