/* Where a UDP socket's datagrams go. The first to a destination takes the kernel, which teaches us
 * the route; so does one each second after that, and any that is larger than those before it, since
 * only the kernel knows the path's MTU. All calls are under the socket's sending lock. */
#pragma once

#include "path/datagram.h"
#include "path/wire/device.h"

struct known_route {
    struct datagram_name to;
    uint32_t size_limit; /* one more than the largest payload seen; 0 if the kernel must send all */
    uint16_t source_port;
    struct wire_route route;
};

struct routes {
    struct known_route *table; /* NULL until one is learned */
    struct known_route lesson; /* under wire_lock: the kernel's last packet */
    bool learning;
    bool allowed; /* the rules let some route of the table be used */
};

/* Returns false if the kernel must send it: if `learning`, call routes_sent_kernel() afterwards.
 * Unless the rules have `allowed` it, the kernel then goes on sending there. */
bool routes_send(struct routes *routes, struct wire_tap *tap, const struct datagram_name *to,
                 struct iov_cursor data, size_t size);
void routes_sent_kernel(struct routes *routes, struct wire_tap *tap, int fd,
                        const struct datagram_name *to, bool allowed);

/* For the tap's learned(). */
void routes_learn(struct routes *routes, const struct wire_route *route, const struct packet *sent);

void routes_forget(struct routes *routes);
