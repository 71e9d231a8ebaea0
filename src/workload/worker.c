#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "workload/workload.h"

#define BATCH 16          /* messages in a stream's sendmmsg or recvmmsg */
#define EVENTS 256        /* in an epoll_wait */
#define SLEEPABLE_GAP 200 /* microseconds; a sleep would overshoot a shorter one */

static size_t bucket_of(uint64_t ns)
{
    int shift = ns >> BUCKET_BITS ? 63 - BUCKET_BITS - __builtin_clzll(ns) : 0;
    return min_u64(((size_t)shift << BUCKET_BITS) + (ns >> shift), BUCKETS - 1);
}

double trips_quantile(const uint64_t *trips, double part)
{
    uint64_t total = 0, sum = 0;
    size_t bucket = 0;

    for (size_t i = 0; i < BUCKETS; i++)
        total += trips[i];
    while (total && (double)(sum += trips[bucket]) <= part * (double)total)
        bucket++;
    size_t shift = max_u64(bucket >> BUCKET_BITS, 1) - 1;
    return (double)((bucket - (shift << BUCKET_BITS)) << shift);
}

static ssize_t move_batch(int fd, char *buffer, size_t size, bool sending)
{
    struct iovec piece = {buffer, size};
    struct mmsghdr messages[BATCH];
    int count = axes.test == TEST_STREAM ? BATCH : 1;
    ssize_t moved = 0;

    for (int i = 0; i < count; i++)
        messages[i] = (struct mmsghdr){{.msg_iov = &piece, .msg_iovlen = 1}, 0};
    count = sending ? sendmmsg(fd, messages, count, 0)
                    : recvmmsg(fd, messages, count, MSG_WAITFORONE, NULL);
    for (int i = 0; i < count; i++)
        moved += messages[i].msg_len;
    return count < 0 ? -1 : moved;
}

/* All messages hold the same bytes, so what one send leaves in the pipe will do for the next. */
static ssize_t send_by_splice(struct worker *worker, int fd, off_t offset, size_t size)
{
    if (!worker->piped)
        worker->piped = NEED(splice(worker->file, &offset, worker->pipe[1], NULL, size, 0));
    ssize_t sent = splice(worker->pipe[0], NULL, fd, NULL, min_u64(size, worker->piped), 0);
    worker->piped -= sent > 0 ? sent : 0;
    return sent;
}

static ALWAYS_INLINE ssize_t send_some(struct worker *worker, int fd, size_t size)
{
    off_t offset = (off_t)(axes.size - size);
    char *from = worker->out + offset;

    if (axes.protocol == PROTOCOL_RING)
        return (ssize_t)ring_send(worker->ends->is_client, from, size);
    switch (axes.send) {
    case SEND_WRITEV:
        return writev(fd, (struct iovec[]){{from, size / 4}, {from + size / 4, size - size / 4}},
                      2);
    case SEND_MMSG:
        return move_batch(fd, from, size, true);
    case SEND_SENDFILE:
        return sendfile(fd, worker->file, &(off_t){offset}, size);
    case SEND_SPLICE:
        return send_by_splice(worker, fd, offset, size);
    default:
        return send(fd, from, size, 0);
    }
}

static ALWAYS_INLINE ssize_t receive_some(struct worker *worker, int fd, size_t size)
{
    if (axes.protocol == PROTOCOL_RING)
        return (ssize_t)ring_receive(worker->ends->is_client, worker->in, size);
    if (axes.send == SEND_WRITEV)
        return readv(fd, &(struct iovec){worker->in, size}, 1);
    if (axes.send == SEND_MMSG && axes.protocol == PROTOCOL_UDP)
        return move_batch(fd, worker->in, size, false);
    return recv(fd, worker->in, size, 0);
}

static void leave_gap(void)
{
    struct timespec gap = clock_to_timespec(axes.gap * MICROSECOND);

    if (axes.gap >= SLEEPABLE_GAP)
        while (nanosleep(&gap, &gap) != 0)
            continue;
    else
        for (uint64_t end = clock_now() + axes.gap * MICROSECOND; clock_now() < end;)
            continue;
}

static ALWAYS_INLINE void record_trip(struct worker *worker, struct link *link)
{
    uint64_t now = clock_now();

    if (load_relaxed(&phase) == PHASE_MEASURING)
        worker->trips[bucket_of(now - link->began)]++;
    link->began = now;
}

static ALWAYS_INLINE void finish_message(struct worker *worker, struct link *link)
{
    link->left = axes.size;
    if (axes.test != TEST_STREAM) {
        link->sending = !link->sending;
        if (link->sending && worker->ends->is_client)
            record_trip(worker, link);
    }
    if (axes.gap && link->sending && worker->ends->is_client) {
        leave_gap();
        link->began = clock_now();
    }
}

[[noreturn]] static void rest(void)
{
    for (;;)
        pause();
}

static void handle_failure(ssize_t result)
{
    if (result < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (load_relaxed(&phase) == PHASE_OVER)
        rest();
    if (result < 0)
        err(1, "a connection failed");
    errx(1, "a connection ended");
}

/* Makes one call, and returns whether it moved anything. */
static ALWAYS_INLINE bool transfer(struct worker *worker, struct link *link)
{
    bool endless = axes.test == TEST_STREAM && !link->sending;
    ssize_t moved =
        link->sending
            ? send_some(worker, link->fd, link->left)
            : receive_some(worker, link->fd, endless ? axes.read : min_u64(link->left, axes.read));

    if (moved <= 0) {
        handle_failure(moved);
        return false;
    }
    if (!link->sending)
        store_relaxed(&worker->received, worker->received + moved);
    if ((size_t)moved < link->left)
        link->left -= moved;
    else
        finish_message(worker, link);
    return true;
}

static void complete_message(struct worker *worker, struct link *link)
{
    for (bool sending = link->sending; link->sending == sending;)
        transfer(worker, link);
}

/* A reply is tried at once. An edge must be drained, but nothing follows a whole request. */
static void serve(struct worker *worker, struct link *link)
{
    for (bool sending = link->sending; transfer(worker, link); sending = link->sending) {
        bool turned = link->sending != sending;
        if (turned ? sending : axes.wait != WAIT_EDGE)
            return;
    }
}

/* With one message in flight on each link, both ends go round them in the same order. */
[[noreturn]] static void run_in_turn(struct worker *worker)
{
    for (;;)
        for (struct link *link = worker->links; link < worker->links + worker->count; link++)
            if (axes.wait == WAIT_SPIN || axes.test == TEST_STREAM) {
                transfer(worker, link);
            } else {
                if (!link->sending)
                    complete_message(worker, link);
                complete_message(worker, link);
            }
}

static struct link *link_at(const struct worker *worker, size_t i)
{
    return i < worker->count ? &worker->links[i] : &worker->idle[i - worker->count];
}

[[noreturn]] static void run_poll(struct worker *worker)
{
    size_t count = worker->count + worker->idle_count;
    struct pollfd *set = zeroed(count * sizeof *set);

    for (;;) {
        for (size_t i = 0; i < count; i++)
            set[i] = (struct pollfd){link_at(worker, i)->fd,
                                     link_at(worker, i)->sending ? POLLOUT : POLLIN, 0};
        if (poll(set, count, -1) > 0)
            for (size_t i = 0; i < worker->count; i++)
                if (set[i].revents)
                    serve(worker, &worker->links[i]);
    }
}

[[noreturn]] static void run_select(struct worker *worker)
{
    for (;;) {
        fd_set sets[2] = {0};
        int end = 0;

        for (size_t i = 0; i < worker->count + worker->idle_count; i++) {
            FD_SET(link_at(worker, i)->fd, &sets[link_at(worker, i)->sending]);
            end = (int)max_u64(end, link_at(worker, i)->fd + 1);
        }
        if (select(end, &sets[false], &sets[true], NULL, NULL) > 0)
            for (struct link *link = worker->links; link < worker->links + worker->count; link++)
                if (FD_ISSET(link->fd, &sets[link->sending]))
                    serve(worker, link);
    }
}

static void watch(const struct worker *worker, int operation, struct link *link)
{
    uint32_t events = axes.wait == WAIT_EDGE ? EPOLLIN | EPOLLOUT | EPOLLET
                      : link->sending        ? EPOLLOUT
                                             : EPOLLIN;

    link->wants_room = link->sending;
    NEED(epoll_ctl(worker->epoll, operation, link->fd, &(struct epoll_event){events, {link}}));
}

[[noreturn]] static void run_epoll(struct worker *worker)
{
    struct epoll_event events[EVENTS];

    for (;;)
        for (int count = epoll_wait(worker->epoll, events, EVENTS, -1), i = 0; i < count; i++) {
            struct link *link = events[i].data.ptr;
            serve(worker, link);
            if (axes.wait == WAIT_EPOLL && link->wants_room != link->sending)
                watch(worker, EPOLL_CTL_MOD, link);
        }
}

[[noreturn]] static void run_connections(struct worker *worker)
{
    bool is_client = worker->ends->is_client;

    for (struct link link = *worker->links;; close(link.fd)) {
        if (is_client && load_relaxed(&phase) == PHASE_OVER)
            rest();
        link.fd = is_client ? ends_connect() : NEED(accept(worker->ends->listener, NULL, NULL));
        complete_message(worker, &link);
        complete_message(worker, &link);
    }
}

/* The calls that Shunt hooks but has nothing to do with. Only the client works. */
[[noreturn]] static void run_without_sockets(struct worker *worker)
{
    bool file = axes.test == TEST_FILE;

    if (!worker->ends->is_client)
        rest();
    for (;;) {
        if (file)
            NEED(lseek(worker->file, 0, SEEK_SET));
        NEED(write(file ? worker->file : worker->pipe[1], worker->out, axes.size));
        if (file)
            NEED(lseek(worker->file, 0, SEEK_SET));
        ssize_t got = NEED(read(file ? worker->file : worker->pipe[0], worker->in, axes.size));
        store_relaxed(&worker->received, worker->received + got);
    }
}

void worker_prepare(struct worker *worker)
{
    worker->out = zeroed(axes.size);
    worker->in = zeroed(max_u64(axes.size, axes.read));
    if (axes.send >= SEND_SENDFILE || axes.test >= TEST_FILE) {
        worker->file = NEED(memfd_create("workload", 0));
        NEED(write(worker->file, worker->out, axes.size));
        NEED(pipe(worker->pipe));
    }
    for (struct link *link = worker->links; link < worker->links + worker->count; link++)
        *link = (struct link){link->fd, .sending = worker->ends->is_client, .left = axes.size};
    if (axes.wait < WAIT_EPOLL)
        return;
    worker->epoll = NEED(epoll_create1(0));
    for (size_t i = 0; i < worker->count + worker->idle_count; i++) {
        link_at(worker, i)->left = axes.size;
        watch(worker, EPOLL_CTL_ADD, link_at(worker, i));
    }
}

void worker_run(struct worker *worker)
{
    for (size_t i = 0; i < worker->count; i++)
        worker->links[i].began = clock_now();
    if (axes.test >= TEST_FILE)
        run_without_sockets(worker);
    if (axes.test == TEST_CONNECT)
        run_connections(worker);
    if (axes.wait == WAIT_POLL)
        run_poll(worker);
    if (axes.wait == WAIT_SELECT)
        run_select(worker);
    if (axes.wait >= WAIT_EPOLL)
        run_epoll(worker);
    run_in_turn(worker);
}
