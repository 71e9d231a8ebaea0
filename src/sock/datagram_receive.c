/* Receiving a datagram, from a path or through the kernel. */
#include <linux/net_tstamp.h>

#include "base/sys.h"
#include "sock/datagram_merge.h"

static ALWAYS_INLINE enum step take_from_path(struct sock *sock, struct io *io,
                                              struct datagram_flow *flow,
                                              const struct datagram *datagram)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct msghdr *message = io->message;
    size_t size = min_u64(datagram->size, io->size);
    struct iov_cursor at = io->at;
    bool lend = unlikely((io->flags & (SHUNT_MSG_IN_PLACE | MSG_PEEK)) == SHUNT_MSG_IN_PLACE) &&
                io->call == IO_MESSAGE && message->msg_iovlen == 1 && flow->path->reclaim;

    if (likely(!lend))
        iov_scatter(&at, datagram->data, size);
    datagrams->lent = lend;
    if (unlikely(io->flags & MSG_PEEK)) {
        datagrams->peeked = flow;
    } else {
        datagrams->peeked = NULL;
        if (unlikely(!datagram_call(flow, consume, lend)))
            return STEP_AGAIN;
        datagrams->run -= RUN_OF_A_DATAGRAM;
        sock->stats.received.fast.messages++;
        sock->stats.received.fast.bytes += size;
    }
    if (unlikely(lend))
        message->msg_iov->iov_base = (void *)datagram->data;

    message->msg_flags = (size < datagram->size ? MSG_TRUNC : 0) | (io->flags & MSG_CMSG_CLOEXEC);
    if (message->msg_name)
        message_put_name(message, datagram->route, datagrams->ipv6);
    if (unlikely(datagrams->reports) && io->call == IO_MESSAGE)
        message_put_reports(message, datagrams, datagram->route, datagram->stamp);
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
    datagrams->details->kernel_reader = self.record;
    store_relaxed(&sock->told, NULL);
    datagrams->details->kernel_head = 0;
    if (io->message->msg_flags & MSG_TRUNC || io->result >= datagrams->details->kernel_older)
        datagrams->details->kernel_older = 0;
    else
        datagrams->details->kernel_older -= (int32_t)io->result;
    datagrams->peeked = NULL;
    datagrams->fruitless = 0;
    store_relaxed(&sock->kernel_due, true);
}

/* The program's own call, which may sleep, and may still do so when the socket is promoted. */
static NOINLINE enum step take_as_asked(struct sock *sock, struct io *io)
{
    uint32_t serial = sock->serial;

    sock_arm_self(sock, &(struct sleep_plan){0});
    bool open = sock_call_kernel(sock, io, &io->result);
    sock_disarm_self(sock, serial);
    if (!open)
        return STEP_CLOSED;
    if (likely(io->call != IO_BATCH) || io->result < 0) {
        note_kernel_result(sock, io);
        return STEP_DONE;
    }
    for (long i = 0; i < io->result; i++) {
        struct io one = io_of_batch(io, i);
        note_kernel_result(sock, &one);
    }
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
        datagrams->details->kernel_older = 0;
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
    uint32_t serial = sock->serial;

    sock_arm_self(sock, &plan);
    if (plan.grace)
        await_grace();
    datagram_look(sock, &next);
    if (!next.flow && (plan.fd_count || next.coming)) {
        *status = IO_POLL;
        step = STEP_EMPTY;
    } else if (!next.flow) {
        step = take_from_kernel(sock, io, true);
    }
    sock_disarm_self(sock, serial);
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

    enum step step = datagram_choose(sock, io->fd, !blocking || io->ask_kernel, &next, &io->result);
    if (step == STEP_PATH && exchange(&datagrams_of(sock)->error_due, false) &&
        (io->result = -sys_option(io->fd, SOL_SOCKET, SO_ERROR)))
        step = STEP_DONE;

    switch (step) {
    case STEP_PATH:
        return take_from_path(sock, io, next.flow, &next.datagram);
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

/* Releases the lock. */
static NOINLINE enum io_status receive_in_full(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);
    enum io_status status = IO_DONE;
    enum step step = STEP_AGAIN;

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
        if (!io->fast)
            datagram_warm(sock, io->fd, min_u64((size_t)io->result, io->size));
    }
    return IO_DONE;
}

/* Whether the kernel can be taken to have nothing, just after a path had something: it has had
 * nothing many times, no wait has heard from it, and this thread has made no call that could have
 * caused a datagram or told of one. */
static ALWAYS_INLINE bool may_say_empty(struct datagrams *datagrams)
{
    bool after_datagram = datagrams->took;

    datagrams->took = false;
    return after_datagram && datagrams->fruitless == FRUITLESS_ENOUGH &&
           datagrams->details->kernel_calls == self.kernel_calls;
}

/* The usual receive: from the local path alone, with nothing to merge. */
static ALWAYS_INLINE enum step receive_usually(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);
    struct datagram datagram;

    if (unlikely(datagrams->mode != DATAGRAM_MERGING || !is_only_local(datagrams) ||
                 datagrams->lent || datagrams->kernel_peeked ||
                 load_relaxed(&datagrams->error_due) || datagrams->run <= 0 ||
                 load_relaxed(&sock->kernel_due) || !io->size || (io->flags & MSG_ERRQUEUE) ||
                 table_get(io->fd) != &sock->file))
        return STEP_AGAIN;

    enum datagram_look found;
    int32_t turns = io->turns && sock_may_block(sock, io)
                        ? (int32_t)min_u64(io->turns, (uint64_t)datagrams->run)
                        : 1;
    int32_t left = turns;

    io->turns = 0;
    do
        found = local_datagram_peek(datagrams->flows[0], &datagram);
    while (--left && found == DATAGRAM_NONE && !load_relaxed(&self.deferred));
    datagrams->run -= turns - left;
    if (turns - left > 1 && found == DATAGRAM_FOUND) {
        sock->stats.poll_hits++;
        self.record->stats.spin_hits++;
    }
    if (likely(found == DATAGRAM_FOUND && !datagram.after_kernel)) {
        self.fast_reads++;
        datagrams->took = true;
        return take_from_path(sock, io, datagrams->flows[0], &datagram);
    }
    if (found != DATAGRAM_NONE) {
        store_relaxed(&sock->kernel_due, true);
    } else if (sock_may_block(sock, io)) {
        return io->ask_kernel || io->may_sleep ? STEP_AGAIN : STEP_EMPTY;
    } else if (may_say_empty(datagrams)) {
        io->result = -EAGAIN;
        sock->stats.received.fast.eagains++;
        return STEP_DONE;
    }
    return STEP_AGAIN;
}

__attribute__((flatten)) enum io_status datagram_receive(struct sock *sock, struct io *io)
{
    sock_lock(sock, false);
    datagrams_of(sock)->quiet_word = NULL;
    enum step step = receive_usually(sock, io);
    if (unlikely(step == STEP_AGAIN))
        return receive_in_full(sock, io);
    sock_unlock(sock, false);
    return step == STEP_DONE ? IO_DONE : IO_WAIT;
}

bool datagram_receive_batch(struct sock *sock, struct io *io)
{
    struct datagrams *datagrams = datagrams_of(sock);
    bool open = false;

    sock_lock(sock, false);
    bool whole = table_get(io->fd) == &sock->file && datagrams->mode == DATAGRAM_KERNEL_ONLY &&
                 !datagrams->lent;
    if (whole)
        open = take_as_asked(sock, io) == STEP_DONE;
    sock_unlock(sock, false);
    if (open && io->result > 0)
        self.fast_reads++;
    for (long i = 0; open && i < io->result; i++)
        datagram_warm(sock, io->fd, io_batch(io)[i].msg_len);
    return whole;
}
