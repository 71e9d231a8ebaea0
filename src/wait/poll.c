#include <alloca.h>

#include "base/real.h"
#include "proc/process.h"
#include "wait/poll.h"
#include "wait/set.h"
#include "wait/spin.h"

#define MEMBERS_ON_STACK 512

/* Nanoseconds that the kernel spends on a descriptor in a poll that sleeps. */
#define SCAN_EACH 150

/* A look at more takes long enough for the spin to read the clock at each turn. */
#define FEW_MEMBERS 4

/* An entry whose socket is promoted. */
struct member {
    struct sock *sock;
    uint32_t serial;
    uint32_t index : 30;
    uint32_t armed : 1;
    uint16_t found;
};

struct poll {
    struct pollfd *fds;
    nfds_t count;
    const sigset_t *mask;
    struct member *members, *end;
    bool any_found, ask_kernel; /* by the last look */
    bool own_output;            /* of some member */
};

/* Loops poll the same descriptors again and again, so this is kept for a thread's last array. */
static thread_local struct {
    struct asking asking;
    uint64_t fingerprint;
} memory;

bool wait_is_needed(void)
{
    return load_relaxed(&sock_promoted_count) ||
           ((load_relaxed(&set_count) || (sock_may_freeze() && table_end)) && !process.sandboxed);
}

long poll_kernel(struct pollfd *fds, nfds_t count, uint64_t timeout, const sigset_t *mask)
{
    struct timespec time = clock_to_timespec(timeout);
    int saved = errno;
    long result = sys_from_libc(
        !timeout && !mask ? real(poll)(fds, count, 0)
                          : real(ppoll)(fds, count, timeout == FOREVER ? NULL : &time, mask));

    errno = saved;
    return result;
}

long poll_kernel_and_plan(struct pollfd *fds, nfds_t count, const struct sleep_plan *plan,
                          uint64_t timeout, const sigset_t *mask)
{
    if (!sleep_plan_needs_poll(plan))
        return poll_kernel(fds, count, timeout, mask);

    size_t size = (count + plan->fd_count) * sizeof *fds;
    struct pollfd *all = count <= MEMBERS_ON_STACK ? alloca(size) : pages_get(size);
    if (!all)
        return -ENOMEM;
    for (nfds_t i = 0; i < count; i++) {
        struct sock *sock = plan->own_output ? sock_find(fds[i].fd) : NULL;
        all[i] = fds[i];
        if (sock && sock->own_output)
            all[i].events &= ~OUTPUT_EVENTS;
    }
    for (unsigned i = 0; i < plan->fd_count; i++)
        all[count + i] = (struct pollfd){plan->fds[i], POLLIN, 0};

    long result =
        poll_kernel(all, count + plan->fd_count, min_u64(timeout, plan->nap ?: FOREVER), mask);
    for (nfds_t i = 0; i < count; i++)
        fds[i].revents = all[i].revents;
    for (unsigned i = 0; i < plan->fd_count && result > 0; i++)
        result -= all[count + i].revents != 0;
    if (count > MEMBERS_ON_STACK)
        pages_put(all, size);
    return result;
}

static ALWAYS_INLINE void look(struct poll *poll)
{
    unsigned all = 0;

    for (struct member *member = poll->members; member < poll->end; member++) {
        struct sock *sock = member->sock;
        unsigned found = READY_ASK_KERNEL;

        sock_lock(sock, false);
        if (likely(sock->serial == member->serial && sock->promoted))
            found = sock->ops->ready(sock, (uint16_t)poll->fds[member->index].events, NULL);
        sock_unlock(sock, false);
        member->found |= (uint16_t)found;
        all |= found;
    }
    poll->any_found |= (uint16_t)all != 0;
    poll->ask_kernel = all & READY_ASK_KERNEL;
}

/* Adds what the paths have to what the kernel has filled in, and counts. */
static long merge(struct poll *poll, long from_kernel)
{
    for (struct member *member = poll->members; member < poll->end; member++) {
        struct pollfd *entry = &poll->fds[member->index];
        if (unlikely(entry->revents & POLLIN))
            sock_hear_kernel(member->sock, true);
        from_kernel += member->found && !entry->revents;
        entry->revents |= (short)member->found;
    }
    return from_kernel;
}

/* The kernel first, or a message on a pipe could overtake earlier bytes on a path. */
static long ask(struct poll *poll, uint64_t now)
{
    static const struct sleep_plan plans[] = {{.own_output = false}, {.own_output = true}};
    long result = poll_kernel_and_plan(poll->fds, poll->count, &plans[poll->own_output], 0,
                                       poll->any_found ? NULL : poll->mask);
    long own = result;

    if (result > 0) {
        look(poll);
        for (struct member *member = poll->members; member < poll->end; member++)
            own -= member->found && !(poll->fds[member->index].revents & ~member->found) &&
                   poll->fds[member->index].revents;
    }
    asking_done(&memory.asking, now, poll->count * SCAN_EACH, own > 0);
    return result == -EINTR && poll->any_found ? 0 : result;
}

static long sleep_on(struct poll *poll, struct spin *spin, uint64_t timeout)
{
    struct sleep_plan plan = {0};
    long result = 0;

    for (struct member *member = poll->members; member < poll->end; member++) {
        sock_lock(member->sock, false);
        member->armed = member->sock->serial == member->serial;
        if (member->armed)
            sock_arm_self(member->sock, &plan);
        sock_unlock(member->sock, false);
    }
    if (plan.grace)
        await_grace();
    look(poll);
    if (!poll->any_found && poll_is_interrupted(spin, poll->mask))
        result = -EINTR;
    else if (!poll->any_found)
        result = poll_kernel_and_plan(poll->fds, poll->count, &plan, timeout, poll->mask);

    for (struct member *member = poll->end; member-- > poll->members;) {
        sock_lock(member->sock, false);
        if (member->armed)
            sock_disarm_self(member->sock, member->serial);
        sock_unlock(member->sock, false);
    }
    if (result >= 0)
        look(poll);
    return result;
}

bool poll_is_interrupted(struct spin *spin, const sigset_t *mask)
{
    if (!spin_interrupted(spin))
        return false;
    /* The mask would have kept that handler until after the call. */
    spin->signals = self.signals;
    return !mask || !sigismember(mask, self.last_signal);
}

/* The phases of a wait. Each returns the kernel's count or -errno; the paths' finds are in `poll`.
 */

/* One look. Unless it is the `last`, finding nothing leads to a sleep, which asks the kernel. */
static ALWAYS_INLINE long glance(struct poll *poll, uint64_t now, bool due, bool last)
{
    look(poll);
    if (!poll->any_found && !last)
        return 0;
    due |=
        poll->ask_kernel || (!poll->any_found && (!asking_may_skip(&memory.asking) || poll->mask));
    return due ? ask(poll, now) : 0;
}

static ALWAYS_INLINE long spin_on(struct poll *poll, struct spin *spin, bool due)
{
    for (;; due = spin->now >= memory.asking.due) {
        look(poll);
        due |= poll->ask_kernel;
        long result = due ? ask(poll, spin->now) : 0;
        if (result || poll->any_found)
            return result;
        if (poll_is_interrupted(spin, poll->mask))
            return -EINTR;
        if (due || poll->end - poll->members > FEW_MEMBERS)
            spin->turns |= SPIN_TURNS_A_CLOCK - 1;
        if (!spin_again(spin)) {
            spin_end(spin, false);
            return 0;
        }
    }
}

/* A path's own descriptor or nap may end a sleep with nothing to report. */
static ALWAYS_INLINE long sleep_out(struct poll *poll, struct spin *spin, uint64_t start,
                                    uint64_t timeout)
{
    long result;

    do {
        result = sleep_on(poll, spin, clock_left(timeout, spin->now - start));
        spin->now = spin_slept(spin, result > 0 || poll->any_found);
    } while (!result && !poll->any_found && spin->now - start < timeout);
    return result;
}

static long wait_on(struct poll *poll, uint64_t *time_left)
{
    struct spin spin = spin_new();
    uint64_t timeout = *time_left, start = spin.now = clock_now();
    bool due = asking_is_due(&memory.asking, start);

    spin.scan = poll->count * SCAN_EACH;
    long result = timeout && spin_begin(&spin, start, timeout) ? spin_on(poll, &spin, due)
                                                               : glance(poll, start, due, !timeout);
    if (!result && !poll->any_found && timeout)
        result = sleep_out(poll, &spin, start, timeout);

    *time_left = clock_left(timeout, spin.now - start);
    spin_end(&spin, result > 0 || poll->any_found);
    if (result || poll->any_found)
        memory.asking.idle = 0;
    return result < 0 ? result : merge(poll, result);
}

static bool is_member(const struct sock *sock)
{
    return sock->promoted || sock->frozen;
}

static long poll_all(struct pollfd *fds, nfds_t count, uint64_t *timeout, const sigset_t *mask)
{
    size_t room = min_u64(count, TABLE_SIZE), size = room * sizeof(struct member);
    struct poll poll = {.fds = fds, .count = count, .mask = mask};
    uint64_t fingerprint = count;
    bool on_stack = room <= MEMBERS_ON_STACK;

    if (on_stack)
        poll.end = poll.members = alloca(size);
    for (size_t i = 0; i < room; i++) {
        struct file *file = table_get(fds[i].fd);
        struct sock *sock = NULL;

        fingerprint = fingerprint * 33 + (uint64_t)fds[i].fd * 65536 + (uint16_t)fds[i].events;
        fds[i].revents = 0;
        if (file && file->kind == FILE_SET)
            table_hand_over(fds[i].fd, REASON_EPOLL);
        else if (file && is_member(container_of(file, struct sock, file)))
            sock = sock_use(fds[i].fd);
        if (!sock || !is_member(sock))
            continue;
        if (!poll.members && !(poll.end = poll.members = pages_get(size)))
            return -ENOMEM;
        poll.own_output |= sock->own_output | sock->frozen;
        *poll.end++ = (struct member){.sock = sock, .serial = sock->serial, .index = (uint32_t)i};
    }
    if (poll.end == poll.members) {
        uint64_t start = timeout_start(*timeout);
        return timeout_spend(timeout, start, poll_kernel(fds, count, *timeout, mask));
    }

    if (memory.fingerprint != fingerprint)
        memory.asking = (struct asking){0};
    memory.fingerprint = fingerprint;
    thread_record();
    pthread_testcancel();
    long result = wait_on(&poll, timeout);
    if (!on_stack)
        pages_put(poll.members, size);
    return result;
}

/* A socket must not be frozen under a poll that does not know of it. */
static void note_poller(const struct pollfd *fds, nfds_t count, struct thread *me)
{
    for (size_t i = 0; i < min_u64(count, TABLE_SIZE); i++) {
        struct sock *sock = sock_find(fds[i].fd);
        if (sock && (fds[i].events & ~OUTPUT_EVENTS))
            store_relaxed(&sock->poller, me);
    }
    store_fenced(&me->polling, true);
}

static bool any_looks_closed(const struct pollfd *fds, nfds_t count)
{
    for (nfds_t i = 0; i < count; i++)
        if (fds[i].revents & (POLLHUP | POLLERR))
            return true;
    return false;
}

static NOINLINE long poll_beside_frozen(struct pollfd *fds, nfds_t count, uint64_t *timeout,
                                        const sigset_t *mask)
{
    struct thread *me = thread_record();

    for (;;) {
        wire_stream_settle();
        uint32_t rebuilds = load_acquire(&sock_rebuilds) & ~1u;
        note_poller(fds, count, me);
        long result = poll_all(fds, count, timeout, mask);
        store_release(&me->polling, false);
        if (result <= 0 || load_acquire(&sock_rebuilds) == rebuilds ||
            !any_looks_closed(fds, count))
            return result;
        /* It may have met a rebuild: wait for that to end, and ask again. */
        lock_take(&table_lock);
        lock_release(&table_lock);
    }
}

long wait_poll(struct pollfd *fds, nfds_t count, uint64_t *timeout, const sigset_t *mask)
{
    debt_check();
    return (sock_may_freeze() ? poll_beside_frozen : poll_all)(fds, count, timeout, mask);
}
