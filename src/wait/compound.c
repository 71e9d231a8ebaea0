/* Calls that are made of plain sends and receives. */
#include <limits.h>
#include <unistd.h>

#include "base/sys.h"
#include "sock/datagram.h"
#include "sock/stream.h"
#include "wait/wait.h"

static ALWAYS_INLINE long run_message(struct sock *sock, struct io *io, struct msghdr *message)
{
    bool valid = message->msg_iovlen <= IOV_MAX && (message->msg_iov || !message->msg_iovlen);

    io->message = message;
    io->at = (struct iov_cursor){message->msg_iov, 0};
    for (size_t i = 0; valid && i < message->msg_iovlen; i++) {
        valid = message->msg_iov[i].iov_len <= SSIZE_MAX;
        io->size = min_u64(io->size + message->msg_iov[i].iov_len, IO_MOST_BYTES);
    }
    /* The kernel refuses what is not valid, and readv() of nothing does not reach the socket. */
    if (!valid || (!io->size && io->call == IO_VECTOR))
        return io_kernel(io);
    return wait_io(sock, io);
}

long wait_message(struct sock *sock, struct io io, struct msghdr *message)
{
    return run_message(sock, &io, message);
}

/* A batch that is split costs a system call for each datagram that takes the kernel. */
static bool run_whole(struct sock *sock, struct io io, struct mmsghdr *messages, unsigned count,
                      long *result)
{
    io.call = IO_BATCH;
    io.message = &messages->msg_hdr;
    io.size = count;

    bool whole = false;
    if (count && sock->ops == &datagram_ops)
        whole = (io.sending ? datagram_send_batch : datagram_receive_batch)(sock, &io);
    else if (count && !io.sending)
        whole = stream_receive_batch(sock, &io);
    *result = io.result;
    return whole;
}

long wait_send_many(struct sock *sock, int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    const struct io each = {.fd = fd, .flags = flags, .call = IO_MESSAGE, .sending = true};
    unsigned done = 0;
    long result;

    if (run_whole(sock, each, messages, count, &result))
        return result;
    while (done < count) {
        struct io io = each;
        result = run_message(sock, &io, &messages[done].msg_hdr);
        if (result < 0)
            return done ?: result;
        messages[done++].msg_len = (unsigned)result;
        if ((size_t)result < io.size)
            break;
    }
    return done;
}

/* As in the kernel, the timeout is looked at only after each message. */
long wait_receive_many(struct sock *sock, int fd, struct mmsghdr *messages, unsigned count,
                       int flags, struct timespec *timeout)
{
    uint64_t deadline = timeout ? clock_now() + clock_from_timespec(*timeout) : 0;
    unsigned done = 0;
    int error = 0;
    long result;

    if (run_whole(sock, (struct io){.fd = fd, .flags = flags, .timeout = timeout}, messages, count,
                  &result))
        return result;
    /* Here the kernel gives a stream's error before its unread bytes. */
    if (sock->ops == &stream_ops && !(flags & MSG_ERRQUEUE))
        sock->ops->get_option(sock, fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error)
        return -error;
    while (done < count) {
        int these =
            (flags & ~MSG_WAITFORONE) | (done && (flags & MSG_WAITFORONE) ? MSG_DONTWAIT : 0);
        struct io io = {.fd = fd, .flags = these, .call = IO_MESSAGE, .follows = done};
        result = run_message(sock, &io, &messages[done].msg_hdr);
        if (result < 0)
            return done ?: result;
        messages[done++].msg_len = (unsigned)result;
        if (timeout) {
            uint64_t left = deadline - min_u64(deadline, clock_now());
            *timeout = clock_to_timespec(left);
            if (!left)
                break;
        }
    }
    return done;
}

long wait_transfer(struct sock *sock, int fd, const struct io_transfer *transfer, size_t size)
{
    struct iovec iov = {NULL, size};
    struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};
    struct io io = {.fd = fd,
                    .call = IO_TRANSFER,
                    .sending = true,
                    .message = &message,
                    .transfer = transfer,
                    .at = {&iov, 0},
                    .size = size};

    return wait_io(sock, &io);
}

/* A path needs the bytes in memory, and an error that we hold is only for a call that has some.
 * Anything but a regular file is left to the kernel. */
long wait_send_file(struct sock *sock, int fd, int file, off64_t *offset, size_t size)
{
    bool ours =
        sock->ops == &stream_ops && (sock->promoted || load_relaxed(&stream_of(sock)->error));
    char *buffer = ours ? thread_buffer() : NULL;
    long position = !buffer ? -1 : offset ? *offset : sys(lseek, file, 0, SEEK_CUR);
    size_t done = 0;
    long result = 0;

    while (position >= 0 && done < size) {
        size_t wanted = min_u64(size - done, THREAD_BUFFER_SIZE);
        long got = sys(pread64, file, buffer, wanted, position + (long)done);
        if (got <= 0) {
            position = got < 0 && !done ? -1 : position;
            break;
        }

        struct iovec iov = {buffer, (size_t)got};
        struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};
        struct io io = {.fd = fd,
                        .flags = done ? MSG_NOSIGNAL : 0,
                        .call = IO_SOCKET,
                        .sending = true,
                        .message = &message,
                        .at = {&iov, 0},
                        .size = (size_t)got};
        result = wait_io(sock, &io);
        done += result > 0 ? (size_t)result : 0;
        if (result != (long)wanted)
            break;
    }
    if (position < 0) {
        struct io_transfer transfer = {.from = file, .offset = offset};
        return wait_transfer(sock, fd, &transfer, size);
    }
    if (offset)
        *offset += (off64_t)done;
    else
        sys(lseek, file, position + (long)done, SEEK_SET);
    return done ? (long)done : result;
}
