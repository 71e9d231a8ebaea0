/* The table of a socket's destinations, and the life of their logs. */
#include "control/rules.h"
#include "path/local/census.h"
#include "path/local/datagram.h"
#include "proc/lock.h"
#include "proc/process.h"

#define BUCKETS 1024
#define OUTLETS_MOST 4096
#define IDLE_SECONDS 10
#define HOT_AFTER 4 /* datagrams to one destination, from a socket that is hot already */

static struct pool outlet_pool = POOL_OF(struct outlet);

static ALWAYS_INLINE bool leads_to(const struct outlet *outlet, const struct datagram_name *to)
{
    return memcmp(&outlet->to, to, sizeof *to) == 0;
}

static struct outlet **bucket_of(const struct local_flow *flow, const struct datagram_name *to)
{
    return &flow->buckets[address_hash(&to->address) % BUCKETS];
}

struct outlet *outlet_find(struct local_flow *flow, const struct datagram_name *to)
{
    struct outlet *outlet = flow->buckets ? *bucket_of(flow, to) : flow->first;

    while (outlet && !leads_to(outlet, to))
        outlet = outlet->next;
    return outlet;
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
        !((gate & GATE_RETURN) || (outlet->feed.exclusive && !(gate & GATE_STAMPS) &&
                                   !load_acquire(&member->cursor->keeps) &&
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
    /* If the member has gone, that is no news of the program's. */
    sys_option(fd, SOL_SOCKET, SO_ERROR);
}

void outlet_end(struct outlet *outlet, int fd)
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

void outlet_review(struct outlet *outlet, int fd)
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
        outlet_end(outlet, fd);
}

static void outlet_free(struct outlet *outlet, int fd)
{
    offer_withdraw(outlet);
    if (outlet->state == OUTLET_OPEN)
        outlet_end(outlet, fd);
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

NOINLINE void outlet_approach(struct local_flow *flow, int fd, const struct datagram_name *to,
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
    outlet->flags = LOG_AFTER_KERNEL;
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
        outlet_review(outlet, fd);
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
