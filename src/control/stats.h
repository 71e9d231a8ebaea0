/* The statistics' layout, shared by the library and the command.
 *
 * Counters are plain fields in the process's private memory, so they cost no descriptor, file or
 * set-up, and a fork child has its own. A reader finds `struct stats_process` by its magic in the
 * library's writable mapping, and walks the two pools. Each object there begins with its record. */
#pragma once

#include "base/address.h"
#include "base/pool.h"

#define STATS_MAGIC "Shunt: counters" /* 16 bytes with its terminator */
#define STATS_VERSION 1

struct stats_count {
    uint64_t bytes, messages, eagains, errors;
};

struct stats_direction {
    struct stats_count fast, kernel;
};

enum stats_kind {
    STATS_FREE,
    STATS_TCP,
    STATS_UDP,
};

/* One join. A group may be listed too often or for too long, but is never missing. */
struct stats_group {
    struct in6_addr ip;
    struct stats_group *next;
};

/* Of a connection that our own TCP has carried. */
struct stats_tcp {
    uint64_t bytes_acknowledged, acks; /* what it received, and the segments that acknowledged it */
    uint64_t retransmissions;
    uint64_t rtt_ns; /* 0 unless it has been on the wire */
    uint32_t congestion_window, peer_window;

    /* What TCP_INFO lacks, since the kernel forgets its totals whenever the socket is rebuilt. */
    struct {
        uint64_t retransmissions, received, delivered;
    } earlier;
};

static inline uint64_t stats_bytes_per_ack(const struct stats_tcp *tcp)
{
    return tcp->acks ? tcp->bytes_acknowledged / tcp->acks : 0;
}

/* A cold socket's addresses are left zero: the reader has them from the kernel, by `fd`. */
struct stats_socket {
    OWN_LINE struct stats_direction sent;
    struct stats_direction received;
    uint64_t drops;
    uint64_t written_back; /* bytes counted in sent.fast that the kernel carried after all */
    uint64_t poll_hits, poll_misses;
    uint32_t queue_now, queue_most, queue_limit; /* unread bytes on the fast path */
    uint32_t generation;   /* unless it is the process's, the socket is inherited and unused */
    uint32_t kernel_drops; /* the kernel's count when `drops` last took it in */
    int32_t fd;
    uint8_t kind;   /* enum stats_kind */
    uint8_t path;   /* enum shunt_path */
    uint8_t reason; /* enum reason */
    struct address local, peer;
    struct stats_group *groups;
    struct stats_tcp tcp;
};

struct stats_thread {
    int32_t tid; /* 0 in a free record */
    uint32_t generation;
    uint64_t spin_ns, spin_hits, spin_misses, sleeps, wakeups;
};

enum verdict {
    VERDICT_PENDING,
    VERDICT_CLEAN,
    VERDICT_UNKNOWN,
    VERDICT_HAS_CALLS,
};

struct stats_process {
    alignas(16) char magic[16];
    uint32_t version;
    uint32_t generation; /* grows in each fork child */
    const struct pool *sockets, *threads;
    const uint64_t *private_bytes;
    uint64_t shared_bytes;
    struct stats_direction closed_sent, closed_received; /* sums over closed sockets */
    uint64_t closed_drops, promotions, retreats;
    union {
        struct {
            uint16_t verdict; /* enum verdict */
            uint16_t audited; /* no code has been loaded since the last audit began */
        };
        uint32_t audit_state;
    };
    char verdict_cause[160];

    /* Grows before and after `shunt stat --zero` writes to the counters, so it is odd meanwhile. */
    uint32_t zeroings;

    /* `shunt off` sets `off`, then sends RENDEZVOUS_SIGNAL to `wake_tid` unless that is 0. */
    uint32_t off;
    int32_t wake_tid;
};

/* glibc keeps this signal for pthread_cancel, so no program handles it or sends it to a process. */
#define RENDEZVOUS_SIGNAL 32

extern struct stats_process stats;

static inline void stats_add(struct stats_direction *sum, const struct stats_direction *more)
{
    uint64_t *to = (uint64_t *)sum;
    for (size_t i = 0; i < sizeof *sum / sizeof *to; i++)
        to[i] += ((const uint64_t *)more)[i];
}

static inline struct stats_count stats_total(const struct stats_direction *both)
{
    const struct stats_count *fast = &both->fast, *kernel = &both->kernel;
    return (struct stats_count){fast->bytes + kernel->bytes, fast->messages + kernel->messages,
                                fast->eagains + kernel->eagains, fast->errors + kernel->errors};
}
