/* The actor's sends and receives. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "op.h"
#include "shunt.h"

enum {
    PARTS = 4
};

static char received[TEXT_SIZE / 2];

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static uint64_t hash_bytes(const char *bytes, size_t size)
{
    uint64_t hash = 0;
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, min_u64(sizeof word, size - at));
        hash = mix(hash, word);
    }
    return hash;
}

/* Cuts the buffer into adjacent parts, some of them empty. */
static void split(const struct op *op, const char *buffer, struct iovec parts[PARTS])
{
    unsigned seed = op->random;
    size_t left = op->size;
    for (int i = 0; i < PARTS; i++) {
        size_t size = i == PARTS - 1 ? left : rand_r(&seed) % 4 ? rand_r(&seed) % (left + 1) : 0;
        parts[i] = (struct iovec){(char *)buffer + op->size - left, size};
        left -= size;
    }
}

static void pair_up(struct iovec parts[PARTS], struct mmsghdr messages[2])
{
    for (int i = 0; i < 2; i++)
        messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &parts[2 * i], .msg_iovlen = 2}};
}

/* Moves op->size bytes while the peer does the opposite, so that the buffers fill and drain. How
 * often it has to wait depends on timing, so it hides errno. */
static long move_all(const struct op *op, char *bytes, short direction)
{
    unsigned seed = op->random;
    int saved = errno, mode = fcntl(op->fd, F_GETFL), set = -1;
    struct epoll_event event = {.events = direction | EPOLLET};
    fcntl(op->fd, F_SETFL, op->how == WAIT_BLOCKING ? mode & ~O_NONBLOCK : mode | O_NONBLOCK);
    if (op->how == WAIT_EDGE)
        epoll_ctl(set = epoll_create1(0), EPOLL_CTL_ADD, op->fd, &event);

    size_t done = 0, most = 256u << rand_r(&seed) % 12;
    while (done < op->size) {
        size_t size = min_u64(op->size - done, 1 + rand_r(&seed) % most);
        long moved = direction == POLLOUT ? send(op->fd, bytes + done, size, 0)
                                          : recv(op->fd, bytes + done, size, (int)op->flags);
        bool whole = op->how == WAIT_BLOCKING && (direction == POLLOUT || op->flags & MSG_WAITALL);
        if (moved > 0 && (!whole || (size_t)moved == size))
            done += moved;
        else if (moved >= 0 || errno != EAGAIN || op->how == WAIT_BLOCKING)
            break;
        else if (op->how == WAIT_EDGE)
            epoll_wait(set, &event, 1, -1);
        else
            poll(&(struct pollfd){.fd = op->fd, .events = direction}, 1, -1);
    }
    if (set >= 0)
        close(set);
    fcntl(op->fd, F_SETFL, mode);
    if (done == op->size)
        errno = saved;
    return (long)done;
}

/* Held bytes would leave on a timer, so the op itself lets them go. */
static long send_held(const struct op *op, const char *bytes)
{
    int on = 1, off = 0;
    bool cork = op->call == CALL_SEND_CORKED;
    if (cork)
        setsockopt(op->fd, SOL_TCP, TCP_CORK, &on, sizeof on);
    long first = send(op->fd, bytes, op->size / 2, cork ? 0 : MSG_MORE);
    long second = first < 0 ? 0 : send(op->fd, bytes + first, op->size - first, 0);
    if (cork)
        setsockopt(op->fd, SOL_TCP, TCP_CORK, &off, sizeof off);
    return first + second;
}

static long through_pipe(const struct op *op, const char *bytes)
{
    int ends[2];
    if (pipe(ends))
        abort();
    size_t size = min_u64(op->size, 4096);
    long moved = bytes ? write(ends[1], bytes, size) : splice(op->fd, NULL, ends[1], NULL, size, 0);
    if (moved > 0)
        moved =
            bytes ? splice(ends[0], NULL, op->fd, NULL, size, 0) : read(ends[0], received, size);
    close(ends[0]);
    close(ends[1]);
    return moved;
}

long transfer_send(const struct op *op)
{
    off_t start = op->random % (TEXT_SIZE / 2);
    const char *bytes = text + start;
    int fd = op->fd, flags = (int)op->flags;
    struct iovec parts[PARTS];
    struct mmsghdr messages[2];
    split(op, bytes, parts);

    switch (op->call) {
    case CALL_WRITE:
        return write(fd, bytes, op->size);
    case CALL_SEND:
        return send(fd, bytes, op->size, flags);
    case CALL_SENDTO:
        return sendto(fd, bytes, op->size, flags, NULL, 0);
    case CALL_WRITEV:
        return writev(fd, parts, PARTS);
    case CALL_SENDMSG:
        return sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = PARTS}, flags);
    case CALL_SENDMMSG:
        pair_up(parts, messages);
        return sendmmsg(fd, messages, 2, flags) < 0 ? -1L
                                                    : messages[0].msg_len + messages[1].msg_len;
    case CALL_SENDFILE:
        return sendfile(fd, FD_TEXT, &start, op->size);
    case CALL_SEND_SYSCALL:
        return syscall(SYS_write, fd, bytes, op->size);
    case CALL_SEND_SPLICE:
        return through_pipe(op, bytes);
    case CALL_SEND_STDIO:
        return dprintf(fd, "%u", op->random);
    case CALL_SEND_ALL:
        return move_all(op, (char *)bytes, POLLOUT);
    default:
        return send_held(op, bytes);
    }
}

static long receive(const struct op *op, uint64_t *detail)
{
    int fd = op->fd, flags = (int)op->flags;
    struct sockaddr_in6 from;
    char control[64];
    struct iovec parts[PARTS];
    struct mmsghdr messages[2];
    struct msghdr message = {&from, sizeof from, parts, PARTS, control, sizeof control, -1};
    long value;
    split(op, received, parts);

    switch (op->call) {
    case CALL_READ:
        return read(fd, received, op->size);
    case CALL_RECV:
        return recv(fd, received, op->size, flags);
    case CALL_RECVFROM:
        value = recvfrom(fd, received, op->size, flags, (void *)&from, &message.msg_namelen);
        *detail = value < 0 ? 0 : message.msg_namelen;
        return value;
    case CALL_READV:
        return readv(fd, parts, PARTS);
    case CALL_RECVMSG:
        value = recvmsg(fd, &message, flags);
        *detail = value < 0
                      ? 0
                      : mix(mix(message.msg_namelen, message.msg_controllen), message.msg_flags);
        return value;
    case CALL_RECVMMSG:
        pair_up(parts, messages);
        value = recvmmsg(fd, messages, 2, flags | MSG_WAITFORONE, NULL);
        *detail = mix(value, messages[0].msg_len);
        return value < 0 ? -1L : messages[0].msg_len + messages[1].msg_len;
    case CALL_RECV_SYSCALL:
        return syscall(SYS_read, fd, received, op->size);
    case CALL_RECV_SPLICE:
        return through_pipe(op, NULL);
    default:
        return move_all(op, received, POLLIN);
    }
}

static bool would_block(const struct op *op)
{
    return op->call != CALL_RECV_ALL && !(op->flags & MSG_DONTWAIT) &&
           !(fcntl(op->fd, F_GETFL) & O_NONBLOCK) &&
           !poll(&(struct pollfd){.fd = op->fd, .events = POLLIN}, 1, 0);
}

long transfer_receive(const struct op *op, struct result *result)
{
    if (op->never_block && would_block(op))
        return WOULD_BLOCK;

    /* Hashing past the end shows a call that writes more than it reports. */
    size_t checked = op->size + 8;
    memset(received, 0, checked);
    long value = receive(op, &result->detail);
    result->detail = mix(result->detail, hash_bytes(received, checked));

    int saved = errno;
    struct shunt_info info;
    if (shunt_info(op->fd, &info) == 0)
        result->fast_bytes = info.received.fast_bytes;
    errno = saved;
    return value;
}
