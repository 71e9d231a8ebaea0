/* What the engine's files ask of each other. */
#pragma once

#include <string.h>

#include "proto/tcp/tcp.h"

#define INITIAL_SEGMENTS 10

/* The position nearest to `near` that has this sequence number. */
static inline uint64_t position_of(uint32_t seq, uint64_t near)
{
    return near + (uint64_t)(int64_t)(int32_t)(seq - (uint32_t)near);
}

static inline void queue_store(struct tcp *tcp, const struct tcp_queue *queue, uint64_t position,
                               const void *bytes, size_t size)
{
    struct iovec spans[2];

    tcp_spans(tcp, queue, position, size, spans);
    memcpy(spans[0].iov_base, bytes, spans[0].iov_len);
    if (unlikely(spans[1].iov_len))
        memcpy(spans[1].iov_base, (const char *)bytes + spans[0].iov_len, spans[1].iov_len);
}

/* An empty ring starts again at its first byte, so that light traffic touches one page. */
static inline void queue_rewind(struct tcp_queue *queue)
{
    if (queue->head == queue->tail)
        store_release(&queue->origin, queue->tail);
}

static inline uint64_t flight_end(const struct tcp_flight *flight)
{
    return flight->start + flight->size;
}

/* receive.c */
void receive_data(struct tcp *tcp, const struct segment *segment, uint64_t start, uint64_t now);
void receive_hurry(struct tcp *tcp);
bool receive_has_sacks(const struct tcp *tcp);
void receive_fill_sacks(const struct tcp *tcp, struct segment *segment);
uint16_t receive_window(const struct tcp *tcp);
void receive_announced(struct tcp *tcp, const struct segment *segment, bool with_data);

/* flights.c: the scoreboard */
void flights_append(struct tcp *tcp, uint32_t size, uint64_t now);
struct tcp_flight *flights_isolate(struct tcp *tcp, uint64_t start, uint64_t end);
void flights_mark(struct tcp *tcp, struct tcp_flight *flight, bool sacked, bool lost);
void flights_drop_before(struct tcp *tcp, uint64_t position);
void flights_join_sacked(struct tcp *tcp);
void flights_lose_all(struct tcp *tcp);

#define flights_each(name, tcp)                                        \
    for (struct tcp_flight *name = (tcp)->flights + (tcp)->send.first; \
         name < (tcp)->flights + (tcp)->send.last; name++)

/* recovery.c */
void recovery_ack(struct tcp *tcp, const struct segment *segment, uint64_t ack, uint64_t now);
void recovery_resent(struct tcp *tcp, struct tcp_flight *flight, uint64_t now);
void recovery_detect_loss(struct tcp *tcp, uint64_t now);
void recovery_timeout(struct tcp *tcp);
void recovery_arm(struct tcp *tcp, uint64_t now);
uint64_t recovery_rto(const struct tcp *tcp);

/* cubic.c */
void cubic_sample(struct tcp *tcp, uint64_t rtt);
void cubic_grow(struct tcp *tcp, uint32_t acknowledged, uint64_t now);
void cubic_reduce(struct tcp *tcp);
void cubic_restart(struct tcp *tcp, uint64_t idle);
