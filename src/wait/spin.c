#include "wait/spin.h"

#include "proc/process.h"
#include "shunt.h"

#define SLEEP_SAVED (20 * MICROSECOND)
#define BUDGETS_SAVED_UP 8
#define LEAST_PAUSE (200 * MICROSECOND)
#define MOST_PAUSE (32 * MILLISECOND)

/* After this long a spin is no longer a matter of nanoseconds, and is kinder to its neighbours. */
#define RELAX_AFTER (20 * MICROSECOND)
#define YIELD_AFTER MILLISECOND

/* A yield that takes longer has let another thread run; a sleep that takes less was ended by one.
 */
#define BARE_YIELD MICROSECOND
#define HANDOVER (25 * MICROSECOND)
#define MOST_CROWDING (SPIN_CROWDED + 4)

/* A yield to a thread that keeps the core for its whole slice may lose this share of the time. */
#define LOST_SHARE 128
#define MOST_LONG_TURNS 3

/* Asking takes at most this share of a thread's time. */
#define ASKING_SHARE 64
#define LEAST_ASKING_PERIOD (10 * MICROSECOND)
#define MOST_ASKING_PERIOD (250 * MICROSECOND)

/* A poll of many descriptors makes sleeping, waking and asking dearer, here and at a peer that does
 * the same. So the spin and the asking period grow by this many scans. */
#define SCANS_WAITED 4

thread_local struct spin_account spin_account;

void spin_set_thread(int microseconds)
{
    spin_account.credit = 0;
    spin_account.is_set = microseconds != SHUNT_SPIN_DEFAULT;
    spin_account.fixed = microseconds < 0 ? FOREVER : (uint64_t)microseconds * MICROSECOND;
}

static uint64_t longest(const struct spin *spin)
{
    return settings.spin_ns +
           (settings.spin_ns && settings.spin_ns != FOREVER ? SCANS_WAITED * spin->scan : 0);
}

static uint64_t budget(const struct spin *spin, uint64_t now)
{
    if (spin_account.is_set)
        return spin_account.fixed;
    if (settings.spin_ns == FOREVER)
        return FOREVER;
    if (process.cpu_limited ||
        (!spin_account.credit && (spin_account.slept_long || now < spin_account.probe_at)))
        return 0;
    /* A busy peer is held up now and then, and a sleep would send its next burst the slow way. */
    return max_u64(longest(spin), settings.spin_stretches ? spin_account.credit / 2 : 0);
}

static bool begin(struct spin *spin, uint64_t now, uint64_t length, bool yields)
{
    spin->yields = yields;
    spin->turns = yields ? SPIN_TURNS_A_CLOCK - 1 : 0;
    spin->yielded = false;
    spin->now = now;
    spin->start = length ? now : 0;
    spin->end = length > FOREVER - now ? FOREVER : now + length;
    return length;
}

bool spin_begin(struct spin *spin, uint64_t now, uint64_t limit)
{
    if (unlikely(self.peer_on_core)) {
        self.peer_on_core = spin_account.slept_long = false;
        spin_account.crowding = MOST_CROWDING;
    }
    return begin(spin, now, min_u64(budget(spin, now), limit),
                 spin_account.crowding >= SPIN_CROWDED);
}

bool spin_begin_for_room(struct spin *spin, uint64_t limit)
{
    bool allowed =
        spin_account.is_set ? spin_account.fixed : settings.spin_ns && !process.cpu_limited;

    uint64_t now = clock_now();
    bool yields = self.peer_on_core && now >= spin_account.yield_for_room_at;

    self.peer_on_core = false;
    return begin(spin, now, allowed ? limit : 0, yields);
}

static void stop(struct spin *spin)
{
    self.record->stats.spin_ns += spin->now - spin->start;
    spin->start = 0;
}

/* Where other work makes the turns long, the kernel's larger buffers get more done in each. */
void spin_end_for_room(struct spin *spin, bool hit)
{
    if (hit && spin->yielded) {
        uint64_t spent = spin->now - spin->start;

        spin_account.long_turns = spent > YIELD_AFTER ? spin_account.long_turns + 1 : 0;
        if (spin_account.long_turns >= MOST_LONG_TURNS)
            spin_account.yield_for_room_at = spin->now + min_u64(spent * LOST_SHARE, SECOND);
    }
    stop(spin);
}

static void yield(struct spin *spin)
{
    uint64_t before = spin->now;

    sys(sched_yield);
    spin->now = clock_now();
    spin->yielded = true;
    spin->gave_way = spin->now - before > BARE_YIELD && spin->now - before < YIELD_AFTER;
}

NOINLINE bool spin_check_time(struct spin *spin)
{
    spin->now = clock_now();
    if (spin->now - spin->start > RELAX_AFTER) {
        cpu_relax();
        pthread_testcancel();
    }
    if (spin->yields) {
        yield(spin);
        spin->turns |= SPIN_TURNS_A_CLOCK - 1;
    } else if (spin->now - spin->start > YIELD_AFTER &&
               spin->turns % (SPIN_TURNS_A_CLOCK * 256) == 0) {
        yield(spin);
    }
    return spin->now < spin->end;
}

void spin_end(struct spin *spin, bool hit)
{
    struct stats_thread *counts = &self.record->stats;
    uint64_t spent = spin->now - spin->start;

    if (!spin->start)
        return;
    stop(spin);
    if (hit) {
        counts->spin_hits++;
        if (unlikely(spin->yielded && spin->gave_way))
            spin_account.crowding = MOST_CROWDING;
        else if (unlikely(spin_account.crowding) &&
                 (spin->yielded || spin_account.crowding < SPIN_CROWDED))
            spin_account.crowding--;
        if (unlikely(spent > longest(spin)) && !spin->yielded)
            spin_account.credit -= min_u64(spin_account.credit, spent - longest(spin));
        else
            spin_account.credit = min_u64(spin_account.credit + SLEEP_SAVED + spin->scan,
                                          BUDGETS_SAVED_UP * longest(spin));
        if (spin_account.credit > settings.spin_ns)
            spin_account.pause = 0;
        return;
    }
    counts->spin_misses++;
    spin_account.credit -= min_u64(spin_account.credit, spent);
    if (!spin_account.credit) {
        spin_account.pause = min_u64(max_u64(2 * spin_account.pause, LEAST_PAUSE), MOST_PAUSE);
        spin_account.probe_at = spin->now + spin_account.pause;
    }
    spin_account.just_missed = !spin->yielded;
    if (spin->yielded && spin->now - spin->end > YIELD_AFTER / 2 && spin->now > spin->end) {
        spin_account.credit = spin_account.crowding = 0;
        spin_account.probe_at = spin->now + min_u64(spent * LOST_SHARE, SECOND);
    }
}

uint64_t spin_slept(const struct spin *spin, bool woken_by_data)
{
    uint64_t now = clock_now();
    struct stats_thread *counts = &thread_record()->stats;

    counts->sleeps++;
    counts->wakeups += woken_by_data;
    if (spin_account.just_missed && !(woken_by_data && now - spin->now < HANDOVER))
        spin_account.crowding = 0;
    else if (spin_account.just_missed && ++spin_account.crowding == SPIN_CROWDED)
        spin_account.probe_at = 0;
    spin_account.just_missed = false;
    spin_account.slept_long = !woken_by_data || (now - spin->now) / 2 > longest(spin);
    return now;
}

void asking_done(struct asking *asking, uint64_t since, uint64_t scan, bool fruitful)
{
    uint64_t now = clock_now();

    asking->due = now + min_u64(max_u64((now - since) * ASKING_SHARE, LEAST_ASKING_PERIOD),
                                MOST_ASKING_PERIOD + SCANS_WAITED * scan);
    asking->kernel_calls = self.kernel_calls;
    asking->fruitless = fruitful ? 0 : (uint32_t)min_u64(asking->fruitless + 1, ASKING_STREAK);
}
