/* Receiving from logs. */
#include "path/local/datagram.h"

#define PENDING_SPINS 20000

/* After a fork, the other process may have finished with the seat and given its slot away. */
static bool is_ours(const struct seat *seat)
{
    return GATE_TICKET(load_acquire(seat->gate)) == seat->ticket;
}

void seat_mark(struct seat *seat, uint64_t flags, bool on)
{
    if (!is_ours(seat))
        return;
    seat->wary |= on;
    if (on)
        fetch_or(seat->gate, flags);
    else
        fetch_and(seat->gate, ~flags);
    fence_after_atomic();
}

void seat_dismiss(struct seat *seat)
{
    if (is_ours(seat))
        store_release(&seat->cursor->keeps, true);
    seat_mark(seat, GATE_CLOSED, true);
}

/* A dead sender's claim is void. */
static union log_cursor seat_position(const struct seat *seat, bool dead)
{
    if (dead && is_ours(seat))
        fetch_and(&seat->cursor->next, ~(uint64_t)CURSOR_CLAIMED);
    return (union log_cursor){.word = load_acquire(&seat->cursor->next)};
}

bool seat_is_spent(const struct seat *seat)
{
    struct log_record record;
    bool dead = life_ended(seat->peer.life), closed = load_acquire(seat->gate) & GATE_CLOSED;
    bool intent = closed && log_has_intent(seat->log, seat->start);
    union log_cursor at = seat_position(seat, dead);
    enum log_state state = log_read(seat->log, seat->start, at, &record);

    if (!is_ours(seat))
        return true;
    if (at.offset & CURSOR_CLAIMED)
        return false;
    return state == LOG_ENDED || (state == LOG_EMPTY && closed && !intent) ||
           (state != LOG_READY && dead);
}

/* The sender is a few instructions from deciding, unless it has been stopped or killed. */
static NOINLINE enum log_state await_decision(struct seat *seat, struct log_record *record)
{
    enum log_state state = LOG_PENDING;

    for (int i = 0; state == LOG_PENDING && i < (seat->stalled ? 1 : PENDING_SPINS); i++) {
        bool dead = life_ended(seat->peer.life);
        seat->wary = seat->wary && log_has_intent(seat->log, seat->start);
        seat->at = seat_position(seat, dead);
        state = log_read(seat->log, seat->start, seat->at, record);
        if ((state == LOG_EMPTY && seat->wary) || (seat->at.offset & CURSOR_CLAIMED))
            state = LOG_PENDING;
        if (dead && state == LOG_PENDING)
            return LOG_ENDED;
    }
    if ((seat->stalled = state == LOG_PENDING))
        sys(sched_yield);
    return state;
}

static NOINLINE enum datagram_look take_news(struct local_flow *flow, struct seat *seat,
                                             enum log_state state, uint32_t hints)
{
    if (state == LOG_PENDING)
        return DATAGRAM_COMING;
    if (state == LOG_EMPTY) {
        seat->hints = hints;
        return DATAGRAM_IN_KERNEL;
    }
    if (seat->ended)
        return DATAGRAM_NONE;
    seat->ended = true;
    local_flow_notify(flow);
    return DATAGRAM_IN_KERNEL;
}

static ALWAYS_INLINE enum log_state read_next(struct seat *seat, struct log_record *record)
{
    union log_cursor at = {.word = load_acquire(&seat->cursor->next)};

    /* A small record's second line then travels beside its first, not after it. */
    __builtin_prefetch(seat->log + at.offset + log_span(CACHE_LINE) - 1);
    seat->at = at;
    return log_read(seat->log, seat->start, at, record);
}

static ALWAYS_INLINE enum datagram_look look(struct local_flow *flow, struct seat *seat,
                                             struct log_record *record)
{
    enum log_state state = read_next(seat, record);

    if (unlikely(state == LOG_PENDING || (state == LOG_EMPTY && seat->wary) ||
                 (seat->at.offset & CURSOR_CLAIMED)))
        state = await_decision(seat, record);
    if (unlikely(flow->leaving) && !is_ours(seat))
        state = LOG_ENDED;
    if (state == LOG_READY)
        return DATAGRAM_FOUND;
    if (likely(state == LOG_EMPTY && record->hints == seat->hints))
        return DATAGRAM_NONE;
    return take_news(flow, seat, state, record->hints);
}

static struct seat *first_in_line(const struct local_flow *flow)
{
    return LIST_ENTRY_OF(flow->line.first, struct seat, in_line);
}

/* A feed goes round its groups, so a seat's next record mostly belongs at the back. */
static void join_line(struct local_flow *flow, struct seat *seat, uint64_t stamp)
{
    struct link **place = flow->line.first ? flow->line.end : &flow->line.first;

    while (place != &flow->line.first &&
           container_of(place, struct seat, in_line.next)->stamp > stamp)
        place = container_of(place, struct link, next)->back;
    seat->stamp = stamp;
    seat->pass = flow->passes;
    seat->in_line = (struct link){*place, place};
    if (*place)
        (*place)->back = &seat->in_line.next;
    else
        flow->line.end = &seat->in_line.next;
    *place = &seat->in_line;
}

/* Looks at every seat that is not in line. */
static enum datagram_look make_pass(struct local_flow *flow)
{
    enum datagram_look news = DATAGRAM_NONE;

    flow->passes++;
    for (struct seat *seat = flow->seats; seat; seat = seat->next) {
        struct log_record record;
        if (link_listed(&seat->in_line) ||
            (!flow->leaving && log_read(seat->log, seat->start, seat->at, &record) == LOG_EMPTY &&
             record.hints == seat->hints && !seat->wary))
            continue;
        enum datagram_look found = look(flow, seat, &record);
        if (found == DATAGRAM_FOUND)
            join_line(flow, seat, record.stamp);
        else
            news = found > news ? found : news;
    }
    return news;
}

/* A pass can miss an older record that came, to a seat it had passed, just before one that it
 * found. So the first in line counts as the oldest only once a later pass has been made. */
static NOINLINE enum datagram_look choose(struct local_flow *flow, struct log_record *record)
{
    enum datagram_look news = DATAGRAM_NONE;

    for (struct seat *seat = first_in_line(flow);; seat = first_in_line(flow)) {
        enum datagram_look found;
        if (!seat || seat->pass == flow->passes) {
            found = make_pass(flow);
            if (!flow->line.first)
                return found > news ? found : news;
        } else {
            list_remove(&flow->line, &seat->in_line);
            flow->current = seat;
            if ((found = look(flow, seat, record)) == DATAGRAM_FOUND)
                return found;
            flow->current = NULL;
        }
        news = found > news ? found : news;
    }
}

static NOINLINE void go_back_in_line(struct local_flow *flow, struct seat *seat)
{
    struct log_record record;

    if (!link_listed(&seat->in_line) &&
        log_read(seat->log, seat->start, seat->at, &record) == LOG_READY)
        join_line(flow, seat, record.stamp);
}

static ALWAYS_INLINE enum datagram_look give(struct seat *seat, const struct log_record *record,
                                             struct datagram *datagram)
{
    seat->after = record->next;
    seat->flags = record->flags;
    *datagram = (struct datagram){record->data, &seat->route, record->stamp, record->size,
                                  record->flags & LOG_AFTER_KERNEL};
    return DATAGRAM_FOUND;
}

static NOINLINE enum datagram_look peek_in_full(struct local_flow *flow, struct log_record *record)
{
    enum datagram_look found = flow->current ? look(flow, flow->current, record) : DATAGRAM_NONE;
    if (found == DATAGRAM_FOUND || flow->has_one_seat)
        return found;
    flow->current = NULL;
    return choose(flow, record);
}

enum datagram_look local_datagram_peek(struct datagram_flow *base, struct datagram *datagram)
{
    struct local_flow *flow = local_flow_of(base);
    struct seat *seat = flow->current;

    if (likely(seat && !flow->leaving)) {
        struct log_record record;
        enum log_state state = read_next(seat, &record);
        if (state == LOG_READY)
            return give(seat, &record, datagram);
        if (likely(state == LOG_EMPTY && record.hints == seat->hints && !seat->wary &&
                   flow->has_one_seat))
            return DATAGRAM_NONE;
    }

    struct log_record record;
    enum datagram_look found = peek_in_full(flow, &record);
    return found == DATAGRAM_FOUND ? give(flow->current, &record, datagram) : found;
}

const uint32_t *local_datagram_quiet_word(struct datagram_flow *base, uint32_t *value)
{
    const struct local_flow *flow = local_flow_of(base);
    const struct seat *seat = flow->seats;

    if (!flow->has_one_seat || flow->leaving || seat->wary || seat->ended)
        return NULL;
    *value = seat->hints << 8 | LOG_EMPTY;
    return &((const struct log_header *)(seat->log + seat->at.offset))->state;
}

bool local_datagram_consume(struct datagram_flow *base, bool lend)
{
    struct local_flow *flow = local_flow_of(base);
    struct seat *seat = flow->current;

    if (!flow->has_one_seat)
        flow->current = NULL;
    if (unlikely(lend)) {
        store_release(&seat->cursor->lent, seat->at.word);
        flow->lender = seat;
    }
    if (unlikely(!compare_swap(&seat->cursor->next, seat->at.word, seat->after.word)))
        return false;
    for (size_t ahead = 0; ahead < 2; ahead++)
        __builtin_prefetch(seat->log + seat->after.offset + ahead * CACHE_LINE);
    seat->at = seat->after;
    if (!flow->has_one_seat)
        go_back_in_line(flow, seat);
    seat->hints = 0;
    seat->stalled = false;
    if (unlikely(seat->flags & LOG_AFTER_PROBE)) {
        /* If the kernel withheld that one, it is for the kernel to judge those that follow. */
        if (!seat->heard)
            seat_dismiss(seat);
        seat->heard = false;
    }
    return true;
}

void seat_reclaim(struct datagram_flow *base)
{
    struct local_flow *flow = local_flow_of(base);

    if (flow->lender)
        store_release(&flow->lender->cursor->lent, 0);
    flow->lender = NULL;
}

void seat_heard(struct datagram_flow *base, const struct datagram_route *route, uint64_t stamp)
{
    for (struct seat *seat = local_flow_of(base)->seats; seat; seat = seat->next) {
        struct datagram_route *ours = &seat->route;
        if (address_compare(&ours->destination, &route->destination) != 0 ||
            address_compare(&ours->source, &route->source) != 0 || stamp < seat->since ||
            (ours->ifindex && ours->ifindex != route->ifindex))
            continue;
        seat->heard = true;
        seat->heard_at = stamp;
        if (load_relaxed(seat->gate) & GATE_UNHEARD) {
            *ours = *route;
            seat_mark(seat, GATE_UNHEARD, false);
        }
    }
}

uint64_t seat_unheard(struct datagram_flow *base)
{
    const struct seat *seat = local_flow_of(base)->current;

    if (!seat || (load_relaxed(seat->gate) & GATE_CLOSED))
        return 0;
    uint64_t sent_at = load_relaxed(&log_preface(seat->log, seat->start)->kernel_sent_at);
    return sent_at > seat->heard_at ? sent_at : 0;
}

uint64_t seat_arrivals(struct datagram_flow *base)
{
    struct local_flow *flow = local_flow_of(base);

    for (struct seat *seat = flow->seats; seat; seat = seat->next) {
        union log_cursor next = {.word = load_acquire(&seat->cursor->next)};
        struct log_record record;

        /* What has been read may have been overwritten since. */
        if (seat->counted.charge - next.charge > INT32_MAX)
            seat->counted = next;
        for (uint32_t most = LOG_RECORDS_MOST;
             most && log_read(seat->log, seat->start, seat->counted, &record) == LOG_READY;
             most--) {
            seat->counted = record.next;
            flow->arrivals++;
        }
    }
    return flow->arrivals;
}
