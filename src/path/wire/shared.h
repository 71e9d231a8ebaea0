/* What the BPF programs, the keeper and the library share. Each process that uses the wire has its
 * own programs, ring and copy of `struct wire_shared`. All three come from one build. */
#pragma once

#include <stdint.h>

#define WIRE_SLOTS 4096
#define WIRE_DEVICES 8
#define WIRE_QUEUES 32
#define WIRE_BELLS 8
#define WIRE_RING_SIZE (8U << 20)
#define WIRE_LINK_HEADER_MAX 32
#define WIRE_ETHERNET_SIZE 14
#define LOOPBACK_IFINDEX 1

/* How long the kernel's, and so the firewall's, word on a flow holds. */
#define WIRE_TRUST_NS 1000000000

/* A slot's `state`. One word holds all three, so that a packet is counted, and finds the tap open
 * or a thread asleep, in one step. */
#define WIRE_OPEN 1U
#define WIRE_BELL(n) (0x100U << (n))
#define WIRE_ANY_BELL (WIRE_BELL(WIRE_BELLS) - WIRE_BELL(0))
#define WIRE_TAKEN_SHIFT 32

/* BPF's side of a tap. */
struct wire_slot {
    alignas(64) uint64_t state;

    alignas(64) uint32_t passed; /* datagrams that the socket filter left to the kernel */
    uint32_t epoch;              /* the library raises it to take back all admissions */
    uint16_t serial;             /* of the claim: what names an earlier one is void */
    bool stamps;                 /* note the time of arrival */
    bool rings;                  /* an epoll set watches its bit of `set_bells` */
    bool heard; /* the kernel has delivered it a datagram from one of the devices */
    bool sole;  /* no other socket can be owed its unicast datagrams */
};

/* As struct bell in path/path.h. Slot n has bit n % 64 of bell n / 64. */
struct wire_set_bell {
    alignas(64) uint64_t ready;
    alignas(64) uint64_t asleep;
};

/* Keeps XDP from overrunning an AF_XDP socket. */
struct wire_backlog {
    alignas(64) uint32_t given;
    alignas(64) uint32_t returned;
};

struct wire_device {
    uint32_t ifindex; /* 0 past the last */
    bool ethernet;
    bool unfinished; /* it is virtual: see packet_verify() */
};

struct wire_shared {
    uint32_t owner;      /* a robust futex of the program's: see WIRE_OWNER_DIED */
    uint32_t generation; /* grows when something changes that routes and admissions rest on */
    bool detached;       /* the keeper has let the program go */
    bool ipsec;          /* only the kernel can tell which packets a policy lets in */
    struct wire_device devices[WIRE_DEVICES];
    alignas(64) uint64_t learn[1024]; /* cookies of sockets, each at its own value modulo 1024 */
    struct wire_set_bell set_bells[WIRE_SLOTS / 64];
    struct wire_backlog backlogs[WIRE_DEVICES * WIRE_QUEUES];
    struct wire_slot slots[WIRE_SLOTS];
};

/* A change of routes, neighbours or memberships, or an ICMP error for UDP, moves the generation on
 * by this much. A connection then only learns its route again; for any other step it goes back to
 * the kernel. */
#define WIRE_MILD_STEP 0x10000U

#define WIRE_OWNER_DIED 0x40000000

/* What names a tap. */
struct wire_name {
    uint16_t slot, serial;
};

/* Addresses are as in struct address, ports in network order. A connection has no ifindex. */
struct wire_key {
    uint32_t source[4], destination[4];
    uint16_t source_port, destination_port;
    uint32_t ifindex;
};

struct wire_flow {
    struct wire_name name;
    uint32_t stamp;   /* the generation plus the slot's epoch, when `seen` was set */
    uint64_t expires; /* of the admission of a flow of datagrams */
    bool seen;        /* a packet like this has gone from the device to the kernel */
};

enum wire_record_kind {
    WIRE_RECORD_RAW,    /* a packet as it came */
    WIRE_RECORD_MERGED, /* segments that receive offload has checked and joined: no checksum fits */
    WIRE_RECORD_DIVERTED, /* a datagram from the socket filter, and so checked by the kernel */
    WIRE_RECORD_ROUTE,    /* the headers, the link's first, of a packet that the kernel sent */
};

/* In the ring. An IP packet follows. */
struct wire_record {
    struct wire_name name;
    uint8_t kind, device, link_size;
    uint32_t size;
    union {
        uint32_t passed;
        uint32_t generation; /* of a route */
    };
    uint64_t time; /* CLOCK_TAI */
};

/* XDP writes this over a frame's two Ethernet addresses. */
struct wire_label {
    struct wire_name name;
    uint32_t passed;
    uint32_t ring_position; /* what lies before it in the ring is older than the frame */
};

/* A dedicated device has an AF_XDP socket on each of its first queues. Each has frames of its own
 * to receive in, and after those some to send from. */
#define WIRE_FRAME_SIZE 4096U
#define WIRE_FRAME_ROOM (WIRE_FRAME_SIZE - 256)
#define WIRE_RECEIVE_FRAMES 1024U
/* With zero copy the driver needs the rest, to receive the kernel's traffic. */
#define WIRE_BACKLOG_MAX (WIRE_RECEIVE_FRAMES / 4 * 3)
#define WIRE_SEND_FRAMES 256U
#define WIRE_FRAMES_SIZE ((WIRE_RECEIVE_FRAMES + WIRE_SEND_FRAMES) * WIRE_FRAME_SIZE)

/* Requests to the keeper's KEEPER_WIRE service. */
enum wire_op {
    WIRE_OP_OPEN,  /* replies with the descriptors of enum wire_open_fd */
    WIRE_OP_BELLS, /* replies with WIRE_BELLS descriptors */
    WIRE_OP_QUEUE, /* makes the next queue: replies with wire_queue_reply, its socket and frames */
    WIRE_OP_CLAIM, /* a wire_name and a socket */
};

enum wire_open_fd {
    WIRE_FD_SHARED,
    WIRE_FD_RING,
    WIRE_FD_DATAGRAMS, /* these two send */
    WIRE_FD_STREAMS,
    WIRE_FD_LOOP_V4, /* raw sockets */
    WIRE_FD_LOOP_V6, /* absent on a host without IPv6 */
    WIRE_OPEN_FDS,
};

struct wire_queue_reply {
    uint8_t device, index;
    bool zero_copy;
};
