/* The results of ordinary calls on an open connection. */
#include "common.h"

static const struct transfer {
    const char *name;
    size_t total, send_size, recv_size;
} transfers[] = {
    {"bytes", 20000, 1, 1},
    {"odd_sizes", 4 << 20, 512, 1047},
    {"large_writes", 16 << 20, 1 << 20, 65536},
    {"large_reads", 8 << 20, 5000, 1 << 20},
};

TEST_ENDS_EACH(stream_arrives_intact, transfers)
{
    static char buffer[1 << 20];
    int fd = ends_promoted();
    for (size_t done = 0, size; done < row->total; done += size) {
        size = min_u64(is_client() ? row->send_size : row->recv_size, row->total - done);
        if (is_client()) {
            pattern_fill(buffer, done, size);
            CHECK_EQ(write(fd, buffer, size), size);
        } else {
            CHECK_GE(size = (size_t)read(fd, buffer, size), 1);
            pattern_check(buffer, done, size);
        }
    }
    meet();
    ends_prove_fast(fd);
}

static long send_4_mib(int fd)
{
    send_pattern(fd, 0, 4 << 20);
    return 0;
}

TEST_ENDS(stream_flows_both_ways_at_once)
{
    int fd = ends_promoted();
    struct call sender;
    call_start(&sender, send_4_mib, fd);
    recv_pattern(fd, 0, 4 << 20);
    call_finish(&sender);
    meet();
    ends_prove_fast(fd);
}

TEST_ENDS(stream_stays_in_order_while_it_is_promoted)
{
    int fd = ends_connect();
    for (uint64_t offset = 0; offset < 400000; offset += 100) {
        if (offset == (is_client() ? 10000 : 5000))
            shunt_promote(fd, 0);
        (is_client() ? send_pattern : recv_pattern)(fd, offset, 100);
    }
    ends_promote(fd);
    ends_prove_fast(fd);
}

TEST_ENDS(stream_resumes_after_a_full_buffer)
{
    int fd = ends_promoted();
    uint64_t offset = 0;
    for (int round = 0; round < 2; round++) {
        size_t sent = is_client() ? send_until_full(fd, offset) : 0;
        sent += (size_t)trade((long)sent);
        if (is_client())
            CHECK_EQ(poll_one(fd, POLLOUT, PATIENCE_MS), POLLOUT);
        else
            recv_pattern(fd, offset, sent);
        offset += sent;
        meet();
    }
    ends_prove_fast(fd);
}

TEST_ENDS(stream_counts_its_unread_bytes)
{
    int fd = ends_promoted();
    CHECK_EQ(unread_bytes(fd), 0);
    meet();
    send_unread(fd, 0, 2000);
    await_unread(fd, 2000);
    recv_pattern(fd, 0, 1024);
    CHECK_EQ(unread_bytes(fd), 976);
    sleep_ms(QUIET_MS);
    CHECK_EQ(unread_bytes(fd), 976);
    meet();
    send_pattern(fd, 2000, 24);
    await_unread(fd, 1000);
    recv_pattern(fd, 1024, 1000);
    CHECK_EQ(unread_bytes(fd), 0);
    meet();
}

/* The first half has been written back by the time that the second is sent. */
static int two_sources(void)
{
    int fd = ends_promoted();
    send_unread(fd, 0, 500);
    sleep_ms(QUIET_MS);
    send_pattern(fd, 500, 500);
    await_unread(fd, 1000);
    meet();
    return fd;
}

TEST_ENDS(stream_read_takes_all_that_has_arrived)
{
    int fd = two_sources();
    char buffer[2000];
    CHECK_EQ(read(fd, buffer, sizeof buffer), 1000);
    pattern_check(buffer, 0, 1000);
    CHECK_ERRNO(recv(fd, buffer, 1, MSG_DONTWAIT), EAGAIN);
    meet();
}

TEST_ENDS(stream_peek_consumes_nothing)
{
    int fd = two_sources();
    for (size_t size = 250; size <= 1250; size += 250) {
        char buffer[1250] = {0};
        CHECK_EQ(recv(fd, buffer, size, MSG_PEEK), min_u64(size, 1000));
        pattern_check(buffer, 0, min_u64(size, 1000));
    }
    recv_pattern(fd, 0, 1000);
    meet();
}

static const struct {
    const char *name;
    int flags;
} whole_reads[] = {{"read", MSG_WAITALL}, {"peek", MSG_WAITALL | MSG_PEEK}};

TEST_ENDS_EACH(stream_waitall_waits_for_all_or_the_end, whole_reads)
{
    int fd = ends_promoted();
    char buffer[400];
    if (is_client())
        send_unread(fd, 0, 100);
    meet();
    if (is_client()) {
        for (uint64_t offset = 100; offset < 400; offset += 100) {
            sleep_ms(5);
            send_pattern(fd, offset, 100);
        }
        OK(close(fd));
        return;
    }
    CHECK_EQ(recv(fd, buffer, 300, row->flags), 300);
    pattern_check(buffer, 0, 300);
    if (row->flags & MSG_PEEK)
        recv_pattern(fd, 0, 300);
    CHECK_EQ(recv(fd, buffer, 400, row->flags), 100);
    pattern_check(buffer, 300, 100);
}

TEST_ENDS(stream_receive_timeout_expires)
{
    int fd = ends_promoted();
    char buffer[20];
    set_timeout(fd, SO_RCVTIMEO, 40);
    uint64_t began = clock_now();
    CHECK_ERRNO(wait_in_recv(fd), EAGAIN);
    CHECK_GE(clock_now() - began, 30 * MILLISECOND);
    meet();
    send_pattern(fd, 0, 10);
    await_unread(fd, 10);
    CHECK_EQ(recv(fd, buffer, sizeof buffer, MSG_WAITALL), 10);
    meet();
}

TEST_ENDS(stream_send_timeout_gives_the_count_so_far)
{
    static char buffer[16 << 20];
    int fd = ends_promoted();
    long sent = 0;
    if (is_client()) {
        pattern_fill(buffer, 0, sizeof buffer);
        set_timeout(fd, SO_SNDTIMEO, 30);
        sent = OK(write(fd, buffer, sizeof buffer));
        CHECK_LE(sent, sizeof buffer - 1);
        OK(close(fd));
    }
    sent = trade(sent);
    if (is_server()) {
        recv_pattern(fd, 0, (size_t)sent);
        recv_end_of_stream(fd);
    }
}

TEST_ENDS(stream_urgent_byte_keeps_its_place)
{
    int fd = ends_loaded();
    char buffer[2 * UNREAD];
    if (is_client()) {
        CHECK_EQ(send(fd, "!", 1, MSG_OOB), 1);
        send_pattern(fd, UNREAD, 10);
    }
    meet();
    if (is_server()) {
        CHECK_EQ(poll_one(fd, POLLPRI, PATIENCE_MS), POLLPRI);
        CHECK_EQ(sockatmark(fd), 0);
        CHECK_EQ(read(fd, buffer, sizeof buffer), UNREAD);
        CHECK_EQ(sockatmark(fd), 1);
        CHECK_EQ(recv(fd, buffer, 1, MSG_OOB), 1);
        CHECK_EQ(buffer[0], '!');
        recv_pattern(fd, UNREAD, 10);
    }
    meet();
}

TEST_ENDS(stream_low_water_mark_holds_readiness_back)
{
    int fd = ends_loaded();
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, UNREAD + 10);
    CHECK_EQ(poll_one(fd, POLLIN, QUIET_MS), 0);
    meet();
    send_pattern(fd, UNREAD, 10);
    CHECK_EQ(poll_one(fd, POLLIN, PATIENCE_MS), POLLIN);
    recv_pattern(fd, 0, UNREAD + 10);
    meet();
}

TEST_ENDS(stream_cork_is_released_by_option_or_by_time)
{
    int fd = ends_promoted();
    set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_CORK), 1);
    send_pattern(fd, 0, 10);
    set_option(fd, IPPROTO_TCP, TCP_CORK, 0);
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_CORK), 0);
    recv_pattern(fd, 0, 10);
    ends_prove_fast(fd);
    set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
    check_echo(fd, 10, 10);
}

TEST_ENDS(stream_options_read_back_as_set)
{
    int fd = ends_promoted();
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_NODELAY), 0);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 5);
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_NODELAY), 1);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 0);
    CHECK_EQ(get_option(fd, IPPROTO_TCP, TCP_NODELAY), 0);
    CHECK_ERRNO(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, "", 1), EINVAL);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
    struct tcp_info info;
    OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    CHECK_EQ(info.tcpi_state, TCP_ESTABLISHED);
    CHECK(get_option(fd, IPPROTO_TCP, TCP_CONGESTION) != 0);
    ends_prove_fast(fd);
}

static const struct {
    const char *name;
    int level, option, value;
} tight_limits[] = {
    {"send_buffer", SOL_SOCKET, SO_SNDBUF, 8192},
    {"unsent_limit", IPPROTO_TCP, TCP_NOTSENT_LOWAT, 4096},
    {"receive_buffer", SOL_SOCKET, SO_RCVBUF, 65536},
};

TEST_ENDS_EACH(stream_loses_nothing_to_a_limit_set_late, tight_limits)
{
    int fd = ends_loaded();
    set_option(fd, row->level, row->option, row->value);
    recv_pattern(fd, 0, is_client() ? UNREAD : 0);
    size_t sent = is_client() ? send_until_full(fd, UNREAD) : 0;
    if (is_client())
        OK(close(fd));
    sent = (size_t)trade((long)sent);
    if (is_server()) {
        recv_pattern(fd, 0, UNREAD + sent);
        recv_end_of_stream(fd);
    }
}

static void by_fcntl(int fd)
{
    set_nonblocking(fd, true);
}

static void by_fcntl64(int fd)
{
    OK(fcntl64(fd, F_SETFL, O_NONBLOCK));
}

static void by_ioctl(int fd)
{
    OK(ioctl(fd, FIONBIO, &(int){1}));
}

static void on_a_copy(int fd)
{
    int copy = OK(dup(fd));
    set_nonblocking(copy, true);
    OK(close(copy));
}

static void in_a_child(int fd)
{
    IN_CHILD (child)
        set_nonblocking(fd, true);
    CHECK_EQ(reap(child), 0);
}

static const struct {
    const char *name;
    void (*set)(int fd);
} nonblockers[] = {{"fcntl", by_fcntl},
                   {"fcntl64", by_fcntl64},
                   {"ioctl", by_ioctl},
                   {"copy", on_a_copy},
                   {"child", in_a_child}};

TEST_EACH(nonblocking_mode_is_set_by, nonblockers)
{
    struct pair pair = promoted_pair();
    shunt_set_spin(SHUNT_SPIN_FOREVER);
    row->set(pair.server);
    CHECK_ERRNO(wait_in_recv(pair.server), EAGAIN);
    CHECK_ERRNO(wait_in_read(pair.server), EAGAIN);
    set_nonblocking(pair.server, false);
    struct call reader;
    call_block(&reader, wait_in_recv, pair.server);
    send_pattern(pair.client, 0, 1);
    CHECK_EQ(call_finish(&reader), 1);
}

TEST(async_socket_raises_sigio)
{
    struct pair pair = promoted_pair();
    on_signal(SIGIO, count_signal, SA_RESTART);
    OK(fcntl(pair.server, F_SETOWN, getpid()));
    OK(fcntl(pair.server, F_SETFL, O_ASYNC));
    for (int round = 0; round < 3; round++) {
        signals_seen = 0;
        send_pattern(pair.client, 0, 1);
        WAIT_UNTIL(signals_seen);
        recv_pattern(pair.server, 0, 1);
    }
}

TEST_ENDS(bytes_are_readable_once_send_returns)
{
    int fd = ends_promoted();
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    for (uint64_t offset = 0; offset < 500; offset++) {
        send_pattern(fd, offset, 1);
        meet();
        CHECK_EQ(poll_one(fd, POLLIN, 0), POLLIN);
        recv_pattern(fd, offset, 1);
        meet();
    }
    ends_prove_fast(fd);
}
