/* A socket's flow on the local path: its life, and that of its seats. */
#include "path/local/datagram.h"

#include "path/local/census.h"
#include "proc/lock.h"
#include "proc/process.h"

#define RETURN_PATIENCE (200 * MILLISECOND)

static enum reason reason_of(const struct local_flow *flow)
{
    if (process_is_clean())
        return (enum reason)load_relaxed(&flow->refusal);
    return process_awaits_verdict() ? REASON_MEETING : REASON_UNSEEN;
}

static bool carries(const struct local_flow *flow)
{
    return flow->seats || load_relaxed(&flow->open_outlets);
}

static bool can_go(const struct local_flow *flow, const struct seat *seat)
{
    return seat != flow->lender && seat_is_spent(seat);
}

static void mark_seats(struct local_flow *flow, uint64_t flags, bool on)
{
    for (struct seat *seat = flow->seats; seat; seat = seat->next)
        seat_mark(seat, flags, on);
}

/* Takes in the new seats, frees the spent ones, and tells the socket layer where we stand. */
static void settle(struct local_flow *flow)
{
    uint32_t freed = 0;

    lock_take(&leaf_lock);
    for (struct seat *seat; (seat = flow->new_seats);) {
        flow->new_seats = seat->next;
        seat->next = flow->seats;
        flow->seats = seat;
        seat_mark(seat, (flow->armed ? GATE_ASLEEP : 0) | (flow->ringing ? GATE_BELL : 0), true);
    }
    lock_release(&leaf_lock);

    for (struct seat **link = &flow->seats, *seat; (seat = *link);) {
        list_remove(&flow->line, &seat->in_line);
        if (!can_go(flow, seat)) {
            link = &seat->next;
            continue;
        }
        *link = seat->next;
        if (flow->current == seat)
            flow->current = NULL;
        seat_mark(seat, GATE_CLOSED, true);
        seat_free(seat, flow->inherited);
        freed++;
        flow->refusal = REASON_PEER_LEFT;
    }
    lock_take(&leaf_lock);
    flow->seat_count -= freed;
    lock_release(&leaf_lock);

    flow->has_one_seat = flow->seats && !flow->seats->next;
    if (flow->has_one_seat)
        flow->current = flow->seats;
    for (struct seat *seat = flow->seats; seat && !flow->leaving; seat = seat->next)
        if ((!flow->has_one_seat || flow->socket->stamps) &&
            !(load_relaxed(seat->gate) & GATE_STAMPS))
            seat_mark(seat, GATE_STAMPS, true);
    flow->flow.carries = carries(flow);
    flow->flow.listens = flow->seats;
    flow->flow.sends_only = !flow->seats;
    flow->flow.reason = reason_of(flow);
}

static struct datagram_flow *local_open(const struct datagram_socket *socket, int fd)
{
    struct local_flow *flow = advert_open(socket);

    (void)fd;
    if (!flow)
        return NULL;
    flow->flow.path = &local_datagram_path;
    store_relaxed(&flow->refusal, REASON_PEER_PLAIN);
    settle(flow);
    return &flow->flow;
}

/* Senders that were told that the socket is deaf have no gate to watch. */
static void announce_if_deaf(struct local_flow *flow, const struct in6_addr *group)
{
    struct address address = {.ip = group ? *group : in6addr_any, .port = flow->socket->local.port};

    lock_take(&leaf_lock);
    bool was_deaf = flow->was_deaf;
    flow->was_deaf = was_deaf && group;
    lock_release(&leaf_lock);
    if (was_deaf)
        census_announce(&address);
}

static void local_changed(struct datagram_flow *base, int fd, const struct in6_addr *group)
{
    struct local_flow *flow = local_flow_of(base);

    (void)fd;
    if (!group)
        outlets_free(flow, -1);
    settle(flow);
    for (struct seat *seat = flow->seats; seat; seat = seat->next)
        if (!group || IN6_ARE_ADDR_EQUAL(group, &seat->route.destination.ip))
            seat_dismiss(seat);
    announce_if_deaf(flow, group);
    settle(flow);
}

static void local_arm(struct datagram_flow *base, struct sleep_plan *plan)
{
    struct local_flow *flow = local_flow_of(base);

    if (flow->armed != (plan != NULL))
        mark_seats(flow, GATE_ASLEEP, plan);
    flow->armed = plan;
}

static bool local_bells(struct datagram_flow *base, void (*visit)(void *, struct bell_pull),
                        void *context)
{
    struct local_flow *flow = local_flow_of(base);

    flow->ringing = visit;
    for (struct seat *seat = flow->seats; seat && visit; seat = seat->next)
        visit(context, peer_our_bell(&seat->peer, seat->slot));
    if (!flow->inherited)
        mark_seats(flow, GATE_BELL, visit);
    return true;
}

static bool local_due(struct datagram_flow *base, uint64_t now, bool *again)
{
    struct local_flow *flow = local_flow_of(base);

    (void)now, (void)again;
    for (const struct seat *seat = flow->seats; seat; seat = seat->next)
        if (can_go(flow, seat) || !process_is_clean())
            return true;
    return load_relaxed(&flow->new_seats) || base->carries != carries(flow) ||
           (!base->carries && base->reason != reason_of(flow)) ||
           (load_relaxed(&flow->open_outlets) &&
            flow->announcements != load_relaxed(&census.announcements));
}

static void local_tick(struct datagram_flow *base, int fd, uint64_t now)
{
    struct local_flow *flow = local_flow_of(base);

    (void)now;
    flow->announcements = load_acquire(&census.announcements);
    outlets_review(flow, fd);
    if (!process_is_clean())
        mark_seats(flow, GATE_CLOSED, true);
    settle(flow);
}

/* Closes every seat. A sender must see the request to write back no later than the closing. */
static void leave(struct local_flow *flow, int fd, uint64_t flags)
{
    flow->leaving = true;
    advert_withdraw(flow);
    outlets_free(flow, fd);
    settle(flow);
    mark_seats(flow, GATE_CLOSED | flags, true);
    settle(flow);
}

/* A sender that will not write back, as for a log with other members, just ends the log. */
static bool may_be_returned(const struct seat *seat)
{
    struct log_record record;
    union log_cursor at = {.word = load_acquire(&seat->cursor->next)};
    enum log_state state = LOG_ENDED;

    for (uint32_t most = LOG_RECORDS_MOST; most; most--, at = record.next)
        if ((state = log_read(seat->log, seat->start, at, &record)) != LOG_READY)
            break;
    return (state < LOG_READY || (at.offset & CURSOR_CLAIMED)) && !life_ended(seat->peer.life);
}

static enum retreat_result local_retreat(struct datagram_flow *base, int fd, bool handing)
{
    struct local_flow *flow = local_flow_of(base);
    bool asking = handing && !flow->return_until;

    leave(flow, fd, asking ? GATE_RETURN : 0);
    announce_if_deaf(flow, NULL);
    if (asking && flow->seats) {
        flow->return_until = clock_now() + RETURN_PATIENCE;
        census_announce(&(struct address){.port = flow->socket->local.port});
    }

    if (clock_now() < flow->return_until)
        for (const struct seat *seat = flow->seats; seat; seat = seat->next)
            if (may_be_returned(seat))
                return RETREAT_PENDING;
    settle(flow);
    return flow->seats ? RETREAT_STRANDED : RETREAT_DONE;
}

static void local_inherit(struct datagram_flow *base)
{
    struct local_flow *flow = local_flow_of(base);

    flow->inherited = flow->leaving = true;
    advert_withdraw(flow);
    outlets_free(flow, -1);
    settle(flow);
}

static void local_close(struct datagram_flow *base, int fd, bool shared)
{
    struct local_flow *flow = local_flow_of(base);

    /* A child that closes what it never used must leave its parent's seats open. */
    seat_reclaim(base);
    for (struct seat *seat = flow->seats; seat && !shared && !flow->inherited; seat = seat->next)
        seat_dismiss(seat);
    if (!flow->inherited)
        leave(flow, fd, 0);
    if (shared && !flow->inherited)
        announce_if_deaf(flow, NULL);
    for (struct seat *seat; (seat = flow->seats);) {
        flow->seats = seat->next;
        seat_free(seat, shared || flow->inherited);
    }
    advert_close(flow);
}

const struct datagram_path local_datagram_path = {
    .id = SHUNT_PATH_LOCAL,
    .open = local_open,
    .changed = local_changed,
    .contested = census_announce,
    .send = local_datagram_send,
    .sent_kernel = outlet_sent_kernel,
    .peek = local_datagram_peek,
    .consume = local_datagram_consume,
    .reclaim = seat_reclaim,
    .heard = seat_heard,
    .unheard = seat_unheard,
    .arrivals = seat_arrivals,
    .arm = local_arm,
    .bells = local_bells,
    .due = local_due,
    .tick = local_tick,
    .retreat = local_retreat,
    .inherit = local_inherit,
    .close = local_close,
};
