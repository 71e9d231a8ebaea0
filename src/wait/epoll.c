/* epoll_wait(): one event for each socket, merged from the kernel and from its path. */
#include "base/real.h"
#include "base/sys.h"
#include "wait/poll.h"
#include "wait/set.h"

/* A watch that makes one in every few reports is polled, which saves its bell's cache misses. */
#define BUSY_GAP 4
#define BUSY_STREAK 16
#define IDLE_GAP 64

struct round {
    struct set *set;
    const struct epoll_call *call;
    uint32_t serial; /* the set's */
    int count;
    bool ask_kernel; /* a path has said so */
    bool asked;      /* a second answer would repeat the kernel's events */
    bool unchecked;  /* there was no room for all that may be ready */
};

static ALWAYS_INLINE long kernel_wait(const struct epoll_call *call, int skip, uint64_t timeout)
{
    struct timespec time = clock_to_timespec(timeout);
    int saved = errno, most = call->most - skip;
    int milliseconds = timeout == FOREVER
                           ? -1
                           : (int)min_u64((timeout + MILLISECOND - 1) / MILLISECOND, INT32_MAX);
    long result;

    if (call->precise)
        result = real(epoll_pwait2)(call->fd, call->events + skip, most,
                                    timeout == FOREVER ? NULL : &time, call->mask);
    else if (call->mask)
        result = real(epoll_pwait)(call->fd, call->events + skip, most, milliseconds, call->mask);
    else
        result = real(epoll_wait)(call->fd, call->events + skip, most, milliseconds);
    result = sys_from_libc(result);
    errno = saved;
    return result;
}

static bool is_reported(const struct round *round, const struct watch *watch)
{
    return watch->round == round->set->round && watch->slot < (uint32_t)round->count &&
           round->call->events[watch->slot].data.u64 == watch->data;
}

static void report(struct round *round, struct watch *watch, uint32_t events)
{
    struct set *set = round->set;

    if (is_reported(round, watch)) {
        round->call->events[watch->slot].events |= events;
        return;
    }
    watch->round = set->round;
    watch->slot = (uint32_t)round->count;
    round->call->events[round->count++] = (struct epoll_event){events, {.u64 = watch->data}};
    watch->wanted.fired = watch->wanted.events & EPOLLONESHOT;
    watch->unsure = false;
    watch->streak = ++set->reports - watch->reported_at <= BUSY_GAP ? watch->streak + 1 : 0;
    watch->reported_at = set->reports;
}

/* An edge carries all that holds, and the kernel says nothing of an entry that has no edge there.
 */
static NOINLINE uint32_t kernel_state(const struct watch *watch)
{
    struct pollfd entry = {watch->watcher.fd, (short)watch->wanted.events, 0};

    sys(ppoll, &entry, 1, &(struct timespec){0});
    return entry.revents & ~POLLNVAL;
}

/* Returns whether the watch has to be checked again without a bell. */
static ALWAYS_INLINE bool check(struct round *round, struct watch *watch)
{
    bool by_edge = (watch->wanted.events & (EPOLLET | EPOLLONESHOT)) == EPOLLET;
    bool reported = is_reported(round, watch);
    struct edges edges = watch->reported;

    if (!reported && (!watch_is_active(watch) || watch->unsure))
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
        watch->reported = edges;
        if (!reported && (found & READY_ASK_KERNEL) && (watch->wanted.events & ~events & EPOLLOUT))
            events |= kernel_state(watch);
    }
    if (events)
        report(round, watch, events);
    return found && !by_edge && !watch->wanted.fired;
}

/* Those that stay go to the back, so that a small array does not starve the others. */
static void look(struct round *round)
{
    struct set *set = round->set;

    set_hear_bells(set);
    struct link **last = set->to_check.end;
    round->unchecked = false;
    for (bool more = set->to_check.first; more;) {
        struct watch *watch = container_of(set->to_check.first, struct watch, to_check);

        more = &watch->to_check.next != last;
        if (round->count == round->call->most && !is_reported(round, watch)) {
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

/* Takes in `count` events that the kernel, asked in that round, has put behind those of this one.
 * Returns whether any was for something that no path would have told of. */
static bool take_kernel_events(struct round *round, long count, uint32_t asked_in)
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

        store_relaxed(&watch->sock->kernel_due, true);
        uint32_t wanted = watch_is_active(watch) || is_reported(round, watch)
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

static void sync_lacking(struct set *set)
{
    while (set->lacking.first)
        watch_sync(container_of(set->lacking.first, struct watch, lacking));
}

/* Asks the kernel without sleeping, and then the paths: a message on a pipe must not overtake
 * earlier bytes on a path. */
static long ask(struct round *round, uint64_t now)
{
    const struct epoll_call *call = round->call;
    struct set *set = round->set;
    bool fruitful = false;
    long count = 0;

    sync_lacking(set);
    /* Unwanted events may have filled the array. */
    for (int tries = 0; tries < 8 && round->count < call->most; tries++) {
        int room = call->most - round->count, before = round->count;
        count = sys(epoll_pwait, call->fd, call->events + round->count, room, 0);
        if (count > 0)
            fruitful |= take_kernel_events(round, count, set->round);
        if (count < room || round->count > before)
            break;
    }
    asking_done(&set->asking, now, 0, fruitful);
    set->paths_first = round->count == call->most;
    look(round);
    round->ask_kernel = false;
    round->asked = round->count;
    return count < 0 ? count : 0;
}

/* One look at both sources. Returns 0 or -errno. */
static ALWAYS_INLINE long look_at_both(struct round *round, uint64_t now, bool due, bool last)
{
    struct set *set = round->set;

    set->round++;
    if (unlikely(set->asleep))
        set_mark_asleep(set, NULL, false);
    if (due && !set->paths_first)
        return ask(round, now);

    set->paths_first = false;
    look(round);
    due |= round->ask_kernel || (last && !round->count && !asking_may_skip(&set->asking));
    if (due && round->count == round->call->most)
        set->asking.due = 0;
    else if (due)
        return ask(round, now);
    return 0;
}

/* By another thread, while the lock was released. */
static bool is_closed(const struct round *round)
{
    return round->set->serial != round->serial;
}

/* Returns with the lock held. If the set was closed meanwhile, the result is the kernel's own. */
static ALWAYS_INLINE long sleep_on(struct round *round, uint64_t timeout)
{
    const struct epoll_call *call = round->call;
    struct set *set = round->set;
    struct sleep_plan plan = {0};
    long result;

    set_mark_asleep(set, &plan, false);
    if (plan.grace)
        await_grace();
    uint32_t asked_in = ++set->round;
    look(round);
    if (round->count) {
        set_mark_asleep(set, NULL, false);
        return 0;
    }

    sync_lacking(set);
    set->sleepers++;
    set_unlock(set);
    if (sleep_plan_needs_poll(&plan)) {
        struct pollfd entry = {call->fd, POLLIN, 0};
        result = poll_kernel_and_plan(&entry, 1, &plan, timeout, call->mask);
        result = result > 0 ? kernel_wait(call, 0, 0) : result;
    } else {
        result = kernel_wait(call, 0, timeout);
    }
    set_lock(set);
    if (is_closed(round))
        return result;

    set->sleepers--;
    set->round++;
    if (set->asleep)
        set_mark_asleep(set, NULL, false);
    if (result > 0 && take_kernel_events(round, result, asked_in))
        set->asking.fruitless = 0;
    set->paths_first = round->count == call->most;
    if (result >= 0)
        look(round);
    return result < 0 ? result : 0;
}

/* While other threads sleep in the set, what comes in our absence has to wake them. */
static void leave_to_sleepers(struct round *round)
{
    struct set *set = round->set;
    struct sleep_plan plan = {0};

    set_mark_asleep(set, &plan, true);
    if (!set_hear_bells(set) && !round->unchecked)
        return;
    list_each (struct watch, watch, &set->to_check, to_check)
        if (!is_reported(round, watch))
            watch_wake_sleeper(watch);
}

/* The phases of a wait. Each has the lock on entry and on return, and gives 0 or -errno. */

/* One look before a sleep, which asks the kernel by itself. */
static ALWAYS_INLINE long glance(struct round *round, uint64_t now, bool due)
{
    struct set *set = round->set;
    long result = 0;

    if (set_hear_bells(set) || set->to_check.first)
        result = look_at_both(round, now, due && set->asking.due == 0, false);
    if (due && !round->asked && round->count && round->count < round->call->most)
        result = ask(round, now);
    return result;
}

static ALWAYS_INLINE long spin_on(struct round *round, struct spin *spin, bool due)
{
    const sigset_t *mask = round->call->mask;
    struct set *set = round->set;

    for (bool again = true; again;) {
        long result = look_at_both(round, spin->now, due, false);
        if (result || round->count)
            return result;

        uint64_t ask_at = set->asking.due;
        set_unlock(set);
        again = spin_again(spin);
        due = spin->now >= ask_at;
        /* Only the kernel can deliver a signal that the mask alone admits. */
        if (mask && due)
            result = poll_kernel(NULL, 0, 0, mask);
        set_lock(set);
        if (result || poll_is_interrupted(spin, mask))
            return result ?: -EINTR;
        if (is_closed(round))
            return -EBADF;
    }
    spin_end(spin, false);
    return 0;
}

/* Events that nobody wants any more may end a sleep with nothing to report. Only a wait that could
 * have spun `accounts` for its sleeps. */
static ALWAYS_INLINE long sleep_out(struct round *round, struct spin *spin, uint64_t start,
                                    bool accounts)
{
    uint64_t timeout = round->call->timeout;

    do {
        uint64_t left = clock_left(timeout, spin->now - start);
        long result = sleep_on(round, left);
        if (accounts)
            spin_slept(spin, round->count);
        if (result || round->count || !left || is_closed(round))
            return result;
        spin->now = clock_now();
    } while (spin->now - start < timeout);
    return 0;
}

long wait_epoll(const struct epoll_call *call)
{
    struct set *set = set_use(call->fd);
    uint64_t timeout = call->timeout;

    if (!set || call->most <= 0 ||
        (!timeout && !load_relaxed(&set->indexed) && !load_relaxed(&set->plugged)))
        return kernel_wait(call, 0, timeout);
    if (sock_may_freeze())
        wire_stream_settle();

    struct spin spin = spin_new();
    bool plugged = load_relaxed(&set->plugged);
    uint64_t start = spin.now = plugged || timeout != FOREVER ? clock_now() : 0;
    if (plugged) {
        thread_record();
        pthread_testcancel();
    }
    set_lock(set);
    if (unlikely(table_get(call->fd) != &set->file)) {
        set_unlock(set);
        return kernel_wait(call, 0, timeout);
    }

    struct round round = {.set = set, .serial = set->serial, .call = call};
    bool due = asking_is_due(&set->asking, start);
    long result;
    if (!timeout)
        result = look_at_both(&round, start, due, true);
    else if (plugged && spin_begin(&spin, start, timeout))
        result = spin_on(&round, &spin, due);
    else
        result = glance(&round, start, due);
    if (!result && !round.count && timeout)
        result = sleep_out(&round, &spin, start, plugged);

    if (likely(!is_closed(&round))) {
        if (round.count)
            set->asking.idle = 0;
        if (unlikely(set->sleepers) && set->plugged)
            leave_to_sleepers(&round);
    }
    set_unlock(set);
    spin_end(&spin, round.count);
    return round.count ?: result;
}
