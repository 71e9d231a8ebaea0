/* The keeper's service for TCP on the wire: it holds each frozen socket, and hands the connection
 * back to the kernel when the program asks or dies. path/wire/connection.h has the requests. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/list.h"
#include "base/sys.h"
#include "keeper/keeper.h"
#include "keeper/repair.h"
#include "keeper/wire.h"

#define BUCKETS 1024
#define RETRY_INTERVAL (100 * MILLISECOND)
/* About as long as the kernel keeps a closed connection whose peer is silent. */
#define ORPHAN_PATIENCE (120 * SECOND)

struct held {
    struct link link;
    uint64_t cookie;
    struct frozen frozen;
    bool restored;
    struct keeper_event retry;
    uint64_t give_up_at;
};

struct holdings {
    struct list buckets[BUCKETS];
};

static struct list *bucket_of(struct holdings *holdings, uint64_t cookie)
{
    return &holdings->buckets[cookie % BUCKETS];
}

static void release(struct held *held)
{
    keeper_close(held->frozen.fd);
    if (held->frozen.connection) {
        store_release(&held->frozen.connection->returned, true);
        munmap(held->frozen.connection, held->frozen.size);
    }
    free(held);
}

static bool restore(struct held *held)
{
    return held->restored = held->restored || repair_restore(&held->frozen);
}

/* The last step for a connection that its program has left to us. Its tap is gone by now, so the
 * answer to the probe reaches the kernel, and stands in for the ACKs that the tap took. */
static void settle(struct keeper_event *event)
{
    struct held *held = container_of(event, struct held, retry);

    if (restore(held)) {
        repair_probe(held->frozen.fd, false);
        repair_replay(&held->frozen);
    } else if (clock_now() < held->give_up_at) {
        keeper_at(event, clock_now() + RETRY_INTERVAL);
        return;
    } else {
        repair_abort(&held->frozen);
    }
    release(held);
    keeper_release();
}

static void adopt(struct held *held)
{
    keeper_hold();
    held->retry = KEEPER_EVENT(settle);
    held->give_up_at = clock_now() + ORPHAN_PATIENCE;
    keeper_at(&held->retry, clock_now());
}

static int take(struct holdings *holdings, struct keeper_message *request,
                struct keeper_message *reply)
{
    /* A reply's descriptors must stay open until it is sent. */
    static int memory = -1;
    struct held *held = calloc(1, sizeof *held);

    if (memory >= 0)
        close(memory);
    memory = memfd_create("shunt-tcp", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (!held)
        return REASON_RESOURCES;
    held->frozen.fd = request->fds[0];
    request->fds[0] = -1;
    enum reason reason = memory < 0 ? REASON_RESOURCES : repair_take(&held->frozen, memory);
    if (reason) {
        release(held);
        return reason;
    }
    held->cookie = sys_cookie(held->frozen.fd);
    list_append(bucket_of(holdings, held->cookie), &held->link);
    reply->fds[reply->fd_count++] = memory;
    *(uint64_t *)reply->body = held->frozen.size;
    reply->size = sizeof(uint64_t);
    return REASON_NONE;
}

static int probe(int fd)
{
    enum reason reason = repair_check(fd);

    if (reason)
        return reason;
    return repair_probe(fd, false) ? REASON_NONE : REASON_OPTION;
}

static int hand_back(struct held *held)
{
    /* The kernel does not know that an ACK is owed, and a probe is one. */
    bool owes_ack = !held->restored && held->frozen.connection->tcp.receive.ack_at != FOREVER;

    if (!restore(held))
        return -EAGAIN;
    if (owes_ack)
        repair_probe(held->frozen.fd, false);
    repair_replay(&held->frozen);
    return 0;
}

static int act_on(struct list *bucket, struct held *held, enum connection_op op)
{
    switch (op) {
    case CONNECTION_RENEW:
        /* Otherwise the route goes stale, and the connection passes through the tables again. */
        if (!held->restored && !repair_has_legacy_firewall())
            repair_probe(held->frozen.fd, true);
        return 0;
    case CONNECTION_RESTORE:
        return hand_back(held);
    case CONNECTION_FINISH:
        list_remove(bucket, &held->link);
        if (!held->restored) {
            adopt(held);
            return 0;
        }
        repair_replay(&held->frozen);
        release(held);
        return 0;
    case CONNECTION_ABORT:
        repair_abort(&held->frozen);
        held->restored = true;
        return 0;
    default:
        return -EINVAL;
    }
}

static int serve(struct keeper_client *client, struct keeper_message *request,
                 struct keeper_message *reply)
{
    void **holdings = &client->state[KEEPER_WIRE_STREAM];

    if (request->fd_count && !wire_serves(client, request->fds[0]))
        return -EXDEV;
    if (!*holdings)
        *holdings = calloc(1, sizeof(struct holdings));
    if (!*holdings)
        return -ENOMEM;
    if (request->op == CONNECTION_PROBE && request->fd_count == 1)
        return probe(request->fds[0]);
    if (request->op == CONNECTION_TAKE && request->fd_count == 1)
        return take(*holdings, request, reply);
    if (request->size != sizeof(uint64_t))
        return -EINVAL;

    uint64_t cookie = *(const uint64_t *)request->body;
    struct list *bucket = bucket_of(*holdings, cookie);
    list_each (struct held, held, bucket, link)
        if (held->cookie == cookie)
            return act_on(bucket, held, request->op);
    return -ENOENT;
}

static void gone(struct keeper_client *client)
{
    struct holdings *holdings = client->state[KEEPER_WIRE_STREAM];

    for (size_t i = 0; i < BUCKETS; i++) {
        list_each (struct held, held, &holdings->buckets[i], link) {
            restore(held);
            adopt(held);
        }
    }
    free(holdings);
}

KEEPER_SERVICE(KEEPER_WIRE_STREAM, .request = serve, .gone = gone)
