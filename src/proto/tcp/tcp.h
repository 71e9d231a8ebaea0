/* The TCP engine: the established state of one connection, and nothing else.
 *
 * Segments and the time go in; segments and a deadline come out. tcp_input() never answers, so the
 * caller feeds it a whole burst and then calls tcp_output() once. Whatever ends a connection or is
 * rare (FIN, RST, urgent data, a peer that stays silent) becomes a verdict, and the caller hands
 * the connection back to the kernel.
 *
 * `struct tcp` holds no pointer, and its two buffers follow it in memory, so another process can
 * map it. That process may find it as a killed program left it: see struct tcp_queue.
 *
 * Positions are sequence numbers widened to 64 bits, so they compare as plain integers. */
#pragma once

#include <sys/uio.h>

#include "base/clock.h"
#include "proto/tcp/segment.h"

#define TCP_FLIGHTS_MAX 1024
#define TCP_ISLANDS_MAX 256
#define TCP_STATE_SIZE ((size_t)40 * 1024)

enum tcp_verdict {
    TCP_RUNNING,
    TCP_UNUSUAL, /* the last segment is for the kernel: FIN, RST or urgent data */
    TCP_STALLED, /* the peer does not acknowledge; the kernel knows why, and when to give up */
    TCP_IDLE,
};

/* What the handshake agreed. SACK is required. */
struct tcp_terms {
    uint16_t local_port, peer_port;
    uint16_t mss; /* payload of a full segment, after the timestamp option */
    uint8_t send_scale, receive_scale;
    bool stamps;
    uint32_t stamp_offset; /* our timestamp, less the time in milliseconds */
};

/* What the program and the device ask for. It may change between any two calls. */
struct tcp_options {
    uint32_t send_limit, receive_limit; /* bytes; the buffers' sizes bound them too */
    uint32_t unsent_limit;              /* TCP_NOTSENT_LOWAT */
    uint32_t burst_limit;               /* the most payload in one packet, for offload */
    bool no_delay, cork;
    uint64_t stall_limit, idle_limit; /* the time until each verdict, or FOREVER */
};

/* A byte ring. The byte at position P lies at (P - origin) mod size.
 *
 * Each field changes by one store, `tail` and `size` only after the bytes are in place and `origin`
 * only while the ring is empty. So the queue is whole after any instruction. */
struct tcp_queue {
    uint64_t head, tail, origin;
    uint32_t size;   /* a power of two */
    uint32_t offset; /* of the bytes, from the start of struct tcp */
};

struct tcp_range {
    uint64_t start, end;
};

/* Bytes that were last sent together. The flights cover all unacknowledged bytes, in order. */
struct tcp_flight {
    uint64_t start, sent_at;
    uint32_t size;
    bool sacked, lost, resent;
};

/* Bytes received beyond a hole. */
struct tcp_island {
    uint64_t start, end;
    uint64_t touched; /* the count of segments when it last grew */
};

enum tcp_timer {
    TCP_TIMER_NONE,
    TCP_TIMER_REORDER,
    TCP_TIMER_PROBE,
    TCP_TIMER_RETRANSMIT,
    TCP_TIMER_PERSIST,
};

struct tcp_sender {
    struct tcp_queue queue; /* from the oldest unacknowledged byte to the last accepted one */
    uint64_t next;
    uint64_t high; /* stored before a packet leaves: the peer has seen nothing beyond it */
    uint64_t edge, edge_seq; /* the end of the peer's window, and the segment that gave it */
    uint32_t widest_window;
    uint32_t capacity;      /* the most that the queue's size can be */
    uint32_t sacked, lost;  /* bytes in such flights */
    uint32_t first, last;   /* flights[first] up to flights[last] are in use */
    uint64_t small_end;     /* the end of the last short segment, for Nagle's rule */
    uint64_t push_end;      /* bytes before it are not held back */
    uint64_t corked_at;     /* 0 unless the cork holds bytes back */
    uint64_t asked_at;      /* the queue's tail when data last came in */
    uint64_t sent_at;       /* when data last left */
    uint64_t waiting_since; /* the last progress, or the first byte queued after it */
    uint64_t retry_at;      /* 0 unless the device refused a packet */
    uint64_t timer_at;
    enum tcp_timer timer;
    uint8_t backoff;
    bool forced;   /* one segment may leave whatever the congestion window says */
    bool bursting; /* the last new data was a large packet */
    bool deferred; /* the rest waits a moment, to fill the next one */
};

struct tcp_recovery {
    uint64_t srtt, rtt_variance, min_rtt;
    bool guessed; /* there has been no sample yet */
    uint64_t end; /* recovery lasts until this is acknowledged; 0 outside it */
    bool after_timeout;

    /* RACK: the delivered flight that was sent last. */
    uint64_t newest_sent_at, newest_end, newest_rtt;
    uint64_t highest_delivered;
    uint64_t widened_until;
    uint8_t reorder_steps, reorder_persist;
    bool reordering;

    bool probed;        /* a tail loss probe has left since the last delivery */
    uint64_t probe_end; /* the end of a probe that was a retransmission, or 0 */

    /* For undoing a recovery that proves needless. */
    uint64_t undo_start; /* 0 when there is none to undo */
    uint32_t undo_window, undo_threshold;
    uint32_t undo_bytes; /* retransmitted, and not reported as duplicates */
    uint32_t undo_stamp;
};

struct tcp_cubic {
    uint32_t window, threshold;
    uint64_t limited_until; /* the window may grow until this is acknowledged */
    uint64_t epoch;         /* 0 until congestion avoidance begins */
    double peak, reno, plateau_seconds;
    uint64_t round_end, round_rtt;
    uint32_t round_samples;
};

struct tcp_receiver {
    struct tcp_queue queue; /* from the first unread byte to the next one expected */
    uint64_t acknowledged;
    uint64_t edge, high_edge; /* the end of the window, as last announced and at its furthest */
    uint64_t ack_at;          /* FOREVER when no ACK is owed, 0 when it is owed at once */
    uint64_t owed_since;
    uint64_t heard_at, challenged_at;
    uint64_t recent_at; /* when `recent` was taken; 0 before the first stamp */
    uint32_t recent;
    uint32_t island_count;
    struct tcp_range duplicate; /* to report by D-SACK, unless empty */
    uint8_t quick_acks;
    bool interactive; /* the program answers, so an ACK can wait for its data */
};

struct tcp_counters {
    uint64_t segments_in, bytes_in, acks_out;
    uint64_t bytes_out; /* acknowledged */
    uint64_t retransmissions, timeouts;
};

struct tcp {
    struct tcp_terms terms;
    struct tcp_options options;
    enum tcp_verdict verdict;
    struct tcp_sender send;
    struct tcp_receiver receive;
    struct tcp_recovery recovery;
    struct tcp_cubic cubic;
    struct tcp_counters counters;
    struct tcp_flight flights[TCP_FLIGHTS_MAX];
    struct tcp_island islands[TCP_ISLANDS_MAX];
};

static_assert(sizeof(struct tcp) <= TCP_STATE_SIZE, "the buffers follow the state");

/* A connection as another stack left it. */
struct tcp_start {
    struct tcp_terms terms;
    uint32_t send_size, receive_size; /* of the buffers: powers of two */
    uint32_t send_seq, receive_seq;   /* the first unacknowledged and the first unread byte */
    uint32_t queued, sent, unread;    /* bytes at the start of each buffer; `sent` of `queued` */
    uint32_t send_window, receive_window;
    uint32_t congestion_window, threshold; /* bytes */
    uint64_t srtt, rtt_variance;           /* 0 if unknown */
};

/* One segment, or with more than `mss` bytes a burst for the device to cut up. */
struct tcp_packet {
    uint8_t header[TCP_HEADER_MAX];
    uint32_t header_size, size, mss;
    struct iovec payload[2];
};

/* Returns false if the device has no room; the engine then tries again shortly. */
typedef bool tcp_emit(void *context, struct tcp_packet *packet);

/* `tcp` is zeroed memory: TCP_STATE_SIZE bytes, then the send buffer, then the receive buffer. The
 * caller sets the options before any other call. */
void tcp_init(struct tcp *tcp, const struct tcp_start *start, uint64_t now);

void tcp_input(struct tcp *tcp, const struct segment *segment, uint64_t now);

/* Runs the timers and sends all that is due. Feed it waiting segments first. */
void tcp_output(struct tcp *tcp, uint64_t now, tcp_emit *emit, void *context);

/* When tcp_output() is next needed, unless another call comes first. */
uint64_t tcp_deadline(const struct tcp *tcp);

/* The bytes that tcp_write() would take. */
size_t tcp_room(const struct tcp *tcp);

/* Whether poll should report room: as in Linux, only once a good part of the buffer is free. */
bool tcp_writable(const struct tcp *tcp);

/* Queues bytes for which there is room. */
void tcp_write(struct tcp *tcp, const void *bytes, size_t size, uint64_t now);

/* Lets all that is queued leave, past the cork and Nagle's rule. */
void tcp_push(struct tcp *tcp);

/* Drops bytes that the program has read from the receive queue. */
void tcp_consume(struct tcp *tcp, size_t size);

/* Makes an ACK that is being delayed due at once. */
void tcp_hasten_ack(struct tcp *tcp);

static inline size_t tcp_queued(const struct tcp_queue *queue)
{
    return queue->tail - queue->head;
}

/* Finds `size` bytes of a queue from `position` on. The second span is empty unless they wrap. */
static inline void tcp_spans(struct tcp *tcp, const struct tcp_queue *queue, uint64_t position,
                             size_t size, struct iovec out[2])
{
    char *bytes = (char *)tcp + queue->offset;
    size_t at = (position - queue->origin) & (queue->size - 1);
    size_t first = min_u64(size, queue->size - at);

    out[0] = (struct iovec){bytes + at, first};
    out[1] = (struct iovec){bytes, size - first};
}

static inline uint32_t tcp_stamp(const struct tcp_terms *terms, uint64_t now)
{
    return (uint32_t)(now / MILLISECOND) + terms->stamp_offset;
}
