#include "sock/sdp.h"

#include <fcntl.h>
#include <netinet/tcp.h>

#include "base/sys.h"

/* libc's headers now give these numbers to families that have no stream sockets. */
#define AF_INET_SDP 27
#define AF_INET6_SDP 28

int sdp_ip_family(int family)
{
    return family == AF_INET_SDP ? AF_INET : family == AF_INET6_SDP ? AF_INET6 : family;
}

/* Only those that the program has changed, since setting a buffer's size stops its tuning. */
static void copy_options(int from, int to)
{
    static const struct {
        int level, name;
    } options[] = {
        {SOL_SOCKET, SO_REUSEADDR}, {SOL_SOCKET, SO_REUSEPORT}, {SOL_SOCKET, SO_KEEPALIVE},
        {SOL_SOCKET, SO_LINGER},    {SOL_SOCKET, SO_SNDTIMEO},  {SOL_SOCKET, SO_RCVTIMEO},
        {SOL_SOCKET, SO_SNDBUF},    {SOL_SOCKET, SO_RCVBUF},    {SOL_SOCKET, SO_OOBINLINE},
        {SOL_TCP, TCP_NODELAY},
    };

    for (size_t i = 0; i < COUNT_OF(options); i++) {
        int level = options[i].level, name = options[i].name, value[4] = {0}, usual[4] = {0};
        sys_get_option(from, level, name, value, sizeof value);
        sys_get_option(to, level, name, usual, sizeof usual);
        if (!memcmp(value, usual, sizeof value))
            continue;
        if (level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_RCVBUF))
            value[0] /= 2; /* the kernel doubles it */
        sys(setsockopt, to, level, name, value, sizeof value);
    }
    long status = sys(fcntl, from, F_GETFL);
    sys(fcntl, to, F_SETFL, status);
}

/* Puts a socket of another family under the descriptor, unless something else knows the old one. */
static struct sock *change_family(struct sock *sock, int fd, int family)
{
    struct address bound;

    if (sock->watcher || sock->file.descriptors > 1 || sock->file.share ||
        !sock_name_of(SYS_getsockname, fd, &bound) || bound.port)
        return sock;
    int other = (int)sys(socket, family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (other < 0)
        return sock;
    copy_options(fd, other);
    long flags = sys(fcntl, fd, F_GETFD);
    sys(dup3, other, fd, flags & FD_CLOEXEC ? O_CLOEXEC : 0);
    sys(close, other);
    sock = sock_create(fd, STATS_TCP, &stream_ops);
    if (sock)
        sock->sdp = true;
    return sock;
}

/* The kernel has the first look, so a bad pointer or size gives its error. */
long sdp_give_name(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size,
                   long (*call)(struct sock *, int, const struct sockaddr *, socklen_t))
{
    long result = call(sock, fd, name, size);
    struct sockaddr_storage copy;

    if ((result != -EAFNOSUPPORT && result != -EINVAL) || !sock->sdp ||
        size < sizeof(struct sockaddr_in) || size > sizeof copy)
        return result;
    memcpy(&copy, name, size);
    int family = copy.ss_family = (sa_family_t)sdp_ip_family(copy.ss_family);
    if ((family == AF_INET || family == AF_INET6) &&
        family != sys_option(fd, SOL_SOCKET, SO_DOMAIN))
        sock = change_family(sock, fd, family);
    return sock ? call(sock, fd, (struct sockaddr *)&copy, size) : -ENOMEM;
}
