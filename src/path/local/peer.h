/* A peer process on this host, and the meeting that finds it.
 *
 * Two rendezvous threads meet on an abstract SOCK_SEQPACKET socket, which dies with its process.
 * Each sends its version and life page, then the page of bells that it wants rung; after that the
 * connection is the user's. It need not be kept: a peer's death shows in its life page. */
#pragma once

#include "base/meeting.h"
#include "path/path.h"
#include "proc/rendezvous.h"
#include "proc/service.h"

#define LOCAL_VERSION 2

#define BELL_COUNT 256
#define BELL_SLOTS (BELL_COUNT * 64)

struct seat_cursor {
    OWN_LINE uint64_t next; /* union log_cursor */
    uint64_t lent;          /* if not 0, an earlier one: the program is reading that record */
    uint32_t keeps;         /* the kernel might not give the member what is written back */
};

/* The seats of datagram.h. They follow the bells that a process keeps for a peer, slot for slot. */
struct seating {
    uint64_t gates[BELL_SLOTS];
    struct seat_cursor cursors[BELL_SLOTS];
};

static inline struct seating *seating_after(struct bell *bells)
{
    return (struct seating *)(bells + BELL_COUNT);
}

/* Pages are shared between all that is open with one process, and go with their last user. */
struct peer {
    const struct life *life;
    struct bell *bells; /* the peer's, which we ring */
    struct mapping *life_mapping, *bells_mapping;
    struct belfry *belfry; /* ours, which it rings */
};

/* These are safe on any thread, and on a zeroed peer. */
void peer_copy(struct peer *to, const struct peer *from);
void peer_release(struct peer *peer);

/* Takes a free slot in our bells, or returns -1. */
int peer_take_slot(struct peer *peer);
void peer_free_slot(struct peer *peer, int slot);
struct bell_pull peer_our_bell(const struct peer *peer, int slot);

/* `slot` is the peer's word, so any value is safe. */
static inline struct bell_pull peer_their_bell(const struct peer *peer, uint32_t slot)
{
    return (struct bell_pull){&peer->bells[slot / 64 % BELL_COUNT], UINT64_C(1) << slot % 64};
}

/* All the rest runs on the rendezvous thread. */

/* The two steps of a meeting. Each checks the peer's descriptor, and leaves it open. */
bool peer_accept_life(struct peer *peer, int fd, uint32_t uid);
bool peer_accept_bells(struct peer *peer, int fd);
int peer_bells_fd(const struct peer *peer);

#define MEETING_MESSAGE_MOST 256

struct meeting {
    struct source source;
    struct peer peer;
    uint32_t uid;
    int step;
    const struct meeting_ops *ops;
};

/* `met` and `message` return false if they called meeting_end(). */
struct meeting_ops {
    bool (*met)(struct meeting *meeting);
    /* `fd` is -1, or is closed afterwards. */
    bool (*message)(struct meeting *meeting, const void *data, size_t size, int fd);
    /* The peer hung up or broke the protocol; the meeting has been ended. */
    void (*failed)(struct meeting *meeting, enum reason reason);
};

/* Takes over the connection `fd`. */
bool meeting_begin(struct meeting *meeting, int fd, const struct meeting_ops *ops);
bool meeting_send(struct meeting *meeting, const void *data, size_t size, int fd);

/* Closes the connection and releases meeting->peer: peer_copy() it first to keep it. */
void meeting_end(struct meeting *meeting);
