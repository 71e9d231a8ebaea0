#include "keeper/rdma_meeting.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/loader.h"
#include "base/reason.h"
#include "base/sys.h"
#include "keeper/keeper.h"
#include "keeper/rdma_proof.h"

#define MANAGER_FUNCTIONS(X)     \
    X(rdma_create_event_channel) \
    X(rdma_get_cm_event)         \
    X(rdma_ack_cm_event)         \
    X(rdma_create_id)            \
    X(rdma_destroy_id)           \
    X(rdma_bind_addr)            \
    X(rdma_listen)               \
    X(rdma_accept)               \
    X(rdma_resolve_addr)         \
    X(rdma_resolve_route)        \
    X(rdma_connect)              \
    X(rdma_establish)            \
    X(rdma_init_qp_attr)
LOADER(manager, MANAGER_FUNCTIONS)

#define STEP_PATIENCE_MS 2000
#define FIRST_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE SECOND
#define CALLER_PATIENCE (4 * SECOND)
#define MAGIC 0x746e756873 /* "shunt" */

/* The private data of a request and of its answer. A request has room for 56 bytes. */
struct greeting {
    uint64_t magic;
    uint16_t version;
    uint16_t port; /* the caller's end of the stream, or where the listener takes the side call */
    uint32_t wish;
    uint8_t nonce[16];
};

struct rdma_meeting {
    struct keeper_event timer, side;
    struct rdma_cm_id *listener, *id;
    struct rdma_claim claim;
    struct route {
        union socket_name here, there;
    } tcp, rdma; /* they differ only over loopback */
    bool listens;
    uint64_t began, pause;
    int socket;
    struct rdma_ledger *ledger;
    rdma_meeting_done *done;
    void *owner;
};

static struct rdma_event_channel *channel;

static struct sockaddr *with_port(union socket_name *name, uint16_t port)
{
    name->v4.sin_port = htons(port); /* at the same place in both families */
    return &name->any;
}

static void drop_id(struct rdma_cm_id **id)
{
    if (*id)
        manager.rdma_destroy_id(*id);
    *id = NULL;
}

/* Returns the descriptor, no longer watched. */
static int take_side(struct rdma_meeting *meeting)
{
    int fd = meeting->side.fd;
    keeper_cancel(&meeting->side);
    return fd;
}

static void drop_attempt(struct rdma_meeting *meeting)
{
    drop_id(&meeting->listener);
    drop_id(&meeting->id);
    if (meeting->side.fd >= 0)
        close(take_side(meeting));
}

void rdma_meeting_cancel(struct rdma_meeting *meeting)
{
    drop_attempt(meeting);
    keeper_cancel(&meeting->timer);
    free(meeting);
}

static void finish(struct rdma_meeting *meeting, enum reason reason)
{
    rdma_meeting_done *done = meeting->done;
    void *owner = meeting->owner;
    int side = reason ? -1 : take_side(meeting);

    store_release(&meeting->ledger->reason, reason ? reason : REASON_MEETING);
    rdma_meeting_cancel(meeting);
    done(owner, side);
}

static void attempt(struct keeper_event *timer);

/* The two ends turn hot at different times. Listening sends nothing, so only the caller gives up.
 */
static void retry(struct rdma_meeting *meeting, enum reason reason)
{
    uint64_t now = clock_now();

    if (!meeting->listens && now > meeting->began + CALLER_PATIENCE) {
        finish(meeting, reason);
        return;
    }
    drop_attempt(meeting);
    /* A caller that is refused after a failed proof has come between the listener's attempts. */
    if (reason != REASON_RDMA_PEER || meeting->ledger->reason == REASON_MEETING)
        store_release(&meeting->ledger->reason, reason);
    meeting->timer.fire = attempt;
    keeper_at(&meeting->timer, now + (meeting->listens ? meeting->pause / 2 : meeting->pause));
    meeting->pause = min_u64(meeting->pause * 3 / 2, LONGEST_PAUSE);
}

static void timed_out(struct keeper_event *timer)
{
    struct rdma_meeting *meeting = container_of(timer, struct rdma_meeting, timer);
    retry(meeting, meeting->side.fd >= 0 ? REASON_RDMA_SIDE : REASON_RDMA_PEER);
}

static void expect_progress(struct rdma_meeting *meeting)
{
    meeting->timer.fire = timed_out;
    keeper_at(&meeting->timer, clock_now() + STEP_PATIENCE_MS * MILLISECOND);
}

static bool await_side(struct rdma_meeting *meeting, int fd, uint32_t events,
                       void (*fire)(struct keeper_event *))
{
    meeting->side.fire = fire;
    if (fd >= 0 && keeper_watch(&meeting->side, fd, events))
        return true;
    if (fd >= 0 && fd != meeting->side.fd)
        close(fd);
    return false;
}

static bool prove(const struct rdma_meeting *meeting, bool of_peer, struct rdma_proof *proof)
{
    return rdma_prove(&meeting->claim, meeting->socket, meeting->side.fd, &meeting->ledger->opening,
                      of_peer, proof);
}

static bool send_proof(struct rdma_meeting *meeting)
{
    struct rdma_proof own;

    sys_set_option(meeting->side.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return prove(meeting, false, &own) &&
           send(meeting->side.fd, &own, sizeof own, MSG_NOSIGNAL) == sizeof own;
}

/* The caller shows its proof first, so a stranger who calls learns nothing. */
static void proof_arrived(struct keeper_event *side)
{
    struct rdma_meeting *meeting = container_of(side, struct rdma_meeting, side);
    struct rdma_proof shown, expected;

    if (recv(side->fd, &shown, sizeof shown, 0) == sizeof shown &&
        prove(meeting, true, &expected) && !memcmp(&shown, &expected, sizeof shown) &&
        (!meeting->listens || send_proof(meeting)))
        finish(meeting, REASON_NONE);
    else
        retry(meeting, REASON_RDMA_PROOF);
}

static void side_connected(struct keeper_event *side)
{
    struct rdma_meeting *meeting = container_of(side, struct rdma_meeting, side);

    if (!send_proof(meeting) || !await_side(meeting, side->fd, EPOLLIN, proof_arrived))
        retry(meeting, REASON_RDMA_SIDE);
}

static bool is_peer(const struct route *route, const void *name)
{
    struct address expected, found;

    return address_from_name(&route->there, sizeof(union socket_name), &expected) &&
           address_from_name(name, sizeof(union socket_name), &found) &&
           IN6_ARE_ADDR_EQUAL(&expected.ip, &found.ip);
}

static void side_called(struct keeper_event *side)
{
    struct rdma_meeting *meeting = container_of(side, struct rdma_meeting, side);
    union socket_name from = {0};
    socklen_t size = sizeof from;
    int fd = accept4(side->fd, &from.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);

    close(take_side(meeting));
    if (!await_side(meeting, fd, EPOLLIN, proof_arrived) || !is_peer(&meeting->tcp, &from))
        retry(meeting, REASON_RDMA_SIDE);
}

static bool open_side(struct rdma_meeting *meeting, uint32_t events,
                      void (*fire)(struct keeper_event *))
{
    int fd = socket(meeting->tcp.here.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    return await_side(meeting, fd, events, fire) &&
           bind(fd, with_port(&meeting->tcp.here, 0), sizeof(union socket_name)) == 0;
}

static bool note_way(struct rdma_meeting *meeting)
{
    static const enum ibv_qp_state states[] = {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
    struct rdma_way way = {0};

    snprintf(way.device, sizeof way.device, "%s", meeting->id->verbs->device->name);
    for (size_t i = 0; i < COUNT_OF(states); i++) {
        way.steps[i].attributes.qp_state = states[i];
        if (manager.rdma_init_qp_attr(meeting->id, &way.steps[i].attributes, &way.steps[i].mask))
            return false;
    }
    meeting->ledger->way = way;
    return true;
}

/* Sends the request or the answer. */
static bool greet(struct rdma_meeting *meeting, uint16_t port)
{
    struct greeting greeting = {
        .magic = MAGIC, .version = RDMA_VERSION, .port = port, .wish = meeting->ledger->wish};
    struct rdma_conn_param parameters = {.private_data = &greeting,
                                         .private_data_len = sizeof greeting,
                                         .retry_count = 7,
                                         .rnr_retry_count = 7};

    if (getrandom(greeting.nonce, sizeof greeting.nonce, 0) != sizeof greeting.nonce)
        return false;
    memcpy(meeting->claim.nonces[meeting->listens], greeting.nonce, sizeof greeting.nonce);
    /* The manager wants a queue pair's number, and refuses one that it has lately seen. */
    memcpy(&parameters.qp_num, greeting.nonce, sizeof parameters.qp_num);
    parameters.qp_num = 0x800000 | (parameters.qp_num & 0x3fffff);
    return (meeting->listens ? manager.rdma_accept : manager.rdma_connect)(meeting->id,
                                                                           &parameters) == 0;
}

static enum reason hear(struct rdma_meeting *meeting, const struct greeting *greeting)
{
    if (greeting->magic != MAGIC)
        return REASON_RDMA_PEER;
    memcpy(meeting->claim.nonces[!meeting->listens], greeting->nonce, sizeof greeting->nonce);
    meeting->ledger->peer_wish = greeting->wish;
    return greeting->version == RDMA_VERSION ? REASON_NONE : REASON_PEER_VERSION;
}

static void requested(struct rdma_meeting *meeting, struct rdma_cm_id *id,
                      const struct greeting *greeting)
{
    union socket_name side = {0};
    socklen_t size = sizeof side;

    /* Destroying a request rejects it. */
    if (meeting->id || !is_peer(&meeting->rdma, &id->route.addr.dst_addr) ||
        greeting->port != meeting->claim.peer.port) {
        manager.rdma_destroy_id(id);
        return;
    }
    meeting->id = id;
    expect_progress(meeting);

    enum reason reason = hear(meeting, greeting);
    if (!reason && !(open_side(meeting, EPOLLIN, side_called) && !listen(meeting->side.fd, 1) &&
                     !getsockname(meeting->side.fd, &side.any, &size) &&
                     greet(meeting, ntohs(side.v4.sin_port)) && note_way(meeting)))
        reason = REASON_RESOURCES;
    if (reason)
        retry(meeting, reason);
}

static void answered(struct rdma_meeting *meeting, const struct greeting *greeting)
{
    enum reason reason = hear(meeting, greeting);

    if (!reason && !(note_way(meeting) && !manager.rdma_establish(meeting->id) &&
                     open_side(meeting, EPOLLOUT, side_connected)))
        reason = REASON_RESOURCES;
    if (reason) {
        finish(meeting, reason);
        return;
    }
    expect_progress(meeting);
    if (connect(meeting->side.fd, with_port(&meeting->tcp.there, greeting->port),
                sizeof(union socket_name)) &&
        errno != EINPROGRESS)
        retry(meeting, REASON_RDMA_SIDE);
}

static void manager_spoke(struct keeper_event *unused)
{
    struct rdma_cm_event *event;
    struct greeting greeting = {0};

    (void)unused;
    if (manager.rdma_get_cm_event(channel, &event))
        return;
    struct rdma_cm_id *id = event->id;
    struct rdma_meeting *meeting = id->context;
    enum rdma_cm_event_type type = event->event;
    if (event->param.conn.private_data_len >= sizeof greeting)
        memcpy(&greeting, event->param.conn.private_data, sizeof greeting);
    manager.rdma_ack_cm_event(event);

    switch (type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (manager.rdma_resolve_route(id, STEP_PATIENCE_MS))
            retry(meeting, REASON_RDMA_PEER);
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        if (!greet(meeting, meeting->claim.local.port))
            retry(meeting, REASON_RESOURCES);
        break;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        requested(meeting, id, &greeting);
        break;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        answered(meeting, &greeting);
        break;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        finish(meeting, REASON_RDMA_DEVICE);
        break;
    default:
        /* Once both are greeted, the side connection decides. */
        if (meeting->side.fd < 0)
            retry(meeting, REASON_RDMA_PEER);
    }
}

static enum reason open_manager(void)
{
    static struct keeper_event events;

    if (!manager_load("librdmacm.so.1"))
        return REASON_RDMA_LIBRARY;
    if (!channel) {
        channel = manager.rdma_create_event_channel();
        if (!channel)
            return REASON_RDMA_DEVICE;
        fcntl(channel->fd, F_SETFL, O_NONBLOCK);
        events = KEEPER_EVENT(manager_spoke);
    }
    return keeper_watch(&events, channel->fd, EPOLLIN) ? REASON_NONE : REASON_RESOURCES;
}

/* Returns 0 or -errno. iWARP is left out: it has no writes with immediate data. */
static int bind_id(struct rdma_meeting *meeting, struct rdma_cm_id **id, uint16_t port)
{
    if (manager.rdma_create_id(channel, id, meeting, RDMA_PS_TCP))
        return -ENOMEM;

    int error = manager.rdma_bind_addr(*id, with_port(&meeting->rdma.here, port)) ? -errno : 0;
    if (!error && (!(*id)->verbs || (*id)->verbs->device->transport_type != IBV_TRANSPORT_IB))
        error = -ENODEV;
    if (error)
        drop_id(id);
    return error;
}

/* Loopback has no adapter, so both ends borrow the first address of the host that has one. */
static void leave_loopback(struct rdma_meeting *meeting)
{
    struct ifaddrs *all;

    if (getifaddrs(&all))
        return;
    for (struct ifaddrs *one = all; one && !meeting->id; one = one->ifa_next) {
        if (!one->ifa_addr || one->ifa_addr->sa_family != AF_INET || one->ifa_flags & IFF_LOOPBACK)
            continue;
        memcpy(&meeting->rdma.here, one->ifa_addr, sizeof meeting->rdma.here.v4);
        meeting->rdma.there = meeting->rdma.here;
        bind_id(meeting, &meeting->id, 0);
    }
    drop_id(&meeting->id);
    freeifaddrs(all);
}

static void attempt(struct keeper_event *timer)
{
    struct rdma_meeting *meeting = container_of(timer, struct rdma_meeting, timer);
    enum reason reason = open_manager();
    struct address here;

    if (reason) {
        finish(meeting, reason);
        return;
    }
    address_from_name(&meeting->rdma.here, sizeof meeting->rdma.here, &here);
    if (address_is_loopback(&here))
        leave_loopback(meeting);

    int error = meeting->listens ? bind_id(meeting, &meeting->listener, meeting->claim.local.port)
                                 : bind_id(meeting, &meeting->id, 0);
    if (error == -EADDRINUSE) {
        retry(meeting, REASON_MEETING);
    } else if (error) {
        finish(meeting, error == -ENOMEM ? REASON_RESOURCES : REASON_RDMA_DEVICE);
    } else if (!rdma_key_is_known()) {
        finish(meeting, REASON_RDMA_KEY);
    } else if (meeting->listens) {
        if (manager.rdma_listen(meeting->listener, 4))
            finish(meeting, REASON_RESOURCES);
        else if (meeting->ledger->reason == REASON_MEETING)
            store_release(&meeting->ledger->reason, REASON_RDMA_PEER);
    } else {
        expect_progress(meeting);
        if (manager.rdma_resolve_addr(meeting->id, NULL,
                                      with_port(&meeting->rdma.there, meeting->claim.peer.port),
                                      STEP_PATIENCE_MS))
            retry(meeting, REASON_RDMA_PEER);
    }
}

struct rdma_meeting *rdma_meeting_start(int socket, struct rdma_ledger *ledger,
                                        rdma_meeting_done *done, void *owner)
{
    struct rdma_meeting *meeting = malloc(sizeof *meeting);

    if (!meeting)
        return NULL;
    *meeting = (struct rdma_meeting){.timer = KEEPER_EVENT(attempt),
                                     .side = KEEPER_EVENT(NULL),
                                     .began = clock_now(),
                                     .pause = FIRST_PAUSE,
                                     .socket = socket,
                                     .ledger = ledger,
                                     .done = done,
                                     .owner = owner};

    struct address *local = &meeting->claim.local, *peer = &meeting->claim.peer;
    if (!rdma_read_name(SYS_getsockname, socket, &meeting->tcp.here, local) ||
        !rdma_read_name(SYS_getpeername, socket, &meeting->tcp.there, peer)) {
        free(meeting);
        return NULL;
    }
    meeting->rdma = meeting->tcp;
    meeting->listens = !ledger->accepted;
    store_release(&ledger->reason, REASON_MEETING);
    keeper_at(&meeting->timer, meeting->began);
    return meeting;
}
