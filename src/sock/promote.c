/* When a socket leaves the kernel, and how it goes back. */
#include "sock/promote.h"

#include <sys/single_threaded.h>

#include "base/log.h"
#include "proc/process.h"

#define NEVER UINT32_MAX
#define BYTES_FOR_A_MESSAGE 8192
#define LEAST_RETRY_HEAT 16
#define ROUTE_FAILURES 3 /* changes of the network in quick succession that cost no wait */
#define FIRST_SCOUT_HEAT 4
#define MOST_SCOUTINGS 6
#define MOST_FAILURES 12
#define NO_GAIN_FAILURES 9 /* finding that out takes tens of thousands of messages */

/* How long the first calls wait for the rendezvous when settings.promote_after is 0. */
#define EAGER_WAIT (500 * MILLISECOND)

uint32_t sock_promoted_count;

void sock_set_path(struct sock *sock, enum shunt_path path, enum reason reason)
{
    bool promoted = path != SHUNT_PATH_KERNEL;

    if (promoted || (reason && !(reason == REASON_PEER_PLAIN && sock->stats.reason == reason)))
        log_at(LOG_INFO, "descriptor %d: %s%s%s", sock->stats.fd, path_name(path),
               reason ? ", because " : "", reason_texts[reason].cause);
    if (promoted != sock->promoted) {
        store_relaxed(&sock_promoted_count, sock_promoted_count + (promoted ? 1 : -1));
        stats.promotions += promoted;
        stats.retreats += !promoted && reason;
    }
    if (promoted)
        sock->shortfall = (struct shortfall){0};
    sock->promoted = promoted;
    sock->stats.path = path;
    sock->stats.reason = reason;
}

static void strand(struct sock *sock)
{
    if (load_acquire(&sock->file.share->pid) == process.pid)
        sock->file.share->stranded = sock->stats.kind == STATS_TCP;
    share_disown(&sock->file);
}

static uint32_t next_threshold(struct sock *sock, enum reason reason)
{
    if (sock->pinned || reason == REASON_PEER_REMOTE || reason == REASON_PATHS ||
        reason == REASON_RULE || reason == REASON_RDMA_LIBRARY || reason == REASON_RDMA_KEEPER ||
        reason == REASON_SANDBOX)
        return NEVER;
    if (reason == REASON_ROUTE && sock->failures < ROUTE_FAILURES) {
        sock->failures++;
        return 0;
    }
    if (reason == REASON_COLD)
        return settings.promote_after;
    if (reason == REASON_PEER_PLAIN) {
        sock->scoutings += sock->scoutings < MOST_SCOUTINGS;
        return FIRST_SCOUT_HEAT << 2 * (sock->scoutings - 1);
    }
    if (reason == REASON_NO_GAIN)
        sock->failures = max_u64(sock->failures, NO_GAIN_FAILURES);
    if (reason != REASON_OFF && reason != REASON_QUIESCED && sock->failures < MOST_FAILURES)
        sock->failures++;
    return (uint32_t)min_u64(max_u64(settings.promote_after, LEAST_RETRY_HEAT) << sock->failures,
                             NEVER - 1);
}

void sock_cool(struct sock *sock, enum reason reason)
{
    sock_set_path(sock, SHUNT_PATH_KERNEL, reason ? sock->pinned ?: reason : REASON_NONE);
    sock->hot = sock->send.started = sock->receive.started = false;
    sock->lent = sock->own_output = sock->frozen = false;
    sock->leaving = REASON_NONE;
    sock->heat = 0;
    sock->threshold = next_threshold(sock, reason);
    share_disown(&sock->file);
}

static void drop_watcher_if_pinned(struct sock *sock)
{
    if (sock->pinned && !sock->hot && sock->watcher)
        sock->watcher->drop(sock->watcher);
}

enum retreat_result sock_step_back(struct sock *sock, int fd, enum reason reason)
{
    sock_change_begin(sock);
    if (!sock->leaving)
        sock->leaving = reason;
    enum retreat_result result = sock->ops->retreat(sock, fd);
    if (result == RETREAT_DONE)
        sock_cool(sock, sock->leaving);
    else if (result == RETREAT_STRANDED && sock_is_shared(sock))
        strand(sock);
    sock_change_end(sock);
    drop_watcher_if_pinned(sock);
    return result;
}

void sock_leave(struct sock *sock, enum reason reason)
{
    if (sock->hot && sock_step_back(sock, sock->stats.fd, reason) == RETREAT_PENDING)
        sock_attend_later(sock);
}

enum retreat_result sock_retreat_within(struct sock *sock, int fd, enum reason reason,
                                        uint64_t wait_ns)
{
    uint64_t start = 0;

    for (;;) {
        enum retreat_result result = RETREAT_DONE;

        lock_take(&table_lock);
        if (table_get(fd) == &sock->file && sock->hot)
            result = sock_step_back(sock, fd, reason);
        lock_release(&table_lock);
        if (result != RETREAT_PENDING)
            return result;

        uint64_t now = clock_now();
        start = start ?: now;
        if (now - start >= wait_ns) {
            sock_attend_later(sock);
            return result;
        }
        sys_sleep(min_u64(10 * MICROSECOND + (now - start) / 8, SERVICE_TICK));
    }
}

enum retreat_result sock_retreat(struct sock *sock, int fd, enum reason reason)
{
    return sock_retreat_within(sock, fd, reason, sock->own_output ? FOREVER : RETREAT_WAIT);
}

enum retreat_result sock_pin(struct sock *sock, int fd, enum reason reason)
{
    lock_take(&table_lock);
    /* Whether stranded datagrams are written back depends on the reason, so the latest counts. */
    if (table_get(fd) == &sock->file &&
        (!sock->pinned || (sock->hot && sock->stats.kind == STATS_UDP))) {
        sock->pinned = reason;
        if (!sock->hot && sock->stats.reason != REASON_LISTENER)
            sock->stats.reason = reason;
        drop_watcher_if_pinned(sock);
    }
    lock_release(&table_lock);
    return sock_retreat(sock, fd, reason);
}

static enum reason obstacle(const struct sock *sock)
{
    if (sock->pinned)
        return sock->pinned;
    if (process.sandboxed)
        return REASON_SANDBOX;
    if (!settings.paths)
        return REASON_PATHS;
    if (load_relaxed(&stats.off) || process.exiting)
        return REASON_OFF;
    return sock_is_shared(sock) ? REASON_SHARED : REASON_NONE;
}

/* Once a process has had a second thread, libc and the kernel take atomic steps in each of its
 * calls. So one that has had none starts ours only for a peer that will come. */
static bool stays_cold(struct sock *sock, int fd)
{
    enum reason reason = REASON_NONE;

    if (!__libc_single_threaded || !sock->ops->scout || sock->insisted || !settings.promote_after ||
        obstacle(sock))
        return false;
    lock_take(&table_lock);
    if (table_get(fd) == &sock->file && !sock->hot) {
        sock_change_begin(sock);
        reason = sock->ops->scout(sock, fd);
        if (reason)
            sock_cool(sock, reason);
        sock_change_end(sock);
    }
    lock_release(&table_lock);
    return reason;
}

static void look_for_path(struct sock *sock, int fd)
{
    if (signal_in_handler() || stays_cold(sock, fd))
        return;
    thread_record();
    audit_note_not_loading();
    if (!obstacle(sock))
        service_start(&sock_service, fd);

    lock_take(&table_lock);
    if (table_get(fd) == &sock->file && !sock->hot) {
        sock_change_begin(sock);
        /* Name ourselves before looking for other users. sock_touch() does the reverse. */
        if (!obstacle(sock))
            share_own(&sock->file);
        enum reason reason = obstacle(sock);
        if (!reason)
            reason = service_is_running() ? sock->ops->promote(sock, fd) : REASON_RESOURCES;
        if (reason)
            sock_cool(sock, reason);
        sock->hot = !reason;
        sock_change_end(sock);
        if (!reason)
            sock_attend_later(sock);
    }
    lock_release(&table_lock);
}

/* With `patient`, also waits for a peer that has not come yet. */
static bool await_path(struct sock *sock, int fd, uint64_t wait_ns, bool patient)
{
    for (uint64_t start = clock_now(), now = start;; now = clock_now()) {
        lock_take(&table_lock);
        bool hot = table_get(fd) == &sock->file && sock->hot;
        if (hot)
            sock_tick(sock, now);
        lock_release(&table_lock);

        if (hot && sock->ops->start(sock, fd))
            return true;
        bool coming = patient || sock->promoted || sock->stats.reason == REASON_MEETING;
        if (!hot || now - start >= wait_ns || !coming)
            return false;
        sys_sleep(20 * MICROSECOND + (now - start) / 8);
    }
}

bool sock_promote(struct sock *sock, int fd, uint64_t wait_ns)
{
    sock->insisted = true;
    if (!sock->hot)
        look_for_path(sock, fd);
    return await_path(sock, fd, wait_ns, true);
}

void sock_warm(struct sock *sock, int fd, size_t bytes)
{
    if (unlikely(settings.report | settings.require_fast))
        report_call(sock, fd);
    if (sock->hot || sock->threshold == NEVER)
        return;
    sock->heat += 1 + (uint32_t)(bytes / BYTES_FOR_A_MESSAGE);
    if (sock->heat <= sock->threshold)
        return;
    look_for_path(sock, fd);
    if (!settings.promote_after)
        await_path(sock, fd, EAGER_WAIT, false);
}
