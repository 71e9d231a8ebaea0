/* A TCP connection that was taken from the kernel, as the program and the keeper share it.
 *
 * Meanwhile the kernel's socket is **frozen**: established, empty, in repair mode and behind a
 * filter that drops everything. The keeper holds a copy of it, so it outlives the program. */
#pragma once

#include "proto/tcp/tcp.h"

/* The requests of KEEPER_WIRE_STREAM. The first two bring the socket and are answered with an enum
 * reason; the others name it by its cookie. */
enum connection_op {
    /* Checks that the socket could be taken over, and makes it send a window probe. */
    CONNECTION_PROBE,
    /* Freezes the socket, whose tap is steered. The reply has the memory and its size. */
    CONNECTION_TAKE,
    /* A notice: makes the frozen socket send a probe, from which the route is learned again. */
    CONNECTION_RENEW,
    /* Puts the engine's state back into the socket, whose tap is still steered, and gives it the
     * leftovers. Asked again, it gives those that have come since. It fails with EAGAIN while the
     * kernel has no route to the peer. */
    CONNECTION_RESTORE,
    /* Gives the kernel the last leftovers. If the socket is not yet restored, the keeper goes on
     * trying. */
    CONNECTION_FINISH,
    /* Instead of restoring it, leaves the socket unconnected. */
    CONNECTION_ABORT,
};

#define LEFTOVERS_SIZE ((size_t)4 * 1024 * 1024)

/* The engine's buffers follow it, and the leftovers end the memory: the IP packets that we took and
 * the engine did not, each after its size as a uint32_t. */
struct connection {
    uint32_t returned; /* set by the keeper once the socket is an ordinary one again */
    uint32_t leftovers_used;
    OWN_LINE struct tcp tcp;
};

static inline char *connection_leftovers(struct connection *connection, size_t size)
{
    return (char *)connection + size - LEFTOVERS_SIZE;
}
