/* A one-shot error that the library meets first is still the program's to see, once. */
#include "common.h"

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
