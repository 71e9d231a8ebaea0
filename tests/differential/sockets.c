/* The actor's calls that make, change, copy and close descriptors. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "op.h"
#include "shunt.h"

/* op->how is the family, and op->flags the type of a new socket. A listener takes the wildcard, so
 * that IPv6's also serves IPv4. */
static long call_listen_or_connect(const struct op *op, struct result *result)
{
    bool listener = op->call == CALL_LISTEN;
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {.sin6_family = op->how, .sin6_port = op->other}};
    socklen_t size = sizeof address;
    int fd = op->fd ?: socket(op->how, (int)op->flags, 0);
    bool mirrored = (op->flags & SOCK_DGRAM) && if_nametoindex("mirror");
    if (!listener && op->how == AF_INET)
        inet_pton(AF_INET, mirrored ? "10.7.0.2" : "127.0.0.1", &address.v4.sin_addr);
    else if (!listener)
        inet_pton(AF_INET6, mirrored ? "fd07::2" : "::1", &address.v6.sin6_addr);

    if (!op->fd && !(op->flags & SOCK_DGRAM) && is_on_detour())
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (listener ? bind(fd, &address.any, size) || (op->flags == SOCK_STREAM && listen(fd, 1))
                 : connect(fd, &address.any, size) && errno != EINPROGRESS)
        return -1;
    getsockname(fd, &address.any, &size);
    result->port = address.v6.sin6_port;
    return fd;
}

static long call_pass_or_take(const struct op *op)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    int fd = op->fd;
    if (op->call == CALL_PASS) {
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
        return sendmsg(FD_PASS_IN, &message, 0);
    }
    if (recvmsg(FD_PASS_OUT, &message, 0) < 0)
        return -1;
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    return fd;
}

static long call_close(const struct op *op)
{
    switch (op->how) {
    case 0:
        return close_range(op->fd, op->fd, 0);
    case 1:
        return syscall(SYS_close, op->fd);
    case 2:
        return fclose(fdopen(op->fd, "r"));
    default:
        return close(op->fd);
    }
}

static long call_promote(const struct op *op)
{
    int saved = errno;
    shunt_promote(op->fd, op->timeout_ms);
    errno = saved;
    return 0;
}

long sockets_call(const struct op *op, struct result *result)
{
    int fd = op->fd, value = (int)op->flags, pair[2] = {-1, -1};
    socklen_t size = sizeof value;
    long status;

    switch (op->call) {
    case CALL_LISTEN:
    case CALL_CONNECT:
        return call_listen_or_connect(op, result);
    case CALL_ACCEPT:
        return value ? accept4(fd, NULL, NULL, value) : accept(fd, NULL, NULL);
    case CALL_UNIX_PAIR:
        socketpair(AF_UNIX, SOCK_STREAM | value, 0, pair);
        result->detail = pair[1];
        return pair[0];
    case CALL_EPOLL_CREATE:
        return epoll_create1(value);
    case CALL_PROMOTE:
        return call_promote(op);
    case CALL_SHUTDOWN:
        return shutdown(fd, op->how);
    case CALL_FIONREAD:
        return ioctl(fd, FIONREAD, &value) ? -1 : value;
    case CALL_NONBLOCK:
        return op->how ? ioctl(fd, FIONBIO, &value) : fcntl(fd, F_SETFL, value ? O_NONBLOCK : 0);
    case CALL_GET_OPTION:
        status = getsockopt(fd, op->how, op->other, &value, &size);
        result->detail = value;
        return status;
    case CALL_SET_OPTION:
        value |= op->how == IPPROTO_TCP && op->other == TCP_NODELAY && is_on_detour();
        return setsockopt(fd, op->how, op->other, &value, size);
    case CALL_LINGER:
        return setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){value, 0},
                          sizeof(struct linger));
    case CALL_DUP:
        return op->how ? dup(fd) : fcntl(fd, value ? F_DUPFD_CLOEXEC : F_DUPFD, op->other);
    case CALL_DUP_ONTO:
        return op->how ? dup2(fd, op->other) : dup3(fd, op->other, value ? O_CLOEXEC : 0);
    case CALL_CLOSE:
        return call_close(op);
    default:
        return call_pass_or_take(op);
    }
}
