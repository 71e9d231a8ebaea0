#include "sock/datagram_merge.h"

#include <poll.h>
#include <sys/ioctl.h>

#include "base/sys.h"

#define PEEK_AHEAD 32 /* datagrams */

/* The longest that the kernel is taken to need for a datagram on loopback. */
#define LATE_MOST (100 * MILLISECOND)

bool datagram_look(struct sock *sock, struct next *next)
{
    struct datagrams *datagrams = datagrams_of(sock);
    bool in_kernel = false;

    next->flow = NULL;
    next->coming = false;
    each_flow (flow, datagrams) {
        struct datagram later;
        enum datagram_look found = flow->path->peek(flow, next->flow ? &later : &next->datagram);

        if (unlikely(flow->suspects_error)) {
            flow->suspects_error = false;
            store_relaxed(&datagrams->error_due, true);
            in_kernel = true;
        }
        if (found != DATAGRAM_FOUND) {
            next->coming |= found == DATAGRAM_COMING;
            in_kernel |= found != DATAGRAM_NONE;
        } else if (!next->flow) {
            next->flow = flow;
        } else if (flow == datagrams->peeked ||
                   (next->flow != datagrams->peeked && later.stamp < next->datagram.stamp)) {
            next->flow = flow;
            next->datagram = later;
        }
    }
    if (in_kernel)
        store_relaxed(&sock->kernel_due, true);
    return in_kernel;
}

/* Without stamps on both sides, the path's own word decides. */
static bool kernel_is_older(const struct next *next, uint64_t kernel_stamp)
{
    return kernel_stamp && next->flow->listens ? kernel_stamp <= next->datagram.stamp
                                               : next->datagram.after_kernel;
}

static long peek_at_kernel(struct sock *sock, int fd, struct overheard *heard)
{
    struct datagrams *datagrams = datagrams_of(sock);
    /* Others may have the socket by now, and must not find our options on it. */
    bool briefly = sock->leaving && !datagrams->borrowed;

    if (briefly)
        datagram_borrow(datagrams, fd);
    overheard_prepare(heard, datagrams, NULL, 0);
    long size = sys(recvmsg, fd, &heard->message, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
    if (briefly)
        datagram_give_back(datagrams, fd);
    if (size >= 0)
        overheard_parse(heard, datagrams);
    if (size >= 0 && briefly && !heard->stamp) /* it came after the stamps were turned off */
        heard->stamp = UINT64_MAX;
    return size;
}

/* A reader that is behind in the kernel could never catch up at two calls a datagram. So one peek,
 * further down the queue, vouches for all that lie before. Returns 0 or the socket's error. */
static long peek_ahead(struct sock *sock, int fd, struct next *next, long size)
{
    struct datagram_details *details = datagrams_of(sock)->details;
    int bytes = (int)size * PEEK_AHEAD;
    struct overheard heard;

    if (sock->leaving || sock->receive.in_kernel ||
        sys_set_option(fd, SOL_SOCKET, SO_PEEK_OFF, bytes) < 0)
        return 0;
    long result = peek_at_kernel(sock, fd, &heard);
    sys_set_option(fd, SOL_SOCKET, SO_PEEK_OFF, -1);
    datagram_look(sock, next);
    if (result >= 0 &&
        (!next->flow || (heard.stamp && next->flow->listens && kernel_is_older(next, heard.stamp))))
        details->kernel_older = bytes;
    return result >= 0 || result == -EAGAIN ? 0 : result;
}

/* The kernel may deliver after the send has returned: under receive steering, or on a busy host
 * before Linux 6.5. Returns how much longer the path's datagram should stay behind such a one. */
static uint64_t time_to_hold(struct sock *sock, int fd, const struct next *next)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_details *details = datagrams->details;
    struct datagram_flow *flow = next->flow;

    if (!flow || !next->datagram.after_kernel || datagrams->mode != DATAGRAM_MERGING ||
        sock->receive.in_kernel || !flow->path->unheard ||
        flow->path->unheard(flow) <= details->lost_before)
        return 0;
    uint32_t drops = datagram_kernel_drops(fd);
    uint64_t now = datagram_now();
    if (exchange(&details->drops_seen, drops) != drops) {
        details->lost_before = now;
        return 0;
    }
    return min_u64(clock_left(LATE_MOST, now - next->datagram.stamp),
                   sock_patience(sock, clock_now()));
}

static bool has_come_late(struct sock *sock, int fd, const struct next *next)
{
    uint64_t hold = time_to_hold(sock, fd, next);
    if (!hold)
        return false;

    uint64_t start = clock_now();
    bool came = sys_await_input(fd, start + hold);
    sock_waited(sock, start);
    if (!came)
        datagrams_of(sock)->details->lost_before = datagram_now();
    return came;
}

/* Whether the real socket had a datagram before the paths were found empty, which spares the peek.
 * With a second reader, the one that the wait heard of may be gone. */
static bool kernel_came_first(struct sock *sock, const struct next *next)
{
    return exchange(&sock->told, NULL) == self.record && !next->flow && !next->coming &&
           !sock->leaving && !sock->receive.in_kernel &&
           datagrams_of(sock)->details->kernel_reader == self.record;
}

/* Looks at the real socket's first datagram, and then at the paths again: the kernel may have been
 * given it after a path was given another. A peek takes the socket's error, as a receive would. */
static NOINLINE enum step consult_kernel(struct sock *sock, int fd, struct next *next, long *error)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram_details *details = datagrams->details;
    struct overheard heard;

    datagrams->run = RUN_LEAST << min_u64(datagrams->fruitless, RUN_DOUBLINGS);
    if (details->kernel_older > 0 || kernel_came_first(sock, next))
        return STEP_KERNEL;
    if (next->flow && !next->datagram.after_kernel && details->kernel_head &&
        !kernel_is_older(next, details->kernel_head))
        return STEP_PATH;
    store_relaxed(&sock->kernel_due, false);
    details->kernel_head = 0;

    long size = peek_at_kernel(sock, fd, &heard);
    if (size == -EAGAIN && has_come_late(sock, fd, next))
        size = peek_at_kernel(sock, fd, &heard);
    *error = size;
    details->kernel_calls = self.kernel_calls;
    if (*error == -EAGAIN) {
        datagrams->fruitless += datagrams->fruitless < FRUITLESS_ENOUGH;
        if (next->flow && next->datagram.after_kernel && (datagrams->reports & REPORT_DROPS))
            details->kernel_drops = datagram_kernel_drops(fd);
        return next->flow ? STEP_PATH : STEP_EMPTY;
    }
    store_relaxed(&sock->kernel_due, true);
    if (*error < 0)
        return STEP_DONE;
    details->kernel_head = heard.stamp;
    datagram_look(sock, next);
    /* One that is late would be behind another sender's. */
    if (next->flow && !kernel_is_older(next, heard.stamp) &&
        (address_compare(&heard.route.source, &next->datagram.route->source) == 0 ||
         !time_to_hold(sock, fd, next)))
        return STEP_PATH;
    if (++details->kernel_run % PEEK_AHEAD == 0 && (*error = peek_ahead(sock, fd, next, size)))
        return STEP_DONE;
    details->kernel_run -= details->kernel_older > 0; /* so that the next peek looks ahead again */
    return STEP_KERNEL;
}

enum step datagram_choose(struct sock *sock, int fd, bool thorough, struct next *next, long *error)
{
    struct datagrams *datagrams = datagrams_of(sock);

    datagram_look(sock, next);
    if (unlikely(datagrams->kernel_peeked))
        return STEP_KERNEL;
    if (unlikely(datagrams->peeked) && datagrams->peeked == next->flow)
        return STEP_PATH;
    if (unlikely(load_relaxed(&sock->kernel_due) || datagrams->run <= 0 ||
                 (next->flow ? next->datagram.after_kernel : thorough)))
        return consult_kernel(sock, fd, next, error);
    datagrams->run--;
    return next->flow ? STEP_PATH : STEP_EMPTY;
}

static NOINLINE unsigned ready_in_full(struct sock *sock, unsigned events, struct edges *edges)
{
    struct datagrams *datagrams = datagrams_of(sock);
    unsigned found = 0;
    struct next next;

    if (events & (POLLIN | POLLRDNORM)) {
        /* Count first: a datagram that comes in between then makes an edge of its own. */
        if (edges) {
            *edges = (struct edges){0};
            each_flow (flow, datagrams)
                edges->arrivals += flow->path->arrivals(flow);
        }
        if (datagram_look(sock, &next))
            found = READY_ASK_KERNEL;
        if (next.flow || next.coming)
            found |= POLLIN | POLLRDNORM;
        if (edges && !next.flow && next.coming)
            edges->arrivals |= UINT64_C(1) << 63;
    }
    if (events & (POLLOUT | POLLWRNORM))
        found |= load_relaxed(&datagrams->sent_fast) ? POLLOUT | POLLWRNORM : READY_ASK_KERNEL;
    return found & (events | READY_ASK_KERNEL);
}

static NOINLINE __attribute__((flatten)) unsigned ready_for_input(struct sock *sock,
                                                                  unsigned events)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram datagram;

    if (unlikely(!is_only_local(datagrams)))
        return ready_in_full(sock, events, NULL);
    enum datagram_look found = local_datagram_peek(datagrams->flows[0], &datagram);
    datagrams->quiet_word =
        found == DATAGRAM_NONE
            ? local_datagram_quiet_word(datagrams->flows[0], &datagrams->quiet_value)
            : NULL;
    if (likely(found <= DATAGRAM_FOUND))
        return found == DATAGRAM_FOUND ? events & (POLLIN | POLLRDNORM) : 0;
    store_relaxed(&sock->kernel_due, true);
    return ready_in_full(sock, events, NULL) | READY_ASK_KERNEL;
}

unsigned datagram_ready(struct sock *sock, unsigned events, struct edges *edges)
{
    const struct datagrams *datagrams = datagrams_of(sock);
    const uint32_t *word = datagrams->quiet_word;

    if (unlikely(edges || (events & (POLLIN | POLLOUT | POLLWRNORM)) != POLLIN))
        return ready_in_full(sock, events, edges);
    return word && load_acquire(word) == datagrams->quiet_value ? 0 : ready_for_input(sock, events);
}

/* The size of the next datagram, which then has to be the next. */
long datagram_unread(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    enum step step = STEP_KERNEL;
    struct next next;
    long result = 0;
    int size = 0;

    sock_lock(sock, false);
    if (table_get(fd) == &sock->file && datagrams->mode != DATAGRAM_KERNEL_ONLY) {
        if (!sys_ready(fd, 0)) {
            step = datagram_choose(sock, fd, true, &next, &result);
        } else { /* a peek would take the error */
            datagram_look(sock, &next);
            step = next.flow && !next.datagram.after_kernel ? STEP_PATH : STEP_KERNEL;
        }
    }
    if (step == STEP_PATH) {
        datagrams->peeked = next.flow;
        size = (int)next.datagram.size;
    }
    result = step == STEP_KERNEL ? sys(ioctl, fd, FIONREAD, &size) : 0;
    datagrams->kernel_peeked |= step == STEP_KERNEL && size;
    sock_unlock(sock, false);
    return result < 0 ? result : size;
}
