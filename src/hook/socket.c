/* The calls that make and configure sockets. */
#include <fcntl.h>
#include <linux/sockios.h>
#include <stdarg.h>
#include <sys/ioctl.h>

#include "hook/hook.h"
#include "proc/process.h"
#include "sock/api.h"
#include "sock/sdp.h"
#include "wait/spin.h"

HOOK int socket(int asked_family, int type, int protocol)
{
    int kind = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);
    int family = kind == SOCK_STREAM ? sdp_ip_family(asked_family) : asked_family;
    int fd = real(socket)(family, type, protocol);
    struct sock *stream = NULL;
    bool is_ip = family == AF_INET || family == AF_INET6;

    if (fd >= 0 && is_ip && kind == SOCK_STREAM && (!protocol || protocol == IPPROTO_TCP))
        stream = sock_create(fd, STATS_TCP, &stream_ops);
    else if (fd >= 0 && is_ip && kind == SOCK_DGRAM && (!protocol || protocol == IPPROTO_UDP))
        sock_create(fd, STATS_UDP, &datagram_ops);
    else
        table_forget(fd);
    if (stream)
        stream->sdp = family != asked_family;
    return fd;
}

static int accepted(int listener, int fd)
{
    if (fd < 0)
        return fd;

    /* The listener may have come by exec or SCM_RIGHTS. */
    const struct sock *parent = sock_find(listener);
    bool is_tcp =
        parent || (!process.sandboxed && sys_option(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP);
    struct sock *sock = is_tcp ? sock_create(fd, STATS_TCP, &stream_ops) : NULL;
    if (!sock) {
        table_forget(fd);
        return fd;
    }
    sock->accepted = true;
    sock->sdp = parent && parent->sdp;
    if (!settings.promote_after)
        sock_warm(sock, fd, 0);
    return fd;
}

HOOK int accept(int fd, __SOCKADDR_ARG from, socklen_t *restrict size)
{
    return accepted(fd, real(accept)(fd, from, size));
}

HOOK int accept4(int fd, __SOCKADDR_ARG from, socklen_t *restrict size, int flags)
{
    return accepted(fd, real(accept4)(fd, from, size, flags));
}

HOOK int listen(int fd, int backlog)
{
    struct sock *sock = sock_use(fd);
    int result = real(listen)(fd, backlog);

    if (sock && !result)
        sock->stats.reason = REASON_LISTENER;
    return result;
}

HOOK int bind(int fd, __CONST_SOCKADDR_ARG name, socklen_t size)
{
    struct sock *sock = sock_use(fd);

    return sock
               ? (int)sys_to_libc(sdp_give_name(sock, fd, name.__sockaddr__, size, sock->ops->bind))
               : real(bind)(fd, name, size);
}

HOOK int connect(int fd, __CONST_SOCKADDR_ARG name, socklen_t size)
{
    struct sock *sock = sock_use(fd);

    self.kernel_calls++;
    return sock ? (int)sys_to_libc(
                      sdp_give_name(sock, fd, name.__sockaddr__, size, sock->ops->connect))
                : real(connect)(fd, name, size);
}
HOOK_ALIAS(__connect, connect);

HOOK int shutdown(int fd, int how)
{
    struct sock *sock = sock_use(fd);

    self.kernel_calls++;
    return sock ? (int)sys_to_libc(sock->ops->shutdown(sock, fd, how)) : real(shutdown)(fd, how);
}

HOOK int setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
    struct sock *sock = sock_use(fd);
    int number;

    if (level == SOL_SHUNT && value && size == sizeof number) {
        memcpy(&number, value, sizeof number);
        if (name != SHUNT_SO_SPIN)
            return (int)sys_to_libc(api_set(sock, fd, name, number));
        spin_set_thread(number);
        return 0;
    }
    if (sock)
        return (int)sys_to_libc(sock->ops->set_option(sock, fd, level, name, value, size));
    return real(setsockopt)(fd, level, name, value, size);
}

HOOK int getsockopt(int fd, int level, int name, void *restrict value, socklen_t *restrict size)
{
    if (level == SOL_SHUNT && value && size)
        return (int)sys_to_libc(api_get(sock_find(fd), name, value, size));

    /* Reading an option of a cold socket does not make this process a user of it. */
    struct sock *sock = sock_find(fd);
    bool shadowed = sock && sock->file.share && sock->file.share->shadow.on && level == IPPROTO_TCP;
    if (sock && (sock->hot || shadowed || sock->file.epoch == stats.generation) &&
        (sock = sock_use(fd)))
        return (int)sys_to_libc(sock->ops->get_option(sock, fd, level, name, value, size));
    return real(getsockopt)(fd, level, name, value, size);
}

/* Signals for I/O come only from the kernel. */
static void note_status(int fd, bool nonblocking, bool asynchronous)
{
    struct sock *sock = sock_use(fd);

    if (sock)
        sock->nonblocking = nonblocking;
    if (sock && asynchronous)
        sock_retreat(sock, fd, REASON_OPTION);
}

HOOK int fcntl(int fd, int command, ...)
{
    va_list arguments;

    va_start(arguments, command);
    long argument = va_arg(arguments, long);
    va_end(arguments);

    int result = real(fcntl)(fd, command, argument);
    if (result >= 0 && (command == F_DUPFD || command == F_DUPFD_CLOEXEC))
        table_dup(fd, result);
    if (result >= 0 && command == F_SETFL)
        note_status(fd, argument & O_NONBLOCK, argument & O_ASYNC);
    return result;
}
HOOK_ALIAS(fcntl64, fcntl);
HOOK_ALIAS(__fcntl, fcntl);

HOOK int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;

    va_start(arguments, request);
    int *argument = va_arg(arguments, int *);
    va_end(arguments);

    struct sock *sock = sock_find(fd);
    if (sock && sock->promoted && (unsigned)request == FIONREAD && argument &&
        (sock = sock_use(fd))) {
        long unread = sock->ops->unread(sock, fd);
        if (unread < 0)
            return (int)sys_to_libc(unread);
        *argument = (int)unread;
        return 0;
    }

    /* Only the kernel remembers when its last datagram came. */
    if (sock && ((unsigned)request == SIOCGSTAMP || (unsigned)request == SIOCGSTAMPNS) &&
        sock->stats.kind == STATS_UDP && (sock = sock_use(fd)))
        sock_pin(sock, fd, REASON_CALL);

    if (sock && sock->frozen && ((unsigned)request == SIOCOUTQ || (unsigned)request == SIOCOUTQNSD))
        sock_retreat(sock_use(fd) ?: sock, fd, REASON_CALL);

    int result = real(ioctl)(fd, request, argument);
    if (sock && !result && argument && (unsigned)request == FIONBIO)
        note_status(fd, *argument, false);
    if (sock && !result && argument && (unsigned)request == FIOASYNC)
        note_status(fd, sock->nonblocking, *argument);
    return result;
}
