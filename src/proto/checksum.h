/* The Internet checksum (RFC 1071). A sum is kept wide and in memory order until it is folded, so a
 * folded sum is stored in a header as it is. */
#pragma once

#include <string.h>

#include "base/base.h"

/* Only the last piece of a message may have an odd size. */
static inline uint64_t checksum_add(uint64_t sum, const void *data, size_t size)
{
    const uint8_t *at = data;
    uint32_t word = 0;

    for (; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        sum += word;
    }
    uint8_t rest[sizeof word] = {size > 0 ? at[0] : 0, size > 1 ? at[1] : 0, size > 2 ? at[2] : 0};
    memcpy(&word, rest, sizeof word);
    return sum + word;
}

static inline uint16_t checksum_fold(uint64_t sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)(sum + (sum >> 16));
}
