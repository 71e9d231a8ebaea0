/* A one-shot error that the library meets first is still the program's to see, once. */
#include "common.h"

#include <sys/sendfile.h>

static void check_error_shows(int fd, int error)
{
    int set = epoll_with(fd, 0);

    WAIT_UNTIL(poll_one(fd, 0, 0) & POLLHUP);
    CHECK_EQ(poll_one(fd, 0, 0), POLLERR | POLLHUP);
    CHECK_EQ(epoll_one(set, 0), EPOLLERR | EPOLLHUP);
    if (error == EPIPE) {
        recv_end_of_stream(fd);
        CHECK_EQ(poll_one(fd, 0, 0), POLLERR | POLLHUP);
        signals_seen = 0;
        on_signal(SIGPIPE, count_signal, 0);
    }
    CHECK_ERRNO(write(fd, "x", 1), error);
    CHECK_EQ(signals_seen, error == EPIPE);
    CHECK_EQ(poll_one(fd, 0, 0), POLLHUP);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
    OK(close(set));
}

static const struct {
    const char *name;
    int error;
} errors[] = {{"reset", ECONNRESET}, {"reset_after_fin", EPIPE}};

/* The close asks for a write-back, which then races with its reset. */
TEST_ENDS_EACH(error_stays_visible_beside_a_write_back, errors)
{
    for (unsigned round = 0; round < round_count(150); round++) {
        int fd = ends_promoted();
        if (is_client())
            send_unread(fd, 0, UNREAD);
        meet();
        if (is_server() && row->error == EPIPE)
            OK(shutdown(fd, SHUT_WR));
        if (is_server())
            OK(close(fd));
        meet();
        if (is_client()) {
            check_error_shows(fd, row->error);
            OK(close(fd));
        }
    }
}

static const struct batch {
    const char *name;
    bool promoted;
    time_t timeout_s;
} batches[] = {{"cold", false, 0}, {"cold_with_timeout", false, 100}, {"promoted", true, 0}};

static const struct batch *batch;

static long receive_two(int fd)
{
    char buffer[100];
    struct iovec iov = {buffer, sizeof buffer};
    struct mmsghdr messages[2] = {{.msg_hdr = {.msg_iov = &iov, .msg_iovlen = 1}},
                                  {.msg_hdr = {.msg_iov = &iov, .msg_iovlen = 1}}};
    struct timespec timeout = {batch->timeout_s, 0};

    return recvmmsg(fd, messages, 2, 0, batch->timeout_s ? &timeout : NULL);
}

TEST_EACH(error_that_ends_a_batch_is_kept, batches)
{
    struct pair pair = row->promoted ? promoted_pair() : tcp_pair();
    struct call reader;

    batch = row;
    send_pattern(pair.client, 0, 10);
    call_block(&reader, receive_two, pair.server);
    close_with_reset(pair.client);
    CHECK_EQ(call_finish(&reader), 1);
    sleep_ms(QUIET_MS);
    check_error_shows(pair.server, ECONNRESET);
}

static long receive_whole(int fd)
{
    char buffer[100];
    return recv(fd, buffer, sizeof buffer, MSG_WAITALL);
}

TEST(error_that_ends_a_whole_read_is_kept_and_not_for_a_transfer_of_nothing)
{
    struct pair pair = promoted_pair();
    struct call reader;
    int through[2], file = OK(open("/proc/self/exe", O_RDONLY));
    off_t end = OK(lseek(file, 0, SEEK_END));

    set_option(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
    send_unread(pair.client, 0, 10);
    call_block(&reader, receive_whole, pair.server);
    close_with_reset(pair.client);
    CHECK_EQ(call_finish(&reader), 10);
    sleep_ms(QUIET_MS);
    OK(pipe(through));
    CHECK_EQ(sendfile(pair.server, file, NULL, 0), 0);
    CHECK_EQ(sendfile(pair.server, file, &end, 10), 0);
    CHECK_EQ(splice(through[0], NULL, pair.server, NULL, 0, 0), 0);
    check_error_shows(pair.server, ECONNRESET);
}
