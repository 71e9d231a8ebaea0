/* TCP on the wire: a flow joins the engine to a tap. stream.c takes the connection over and hands
 * it back, stream_data.c moves its bytes and runs its timers, and stream_option.c knows its
 * options. */
#pragma once

#include "base/list.h"
#include "path/wire/connection.h"
#include "path/wire/device.h"

struct wire_stream {
    struct flow flow;
    struct wire_tap tap;

    /* Guards the engine and the fields down to `route`. It nests inside wire_lock. */
    struct lock lock;
    bool running;    /* otherwise the engine is left alone, and segments become leftovers */
    bool unattended; /* segments came while the program was away */
    bool ending;     /* a FIN or the like waits among the leftovers */
    bool cork;       /* the program's option; the engine's also stands for MSG_MORE */
    struct connection *connection; /* NULL until it is taken over */
    uint64_t deadline;             /* the engine's */
    uint64_t last_fin;             /* the start and size of the last one among the leftovers */
    uint64_t now;                  /* the last time that it was told */
    struct wire_route route;

    bool called, away; /* whether the program has come since the last tick, and the one before */
    uint8_t looks;
    struct link hurried; /* under wire_lock */
    size_t size;         /* of the connection's memory */
    struct stream_ends ends;
    uint32_t process_generation;
    bool translated; /* NAT has changed its packets */
    bool keepalive;
    uint64_t patience; /* how long the kernel would let the peer be out of reach, or FOREVER */
    uint64_t unreachable_since;
    struct tcp_counters counted; /* the part that the statistics have */

    /* The firewall's word on the connection must be newer than these. */
    uint64_t opened_at, probed_at;
    uint32_t generation, segments_in;
    void *pool_link;
};

static inline struct wire_stream *wire_stream_of(struct flow *flow)
{
    return container_of(flow, struct wire_stream, flow);
}

static inline bool generation_holds(uint32_t generation)
{
    return (wire_generation() - generation) % WIRE_MILD_STEP == 0;
}

static inline bool wire_stream_has_route(const struct wire_stream *stream)
{
    return clock_coarse() < stream->route.expires && generation_holds(stream->route.generation);
}

/* stream.c */

/* Under the lock: brings the socket's statistics up to date. */
void wire_stream_count(struct wire_stream *stream);

/* stream_data.c */

extern const struct wire_tap_ops wire_stream_tap_ops;

void wire_stream_after_fork(void);

/* Runs the engine, with any ACK that it is delaying if `acknowledge`. */
void wire_stream_run(struct wire_stream *stream, bool acknowledge);

/* Delivers what has arrived and runs the timers that are due. */
void wire_stream_advance(struct wire_stream *stream);

/* Tells wire_stream_settle() not to wait for it. */
void wire_stream_ended(struct wire_stream *stream);

/* After the tap is released. */
void wire_stream_stop_hurrying(struct wire_stream *stream);

enum send_result wire_stream_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                                  bool more, size_t *sent);
void wire_stream_push(struct flow *flow, int fd);
bool wire_stream_writable(struct flow *flow);
void wire_stream_peek(struct flow *flow, struct stream_view *view);
bool wire_stream_consume(struct flow *flow, const struct stream_view *view, size_t size);
unsigned wire_stream_ready(struct flow *flow, struct edges *edges);
void wire_stream_arm(struct flow *flow, struct sleep_plan *plan);

/* stream_option.c */

/* Before the socket is frozen. */
struct tcp_options wire_stream_read_options(struct wire_stream *stream, int fd);

bool wire_stream_honours(int level, int name);
void wire_stream_set_option(struct flow *flow, int fd, int level, int name);
void wire_stream_amend_option(struct flow *flow, int level, int name, void *value, size_t size);
