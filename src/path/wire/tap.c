/* Claiming taps, steering them and sleeping on them. */
#include "base/sys.h"
#include "path/wire/state.h"
#include "proc/process.h"
#include "proc/service.h"

/* How long a packet may take from being counted to being seen. One that a driver fails to hand to
 * an AF_XDP socket is never seen. */
#define QUEUE_PATIENCE (20 * MILLISECOND)
#define RING_PATIENCE SECOND

static thread_local struct wire_bell *own_bell;

/* False for a tap that a fork child has inherited. */
static bool is_claimed(const struct wire_tap *tap)
{
    return tap->slot && load_relaxed(&wire.taps[tap->index]) == tap;
}

/* Slots are used in turn, so that what is on its way to an old claim has long arrived. */
static bool take_slot(struct wire_tap *tap)
{
    lock_take(&wire_lock);
    for (unsigned tries = 0; !tap->slot && tries < WIRE_SLOTS; tries++) {
        tap->index = wire.next_slot++ % WIRE_SLOTS;
        if (wire.taps[tap->index])
            continue;
        tap->slot = &wire.shared->slots[tap->index];
        tap->serial = tap->slot->serial + 1;
        *tap->slot = (struct wire_slot){.serial = tap->serial};
        store_relaxed(&wire.taps[tap->index], tap);
    }
    lock_release(&wire_lock);
    return tap->slot;
}

enum reason wire_claim(struct wire_tap *tap, int fd)
{
    enum reason reason = wire_open(sys_option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM);

    *tap = (struct wire_tap){.ops = tap->ops, .cookie = sys_cookie(fd)};
    if (reason || !take_slot(tap))
        return reason ? reason : REASON_WIRE_FULL;

    struct wire_name name = {tap->index, tap->serial};
    struct keeper_message request = {.service = KEEPER_WIRE,
                                     .op = WIRE_OP_CLAIM,
                                     .body = &name,
                                     .size = sizeof name,
                                     .fds = {fd},
                                     .fd_count = 1};
    int error = wire_keeper_call(&request, NULL);
    if (error) {
        wire_release(tap);
        return error == -ENOMEM ? REASON_RESOURCES : REASON_KEEPER;
    }
    service_mark_at_death(&wire.shared->owner);
    return REASON_NONE;
}

void wire_release(struct wire_tap *tap)
{
    if (is_claimed(tap)) {
        wire_unsteer(tap);
        lock_take(&wire_lock);
        store_relaxed(&wire.taps[tap->index], NULL);
        lock_release(&wire_lock);
    }
    tap->slot = NULL;
}

static uint32_t taken(uint64_t state)
{
    return (uint32_t)(state >> WIRE_TAKEN_SHIFT);
}

/* Delivers what BPF had counted when the state was `before`. Whatever it counts later has seen the
 * change. A count may be taken back. */
static void settle(struct wire_tap *tap, uint64_t before)
{
    uint64_t deadline = 0;

    while (load_relaxed(&tap->pumped) != taken(before)) {
        wire_pump();
        lock_take(&wire_lock);
        int32_t missing = (int32_t)(taken(load_acquire(&tap->slot->state)) - tap->pumped);
        int32_t awaited = (int32_t)(taken(before) - tap->pumped);
        bool lost = missing > 0 && awaited > 0 && deadline && clock_now() > deadline;
        if (lost || missing < 0)
            tap->pumped += (uint32_t)(lost ? awaited : missing);
        lock_release(&wire_lock);

        if (lost || missing <= 0 || awaited <= 0)
            return;
        if (deadline)
            sys(sched_yield);
        else
            deadline = clock_now() + (wire.queue_count ? QUEUE_PATIENCE : RING_PATIENCE);
    }
}

uint64_t wire_catch_up(struct wire_tap *tap)
{
    if (!is_claimed(tap))
        return 0;
    uint64_t state = load_acquire(&tap->slot->state);
    settle(tap, state);
    return state;
}

bool wire_unsteer_at(struct wire_tap *tap, uint64_t mark)
{
    return !is_claimed(tap) || compare_swap(&tap->slot->state, mark, mark & ~(uint64_t)WIRE_OPEN);
}

void wire_steer(struct wire_tap *tap)
{
    if (is_claimed(tap))
        fetch_or(&tap->slot->state, WIRE_OPEN);
}

void wire_unsteer(struct wire_tap *tap)
{
    if (is_claimed(tap))
        settle(tap, fetch_and(&tap->slot->state, ~(uint64_t)WIRE_OPEN));
}

/* A thread keeps its bell until it ends. */
static bool find_bell(void)
{
    if (own_bell)
        return true;

    int me = (int)sys(gettid);
    for (struct wire_bell *bell = wire.bells; bell < wire.bells + WIRE_BELLS; bell++) {
        int tid = load_relaxed(&bell->tid);
        if ((!tid || sys(tgkill, process.pid, tid, 0) == -ESRCH) &&
            compare_swap(&bell->tid, tid, me)) {
            own_bell = bell;
            return true;
        }
    }
    return false;
}

bool wire_arm(struct wire_tap *tap, struct sleep_plan *plan)
{
    if (!is_claimed(tap) || !find_bell())
        return false;

    /* Only the first tap of a sleep empties the bell: an earlier one may have rung it by now. */
    unsigned fd_count = plan->fd_count;
    sleep_plan_add(plan, hidden_fd(&own_bell->descriptor));
    if (plan->fd_count > fd_count)
        store_release(own_bell->ring.consumer, load_acquire(own_bell->ring.producer));
    settle(tap, fetch_or(&tap->slot->state, WIRE_BELL(own_bell - wire.bells)));
    return true;
}

void wire_disarm(struct wire_tap *tap)
{
    if (is_claimed(tap))
        fetch_and(&tap->slot->state, ~(uint64_t)WIRE_ANY_BELL);
}

static uint64_t *learn_word(const struct wire_tap *tap)
{
    return &wire.shared->learn[tap->cookie % COUNT_OF(wire.shared->learn)];
}

void wire_learn(struct wire_tap *tap)
{
    if (is_claimed(tap))
        store_release(learn_word(tap), tap->cookie);
}

void wire_stop_learning(struct wire_tap *tap)
{
    if (is_claimed(tap))
        compare_swap(learn_word(tap), tap->cookie, 0);
}

void wire_forget_bell(void)
{
    own_bell = NULL;
}
