/* A socket's life: its making, its use after a fork, its handing over and its close. */
#include "sock/sock.h"

#include <unistd.h>

#include "proc/process.h"
#include "sock/datagram.h"
#include "sock/promote.h"
#include "sock/stream.h"

#define LENT_CLOSE_WAIT (200 * MILLISECOND)

struct pool sock_pool = POOL_OF(struct sock);

static struct sock *sock_of(struct file *file)
{
    return container_of(file, struct sock, file);
}

bool sock_name_of(long call, int fd, struct address *address)
{
    struct sockaddr_in6 name;
    socklen_t size = sizeof name;

    return sys_call(call, fd, (long)&name, (long)&size, 0, 0, 0) == 0 &&
           address_from_name(&name, size, address);
}

void sock_change_begin(struct sock *sock)
{
    if (sock->watcher)
        sock->watcher->before_change(sock->watcher);
    sock_lock(sock, false);
    sock_lock(sock, true);
}

void sock_change_end(struct sock *sock)
{
    sock_unlock(sock, true);
    sock_unlock(sock, false);
    if (sock->watcher)
        sock->watcher->after_change(sock->watcher);
}

/* Under table_lock, in a fork child. The parent's threads may have been anywhere in the socket. */
static void adopt(struct sock *sock)
{
    if (sock->stats.generation == stats.generation)
        return;

    sock->stats = (struct stats_socket){.generation = stats.generation,
                                        .fd = sock->stats.fd,
                                        .kind = sock->stats.kind,
                                        .path = sock->stats.path,
                                        .reason = sock->stats.reason};
    sock->send.lock = sock->receive.lock = (struct biased){0};
    sock->send.in_kernel = sock->receive.in_kernel = 0;
    sock->sleepers = sock->heat = 0;
    sock->shortfall = (struct shortfall){0};
    sock->file.counted = false;
    sock->watcher = NULL;
    sock_change_begin(sock);
    sock->ops->inherit(sock);
    sock_change_end(sock);
}

static void abandon(struct sock *sock, int fd, bool surely)
{
    lock_take(&table_lock);
    if (table_get(fd) == &sock->file &&
        (sock->hot || (sock->file.share && sock->file.share->stranded))) {
        sock_change_begin(sock);
        sock->ops->abandon(sock, fd, surely);
        sock_change_end(sock);
        sock_leave(sock, sock->leaving);
    }
    lock_release(&table_lock);
}

NOINLINE void sock_touch(struct sock *sock, int fd)
{
    lock_take(&table_lock);
    bool current = table_get(fd) == &sock->file;
    uint32_t serial = sock->serial;
    struct share *share = sock->file.share;
    if (current) {
        adopt(sock);
        share_join(&sock->file);
    }
    lock_release(&table_lock);
    if (!current)
        return;

    /* Count ourselves before looking for an owner. look_for_path() does the reverse. */
    share_await_owner(share);
    sock_retreat(sock, fd, REASON_SHARED);
    if (sock->serial != serial)
        return;
    if (share && share->shadow.on && !sock->hot && !process.sandboxed)
        shadow_put_back(&share->shadow, fd);
    if (share && share->stranded && !sock->hot)
        abandon(sock, fd, false);
    store_release(&sock->file.epoch, stats.generation);
}

static bool before_fork(struct file *file)
{
    struct sock *sock = sock_of(file);

    if (sock->hot && !sock->leaving)
        share_own(file);
    if (sock->ops == &stream_ops)
        stream_share_shadow(sock);
    else
        datagram_before_fork(sock);
    return sock->hot || sock->send.in_kernel || sock->receive.in_kernel;
}

/* The kernel would let another thread's call go on after the close, so let it get there. */
static void await_spinners(struct sock *sock)
{
    uint64_t deadline = clock_now() + RETREAT_WAIT;

    while (thread_spins_on(sock) && clock_now() < deadline)
        sys_sleep(20 * MICROSECOND);
    sys_sleep(200 * MICROSECOND);
}

/* The close should be the socket's last, but must not hang on a network that is down. */
static bool end_loan(struct sock *sock, int fd)
{
    if (thread_spins_on(sock) ||
        sock_retreat_within(sock, fd, REASON_SHUTDOWN, LENT_CLOSE_WAIT) == RETREAT_DONE)
        return true;
    lock_take(&table_lock);
    if (table_get(fd) == &sock->file && sock->watcher)
        sock->watcher->evict(sock->watcher);
    lock_release(&table_lock);
    return false;
}

static void before_close(struct file *file, int fd)
{
    struct sock *sock = sock_of(file);
    struct watcher *watcher = sock->watcher;

    /* While a copy is open, here or in another process, the real set keeps the entry under a number
     * that we could no longer use. */
    if (watcher && sock->stats.generation == stats.generation && watcher->fd == fd &&
        watcher->registered && (file->descriptors > 1 || file->share))
        sock_pin(sock_use(fd) ?: sock, fd, REASON_EPOLL);
    if (file->epoch != stats.generation && file->descriptors == 1)
        return;
    if (sock->lent && file->descriptors == 1 && !end_loan(sock, fd))
        return;
    if (!sock->promoted || file->epoch != stats.generation)
        return;

    bool spinning = thread_spins_on(sock);
    if (spinning || (file->descriptors == 1 && (file->share || sock->receive.in_kernel)))
        sock_retreat(sock, fd, REASON_SHUTDOWN);
    if (spinning)
        await_spinners(sock);
}

static void closed(struct file *file, int fd, bool open)
{
    struct sock *sock = sock_of(file);

    if (file->descriptors) {
        struct watcher *watcher = sock->stats.generation == stats.generation ? sock->watcher : NULL;

        /* A removal that was put off must reach the real set while the number still names it. */
        if (watcher && watcher->fd == fd && !watcher->registered && open)
            watcher->evict(watcher);
        if (sock->stats.fd == fd)
            sock->stats.fd = table_descriptor_of(file);
        return;
    }

    adopt(sock);
    report_close(sock, open ? fd : -1);
    if (sock->watcher) {
        if (!open)
            sock->watcher->fd = -1;
        sock->watcher->drop(sock->watcher);
    }
    sock_change_begin(sock);
    sock->ops->close(sock, open && file->epoch == stats.generation ? fd : -1);
    sock_cool(sock, REASON_NONE);
    sock->serial++;
    sock->send.in_kernel = sock->receive.in_kernel = 0;
    sock->stats.kind = STATS_FREE;
    sock_change_end(sock);
    biased_forget(&sock->receive.lock, HOLD_RECEIVE);
    biased_forget(&sock->send.lock, HOLD_SEND);

    stats.closed_drops += sock->stats.drops;
    stats_add(&stats.closed_sent, &sock->stats.sent);
    stats_add(&stats.closed_received, &sock->stats.received);
    /* Whoever was handed the socket may still use it. */
    file->counted &= !sock->pinned;
    share_leave(file);
    pool_put(&sock_pool, sock);
}

static void hand_over(struct file *file, int fd, int cause)
{
    struct sock *sock = sock_of(file);

    if (sock_use(fd) != sock)
        return;

    enum retreat_result result = sock_pin(sock, fd, (enum reason)cause);
    bool surely = cause != REASON_INHERITED || (process.executing && !sock_is_shared(sock));
    /* A sender that has not written back by now could yet be killed, and its stream would then seem
     * to end cleanly. A lent socket's bytes are safe with a keeper. */
    if (result == RETREAT_STRANDED || (result == RETREAT_PENDING && surely && !sock->lent))
        abandon(sock, fd, surely);
}

static const struct file_ops sock_file_ops = {before_fork, before_close, closed, hand_over};

struct sock *sock_create(int fd, enum stats_kind kind, const struct sock_ops *ops)
{
    process_init();
    share_watch_forks();
    table_forget(fd);
    if (!table_is_ours())
        return NULL;

    lock_take(&table_lock);
    stats.sockets = &sock_pool;
    struct sock *sock = pool_get(&sock_pool);
    if (sock) {
        if (sock->stats.generation != stats.generation)
            sock->send.lock = sock->receive.lock = (struct biased){0};
        memset(sock, 0, offsetof(struct sock, send));
        sock->stats.generation = stats.generation;
        sock->stats.fd = fd;
        sock->pinned = fd <= STDERR_FILENO ? REASON_STDIO : REASON_NONE;
        sock->stats.reason = sock->pinned ?: REASON_COLD;
        sock->threshold = settings.promote_after;
        sock->ops = ops;
        sock->file =
            (struct file){.ops = &sock_file_ops, .epoch = stats.generation, .kind = FILE_SOCK};
        if (table_put(fd, &sock->file)) {
            sock->stats.kind = kind;
        } else {
            pool_put(&sock_pool, sock);
            sock = NULL;
        }
    }
    lock_release(&table_lock);
    return sock;
}
