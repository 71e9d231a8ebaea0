/* A mock of the other end of the local path, written from docs/protocol.md. In these cases the
 * server runs under Shunt, and the client is the mock. */
#pragma once

#include "path/local/peer.h"
#include "proto/lane.h"
#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

#define BELLS_SIZE (BELL_COUNT * sizeof(struct bell) + sizeof(struct seating))
#define RINGS_OFFSET 4096
#define LANES_SIZE (RINGS_OFFSET + 2 * LANE_LARGE)

/* The messages of the end that connects, in order. */
enum {
    STEP_LIFE,
    STEP_BELLS,
    STEP_LANES,
    STEP_COUNT,
};

struct message {
    union {
        struct {
            uint32_t magic, version;
        };
        uint64_t cookie;
        uint8_t bytes[512];
    };
    size_t size;
    int fds[3];
    size_t fd_count;
};

extern const size_t step_memory[STEP_COUNT];

int sealed_memory(size_t size, int seals);
/* What an honest peer would send for its socket `fd`. */
struct message honest_message(int step, int fd);
/* Sends it if the other end still listens. */
void send_message(int meeting, const struct message *message);
/* Returns the descriptor that came with the next message, or -1. */
int receive_descriptor(int meeting);
void close_descriptors(const struct message *message);

/* The rendezvous for the loopback connection between these ports. */
int mock_listen(int port, int other_port);
int mock_connect(int port, int other_port);
int peer_port_of(int fd);
