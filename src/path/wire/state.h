/* What the files of the device layer share. */
#pragma once

#include "path/wire/device.h"
#include "proc/hidden.h"

/* Our end of a BPF ring buffer. Its data is mapped twice in a row, so no record wraps. */
struct ring {
    uint64_t *consumer;
    const uint64_t *producer;
    const uint8_t *data;
};

struct wire_bell {
    struct hidden descriptor;
    struct ring ring;
    int tid; /* of the thread that has it */
};

/* One of an AF_XDP socket's four rings. */
struct queue_ring {
    uint32_t *producer, *consumer;
    void *entries;
};

struct queue {
    struct hidden socket;
    struct queue_ring receive, fill, send, completion;
    uint8_t *frames;
    struct wire_backlog *backlog;
    uint32_t returned; /* what `backlog` was last told */
    struct lock send_lock;
    uint8_t device;
    bool zero_copy;
    bool stalled; /* the device was busy, and frames wait for another kick */
};

extern struct wire {
    struct wire_shared *shared; /* NULL until the first claim */
    struct ring ring;
    uint64_t
        position; /* in the ring; stored under wire_lock, after what lies before is delivered */
    unsigned queue_count;
    struct hidden link, datagram_socket, stream_socket;
    struct hidden loops[2];              /* raw sockets of IPv4 and IPv6, for a write-back */
    struct queue *senders[WIRE_DEVICES]; /* a dedicated device's first */

    /* Under wire_lock. */
    struct wire_tap *to_flush;
    struct wire_tap *taps[WIRE_SLOTS];
    uint64_t published;
    unsigned next_slot;

    struct wire_bell bells[WIRE_BELLS];
    struct queue queues[WIRE_QUEUES];
} wire;

/* open.c */

/* Meets the keeper if that is still to do. A stream needs `bells`. Descriptors arrive at the lowest
 * free numbers, which a program may count on, so only its own threads do this, inside a call. */
enum reason wire_open(bool bells);

/* Memory of a descriptor's that a fork child does not get, or NULL. */
void *wire_map_shared(int fd, size_t size, uint64_t offset, bool writable);

/* tap.c: in a fork child. */
void wire_forget_bell(void);

/* pump.c */

/* Under wire_lock: delivers the ring's records up to a position's low 32 bits. Returns false if it
 * met one that is still being written. */
bool wire_pump_ring(uint32_t until);

/* Under wire_lock. `ip` has record->size bytes. */
void wire_deliver(const struct wire_record *record, const uint8_t *ip);

/* queue.c */

/* Takes over both descriptors. */
bool queue_open(struct queue *queue, int socket, int frames);

/* Does what the driver is waiting for, and returns whether frames have arrived. */
bool queue_poll(struct queue *queue);

/* Under wire_lock. */
void queue_pump(struct queue *queue);

/* Under send_lock. Returns room for a frame, which queue_send() then sends, or NULL. */
uint8_t *queue_room(struct queue *queue);
void queue_send(struct queue *queue, size_t size);
