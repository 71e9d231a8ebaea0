#include <string.h>
#include <sys/mman.h>

#include "base/bulk.h"
#include "workload/workload.h"

#define RING_SIZE ((size_t)1024 * 1024)

/* The reader copies one while the writer copies the next. */
#define RING_CHUNK ((size_t)32 * 1024)

#define FETCH_AHEAD 1024
#define STREAM_LAG (3 * MICROSECOND)

/* Neighbouring lines are fetched in pairs, so each cursor has two. */
#define OWN_PAIR alignas(2 * CACHE_LINE)

static struct ring {
    OWN_PAIR uint64_t tail;
    OWN_PAIR uint64_t head;
    OWN_PAIR char bytes[RING_SIZE];
} *rings;

/* This process's own cursors, and what it last saw of the other's. */
static uint64_t sent, seen_head, received, seen_tail;
static struct bulk bulk;

/* The part of each ring that is used: small messages do best when it stays in the nearest cache. */
static size_t used;

void ring_open(void)
{
    used = axes.test == TEST_PINGPONG && axes.size <= 1024 ? RING_SIZE / 64
           : axes.size <= 64                               ? RING_SIZE / 4
                                                           : RING_SIZE;
    rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (rings == MAP_FAILED)
        err(1, "cannot map the rings");
}

static size_t piece(uint64_t cursor, size_t wanted, size_t possible)
{
    return min_u64(min_u64(wanted, possible), min_u64(RING_CHUNK, used - (cursor & (used - 1))));
}

size_t ring_send(bool is_client, const char *from, size_t size)
{
    struct ring *ring = &rings[is_client];

    while (sent - seen_head > used - min_u64(size, RING_CHUNK))
        seen_head = load_acquire(&ring->head);
    size = piece(sent, size, RING_CHUNK);
    if (size >= BULK_LEAST)
        bulk_copy(&bulk, ring->bytes + (sent & (used - 1)), from, size);
    else
        memcpy(ring->bytes + (sent & (used - 1)), from, size);
    store_release(&ring->tail, sent += size);
    if (size <= FETCH_AHEAD && sent - seen_head < used - FETCH_AHEAD)
        for (size_t back = 0; back < size; back += CACHE_LINE)
            prefetch_for_writing(ring->bytes + ((sent + FETCH_AHEAD - back) & (used - 1)));
    return size;
}

size_t ring_receive(bool is_client, char *to, size_t size)
{
    struct ring *ring = &rings[!is_client];
    const char *from = ring->bytes + (received & (used - 1));

    /* A reader that keeps up with a stream takes each line from the writer half filled. */
    if (seen_tail == received && axes.test == TEST_STREAM && size < BULK_LEAST &&
        (seen_tail = load_acquire(&ring->tail)) - received < BULK_LEAST)
        for (uint64_t end = clock_now() + STREAM_LAG; clock_now() < end;)
            cpu_relax();

    /* The message's line is fetched beside the cursor's, not after it. */
    while (seen_tail == received) {
        __builtin_prefetch(from);
        seen_tail = load_acquire(&ring->tail);
    }
    size = piece(received, size, seen_tail - received);
    memcpy(to, from, size);
    store_release(&ring->head, received += size);
    return size;
}
