/* The contract between datagram sockets and paths; the rules of path.h hold here too.
 *
 * A hot socket has a flow on each path that wants one, all at once, and the real socket stays in
 * use beside them. Each datagram takes exactly one of these ways. The socket layer merges them by
 * time, and makes the names and control messages. */
#pragma once

#include "base/clock.h"
#include "control/stats.h"
#include "path/path.h"

/* An address as the program names it. */
struct datagram_name {
    struct address address;
    uint32_t scope; /* sin6_scope_id */
};

/* How a datagram came. */
struct datagram_route {
    struct address source, destination;
    uint32_t ifindex;
    struct in_addr specific; /* IPv4's ipi_spec_dst */
};

struct datagram {
    const char *data;
    const struct datagram_route *route;
    uint64_t stamp; /* datagram_now() at its arrival; about then will do unless `stamps` is on */
    uint32_t size;
    bool after_kernel; /* the real socket may hold older datagrams of the same sender */
};

static inline uint64_t datagram_now(void)
{
    return clock_read(CLOCK_REALTIME);
}

/* What paths may know of a socket. It changes with both locks held, and outlives its flows. Options
 * that are not here either make no difference to a path or keep the socket on the kernel. */
struct datagram_socket {
    uint64_t cookie;
    struct address local, peer; /* peer.port is 0 unless it is connected */
    uint32_t receive_limit;     /* SO_RCVBUF */
    uint32_t device;            /* SO_BINDTOIFINDEX */
    bool ipv6;                  /* AF_INET6, which may carry IPv4 too */
    bool stamps;                /* the program reads times of arrival */
    bool packet_info;           /* the program reads IP_PKTINFO */
    bool shares_port;           /* SO_REUSEADDR or SO_REUSEPORT has been set */
    bool may_not_fragment;      /* the program has set how to treat the path's MTU */

    uint32_t kernel_reads; /* datagrams taken from the real socket; under the receiving lock */

    /* These two change under leaf_lock as well. */
    bool only_joined[2]; /* IP_MULTICAST_ALL is off; IPV6_MULTICAST_ALL is */
    struct stats_group *groups;

    /* IP_MULTICAST_IF, which the kernel does not give back whole. */
    uint32_t multicast_ifindex;
    struct in_addr multicast_source;

    void *owner;
    void (*notify)(void *owner); /* asks for a tick; safe on any thread, and after close */
};

/* The socket layer reads these fields after open, tick, changed and retreat. */
struct datagram_flow {
    const struct datagram_path *path;
    bool carries;        /* datagrams can take this path, so waits must ask it */
    bool sends_only;     /* ...but none can arrive by it */
    bool listens;        /* it wants `heard`, and the real socket's datagrams stamped for merging */
    uint8_t reason;      /* enum reason: why it does not carry */
    bool suspects_error; /* set by peek, cleared by its caller: the real socket may have one */
    /* These may change at any time. */
    uint32_t drops;    /* datagrams that the path dropped */
    uint32_t diverted; /* the kernel's drops that were none: the path took those datagrams */
};

enum datagram_look {
    DATAGRAM_NONE,
    DATAGRAM_FOUND,
    DATAGRAM_IN_KERNEL, /* none, but one has gone to the real socket since the last look */
    DATAGRAM_COMING,    /* none, but a sender is in mid-send and may not wake a sleeper */
};

/* Calls marked "optional" may be NULL. */
struct datagram_path {
    enum shunt_path id;

    /* Both. The socket is hot and bound. NULL if the path has no use for it, or no memory. */
    struct datagram_flow *(*open)(const struct datagram_socket *socket, int fd);
    /* Both. An option, the peer or, if `group` is not NULL, only the membership of that group has
     * changed. What was received before is still delivered. */
    void (*changed)(struct datagram_flow *flow, int fd, const struct in6_addr *group);
    /* Optional; with no lock, and may wait briefly. A socket, hot or not, has just begun to compete
     * for datagrams that are sent to this address. */
    void (*contested)(const struct address *address);

    /* Sending: a plain datagram, with no flag or control message that matters. It is offered to
     * each flow in turn, carrying or not, and takes the kernel if all return false. */
    bool (*send)(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                 struct iov_cursor data, size_t size);
    /* Optional. The kernel's result for a datagram that `send` refused. */
    void (*sent_kernel)(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                        long result);

    /* Receiving. Gives the oldest datagram, and the same one until it is consumed. */
    enum datagram_look (*peek)(struct datagram_flow *flow, struct datagram *datagram);
    /* False if another process took it first: discard the copy. With `lend`, its bytes must stay
     * where they are until `reclaim`. */
    bool (*consume)(struct datagram_flow *flow, bool lend);
    /* Optional; a path without it is never asked to lend. */
    void (*reclaim)(struct datagram_flow *flow);
    /* Optional. The program has received a datagram through the kernel, while `listens`. */
    void (*heard)(struct datagram_flow *flow, const struct datagram_route *route, uint64_t stamp);
    /* Optional. When the sender of what peek gave last used the kernel, or 0 if that was heard. */
    uint64_t (*unheard)(struct datagram_flow *flow);
    /* A count that changes when a datagram arrives, for edge-triggered waits. */
    uint64_t (*arrivals)(struct datagram_flow *flow);
    /* As in struct sock_ops. */
    void (*arm)(struct datagram_flow *flow, struct sleep_plan *plan);
    bool (*bells)(struct datagram_flow *flow, void (*visit)(void *context, struct bell_pull pull),
                  void *context);

    /* On the service thread. `due`, with neither lock, says whether `tick`, with both, has work,
     * and sets `*again` if it wants to be asked at the next tick rather than the next sweep. */
    bool (*due)(struct datagram_flow *flow, uint64_t now, bool *again);
    void (*tick)(struct datagram_flow *flow, int fd, uint64_t now);

    /* Optional; both. Whether a write-back would keep the order, whatever the real socket holds. */
    bool (*keeps_order)(struct datagram_flow *flow, int fd);
    /* Optional, and without the socket's locks: puts what has arrived where a child can read it. */
    void (*before_fork)(struct datagram_flow *flow);
    /* Both. One step back to the kernel: the flow takes nothing new. RETREAT_STRANDED while peek
     * still has datagrams to give. `handing` means that code which cannot peek may read next. */
    enum retreat_result (*retreat)(struct datagram_flow *flow, int fd, bool handing);
    /* Both, in a fork child. Only receiving, retreat and close follow. */
    void (*inherit)(struct datagram_flow *flow);
    /* Both. Frees the flow in any state. `fd` may be -1; `shared` if, after a fork, another process
     * may still have the socket. */
    void (*close)(struct datagram_flow *flow, int fd, bool shared);
};

extern const struct datagram_path local_datagram_path, wire_datagram_path;

/* Three of the local path's calls by name, so that link-time optimisation can inline them. */
bool local_datagram_send(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                         struct iov_cursor data, size_t size);
enum datagram_look local_datagram_peek(struct datagram_flow *flow, struct datagram *datagram);
bool local_datagram_consume(struct datagram_flow *flow, bool lend);

/* Just after a peek that found nothing: a word, or NULL. Until another call is made on the
 * receiving side, no peek will find anything while that word is `*value`. */
const uint32_t *local_datagram_quiet_word(struct datagram_flow *flow, uint32_t *value);

/* Counts this process's kernel sends by destination port, so that a path can set `after_kernel`. */
extern uint32_t datagram_kernel_sends[1024];

static inline uint32_t *datagram_sends_to(uint16_t port)
{
    return &datagram_kernel_sends[port % COUNT_OF(datagram_kernel_sends)];
}
