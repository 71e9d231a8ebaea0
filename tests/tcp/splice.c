/* splice() from a pipe to a promoted socket. */
#include "common.h"

#define PIPE_SIZE (1 << 20)

static void fill_pipe(int fd, uint64_t offset, size_t size)
{
    static char buffer[PIPE_SIZE];

    pattern_fill(buffer, offset, size);
    CHECK_EQ(write(fd, buffer, size), size);
}

TEST(splice_takes_what_the_pipe_holds_and_no_more_than_asked)
{
    struct pair pair = promoted_pair();
    int through[2];

    OK(pipe(through));
    fill_pipe(through[1], 0, 100);
    CHECK_EQ(splice(through[0], NULL, pair.client, NULL, 30, SPLICE_F_MORE), 30);
    CHECK_EQ(splice(through[0], NULL, pair.client, NULL, 1000, 0), 70);
    CHECK_ERRNO(splice(through[0], NULL, pair.client, NULL, 1000, SPLICE_F_NONBLOCK), EAGAIN);
    OK(close(through[1]));
    CHECK_EQ(splice(through[0], NULL, pair.client, NULL, 1000, 0), 0);
    recv_pattern(pair.server, 0, 100);
}

TEST(splice_from_anything_but_a_pipes_reading_end_gets_the_kernels_error)
{
    struct pair pair = promoted_pair();
    int through[2], file = OK(open("/proc/self/exe", O_RDONLY));

    OK(pipe(through));
    fill_pipe(through[1], 0, 10);
    CHECK_ERRNO(splice(through[1], NULL, pair.client, NULL, 10, 0), EBADF);
    CHECK_ERRNO(splice(through[0], &(off64_t){0}, pair.client, NULL, 10, 0), ESPIPE);
    CHECK_ERRNO(splice(through[0], NULL, pair.client, NULL, 10, 0x100), EINVAL);
    CHECK_ERRNO(splice(file, NULL, pair.client, NULL, 10, 0), EINVAL);
    CHECK_ERRNO(splice(-1, NULL, pair.client, NULL, 10, 0), EBADF);
    CHECK_EQ(unread_bytes(through[0]), 10);
    CHECK_EQ(unread_bytes(pair.server), 0);
}

/* The lane fills in mid-call, and the pipe keeps what the socket has no room for. */
TEST(splice_to_a_full_socket_leaves_the_rest_in_the_pipe)
{
    struct pair pair = promoted_pair();
    uint64_t filled = 0, sent = 0;
    int through[2];

    OK(pipe(through));
    OK(fcntl(through[0], F_SETPIPE_SZ, PIPE_SIZE));
    set_nonblocking(pair.client, true);
    for (ssize_t moved = 0; moved >= 0; sent += moved < 0 ? 0 : (uint64_t)moved) {
        if (filled == sent) {
            fill_pipe(through[1], filled, 300000);
            filled += 300000;
        }
        moved = splice(through[0], NULL, pair.client, NULL, PIPE_SIZE, 0);
    }
    CHECK_EQ(errno, EAGAIN);
    CHECK_EQ(unread_bytes(through[0]), filled - sent);
    recv_pattern(pair.server, 0, sent);
}
