#include "sock/io.h"

#define SLICE_PIECES 32

static size_t slice(struct iov_cursor *at, size_t limit, struct msghdr *message)
{
    size_t size = 0;

    for (message->msg_iovlen = 0; size < limit && message->msg_iovlen < SLICE_PIECES;) {
        struct iovec piece = iov_next(at, limit - size);
        message->msg_iov[message->msg_iovlen++] = piece;
        size += piece.iov_len;
    }
    return size;
}

/* A call that has moved bytes returns their count, so it raises no SIGPIPE. */
long io_rest_of_call(const struct io *io)
{
    struct iov_cursor at = io->at;
    struct iovec pieces[SLICE_PIECES];
    size_t done = 0;

    /* A splice waits for its pipe only until it has moved something. */
    if (io->transfer)
        return real(splice)(io->transfer->from, NULL, io->fd, NULL, io->size - io->done,
                            io->transfer->splice_flags | SPLICE_F_NONBLOCK);
    while (io->done + done < io->size) {
        struct msghdr message = {.msg_iov = pieces};
        size_t size = slice(&at, io->size - io->done - done, &message);
        long result = io->sending ? real(sendmsg)(io->fd, &message, io->flags | MSG_NOSIGNAL)
                                  : real(recvmsg)(io->fd, &message, io->flags);
        if (result < 0 && !done)
            return result;
        done += result < 0 ? 0 : (size_t)result;
        if (result != (long)size || (!io->sending && !(io->flags & MSG_WAITALL)))
            break;
    }
    return (long)done;
}

long io_receive_now(const struct io *io, size_t limit)
{
    struct iov_cursor at = io->at;
    struct iovec pieces[SLICE_PIECES];
    struct msghdr message = {.msg_iov = pieces};
    int flags = (io->flags & (MSG_PEEK | MSG_TRUNC)) | MSG_DONTWAIT;

    slice(&at, limit, &message);
    if (message.msg_iovlen == 1)
        return sys(recvfrom, io->fd, pieces->iov_base, pieces->iov_len, flags);
    return sys(recvmsg, io->fd, &message, flags);
}
