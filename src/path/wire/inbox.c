#include "path/wire/inbox.h"

#include <sys/auxv.h>
#include <sys/mman.h>

#include "base/sys.h"

#define LARGEST (sizeof(struct letter) + 65536)

/* An empty inbox starts again from the top, so a reader that keeps up touches a few lines of it. */
#define RESTART_AFTER 256

/* Inboxes begin at different places in a page, or their tops would fight for cache sets. */
#define COLOURS 4096

static_assert(sizeof(struct letter) == CACHE_LINE, "a wrap mark fits in any rest");

static uint64_t span(uint32_t size)
{
    return sizeof(struct letter) + ((size + CACHE_LINE - 1) & ~(CACHE_LINE - 1U));
}

static uint64_t offset_of(const struct inbox *inbox, uint64_t position)
{
    return position & (inbox->capacity - 1);
}

static struct letter *letter_at(struct inbox *inbox, uint64_t position)
{
    return (struct letter *)(inbox->letters + offset_of(inbox, position));
}

static uint64_t next_lap(const struct inbox *inbox, uint64_t position)
{
    return position - offset_of(inbox, position) + inbox->capacity;
}

struct inbox *inbox_fit(struct inbox *old, uint32_t limit)
{
    static uint32_t made;
    uint64_t capacity = 1, position;

    while (capacity < limit + 2 * LARGEST)
        capacity *= 2;
    if (old && old->capacity >= capacity)
        return old;
    long memory = sys(mmap, NULL, COLOURS + capacity, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory < 0)
        return old;

    struct inbox *inbox = (struct inbox *)(memory + fetch_add(&made, 1) * 7 * CACHE_LINE % COLOURS);
    inbox->capacity = capacity;
    for (const struct letter *letter; old && (letter = inbox_peek(old, &position));) {
        inbox_put(inbox, UINT32_MAX, letter, letter->data);
        inbox_take(old, position, letter->size);
    }
    inbox_free(old);
    return inbox;
}

void inbox_free(struct inbox *inbox)
{
    if (inbox)
        sys(munmap, (uintptr_t)inbox / COLOURS * COLOURS, COLOURS + inbox->capacity);
}

bool inbox_put(struct inbox *inbox, uint32_t limit, const struct letter *letter, const void *data)
{
    uint64_t head = load_acquire(&inbox->head), tail = inbox->tail, size = span(letter->size);

    if (head == tail && offset_of(inbox, tail) >= RESTART_AFTER) {
        /* The head moves first, and inbox_peek() reads it last, so the gap never shows. */
        head = tail = next_lap(inbox, tail);
        store_release(&inbox->head, head);
    }
    if (tail - head >= min_u64(limit, inbox->capacity - 2 * LARGEST))
        return false;
    if (offset_of(inbox, tail) + size > inbox->capacity) {
        letter_at(inbox, tail)->size = INBOX_WRAP;
        tail = next_lap(inbox, tail);
    }
    if (unlikely(offset_of(inbox, tail) + size > COLOURS))
        inbox->spread = true;
    struct letter *place = letter_at(inbox, tail);
    *place = *letter;
    copy_bytes(place->data, data, letter->size);
    store_release(&inbox->tail, tail + size);
    return true;
}

void inbox_trim(struct inbox *inbox)
{
    uintptr_t page = getauxval(AT_PAGESZ), first = (uintptr_t)inbox / page * page + page;

    if (!inbox->spread || load_acquire(&inbox->head) != inbox->tail)
        return;
    inbox->spread = false;
    sys(madvise, first, inbox->capacity + COLOURS - page, MADV_REMOVE);
}

const struct letter *inbox_peek(struct inbox *inbox, uint64_t *position)
{
    for (;;) {
        uint64_t tail = load_acquire(&inbox->tail), head = load_acquire(&inbox->head);
        if ((int64_t)(tail - head) <= 0)
            return NULL;
        const struct letter *letter = letter_at(inbox, head);
        *position = head;
        if (likely(letter->size != INBOX_WRAP))
            return letter;
        compare_swap(&inbox->head, head, next_lap(inbox, head));
    }
}

bool inbox_take(struct inbox *inbox, uint64_t position, uint32_t size)
{
    return compare_swap(&inbox->head, position, position + span(size));
}
