#include "wait/round.h"

#include "base/sys.h"

/* A watch that makes one in every few reports is polled, which saves its bell's cache misses. */
#define BUSY_GAP 16
#define BUSY_STREAK 16
#define IDLE_GAP 64

static void report(struct round *round, struct watch *watch, uint32_t events)
{
    struct set *set = round->set;

    if (round_has(round, watch)) {
        round->call->events[watch->slot].events |= events;
        return;
    }
    watch->round = set->round;
    watch->slot = (uint32_t)round->count;
    round->call->events[round->count++] = (struct epoll_event){events, {.u64 = watch->data}};
    watch->wanted.fired = watch->wanted.events & EPOLLONESHOT;
    watch->watcher.unsure = false;
    watch->streak = ++set->reports - watch->reported_at <= BUSY_GAP ? watch->streak + 1 : 0;
    watch->reported_at = set->reports;
}

/* An edge carries all that holds, and the kernel says nothing of an entry that has no edge there.
 */
static NOINLINE uint32_t kernel_state(const struct watch *watch)
{
    return sys_ready(watch->watcher.fd, watch->wanted.events) & ~POLLNVAL;
}

/* Returns whether the watch has to be checked again without a bell. */
static ALWAYS_INLINE bool check(struct round *round, struct watch *watch)
{
    bool by_edge = (watch->wanted.events & (EPOLLET | EPOLLONESHOT)) == EPOLLET;
    bool reported = round_has(round, watch);
    struct edges edges = watch->reported;

    if (!reported && (!watch_is_active(watch) || watch->watcher.unsure))
        return false;
    unsigned found = watch_ready(watch, by_edge ? &edges : NULL);
    if (unlikely(found & READY_ASK_KERNEL)) {
        round->ask_kernel = true;
        if (!reported)
            watch_sync(watch);
    }

    uint32_t events = found & ~READY_ASK_KERNEL;
    if (by_edge) {
        if (!reported && !watch_has_edge(watch, events, &edges))
            return false;
        if (!(events & EPOLLOUT))
            edges.refusals = watch->reported.refusals;
        edges.echoes = watch->reported.echoes; /* their kernel event is still to come */
        watch->reported = edges;
        if (!reported && (found & READY_ASK_KERNEL) && (watch->wanted.events & ~events & EPOLLOUT))
            events |= kernel_state(watch);
    }
    if (events)
        report(round, watch, events);
    return found && !by_edge && !watch->wanted.fired;
}

/* Those that stay go to the back, so that a small array does not starve the others. */
void round_look(struct round *round)
{
    struct set *set = round->set;

    set_hear_bells(set);
    struct link **last = set->to_check.end;
    round->unchecked = false;
    for (bool more = set->to_check.first; more;) {
        struct watch *watch = container_of(set->to_check.first, struct watch, to_check);

        more = &watch->to_check.next != last;
        if (round->count == round->call->most && !round_has(round, watch)) {
            round->unchecked = true;
            break;
        }
        bool stays = check(round, watch);
        if (unlikely(watch->ringing ? watch->streak >= BUSY_STREAK && !watch->polled &&
                                          !set->sleepers && !set->asleep
                                    : set->reports - watch->reported_at > IDLE_GAP)) {
            watch_set_ringing(watch, !watch->ringing);
            stays = true;
        }
        if (watch->to_check.next || !(stays || watch->polled)) {
            list_remove(&set->to_check, &watch->to_check);
            if (stays || watch->polled)
                list_append(&set->to_check, &watch->to_check);
        }
    }
}

/* Whether the kernel's edge only tells of bytes that were reported while on the path. */
static bool is_echo(struct watch *watch, uint32_t events)
{
    struct edges edges = watch->reported;

    /* With EPOLLOUT, an edge for room to write may have come with it. */
    if (!watch->plugged || (watch->wanted.events & (EPOLLET | EPOLLONESHOT)) != EPOLLET ||
        (events & ~(EPOLLIN | EPOLLRDNORM)))
        return false;
    watch_ready(watch, &edges);
    bool echo = edges.echoes && edges.echoes != watch->reported.echoes &&
                edges.news == watch->reported.news;
    watch->reported.echoes = edges.echoes;
    return echo;
}

static bool is_since(const struct set *set, uint32_t round, uint32_t first)
{
    return round - first <= set->round - first;
}

/* While we came back from the kernel, another thread may have had a one-shot watch from its path,
 * read the bytes that our event tells of, and armed it again. */
static bool may_be_stale(const struct watch *watch, uint32_t asked_in)
{
    return (watch->wanted.events & EPOLLONESHOT) &&
           is_since(watch->set, watch->changed_in, asked_in);
}

/* Or it may have closed the socket, and with it the watch that would have held our event back. */
static bool is_orphan(struct set *set, uint64_t data, uint32_t asked_in)
{
    return unlikely(is_since(set, set->unindexed_in, asked_in)) &&
           !entries_have(&set->entries, data);
}

bool round_take_events(struct round *round, long count, uint32_t asked_in)
{
    struct epoll_event *events = round->call->events;
    bool fruitful = false;

    for (long i = round->count, end = i + count; i < end; i++) {
        struct epoll_event event = events[i];
        struct watch *watch = watch_find(round->set, event.data.u64);

        fruitful |= !watch || !watch->plugged || !watch->sock->receive.started;
        if (!watch) {
            if (!is_orphan(round->set, event.data.u64, asked_in))
                events[round->count++] = event;
            continue;
        }

        sock_hear_kernel(watch->sock, event.events & EPOLLIN);
        uint32_t wanted = watch_is_active(watch) || round_has(round, watch)
                              ? watch->wanted.events | EPOLLERR | EPOLLHUP
                              : 0;
        wanted &= ~watch_own_events(watch);
        watch->real.fired = watch->real.events & EPOLLONESHOT;
        if (unlikely(may_be_stale(watch, asked_in)) && (event.events & wanted))
            event.events &= kernel_state(watch);
        if ((event.events & wanted) && !is_echo(watch, event.events))
            report(round, watch, event.events & wanted);
        if ((event.events & ~wanted) || watch->real.fired)
            watch_sync(watch);
        if (watch->plugged)
            watch_check_soon(watch);
    }
    return fruitful;
}
