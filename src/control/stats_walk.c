#include "control/stats_walk.h"

#include <stdio.h>

#define ZERO_TRIES 8

struct walker {
    struct stats_walk *walk;
    enum stats_request request;
    uint32_t generation;
    size_t steps;
};

/* Brent's way to notice that a list runs in a circle. */
struct trail {
    const void *mark;
    size_t length;
};

static bool may_step(struct walker *walker, struct trail *trail, const void *next)
{
    if (next == trail->mark || ++walker->steps > STATS_RECORDS_MOST)
        return false;
    trail->length++;
    if ((trail->length & (trail->length - 1)) == 0)
        trail->mark = next;
    return true;
}

#define SPAN(type, first, last)                  \
    (struct counter_span){offsetof(type, first), \
                          (offsetof(type, last) - offsetof(type, first)) / 8 + 1}

struct counter_span stats_counters(enum stats_tag tag)
{
    if (tag == TAG_PROCESS)
        return SPAN(struct stats_process, closed_sent, retreats);
    if (tag == TAG_SOCKET)
        return SPAN(struct stats_socket, sent, poll_misses);
    return SPAN(struct stats_thread, spin_ns, wakeups);
}

/* The program counts without atomics, so it may write an old sum over our zero. */
static void zero_counters(struct stats_walk *walk, char *theirs, struct stats_record *record)
{
    static const uint64_t zero;
    struct counter_span span = stats_counters(record->tag);

    for (size_t at = span.from; span.count--; at += sizeof zero) {
        uint64_t *counter = (uint64_t *)((char *)&record->process + at), old = *counter;

        /* The library copies these from the kernel's count, which cannot be reset. */
        if (counter ==
            (record->tag == TAG_PROCESS ? &record->process.closed_drops : &record->socket.drops))
            continue;
        for (int try = 0; old && *counter >= old && try < ZERO_TRIES; try++)
            if (walk->store(walk, theirs + at, &zero, sizeof zero))
                walk->fetch(walk, theirs + at, counter, sizeof zero);
    }
}

static void show(struct walker *walker, void *theirs, struct stats_record *record)
{
    if (walker->request == STATS_ZERO)
        zero_counters(walker->walk, theirs, record);
    walker->walk->take(walker->walk, record);
}

static bool visit_socket(struct walker *walker, void *theirs)
{
    struct stats_walk *walk = walker->walk;
    struct stats_record record = {.tag = TAG_SOCKET};
    struct trail trail = {0};

    if (!walk->fetch(walk, theirs, &record.socket, sizeof record.socket))
        return false;
    if (record.socket.kind == STATS_FREE)
        return true;
    show(walker, theirs, &record);

    /* The list may be changing, so a bad link only ends it. */
    const struct stats_group *next = record.socket.groups;
    for (record = (struct stats_record){.tag = TAG_GROUP};
         next && may_step(walker, &trail, next) &&
         walk->fetch(walk, next, &record.group, sizeof record.group);
         next = record.group.next)
        walk->take(walk, &record);
    return true;
}

static bool visit_thread(struct walker *walker, void *theirs)
{
    struct stats_record record = {.tag = TAG_THREAD};

    if (!walker->walk->fetch(walker->walk, theirs, &record.thread, sizeof record.thread))
        return false;
    if (record.thread.tid && record.thread.generation == walker->generation)
        show(walker, theirs, &record);
    return true;
}

static bool visit_pool(struct walker *walker, const struct pool *theirs,
                       bool (*visit)(struct walker *, void *))
{
    struct stats_walk *walk = walker->walk;
    struct trail trail = {0};
    struct pool pool = {0};
    struct pool_chunk chunk;

    if (theirs && !walk->fetch(walk, theirs, &pool, sizeof pool))
        return false;
    for (struct pool_chunk *next = pool.chunks; next; next = chunk.next) {
        if (!may_step(walker, &trail, next) || !walk->fetch(walk, next, &chunk, sizeof chunk) ||
            pool.object_size < sizeof(struct stats_thread) ||
            chunk.used > POOL_CHUNK_SIZE / pool.object_size)
            return false;
        walker->steps += chunk.used;
        for (size_t i = 0; i < chunk.used; i++)
            if (!visit(walker, (void *)((uintptr_t)next + sizeof chunk + i * pool.object_size)))
                return false;
    }
    return true;
}

bool stats_walk(struct stats_walk *walk, enum stats_request request)
{
    struct stats_record record = {.tag = TAG_PROCESS}, memory = {.tag = TAG_PRIVATE_BYTES};
    struct stats_process *process = &record.process;
    uint32_t off = request == STATS_OFF;

    if (!walk->fetch(walk, walk->root, process, sizeof *process) ||
        memcmp(process->magic, STATS_MAGIC, sizeof process->magic) != 0 ||
        process->version != STATS_VERSION)
        return false;

    /* wake_tid is read again after the store: a thread that starts later sees the flag itself. */
    if ((request == STATS_OFF || request == STATS_ON) &&
        !(walk->store(walk, &walk->root->off, &off, sizeof off) &&
          walk->fetch(walk, walk->root, process, sizeof *process)))
        return false;

    struct walker walker = {walk, request, process->generation, 0};
    uint32_t zeroings = (process->zeroings + 1) | 1;
    if (request == STATS_ZERO)
        walk->store(walk, &walk->root->zeroings, &zeroings, sizeof zeroings);
    show(&walker, walk->root, &record);
    if (walk->fetch(walk, process->private_bytes, &memory.private_bytes, sizeof(uint64_t)))
        walk->take(walk, &memory);
    bool sound = visit_pool(&walker, process->sockets, visit_socket) &&
                 visit_pool(&walker, process->threads, visit_thread);
    zeroings++;
    if (request == STATS_ZERO)
        walk->store(walk, &walk->root->zeroings, &zeroings, sizeof zeroings);
    return sound;
}

const char *stats_listener_name(char name[STATS_NAME_ROOM], int pid)
{
    snprintf(name, STATS_NAME_ROOM, "stats/%d/%d", STATS_VERSION, pid);
    return name;
}
