/* poll, select and epoll. */
#include "wait/wait.h"

#include "hook/hook.h"

/* Over a century, and still safe to add to the clock. */
#define LONGEST_SECONDS UINT32_MAX

static uint64_t from_milliseconds(int timeout)
{
    return timeout < 0 ? FOREVER : (uint64_t)timeout * MILLISECOND;
}

static uint64_t from_timespec(const struct timespec *timeout)
{
    return !timeout || timeout->tv_sec > LONGEST_SECONDS ? FOREVER : clock_from_timespec(*timeout);
}

HOOK int poll(struct pollfd *fds, nfds_t count, int timeout)
{
    if (!wait_is_needed() || !count)
        return real(poll)(fds, count, timeout);
    return (int)sys_to_libc(wait_poll(fds, count, &(uint64_t){from_milliseconds(timeout)}, NULL));
}
HOOK_ALIAS(__poll, poll);

HOOK int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
               const sigset_t *mask)
{
    if (!wait_is_needed() || !count || !is_timeout(timeout))
        return real(ppoll)(fds, count, timeout, mask);
    return (int)sys_to_libc(wait_poll(fds, count, &(uint64_t){from_timespec(timeout)}, mask));
}

HOOK int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room)
{
    if (count > room / sizeof *fds)
        __chk_fail();
    return poll(fds, count, timeout);
}

HOOK int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                     const sigset_t *mask, size_t room)
{
    if (count > room / sizeof *fds)
        __chk_fail();
    return ppoll(fds, count, timeout, mask);
}

HOOK int select(int count, fd_set *restrict reading, fd_set *restrict writing,
                fd_set *restrict exceptions, struct timeval *restrict timeout)
{
    fd_set *sets[3] = {reading, writing, exceptions};

    if (!wait_is_needed() || count <= 0 ||
        (timeout && (timeout->tv_sec < 0 || timeout->tv_sec > LONGEST_SECONDS ||
                     (uint64_t)timeout->tv_usec > INT32_MAX)))
        return real(select)(count, reading, writing, exceptions, timeout);

    uint64_t left =
        timeout ? (uint64_t)timeout->tv_sec * SECOND + (uint64_t)timeout->tv_usec * MICROSECOND
                : FOREVER;
    long result = wait_select(count, sets, &left, NULL);

    /* Linux leaves the time that remains. */
    if (timeout)
        *timeout = (struct timeval){(time_t)(left / SECOND), (long)(left % SECOND / MICROSECOND)};
    return (int)sys_to_libc(result);
}
HOOK_ALIAS(__select, select);

HOOK int pselect(int count, fd_set *restrict reading, fd_set *restrict writing,
                 fd_set *restrict exceptions, const struct timespec *restrict timeout,
                 const sigset_t *restrict mask)
{
    fd_set *sets[3] = {reading, writing, exceptions};

    if (!wait_is_needed() || count <= 0 || !is_timeout(timeout))
        return real(pselect)(count, reading, writing, exceptions, timeout, mask);
    return (int)sys_to_libc(wait_select(count, sets, &(uint64_t){from_timespec(timeout)}, mask));
}

static int created(int fd)
{
    if (fd >= 0)
        wait_epoll_created(fd);
    return fd;
}

HOOK int epoll_create(int size)
{
    return created(real(epoll_create)(size));
}

HOOK int epoll_create1(int flags)
{
    return created(real(epoll_create1)(flags));
}

HOOK int epoll_ctl(int set, int operation, int fd, struct epoll_event *event)
{
    return (int)sys_to_libc(wait_epoll_control(set, operation, fd, event));
}

HOOK int epoll_pwait(int fd, struct epoll_event *events, int most, int timeout,
                     const sigset_t *mask)
{
    struct epoll_call call = {fd, events, most, from_milliseconds(timeout), mask, false};

    return (int)sys_to_libc(wait_epoll(&call));
}

HOOK int epoll_wait(int fd, struct epoll_event *events, int most, int timeout)
{
    return epoll_pwait(fd, events, most, timeout, NULL);
}

HOOK int epoll_pwait2(int fd, struct epoll_event *events, int most, const struct timespec *timeout,
                      const sigset_t *mask)
{
    struct epoll_call call = {fd, events, most, from_timespec(timeout), mask, true};

    if (!is_timeout(timeout))
        return real_epoll_pwait2(fd, events, most, timeout, mask);
    return (int)sys_to_libc(wait_epoll(&call));
}
