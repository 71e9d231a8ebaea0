/* Keeps a connection's first bytes, for a path that proves its peer by them. */
#include "sock/stream.h"

static struct pool openings = POOL_OF(union {
    struct opening opening;
    void *pool_link[sizeof(struct opening) / sizeof(void *) + 1];
});

struct opening *stream_opening(struct stream *stream)
{
    if (!load_acquire(&stream->opening)) {
        struct opening *opening = heap_get(&openings);
        if (opening && !compare_swap(&stream->opening, NULL, opening))
            heap_put(&openings, opening);
    }
    return load_acquire(&stream->opening);
}

void stream_forget_opening(struct stream *stream)
{
    if (stream->opening)
        heap_put(&openings, exchange(&stream->opening, NULL));
}

/* Bytes that never passed through memory stay zero, and the proof then fails. */
void stream_note_opening(struct stream *stream, const struct io *io)
{
    struct opening *opening = stream_opening(stream);

    if (!opening || io->result <= 0 || (!io->sending && (io->flags & MSG_PEEK)))
        return;

    struct opening_half *half = io->sending ? &opening->sent : &opening->received;
    size_t size = min_u64((size_t)io->result, OPENING_SIZE - half->size);
    if (!io->transfer && (io->sending || !(io->flags & MSG_TRUNC)))
        iov_gather(&(struct iov_cursor){io->message->msg_iov, 0}, half->bytes + half->size, size);
    half->size += size;
}
