/* The calls that move bytes. */
#include <fcntl.h>
#include <limits.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "hook/hook.h"
#include "sock/stream.h"
#include "wait/quick.h"
#include "wait/wait.h"

struct name {
    void *address;
    socklen_t size;
};

static ALWAYS_INLINE long move_buffer(struct sock *sock, struct io io, void *data, size_t size,
                                      struct name *name)
{
    struct iovec iov = {data, size};
    struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};

    if (name) {
        message.msg_name = name->address;
        message.msg_namelen = name->size;
    }
    io.message = &message;
    io.at = (struct iov_cursor){&iov, 0};
    io.size = min_u64(size, IO_MOST_BYTES);
    long result = wait_io(sock, &io);
    if (name)
        name->size = message.msg_namelen;
    return result;
}

static NOINLINE ssize_t send_in_full(int fd, const void *data, size_t size, int flags,
                                     enum io_call call, struct name name)
{
    struct sock *sock = sock_use(fd);

    if (sock && unlikely(sock->lent) && !(flags & ~STREAM_PLAIN_FLAGS) &&
        stream_send_quick(SHUNT_PATH_RDMA, sock, fd, data, size))
        return (ssize_t)size;

    struct io io = {.fd = fd, .flags = flags, .call = call, .sending = true};
    return sys_to_libc(sock ? move_buffer(sock, io, (void *)data, size, &name) : -EBADF);
}

static ALWAYS_INLINE ssize_t send_buffer(struct sock *sock, int fd, const void *data, size_t size,
                                         int flags, enum io_call call, struct name name)
{
    if (likely(!(flags & ~STREAM_PLAIN_FLAGS) &&
               stream_send_quick(SHUNT_PATH_LOCAL, sock, fd, data, size)))
        return (ssize_t)size;
    return send_in_full(fd, data, size, flags, call, name);
}

static NOINLINE ssize_t receive_in_full(struct sock *sock, int fd, void *data, size_t size,
                                        int flags, enum io_call call, struct name *name,
                                        uint32_t signals)
{
    size_t done =
        unlikely(sock->lent) ? wait_receive_quick(&rdma_stream_path, sock, data, size, flags) : 0;

    if (done && name)
        name->size = 0;
    if (done)
        return (ssize_t)done;

    struct io io = {.fd = fd,
                    .flags = flags,
                    .call = call,
                    .handlers = self.signals - signals,
                    .turns = spin_is_paying() ? QUICK_TURNS : 0};
    return sys_to_libc(move_buffer(sock, io, data, size, name));
}

static ALWAYS_INLINE ssize_t receive_buffer(struct sock *sock, int fd, void *data, size_t size,
                                            int flags, enum io_call call, struct name *name)
{
    uint32_t signals = self.signals;
    size_t done = wait_receive_quick(&local_stream_path, sock, data, size, flags);

    if (unlikely(!done))
        return receive_in_full(sock, fd, data, size, flags, call, name, signals);
    if (name)
        name->size = 0;
    return (ssize_t)done;
}

static ssize_t move_vector(struct sock *sock, int fd, const struct iovec *iov, int count,
                           bool sending)
{
    struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = (size_t)count};

    return sys_to_libc(
        wait_message(sock, (struct io){.fd = fd, .call = IO_VECTOR, .sending = sending}, &message));
}

/* Descriptors that leave the process, or take numbers that were closed behind our back. */
static void note_rights(const struct msghdr *message, bool sent)
{
    if (!table_end || !message || !message->msg_control)
        return;

    struct msghdr *list = (struct msghdr *)message;
    const char *end = (char *)list->msg_control + list->msg_controllen;
    for (struct cmsghdr *item = CMSG_FIRSTHDR(list); item; item = CMSG_NXTHDR(list, item)) {
        if (item->cmsg_level != SOL_SOCKET || item->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = CMSG_LEN(0);
             at + sizeof(int) <= min_u64(item->cmsg_len, (size_t)(end - (char *)item));
             at += sizeof(int)) {
            int fd;
            memcpy(&fd, (char *)item + at, sizeof fd);
            if (sent)
                table_hand_over(fd, REASON_HANDED);
            else
                table_forget(fd);
        }
    }
}

HOOK __attribute__((flatten)) ssize_t write(int fd, const void *data, size_t size)
{
    struct sock *sock = sock_find(fd);

    if (sock)
        return send_buffer(sock, fd, data, size, 0, IO_PLAIN, (struct name){0});
    /* Under a lock of ours, this is a software adapter's doorbell: no cancellation may act. */
    if (unlikely(self.locks))
        return sys_to_libc(sys(write, fd, data, size));
    self.kernel_calls++;
    return real(write)(fd, data, size);
}
HOOK_ALIAS(__write, write);

HOOK __attribute__((flatten)) ssize_t send(int fd, const void *data, size_t size, int flags)
{
    struct sock *sock = sock_find(fd);

    if (sock)
        return send_buffer(sock, fd, data, size, flags, IO_SOCKET, (struct name){0});
    self.kernel_calls++;
    return real(send)(fd, data, size, flags);
}
HOOK_ALIAS(__send, send);

HOOK __attribute__((flatten)) ssize_t sendto(int fd, const void *data, size_t size, int flags,
                                             __CONST_SOCKADDR_ARG to, socklen_t to_size)
{
    struct sock *sock = sock_find(fd);

    if (sock && (to_size <= sizeof(struct sockaddr_storage) || !to.__sockaddr__))
        return send_buffer(sock, fd, data, size, flags, IO_SOCKET,
                           (struct name){(void *)to.__sockaddr__, to_size});
    self.kernel_calls++;
    return real(sendto)(fd, data, size, flags, to, to_size);
}

HOOK ssize_t writev(int fd, const struct iovec *iov, int count)
{
    struct sock *sock = sock_use(fd);

    if (sock)
        return move_vector(sock, fd, iov, count, true);
    self.kernel_calls++;
    return real(writev)(fd, iov, count);
}

HOOK ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    struct sock *sock = sock_use(fd);
    struct io io = {.fd = fd, .flags = flags, .call = IO_MESSAGE, .sending = true};

    if (sock && message)
        return sys_to_libc(wait_message(sock, io, (struct msghdr *)message));
    note_rights(message, true);
    self.kernel_calls++;
    return real(sendmsg)(fd, message, flags);
}

HOOK int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    struct sock *sock = sock_use(fd);

    count = (unsigned)min_u64(count, IOV_MAX);
    if (sock && messages)
        return (int)sys_to_libc(wait_send_many(sock, fd, messages, count, flags));
    for (unsigned i = 0; messages && i < count; i++)
        note_rights(&messages[i].msg_hdr, true);
    self.kernel_calls++;
    return real(sendmmsg)(fd, messages, count, flags);
}

HOOK __attribute__((flatten)) ssize_t read(int fd, void *data, size_t size)
{
    struct sock *sock = size ? sock_use(fd) : NULL;

    return sock ? receive_buffer(sock, fd, data, size, 0, IO_PLAIN, NULL)
                : real(read)(fd, data, size);
}
HOOK_ALIAS(__read, read);

HOOK __attribute__((flatten)) ssize_t recv(int fd, void *data, size_t size, int flags)
{
    struct sock *sock = sock_use(fd);

    return sock ? receive_buffer(sock, fd, data, size, flags, IO_SOCKET, NULL)
                : real(recv)(fd, data, size, flags);
}
HOOK_ALIAS(__recv, recv);

HOOK __attribute__((flatten)) ssize_t recvfrom(int fd, void *restrict data, size_t size, int flags,
                                               __SOCKADDR_ARG from, socklen_t *restrict from_size)
{
    struct sock *sock = sock_use(fd);

    if (!sock)
        return real(recvfrom)(fd, data, size, flags, from, from_size);
    if (!from.__sockaddr__)
        return receive_buffer(sock, fd, data, size, flags, IO_SOCKET, NULL);

    /* The kernel finds a missing size only once it has taken the data. */
    struct name name = {from.__sockaddr__, from_size ? *from_size : 0};
    ssize_t result = receive_buffer(sock, fd, data, size, flags, IO_SOCKET, &name);
    if (result >= 0 && from_size)
        *from_size = name.size;
    return result >= 0 && !from_size ? sys_to_libc(-EFAULT) : result;
}

HOOK ssize_t readv(int fd, const struct iovec *iov, int count)
{
    struct sock *sock = sock_use(fd);

    return sock ? move_vector(sock, fd, iov, count, false) : real(readv)(fd, iov, count);
}

HOOK ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    struct sock *sock = sock_use(fd);

    if (sock && message)
        return sys_to_libc(
            wait_message(sock, (struct io){.fd = fd, .flags = flags, .call = IO_MESSAGE}, message));

    ssize_t result = real(recvmsg)(fd, message, flags);
    if (result >= 0)
        note_rights(message, false);
    return result;
}

HOOK int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags,
                  struct timespec *timeout)
{
    struct sock *sock = sock_use(fd);

    if (sock && messages && is_timeout(timeout))
        return (int)sys_to_libc(wait_receive_many(sock, fd, messages, count, flags, timeout));
    return real(recvmmsg)(fd, messages, count, flags, timeout);
}

HOOK ssize_t __read_chk(int fd, void *data, size_t size, size_t room)
{
    if (size > room)
        __chk_fail();
    return read(fd, data, size);
}

HOOK ssize_t __recv_chk(int fd, void *data, size_t size, size_t room, int flags)
{
    if (size > room)
        __chk_fail();
    return recv(fd, data, size, flags);
}

HOOK ssize_t __recvfrom_chk(int fd, void *data, size_t size, size_t room, int flags,
                            __SOCKADDR_ARG from, socklen_t *from_size)
{
    if (size > room)
        __chk_fail();
    return recvfrom(fd, data, size, flags, from, from_size);
}

HOOK ssize_t preadv2(int fd, const struct iovec *iov, int count, off_t offset, int flags)
{
    if (offset == -1 && !flags && sock_find(fd))
        return readv(fd, iov, count);
    if (offset == -1)
        table_hand_over(fd, REASON_CALL);
    return real(preadv2)(fd, iov, count, offset, flags);
}
HOOK_ALIAS(preadv64v2, preadv2);

HOOK ssize_t pwritev2(int fd, const struct iovec *iov, int count, off_t offset, int flags)
{
    if (offset == -1 && !flags && sock_find(fd))
        return writev(fd, iov, count);
    if (offset == -1)
        table_hand_over(fd, REASON_CALL);
    return real(pwritev2)(fd, iov, count, offset, flags);
}
HOOK_ALIAS(pwritev64v2, pwritev2);

HOOK ssize_t sendfile(int fd, int from, off_t *offset, size_t size)
{
    table_hand_over(from, REASON_CALL);

    struct sock *sock = size ? sock_use(fd) : NULL;
    if (sock)
        return sys_to_libc(wait_send_file(sock, fd, from, offset, min_u64(size, IO_MOST_BYTES)));
    self.kernel_calls++;
    return real(sendfile)(fd, from, offset, size);
}
HOOK_ALIAS(sendfile64, sendfile);

HOOK ssize_t splice(int from, off64_t *from_offset, int fd, off64_t *offset, size_t size,
                    unsigned flags)
{
    struct io_transfer transfer = {from, from_offset, true, flags};

    table_hand_over(from, REASON_CALL);

    struct sock *sock = offset || !size ? NULL : sock_use(fd);
    if (sock)
        return sys_to_libc(wait_transfer(sock, fd, &transfer, size));
    self.kernel_calls++;
    return real(splice)(from, from_offset, fd, offset, size, flags);
}
