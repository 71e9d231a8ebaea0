/* The sender's part of the meeting: finds every socket that the kernel would give a datagram to,
 * and has its process answer for it. One that nobody answers for keeps everybody on the kernel. */
#include <stdio.h>

#include "path/local/census.h"
#include "path/local/datagram.h"
#include "path/local/netlink.h"
#include "path/shm.h"
#include "proc/lock.h"

#define RUNNING_MOST 32 /* each holds two descriptors */
#define PATIENCE SECOND
#define LOOPBACK_IFINDEX 1

struct offer {
    struct job job;        /* starts it, and later times it out and frees it */
    struct outlet *outlet; /* NULL once finished or withdrawn; under leaf_lock */
    struct proposal proposal;
    uint32_t ifindex;   /* that the socket asks for */
    bool stays_on_host; /* multicast does, on any device */
    bool running, finished, has_joined;

    struct meeting meeting;
    uint64_t called; /* the cookie by whose name we came to this process */
    struct member *waiting;
    struct member *asked[PROPOSAL_MOST];
    struct member *others; /* not this process's */
    struct feed feed;
    int log_fd;
    void *pool_link;
};

static struct pool offer_pool = POOL_OF(struct offer), member_pool = POOL_OF(struct member);
static unsigned running;
static uint32_t running_epoch;

static void push(struct member **list, struct member *member)
{
    member->next = *list;
    *list = member;
}

static struct member *pop(struct member **list)
{
    struct member *member = *list;

    if (member)
        *list = member->next;
    return member;
}

static void members_free(struct member **list)
{
    for (struct member *member; (member = pop(list));) {
        peer_release(&member->peer);
        heap_put(&member_pool, member);
    }
}

void feed_ring(const struct feed *feed)
{
    for (const struct member *member = feed->members; member; member = member->next) {
        const struct bell *bell = member->pull.bell;
        uint64_t gate =
            (load_relaxed(member->gate) ^ member->ticket) & ~(uint64_t)(GATE_UNHEARD | GATE_STAMPS);
        if (gate == GATE_BELL &&
            !((load_relaxed(&bell->asleep) | load_relaxed(&bell->ready)) & member->pull.bit))
            bell_ring(member->pull);
    }
}

void feed_end(struct feed *feed, bool ours)
{
    if (feed->writer.log && ours) {
        log_end(&feed->writer);
        feed_ring(feed);
    }
    if (feed->writer.log)
        shm_unmap(feed->writer.log, LOG_SIZE);
    members_free(&feed->members);
    *feed = (struct feed){0};
}

static bool finish(struct offer *offer, enum reason refusal)
{
    struct datagram_socket socket = {0};

    lock_take(&leaf_lock);
    struct outlet *outlet = offer->outlet;
    if (outlet) {
        struct local_flow *flow = outlet->flow;
        if (refusal ? exchange(&flow->refusal, refusal) != refusal
                    : fetch_add(&flow->open_outlets, 1) == 0)
            socket = *flow->socket;
        if (!refusal) {
            outlet->feed = offer->feed;
            offer->feed = (struct feed){0};
        }
        outlet->offer = NULL;
        store_release(&outlet->state, refusal ? OUTLET_IDLE : OUTLET_OPEN);
    }
    offer->outlet = NULL;
    lock_release(&leaf_lock);
    if (socket.notify)
        socket.notify(socket.owner);

    feed_end(&offer->feed, true);
    for (int i = 0; i < PROPOSAL_MOST; i++)
        if (offer->asked[i])
            push(&offer->others, offer->asked[i]);
    members_free(&offer->others);
    members_free(&offer->waiting);
    meeting_end(&offer->meeting);
    if (offer->log_fd >= 0)
        sys(close, offer->log_fd);
    running -= offer->running;
    offer->finished = true;
    return false;
}

/* Returns the sockets that the log will be good for, or NULL. */
static const struct diag_socket *take_mark(struct offer *offer, size_t *count)
{
    const struct address *destination = &offer->proposal.destination;
    const struct diag_socket *sockets = census_list(destination->port, count);

    offer->feed.generation = load_acquire(&census.generation);
    offer->feed.destination = *destination;
    offer->feed.mark = census_mark(destination);
    return sockets;
}

/* A unicast member that shares its port needs the census, and must be the kernel's choice in it. */
static bool is_still_chosen(struct offer *offer)
{
    const struct proposal *proposal = &offer->proposal;
    struct diag_socket chosen;
    size_t count;

    return take_mark(offer, &count) &&
           diag_find_receiver(&proposal->source, &proposal->destination, &chosen) == 0 &&
           chosen.cookie == offer->feed.members->cookie;
}

static bool conclude(struct offer *offer)
{
    uint32_t limit = UINT32_MAX;

    if (!offer->has_joined ||
        (!offer->feed.exclusive && !address_is_multicast(&offer->proposal.destination) &&
         !is_still_chosen(offer)))
        return finish(offer, REASON_PEER_PLAIN);
    for (const struct member *member = offer->feed.members; member; member = member->next)
        limit = (uint32_t)min_u64(limit, member->limit);
    log_writer_init(&offer->feed.writer, offer->feed.writer.log, offer->proposal.start, limit);
    return finish(offer, REASON_NONE);
}

static const struct meeting_ops meeting_ops;

/* Calls on the owner of the first socket that nobody has answered for. */
static bool call_next(struct offer *offer)
{
    static uint32_t colour;
    char name[32];

    if (!offer->waiting)
        return conclude(offer);
    offer->called = offer->waiting->cookie;
    sprintf(name, ADVERT_NAME, (unsigned long long)offer->called);
    int fd = meeting_connect(name);
    if (fd < 0)
        return finish(offer, fd == -ECONNREFUSED ? REASON_PEER_PLAIN : REASON_RESOURCES);
    if (!meeting_is_with(fd, offer->waiting->uid)) {
        sys(close, fd);
        return finish(offer, REASON_PEER_USER);
    }
    if (!meeting_begin(&offer->meeting, fd, &meeting_ops))
        return finish(offer, REASON_RESOURCES);

    if (offer->log_fd < 0) {
        void *log = NULL;
        offer->log_fd = shm_publish("shunt-log", LOG_SIZE, &log);
        offer->proposal.start = log_start(colour++);
        log_writer_init(&offer->feed.writer, log, offer->proposal.start, 0);
    }
    return offer->log_fd >= 0 || finish(offer, REASON_RESOURCES);
}

/* Asks the process that we are with about the next few sockets, or else moves on. */
static bool propose(struct meeting *meeting)
{
    struct offer *offer = container_of(meeting, struct offer, meeting);
    int count = 0;

    memset(offer->proposal.cookies, 0, sizeof offer->proposal.cookies);
    for (struct member *member; count < PROPOSAL_MOST && (member = pop(&offer->waiting));) {
        if (meeting_is_with(meeting->source.fd, member->uid)) {
            offer->asked[count] = member;
            offer->proposal.cookies[count++] = member->cookie;
        } else {
            push(&offer->others, member);
        }
    }
    if (count)
        return meeting_send(meeting, &offer->proposal, sizeof offer->proposal, offer->log_fd) ||
               finish(offer, REASON_PEER_LEFT);

    meeting_end(meeting);
    offer->waiting = offer->others;
    offer->others = NULL;
    call_next(offer);
    return false;
}

static void seat_member(struct offer *offer, struct member *member, const struct answer *answer)
{
    struct seating *seating = seating_after(offer->meeting.peer.bells);
    uint32_t slot = answer->slot % BELL_SLOTS;

    peer_copy(&member->peer, &offer->meeting.peer);
    member->gate = &seating->gates[slot];
    member->cursor = &seating->cursors[slot];
    member->ticket = (uint64_t)answer->ticket << 32;
    member->pull = peer_their_bell(&member->peer, slot);
    member->limit = answer->limit;
    offer->has_joined |= answer->kind >= ANSWER_MEMBER;
    offer->feed.exclusive = answer->kind == ANSWER_EXCLUSIVE && !offer->feed.members;
    push(&offer->feed.members, member);
    offer->feed.member_count++;
}

static bool on_answers(struct meeting *meeting, const void *data, size_t size, int fd)
{
    struct offer *offer = container_of(meeting, struct offer, meeting);
    const struct answer *answers = data;

    (void)fd;
    if (size != PROPOSAL_MOST * sizeof *answers)
        return finish(offer, REASON_PEER_BROKE);
    for (int i = 0; i < PROPOSAL_MOST && offer->asked[i]; i++) {
        struct member *member = offer->asked[i];
        uint32_t kind = answers[i].kind;
        if (kind == ANSWER_REFUSED || (kind == ANSWER_NOT_MINE && member->cookie == offer->called))
            return finish(offer, REASON_PEER_LEFT);

        offer->asked[i] = NULL;
        if (kind == ANSWER_NOT_MINE)
            push(&offer->others, member);
        else if (kind == ANSWER_DEAF)
            heap_put(&member_pool, member);
        else
            seat_member(offer, member, &answers[i]);
    }
    return propose(meeting);
}

static void on_failure(struct meeting *meeting, enum reason reason)
{
    finish(container_of(meeting, struct offer, meeting), reason);
}

static const struct meeting_ops meeting_ops = {propose, on_answers, on_failure};

/* Completes the proposal's addresses. False if a datagram could leave this host. */
static bool find_route(struct offer *offer)
{
    struct proposal *proposal = &offer->proposal;
    struct address *destination = &proposal->destination;
    bool ipv6 = !address_is_ipv4(destination);
    struct route route;

    if (address_is_any(destination)) { /* which the kernel takes to mean this host */
        uint32_t loopback = htonl(INADDR_LOOPBACK);
        if (ipv6)
            destination->ip = in6addr_loopback;
        else if (address_is_any(&proposal->source))
            *destination = address_from_ip(&loopback, false, destination->port);
        else
            destination->ip = proposal->source.ip;
    }
    if (!route_find(&proposal->source, destination, offer->ifindex, &route))
        return false;
    proposal->source = route.source;
    if (!address_is_multicast(destination))
        return route.is_local;
    proposal->ifindex = route.ifindex;
    return route.ifindex == LOOPBACK_IFINDEX || offer->stays_on_host;
}

static bool could_receive(const struct diag_socket *socket, const struct proposal *proposal)
{
    const struct address *group = &proposal->destination;

    if (socket->local.port != group->port || (!socket->ipv6 && !address_is_ipv4(group)) ||
        (socket->peer.port && address_compare(&socket->peer, &proposal->source) != 0))
        return false;
    return address_is_any(&socket->local) || address_compare(&socket->local, group) == 0;
}

static enum reason add_member(struct offer *offer, const struct diag_socket *socket)
{
    struct member *member = heap_get(&member_pool);

    if (!member)
        return REASON_RESOURCES;
    member->cookie = socket->cookie;
    member->uid = socket->uid;
    push(&offer->waiting, member);
    return REASON_NONE;
}

/* REASON_MEETING means that it is too early to say. */
static enum reason find_members(struct offer *offer)
{
    const struct proposal *proposal = &offer->proposal;
    struct diag_socket socket;
    size_t count = 0;

    if (!find_route(offer))
        return REASON_PEER_REMOTE;
    if (!census_enrol())
        return REASON_RESOURCES;
    if (!census_is_complete())
        return REASON_MEETING;
    if (!diag_find_sender(proposal->sender, &proposal->source, &proposal->destination, &socket))
        return REASON_PEER_REMOTE; /* it was made in another namespace */
    if (!address_is_multicast(&proposal->destination))
        return diag_find_receiver(&proposal->source, &proposal->destination, &socket) < 0
                   ? REASON_PEER_PLAIN
                   : add_member(offer, &socket);

    const struct diag_socket *sockets = take_mark(offer, &count);
    enum reason refusal = sockets ? REASON_NONE : REASON_RESOURCES;
    for (size_t i = 0; !refusal && i < count; i++)
        if (could_receive(&sockets[i], proposal))
            refusal = add_member(offer, &sockets[i]);
    return refusal;
}

static void on_job(struct job *job)
{
    struct offer *offer = container_of(job, struct offer, job);

    if (running_epoch != rendezvous_epoch) /* a fork child has its parent's count */
        running = 0;
    running_epoch = rendezvous_epoch;

    if (!offer->running && load_relaxed(&offer->outlet)) {
        enum reason refusal = running < RUNNING_MOST ? find_members(offer) : REASON_MEETING;
        offer->running = refusal != REASON_MEETING;
        running += offer->running;
        if (offer->running)
            refusal ? finish(offer, refusal) : call_next(offer);
        if (!offer->finished && rendezvous_post(job, offer->running ? PATIENCE : 4 * MILLISECOND))
            return;
    }
    if (!offer->finished)
        finish(offer, REASON_PEER_PLAIN);
    heap_put(&offer_pool, offer);
}

/* A group on a real device stays on this host if its datagrams may make no hop. */
static bool stays_on_host(int fd, const struct address *group)
{
    if (address_is_ipv4(group))
        return sys_option(fd, SOL_IP, IP_MULTICAST_LOOP) &&
               !sys_option(fd, SOL_IP, IP_MULTICAST_TTL);
    return sys_option(fd, SOL_IPV6, IPV6_MULTICAST_LOOP) &&
           (!sys_option(fd, SOL_IPV6, IPV6_MULTICAST_HOPS) || IN6_IS_ADDR_MC_NODELOCAL(&group->ip));
}

void offer_begin(struct outlet *outlet, int fd)
{
    const struct datagram_socket *socket = outlet->flow->socket;
    const struct address *to = &outlet->to.address;
    struct offer *offer = heap_get(&offer_pool);
    if (!offer)
        return;

    *offer = (struct offer){
        .job.run = on_job,
        .outlet = outlet,
        .proposal = {.sender = socket->cookie, .source = socket->local, .destination = *to},
        .ifindex = outlet->to.scope ? outlet->to.scope : socket->device,
        .meeting.source.fd = -1,
        .log_fd = -1,
    };
    struct address *source = &offer->proposal.source;
    if (address_is_multicast(source))
        source->ip = in6addr_any;
    if (address_is_multicast(to)) {
        offer->stays_on_host = stays_on_host(fd, to);
        if (!offer->ifindex)
            offer->ifindex = address_is_ipv4(to)
                                 ? socket->multicast_ifindex
                                 : (uint32_t)sys_option(fd, SOL_IPV6, IPV6_MULTICAST_IF);
        if (address_is_ipv4(to) && address_is_any(source))
            *source = address_from_ip(&socket->multicast_source, false, source->port);
    }

    outlet->offer = offer;
    outlet->state = OUTLET_OFFERING;
    if (!rendezvous_post(&offer->job, 0)) {
        offer_withdraw(outlet);
        heap_put(&offer_pool, offer);
    }
}

void offer_withdraw(struct outlet *outlet)
{
    lock_take(&leaf_lock);
    if (outlet->offer) {
        outlet->offer->outlet = NULL;
        outlet->offer = NULL;
        outlet->state = OUTLET_IDLE;
    }
    lock_release(&leaf_lock);
}
