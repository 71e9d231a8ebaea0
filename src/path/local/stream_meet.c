/* The rendezvous for one connection. Both ends derive one name from its addresses: the first to
 * turn hot listens there for as long as it takes, and the second connects. Each checks with the
 * kernel that the other process is of the user who owns the other socket. */
#include <stdio.h>

#include "path/local/diag.h"
#include "path/local/stream.h"
#include "path/shm.h"
#include "proc/lock.h"

#define CONNECT_TRIES 5

struct offer {
    struct meeting meeting;
    struct source listener;
    struct job job;
    struct stream_ends ends;
    struct local_stream *stream; /* NULL once withdrawn; under leaf_lock */
    uint64_t peer_cookie;
    struct ucred peer_process;
    struct lanes *lanes;
    int slot;
    int tries;
    bool connected; /* rather than accepted */
    bool finished;
};

/* The connecting end sends it with the lanes, and the other answers with its own. */
struct proposal {
    uint64_t cookie;
};

static struct pool offers = POOL_OF(struct offer);

static void report(struct offer *offer, enum flow_state state, enum reason reason)
{
    lock_take(&leaf_lock);
    struct local_stream *stream = offer->stream;
    struct flow flow = stream ? stream->flow : (struct flow){0};
    if (stream && state == FLOW_OPEN) {
        struct lanes *lanes = offer->lanes;
        int out = !offer->connected, in = !out;

        stream->peer = offer->meeting.peer;
        stream->peer_cookie = offer->peer_cookie;
        stream->peer_process = offer->peer_process;
        stream->lanes = lanes;
        stream->out = (struct sender){.lane = &lanes->lane[out], .ring = lanes->ring[out]};
        stream->in = (struct receiver){.lane = &lanes->lane[in],
                                       .ring = lanes->ring[in],
                                       .next = lanes->ring[in],
                                       .slot = offer->slot};
        offer->meeting.peer = (struct peer){0};
        offer->lanes = NULL;
    }
    if (stream) {
        store_relaxed(&stream->flow.reason, reason);
        store_release(&stream->flow.state, state);
        if (state != FLOW_MEETING)
            stream->offer = NULL;
    }
    lock_release(&leaf_lock);
    if (stream)
        flow.notify(flow.owner);
}

static void finish(struct offer *offer, enum flow_state state, enum reason reason)
{
    report(offer, state, reason);
    if (offer->lanes) {
        for (int i = 0; i < 2; i++)
            fetch_or(&offer->lanes->lane[i].attention, LANE_REVOKED);
        shm_unmap(offer->lanes, sizeof *offer->lanes);
    }
    peer_free_slot(&offer->meeting.peer, offer->slot);
    meeting_end(&offer->meeting);
    rendezvous_close(&offer->listener);

    /* A withdrawn offer is freed by the job that the withdrawal posts. */
    lock_take(&leaf_lock);
    offer->finished = true;
    if (offer->stream)
        pool_put(&offers, offer);
    lock_release(&leaf_lock);
}

static bool fail(struct offer *offer, enum reason reason)
{
    finish(offer, FLOW_FAILED, reason);
    return false;
}

static struct offer *offer_of(struct meeting *meeting)
{
    return container_of(meeting, struct offer, meeting);
}

/* Maps the lanes and prepares the one that we read. */
static bool take_lanes(struct offer *offer, int fd)
{
    struct lanes *lanes = offer->lanes = shm_map(fd, sizeof *lanes, true);

    if (!lanes || !shm_populate(lanes->lane, sizeof lanes->lane) ||
        !shm_populate(lanes->ring[!offer->connected], LANE_SMALL))
        return false;
    offer->slot = peer_take_slot(&offer->meeting.peer);
    lanes->lane[offer->connected].slot = (uint32_t)offer->slot;
    lanes->lane[offer->connected].kernel_sent = LANE_IN_KERNEL;
    fetch_or(&lanes->lane[offer->connected].attention, LANE_PARKED);
    return offer->slot >= 0;
}

static bool propose(struct offer *offer, int fd)
{
    struct proposal ours = {offer->ends.cookie};

    return meeting_send(&offer->meeting, &ours, sizeof ours, fd);
}

static bool on_met(struct meeting *meeting)
{
    struct offer *offer = offer_of(meeting);
    if (!offer->connected)
        return true;

    int fd = shm_create("shunt-lanes", sizeof(struct lanes));
    bool sent = take_lanes(offer, fd) && propose(offer, fd);
    sys(close, fd);
    return sent || fail(offer, REASON_RESOURCES);
}

static bool on_proposal(struct meeting *meeting, const void *data, size_t size, int fd)
{
    struct offer *offer = offer_of(meeting);
    const struct proposal *theirs = data;

    if (size != sizeof *theirs || theirs->cookie != offer->peer_cookie)
        return fail(offer, REASON_PEER_BROKE);
    if (!offer->connected && !(take_lanes(offer, fd) && propose(offer, -1)))
        return fail(offer, REASON_RESOURCES);
    finish(offer, FLOW_OPEN, REASON_NONE);
    return false;
}

static void on_failure(struct meeting *meeting, enum reason reason)
{
    fail(offer_of(meeting), reason);
}

static const struct meeting_ops meeting_ops = {on_met, on_proposal, on_failure};

/* Takes over the connection `fd`, if it is with the owner of the other socket. */
static enum reason meet(struct offer *offer, int fd)
{
    struct diag_socket other;

    if (diag_find_stream(diag_fd(), &offer->ends.peer, &offer->ends.local, &other) < 0 ||
        !other.inode || !meeting_is_with(fd, other.uid)) {
        sys(close, fd);
        return REASON_PEER_USER;
    }
    offer->peer_cookie = other.cookie;
    offer->peer_process = meeting_credentials(fd);
    return meeting_begin(&offer->meeting, fd, &meeting_ops) ? REASON_NONE : REASON_RESOURCES;
}

static void on_visitor(struct source *listener)
{
    struct offer *offer = container_of(listener, struct offer, listener);
    int fd = (int)sys(accept4, listener->fd, NULL, NULL, SOCK_NONBLOCK);

    if (fd == -EAGAIN)
        return;
    enum reason refusal = fd < 0 ? REASON_RESOURCES : meet(offer, fd);
    if (refusal == REASON_PEER_USER)
        report(offer, FLOW_MEETING, refusal); /* the real peer may still come */
    else if (refusal)
        fail(offer, refusal);
    else
        rendezvous_close(listener);
}

static void make_name(const struct stream_ends *ends, char *name)
{
    char texts[2][40];

    for (int i = 0; i < 2; i++) {
        const struct address *end = i ? &ends->local : &ends->peer;
        const uint32_t *ip = end->ip.s6_addr32;
        sprintf(texts[i], "%08x%08x%08x%08x:%05u", ntohl(ip[0]), ntohl(ip[1]), ntohl(ip[2]),
                ntohl(ip[3]), end->port);
    }
    bool swapped = strcmp(texts[0], texts[1]) > 0;
    sprintf(name, "tcp/%s/%s", texts[swapped], texts[!swapped]);
}

static enum reason seek(struct offer *offer)
{
    char name[96];
    struct diag_socket other;
    enum reason refusal = diag_find_peer(diag_fd(), &offer->ends, &other);
    if (refusal)
        return refusal;

    make_name(&offer->ends, name);
    int fd = meeting_listen(name);
    if (fd >= 0) {
        if (!rendezvous_watch(&offer->listener, fd, on_visitor))
            return REASON_RESOURCES;
        report(offer, FLOW_MEETING, REASON_PEER_PLAIN);
        return REASON_NONE;
    }
    if (fd == -EADDRINUSE)
        fd = meeting_connect(name);
    /* The other end is between bind() and listen(), or has just left. */
    if (fd == -ECONNREFUSED)
        return ++offer->tries < CONNECT_TRIES &&
                       rendezvous_post(&offer->job, MILLISECOND << offer->tries)
                   ? REASON_NONE
                   : REASON_PEER_LEFT;
    offer->connected = true;
    return fd < 0 ? REASON_RESOURCES : meet(offer, fd);
}

static void run(struct job *job)
{
    struct offer *offer = container_of(job, struct offer, job);

    lock_take(&leaf_lock);
    bool withdrawn = !offer->stream, queued_again = link_listed(&job->link);
    lock_release(&leaf_lock);

    if (!withdrawn) {
        enum reason refusal = seek(offer);
        if (refusal)
            fail(offer, refusal);
    } else if (!queued_again) {
        if (!offer->finished)
            fail(offer, REASON_NONE);
        heap_put(&offers, offer);
    }
}

bool local_offer_open(struct local_stream *stream)
{
    struct offer *offer = heap_get(&offers);
    if (!offer)
        return false;

    *offer = (struct offer){.meeting.source.fd = -1,
                            .listener.fd = -1,
                            .job.run = run,
                            .ends = stream->ends,
                            .stream = stream,
                            .slot = -1};
    stream->offer = offer;
    if (rendezvous_post(&offer->job, 0))
        return true;
    heap_put(&offers, offer);
    return false;
}

void local_offer_withdraw(struct local_stream *stream)
{
    lock_take(&leaf_lock);
    if (stream->offer && !stream->inherited) {
        stream->offer->stream = NULL;
        rendezvous_post_locked(&stream->offer->job, 0);
    }
    stream->offer = NULL;
    lock_release(&leaf_lock);
}
