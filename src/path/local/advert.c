/* The member's part of the meeting. A hot socket listens on a name made of its cookie, and whoever
 * calls there may ask about any socket of this process. */
#include <stdio.h>

#include "control/rules.h"
#include "path/local/datagram.h"
#include "path/local/diag.h"
#include "path/local/netlink.h"
#include "path/shm.h"
#include "proc/lock.h"
#include "proc/process.h"

#define GUESTS_MOST 256
#define SEATS_MOST 2048 /* of one socket */

struct guest {
    struct meeting meeting;
    void *pool_link;
};

static struct pool flow_pool = POOL_OF(struct local_flow), seat_pool = POOL_OF(struct seat);
static struct pool guest_pool = POOL_OF(struct guest);
static unsigned guest_count;

/* By cookie, under leaf_lock. */
static struct list adverts[256];

static struct list *adverts_for(uint64_t cookie)
{
    return &adverts[cookie % COUNT_OF(adverts)];
}

static struct local_flow *find_flow(uint64_t cookie)
{
    list_each (struct local_flow, flow, adverts_for(cookie), advertised)
        if (flow->socket->cookie == cookie && flow->generation == stats.generation)
            return flow;
    return NULL;
}

/* The sender may name only a source that it could really send from. */
static bool is_honest(const struct meeting *meeting, const struct proposal *proposal)
{
    const struct address *source = &proposal->source, any = {0};
    struct diag_socket sender;
    struct route route;

    if (!log_start_is_valid(proposal->start) ||
        !diag_find_sender(proposal->sender, source, &proposal->destination, &sender) ||
        !meeting_is_with(meeting->source.fd, sender.uid))
        return false;
    if (!address_is_any(&sender.local) && !address_is_multicast(&sender.local))
        return address_compare(&sender.local, source) == 0;
    return address_is_any(source) ||
           (route_find(&any, source, IN6_IS_ADDR_LINKLOCAL(&source->ip) ? proposal->ifindex : 0,
                       &route) &&
            route.is_local);
}

/* Under leaf_lock. Only "deaf" has to be sure: a seat opens once the kernel has delivered. */
static enum answer_kind judge(struct local_flow *flow, const struct proposal *proposal)
{
    if (!flow)
        return ANSWER_NOT_MINE;
    const struct datagram_socket *socket = flow->socket;
    bool joined = !address_is_multicast(&proposal->destination);
    unsigned roles = ROLE_UDP_RECEIVER | (socket->peer.port ? ROLE_UDP_CONNECT : 0);

    for (const struct stats_group *group = socket->groups; group && !joined; group = group->next)
        joined = IN6_ARE_ADDR_EQUAL(&group->ip, &proposal->destination.ip);
    if (!joined && socket->only_joined[!address_is_ipv4(&proposal->destination)]) {
        flow->was_deaf = true;
        return ANSWER_DEAF;
    }
    if (!(rules_paths(roles, &proposal->destination, &proposal->source) & 1u << SHUNT_PATH_LOCAL))
        flow->refusal = REASON_RULE;
    else if (flow->seat_count >= SEATS_MOST)
        flow->refusal = REASON_RESOURCES;
    else if (process_is_clean() && !joined)
        return ANSWER_BYSTANDER;
    else if (process_is_clean())
        return socket->shares_port || socket->device ? ANSWER_MEMBER : ANSWER_EXCLUSIVE;
    return ANSWER_REFUSED;
}

void seat_free(struct seat *seat, bool keep_slot)
{
    if (seat->log)
        shm_unmap(seat->log, LOG_SIZE);
    if (!keep_slot)
        peer_free_slot(&seat->peer, seat->slot);
    peer_release(&seat->peer);
    heap_put(&seat_pool, seat);
}

static struct seat *seat_make(const struct peer *peer, const struct proposal *proposal, int log_fd)
{
    static uint32_t tickets;
    struct seat *seat = heap_get(&seat_pool);
    if (!seat)
        return NULL;

    peer_copy(&seat->peer, peer);
    seat->log = shm_map(log_fd, LOG_SIZE, false);
    seat->slot = peer_take_slot(&seat->peer);
    if (seat->slot >= 0) {
        struct seating *seating = seating_after(peer_our_bell(peer, 0).bell);
        seat->gate = &seating->gates[seat->slot];
        seat->cursor = &seating->cursors[seat->slot];
    }
    if (!seat->log || seat->slot < 0 || !shm_populate(seat->gate, sizeof *seat->gate) ||
        !shm_populate(seat->cursor, sizeof *seat->cursor)) {
        seat_free(seat, false);
        return NULL;
    }
    seat->route =
        (struct datagram_route){proposal->source, proposal->destination, proposal->ifindex, {0}};
    seat->start = seat->at.offset = seat->counted.offset = proposal->start;
    seat->ticket = ++tickets;
    store_release(seat->gate, (uint64_t)seat->ticket << 32 | GATE_UNHEARD);
    store_release(&seat->cursor->lent, 0);
    store_release(&seat->cursor->keeps, false);
    store_release(&seat->cursor->next, seat->counted.word);
    return seat;
}

/* A seat is made with no lock held, so the socket is judged again before it gets one. */
static struct answer answer_for(uint64_t cookie, const struct peer *peer,
                                const struct proposal *proposal, int log_fd)
{
    struct datagram_socket socket = {0}, refuser = {0};
    struct answer answer = {0};
    struct seat *seat = NULL;

    do {
        lock_take(&leaf_lock);
        struct local_flow *flow = find_flow(cookie);
        answer.kind = judge(flow, proposal);
        if (answer.kind >= ANSWER_BYSTANDER && seat) {
            socket = *flow->socket;
            answer = (struct answer){answer.kind, (uint32_t)seat->slot, seat->ticket,
                                     socket.receive_limit};
            seat->since = datagram_now();
            seat->next = flow->new_seats;
            flow->new_seats = seat;
            flow->seat_count++;
        }
        if (answer.kind == ANSWER_REFUSED)
            refuser = *flow->socket;
        lock_release(&leaf_lock);
    } while (answer.kind >= ANSWER_BYSTANDER && !seat &&
             (seat = seat_make(peer, proposal, log_fd)));

    if (refuser.notify)
        refuser.notify(refuser.owner);
    if (socket.notify)
        socket.notify(socket.owner);
    else if (seat)
        seat_free(seat, false);
    else if (answer.kind >= ANSWER_BYSTANDER)
        answer.kind = ANSWER_REFUSED;
    return answer;
}

static void on_goodbye(struct meeting *meeting, enum reason reason)
{
    (void)reason;
    guest_count--;
    heap_put(&guest_pool, container_of(meeting, struct guest, meeting));
}

static bool on_met(struct meeting *meeting)
{
    (void)meeting;
    return true;
}

static bool on_proposal(struct meeting *meeting, const void *data, size_t size, int fd)
{
    const struct proposal *proposal = data;
    struct answer answers[PROPOSAL_MOST] = {0};

    if (size == sizeof *proposal && is_honest(meeting, proposal)) {
        for (int i = 0; i < PROPOSAL_MOST && proposal->cookies[i]; i++)
            answers[i] = answer_for(proposal->cookies[i], &meeting->peer, proposal, fd);
        if (meeting_send(meeting, answers, sizeof answers, -1))
            return true;
    }
    meeting_end(meeting);
    on_goodbye(meeting, REASON_PEER_BROKE);
    return false;
}

static void on_guest(struct source *listener)
{
    static const struct meeting_ops ops = {on_met, on_proposal, on_goodbye};
    static uint32_t epoch;
    int fd = (int)sys(accept4, listener->fd, NULL, NULL, SOCK_NONBLOCK);

    if (epoch != rendezvous_epoch)
        guest_count = 0;
    epoch = rendezvous_epoch;
    if (fd < 0) {
        if (fd != -EAGAIN) /* it would stay readable, and keep this thread busy */
            rendezvous_close(listener);
        return;
    }
    struct guest *guest = guest_count < GUESTS_MOST ? heap_get(&guest_pool) : NULL;
    if (!guest)
        sys(close, fd);
    else if (meeting_begin(&guest->meeting, fd, &ops))
        guest_count++;
    else
        heap_put(&guest_pool, guest);
}

/* Runs once to listen, and once more to free the flow. */
static void on_job(struct job *job)
{
    struct local_flow *flow = container_of(job, struct local_flow, job);
    char name[32];

    lock_take(&leaf_lock);
    bool closed = flow->closed, again = link_listed(&job->link);
    if (!closed)
        sprintf(name, ADVERT_NAME, (unsigned long long)flow->socket->cookie);
    lock_release(&leaf_lock);

    if (!closed) {
        int fd = meeting_listen(name);
        if (fd >= 0 && rendezvous_watch(&flow->listener, fd, on_guest))
            flow->epoch = rendezvous_epoch;
    } else if (!again) {
        if (flow->epoch == rendezvous_epoch)
            rendezvous_close(&flow->listener);
        heap_put(&flow_pool, flow);
    }
}

struct local_flow *advert_open(const struct datagram_socket *socket)
{
    struct local_flow *flow = heap_get(&flow_pool);
    if (!flow)
        return NULL;

    flow->socket = socket;
    flow->generation = stats.generation;
    flow->job.run = on_job;
    lock_take(&leaf_lock);
    list_append(adverts_for(socket->cookie), &flow->advertised);
    rendezvous_post_locked(&flow->job, 0);
    lock_release(&leaf_lock);
    return flow;
}

void advert_withdraw(struct local_flow *flow)
{
    lock_take(&leaf_lock);
    list_remove(adverts_for(flow->socket->cookie), &flow->advertised);
    lock_release(&leaf_lock);
}

void advert_close(struct local_flow *flow)
{
    lock_take(&leaf_lock);
    flow->closed = true;
    if (!link_listed(&flow->job.link) && !rendezvous_post_locked(&flow->job, 0))
        pool_put(&flow_pool, flow);
    lock_release(&leaf_lock);
}
