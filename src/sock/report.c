#include "sock/report.h"

#include <inttypes.h>

#include "base/words.h"
#include "proc/process.h"
#include "sock/promote.h"

/* Past the threshold, a promotion is due within this many messages or this time. A flow that goes
 * on is given longer, so that a loaded machine fails no sound program. */
#define DUE_MESSAGES 1000
#define DUE_TIME (20 * MILLISECOND)
#define PATIENCE (2 * SECOND)

static struct {
    uint32_t generation;
    uint32_t slow[REASON_COUNT]; /* sockets that ended overdue */
    bool failed;
} tally;

static void start_tally(void)
{
    if (tally.generation != stats.generation) {
        memset(&tally, 0, sizeof tally);
        tally.generation = stats.generation;
    }
}

static bool is_overdue(const struct sock *sock, uint64_t grace)
{
    const struct shortfall *shortfall = &sock->shortfall;
    return !sock->promoted && shortfall->overdue_since && shortfall->reason &&
           clock_now() - shortfall->overdue_since >= grace;
}

/* What the user has put on the kernel is no failure. */
static bool must_fail(const struct sock *sock)
{
    return settings.require_fast && sock->shortfall.reason != REASON_RULE &&
           sock->shortfall.reason != REASON_OFF;
}

static void say_failure(const struct sock *sock, int fd)
{
    const struct reason_text *why = &reason_texts[sock->shortfall.reason];
    struct address local = sock->stats.local, peer = sock->stats.peer;

    if (!local.port && !process.sandboxed) {
        sock_name_of(SYS_getsockname, fd, &local);
        sock_name_of(SYS_getpeername, fd, &peer);
    }
    log_notice("%s[%d] fails --require-fast: fd %d, %s to %s, is hot but on the kernel, because "
               "%s. To change that: %s",
               program_invocation_short_name, process.pid, sock->stats.fd,
               address_words(&local).text, address_words(&peer).text, why->cause, why->remedy);
}

void report_call(struct sock *sock, int fd)
{
    struct shortfall *shortfall = &sock->shortfall;
    enum reason reason = sock->stats.reason;

    if (sock->promoted)
        return;
    if (reason != REASON_COLD && reason != REASON_MEETING && reason != REASON_SHUTDOWN)
        shortfall->reason = reason;
    if (!shortfall->overdue_since && ++shortfall->messages > settings.promote_after + DUE_MESSAGES)
        shortfall->overdue_since = clock_now();
    if (must_fail(sock) && is_overdue(sock, PATIENCE)) {
        say_failure(sock, fd);
        sock_exit();
        sys(exit_group, EXIT_NOT_FAST);
    }
}

void report_close(struct sock *sock, int fd)
{
    if (!is_overdue(sock, DUE_TIME))
        return;
    start_tally();
    if (!tally.slow[sock->shortfall.reason]++ && must_fail(sock)) {
        say_failure(sock, fd);
        tally.failed = true;
    }
}

static void say_traffic(const char *verb, const struct stats_direction *counts)
{
    log_notice("%s[%d] %s %" PRIu64 " bytes in %" PRIu64 " messages fast, and %" PRIu64
               " in %" PRIu64 " by the kernel",
               program_invocation_short_name, process.pid, verb, counts->fast.bytes,
               counts->fast.messages, counts->kernel.bytes, counts->kernel.messages);
}

static void say_summary(const struct stats_direction *sent, const struct stats_direction *received)
{
    if (!stats_total(sent).messages && !stats_total(received).messages) {
        if (settings.report_pid == process.pid)
            log_notice("%s[%d] had no TCP or UDP traffic of its own", program_invocation_short_name,
                       process.pid);
        return;
    }
    say_traffic("sent", sent);
    say_traffic("received", received);
    for (int reason = 0; reason < REASON_COUNT; reason++)
        if (tally.slow[reason])
            log_notice("%s[%d] left %u hot socket%s on the kernel, because %s. To change that: %s",
                       program_invocation_short_name, process.pid, tally.slow[reason],
                       tally.slow[reason] == 1 ? "" : "s", reason_texts[reason].cause,
                       reason_texts[reason].remedy);
}

bool report_exit(void)
{
    static uint32_t reported; /* the generation: a destructor may call _exit() */

    if (!(settings.report || settings.require_fast) || signal_holds_lock() || !process_is_self() ||
        exchange(&reported, stats.generation) == stats.generation)
        return true;

    lock_take(&table_lock);
    struct stats_direction sent = stats.closed_sent, received = stats.closed_received;
    start_tally();
    pool_each (struct sock, sock, &sock_pool)
        if (sock->stats.kind != STATS_FREE && sock->stats.generation == stats.generation) {
            stats_add(&sent, &sock->stats.sent);
            stats_add(&received, &sock->stats.received);
            report_close(sock, sock->stats.fd);
        }
    lock_release(&table_lock);
    if (settings.report)
        say_summary(&sent, &received);
    return !tally.failed;
}
