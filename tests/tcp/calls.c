/* Every call that can move a stream's bytes, mixed with plain ones while bytes are in flight. */
#include "common.h"

#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

/* What a fortified build calls. */
ssize_t __read_chk(int fd, void *data, size_t size, size_t room);
ssize_t __recv_chk(int fd, void *data, size_t size, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *data, size_t size, size_t room, int flags,
                       struct sockaddr *from, socklen_t *from_size);
int __dprintf_chk(int fd, int flag, const char *format, ...);

/* Each moves at least one byte and at most `size`, and returns the count. */
#define MOVER(name, call)                                                      \
    static ssize_t by_##name(int fd, char *data, [[maybe_unused]] size_t size) \
    {                                                                          \
        return call;                                                           \
    }
#define PIECES ((struct iovec[3]){{data, size / 3}, {NULL, 0}, {data + size / 3, size - size / 3}})
#define MESSAGE (&(struct msghdr){.msg_iov = PIECES, .msg_iovlen = 3})

static int file_holding(const char *data, size_t size)
{
    static int file;
    file = file ? file : OK(memfd_create("source", 0));
    CHECK_EQ(pwrite(file, data, size, 1), size);
    OK(lseek(file, 1, SEEK_SET));
    return file;
}

static ssize_t by_sendfile(int fd, char *data, size_t size)
{
    int file = file_holding(data, size);
    ssize_t sent = OK(sendfile(fd, file, NULL, size));
    CHECK_EQ(lseek(file, 0, SEEK_CUR), 1 + sent);
    /* The kernel sends the file's own pages, so they must not change under it. */
    OK(ftruncate(file, 0));
    return sent;
}

static ssize_t by_sendfile64(int fd, char *data, size_t size)
{
    int file = file_holding(data, size);
    off64_t offset = 1;
    ssize_t sent = OK(sendfile64(fd, file, &offset, size + 100));
    CHECK_EQ(offset, 1 + sent);
    CHECK_EQ(lseek(file, 0, SEEK_CUR), 1);
    CHECK_EQ(sendfile64(fd, file, &(off64_t){1 + (off64_t)size}, 100), 0);
    OK(ftruncate(file, 0));
    return sent;
}

static ssize_t by_sendmmsg(int fd, char *data, size_t size)
{
    struct iovec *pieces = PIECES;
    struct mmsghdr messages[] = {{.msg_hdr = {.msg_iov = pieces, .msg_iovlen = 1}},
                                 {.msg_hdr = {.msg_iov = pieces + 1, .msg_iovlen = 2}}};
    CHECK_EQ(sendmmsg(fd, messages, 2, 0), 2);
    return messages[0].msg_len + messages[1].msg_len;
}

static ssize_t by_recvmmsg(int fd, char *data, size_t size)
{
    struct mmsghdr message = {.msg_hdr = {.msg_iov = PIECES, .msg_iovlen = 3}};
    CHECK_EQ(recvmmsg(fd, &message, 1, 0, NULL), 1);
    return message.msg_len;
}

static ssize_t by_recvfrom(int fd, char *data, size_t size)
{
    struct endpoint from = {.size = sizeof from.v6};
    ssize_t got = recvfrom(fd, data, size, 0, &from.any, &from.size);
    CHECK_EQ(from.size, 0);
    return got;
}

static ssize_t by_recvmsg(int fd, char *data, size_t size)
{
    char name[32], control[64];
    struct msghdr message = {name, sizeof name, PIECES, 3, control, sizeof control, MSG_EOR};
    ssize_t got = recvmsg(fd, &message, 0);
    CHECK_EQ(message.msg_namelen, 0);
    CHECK_EQ(message.msg_controllen, 0);
    CHECK_EQ(message.msg_flags, 0);
    return got;
}

static ssize_t by_peek_and_trunc(int fd, char *data, size_t size)
{
    ssize_t got = OK(recv(fd, data, size, MSG_PEEK));
    return recv(fd, NULL, (size_t)got, MSG_TRUNC);
}

static const int *a_pipe(void)
{
    static int ends[2];
    if (!ends[0])
        OK(pipe(ends));
    return ends;
}

static ssize_t by_splice_out(int fd, char *data, size_t size)
{
    CHECK_EQ(write(a_pipe()[1], data, size), size);
    CHECK_EQ(splice(a_pipe()[0], NULL, fd, NULL, size, 0), size);
    return (ssize_t)size;
}

static FILE *stream_of(int fd)
{
    static FILE *stream;
    if (!stream) {
        CHECK((stream = fdopen(fd, "r+")));
        setbuf(stream, NULL);
    }
    return stream;
}

static void *map_ring(int ring, size_t size, off_t part)
{
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, part);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

/* Runs one operation on a ring of one entry, whose index array is therefore right as zero. */
static ssize_t on_ring(uint8_t operation, int fd, char *data, size_t size)
{
    static struct io_uring_params layout;
    static struct io_uring_sqe *entry;
    static char *queues;
    static int ring;
    if (!queues) {
        if ((ring = (int)syscall(SYS_io_uring_setup, 1, &layout)) < 0)
            skip("io_uring is not available");
        queues = map_ring(ring, layout.sq_off.array + sizeof(uint32_t), IORING_OFF_SQ_RING);
        entry = map_ring(ring, sizeof *entry, IORING_OFF_SQES);
    }
    *entry = (struct io_uring_sqe){
        .opcode = operation, .fd = fd, .addr = (uintptr_t)data, .len = (uint32_t)size};
    fetch_add((uint32_t *)(queues + layout.sq_off.tail), 1);
    CHECK_EQ(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
    uint32_t *head = (uint32_t *)(queues + layout.cq_off.head);
    struct io_uring_cqe *results = (void *)(queues + layout.cq_off.cqes);
    ssize_t result = results[*head % layout.cq_entries].res;
    fetch_add(head, 1);
    return result;
}

MOVER(write, write(fd, data, size))
MOVER(writev, writev(fd, PIECES, 3))
MOVER(pwritev2, pwritev2(fd, PIECES, 3, -1, 0))
MOVER(pwritev64v2, pwritev64v2(fd, PIECES, 3, -1, 0))
MOVER(send_dontwait, send(fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL))
MOVER(send_more, send(fd, data, size, MSG_MORE))
MOVER(send_eor, send(fd, data, size, MSG_EOR))
MOVER(sendto, sendto(fd, data, size, 0, NULL, 0))
MOVER(sendto_address, sendto(fd, data, size, 0, &(struct sockaddr){AF_INET, ""}, 16))
MOVER(sendmsg, sendmsg(fd, MESSAGE, 0))
MOVER(dprintf, dprintf(fd, "%c", *data))
MOVER(dprintf_chk, __dprintf_chk(fd, 1, "%c", *data))
MOVER(fwrite, (ssize_t)fwrite(data, 1, size, stream_of(fd)))
MOVER(syscall_write, syscall(SYS_write, fd, data, size))
MOVER(syscall_sendmsg, syscall(SYS_sendmsg, fd, MESSAGE, 0))
MOVER(ring_send, on_ring(IORING_OP_SEND, fd, data, size))

MOVER(read, read(fd, data, size))
MOVER(readv, readv(fd, PIECES, 3))
MOVER(preadv2, preadv2(fd, PIECES, 3, -1, 0))
MOVER(preadv64v2, preadv64v2(fd, PIECES, 3, -1, 0))
MOVER(recv_waitall, recv(fd, data, size, MSG_WAITALL))
MOVER(read_chk, __read_chk(fd, data, size, size))
MOVER(recv_chk, __recv_chk(fd, data, size, size, 0))
MOVER(recvfrom_chk, __recvfrom_chk(fd, data, size, size, 0, NULL, NULL))
MOVER(splice_in, read(a_pipe()[0], data, (size_t)OK(splice(fd, NULL, a_pipe()[1], NULL, size, 0))))
MOVER(sendfile_in, read(a_pipe()[0], data, (size_t)OK(sendfile(a_pipe()[1], fd, NULL, size))))
MOVER(fread, (ssize_t)fread(data, 1, size, stream_of(fd)))
MOVER(syscall_read, syscall(SYS_read, fd, data, size))
MOVER(syscall_recvmsg, syscall(SYS_recvmsg, fd, MESSAGE, 0))
MOVER(ring_recv, on_ring(IORING_OP_RECV, fd, data, size))

struct mover {
    const char *name;
    ssize_t (*move)(int fd, char *data, size_t size);
    bool fast; /* its own bytes can take the fast path */
};

// clang-format off
#define FAST(name) {#name, by_##name, true}
#define ANY(name) {#name, by_##name, false}
// clang-format on

static const struct mover senders[] = {
    FAST(write),         FAST(writev),       FAST(pwritev2),       FAST(pwritev64v2),
    FAST(send_dontwait), FAST(send_more),    FAST(send_eor),       FAST(sendto),
    FAST(sendmsg),       FAST(sendmmsg),     FAST(sendfile),       FAST(sendfile64),
    ANY(sendto_address), FAST(splice_out),   ANY(dprintf),         ANY(dprintf_chk),
    ANY(fwrite),         ANY(syscall_write), ANY(syscall_sendmsg), ANY(ring_send),
};

static const struct mover receivers[] = {
    FAST(read),         FAST(readv),          FAST(preadv2),  FAST(preadv64v2), FAST(recv_waitall),
    FAST(recvfrom),     FAST(recvmsg),        FAST(recvmmsg), FAST(read_chk),   FAST(recv_chk),
    FAST(recvfrom_chk), FAST(peek_and_trunc), ANY(splice_in), ANY(sendfile_in), ANY(fread),
    ANY(syscall_read),  ANY(syscall_recvmsg), ANY(ring_recv),
};

#define PIECE 100
#define ROUND (3 * PIECE)

/* Moves one round: a plain piece, a piece by the call, and a plain piece. Returns whether the call
 * used the fast path. */
static bool move_round(const struct mover *mover, int fd, uint64_t offset, bool sending)
{
    char data[PIECE] = {0};
    (sending ? send_pattern : recv_pattern)(fd, offset, PIECE);
    if (sending)
        pattern_fill(data, offset + PIECE, PIECE);
    struct shunt_info before = info_of(fd);
    for (size_t done = 0; done < PIECE;) {
        ssize_t moved = mover->move(fd, data + done, PIECE - done);
        CHECK_GE(moved, 1);
        done += (size_t)moved;
    }
    struct shunt_info after = info_of(fd);
    pattern_check(data, offset + PIECE, PIECE);
    (sending ? send_pattern : recv_pattern)(fd, offset + 2 * PIECE, PIECE);
    return after.sent.fast_bytes + after.received.fast_bytes >
           before.sent.fast_bytes + before.received.fast_bytes;
}

/* The client sends and the server then receives; `mover_sends` says which of them uses the call. */
static void check_mover(const struct mover *mover, bool mover_sends)
{
    int fd = ends_promoted();
    bool moves = is_client() == mover_sends;
    bool has_path = mover->move != by_splice_out || expected_path() == SHUNT_PATH_LOCAL;
    bool proved = !(moves && mover->fast && has_path && fast_expected());
    for (uint64_t round = 0;; round++) {
        if (round > 500)
            FAIL("%s never used the fast path", mover->name);
        if (is_server())
            meet();
        if (moves)
            proved |= move_round(mover, fd, round * ROUND, mover_sends);
        else
            (is_client() ? send_pattern : recv_pattern)(fd, round * ROUND, ROUND);
        if (is_client())
            meet();
        if (trade(proved) && proved && round >= 3)
            break;
    }
    OK(shutdown(fd, SHUT_WR));
    recv_end_of_stream(fd);
}

TEST_ENDS_EACH(stream_sent_by, senders)
{
    check_mover(row, true);
}

TEST_ENDS_EACH(stream_received_by, receivers)
{
    check_mover(row, false);
}

TEST(bad_arguments_get_the_kernels_errors)
{
    struct pair pair = promoted_pair();
    static struct iovec many[UIO_MAXIOV + 1];
    char byte;
    volatile int negative = -1;
    struct iovec huge[] = {{&byte, 1}, {&byte, (size_t)negative}};
    struct msghdr too_long = {.msg_iov = many, .msg_iovlen = COUNT_OF(many)};
    send_unread(pair.client, 0, 10);
    for (int fd = pair.client;; fd = pair.server) {
        CHECK_ERRNO(writev(fd, many, COUNT_OF(many)), EINVAL);
        CHECK_ERRNO(readv(fd, many, COUNT_OF(many)), EINVAL);
        CHECK_ERRNO(writev(fd, many, negative), EINVAL);
        CHECK_ERRNO(writev(fd, huge, 2), EINVAL);
        CHECK_ERRNO(readv(fd, huge, 2), EINVAL);
        CHECK_ERRNO(sendmsg(fd, &too_long, 0), EMSGSIZE);
        CHECK_ERRNO(recvmsg(fd, &too_long, 0), EMSGSIZE);
        CHECK_ERRNO(pwritev2(fd, huge, 1, 0, 0), ESPIPE);
        CHECK_ERRNO(preadv2(fd, huge, 1, 0, 0), ESPIPE);
        CHECK_ERRNO(sendfile(fd, 999, NULL, 1), EBADF);
        CHECK_ERRNO(recv(fd, &byte, 1, MSG_ERRQUEUE), EAGAIN);
        CHECK_ERRNO(recv(fd, &byte, 1, MSG_OOB), EINVAL);
        CHECK_ERRNO(shutdown(fd, 7), EINVAL);
        if (fd == pair.server)
            break;
    }
    recv_pattern(pair.server, 0, 10);
    CHECK_EQ(unread_bytes(pair.client) + unread_bytes(pair.server), 0);
}

TEST(empty_transfers_move_nothing)
{
    struct pair pair = promoted_pair();
    char byte = 0;
    CHECK_EQ(write(pair.client, &byte, 0), 0);
    CHECK_EQ(send(pair.client, &byte, 0, 0), 0);
    CHECK_EQ(writev(pair.client, NULL, 0), 0);
    CHECK_EQ(read(pair.server, &byte, 0), 0);
    CHECK_ERRNO(recv(pair.server, &byte, 0, MSG_DONTWAIT), EAGAIN);
    CHECK_EQ(poll_one(pair.server, POLLIN, 0), 0);
    send_unread(pair.client, 0, 10);
    CHECK_EQ(read(pair.server, &byte, 0), 0);
    CHECK_EQ(recv(pair.server, &byte, 0, 0), 0);
    recv_pattern(pair.server, 0, 10);
}

TEST(successful_calls_leave_errno_alone)
{
    struct pair pair = promoted_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    errno = EDOM;
    send_pattern(pair.client, 0, 10);
    CHECK_EQ(poll_one(pair.server, POLLIN, PATIENCE_MS), POLLIN);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
    recv_pattern(pair.server, 0, 10);
    CHECK_EQ(epoll_one(set, 1), 0);
    OK(close(pair.client));
    recv_end_of_stream(pair.server);
    CHECK_EQ(errno, EDOM);
}
