/* What a program and its keeper share for one stream on the rdma path.
 *
 * The program moves the bytes. The keeper holds the socket, finds the peer's keeper, and talks to
 * it over a TCP connection of their own, which works when the RDMA link does not. Every end of the
 * path is the same, be it a close, a retreat, a dead link or a dead program: each keeper freezes
 * its program's two cursors and tells the other, and then writes back what the peer had not read.
 * So neither program has to be running.
 *
 * Positions count the bytes of one direction. Its two rings, the sender's and the receiver's, are
 * used to the same size, a power of two, and byte n lies at n modulo that in both. The first
 * RDMA_PREFACE bytes are not the program's: they say how many bytes the kernel carried before. */
#pragma once

#include <infiniband/verbs.h>

#include "base/opening.h"

#define RDMA_VERSION 2
#define RDMA_LEAST_RING ((size_t)256 * 1024)
#define RDMA_MOST_RING ((size_t)4096 * 1024)
#define RDMA_PREFACE sizeof(uint64_t)
#define RDMA_FROZEN (UINT64_C(1) << 63)

/* The body of each is the socket's cookie. */
enum rdma_op {
    RDMA_OPEN, /* with the socket and the ledger's memfd; the reply is 0 or -errno */
    RDMA_LOOK, /* a notice: the ledger has changed */
};

/* How far one end has come. */
enum rdma_stage {
    RDMA_SEEKING,
    RDMA_PREPARED,  /* its endpoint is known */
    RDMA_CONNECTED, /* its queue pair can receive */
    RDMA_STOPPED,   /* between keepers only */
};

struct rdma_endpoint {
    uint64_t address; /* of its receiving ring */
    uint32_t key;
    uint32_t queue_pair;
    uint32_t window; /* messages that it can take before it has looked at any */
    uint32_t mtu;    /* enum ibv_mtu */
    uint32_t send_ring, receive_ring;
};

/* The connection manager's answers: how to take a queue pair through INIT, RTR and RTS. */
struct rdma_way {
    char device[IBV_SYSFS_NAME_MAX];
    struct {
        struct ibv_qp_attr attributes;
        int mask;
    } steps[3];
};

struct rdma_ledger {
    /* The program advances these by compare-and-swap. Either party may set RDMA_FROZEN. */
    OWN_LINE uint64_t tail;
    OWN_LINE uint64_t consumed;

    /* The program's. */
    OWN_LINE uint32_t stage;
    uint32_t accepted; /* the connection was */
    uint32_t wish;     /* for the size of the rings that it sends by */
    struct rdma_endpoint own;
    struct opening opening;

    /* The keeper's. */
    uint32_t found; /* the peer has proved itself, and `way` and `peer_wish` are set */
    uint32_t peer_wish;
    uint32_t peer_stage;
    uint32_t reason;   /* enum reason: what the meeting waits for, or why the keeper froze */
    uint32_t released; /* a futex: the kernel has everything, and the keeper has let go */
    uint64_t written_back;
    struct rdma_endpoint peer;
    struct rdma_way way;
};

/* The memfd: the ledger, then room for the sender's ring on a page boundary of any machine. */
#define RDMA_RING_OFFSET ((size_t)64 * 1024)
#define RDMA_MEMORY (RDMA_RING_OFFSET + RDMA_MOST_RING)

static inline char *rdma_send_ring(struct rdma_ledger *ledger)
{
    return (char *)ledger + RDMA_RING_OFFSET;
}

static inline bool rdma_frozen(const struct rdma_ledger *ledger)
{
    return load_acquire(&ledger->tail) & RDMA_FROZEN;
}

/* The tail goes first, so that whoever is refused by either cursor finds rdma_frozen() true. */
static inline void rdma_freeze(struct rdma_ledger *ledger)
{
    fetch_or(&ledger->tail, RDMA_FROZEN);
    fetch_or(&ledger->consumed, RDMA_FROZEN);
}

/* The largest size of a ring that is at most `limit`, or else the least. */
static inline uint32_t rdma_ring_within(uint64_t limit)
{
    uint32_t size = RDMA_MOST_RING;

    while (size > limit && size > RDMA_LEAST_RING)
        size /= 2;
    return size;
}

/* The size that one direction uses, whatever either end has claimed. */
static inline uint32_t rdma_ring_between(const struct rdma_endpoint *sender,
                                         const struct rdma_endpoint *receiver)
{
    return rdma_ring_within(min_u64(sender->send_ring, receiver->receive_ring));
}

static inline size_t rdma_offset(size_t ring, uint64_t position)
{
    return position & (ring - 1);
}

/* The part of `size` bytes from `position` that lies before the ring's end. */
static inline size_t rdma_piece(size_t ring, uint64_t position, size_t size)
{
    return min_u64(size, ring - rdma_offset(ring, position));
}
