/* Receiving: the paths' datagrams and the real socket's, merged by their time of arrival. */
#include <linux/net_tstamp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "base/sys.h"
#include "sock/datagram.h"

/* Senders that no path knows get their turn after this many datagrams, or empty looks. */
#define RUN_MOST 255
#define RUN_AFTER_KERNEL 8

/* What is next. `flow` is NULL unless a path has a datagram. */
struct next {
    struct datagram_flow *flow;
    struct datagram datagram;
    bool coming;
};

enum step {
    STEP_PATH,
    STEP_KERNEL,
    STEP_EMPTY,
    STEP_AGAIN,
    STEP_DONE,   /* io->result is set */
    STEP_CLOSED, /* the same, and the socket is gone */
};

/* Returns whether a path says that a datagram has gone to the kernel. */
static ALWAYS_INLINE bool look(struct datagrams *datagrams, struct next *next)
{
    bool in_kernel = false;

    next->flow = NULL;
    next->coming = false;
    each_flow (flow, datagrams) {
        struct datagram datagram;
        enum datagram_look found = datagram_call(flow, peek, &datagram);

        if (found == DATAGRAM_FOUND) {
            if (next->flow && flow != datagrams->peeked &&
                (next->flow == datagrams->peeked || next->datagram.stamp <= datagram.stamp))
                continue;
            next->flow = flow;
            next->datagram = datagram;
        } else if (unlikely(found != DATAGRAM_NONE)) {
            next->coming |= found == DATAGRAM_COMING;
            in_kernel = true;
            store_relaxed(&datagrams->kernel_due, true);
        }
    }
    return in_kernel;
}

/* Without stamps on both sides, the path's own word decides. */
static bool kernel_is_older(const struct next *next, uint64_t kernel_stamp)
{
    return kernel_stamp && next->flow->listens ? kernel_stamp <= next->datagram.stamp
                                               : next->datagram.after_kernel;
}

/* Looks at the real socket's first datagram, and then at the paths again: the kernel may have been
 * given it after a path was given another. A peek takes the socket's error, as a receive would. */
static NOINLINE enum step consult_kernel(struct datagrams *datagrams, int fd, struct next *next,
                                         long *error)
{
    struct datagram_details *details = datagrams->details;
    struct overheard heard;

    if (next->flow && details->kernel_head && !kernel_is_older(next, details->kernel_head))
        return STEP_PATH;
    store_relaxed(&datagrams->kernel_due, false);
    datagrams->run = datagrams->run ?: RUN_MOST;
    details->kernel_head = 0;

    overheard_prepare(&heard, datagrams, NULL, 0);
    *error = sys(recvmsg, fd, &heard.message, MSG_PEEK | MSG_DONTWAIT);
    if (*error == -EAGAIN) {
        if (next->flow && next->datagram.after_kernel && (datagrams->reports & REPORT_DROPS))
            details->kernel_drops = datagram_kernel_drops(fd);
        return next->flow ? STEP_PATH : STEP_EMPTY;
    }
    store_relaxed(&datagrams->kernel_due, true);
    if (*error < 0)
        return STEP_DONE;
    overheard_parse(&heard, datagrams);
    details->kernel_head = heard.stamp;
    look(datagrams, next);
    return !next->flow || kernel_is_older(next, heard.stamp) ? STEP_KERNEL : STEP_PATH;
}

/* With `thorough`, "empty" is the kernel's word too. */
static ALWAYS_INLINE enum step choose(struct datagrams *datagrams, int fd, bool thorough,
                                      struct next *next, long *error)
{
    look(datagrams, next);
    if (unlikely(datagrams->kernel_peeked))
        return STEP_KERNEL;
    if (unlikely(datagrams->peeked) && datagrams->peeked == next->flow)
        return STEP_PATH;
    if (unlikely(load_relaxed(&datagrams->kernel_due) || !datagrams->run ||
                 (next->flow ? next->datagram.after_kernel : thorough)))
        return consult_kernel(datagrams, fd, next, error);
    datagrams->run--;
    return next->flow ? STEP_PATH : STEP_EMPTY;
}

static ALWAYS_INLINE enum step take_from_path(struct sock *sock, struct io *io,
                                              const struct next *next)
{
    struct datagrams *datagrams = datagrams_of(sock);
    const struct datagram *datagram = &next->datagram;
    struct msghdr *message = io->message;
    size_t size = min_u64(datagram->size, io->size);
    struct iov_cursor at = io->at;
    bool lend = unlikely((io->flags & (SHUNT_MSG_IN_PLACE | MSG_PEEK)) == SHUNT_MSG_IN_PLACE) &&
                io->call == IO_MESSAGE && message->msg_iovlen == 1 && next->flow->path->reclaim;
    struct datagram_route route = *datagram->route;

    if (likely(!lend))
        iov_scatter(&at, datagram->data, size);
    datagrams->lent = lend;
    if (unlikely(io->flags & MSG_PEEK)) {
        datagrams->peeked = next->flow;
    } else {
        datagrams->peeked = NULL;
        if (unlikely(!datagram_call(next->flow, consume, lend)))
            return STEP_AGAIN;
        sock->stats.received.fast.messages++;
        sock->stats.received.fast.bytes += size;
    }
    if (unlikely(lend))
        message->msg_iov->iov_base = (void *)datagram->data;

    message->msg_flags = (size < datagram->size ? MSG_TRUNC : 0) | (io->flags & MSG_CMSG_CLOEXEC);
    if (message->msg_name)
        message_put_name(message, &route, datagrams->ipv6);
    if (unlikely(datagrams->reports) && io->call == IO_MESSAGE)
        message_put_reports(message, datagrams, &route, datagram->stamp);
    else
        message->msg_controllen = 0;
    io->result = (long)(io->flags & MSG_TRUNC ? datagram->size : size);
    io->fast = size;
    return STEP_DONE;
}

static void note_kernel_result(struct sock *sock, const struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);

    if (io->flags & MSG_ERRQUEUE)
        return;
    sock_count(sock, io);
    datagrams->kernel_peeked = io->result >= 0 && (io->flags & MSG_PEEK);
    if (io->result < 0 || (io->flags & MSG_PEEK) || !datagrams->details)
        return;
    datagrams->details->socket.kernel_reads++;
    datagrams->details->kernel_head = 0;
    datagrams->peeked = NULL;
    datagrams->run = RUN_AFTER_KERNEL;
    store_relaxed(&datagrams->kernel_due, true);
}

/* The program's own call, which may sleep, and may still do so when the socket is promoted. */
static NOINLINE enum step take_as_asked(struct sock *sock, struct io *io)
{
    sock_arm(sock, &(struct sleep_plan){0});
    if (!sock_call_kernel(sock, io, &io->result))
        return STEP_CLOSED;
    sock_disarm(sock);
    note_kernel_result(sock, io);
    return STEP_DONE;
}

/* The same, with an ear for the paths. Unless it `may_sleep`, it keeps the lock. */
static NOINLINE enum step take_from_kernel(struct sock *sock, struct io *io, bool may_sleep)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct io ours = *io;
    struct overheard heard;

    overheard_prepare(&heard, datagrams, io->message->msg_iov, io->message->msg_iovlen);
    if ((io->flags & MSG_ERRQUEUE) &&
        (datagrams->details->timestamping & SOF_TIMESTAMPING_SOFTWARE))
        heard.hidden &= ~REPORT_TIMESTAMPING; /* we borrow only the stamps of arrival */
    ours.call = IO_MESSAGE;
    ours.message = &heard.message;
    if (!may_sleep) {
        io->result = sys(recvmsg, io->fd, &heard.message, io->flags | MSG_DONTWAIT);
    } else if (!sock_call_kernel(sock, &ours, &io->result)) {
        if (io->result >= 0)
            overheard_pass_on(&heard, NULL, io->message);
        return STEP_CLOSED;
    }
    if (io->result == -EAGAIN && !may_sleep && !(io->flags & MSG_ERRQUEUE)) {
        datagrams->kernel_peeked = false; /* another thread or process took it */
        datagrams->details->kernel_head = 0;
        return STEP_AGAIN;
    }

    if (io->result >= 0) {
        overheard_parse(&heard, datagrams);
        overheard_pass_on(&heard, datagrams, io->message);
        each_flow (flow, datagrams)
            if (flow->listens && heard.stamp && heard.route.ifindex && !(io->flags & MSG_ERRQUEUE))
                flow->path->heard(flow, &heard.route, heard.stamp);
    }
    note_kernel_result(sock, io);
    return STEP_DONE;
}

/* While a thread is armed no path is given anything, so what the kernel gives it is the oldest. */
static NOINLINE enum step sleep_in_kernel(struct sock *sock, struct io *io, enum io_status *status)
{
    struct sleep_plan plan = {0};
    enum step step = STEP_AGAIN;
    struct next next;

    sock_arm(sock, &plan);
    if (plan.grace)
        await_grace();
    look(datagrams_of(sock), &next);
    if (!next.flow && (plan.fd_count || next.coming)) {
        *status = IO_POLL;
        step = STEP_EMPTY;
    } else if (!next.flow) {
        step = take_from_kernel(sock, io, true);
    }
    if (step != STEP_CLOSED)
        sock_disarm(sock);
    return step;
}

/* A datagram that is on its way may have been reported as ready, so it is waited for, but once. */
static NOINLINE enum step give_up(struct sock *sock, struct io *io, bool coming,
                                  enum io_status *status)
{
    struct datagram_details *details = datagrams_of(sock)->details;

    if (coming && !details->gave_up && !io->may_sleep) {
        *status = IO_BUSY;
        return STEP_EMPTY;
    }
    details->gave_up = coming;
    io->result = -EAGAIN;
    sock_count(sock, io);
    return STEP_DONE;
}

static NOINLINE enum step receive_unusually(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);

    if (datagrams->lent) {
        each_flow (flow, datagrams)
            if (flow->path->reclaim)
                flow->path->reclaim(flow);
        datagrams->lent = false;
    }
    /* An empty read() takes no datagram, where an empty recv() does. */
    if (!io->size && (io->call == IO_PLAIN || io->call == IO_VECTOR)) {
        io->result = 0;
        return STEP_DONE;
    }
    if (datagrams->mode == DATAGRAM_MUST_BORROW && !sock->receive.in_kernel) {
        datagram_borrow(datagrams, io->fd);
        datagrams->mode = DATAGRAM_MERGING;
    }
    if (datagrams->mode == DATAGRAM_KERNEL_ONLY)
        return take_as_asked(sock, io);
    return io->flags & MSG_ERRQUEUE ? take_from_kernel(sock, io, false) : STEP_AGAIN;
}

static ALWAYS_INLINE enum step receive_once(struct sock *sock, struct io *io,
                                            enum io_status *status)
{
    bool blocking = sock_may_block(sock, io);
    struct next next;

    switch (choose(datagrams_of(sock), io->fd, !blocking || io->ask_kernel, &next, &io->result)) {
    case STEP_PATH:
        return take_from_path(sock, io, &next);
    case STEP_KERNEL:
        return take_from_kernel(sock, io, false);
    case STEP_DONE:
        sock_count(sock, io);
        return STEP_DONE;
    default:
        if (!blocking)
            return give_up(sock, io, next.coming, status);
        *status = IO_WAIT;
        return io->may_sleep ? sleep_in_kernel(sock, io, status) : STEP_EMPTY;
    }
}

__attribute__((flatten)) enum io_status datagram_receive(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);
    enum io_status status = IO_DONE;
    enum step step = STEP_AGAIN;

    sock_lock(sock, false);
    if (unlikely(table_get(io->fd) != &sock->file)) {
        sock_unlock(sock, false);
        return io_finish(io, io_kernel(io));
    }
    if (unlikely(datagrams->mode != DATAGRAM_MERGING || datagrams->lent || !io->size ||
                 (io->flags & MSG_ERRQUEUE)))
        step = receive_unusually(sock, io);
    while (step == STEP_AGAIN)
        step = receive_once(sock, io, &status);
    sock_unlock(sock, false);

    if (step == STEP_EMPTY)
        return status;
    if (step == STEP_DONE && io->result >= 0) {
        self.fast_reads++;
        if (unlikely(!sock->hot))
            sock_warm(sock, io->fd, min_u64((size_t)io->result, io->size));
    }
    return IO_DONE;
}

__attribute__((flatten)) unsigned datagram_ready(struct sock *sock, unsigned events,
                                                 struct edges *edges)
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
        if (look(datagrams, &next))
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

/* The size of the next datagram, which then has to be the next. */
long datagram_unread(struct sock *sock, int fd)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct pollfd error = {fd, 0, 0};
    struct timespec no_time = {0};
    enum step step = STEP_KERNEL;
    struct next next;
    long result = 0;
    int size = 0;

    sock_lock(sock, false);
    if (table_get(fd) == &sock->file && datagrams->mode != DATAGRAM_KERNEL_ONLY) {
        if (sys(ppoll, &error, 1, &no_time) == 0) {
            step = choose(datagrams, fd, true, &next, &result);
        } else { /* a peek would take the error */
            look(datagrams, &next);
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
