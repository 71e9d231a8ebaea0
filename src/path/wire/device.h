/* The wire's device layer, under both datagrams and streams. It hides whether an interface is
 * shared or dedicated.
 *
 * Receiving: a socket claims a **tap**. While the tap is steered, BPF takes the socket's packets
 * away from the kernel, and wire_pump() checks them and hands them to the tap.
 *
 * Sending: we keep no routes or neighbours. BPF copies the headers of a packet that the kernel
 * itself sends from the socket, and we repeat them. Such a **route** has passed the routing rules,
 * the firewall and NAT. It goes stale after a second, or as soon as any of those, a neighbour or a
 * link changes or an ICMP error arrives; then the kernel must carry the flow until it is learned
 * again. */
#pragma once

#include <sys/uio.h>

#include "base/reason.h"
#include "control/keeper.h"
#include "path/path.h"
#include "path/wire/shared.h"
#include "proc/lock.h"
#include "proto/packet.h"

/* Valid during the callback only. The checksums hold. A TCP packet may be many segments merged. */
struct wire_frame {
    struct packet packet;
    int ifindex;
    uint32_t passed;  /* how many datagrams had been left to the kernel before this one */
    uint64_t arrival; /* CLOCK_TAI; 0 unless the slot asks for it */
    bool diverted;    /* from the socket filter, so the kernel has counted it as a drop */
};

struct wire_route {
    uint64_t expires; /* 0 in a route that was never learned */
    uint32_t generation;
    int ifindex;
    uint16_t next_id;
    uint8_t device, link_size, size;
    uint8_t headers[WIRE_LINK_HEADER_MAX + IPV6_HEADER_SIZE]; /* the link's, then IP's */
};

struct wire_tap;

/* These run on whichever thread pumps, under wire_lock. They may call wire_send(), wire_learn() and
 * wire_route_fresh(), and nothing else here. */
struct wire_tap_ops {
    void (*deliver)(struct wire_tap *tap, const struct wire_frame *frame);
    /* Optional: once after a burst of deliver(). */
    void (*flush)(struct wire_tap *tap);
    /* `sent` has the kernel's headers as they left, after any NAT, but not the payload. */
    void (*learned)(struct wire_tap *tap, const struct wire_route *route,
                    const struct packet *sent);
};

/* Embed it, zeroed, and set `ops`. It must not move while it is claimed. In a fork child it is
 * dead, and every call ignores it. */
struct wire_tap {
    const struct wire_tap_ops *ops;
    struct wire_slot *slot; /* NULL unless claimed */
    struct wire_tap *next_flush;
    uint64_t cookie;
    uint32_t pumped;
    uint16_t index, serial;
    bool flush_due;
};

extern struct lock wire_lock;

/* Claims a tap, not yet steered, for a bound UDP socket or a connected TCP one. It waits for the
 * keeper: some tens of microseconds, but tens of milliseconds for the first in a process. */
enum reason wire_claim(struct wire_tap *tap, int fd);

/* Unsteers the tap and gives it up. No callback follows. */
void wire_release(struct wire_tap *tap);

/* Neither makes a system call. wire_unsteer() returns once all that was taken is delivered. */
void wire_steer(struct wire_tap *tap);
void wire_unsteer(struct wire_tap *tap);

/* Delivers what has arrived, for all taps. With nothing there it costs a few loads. */
void wire_pump(void);

/* Delivers the tap's packets, waiting for any that BPF is still copying. Returns a mark, with which
 * wire_unsteer_at() succeeds only if no packet has been taken since. */
uint64_t wire_catch_up(struct wire_tap *tap);
bool wire_unsteer_at(struct wire_tap *tap, uint64_t mark);

/* Before a thread sleeps on a steered tap: delivers what has arrived, and adds a descriptor to the
 * plan that only this thread's taps make readable. It fails if too many threads sleep on the wire.
 * wire_disarm() is for all threads. */
bool wire_arm(struct wire_tap *tap, struct sleep_plan *plan);
void wire_disarm(struct wire_tap *tap);

/* Asks for the route of the next packet that the kernel sends from the socket, a bare ACK too. No
 * answer comes if that leaves by another interface, in fragments or with IP options. */
void wire_learn(struct wire_tap *tap);
void wire_stop_learning(struct wire_tap *tap);

/* Grows with each change that makes routes stale. Only for a process with a claimed tap. */
uint32_t wire_generation(void);

bool wire_route_fresh(const struct wire_route *route);

struct wire_packet {
    const void *header; /* UDP's or TCP's; its length and checksum fields are filled in for it */
    size_t header_size;
    const struct iovec *payload; /* at most WIRE_PIECES_MAX */
    size_t pieces, payload_size; /* at most WIRE_PAYLOAD_MAX */
    uint16_t segment_size;       /* TCP's: a larger payload is cut up, by the device if it can */
};

#define WIRE_PIECES_MAX 8
#define WIRE_PAYLOAD_MAX (65535 - IPV6_HEADER_SIZE - TCP_HEADER_MAX - WIRE_LINK_HEADER_MAX)

/* Never blocks. Returns 0, or -errno if the packet did not leave. The caller locks the route. */
int wire_send(struct wire_route *route, const struct wire_packet *packet);

/* keeper_call() on the link that the taps use. When the program dies, datagrams return to the
 * kernel at once. Connections stay steered until the keeper's other services have heard of it. */
int wire_keeper_call(const struct keeper_message *request, struct keeper_message *reply);
