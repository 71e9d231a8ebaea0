/* The library's own system calls. They pass no hook, leave errno alone and are not cancellation
 * points. sys(read, fd, buffer, size) returns the result, or -errno. */
#pragma once

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "base/base.h"
#include "base/clock.h"

/* Linux 5.15 brought these, and older headers lack them. */
#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#define SOCK_SNDBUF_LOCK 1
#define SOCK_RCVBUF_LOCK 2
#endif

static inline long sys_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#endif
}

#define SYS_PAD(n, a, b, c, d, e, f, ...) \
    sys_call(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define sys(name, ...) SYS_PAD(SYS_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

/* Turns a result or -errno into libc's convention. */
static inline long sys_to_libc(long result)
{
    if (likely(result >= 0))
        return result;
    errno = (int)-result;
    return -1;
}

static inline long sys_from_libc(long result)
{
    return result < 0 ? -errno : result;
}

static inline bool sys_get_option(int fd, int level, int name, void *value, socklen_t size)
{
    return sys(getsockopt, fd, level, name, value, &size) == 0;
}

/* An int socket option; 0 if the socket does not have it. */
static inline int sys_option(int fd, int level, int name)
{
    int value = 0;
    sys_get_option(fd, level, name, &value, sizeof value);
    return value;
}

static inline long sys_set_option(int fd, int level, int name, int value)
{
    return sys(setsockopt, fd, level, name, &value, sizeof value);
}

/* The kernel's name for a socket, never used twice; 0 if `fd` is not a socket. */
static inline uint64_t sys_cookie(int fd)
{
    uint64_t cookie = 0;
    sys_get_option(fd, SOL_SOCKET, SO_COOKIE, &cookie, sizeof cookie);
    return cookie;
}

/* The answer to an ioctl that counts a socket's bytes; 0 if there is none. */
static inline uint32_t sys_queued(int fd, unsigned long request)
{
    int size = 0;
    sys(ioctl, fd, request, &size);
    return (uint32_t)size;
}

/* Returns false if the deadline passes first. No signal ends the wait. */
static inline bool sys_await_input(int fd, uint64_t deadline)
{
    struct pollfd entry = {fd, POLLIN, 0};
    struct timespec left = clock_to_timespec(clock_left(deadline, clock_now()));
    long result;

    while ((result = sys(ppoll, &entry, 1, &left)) == -EINTR)
        continue;
    return result == 1;
}

/* Resets a connection, and leaves the one-shot error for whoever reads next. */
static inline void sys_disconnect(int fd)
{
    sys(connect, fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
}

/* Which of `events` hold now, with any error or hang-up. */
static inline uint32_t sys_ready(int fd, uint32_t events)
{
    struct pollfd entry = {fd, (short)events, 0};

    sys(ppoll, &entry, 1, &(struct timespec){0});
    return (uint16_t)entry.revents;
}

static inline void sys_sleep(uint64_t ns)
{
    struct timespec time = clock_to_timespec(ns);
    sys(nanosleep, &time);
}

/* Both work on private and on shared memory. */
static inline void futex_wait(const uint32_t *word, uint32_t value, uint64_t ns)
{
    struct timespec time = clock_to_timespec(ns);
    sys(futex, word, FUTEX_WAIT, value, ns == FOREVER ? NULL : &time);
}

static inline void futex_wake(const uint32_t *word)
{
    sys(futex, word, FUTEX_WAKE, INT32_MAX);
}
