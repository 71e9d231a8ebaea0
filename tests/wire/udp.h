/* For cases with two hosts (see hosts.cmake): the client is 10.7.0.1 and the server 10.7.0.2. */
#pragma once

#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

#define PORT 7000

extern const struct family {
    const char *name;
    const char *client, *server, *any, *group;
    int largest, headers;
} families[2];

#define IPV4 (&families[0])

/* Whether this end is under Shunt on a dedicated interface. */
bool is_dedicated(void);

int udp_bind(const char *host, int port);
/* The same with SO_REUSEADDR, and a member of the group on eth0. */
int udp_join(const struct family *family, const char *group, int port);

/* Datagram `number` has the pattern from that offset. */
void udp_send(int fd, struct endpoint to, unsigned number, size_t size);
void udp_expect(int fd, unsigned number, size_t size);

/* Nothing comes for a moment. */
void udp_expect_none(int fd);

/* One end calls each. They pass datagrams until both use the wire, where they are under Shunt; a
 * `direct` receiver must also get one without the kernel's IP stack. */
void warm_sender(int fd, struct endpoint to);
void warm_receiver(int fd, bool direct);

/* The client sends `count` datagrams, and the server then reads them. */
void udp_burst(int fd, struct endpoint to, unsigned count, size_t size);

/* Warms a direct flow from the client to the server's PORT; the second binds a socket first. */
void udp_warm(int fd, const char *server);
int udp_warmed(const struct family *family);

/* How many datagrams this host's UDP stack has seen. */
long udp_stack_count(void);

/* How many tcx programs this host's eth0 has. */
int programs_on_eth0(void);
