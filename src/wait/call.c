/* A blocking call is a loop over one that does not block. */
#include "base/sys.h"
#include "wait/spin.h"
#include "wait/wait.h"

/* A path says that it is full only while room is coming, and the kernel would not be full yet. */
#define FULL_WAIT (200 * MICROSECOND)
#define FULL_PAUSE (3 * MICROSECOND)

#define BUSY_SPIN (20 * MICROSECOND)
/* A close on another thread waits for a call on a lent socket to move into the kernel. */
#define LENT_TURN (100 * MILLISECOND)

#define ASK_PERIOD (50 * MICROSECOND)

/* A spin this long would show beside a socket's timeout. */
#define LONG_SPIN MILLISECOND

static uint64_t timeout_of(const struct io *io)
{
    struct timeval time = {0};

    sys_get_option(io->fd, SOL_SOCKET, io->sending ? SO_SNDTIMEO : SO_RCVTIMEO, &time, sizeof time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_usec * MICROSECOND ?: FOREVER;
}

/* Whether the handler that has just run ends the call, as it would in the kernel. */
static bool is_interrupted(struct sock *sock, const struct io *io)
{
    return sock_may_block(sock, io) &&
           (io->done || !signal_restarts() || timeout_of(io) != FOREVER);
}

static enum io_status give_up(struct sock *sock, struct io *io, long error)
{
    io_finish(io, error);
    sock_lock(sock, io->sending);
    if (table_get(io->fd) == &sock->file)
        sock_count(sock, io);
    sock_unlock(sock, io->sending);
    return IO_DONE;
}

static ALWAYS_INLINE enum io_status try_io(struct sock *sock, struct io *io)
{
    return io->sending ? sock->ops->send(sock, io) : sock->ops->receive(sock, io);
}

/* Spins until the call is done, makes progress, is interrupted or should sleep. */
static enum io_status spin_on(struct sock *sock, struct io *io, struct spin *spin)
{
    enum io_status status = IO_WAIT;
    size_t done = io->done;
    bool timeout_known = false;

    if (!(io->sending ? spin_begin_for_room(spin, FULL_WAIT)
                      : spin_begin(spin, clock_now(), FOREVER)))
        return status;
    for (uint64_t ask_at = spin->now + ASK_PERIOD; !spin_interrupted(spin) && spin_again(spin);) {
        io->ask_kernel = spin->now >= ask_at;
        if (unlikely(io->ask_kernel)) {
            ask_at = spin->now + ASK_PERIOD;
            if (!timeout_known && spin->now - spin->start > LONG_SPIN) {
                timeout_known = true;
                if (timeout_of(io) != FOREVER)
                    break;
            }
        }
        /* Each look at a full path takes a cache line from its reader. */
        if (io->sending && !spin->yields)
            spin_pause(spin, FULL_PAUSE);
        status = try_io(sock, io);
        if (status != IO_WAIT || io->done != done)
            break;
    }
    io->ask_kernel = false;
    /* The reader's turn may have outlasted the spin. */
    if (io->sending && spin->yielded && status == IO_WAIT)
        status = try_io(sock, io);

    bool hit = status != IO_WAIT || io->done != done;
    if (io->sending) {
        spin_end_for_room(spin, status == IO_DONE || io->done != done);
    } else {
        spin_end(spin, hit);
        ++*(hit ? &sock->stats.poll_hits : &sock->stats.poll_misses);
    }
    return status;
}

static enum io_status await_peer(struct sock *sock, struct io *io)
{
    enum io_status status = IO_BUSY;
    uint64_t start = clock_now(), patience = sock_patience(sock, start);

    for (uint64_t waited = 0; status == IO_BUSY; waited = clock_now() - start) {
        if (waited > BUSY_SPIN)
            sys_sleep(waited / 4);
        io->may_sleep = waited > patience;
        status = try_io(sock, io);
    }
    sock_waited(sock, start);
    return status;
}

static enum io_status poll_for(struct sock *sock, struct io *io, uint64_t *time_left)
{
    struct pollfd entry = {io->fd, io->sending ? POLLOUT : POLLIN, 0};
    uint64_t turn = sock->lent ? min_u64(*time_left, LENT_TURN) : *time_left;
    uint64_t rest = *time_left - turn;

    if (!sock->lent)
        store_relaxed(&self.record->spinning_on, NULL);
    long result = turn ? wait_poll(&entry, 1, &turn, NULL) : 0;
    *time_left = *time_left == FOREVER ? FOREVER : rest + turn;
    if (!result && rest) {
        io->may_sleep = true;
        return try_io(sock, io);
    }
    if (!result || (result == -EINTR && is_interrupted(sock, io)))
        return give_up(sock, io, result ?: -EAGAIN);
    return try_io(sock, io);
}

long wait_for_io(struct sock *sock, struct io *io, enum io_status status)
{
    struct spin spin = spin_new();
    struct thread *me = thread_record();
    uint64_t time_left = 0;
    bool polled = false;

    spin.signals -= io->handlers;
    store_relaxed(&me->spinning_on, sock);
    while (status != IO_DONE) {
        size_t done = io->done;

        if (status == IO_BUSY) {
            status = await_peer(sock, io);
        } else if (status == IO_POLL) {
            time_left = polled ? time_left : timeout_of(io);
            polled = true;
            status = poll_for(sock, io, &time_left);
            spin = spin_new();
        } else if ((status = spin_on(sock, io, &spin)) != IO_WAIT || io->done != done) {
            continue;
        } else if (spin_interrupted(&spin) && !io->sending) {
            /* A send is not interrupted yet, since the kernel may have room for all of it. */
            if (is_interrupted(sock, io))
                status = give_up(sock, io, -EINTR);
            spin = spin_new();
        } else {
            io->may_sleep = true;
            status = try_io(sock, io);
            if (!io->sending && sock_may_block(sock, io))
                spin_slept(&spin, status != IO_DONE || io->result > 0);
        }
        io->may_sleep = false;
    }
    store_relaxed(&me->spinning_on, NULL);
    return io->result;
}
