/* Sending into a log. */
#include "path/local/census.h"
#include "path/local/datagram.h"
#include "path/shm.h"
#include "proc/process.h"

/* A member that is behind is waited for, but only with time that logs have saved this thread: so it
 * gets no burst of kernel datagrams to fall further behind with, and the sender is never slower
 * than on the kernel. */
#define SAVED_BY_A_RECORD 1024
#define SAVED_BY_A_MEMBER 256
#define SAVED_MOST (128 * MICROSECOND)
#define ROOM_POLL_PERIOD MICROSECOND

static thread_local uint64_t saved;

/* With `ring`, it also rings the members' bells. The caller's store to the log was a fence, so a
 * bit that is still set needs no second ring. */
static ALWAYS_INLINE enum turnout call_roll(const struct feed *feed, bool ring)
{
    enum turnout turnout = ALL_POLLING;
    uint64_t bits = 0;

    for (const struct member *member = feed->members; member; member = member->next) {
        struct bell *bell = member->pull.bell;
        uint64_t gate = (load_relaxed(member->gate) ^ member->ticket) & ~(uint64_t)GATE_STAMPS;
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

/* The rare checks. About once a second a datagram takes the kernel, so that the firewall has its
 * say; but rather not past unread records, which a write-back could no longer put before it. */
static NOINLINE bool may_go_on(struct outlet *outlet, int fd, uint64_t now)
{
    if (!outlet->feed.exclusive && !census_is_fresh(now)) {
        if (call_roll(&outlet->feed, false) != SOME_AWAY)
            census_request();
        return false;
    }
    outlet_review(outlet, fd);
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
    /* The clock is read while the record's lines are on their way to this core, or even after the
     * record has left: a lone log's times need only be in order with our own kernel sends. */
    prefetch_for_writing(payload - sizeof(struct log_header));
    prefetch_for_writing(payload + min_u64(size, CACHE_LINE));
    uint32_t sends = load_relaxed(datagram_sends_to(outlet->to.address.port));
    unsigned flags = outlet->flags | (sends != outlet->kernel_sends ? LOG_AFTER_KERNEL : 0);
    bool time_can_wait =
        feed->exclusive && !flags && !(load_relaxed(feed->members->gate) & GATE_STAMPS);
    uint64_t now = time_can_wait ? outlet->last_sent : datagram_now();
    if (unlikely(needs_rare_checks(outlet, now))) {
        log_intend(writer, intends = false);
        if (!may_go_on(outlet, fd, now))
            return false;
    }

    if (unlikely(outlet->flags))
        store_relaxed(&log_preface(writer->log, writer->start)->kernel_sent_at,
                      outlet->kernel_sent_at);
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
    outlet->last_sent = time_can_wait ? datagram_now() : now;
    outlet->kernel_sends = sends;
    outlet->flags = 0;
    saved += SAVED_BY_A_RECORD + SAVED_BY_A_MEMBER * (uint64_t)feed->member_count;
    if (!feed->exclusive)
        census_use();
    return true;
}

bool local_datagram_send(struct datagram_flow *base, int fd, const struct datagram_name *to,
                         struct iov_cursor data, size_t size)
{
    struct local_flow *flow = local_flow_of(base);
    struct outlet *outlet = outlet_find(flow, to);

    if (unlikely(!outlet || load_acquire(&outlet->state) != OUTLET_OPEN)) {
        outlet_approach(flow, fd, to, outlet);
    } else if (likely(append(outlet, fd, &data, size))) {
        return true;
    } else {
        outlet->turnout = SOME_AWAY;
        if (outlet->state == OUTLET_OPEN)
            outlet_review(outlet, fd);
    }
    if (outlet && load_relaxed(&outlet->state) != OUTLET_IDLE)
        outlet->refused_at = datagram_now();
    return false;
}

void outlet_sent_kernel(struct datagram_flow *base, int fd, const struct datagram_name *to,
                        long result)
{
    struct outlet *outlet = outlet_find(local_flow_of(base), to);

    (void)fd;
    if (outlet && result >= 0)
        outlet->kernel_sent_at = outlet->refused_at;
    if (!outlet || load_acquire(&outlet->state) != OUTLET_OPEN)
        return;
    if (result < 0) {
        if (result != -EAGAIN && result != -EMSGSIZE && result != -EINTR)
            outlet_end(outlet, -1);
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
