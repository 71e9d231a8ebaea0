/* Moving a TCP connection out of a kernel socket and back into the same one, by TCP_REPAIR. */
#pragma once

#include "base/address.h"
#include "base/reason.h"
#include "path/wire/connection.h"

/* What the keeper knows of a frozen socket. Only `connection` is open to the program. */
struct frozen {
    int fd;
    union socket_name local, peer;
    struct tcp_start start;
    int mss_clamp;
    int reuse, keepalive; /* the program's options, which freezing changes */
    struct connection *connection;
    size_t replayed; /* the part of the leftovers that the kernel has had */
    size_t size;
};

/* Why the connection cannot be taken over, if it cannot. */
enum reason repair_check(int fd);

/* Whether there are firewall tables of the kind that change without notice. */
bool repair_has_legacy_firewall(void);

/* Makes a socket send a window probe. */
bool repair_probe(int fd, bool frozen);

/* Freezes frozen->fd, and fills the empty memfd `memory` with an engine in its place. On failure
 * the socket is as it was. */
enum reason repair_take(struct frozen *frozen, int memory);

/* On failure the socket stays frozen. The engine's state is not trusted, and may be as a kill left
 * it. */
bool repair_restore(struct frozen *frozen);

void repair_abort(const struct frozen *frozen);

/* Sends the leftovers to the socket, by loopback. One that fails is a lost packet. */
void repair_replay(struct frozen *frozen);
