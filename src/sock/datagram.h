/* UDP sockets: the semantics of datagrams, written once for every path. */
#pragma once

#include "path/datagram.h"
#include "sock/sock.h"

#define DATAGRAM_PATHS 2

/* What the program has asked to be told with each datagram. */
enum report {
    REPORT_MICROSECONDS = 1, /* SO_TIMESTAMP */
    REPORT_NANOSECONDS = 2,  /* SO_TIMESTAMPNS */
    REPORT_TIMESTAMPING = 4,
    REPORT_DROPS = 8,     /* SO_RXQ_OVFL */
    REPORT_ROUTE_V4 = 16, /* IP_PKTINFO */
    REPORT_ROUTE_V6 = 32, /* IPV6_RECVPKTINFO */
};

/* Made when a socket turns hot or is given an option that paths must know. */
struct datagram_details {
    struct datagram_socket socket;
    uint32_t timestamping;         /* the program's own SO_TIMESTAMPING, while ours is borrowed */
    uint32_t kernel_drops;         /* as last seen */
    uint32_t path_drops, diverted; /* of flows that are gone */
    uint32_t kernel_calls;         /* self.kernel_calls when the kernel was last asked */
    int32_t kernel_older; /* bytes in the real socket that are older than all on the paths */
    uint32_t kernel_run;  /* of peeks that found it older */
    uint32_t drops_told;  /* by the last SO_RXQ_OVFL */
    uint32_t drops_seen;  /* the kernel's count when a datagram was last late */
    uint64_t lost_before; /* what was sent earlier and is still unheard will not come */
    uint64_t kernel_head; /* the stamp of the real socket's first datagram, or 0 if not known */
    const struct thread *kernel_reader; /* the last to take one from it */
    bool gave_up;                       /* on a sender that stopped in mid-send */
    uint64_t messages, quiet_since;
    void *pool_link;
};

/* Flags are whole bytes, since the two sides write them under different locks. */
struct datagrams {
    const uint32_t *quiet_word; /* spares a poll of many sockets the way to each one's log */
    uint32_t quiet_value;
    struct datagram_flow *flows[DATAGRAM_PATHS]; /* those that exist come first */
    struct datagram_details *details;
    struct datagram_flow *peeked; /* the program has seen its next datagram, which must come next */
    struct address peer;          /* while it is cold, only the port */

    int32_t run;       /* counts down to when the kernel is asked in any case */
    uint8_t reports;   /* enum report */
    uint8_t borrowed;  /* enum report: turned on in the real socket for our own use */
    uint8_t mode;      /* enum datagram_mode */
    uint8_t fruitless; /* times in a row that it had nothing */
    bool kernel_peeked;
    bool lent;
    bool took; /* the last call got a datagram from a path */

    bool corked, sent_fast;
    bool error_due;    /* a kernel send may have drawn an error, which comes before any data */
    bool stamps_sends; /* SO_TIMESTAMPING asks for that, which only the kernel can do */
    bool reuses;       /* SO_REUSEADDR or SO_REUSEPORT has been set */
    bool ipv6;
};

enum datagram_mode {
    DATAGRAM_KERNEL_ONLY,
    DATAGRAM_MUST_BORROW, /* a flow listens, as soon as no plain call is left in the kernel */
    DATAGRAM_MERGING,
};

static_assert(sizeof(struct datagrams) <= sizeof((struct sock *)0)->state, "it lives there");

static inline struct datagrams *datagrams_of(struct sock *sock)
{
    return (struct datagrams *)sock->state;
}

#define each_flow(name, datagrams)                               \
    for (struct datagram_flow **at_ = (datagrams)->flows, *name; \
         at_ < (datagrams)->flows + DATAGRAM_PATHS && (name = *at_); at_++)

#define datagram_call(flow, call, ...)                                                         \
    (likely((flow)->path == &local_datagram_path) ? local_datagram_##call(flow, ##__VA_ARGS__) \
                                                  : (flow)->path->call(flow, ##__VA_ARGS__))

/* datagram.c. The first two are for inside a change. */
struct datagram_details *datagram_details(struct sock *sock);
/* Tells the flows that the socket, or only its membership of `group`, has changed. */
void datagram_changed(struct sock *sock, int fd, const struct in6_addr *group);
/* sock_warm(), with no lock. */
void datagram_warm(struct sock *sock, int fd, size_t bytes);
/* With no lock. A bound socket that hears only its own groups may never get hot by traffic, yet
 * senders to its port must be able to ask it. */
void datagram_promote_if_selective(struct sock *sock, int fd);

/* datagram_send.c, datagram_receive.c and datagram_merge.c */
enum io_status datagram_send(struct sock *sock, struct io *io);
enum io_status datagram_receive(struct sock *sock, struct io *io);
unsigned datagram_ready(struct sock *sock, unsigned events, struct edges *edges);
long datagram_unread(struct sock *sock, int fd);
/* With no lock. Each gives an IO_BATCH to the kernel whole, or returns false if a path needs to see
 * its datagrams one by one. */
bool datagram_send_batch(struct sock *sock, struct io *io);
bool datagram_receive_batch(struct sock *sock, struct io *io);

/* datagram_option.c */
long datagram_set_option(struct sock *sock, int fd, int level, int name, const void *value,
                         socklen_t size);
long datagram_get_option(struct sock *sock, int fd, int level, int name, void *value,
                         socklen_t *size);
void datagram_forget_groups(struct datagram_socket *socket);
/* Makes the real socket report when and how each datagram came, and undoes that. */
void datagram_borrow(struct datagrams *datagrams, int fd);
void datagram_give_back(struct datagrams *datagrams, int fd);

/* datagram_message.c: names and control messages. */

/* A kernel receive made with our own name and control buffers. */
struct overheard {
    struct msghdr message;
    union socket_name name;
    alignas(struct cmsghdr) char control[512];
    unsigned hidden;             /* enum report: what the program has not asked for */
    struct datagram_route route; /* these three are 0 if the kernel did not say */
    uint64_t stamp;
    uint32_t drops;
};

void overheard_prepare(struct overheard *heard, const struct datagrams *datagrams,
                       struct iovec *iov, size_t count);
void overheard_parse(struct overheard *heard, struct datagrams *datagrams);
/* Gives the program what the kernel would have, without our borrowing. `datagrams` is NULL if the
 * socket has been closed. */
void overheard_pass_on(const struct overheard *heard, struct datagrams *datagrams,
                       struct msghdr *message);

/* The enum report of a control message, or 0. */
unsigned datagram_report_of(int level, int type);

void message_put_name(struct msghdr *message, const struct datagram_route *route, bool ipv6);
void message_put_reports(struct msghdr *message, struct datagrams *datagrams,
                         const struct datagram_route *route, uint64_t stamp);

/* How many datagrams the socket has lost, on every path. */
uint32_t datagram_drops(const struct datagrams *datagrams, uint32_t kernel_drops);
uint32_t datagram_kernel_drops(int fd);

/* Under table_lock. */
void datagram_before_fork(struct sock *sock);
