/* A lane: a byte ring in shared memory, for one direction of one connection. docs/protocol.md has
 * the protocol in full.
 *
 * It is a write-back cache in front of the real socket, so kernel bytes are older than lane bytes.
 * The other end is not trusted: positions are only ever used masked, and lengths are checked. */
#pragma once

#include "base/iov.h"

/* A lane starts small, and doubles as far as its traffic needs. */
#define LANE_SMALL ((uint64_t)16 * 1024)
#define LANE_MOST_DOUBLINGS 6
#define LANE_LARGE (LANE_SMALL << LANE_MOST_DOUBLINGS)

/* In `head`: the sender is writing the unread bytes back, and the reader must leave them. */
#define LANE_CLAIM (UINT64_C(1) << 63)

/* In `kernel_sent`: the sender is inside a kernel call whose bytes are not counted yet, or
 * has not started. */
#define LANE_IN_KERNEL (UINT64_C(1) << 63)

enum lane_status {
    LANE_CLOSED = 1,   /* nothing more is sent on it */
    LANE_FROZEN = 2,   /* later bytes are in the kernel, so these can never be written back */
    LANE_UNFENCED = 4, /* the sender makes no fence between publishing and reading `attention` */
};

/* The rest of `status` counts the doublings, and changes only while the lane is empty. */
#define LANE_DOUBLINGS_SHIFT 8

enum lane_attention {
    LANE_BELL = 1,    /* ring bell `slot` after publishing */
    LANE_ASLEEP = 2,  /* the reader sleeps in the kernel */
    LANE_PARKED = 4,  /* it has not started, or has left bytes unread; its next read clears this */
    LANE_REVOKED = 8, /* it has retreated */
    LANE_USE_KERNEL = LANE_ASLEEP | LANE_PARKED | LANE_REVOKED,
};

/* Who is writing back. It is the reader only in a rescue. */
enum lane_mover {
    LANE_NOBODY,
    LANE_SENDER,
    LANE_READER,
};

/* Two cache lines apart, since processors fetch them in pairs. */
#define LANE_GROUP alignas(2 * CACHE_LINE)

struct lane {
    /* The sender's. Kernel counts run from the start of the connection. */
    LANE_GROUP uint64_t tail;
    uint64_t kernel_sent;
    uint64_t kernel_sent_at_claim;
    uint64_t written_back;
    uint32_t status;
    int32_t descriptor;  /* of its socket, for a rescue */
    int32_t sender_core; /* where it last sent by the kernel */
    uint32_t yields;     /* it is waiting for room, on the reader's core */

    /* The reader's, but for a claim. */
    LANE_GROUP uint64_t head;
    uint64_t kernel_read;
    uint32_t mover;
    int32_t reader_core; /* where it last read from the kernel */

    /* Seldom written, so that the sender can read it after every message. */
    LANE_GROUP uint32_t attention;
    uint32_t slot;
};

static ALWAYS_INLINE uint64_t lane_size(uint32_t status)
{
    return LANE_SMALL << min_u64(status >> LANE_DOUBLINGS_SHIFT, LANE_MOST_DOUBLINGS);
}

/* `count` is at most `size`. */
static ALWAYS_INLINE void lane_spans(char *ring, uint64_t size, uint64_t position, uint64_t count,
                                     struct iovec spans[2])
{
    uint64_t offset = position & (size - 1), first = min_u64(count, size - offset);

    spans[0] = (struct iovec){ring + offset, first};
    spans[1] = (struct iovec){ring, count - first};
}

/* One consistent look at a lane, by its reader. */
struct lane_look {
    uint64_t head; /* without the claim */
    uint64_t unread;
    uint64_t in_kernel;
    uint32_t status;
    bool claimed, sender_in_kernel;
};

/* Returns false if the positions are impossible. The bytes are only known to have been whole once
 * lane_consume() succeeds. */
static ALWAYS_INLINE bool lane_look(const struct lane *lane, struct lane_look *look)
{
    for (int tries = 0; tries < 100; tries++) {
        /* In this order: the sender counts kernel bytes before it moves `head` or `tail`. */
        uint64_t head = load_acquire(&lane->head);
        uint64_t tail = load_acquire(&lane->tail);
        uint64_t sent = load_acquire(&lane->kernel_sent);
        int64_t ahead = (int64_t)((sent & ~LANE_IN_KERNEL) - load_relaxed(&lane->kernel_read));

        *look = (struct lane_look){
            .head = head & ~LANE_CLAIM,
            .unread = tail - (head & ~LANE_CLAIM),
            .in_kernel = ahead > 0 ? (uint64_t)ahead : 0,
            .status = load_acquire(&lane->status),
            .claimed = head & LANE_CLAIM,
            .sender_in_kernel = sent & LANE_IN_KERNEL,
        };
        if (likely(look->unread <= lane_size(look->status)))
            return true;
        if (load_acquire(&lane->head) == head)
            break;
    }
    return false;
}

/* Fails if the sender has claimed or written back the bytes since the look. */
static ALWAYS_INLINE bool lane_consume(struct lane *lane, uint64_t head, uint64_t count)
{
    return compare_swap(&lane->head, head, head + count);
}

/* Claims the unread bytes for a write-back, and returns how many there are. Claiming, rather than
 * removing them, means that the sender's death at any step loses none. Returns -1 if the positions
 * are impossible. `tail`, `size` and `kernel_sent` are the sender's own copies. */
static inline int64_t lane_claim(struct lane *lane, uint64_t tail, uint64_t size,
                                 uint64_t kernel_sent)
{
    /* A reader only moves forward, so each failure leaves fewer bytes. */
    for (uint64_t most = size;;) {
        uint64_t head = load_acquire(&lane->head), unread = tail - head;

        if (unread > most)
            return -1;
        if (!unread)
            return 0;
        store_relaxed(&lane->kernel_sent_at_claim, kernel_sent);
        if (compare_swap(&lane->head, head, head | LANE_CLAIM))
            return (int64_t)unread;
        most = unread - 1;
    }
}

/* Ends a claim: the bytes before `head` are now in the kernel, and counted in `kernel_sent`. */
static inline void lane_unclaim(struct lane *lane, uint64_t head, uint64_t kernel_sent)
{
    store_release(&lane->kernel_sent, kernel_sent);
    store_release(&lane->head, head);
}

/* For the reader: how many of the claimed bytes it has already had through the kernel. */
static inline uint64_t lane_claim_read(const struct lane *lane)
{
    int64_t came =
        (int64_t)(load_relaxed(&lane->kernel_read) - load_relaxed(&lane->kernel_sent_at_claim));

    return came > 0 ? (uint64_t)came : 0;
}

/* For the reader, once the kernel's stream has ended: lifts a dead sender's claim, skipping the
 * claimed bytes that came through the kernel. */
static inline void lane_break_claim(struct lane *lane)
{
    uint64_t head = load_acquire(&lane->head);

    if (!(head & LANE_CLAIM))
        return;
    uint64_t unread = load_acquire(&lane->tail) - (head & ~LANE_CLAIM);
    compare_swap(&lane->head, head, (head & ~LANE_CLAIM) + min_u64(lane_claim_read(lane), unread));
}
