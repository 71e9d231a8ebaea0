/* A position in a program's iovec array. The caller never moves it past the array's total size. */
#pragma once

#include <string.h>
#include <sys/uio.h>

#include "base/base.h"

struct iov_cursor {
    const struct iovec *iov;
    size_t skip;
};

/* Small messages are the common case, and a call to memcpy costs as much as their copy. */
static ALWAYS_INLINE void copy_bytes(void *restrict to, const void *restrict from, size_t size)
{
    char *t = to;
    const char *f = from;

    if (size > 64 || size < 8) {
        memcpy(t, f, size);
    } else if (size >= 32) {
        memcpy(t, f, 32);
        memcpy(t + size - 32, f + size - 32, 32);
    } else if (size >= 16) {
        memcpy(t, f, 16);
        memcpy(t + size - 16, f + size - 16, 16);
    } else {
        memcpy(t, f, 8);
        memcpy(t + size - 8, f + size - 8, 8);
    }
}

/* Steps over the next contiguous piece of at most `size` bytes, which is not 0, and returns it. */
static ALWAYS_INLINE struct iovec iov_next(struct iov_cursor *at, size_t size)
{
    while (at->skip == at->iov->iov_len)
        *at = (struct iov_cursor){at->iov + 1, 0};

    /* The base may be NULL, for a read that only discards. */
    struct iovec piece = {(void *)((uintptr_t)at->iov->iov_base + at->skip),
                          min_u64(size, at->iov->iov_len - at->skip)};
    at->skip += piece.iov_len;
    return piece;
}

static ALWAYS_INLINE void iov_gather(struct iov_cursor *at, void *to, size_t size)
{
    for (size_t done = 0; done < size;) {
        struct iovec piece = iov_next(at, size - done);
        copy_bytes((char *)to + done, piece.iov_base, piece.iov_len);
        done += piece.iov_len;
    }
}

static ALWAYS_INLINE void iov_scatter(struct iov_cursor *at, const void *from, size_t size)
{
    for (size_t done = 0; done < size;) {
        struct iovec piece = iov_next(at, size - done);
        copy_bytes(piece.iov_base, (const char *)from + done, piece.iov_len);
        done += piece.iov_len;
    }
}

static inline void iov_advance(struct iov_cursor *at, size_t size)
{
    while (size)
        size -= iov_next(at, size).iov_len;
}
