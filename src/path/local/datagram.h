/* The local path for datagrams. docs/local-datagrams.md has the protocol.
 *
 * A sender has an outlet for each busy destination: a log, and the members that read it. A member
 * has a seat for each log. The members of a log never change: it ends, and a new one is offered. */
#pragma once

#include "path/datagram.h"
#include "path/local/peer.h"
#include "proto/datagram_log.h"

/* A gate is a seat's ticket in the high half, so that a slot's next owner is never mistaken for it,
 * and these flags. Only the member writes it. */
enum gate {
    GATE_BELL = 1,    /* ring the slot's bell */
    GATE_STAMPS = 2,  /* the member reads or compares the records' times */
    GATE_ASLEEP = 4,  /* a thread sleeps in the kernel */
    GATE_UNHEARD = 8, /* the kernel has not yet delivered a datagram of this log's to the member */
    GATE_CLOSED = 16,
    GATE_RETURN = 32, /* closed, and asking for what is unread to be written back */
};

/* In a cursor's offset: the sender is writing back from there. */
#define CURSOR_CLAIMED 1

#define GATE_TICKET(gate) ((gate) >> 32)

#define PROPOSAL_MOST 16

/* Comes with the log, and asks about sockets that may be the other process's. */
struct proposal {
    uint64_t sender; /* its socket's cookie */
    struct address source, destination;
    uint32_t ifindex; /* of multicast */
    uint32_t start;
    uint64_t cookies[PROPOSAL_MOST]; /* 0 where unused */
};

enum answer_kind {
    ANSWER_NOT_MINE,
    ANSWER_REFUSED,
    ANSWER_DEAF,      /* the kernel would give it nothing; it announces if that changes */
    ANSWER_BYSTANDER, /* it hears the group only while some other socket has joined */
    ANSWER_MEMBER,
    ANSWER_EXCLUSIVE, /* a member that shares its port with nobody */
};

/* The reply is one for each of the proposal's places. */
struct answer {
    uint32_t kind; /* enum answer_kind */
    uint32_t slot, ticket;
    uint32_t limit; /* SO_RCVBUF */
};

/* A member, as its sender knows it. */
struct member {
    OWN_LINE struct member *next;
    const uint64_t *gate;
    uint64_t ticket; /* as in the gate */
    struct bell_pull pull;
    struct peer peer;
    struct seat_cursor *cursor;
    uint32_t limit;
    uint32_t uid;
    uint64_t cookie;
    void *pool_link;
};

/* What a meeting yields. */
struct feed {
    struct log_writer writer;
    struct member *members;
    bool exclusive; /* its one member is, so the census has nothing to find */
    uint32_t member_count;
    uint32_t generation, mark;  /* of the census */
    struct address destination; /* never a wildcard */
};

enum outlet_state {
    OUTLET_IDLE,
    OUTLET_OFFERING, /* the rendezvous thread ends this, under leaf_lock */
    OUTLET_OPEN,
};

enum turnout {
    SOME_AWAY,   /* would not see a record now */
    ALL_POLLING, /* none has a bell */
    ALL_AWAKE,
};

struct outlet {
    OWN_LINE struct datagram_name to;
    struct outlet *next; /* in its bucket */
    uint8_t state;       /* enum outlet_state */
    uint8_t flags;       /* enum log_flag, for the next record */
    uint8_t turnout;     /* enum turnout, for the last datagram */
    bool full;           /* and waiting for room has not helped */
    bool probe_put_off;
    uint32_t second;       /* in which a datagram last took the kernel, or was last sent at all */
    uint32_t kernel_sends; /* *datagram_sends_to() at the last record */
    uint32_t size_most;
    uint64_t last_sent; /* by datagram_now() */
    uint32_t populated;
    struct feed feed;

    struct local_flow *flow;
    struct offer *offer;
    uint64_t refused_at, kernel_sent_at; /* a datagram, and one that the kernel then took */
    uint64_t retry_at;
    uint8_t failures;
    void *pool_link;
};

struct seat {
    OWN_LINE struct seat *next;
    const char *log;
    struct seat_cursor *cursor;
    union log_cursor at, after; /* of the record that peek gave */
    uint32_t start;
    uint32_t hints;
    uint16_t flags; /* of that record */
    bool heard;     /* through the kernel, since the last probe */
    bool stalled;   /* its sender stopped in mid-send */
    bool wary;      /* the gate has changed, perhaps too late for a sender with an intent */
    bool ended;
    struct link in_line;
    uint64_t stamp; /* of its next record */
    uint32_t pass;  /* during or after which that was found */
    struct datagram_route route;

    uint64_t *gate;
    uint32_t ticket;
    int slot;
    uint64_t since;           /* older datagrams prove nothing about the socket as it is now */
    uint64_t heard_at;        /* the stamp of the last that came through the kernel */
    union log_cursor counted; /* as far as `arrivals` has looked */
    struct peer peer;
    void *pool_link;
};

struct local_flow {
    OWN_LINE struct datagram_flow flow;
    struct seat *seats;
    struct seat *current; /* has the oldest record, or is the only one */
    bool has_one_seat, leaving;
    struct outlet *first;
    struct outlet **buckets; /* in place of `first`, once there is a second */

    struct list line; /* other seats that have a record, oldest first */
    uint32_t passes;
    const struct datagram_socket *socket;
    uint64_t arrivals;
    uint32_t outlet_count, clock_hand;
    uint32_t announcements; /* of the census, at the last tick */
    uint32_t open_outlets;
    uint64_t return_until;
    struct seat *lender;
    bool armed, ringing, inherited;

    /* Under leaf_lock. */
    struct seat *new_seats;
    uint32_t seat_count;
    struct link advertised;
    uint32_t generation; /* of the process that it is advertised by */
    bool was_deaf, closed;
    uint8_t refusal; /* enum reason: why the last offer failed */

    struct job job;
    struct source listener;
    uint32_t epoch; /* in which `listener` is open */
    void *pool_link;
};

static inline struct local_flow *local_flow_of(struct datagram_flow *flow)
{
    return container_of(flow, struct local_flow, flow);
}

static inline void local_flow_notify(const struct local_flow *flow)
{
    flow->socket->notify(flow->socket->owner);
}

/* Roughly: a shift is enough. */
static inline uint32_t second_of(uint64_t now)
{
    return (uint32_t)(now >> 30);
}

/* outlet.c and outlet_send.c: sending. */
struct outlet *outlet_find(struct local_flow *flow, const struct datagram_name *to);
/* Offers a log to a destination that has none, when it is time to. `outlet` may be NULL. */
void outlet_approach(struct local_flow *flow, int fd, const struct datagram_name *to,
                     struct outlet *outlet);
/* Ends the log if its members are no longer just the sockets that the kernel would deliver to. */
void outlet_review(struct outlet *outlet, int fd);
/* `fd` is -1 if the socket can no longer send as it did. */
void outlet_end(struct outlet *outlet, int fd);
void outlet_sent_kernel(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                        long result);
/* Ends the logs that have lost a member. */
void outlets_review(struct local_flow *flow, int fd);
void outlets_free(struct local_flow *flow, int fd);

/* offer.c: the sender's part of the meeting. */
void offer_begin(struct outlet *outlet, int fd);
void offer_withdraw(struct outlet *outlet);
/* Rings for the members that are awake. */
void feed_ring(const struct feed *feed);
/* Frees a feed. Unless it is `ours`, and not a parent process's, the members are not told. */
void feed_end(struct feed *feed, bool ours);

/* seat.c: receiving. */
void seat_reclaim(struct datagram_flow *flow);
void seat_heard(struct datagram_flow *flow, const struct datagram_route *route, uint64_t stamp);
uint64_t seat_unheard(struct datagram_flow *flow);
uint64_t seat_arrivals(struct datagram_flow *flow);
/* Sets or clears flags in its gate. */
void seat_mark(struct seat *seat, uint64_t flags, bool on);
/* Closes it, when the kernel might no longer deliver what it holds. */
void seat_dismiss(struct seat *seat);
/* Whether nothing is left in it, and nothing can come. It needs no lock. */
bool seat_is_spent(const struct seat *seat);

/* advert.c: the member's part of the meeting. */
#define ADVERT_NAME "udp/%llu"
/* Returns a flow that senders can find by its socket's cookie, or NULL. */
struct local_flow *advert_open(const struct datagram_socket *socket);
void advert_withdraw(struct local_flow *flow);
/* Frees the flow. */
void advert_close(struct local_flow *flow);
/* With `keep_slot`, another process may go on reading from its cursor. */
void seat_free(struct seat *seat, bool keep_slot);
