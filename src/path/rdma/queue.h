/* One stream's share of an adapter: a reliable queue pair and its two rings.
 *
 * Each stream has a protection domain of its own, in which only its receiving ring can be written
 * from outside and nothing can be read. So no key, guessed or not, takes a peer anywhere else. */
#pragma once

#include "base/reason.h"
#include "path/rdma/ledger.h"
#include "proc/hidden.h"

/* It bounds the descriptors that one wait sleeps on. */
#define RDMA_MOST_QUEUES 256
#define RDMA_MOST_DEPTH 256

struct rdma_queue {
    struct ibv_qp *pair;
    struct ibv_cq *sent, *received;
    char *ring;           /* the receiving one */
    uint32_t depth;       /* of each work queue */
    uint32_t most_inline; /* bytes */
    uint32_t most_message;
    struct hidden channel_fd; /* readable once `received` has an event */

    struct rdma_device *device;
    struct ibv_comp_channel *channel;
    struct ibv_pd *domain;
    struct ibv_mr *send_region, *receive_region;
    uint32_t send_ring, receive_ring; /* their sizes */
    enum ibv_mtu mtu;
};

/* These allocate and may take milliseconds. One thread at a time makes them, with no lock held. */

/* Opens descriptors, so it runs on a thread of the program's. Close the queue whatever it returns.
 */
enum reason rdma_queue_open(struct rdma_queue *queue, struct rdma_ledger *ledger);
bool rdma_queue_connect(struct rdma_queue *queue, const struct rdma_ledger *ledger);
void rdma_queue_close(struct rdma_queue *queue);

/* An adapter that breaks or vanishes need not fail its requests, and may tell of it only by an
 * event. The first reads the events of all; the second is safe on any thread. */
void rdma_queue_hear_devices(void);
bool rdma_queue_is_broken(const struct rdma_queue *queue);

/* A fork child cannot use its parent's devices. If a thread was inside libibverbs at the fork, it
 * cannot use the library either, whose locks that thread may have held. */
void rdma_queue_after_fork(bool in_library);

/* The data path. The caller holds a lock. Each returns false if the queue has failed. */

bool rdma_queue_post(struct rdma_queue *queue, struct ibv_send_wr *request);

/* Lets `count` more messages arrive. They need no buffer: their bytes go to the ring. */
bool rdma_queue_expect(struct rdma_queue *queue, unsigned count);

/* Empties the channel, and asks for an event at the next arrival. */
bool rdma_queue_arm(struct rdma_queue *queue);
