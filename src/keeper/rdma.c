/* The keeper's part of a stream on the rdma path: see path/rdma/ledger.h. It needs no privilege. */
#include <fcntl.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/list.h"
#include "base/reason.h"
#include "base/sys.h"
#include "keeper/keeper.h"
#include "keeper/rdma_meeting.h"

/* An idle stream goes back to the kernel. That frees its locked memory, and keeps the side
 * connection from being forgotten by a firewall while the stream depends on it. */
#define IDLE_RETREAT (30 * SECOND)
#define LANDING_PATIENCE (200 * MILLISECOND)
#define LANDED_ENOUGH ((uint64_t)32 * 1024)

/* All that keepers say to each other after the proof. RDMA_STOPPED is the last note. */
struct note {
    uint64_t stage;
    struct rdma_endpoint endpoint;
    uint64_t tail, consumed; /* with RDMA_STOPPED */
};

struct stream {
    struct link link;
    struct keeper_client *client;
    uint64_t cookie;
    int socket; /* -1 once released */
    struct rdma_ledger *ledger;
    struct rdma_meeting *meeting;
    struct keeper_event side, work;

    struct note told, heard;
    struct note partial;
    size_t partial_size;
    bool at_stake; /* both ends were connected, so either may have sent */
    uint64_t progress;
    size_t ring;
    uint64_t written; /* the write-back's position */
    uint64_t landing_deadline;
};

static struct list streams;

static void close_side(struct stream *stream)
{
    int fd = stream->side.fd;

    keeper_cancel(&stream->side);
    if (fd >= 0)
        close(fd);
}

/* The side connection stays until the peer's last note, lest a reset overtake ours. */
static void release(struct stream *stream)
{
    keeper_cancel(&stream->work);
    if (stream->socket >= 0) {
        keeper_close(stream->socket);
        stream->socket = -1;
        store_release(&stream->ledger->released, 1);
        futex_wake(&stream->ledger->released);
        munmap(stream->ledger, RDMA_MEMORY);
        list_remove(&streams, &stream->link);
    }
    if (stream->side.fd < 0) {
        free(stream);
        keeper_release();
    }
}

/* Where the stream stands is not known, so both ends get a reset and never a gap or a false end. */
static void break_stream(struct stream *stream)
{
    sys_disconnect(stream->socket);
    store_release(&stream->ledger->reason, REASON_PEER_BROKE);
    release(stream);
}

/* A send would take the error from the program. */
static bool socket_failed(const struct stream *stream)
{
    return poll(&(struct pollfd){.fd = stream->socket}, 1, 0) > 0;
}

/* The program must not find bytes missing that it has already seen. And if it has closed, unread
 * bytes draw a reset, as they would have, but not before ours have left. */
static void await_landing(struct keeper_event *work)
{
    struct stream *stream = container_of(work, struct stream, work);
    uint64_t coming = stream->heard.tail - min_u64(stream->heard.tail, stream->told.consumed);
    uint64_t unread = sys_queued(stream->socket, SIOCINQ), now = clock_now();
    bool landed = unread >= min_u64(coming, LANDED_ENOUGH) &&
                  !(unread && sys_queued(stream->socket, SIOCOUTQNSD));

    if (landed || now > stream->landing_deadline || socket_failed(stream))
        release(stream);
    else
        keeper_at(work, now + MILLISECOND);
}

/* Returns whether more is left for when the socket has room. */
static bool send_rest(struct stream *stream)
{
    while (stream->written < stream->told.tail && !socket_failed(stream)) {
        ssize_t sent =
            send(stream->socket,
                 rdma_send_ring(stream->ledger) + rdma_offset(stream->ring, stream->written),
                 rdma_piece(stream->ring, stream->written, stream->told.tail - stream->written),
                 MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0)
            return errno == EAGAIN;
        stream->written += (uint64_t)sent;
    }
    return false;
}

/* A retreat must not wait for the peer to read, so the socket's limits are lifted for a moment. */
static bool send_rest_by_force(struct stream *stream)
{
    int fd = stream->socket;
    int size = sys_option(fd, SOL_SOCKET, SO_SNDBUF),
        locks = sys_option(fd, SOL_SOCKET, SO_BUF_LOCK);
    int mark = sys_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);
    bool small = (size_t)size < 2 * RDMA_LEAST_RING; /* a larger ring was made to fit */

    sys_set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT32_MAX);
    if (small)
        sys_set_option(fd, SOL_SOCKET, SO_SNDBUF, RDMA_LEAST_RING);
    bool more = send_rest(stream);
    if (small) {
        sys_set_option(fd, SOL_SOCKET, SO_SNDBUF, size / 2);
        sys_set_option(fd, SOL_SOCKET, SO_BUF_LOCK, locks);
    }
    sys_set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, mark);
    return more;
}

static void write_back(struct keeper_event *work)
{
    struct stream *stream = container_of(work, struct stream, work);

    if (send_rest(stream) && send_rest_by_force(stream)) {
        work->fire = write_back;
        if (!keeper_watch(work, stream->socket, EPOLLOUT))
            keeper_at(work, clock_now() + MILLISECOND);
        return;
    }
    keeper_cancel(work);
    if (stream->written < stream->told.tail && !socket_failed(stream)) {
        break_stream(stream);
        return;
    }
    work->fire = await_landing;
    stream->landing_deadline = clock_now() + LANDING_PATIENCE;
    await_landing(work);
}

/* A failure shows at the next read. The few notes of a connection always fit in its buffer. */
static void tell(struct stream *stream, enum rdma_stage stage)
{
    stream->told.stage = stage;
    stream->told.endpoint = stream->ledger->own;
    send(stream->side.fd, &stream->told, sizeof stream->told, MSG_NOSIGNAL);
}

static uint64_t frozen_position(const uint64_t *cursor)
{
    return max_u64(load_acquire(cursor) & ~RDMA_FROZEN, RDMA_PREFACE);
}

/* Freezes the cursors and tells the peer, once. */
static void stop(struct stream *stream, enum reason reason)
{
    if (stream->told.stage == RDMA_STOPPED)
        return;
    if (reason)
        store_release(&stream->ledger->reason, reason);
    rdma_freeze(stream->ledger);
    keeper_cancel(&stream->work);
    if (stream->meeting)
        rdma_meeting_cancel(stream->meeting);
    stream->told.tail = frozen_position(&stream->ledger->tail);
    stream->told.consumed = frozen_position(&stream->ledger->consumed);
    /* A peer that stays silent is given as long as the program's own data would give it. */
    sys_set_option(stream->side.fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
                   sys_option(stream->socket, IPPROTO_TCP, TCP_USER_TIMEOUT));
    sys_set_option(stream->side.fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    sys_set_option(stream->side.fd, IPPROTO_TCP, TCP_KEEPIDLE, IDLE_RETREAT / SECOND);
    tell(stream, RDMA_STOPPED);
}

static void leave(struct stream *stream, enum reason reason)
{
    stop(stream, reason);
    if (!stream->at_stake)
        release(stream);
}

/* The peer's last note has come, or never will. */
static void settle(struct stream *stream)
{
    if (stream->socket >= 0)
        stop(stream, REASON_PEER_LEFT);
    close_side(stream);

    stream->ring = rdma_ring_between(&stream->told.endpoint, &stream->heard.endpoint);
    stream->written = stream->heard.consumed;
    uint64_t unread = stream->told.tail - stream->written;
    if (!stream->at_stake) {
        release(stream);
    } else if (stream->heard.stage != RDMA_STOPPED || stream->written < RDMA_PREFACE ||
               unread > stream->ring) {
        break_stream(stream);
    } else {
        stream->ledger->written_back = unread;
        write_back(&stream->work);
    }
}

static void side_ready(struct keeper_event *side)
{
    struct stream *stream = container_of(side, struct stream, side);
    ssize_t size = recv(side->fd, (char *)&stream->partial + stream->partial_size,
                        sizeof stream->partial - stream->partial_size, 0);

    if (size < 0 && errno == EAGAIN)
        return;
    if (size > 0 && (stream->partial_size += (size_t)size) < sizeof stream->partial)
        return;
    stream->partial_size = 0;

    bool in_order = size > 0 && stream->partial.stage > stream->heard.stage;
    if (in_order)
        stream->heard = stream->partial;
    if (!in_order || stream->heard.stage >= RDMA_STOPPED) {
        settle(stream);
    } else if (stream->told.stage != RDMA_STOPPED) {
        stream->at_stake =
            stream->told.stage == RDMA_CONNECTED && stream->heard.stage == RDMA_CONNECTED;
        if (!stream->ledger->peer_stage)
            stream->ledger->peer = stream->heard.endpoint;
        store_release(&stream->ledger->peer_stage, stream->heard.stage);
    }
}

static void look(struct stream *stream)
{
    uint32_t stage = load_acquire(&stream->ledger->stage);

    if (rdma_frozen(stream->ledger)) {
        leave(stream, REASON_NONE);
    } else if (!stream->meeting && stage > stream->told.stage && stage < RDMA_STOPPED) {
        tell(stream, stage);
        stream->at_stake = stage == RDMA_CONNECTED && stream->heard.stage == RDMA_CONNECTED;
    }
}

/* Runs by the timer, and when the socket fails. */
static void check_health(struct keeper_event *work)
{
    struct stream *stream = container_of(work, struct stream, work);
    uint64_t progress =
        load_relaxed(&stream->ledger->tail) + load_relaxed(&stream->ledger->consumed);

    if (socket_failed(stream)) {
        stream->at_stake = false;
        leave(stream, REASON_SHUTDOWN);
        return;
    }
    if (progress == stream->progress) {
        leave(stream, REASON_COLD);
        return;
    }
    stream->progress = progress;
    keeper_at(work, clock_now() + IDLE_RETREAT);
}

static void met(void *owner, int side)
{
    struct stream *stream = owner;

    stream->meeting = NULL;
    if (side < 0) {
        leave(stream, REASON_NONE);
    } else if (!keeper_watch(&stream->side, side, EPOLLIN)) {
        close(side);
        leave(stream, REASON_RESOURCES);
    } else {
        keeper_watch(&stream->work, stream->socket, 0);
        keeper_at(&stream->work, clock_now() + IDLE_RETREAT);
        store_release(&stream->ledger->found, 1);
    }
}

static int open_stream(struct keeper_client *client, int *socket, int memory)
{
    int seals = fcntl(memory, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || lseek(memory, 0, SEEK_END) != RDMA_MEMORY)
        return -EINVAL;
    struct rdma_ledger *ledger =
        mmap(NULL, RDMA_MEMORY, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (ledger == MAP_FAILED)
        return -ENOMEM;

    struct stream *stream = malloc(sizeof *stream);
    struct rdma_meeting *meeting = stream ? rdma_meeting_start(*socket, ledger, met, stream) : NULL;
    if (!meeting) {
        free(stream);
        munmap(ledger, RDMA_MEMORY);
        return -ENOMEM;
    }
    *stream = (struct stream){.client = client,
                              .cookie = sys_cookie(*socket),
                              .socket = *socket,
                              .ledger = ledger,
                              .meeting = meeting,
                              .side = KEEPER_EVENT(side_ready),
                              .work = KEEPER_EVENT(check_health)};
    *socket = -1;
    list_append(&streams, &stream->link);
    client->state[KEEPER_RDMA] = &streams;
    keeper_hold();
    return 0;
}

static int serve(struct keeper_client *client, struct keeper_message *request,
                 struct keeper_message *reply)
{
    uint64_t cookie;

    (void)reply;
    if (request->size != sizeof cookie)
        return -EINVAL;
    memcpy(&cookie, request->body, sizeof cookie);
    if (request->op == RDMA_OPEN)
        return request->fd_count == 2 && sys_cookie(request->fds[0]) == cookie
                   ? open_stream(client, &request->fds[0], request->fds[1])
                   : -EINVAL;

    /* It may come from a fork child, on a link of its own. */
    list_each (struct stream, stream, &streams, link) {
        if (stream->cookie == cookie)
            look(stream);
    }
    return 0;
}

static void program_gone(struct keeper_client *client)
{
    list_each (struct stream, stream, &streams, link) {
        if (stream->client == client) {
            stream->client = NULL;
            leave(stream, REASON_SHARED);
        }
    }
}

KEEPER_SERVICE(KEEPER_RDMA, .request = serve, .gone = program_gone)
