/* When a thread spins, and for how long. Each thread keeps its own account: a spin that ends with
 * data earns the sleep that it saved, one that does not costs its length, and a thread with nothing
 * left only probes now and then. So it does not spin for a peer that is idle. Savings can also buy
 * a spin longer than the budget.
 *
 * A peer that shares the thread's core answers only once the spin has ended. The thread then yields
 * at each turn instead, which is cheaper than a sleep; and as both stay runnable, the scheduler
 * moves one to a free core, where sleeping would have kept them together. */
#pragma once

#include "base/clock.h"
#include "proc/thread.h"

struct spin {
    uint64_t start, now, end; /* `start` is 0 unless it is spinning */
    uint64_t scan; /* about what the kernel takes to go through this wait's descriptors */
    uint32_t turns;
    bool yields;            /* at each turn */
    bool yielded, gave_way; /* it has, and another thread ran at the last yield */
    uint32_t signals;       /* self.signals when the call began */
};

extern thread_local struct spin_account {
    uint64_t credit;
    uint64_t pause, probe_at, yield_for_room_at;
    uint32_t long_turns; /* yields for room in a row that took long */
    uint8_t crowding;    /* evidence that the peer is on this core; at SPIN_CROWDED it yields */
    bool just_missed;
    bool slept_long; /* so a spin would have missed */
    bool is_set;     /* by the program, to `fixed` */
    uint64_t fixed;
} spin_account;

#define SPIN_CROWDED 2

/* Whether a moment's spin needs no further thought. */
static inline bool spin_is_paying(void)
{
    return spin_account.credit && spin_account.crowding < SPIN_CROWDED;
}

/* Call at the start of a wait. */
static inline struct spin spin_new(void)
{
    return (struct spin){.signals = self.signals};
}

/* Returns false if this wait should sleep at once. It spins for at most `limit`. */
bool spin_begin(struct spin *spin, uint64_t now, uint64_t limit);

/* For a sender, whose path judges whether waiting pays. */
bool spin_begin_for_room(struct spin *spin, uint64_t limit);
void spin_end_for_room(struct spin *spin, bool hit);

bool spin_check_time(struct spin *spin);

#define SPIN_TURNS_A_CLOCK 32

/* Returns false once the spin is over. `spin->now` moves every few turns. */
static ALWAYS_INLINE bool spin_again(struct spin *spin)
{
    return likely(++spin->turns % SPIN_TURNS_A_CLOCK) || spin_check_time(spin);
}

static inline void spin_pause(struct spin *spin, uint64_t length)
{
    for (uint64_t end = clock_now() + length; (spin->now = clock_now()) < end;)
        cpu_relax();
    spin->turns |= SPIN_TURNS_A_CLOCK - 1;
}

/* Whether a handler has run since the call began. */
static ALWAYS_INLINE bool spin_interrupted(const struct spin *spin)
{
    return unlikely(load_relaxed(&self.signals) != spin->signals);
}

/* Ends the spin, if there is one. */
void spin_end(struct spin *spin, bool hit);

/* After a call that may have slept since spin->now. Returns the time. */
uint64_t spin_slept(const struct spin *spin, bool woken_by_data);

/* SHUNT_SO_SPIN. */
void spin_set_thread(int microseconds);

/* When a wait on fast paths also asks the kernel, which costs more than the rest of it. */
struct asking {
    uint64_t due;
    uint32_t kernel_calls, fast_reads;
    uint32_t fruitless; /* times in a row that the kernel had nothing to add */
    uint32_t idle;      /* waits in a row that found nothing, with no call in between */
    uint32_t retried;   /* times in a row that the program met "nothing" by waiting again */
};

/* The kernel is skipped only in a loop that has shown itself, and for a bounded time. */
#define ASKING_STREAK 8
#define ASKING_HABIT 256

static inline bool asking_is_due(const struct asking *asking, uint64_t now)
{
    return now >= asking->due || asking->fruitless < ASKING_STREAK ||
           asking->kernel_calls != self.kernel_calls;
}

/* Whether a wait that has found nothing may say so without asking: it may once the program is
 * seen to spin, either just now or as a habit between its messages. */
static inline bool asking_may_skip(struct asking *asking)
{
    if (asking->idle && asking->fast_reads != self.fast_reads)
        asking->idle = asking->retried = 0;
    asking->fast_reads = self.fast_reads;
    asking->retried += asking->idle && asking->retried < ASKING_HABIT;
    return asking->idle++ >= ASKING_STREAK || asking->retried == ASKING_HABIT;
}

/* The kernel was asked at `since`, and had something of its own to say or not. */
void asking_done(struct asking *asking, uint64_t since, uint64_t scan, bool fruitful);
