/* The reader of another process's statistics, given memory that is sound, damaged or circular. */
#include "control/stats_walk.h"
#include "support/test.h"

static struct pool sockets = POOL_OF(struct stats_socket);
static struct stats_process process = {STATS_MAGIC, STATS_VERSION, .sockets = &sockets};
static uint64_t socket_count, group_count, bytes;

static bool fetch(struct stats_walk *walk, const void *theirs, void *ours, size_t size)
{
    (void)walk;
    return theirs && memcpy(ours, theirs, size);
}

static bool store(struct stats_walk *walk, void *theirs, const void *ours, size_t size)
{
    return fetch(walk, ours, theirs, size);
}

static void take(struct stats_walk *walk, const struct stats_record *record)
{
    (void)walk;
    socket_count += record->tag == TAG_SOCKET;
    group_count += record->tag == TAG_GROUP;
    bytes += record->tag == TAG_SOCKET ? record->socket.sent.fast.bytes : 0;
}

static bool walk(enum stats_request request)
{
    socket_count = group_count = bytes = 0;
    return stats_walk(&(struct stats_walk){&process, fetch, store, take}, request);
}

/* Every other record is free. Returns the last. */
static struct stats_socket *fill(int count)
{
    struct stats_socket *socket = NULL;

    for (int i = 0; i < 2 * count; i++) {
        CHECK((socket = pool_get(&sockets)));
        *socket = (struct stats_socket){
            .kind = i % 2 ? STATS_UDP : STATS_FREE, .fd = i, .sent.fast.bytes = 3};
    }
    return socket;
}

TEST(reads_and_zeroes_every_chunk)
{
    struct stats_socket *last = fill(2000);

    CHECK(walk(STATS_READ));
    CHECK_EQ(socket_count, 2000);
    CHECK_EQ(bytes, 6000);
    CHECK(walk(STATS_ZERO) && walk(STATS_READ));
    CHECK_EQ(socket_count, 2000);
    CHECK_EQ(bytes, 0);
    CHECK_EQ(last->fd, 3999);
}

TEST(refuses_another_version_untouched)
{
    process.version++;
    CHECK(!walk(STATS_OFF));
    CHECK_EQ(process.off, 0);
}

TEST(refuses_impossible_sizes)
{
    fill(1);
    sockets.chunks->used = UINT32_MAX;
    CHECK(!walk(STATS_READ));
    sockets.object_size = 0;
    CHECK(!walk(STATS_READ));
}

TEST(stops_in_a_circle)
{
    struct stats_group groups[3] = {
        {.next = &groups[1]}, {.next = &groups[2]}, {.next = &groups[1]}};

    fill(500)->groups = groups;
    CHECK(walk(STATS_READ));
    CHECK_LE(group_count, 8);
    sockets.chunks->next->next->next = sockets.chunks->next;
    CHECK(!walk(STATS_READ));
    CHECK_LE(socket_count, 1500);
}
