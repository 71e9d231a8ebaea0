/* The actor's poll, select and epoll calls. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "op.h"

static void report(struct result *result, uint32_t key, uint32_t events)
{
    if (events)
        result->events[result->event_count++] = (struct event){key, events};
}

static struct timespec timeout_of(const struct op *op)
{
    return (struct timespec){op->timeout_ms / 1000, op->timeout_ms % 1000 * 1000000L};
}

static long call_poll(const struct op *op, struct result *result, const sigset_t *mask)
{
    struct pollfd fds[FDS];
    nfds_t count = 0;
    for (int fd = 0; fd < FDS; fd++)
        if (op->fds >> fd & 1)
            fds[count++] = (struct pollfd){fd, (short)op->flags, .revents = -1};

    struct timespec timeout = timeout_of(op);
    int ready = op->call == CALL_POLL ? poll(fds, count, op->timeout_ms)
                                      : ppoll(fds, count, &timeout, mask);
    for (nfds_t i = 0; i < count; i++)
        report(result, 2 * fds[i].fd, fds[i].revents);
    return ready;
}

static long call_select(const struct op *op, struct result *result, const sigset_t *mask)
{
    static const uint32_t meaning[3] = {POLLIN, POLLOUT, POLLPRI};
    fd_set sets[3] = {0}, *given[3];
    for (int i = 0; i < 3; i++) {
        given[i] = op->flags & meaning[i] ? &sets[i] : NULL;
        for (int fd = 0; given[i] && fd < FDS; fd++)
            if (op->fds >> fd & 1)
                FD_SET(fd, given[i]);
    }

    struct timespec timeout = timeout_of(op);
    struct timeval coarse = {timeout.tv_sec, timeout.tv_nsec / 1000};
    int ready = op->call == CALL_SELECT
                    ? select(FDS, given[0], given[1], given[2], &coarse)
                    : pselect(FDS, given[0], given[1], given[2], &timeout, mask);
    for (int fd = 0; fd < FDS; fd++) {
        uint32_t events = 0;
        for (int i = 0; i < 3; i++)
            events |= FD_ISSET(fd, &sets[i]) ? meaning[i] : 0;
        report(result, 2 * fd, events);
    }
    return ready;
}

static int by_key(const void *a, const void *b)
{
    return (int)((const struct event *)a)->key - (int)((const struct event *)b)->key;
}

static long call_epoll_wait(const struct op *op, struct result *result, const sigset_t *mask)
{
    struct epoll_event events[EVENTS];
    int ready = op->call == CALL_EPOLL_WAIT
                    ? epoll_wait(op->fd, events, EVENTS, op->timeout_ms)
                    : epoll_pwait(op->fd, events, EVENTS, op->timeout_ms, mask);
    for (int i = 0; i < ready; i++)
        result->events[result->event_count++] =
            (struct event){events[i].data.u32, events[i].events};
    qsort(result->events, result->event_count, sizeof result->events[0], by_key);
    return ready < 0 ? -1 : 0;
}

long waits_call(const struct op *op, struct result *result)
{
    sigset_t mask;
    sigemptyset(&mask);
    switch (op->call) {
    case CALL_POLL:
    case CALL_PPOLL:
        return call_poll(op, result, &mask);
    case CALL_SELECT:
    case CALL_PSELECT:
        return call_select(op, result, &mask);
    case CALL_EPOLL_CTL:
        return epoll_ctl(op->fd, op->how, op->other,
                         &(struct epoll_event){op->flags, {.u32 = op->random}});
    default:
        return call_epoll_wait(op, result, &mask);
    }
}
