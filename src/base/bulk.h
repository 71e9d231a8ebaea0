/* Copies large pieces into a lane. Between cores that share a cache, plain stores are twice as fast
 * as stores that go straight to memory; between chiplets or sockets they are three times slower.
 * Threads move, so each sender times both now and then, and uses the faster. */
#pragma once

#include "base/base.h"

#define BULK_LEAST ((size_t)16 * 1024)

struct bulk {
    uint32_t pieces;
    uint32_t cost[2]; /* nanoseconds for BULK_LEAST bytes: through the cache, and past it */
};

/* `size` is at least BULK_LEAST. The bytes are ordered before any later store. */
void bulk_copy(struct bulk *bulk, char *to, const char *from, size_t size);
