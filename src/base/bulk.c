#include "base/bulk.h"

#include <string.h>

#include "base/clock.h"

#if defined(__x86_64__)
#include <emmintrin.h>

#define TIME_EVERY 8
#define TRY_OTHER_EVERY 64

static void copy_past_cache(char *to, const char *from, size_t size)
{
    size_t at = -(uintptr_t)to % CACHE_LINE;

    memcpy(to, from, at);
    for (; at + CACHE_LINE <= size; at += CACHE_LINE)
        for (size_t i = at; i < at + CACHE_LINE; i += sizeof(__m128i))
            _mm_stream_si128((void *)(to + i), _mm_loadu_si128((const void *)(from + i)));
    memcpy(to + at, from + at, size - at);
    _mm_sfence();
}

void bulk_copy(struct bulk *bulk, char *to, const char *from, size_t size)
{
    /* The reader pays for memory too, so that way has to win clearly. */
    bool past = bulk->cost[1] && bulk->cost[1] * 3 < bulk->cost[0] * 2;
    uint64_t start = ++bulk->pieces % TIME_EVERY ? 0 : clock_now();

    past ^= bulk->pieces % TRY_OTHER_EVERY == 0;
    if (past)
        copy_past_cache(to, from, size);
    else
        memcpy(to, from, size);
    if (!start)
        return;

    /* An interrupt can only make a copy look slow, so a cost falls at once and rises by steps. */
    uint64_t cost = (clock_now() - start) * BULK_LEAST / size, known = bulk->cost[past];
    bulk->cost[past] = (uint32_t)min_u64(cost, known ? known + known / 4 + 1 : MILLISECOND);
}
#else
void bulk_copy(struct bulk *bulk, char *to, const char *from, size_t size)
{
    (void)bulk;
    memcpy(to, from, size);
}
#endif
