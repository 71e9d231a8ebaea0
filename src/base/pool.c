#include "base/pool.h"

#include <sys/mman.h>

#include "base/sys.h"

uint64_t pages_total;

void *pages_get(size_t size)
{
    long pages = sys(mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages < 0)
        return NULL;
    fetch_add(&pages_total, size);
    return (void *)pages;
}

void pages_put(void *pages, size_t size)
{
    sys(munmap, pages, size);
    fetch_sub(&pages_total, size);
}

static void **link_of(const struct pool *pool, void *object)
{
    return (void **)((char *)object + pool->object_size) - 1;
}

void *pool_get(struct pool *pool)
{
    void *object = pool->free;
    if (object) {
        pool->free = *link_of(pool, object);
        *link_of(pool, object) = NULL;
        return object;
    }

    struct pool_chunk *chunk = pool->chunks;
    if (!chunk || sizeof *chunk + (chunk->used + 1) * pool->object_size > POOL_CHUNK_SIZE) {
        chunk = pages_get(POOL_CHUNK_SIZE);
        if (!chunk)
            return NULL;
        chunk->next = pool->chunks;
        store_release(&pool->chunks, chunk);
    }
    object = chunk->objects + chunk->used * pool->object_size;
    store_release(&chunk->used, chunk->used + 1);
    return object;
}

void pool_put(struct pool *pool, void *object)
{
    *link_of(pool, object) = pool->free;
    pool->free = object;
}
