/* Memory for the library, which may run inside malloc or a signal handler and so cannot call it.
 * A pool hands out objects of one size. Its memory is never returned or given another type, so a
 * stale pointer still reads an object of that type. The caller locks. */
#pragma once

#include "base/base.h"

#define POOL_CHUNK_SIZE ((size_t)64 * 1024)

struct pool_chunk {
    struct pool_chunk *next;
    uint32_t used; /* objects ever handed out */
    OWN_LINE char objects[];
};

struct pool {
    struct pool_chunk *chunks;
    size_t object_size;
    void *free; /* linked through each object's last word */
};

#define POOL_OF(type) {.object_size = sizeof(type)}

/* A new object is zeroed. A reused one is as pool_put() got it, but for its last word. */
void *pool_get(struct pool *pool);
void pool_put(struct pool *pool, void *object);

/* Visits every object, free ones too. It needs no lock. `break` leaves one chunk only. */
#define pool_each(type, name, pool)                                                                \
    for (struct pool_chunk *chunk_ = load_acquire(&(pool)->chunks); chunk_; chunk_ = chunk_->next) \
        for (type *name = (type *)chunk_->objects, *end_ = name + load_acquire(&chunk_->used);     \
             name < end_; name++)

/* Zeroed private pages, or NULL. */
void *pages_get(size_t size);
void pages_put(void *pages, size_t size);

/* The bytes that pages_get() has out. */
extern uint64_t pages_total;
