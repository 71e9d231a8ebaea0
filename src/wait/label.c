/* The kernel tells a set's entries apart only by their data, so a watch can be plugged only if no
 * other entry has the same. For that we note each entry's data, of any kind of descriptor. */
#include <fcntl.h>

#include "proc/process.h"
#include "wait/set.h"

#define LEAST_LABELS 512

/* Zero, as in fresh pages, stands for no entry, so it must be data that no program chooses. */
static uint64_t label_of(uint64_t data)
{
    return data ^ UINT64_C(0x9e3779b97f4a7c15);
}

void set_free_labels(struct set *set)
{
    if (set->labels)
        pages_put(set->labels, set->label_room * sizeof *set->labels);
}

static bool grow_labels(struct set *set, size_t fd)
{
    size_t room = max_u64(LEAST_LABELS, 2 * (fd - fd % LEAST_LABELS));
    uint64_t *labels = process.sandboxed ? NULL : pages_get(room * sizeof *labels);

    if (!labels)
        return false;
    if (set->labels)
        memcpy(labels, set->labels, set->label_room * sizeof *labels);
    set_free_labels(set);
    set->labels = labels;
    set->label_room = room;
    return true;
}

void set_note_entry(struct set *set, int fd, const struct epoll_event *event)
{
    if ((size_t)fd < set->label_room || (event && grow_labels(set, (size_t)fd)))
        set->labels[fd] = event ? label_of(event->data.u64) : 0;
    else if (event)
        set->labels_lost = true;
}

bool watch_has_twin(const struct watch *watch)
{
    struct set *set = watch->set;
    uint64_t label = label_of(watch->data);

    for (size_t fd = 0; fd < set->label_room; fd++) {
        if (likely(set->labels[fd] != label) || (int)fd == watch->watcher.fd)
            continue;
        /* We do not follow the closing of every kind of descriptor. */
        if (sys(fcntl, fd, F_GETFD) >= 0)
            return true;
        set->labels[fd] = 0;
    }
    return set->labels_lost;
}
