/* One send or receive call of the program's, and how far it has come. */
#pragma once

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/iov.h"
#include "base/real.h"
#include "base/sys.h"

/* The kernel moves no more in one call. */
#define IO_MOST_BYTES ((size_t)INT32_MAX & ~(size_t)4095)

/* A call that goes to the kernel whole goes as the program made it: a sandbox may allow no other,
 * and the descriptor may have stopped being a socket behind our back. */
enum io_call {
    IO_PLAIN,    /* read, write */
    IO_VECTOR,   /* readv, writev */
    IO_SOCKET,   /* recvfrom, sendto */
    IO_MESSAGE,  /* recvmsg, sendmsg */
    IO_BATCH,    /* recvmmsg, sendmmsg: `message` is the first, and `size` their count */
    IO_TRANSFER, /* sendfile or splice to the socket: the bytes are not in our memory */
};

struct io_transfer {
    int from;
    off64_t *offset;
    bool splices;
    unsigned splice_flags;
};

struct io {
    int fd, flags;
    enum io_call call;
    bool sending;
    bool ask_kernel;   /* set by the wait: do not trust a path's "nothing" this time */
    bool may_sleep;    /* set by the wait: spinning is over, make the real call */
    bool checked;      /* the descriptor is known to be the socket still */
    bool follows;      /* other messages of a batch, so the socket keeps its error */
    uint32_t handlers; /* signal handlers that have already run during the call */
    uint32_t turns;    /* that a datagram receive may spin by itself, where a turn costs least */
    struct msghdr *message; /* for every kind of call */
    const struct io_transfer *transfer;
    struct timespec *timeout; /* of recvmmsg */
    struct iov_cursor at;
    size_t size, done;
    size_t fast; /* the part of `done` that a fast path carried */
    long result; /* bytes or -errno, with IO_DONE */
};

enum io_status {
    IO_DONE,
    IO_WAIT, /* nothing yet: spin, then come back with may_sleep */
    IO_BUSY, /* the peer is in the middle of a step: wait for it, even if non-blocking */
    IO_POLL, /* the kernel call cannot do the waiting: poll for the socket, then come back */
};

static inline struct mmsghdr *io_batch(const struct io *io)
{
    return container_of(io->message, struct mmsghdr, msg_hdr);
}

/* The part of a finished IO_BATCH that was its datagram `index`. */
static inline struct io io_of_batch(const struct io *io, long index)
{
    struct mmsghdr *entry = io_batch(io) + index;

    return (struct io){.flags = io->flags,
                       .call = IO_MESSAGE,
                       .sending = io->sending,
                       .message = &entry->msg_hdr,
                       .result = entry->msg_len};
}

static ALWAYS_INLINE long io_whole_call(const struct io *io)
{
    struct msghdr *message = io->message;
    struct iovec *iov = message->msg_iov;
    int fd = io->fd, count = (int)message->msg_iovlen;

    switch (io->call) {
    case IO_PLAIN:
        return io->sending ? real(write)(fd, iov->iov_base, iov->iov_len)
                           : real(read)(fd, iov->iov_base, iov->iov_len);
    case IO_VECTOR:
        return io->sending ? real(writev)(fd, iov, count) : real(readv)(fd, iov, count);
    case IO_SOCKET:
        if (io->sending)
            return real(sendto)(fd, iov->iov_base, iov->iov_len, io->flags,
                                (struct sockaddr *)message->msg_name, message->msg_namelen);
        return real(recvfrom)(fd, iov->iov_base, iov->iov_len, io->flags,
                              (struct sockaddr *)message->msg_name,
                              message->msg_name ? &message->msg_namelen : NULL);
    case IO_BATCH:
        return io->sending
                   ? real(sendmmsg)(fd, io_batch(io), (unsigned)io->size, io->flags)
                   : real(recvmmsg)(fd, io_batch(io), (unsigned)io->size, io->flags, io->timeout);
    case IO_TRANSFER:
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): this kind of call has one
        if (io->transfer->splices)
            return real(splice)(io->transfer->from, io->transfer->offset, fd, NULL, io->size,
                                io->transfer->splice_flags);
        return real(sendfile)(fd, io->transfer->from, io->transfer->offset, io->size);
    default:
        return io->sending ? real(sendmsg)(fd, message, io->flags)
                           : real(recvmsg)(fd, message, io->flags);
    }
}

long io_rest_of_call(const struct io *io);

/* Makes the rest of the call in the kernel, as the program made it: it may sleep, and is a
 * cancellation point. Returns bytes or -errno, and does not advance `io`. It is inline because a
 * system call spoils the prediction of every return that was pending across it. */
static ALWAYS_INLINE long io_kernel(struct io *io)
{
    int saved = errno;
    long result = sys_from_libc(io->done ? io_rest_of_call(io) : io_whole_call(io));

    errno = saved;
    return result;
}

/* Receives at most `limit` bytes of a stream from the kernel, never sleeping. */
long io_receive_now(const struct io *io, size_t limit);

static inline void io_advance(struct io *io, size_t size)
{
    iov_advance(&io->at, size);
    io->done += size;
}

/* Ends the call with what it has moved, or else with `result`. */
static inline enum io_status io_finish(struct io *io, long result)
{
    io->result = io->done ? (long)io->done : result;
    return IO_DONE;
}
