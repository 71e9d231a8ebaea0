/* Accepted bytes arrive however their sender ends. */
#include "common.h"

static void by_exit(void)
{
    exit(0);
}

static void by_raw_exit(void)
{
    _exit(0);
}

static void by_kill(void)
{
    expect_status(128 + SIGKILL);
    raise(SIGKILL);
}

static void by_term(void)
{
    expect_status(128 + SIGTERM);
    raise(SIGTERM);
}

static void by_last_thread(void)
{
    pthread_exit(NULL);
}

static void by_exec(void)
{
    OK(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC));
    OK(execl("/bin/true", "true", NULL));
}

static const struct {
    const char *name;
    void (*end)(void);
} endings[] = {{"exit", by_exit}, {"_exit", by_raw_exit},           {"kill", by_kill},
               {"term", by_term}, {"pthread_exit", by_last_thread}, {"exec", by_exec}};

static void deliver_through(void (*end)(void), bool fill)
{
    int fd = ends_promoted();
    if (is_client()) {
        send_unread(fd, 0, UNREAD);
        trade(UNREAD + (fill ? (long)send_until_full(fd, UNREAD) : 0));
        end();
    }
    size_t sent = (size_t)trade(0);
    await_other_gone();
    recv_pattern(fd, 0, sent);
    recv_end_of_stream(fd);
}

TEST_ENDS_EACH(exit_delivers_a_few_bytes, endings)
{
    deliver_through(row->end, false);
}

TEST_ENDS_EACH(exit_delivers_a_full_buffer, endings)
{
    deliver_through(row->end, true);
}

TEST_ENDS_EACH(exit_by_kill_wakes, waiters)
{
    int fd = ends_promoted();
    struct call reader;
    if (is_server())
        call_block(&reader, row->wait, fd);
    meet();
    if (is_client())
        by_kill();
    OK(call_finish(&reader));
    recv_end_of_stream(fd);
}

TEST_ENDS_EACH(exit_leaves_its_last_bytes_visible_to, waiters)
{
    int fd = ends_promoted();
    if (is_client()) {
        send_unread(fd, 0, UNREAD);
        by_kill();
    }
    await_other_gone();
    CHECK_EQ(row->wait(fd), 1);
    int taken = row->wait == wait_in_recv || row->wait == wait_in_read;
    await_unread(fd, UNREAD - taken);
    recv_pattern(fd, (uint64_t)taken, UNREAD - (size_t)taken);
    recv_end_of_stream(fd);
}

TEST_ENDS_EACH(exit_with_unread_input_resets, endings)
{
    int fd = ends_promoted();
    if (is_server())
        send_unread(fd, 0, 10);
    else
        await_unread(fd, 10);
    meet();
    if (is_client())
        row->end();
    CHECK_ERRNO(wait_in_recv(fd), ECONNRESET);
    recv_end_of_stream(fd);
}

TEST_ENDS(exit_of_the_reader_stops_its_sender)
{
    int fd = ends_promoted();
    if (is_client())
        by_kill();
    await_other_gone();
    WAIT_UNTIL(send(fd, "x", 1, MSG_NOSIGNAL) < 0);
    CHECK_ERRNO(send(fd, "x", 1, MSG_NOSIGNAL), EPIPE);
}

static int farewell_fd = -1;

static void send_at_exit(void)
{
    send_pattern(farewell_fd, 10, 10);
}

__attribute__((destructor)) static void send_in_destructor(void)
{
    if (farewell_fd >= 0)
        send_pattern(farewell_fd, 20, 10);
}

TEST_ENDS(exit_handlers_can_still_send)
{
    if (is_client())
        atexit(send_at_exit); /* before the first socket, so it runs after any of the library's */
    int fd = ends_promoted();
    if (is_client()) {
        farewell_fd = fd;
        send_unread(fd, 0, 10);
        return;
    }
    await_other_gone();
    recv_pattern(fd, 0, 30);
    recv_end_of_stream(fd);
}

static long chatter(int fd)
{
    while (send(fd, "x", 1, MSG_NOSIGNAL) == 1 && wait_in_recv(fd) == 1)
        continue;
    return 0;
}

static void exit_among_busy_threads(unsigned rounds)
{
    for (unsigned round = 0; round < rounds; round++) {
        IN_CHILD (child) {
            struct pair pair = promoted_pair();
            struct call calls[8];
            for (size_t i = 0; i < COUNT_OF(calls); i++)
                call_start(&calls[i], chatter, i % 2 ? pair.client : pair.server);
            usleep(round * 37 % 500);
            exit(7);
        }
        CHECK_EQ(reap(child), 7);
    }
}

TEST(threads_inside_calls_do_not_hold_up_exit)
{
    exit_among_busy_threads(10);
}

TEST(long_threads_inside_calls_do_not_hold_up_exit)
{
    exit_among_busy_threads(1000);
}

static const struct {
    const char *name;
    int option, value;
} shadowed[] = {{"nagle", TCP_NODELAY, 0}, {"nodelay", TCP_NODELAY, 1}, {"cork", TCP_CORK, 1}};

TEST_EACH(killed_child_leaves_the_programs_own_options, shadowed)
{
    struct pair pair = tcp_pair();
    IN_CHILD (child) {
        promote_pair(pair.client, pair.server);
        set_option(pair.client, IPPROTO_TCP, row->option, row->value);
        raise(SIGKILL);
    }
    CHECK_EQ(reap(child), 128 + SIGKILL);
    CHECK_EQ(get_option(pair.client, IPPROTO_TCP, row->option), row->value);
    CHECK_EQ(get_option(pair.server, IPPROTO_TCP, row->option), 0);
}
