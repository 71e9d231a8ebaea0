#include <string.h>
#include <sys/mman.h>

#include "workload/workload.h"

#define RING_SIZE ((size_t)256 * 1024)
#define RING_CHUNK ((size_t)16 * 1024) /* the reader copies one while the writer copies the next \
                                        */

/* Neighbouring lines are fetched in pairs, so each cursor has two. */
#define OWN_PAIR _Alignas(2 * CACHE_LINE)

static struct ring {
    OWN_PAIR uint64_t tail;
    OWN_PAIR uint64_t head;
    OWN_PAIR char bytes[RING_SIZE];
} * rings;

/* This process's own cursors, and what it last saw of the other's. */
static uint64_t sent, seen_head, received, seen_tail;

void ring_open(void)
{
    rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (rings == MAP_FAILED)
        err(1, "cannot map the rings");
}

static size_t piece(uint64_t cursor, size_t wanted, size_t possible)
{
    return min_u64(min_u64(wanted, possible), min_u64(RING_CHUNK, RING_SIZE - cursor % RING_SIZE));
}

size_t ring_send(bool is_client, const char *from, size_t size)
{
    struct ring *ring = &rings[is_client];

    while (sent - seen_head > RING_SIZE - min_u64(size, RING_CHUNK))
        seen_head = load_acquire(&ring->head);
    size = piece(sent, size, RING_CHUNK);
    memcpy(ring->bytes + sent % RING_SIZE, from, size);
    store_release(&ring->tail, sent += size);
    return size;
}

size_t ring_receive(bool is_client, char *to, size_t size)
{
    struct ring *ring = &rings[!is_client];

    while (seen_tail == received)
        seen_tail = load_acquire(&ring->tail);
    size = piece(received, size, seen_tail - received);
    memcpy(to, ring->bytes + received % RING_SIZE, size);
    store_release(&ring->head, received += size);
    return size;
}
