/* epoll_wait(): when it looks at the paths, asks the kernel, spins and sleeps. */
#include "base/real.h"
#include "base/sys.h"
#include "wait/poll.h"
#include "wait/round.h"
#include "wait/spent.h"

static ALWAYS_INLINE long kernel_wait(const struct epoll_call *call, int skip, uint64_t timeout)
{
    struct timespec time = clock_to_timespec(timeout);
    int saved = errno, most = call->most - skip;
    int milliseconds = timeout == FOREVER
                           ? -1
                           : (int)min_u64((timeout + MILLISECOND - 1) / MILLISECOND, INT32_MAX);
    long result;

    if (call->precise)
        result = real_epoll_pwait2(call->fd, call->events + skip, most,
                                   timeout == FOREVER ? NULL : &time, call->mask);
    else if (call->mask)
        result = real(epoll_pwait)(call->fd, call->events + skip, most, milliseconds, call->mask);
    else
        result = real(epoll_wait)(call->fd, call->events + skip, most, milliseconds);
    result = sys_from_libc(result);
    errno = saved;
    return result;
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
            fruitful |= round_take_events(round, count, set->round);
        if (count < room || round->count > before)
            break;
    }
    asking_done(&set->asking, now, 0, fruitful);
    set->paths_first = round->count == call->most;
    round_look(round);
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
    round_look(round);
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

static void settle_sleep(void *object, uint32_t serial)
{
    struct set *set = object;

    set_lock(set);
    if (set->serial == serial && !--set->sleepers && set->asleep)
        set_mark_asleep(set, NULL, false);
    set_unlock(set);
}

/* Returns with the lock held. If the set was closed meanwhile, the result is the kernel's own. */
static ALWAYS_INLINE long sleep_on(struct round *round, struct spin *spin, uint64_t timeout)
{
    const struct epoll_call *call = round->call;
    struct set *set = round->set;
    struct sleep_plan plan = {0};
    long result;

    set_mark_asleep(set, &plan, false);
    if (plan.grace)
        await_grace();
    uint32_t asked_in = ++set->round;
    round_look(round);
    if (round->count) {
        set_mark_asleep(set, NULL, false);
        return 0;
    }

    sync_lacking(set);
    struct debt debt = {settle_sleep, set, round->serial};
    set->sleepers++;
    debt_incur(debt);
    set_unlock(set);
    if (poll_is_interrupted(spin, call->mask)) {
        result = -EINTR;
    } else if (sleep_plan_needs_poll(&plan)) {
        struct pollfd entry = {call->fd, POLLIN, 0};
        result = poll_kernel_and_plan(&entry, 1, &plan, timeout, call->mask);
        result = result > 0 ? kernel_wait(call, 0, 0) : result;
    } else {
        result = kernel_wait(call, 0, timeout);
    }
    set_lock(set);
    bool owed = debt_repay(debt);
    if (is_closed(round))
        return result;

    set->sleepers -= owed;
    set->round++;
    if (set->asleep)
        set_mark_asleep(set, NULL, false);
    if (result > 0 && round_take_events(round, result, asked_in))
        set->asking.fruitless = 0;
    set->paths_first = round->count == call->most;
    if (result >= 0)
        round_look(round);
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
        if (!round_has(round, watch))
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
        long result = sleep_on(round, spin, left);
        if (accounts)
            spin_slept(spin, round->count);
        if (result || round->count || !left || is_closed(round))
            return result;
        spin->now = clock_now();
    } while (spin->now - start < timeout);
    return 0;
}

static long wait_on_opaque(const struct epoll_call *call)
{
    uint64_t left = call->timeout, start = left && left != FOREVER ? clock_now() : 0;

    for (;; left = clock_left(call->timeout, clock_now() - start)) {
        long count = kernel_wait(call, 0, left);
        if (count <= 0 || (count = spent_hide(call->fd, call->events, count)))
            return count;
    }
}

long wait_epoll(const struct epoll_call *call)
{
    struct set *set = set_use(call->fd);
    uint64_t timeout = call->timeout;

    if (!set)
        return wait_on_opaque(call);
    if (call->most <= 0 ||
        (!timeout && !load_relaxed(&set->indexed) && !load_relaxed(&set->plugged)))
        return kernel_wait(call, 0, timeout);
    if (sock_may_freeze())
        wire_stream_settle();

    debt_check();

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
