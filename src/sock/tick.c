/* The service thread's work on sockets, and the retreat of all of them at once. */
#include "proc/process.h"
#include "sock/promote.h"

#define EXIT_WAIT (100 * MILLISECOND)

/* The sockets that want the next tick. Those of an earlier generation were the parent's. */
static struct sock *attended;
static uint32_t attended_generation = 1;

static bool service_ticks;
static bool any_hot;

/* Returns whether it was not on the list yet. */
static bool attend(struct sock *sock)
{
    if (load_relaxed(&sock->attended) == stats.generation ||
        exchange(&sock->attended, stats.generation) == stats.generation)
        return false;

    lock_take(&leaf_lock);
    sock->next_attended = attended_generation == stats.generation ? attended : NULL;
    attended_generation = stats.generation;
    attended = sock;
    lock_release(&leaf_lock);
    return true;
}

void sock_attend_now(struct sock *sock)
{
    attend(sock);
    service_wake();
}

/* Join the list before looking at the flag. tick() does the reverse. */
void sock_attend_later(struct sock *sock)
{
    if (attend(sock) && !exchange(&service_ticks, true))
        service_wake();
}

static bool is_hot_here(const struct sock *sock)
{
    return sock->hot && sock->stats.generation == stats.generation;
}

bool sock_tick(struct sock *sock, uint64_t now)
{
    /* Another process that waits in its epoll set hears only the kernel. */
    if (!sock->pinned && sock->watcher && file_is_shared(sock->watcher->set))
        sock->pinned = REASON_EPOLL;

    enum reason reason = sock->leaving ?: sock->pinned;
    if (!reason && load_relaxed(&stats.off))
        reason = REASON_OFF;
    if (!reason && sock_is_shared(sock))
        reason = REASON_SHARED;
    if (!reason)
        return sock->ops->tick(sock, now);
    sock_leave(sock, reason);
    return false;
}

static void visit(struct sock *sock, uint64_t now)
{
    lock_take(&table_lock);
    if (is_hot_here(sock) && sock_tick(sock, now))
        attend(sock);
    any_hot |= is_hot_here(sock);
    lock_release(&table_lock);
}

static struct sock *take_attended(void)
{
    lock_take(&leaf_lock);
    struct sock *first = attended_generation == stats.generation ? attended : NULL;
    attended = NULL;
    lock_release(&leaf_lock);
    return first;
}

static enum service_need tick(uint64_t now, bool sweep)
{
    if (sweep) {
        any_hot = false;
        pool_each (struct sock, sock, &sock_pool)
            if (is_hot_here(sock))
                visit(sock, now);
    }
    for (struct sock *sock = take_attended(), *next; sock; sock = next) {
        next = sock->next_attended;
        store_fenced(&sock->attended, 0);
        visit(sock, now);
    }

    store_fenced(&service_ticks, false);
    if (!load_acquire(&attended))
        return any_hot ? SERVICE_SWEEPS : SERVICE_UNNEEDED;
    store_relaxed(&service_ticks, true);
    return SERVICE_TICKS;
}

/* First all at once, so that the peers work side by side. */
static void step_all_back(enum reason reason)
{
    lock_take(&table_lock);
    pool_each (struct sock, sock, &sock_pool)
        if (is_hot_here(sock))
            sock_leave(sock, reason);
    lock_release(&table_lock);
}

static void retreat_all(bool for_good)
{
    enum reason reason = for_good ? REASON_SANDBOX : REASON_QUIESCED;

    step_all_back(reason);
    for (int fd = 0; fd < table_end; fd++) {
        /* A sandbox would not allow the calls that a later first touch makes. */
        struct sock *sock = for_good ? sock_use(fd) : sock_find(fd);
        if (sock && is_hot_here(sock))
            sock_retreat(sock, fd, reason);
        if (sock && for_good) {
            biased_forget(&sock->receive.lock, HOLD_RECEIVE);
            biased_forget(&sock->send.lock, HOLD_SEND);
        }
    }
}

const struct service_client sock_service = {tick, retreat_all};

void sock_exit(void)
{
    if (!table_end || signal_holds_lock() || !process_is_self())
        return;
    process.exiting = true;
    step_all_back(REASON_OFF);

    /* Bytes left unread must reach the kernel, so that it resets the connection as it would. */
    uint64_t deadline = clock_now() + EXIT_WAIT;
    for (bool pending = sock_promoted_count; pending && clock_now() < deadline;) {
        pending = false;
        lock_take(&table_lock);
        pool_each (struct sock, sock, &sock_pool)
            if (is_hot_here(sock))
                pending |= sock_step_back(sock, sock->stats.fd, REASON_OFF) == RETREAT_PENDING;
        lock_release(&table_lock);
        if (pending)
            sys_sleep(100 * MICROSECOND);
    }

    /* Lets the other processes that have them promote them. A later use here counts anew. */
    lock_take(&table_lock);
    pool_each (struct sock, sock, &sock_pool) {
        struct file *file = &sock->file;
        if (sock->stats.kind && file->epoch == stats.generation && file->share && file->counted &&
            !sock->pinned && !sock->hot && !sock->send.in_kernel && !sock->receive.in_kernel) {
            file->epoch = 0;
            file->counted = false;
            fetch_sub(&file->share->users, 1);
        }
    }
    lock_release(&table_lock);
}
