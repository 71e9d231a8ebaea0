/* A socket's datagrams from the wire. Whoever pumps puts them in, and the socket's reader takes
 * them out. A fork child shares the memory, so that each datagram is read once by one of the two.
 */
#pragma once

#include "path/datagram.h"

struct letter {
    struct datagram_route route;
    uint64_t stamp;
    uint32_t size;   /* of `data`; INBOX_WRAP says that the next letter is at the start */
    uint32_t passed; /* see struct wire_frame */
    char data[];
};

#define INBOX_WRAP UINT32_MAX

struct inbox {
    OWN_LINE uint64_t head;
    uint64_t tail;
    uint64_t capacity; /* a power of two */
    bool spread;       /* a backlog has touched more than its first pages */
    OWN_LINE char letters[];
};

/* Returns an inbox that can hold `limit` bytes, with the letters of `old`, which may be NULL. That
 * is `old` itself if it is large enough or memory is short. Nobody else may be using it. */
struct inbox *inbox_fit(struct inbox *old, uint32_t limit);
void inbox_free(struct inbox *inbox);

/* Returns false if it holds `limit` bytes already. */
bool inbox_put(struct inbox *inbox, uint32_t limit, const struct letter *letter, const void *data);

/* Gives back the memory of a past backlog. It counts as putting. */
void inbox_trim(struct inbox *inbox);

/* The oldest letter, or NULL. `*position` is for inbox_take(). */
const struct letter *inbox_peek(struct inbox *inbox, uint64_t *position);

/* Returns false if another process has taken it. */
bool inbox_take(struct inbox *inbox, uint64_t position, uint32_t size);
