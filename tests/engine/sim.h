/* Two engines, the programs on them and the network between them, in seeded simulated time. */
#pragma once

#include "proto/tcp/tcp.h"
#include "support/test.h"

struct network {
    uint64_t delay, jitter;       /* one way; jitter keeps the order */
    unsigned loss, reorder, copy; /* of a thousand segments */
    unsigned refuse;              /* of a thousand packets, by the device */
    uint64_t bytes_per_second;    /* 0 for no limit */
    uint32_t queue;               /* bytes that may wait for that limit */
    uint64_t down_from, down_until;
};

struct host {
    struct sim *sim;
    struct tcp *tcp;
    uint64_t to_send, written, read;
    uint32_t write_max, read_max;  /* each call takes a random size up to this */
    uint64_t pause_max, resume_at; /* between reads */
    uint64_t link_free_at, last_arrival;
};

struct sim {
    uint64_t seed, random, now;
    struct network network;
    struct host hosts[2];
    struct parcel *parcels; /* by time of arrival */
};

uint64_t random_below(uint64_t *state, uint64_t limit);

struct tcp_start usual_start(void);
/* An engine with buffers and default options. The caller frees it. */
struct tcp *engine_new(const struct tcp_start *start, uint64_t now);
/* Fails unless the engine's books add up. */
void engine_check(const struct tcp *tcp);

/* `start` describes the first host; the second mirrors it. */
void sim_init(struct sim *sim, uint64_t seed, const struct tcp_start *start);
/* Runs until both streams are read, checked and acknowledged. Returns the time that it took. */
uint64_t sim_run(struct sim *sim);
void sim_free(struct sim *sim);
