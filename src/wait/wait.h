/* Waiting: blocking calls, poll, select and epoll over sockets on any path. Each returns a result
 * or -errno. A timeout is in nanoseconds, or FOREVER; `mask` may be NULL. */
#pragma once

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "sock/stream.h"

/* The rest of a call whose first try gave `status`. */
long wait_for_io(struct sock *sock, struct io *io, enum io_status status);

/* A whole send or receive. */
static ALWAYS_INLINE long wait_io(struct sock *sock, struct io *io)
{
    debt_check();
    /* A fast path makes no call at which a pending cancellation would act. */
    if (sock->promoted)
        pthread_testcancel();
    else if (stream_call_cold(sock, io))
        return io->result;

    enum io_status status = io->sending ? sock->ops->send(sock, io) : sock->ops->receive(sock, io);
    return likely(status == IO_DONE) ? io->result : wait_for_io(sock, io, status);
}

/* The same for an iovec array. `io` has the descriptor, flags, kind of call and direction. */
long wait_message(struct sock *sock, struct io io, struct msghdr *message);

long wait_send_many(struct sock *sock, int fd, struct mmsghdr *messages, unsigned count, int flags);
long wait_receive_many(struct sock *sock, int fd, struct mmsghdr *messages, unsigned count,
                       int flags, struct timespec *timeout);

/* Sends from a descriptor, through the kernel. */
long wait_transfer(struct sock *sock, int fd, const struct io_transfer *transfer, size_t size);

/* sendfile() to a socket. */
long wait_send_file(struct sock *sock, int fd, int file, off64_t *offset, size_t size);

/* Whether poll() or select() may meet anything of ours. If not, the real call will do. */
bool wait_is_needed(void);

/* Both leave the time that remains in `*timeout`. */
long wait_poll(struct pollfd *fds, nfds_t count, uint64_t *timeout, const sigset_t *mask);
long wait_select(int count, fd_set *sets[3], uint64_t *timeout, const sigset_t *mask);

/* `fd` is a new epoll set. */
void wait_epoll_created(int fd);

long wait_epoll_control(int set_fd, int operation, int fd, struct epoll_event *event);

struct epoll_call {
    int fd;
    struct epoll_event *events;
    int most;
    uint64_t timeout;
    const sigset_t *mask;
    bool precise; /* the timeout may be a fraction of a millisecond */
};

long wait_epoll(const struct epoll_call *call);

#if !__GLIBC_PREREQ(2, 35)
int epoll_pwait2(int fd, struct epoll_event *events, int most, const struct timespec *timeout,
                 const sigset_t *mask);
#endif

/* glibc 2.34 lacks it, but a program still reaches our hook by syscall() or a weak symbol. */
static inline int real_epoll_pwait2(int fd, struct epoll_event *events, int most,
                                    const struct timespec *timeout, const sigset_t *mask)
{
    typeof(&epoll_pwait2) call = real(epoll_pwait2);

    return call ? call(fd, events, most, timeout, mask)
                : (int)sys_to_libc(sys(epoll_pwait2, fd, events, most, timeout, mask, _NSIG / 8));
}
