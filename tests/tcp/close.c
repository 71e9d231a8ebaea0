/* The ways that a connection ends. */
#include "common.h"

#include <sys/mman.h>

TEST_ENDS(close_delivers_to_a_slow_reader)
{
    int fd = ends_promoted();
    if (is_client()) {
        send_pattern(fd, 0, 1 << 20);
        OK(close(fd));
        return;
    }
    for (int piece = 0; piece < 16; piece++) {
        sleep_ms(3);
        recv_pattern(fd, (uint64_t)piece << 16, 1 << 16);
    }
    recv_end_of_stream(fd);
}

/* Returns a promoted connection on which the client has sent UNREAD bytes. */
static int client_has_sent(void)
{
    int fd = ends_promoted();
    if (is_client())
        send_unread(fd, 0, UNREAD);
    else
        await_unread(fd, UNREAD);
    meet();
    return fd;
}

static void await_event(int fd, int event)
{
    WAIT_UNTIL(poll_one(fd, event, 0) & event);
}

/* Each releases the socket, and may leave `file` in its place. */
#define RELEASE(name, call)                                  \
    static void by_##name(int fd, [[maybe_unused]] int file) \
    {                                                        \
        OK(call);                                            \
    }
RELEASE(close, close(fd))
RELEASE(fclose, fclose(fdopen(fd, "r")))
RELEASE(dup2, dup2(file, fd))
RELEASE(dup3, dup3(file, fd, O_CLOEXEC))
RELEASE(close_range, close_range((unsigned)fd, (unsigned)fd, 0))
RELEASE(closefrom, (closefrom(fd), 0))
RELEASE(syscall_close, syscall(SYS_close, fd))
RELEASE(syscall_dup3, syscall(SYS_dup3, file, fd, 0))
RELEASE(syscall_close_range, syscall(SYS_close_range, fd, ~0U, 0))

static const struct {
    const char *name;
    void (*release)(int fd, int file);
} releases[] = {
    {"close", by_close},
    {"fclose", by_fclose},
    {"dup2", by_dup2},
    {"dup3", by_dup3},
    {"close_range", by_close_range},
    {"closefrom", by_closefrom},
    {"syscall_close", by_syscall_close},
    {"syscall_dup3", by_syscall_dup3},
    {"syscall_close_range", by_syscall_close_range},
};

TEST_ENDS_EACH(close_frees_the_number_for_a_file, releases)
{
    int file = OK(memfd_create("file", 0));
    int fd = client_has_sent();
    if (is_client()) {
        row->release(fd, file);
        if (fcntl(fd, F_GETFD) < 0)
            WAIT_UNTIL(OK(memfd_create("reuse", 0)) == fd);
        char text[8] = "";
        CHECK_EQ(write(fd, "a file", 6), 6);
        CHECK_EQ(lseek(fd, 2, SEEK_SET), 2);
        CHECK_EQ(read(fd, text, 7), 4);
        CHECK_STR(text, "file");
    }
    meet();
    if (is_server()) {
        recv_pattern(fd, 0, UNREAD);
        recv_end_of_stream(fd);
    }
    meet();
}

TEST_ENDS(close_of_one_copy_keeps_the_connection)
{
    int fd = ends_loaded();
    int copy = OK(dup(fd));
    OK(close(fd));
    recv_pattern(copy, 0, UNREAD);
    ends_prove_fast(copy);
}

static void by_linger(int fd)
{
    close_with_reset(fd);
}

static void by_unread_input(int fd)
{
    await_unread(fd, 10);
    OK(close(fd));
}

static void by_disconnecting(int fd)
{
    OK(connect(fd, &(struct sockaddr){AF_UNSPEC, ""}, sizeof(struct sockaddr)));
}

static const struct {
    const char *name;
    void (*reset)(int fd);
} resets[] = {
    {"linger", by_linger}, {"unread_input", by_unread_input}, {"disconnect", by_disconnecting}};

TEST_ENDS_EACH(close_resets_by, resets)
{
    int fd = client_has_sent();
    if (is_server() && row->reset == by_unread_input)
        send_unread(fd, 0, 10);
    meet();
    if (is_client())
        row->reset(fd);
    meet();
    if (is_client())
        return;
    await_event(fd, POLLERR);
    CHECK_EQ(poll_one(fd, 0, 0), POLLERR | POLLHUP);
    CHECK_EQ(poll_one(fd, POLLIN | POLLOUT, 0), POLLIN | POLLOUT | POLLERR | POLLHUP);
    recv_pattern(fd, 0, UNREAD);
    CHECK_ERRNO(wait_in_recv(fd), ECONNRESET);
    recv_end_of_stream(fd);
    CHECK_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
}

static long by_so_error(int fd)
{
    errno = get_option(fd, SOL_SOCKET, SO_ERROR);
    return -1;
}

static long by_send(int fd)
{
    return send(fd, "x", 1, 0);
}

static const struct waiter error_takers[] = {
    {"recv", wait_in_recv}, {"send", by_send}, {"so_error", by_so_error}};

/* The pause lets a write-back meet the error first. */
TEST_ENDS_EACH(close_reset_is_reported_once_by, error_takers)
{
    int fd = client_has_sent();
    if (is_server())
        close_with_reset(fd);
    meet();
    if (is_server())
        return;
    sleep_ms(QUIET_MS);
    await_event(fd, POLLERR);
    CHECK_ERRNO(row->wait(fd), ECONNRESET);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
    CHECK_EQ(poll_one(fd, 0, 0), POLLHUP);
    recv_end_of_stream(fd);
}

TEST_ENDS(close_reset_after_a_half_close_reads_as_the_end)
{
    int fd = client_has_sent();
    if (is_client())
        OK(shutdown(fd, SHUT_WR));
    else
        await_event(fd, POLLRDHUP);
    meet();
    if (is_client()) {
        close_with_reset(fd);
        return;
    }
    await_event(fd, POLLERR);
    recv_pattern(fd, 0, UNREAD);
    recv_end_of_stream(fd);
}

TEST_ENDS(close_makes_the_peers_second_send_fail)
{
    int fd = ends_promoted();
    if (is_client()) {
        OK(close(fd));
        return;
    }
    on_signal(SIGPIPE, count_signal, 0);
    await_event(fd, POLLRDHUP);
    CHECK_EQ(write(fd, "x", 1), 1);
    await_event(fd, POLLHUP);
    CHECK_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    CHECK_EQ(signals_seen, 0);
    CHECK_ERRNO(write(fd, "x", 1), EPIPE);
    CHECK_EQ(signals_seen, 1);
}

TEST_ENDS(close_of_one_direction_leaves_the_other)
{
    int fd = ends_loaded();
    if (is_client()) {
        OK(shutdown(fd, SHUT_WR));
        CHECK_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
        recv_pattern(fd, 0, 1 << 20);
    } else {
        recv_pattern(fd, 0, UNREAD);
        recv_end_of_stream(fd);
        send_pattern(fd, UNREAD, (1 << 20) - UNREAD);
        OK(shutdown(fd, SHUT_WR));
    }
    recv_end_of_stream(fd);
}

TEST_ENDS(close_of_the_read_side_keeps_what_had_arrived)
{
    int fd = client_has_sent();
    if (is_server()) {
        OK(shutdown(fd, SHUT_RD));
        recv_pattern(fd, 0, UNREAD);
        recv_end_of_stream(fd);
    }
    (is_server() ? send_pattern : recv_pattern)(fd, 0, 10);
    meet();
}

TEST_ENDS(close_shows_as_rdhup_and_then_hup)
{
    const int wanted = POLLIN | POLLRDHUP;
    int fd = client_has_sent();
    if (is_client()) {
        OK(shutdown(fd, SHUT_WR));
    } else {
        int set = epoll_with(fd, wanted);
        await_event(fd, POLLRDHUP);
        CHECK_EQ(poll_one(fd, wanted, 0), wanted);
        CHECK_EQ(epoll_one(set, 0), wanted);
        OK(shutdown(fd, SHUT_WR));
        CHECK_EQ(poll_one(fd, wanted, 0), wanted | POLLHUP);
        CHECK_EQ(epoll_one(set, 0), wanted | POLLHUP);
        recv_pattern(fd, 0, UNREAD);
    }
    recv_end_of_stream(fd);
}

TEST_ENDS_EACH(close_by_shutdown_wakes_its_own, waiters)
{
    int fd = ends_promoted();
    if (is_server()) {
        struct call reader;
        call_block(&reader, row->wait, fd);
        OK(shutdown(fd, SHUT_RDWR));
        CHECK_EQ(call_finish(&reader), row->wait != wait_in_recv && row->wait != wait_in_read);
    }
    meet();
}

TEST_ENDS(close_on_another_thread_leaves_recv_waiting)
{
    int fd = ends_promoted();
    struct call reader;
    if (is_server()) {
        call_block(&reader, wait_in_recv, fd);
        OK(close(fd));
        sleep_ms(QUIET_MS);
        CHECK(!call_done(&reader));
    }
    meet();
    if (is_server()) {
        CHECK_EQ(call_finish(&reader), 1);
    } else {
        send_pattern(fd, 0, 1);
        recv_end_of_stream(fd);
    }
}

static const struct {
    const char *name;
    int linger_s;
} lingers[] = {{"no_linger", 0}, {"linger", 1}};

/* The reader starts only after close has returned, so close cannot have waited for it. */
TEST_ENDS_EACH(close_returns_with_data_unsent, lingers)
{
    int fd = ends_promoted();
    size_t sent = 0;
    if (is_client()) {
        struct linger linger = {row->linger_s != 0, row->linger_s};
        OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger));
        sent = send_until_full(fd, 0);
        uint64_t began = clock_now();
        OK(close(fd));
        CHECK_GE(clock_now() - began, (uint64_t)row->linger_s * 900 * MILLISECOND);
    }
    sent = (size_t)trade((long)sent);
    if (is_server()) {
        recv_pattern(fd, 0, sent);
        recv_end_of_stream(fd);
    }
}
