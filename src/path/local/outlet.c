/* Sending into logs, and the table of a socket's destinations. */
#include "control/rules.h"
#include "path/local/census.h"
#include "path/local/datagram.h"
#include "path/shm.h"
#include "proc/lock.h"
#include "proc/process.h"

#define BUCKETS 1024
#define OUTLETS_MOST 4096
#define IDLE_SECONDS 10
#define HOT_AFTER 4 /* datagrams to one destination, from a socket that is hot already */

/* A member that is behind is waited for, but only with time that logs have saved this thread: so it
 * gets no burst of kernel datagrams to fall further behind with, and the sender is never slower
 * than on the kernel. */
#define SAVED_BY_A_RECORD 512
#define SAVED_MOST (128 * MICROSECOND)
#define ROOM_POLL_PERIOD MICROSECOND

static __thread uint64_t saved;

static struct pool outlet_pool = POOL_OF(struct outlet);

/* Roughly: a shift is enough. */
static uint32_t second_of(uint64_t now)
{
    return (uint32_t)(now >> 30);
}

static ALWAYS_INLINE bool leads_to(const struct outlet *outlet, const struct datagram_name *to)
{
    return memcmp(&outlet->to, to, sizeof *to) == 0;
}

static struct outlet **bucket_of(const struct local_flow *flow, const struct datagram_name *to)
{
    return &flow->buckets[address_hash(&to->address) % BUCKETS];
}

static ALWAYS_INLINE struct outlet *find(struct local_flow *flow, const struct datagram_name *to)
{
    struct outlet *outlet = flow->buckets ? *bucket_of(flow, to) : flow->first;

    while (outlet && !leads_to(outlet, to))
        outlet = outlet->next;
    return outlet;
}

enum turnout {
    SOME_AWAY,   /* would not see a record now */
    ALL_POLLING, /* none has a bell */
    ALL_AWAKE,
};

/* With `ring`, it also rings the members' bells. The caller's store to the log was a fence, so a
 * bit that is still set needs no second ring. */
static ALWAYS_INLINE enum turnout call_roll(const struct feed *feed, bool ring)
{
    enum turnout turnout = ALL_POLLING;
    uint64_t bits = 0;

    for (const struct member *member = feed->members; member; member = member->next) {
        struct bell *bell = member->pull.bell;
        uint64_t gate = load_relaxed(member->gate) ^ member->ticket;
        if (unlikely(gate > GATE_BELL || life_ended(member->peer.life)))
            return SOME_AWAY;
        bits |= gate ? member->pull.bit : 0;
        if (!bits || (member->next && member->next->pull.bell == bell))
            continue;
        if (ring && (load_relaxed(&bell->ready) & bits) != bits
                ? bell_ring((struct bell_pull){bell, bits})
                : load_relaxed(&bell->asleep) & bits)
            return SOME_AWAY;
        turnout = ALL_AWAKE;
        bits = 0;
    }
    return turnout;
}

static union log_cursor cursor_of(const struct member *member)
{
    /* local_datagram_consume() stores these two in the other order. */
    uint64_t next = load_acquire(&member->cursor->next), lent = load_acquire(&member->cursor->lent);

    return (union log_cursor){.word = lent ? lent : next};
}

/* Whether the kernel has room for what is unread from `at`, and has been sent nothing newer. */
static bool fits_behind(const struct outlet *outlet, union log_cursor at)
{
    const struct log_writer *writer = &outlet->feed.writer;
    struct log_record record;

    if (outlet->kernel_sends != load_relaxed(datagram_sends_to(outlet->to.address.port)) ||
        writer->tail.charge - at.charge > outlet->feed.members->limit / 2)
        return false;
    for (uint32_t count = 0; log_read(writer->log, writer->start, at, &record) == LOG_READY;
         count++, at = record.next)
        if (count == LOG_RECORDS_MOST || (count && (record.flags & LOG_AFTER_KERNEL)))
            return false;
    return true;
}

/* Sends again, through the kernel, what a log's only member has not read, since nobody could once
 * the log has ended. Unless the member asks, that is done only where it cannot tell. The cursor is
 * claimed and moves after each send, so our death can repeat a datagram but not lose one. */
static void write_back(const struct outlet *outlet, int fd)
{
    const struct log_writer *writer = &outlet->feed.writer;
    const struct member *member = outlet->feed.members;
    uint64_t gate = load_acquire(member->gate) ^ member->ticket, *next = &member->cursor->next;
    union log_cursor at = {.word = load_acquire(next)};
    struct log_record record;
    union socket_name name;
    size_t name_size =
        address_to_name(&outlet->to.address, outlet->flow->socket->ipv6, outlet->to.scope, &name);

    if (member->next || GATE_TICKET(gate) ||
        !((gate & GATE_RETURN) ||
          (outlet->feed.exclusive && !load_acquire(&member->cursor->keeps) &&
           !life_ended(member->peer.life) && fits_behind(outlet, at))))
        return;
    at.word = fetch_or(next, CURSOR_CLAIMED);
    for (uint32_t count = 0;
         count < LOG_RECORDS_MOST &&
         log_read(writer->log, writer->start, at, &record) == LOG_READY &&
         sys(sendto, fd, record.data, record.size, MSG_DONTWAIT, &name, name_size) >= 0;
         count++, at = record.next)
        store_release(next, record.next.word | CURSOR_CLAIMED);
    store_release(next, at.word);
    sys_option(fd, SOL_SOCKET,
               SO_ERROR); /* if the member has gone, that is no news of the program's */
}

/* `fd` is -1 if the socket can no longer send as it did. */
static void end(struct outlet *outlet, int fd)
{
    struct local_flow *flow = outlet->flow;

    if (fd >= 0)
        write_back(outlet, fd);
    if (outlet->feed.writer.tail.charge) { /* it was worth making, so the next may be too */
        outlet->failures = (uint8_t)min_u64(outlet->failures, 1);
        outlet->retry_at = min_u64(outlet->retry_at, clock_now());
    }
    feed_end(&outlet->feed, !flow->inherited);
    outlet->state = OUTLET_IDLE;
    store_relaxed(&flow->refusal, REASON_PEER_LEFT);
    if (fetch_sub(&flow->open_outlets, 1) == 1)
        local_flow_notify(flow);
}

/* Ends the log if its members are no longer just the sockets that the kernel would deliver to. */
static void review(struct outlet *outlet, int fd)
{
    struct feed *feed = &outlet->feed;
    uint32_t generation = load_acquire(&census.generation);
    bool stale = generation != feed->generation && !feed->exclusive &&
                 census_mark(&feed->destination) != feed->mark;

    feed->generation = generation;
    for (const struct member *member = feed->members; member && !stale; member = member->next)
        stale = (load_relaxed(member->gate) ^ member->ticket) >= GATE_CLOSED ||
                life_ended(member->peer.life);
    if (stale)
        end(outlet, fd);
}

static void outlet_free(struct outlet *outlet, int fd)
{
    offer_withdraw(outlet);
    if (outlet->state == OUTLET_OPEN)
        end(outlet, fd);
    outlet->flow->outlet_count--;
    heap_put(&outlet_pool, outlet);
}

/* A server's clients come and go, so each new outlet pays for a look at some old ones. */
static void drop_idle(struct local_flow *flow, int fd, uint32_t second)
{
    struct outlet **link = &flow->buckets[flow->clock_hand++ % BUCKETS];

    while (*link) {
        struct outlet *outlet = *link;
        if (second - outlet->second > IDLE_SECONDS) {
            *link = outlet->next;
            outlet_free(outlet, fd);
        } else {
            link = &outlet->next;
        }
    }
}

/* Counts datagrams to destinations that have no outlet, in a table that all threads scribble on. A
 * place changes hands only now and then, so that two who share it both get their turn. */
static bool turns_hot(const struct local_flow *flow, const struct datagram_name *to)
{
    static uint32_t places[2048], misses;
    uint32_t hash = address_hash(&to->address) + (uint32_t)flow->socket->cookie * 0x9e3779b1u;
    uint32_t *place = &places[(hash >> 8) % COUNT_OF(places)], tag = hash << 4;
    uint32_t count = load_relaxed(place) ^ tag;

    if (count >= 16) {
        store_relaxed(&misses, load_relaxed(&misses) * 1664525u + 1013904223u);
        if (count != tag && load_relaxed(&misses) >> 29)
            return false;
        count = 0;
    }
    bool hot = count >= min_u64(HOT_AFTER, settings.promote_after);
    store_relaxed(place, hot ? 0 : tag + count + 1);
    return hot;
}

static struct outlet *outlet_make(struct local_flow *flow, int fd, const struct datagram_name *to,
                                  uint32_t second)
{
    if (flow->first && !flow->buckets) {
        if (!(flow->buckets = pages_get(BUCKETS * sizeof *flow->buckets)))
            return NULL;
        *bucket_of(flow, &flow->first->to) = flow->first;
    }
    for (int i = 0; flow->buckets && i < 16; i++)
        drop_idle(flow, fd, second);

    struct outlet *outlet = flow->outlet_count < OUTLETS_MOST ? heap_get(&outlet_pool) : NULL;
    if (!outlet)
        return NULL;
    struct outlet **link = flow->buckets ? bucket_of(flow, to) : &flow->first;
    *outlet = (struct outlet){.to = *to, .next = *link, .flow = flow};
    *link = outlet;
    flow->outlet_count++;
    return outlet;
}

/* Offers a log to a destination that has none, when it is time to. */
static NOINLINE void approach(struct local_flow *flow, int fd, const struct datagram_name *to,
                              struct outlet *outlet)
{
    const struct datagram_socket *socket = flow->socket;

    if (flow->leaving || (!outlet && !turns_hot(flow, to)))
        return;
    uint64_t now = clock_now();
    if (outlet && (load_acquire(&outlet->state) != OUTLET_IDLE || now < outlet->retry_at))
        return;
    uint32_t second = second_of(datagram_now());
    if (!process_is_clean() || (!outlet && !(outlet = outlet_make(flow, fd, to, second))))
        return;

    /* Each try that follows closely on the last puts the next one off for longer. */
    if (now > outlet->retry_at + SECOND)
        outlet->failures = 0;
    outlet->retry_at = now + (5 * MILLISECOND << outlet->failures);
    outlet->failures += outlet->failures < 8;
    outlet->second = second;
    outlet->populated = 0;
    outlet->turnout = SOME_AWAY;
    outlet->size_most = socket->may_not_fragment        ? 0
                        : address_is_ipv4(&to->address) ? 65507
                                                        : 65527;

    unsigned roles = ROLE_UDP_SENDER | (socket->peer.port ? ROLE_UDP_CONNECT : 0);
    if (rules_paths(roles, &socket->local, &to->address) & 1u << SHUNT_PATH_LOCAL) {
        offer_begin(outlet, fd);
    } else if (exchange(&flow->refusal, REASON_RULE) != REASON_RULE) {
        local_flow_notify(flow);
    }
}

/* The rare checks. About once a second a datagram takes the kernel, so that the firewall has its
 * say; but rather not past unread records, which a write-back could no longer put before it. */
static NOINLINE bool may_go_on(struct outlet *outlet, int fd, uint64_t now)
{
    if (!outlet->feed.exclusive && !census_is_fresh(now)) {
        if (call_roll(&outlet->feed, false) != SOME_AWAY)
            census_request();
        return false;
    }
    review(outlet, fd);
    if (outlet->state != OUTLET_OPEN)
        return false;
    if (outlet->second == second_of(now))
        return true;
    outlet->second = second_of(now);
    outlet->probe_put_off = !outlet->probe_put_off &&
                            cursor_of(outlet->feed.members).word != outlet->feed.writer.tail.word;
    return outlet->probe_put_off;
}

static char *look_for_room(struct outlet *outlet, uint32_t size)
{
    struct log_writer *writer = &outlet->feed.writer;

    log_forget_bounds(writer, outlet->populated);
    for (const struct member *member = outlet->feed.members; member; member = member->next)
        log_bound(writer, cursor_of(member), member->limit);
    return log_reserve(writer, size);
}

static NOINLINE char *make_room(struct outlet *outlet, uint32_t size)
{
    struct log_writer *writer = &outlet->feed.writer;
    uint32_t needed = writer->tail.offset + log_span(size) + log_span(0);

    if (needed > outlet->populated) {
        uint32_t more = (uint32_t)min_u64(LOG_SIZE, ((needed + needed / 2) | 4095) + 1);
        if (!shm_populate(writer->log + outlet->populated, more - outlet->populated))
            return NULL;
        outlet->populated = more;
    }

    char *payload = look_for_room(outlet, size);
    if (!payload && !outlet->full) {
        uint64_t began = clock_now(), now = began;
        saved = min_u64(saved, SAVED_MOST);
        while (!payload && now - began < saved) {
            for (uint64_t until = now + ROOM_POLL_PERIOD; (now = clock_now()) < until;)
                cpu_relax();
            payload = look_for_room(outlet, size);
        }
        saved -= min_u64(saved, now - began);
    }
    outlet->full = !payload;
    return payload;
}

static ALWAYS_INLINE bool needs_rare_checks(const struct outlet *outlet, uint64_t now)
{
    return second_of(now) != outlet->second ||
           (!outlet->feed.exclusive &&
            (!census_is_fresh(now) || load_relaxed(&census.generation) != outlet->feed.generation));
}

static ALWAYS_INLINE bool append(struct outlet *outlet, int fd, struct iov_cursor *data,
                                 size_t size)
{
    struct feed *feed = &outlet->feed;
    struct log_writer *writer = &feed->writer;

    if (unlikely(size > outlet->size_most || !process_is_clean() ||
                 (outlet->turnout == SOME_AWAY && call_roll(feed, false) == SOME_AWAY)))
        return false;
    char *payload = log_reserve(writer, (uint32_t)size);
    if (unlikely(!payload) && !(payload = make_room(outlet, (uint32_t)size)))
        return false;

    bool intends = outlet->turnout == ALL_POLLING;
    if (intends) {
        log_intend(writer, true);
        if (unlikely(call_roll(feed, false) != ALL_POLLING))
            log_intend(writer, intends = false);
    }
    /* The clock is read while the record's lines are on their way to this core. */
    prefetch_for_writing(payload - sizeof(struct log_header));
    prefetch_for_writing(payload + min_u64(size, CACHE_LINE));
    uint64_t now = datagram_now();
    if (unlikely(needs_rare_checks(outlet, now))) {
        log_intend(writer, intends = false);
        if (!may_go_on(outlet, fd, now))
            return false;
    }

    uint32_t sends = load_relaxed(datagram_sends_to(outlet->to.address.port));
    unsigned flags = outlet->flags | (sends != outlet->kernel_sends ? LOG_AFTER_KERNEL : 0);
    iov_gather(data, payload, size);
    flags = log_describe(writer, (uint32_t)size, flags, now);
    if (!intends) {
        log_propose(writer);
        if (unlikely((outlet->turnout = call_roll(feed, true)) == SOME_AWAY)) {
            log_withdraw(writer);
            return false;
        }
    }
    log_publish(writer, (uint32_t)size, flags);
    if (intends)
        log_intend(writer, false);

    for (size_t ahead = 2; ahead < 4; ahead++)
        prefetch_for_writing(writer->log + writer->tail.offset + ahead * CACHE_LINE);
    outlet->kernel_sends = sends;
    outlet->flags = 0;
    saved += SAVED_BY_A_RECORD;
    if (!feed->exclusive)
        census_use();
    return true;
}

bool local_datagram_send(struct datagram_flow *base, int fd, const struct datagram_name *to,
                         struct iov_cursor data, size_t size)
{
    struct local_flow *flow = local_flow_of(base);
    struct outlet *outlet = find(flow, to);

    if (unlikely(!outlet || load_acquire(&outlet->state) != OUTLET_OPEN)) {
        approach(flow, fd, to, outlet);
        return false;
    }
    if (likely(append(outlet, fd, &data, size)))
        return true;
    outlet->turnout = SOME_AWAY;
    if (outlet->state == OUTLET_OPEN)
        review(outlet, fd);
    return false;
}

void outlet_sent_kernel(struct datagram_flow *base, int fd, const struct datagram_name *to,
                        long result)
{
    struct outlet *outlet = find(local_flow_of(base), to);

    (void)fd;
    if (!outlet || load_acquire(&outlet->state) != OUTLET_OPEN)
        return;
    if (result < 0) {
        if (result != -EAGAIN && result != -EMSGSIZE && result != -EINTR)
            end(outlet, -1);
        return;
    }
    /* A log that opened during the call has members that may rightly not have heard this one. */
    if (outlet->populated)
        outlet->flags = LOG_AFTER_PROBE;
    outlet->flags |= LOG_AFTER_KERNEL;
    outlet->size_most = (uint32_t)max_u64(outlet->size_most, (uint64_t)result);
    log_hint(&outlet->feed.writer);
    feed_ring(&outlet->feed);
}

static void each_outlet(struct local_flow *flow, int fd, void (*visit)(struct outlet *, int fd))
{
    struct outlet **heads = flow->buckets ? flow->buckets : &flow->first;

    for (unsigned i = 0; i < (flow->buckets ? BUCKETS : 1); i++) {
        for (struct outlet *outlet = heads[i], *next; outlet; outlet = next) {
            next = outlet->next;
            visit(outlet, fd);
        }
    }
}

static void review_if_open(struct outlet *outlet, int fd)
{
    if (load_acquire(&outlet->state) == OUTLET_OPEN)
        review(outlet, fd);
}

void outlets_review(struct local_flow *flow, int fd)
{
    each_outlet(flow, fd, review_if_open);
}

void outlets_free(struct local_flow *flow, int fd)
{
    each_outlet(flow, fd, outlet_free);
    if (flow->buckets)
        pages_put(flow->buckets, BUCKETS * sizeof *flow->buckets);
    flow->buckets = NULL;
    flow->first = NULL;
}
