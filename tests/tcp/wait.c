/* poll and select, and what all the waits have in common. */
#include "common.h"

int __poll_chk(struct pollfd *entries, nfds_t count, int timeout_ms, size_t room);
int __ppoll_chk(struct pollfd *entries, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t room);

/* Each waits up to `ms` for input. */
#define TIMED(name, call)                                           \
    static int by_##name(int fd, int set, unsigned ms)              \
    {                                                               \
        struct pollfd entry = {fd, POLLIN, 0};                      \
        struct timespec time = clock_to_timespec(ms * MILLISECOND); \
        struct epoll_event event;                                   \
        fd_set readable = {0};                                      \
        FD_SET(fd, &readable);                                      \
        (void)set, (void)entry, (void)time, (void)event;            \
        return call;                                                \
    }
TIMED(poll, poll(&entry, 1, (int)ms))
TIMED(poll_chk, __poll_chk(&entry, 1, (int)ms, sizeof entry))
TIMED(ppoll, ppoll(&entry, 1, &time, NULL))
TIMED(ppoll_chk, __ppoll_chk(&entry, 1, &time, NULL, sizeof entry))
TIMED(select, select(fd + 1, &readable, NULL, NULL, &(struct timeval){0, ms * 1000}))
TIMED(pselect, pselect(fd + 1, &readable, NULL, NULL, &time, NULL))
TIMED(epoll_wait, epoll_wait(set, &event, 1, (int)ms))
TIMED(epoll_pwait, epoll_pwait(set, &event, 1, (int)ms, NULL))
TIMED(epoll_pwait2, epoll_pwait2(set, &event, 1, &time, NULL))

static const struct {
    const char *name;
    int (*wait)(int fd, int set, unsigned ms);
} timed_waits[] = {
    {"poll", by_poll},
    {"poll_chk", by_poll_chk},
    {"ppoll", by_ppoll},
    {"ppoll_chk", by_ppoll_chk},
    {"select", by_select},
    {"pselect", by_pselect},
    {"epoll_wait", by_epoll_wait},
    {"epoll_pwait", by_epoll_pwait},
    {"epoll_pwait2", by_epoll_pwait2},
};

TEST_ENDS_EACH(stream_is_awaited_by, timed_waits)
{
    int fd = ends_promoted();
    int set = epoll_with(fd, EPOLLIN);
    for (int spin = SHUNT_SPIN_DEFAULT; spin <= SHUNT_SPIN_FOREVER; spin++) {
        shunt_set_spin(spin);
        uint64_t began = clock_now();
        CHECK_EQ(row->wait(fd, set, 10), 0);
        CHECK_GE(clock_now() - began, 10 * MILLISECOND);
    }
    shunt_set_spin(SHUNT_SPIN_DEFAULT);
    uint64_t before = info_of(fd).received.fast_bytes;
    for (int round = 0; round < 10; round++) {
        meet();
        send_pattern(fd, 0, 10);
        await_unread(fd, 10);
        CHECK_EQ(row->wait(fd, set, 0), 1);
        recv_pattern(fd, 0, 10);
        CHECK_EQ(row->wait(fd, set, 0), 0);
    }
    CHECK_FAST_RECEIVED(fd, before + 10);
    meet();
}

TEST(poll_for_nothing_waits_its_full_time)
{
    struct pair pair = promoted_pair();
    send_unread(pair.client, 0, 10);
    uint64_t began = clock_now();
    CHECK_EQ(poll_one(pair.server, 0, 100), 0);
    CHECK_GE(clock_now() - began, 100 * MILLISECOND);
}

TEST(poll_mixes_sockets_with_other_descriptors)
{
    struct pair pair = promoted_pair();
    int ends[2];
    OK(pipe(ends));
    send_unread(pair.client, 0, 10);
    struct pollfd entries[] = {
        {pair.server, POLLIN | POLLOUT, 0},
        {pair.client, POLLIN, POLLIN},
        {-1, POLLIN, POLLIN},
        {ends[0], POLLIN, POLLIN},
        {ends[1], POLLOUT, 0},
        {999, POLLIN, 0},
        {pair.server, POLLRDNORM | POLLWRNORM | POLLPRI, 0},
    };
    const int expected[] = {POLLIN | POLLOUT, 0, 0, 0, POLLOUT, POLLNVAL, POLLRDNORM | POLLWRNORM};
    CHECK_EQ(poll(entries, COUNT_OF(entries), 0), 4);
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        CHECK_EQ(entries[i].revents, expected[i]);
}

TEST(select_mixes_sockets_with_other_descriptors)
{
    struct pair pair = promoted_pair();
    int ends[2];
    OK(pipe(ends));
    send_unread(pair.client, 0, 10);
    fd_set in = {0};
    FD_SET(pair.server, &in);
    FD_SET(pair.client, &in);
    FD_SET(ends[0], &in);
    FD_SET(ends[1], &in);
    fd_set out = in, urgent = in, asked = in;
    struct timeval left = {10, 0};
    CHECK_EQ(select(FD_SETSIZE, &in, &out, &urgent, &left), 4);
    CHECK(FD_ISSET(pair.server, &in) && !FD_ISSET(pair.client, &in) && !FD_ISSET(ends[0], &in));
    CHECK(FD_ISSET(pair.server, &out) && FD_ISSET(pair.client, &out) && FD_ISSET(ends[1], &out));
    CHECK(!FD_ISSET(pair.server, &urgent));
    CHECK_GE(left.tv_sec, 5);

    in = asked;
    CHECK_ERRNO(select(FD_SETSIZE, &in, NULL, NULL, &(struct timeval){-1, 0}), EINVAL);
    OK(close(ends[0]));
    CHECK_ERRNO(select(FD_SETSIZE, &in, NULL, NULL, NULL), EBADF);

    FD_ZERO(&in);
    FD_SET(pair.client, &in);
    left = (struct timeval){0, 5000};
    CHECK_EQ(select(pair.client + 1, &in, NULL, NULL, &left), 0);
    CHECK(!FD_ISSET(pair.client, &in) && left.tv_usec == 0);
}

static const struct {
    const char *name;
    int count;
} counts[] = {{"exact", 3001}, {"rounded_up", 3008}, {"the_limit", 1 << 20}};

TEST_EACH(select_sees_a_high_descriptor_with_a_count_that_is, counts)
{
    struct pair pair = promoted_pair();
    int ends[2];
    uint64_t words[2][4096 / 64] = {{0}};
    limit(RLIMIT_NOFILE, 4096);
    OK(pipe(ends));
    OK(dup2(ends[1], 3000));
    memset(words[1], 0xff, sizeof words[1]); /* beyond the kernel's table, so never looked at */
    words[0][0] = UINT64_C(1) << pair.server;
    words[0][3000 / 64] = UINT64_C(1) << 3000 % 64;
    CHECK_EQ(select(row->count, NULL, (fd_set *)words, NULL, NULL), 2);
}

static int pipe_ends[2];

static long poll_with_pipe(int fd)
{
    struct pollfd entries[] = {{fd, POLLIN, 0}, {pipe_ends[0], POLLIN, 0}};
    shunt_set_spin(SHUNT_SPIN_FOREVER);
    CHECK_EQ(poll(entries, 2, -1), 1);
    return entries[1].revents;
}

static long epoll_with_pipe(int fd)
{
    int set = epoll_with(fd, EPOLLIN);
    OK(epoll_change(set, EPOLL_CTL_ADD, pipe_ends[0], EPOLLIN));
    shunt_set_spin(SHUNT_SPIN_FOREVER);
    return epoll_one(set, -1);
}

static const struct waiter mixed_waits[] = {{"poll", poll_with_pipe}, {"epoll", epoll_with_pipe}};

TEST_EACH(a_pipe_is_noticed_during_an_endless_spin_in, mixed_waits)
{
    struct pair pair = promoted_pair();
    struct call waiter;
    OK(pipe(pipe_ends));
    call_start(&waiter, row->wait, pair.server);
    sleep_ms(5);
    CHECK_EQ(write(pipe_ends[1], "x", 1), 1);
    CHECK_EQ(call_finish(&waiter), POLLIN);
}

/* Replies come just before, at and just after the moment when the waiter turns to sleep. */
static void ping_pong_around_the_spin_limit(long (*wait)(int fd), uint64_t rounds)
{
    const unsigned spin_us = 10;
    int fd = ends_promoted();
    int set = epoll_with(fd, wait == wait_in_epoll ? EPOLLIN | EPOLLET : 0);
    unsigned seed = is_client();
    shunt_set_spin((int)spin_us);
    for (uint64_t round = 0; round < rounds; round++) {
        pause_busily((uint64_t)rand_r(&seed) % (MICROSECOND * 2 * spin_us));
        if (round || is_client())
            send_pattern(fd, 0, 1);
        CHECK_EQ(wait == wait_in_epoll ? epoll_one(set, PATIENCE_MS) : wait(fd), 1);
        if (wait != wait_in_recv && wait != wait_in_read)
            recv_pattern(fd, 0, 1);
    }
    if (is_server())
        send_pattern(fd, 0, 1);
    meet();
    ends_prove_fast(fd);
}

TEST_ENDS_EACH(stream_never_hangs_in, waiters)
{
    ping_pong_around_the_spin_limit(row->wait, 1500);
}

TEST_ENDS(long_epoll_never_hangs)
{
    ping_pong_around_the_spin_limit(wait_in_epoll, 1000000);
}
