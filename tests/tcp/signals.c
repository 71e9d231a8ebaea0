#include "common.h"

#include <setjmp.h>
#include <sys/signalfd.h>

static const struct interruption {
    const char *name;
    long (*wait)(int fd);
    int flags;
    bool timeout, restarts;
} interruptions[] = {
    {"recv", wait_in_recv, 0, false, false},
    {"recv_restart", wait_in_recv, SA_RESTART, false, true},
    {"recv_restart_timeout", wait_in_recv, SA_RESTART, true, false},
    {"read_restart", wait_in_read, SA_RESTART, false, true},
    {"accept", wait_in_accept, 0, false, false},
    {"accept_restart", wait_in_accept, SA_RESTART, false, true},
    {"poll", wait_in_poll, SA_RESTART, false, false},
    {"select", wait_in_select, SA_RESTART, false, false},
    {"epoll", wait_in_epoll, SA_RESTART, false, false},
};

static long (*inner_wait)(int fd);

static long wait_spinning(int fd)
{
    shunt_set_spin(SHUNT_SPIN_FOREVER);
    return inner_wait(fd);
}

/* A spinning thread shows that it is inside its call by the CPU time that it has used. */
static bool is_waiting(const struct call *call, bool spin)
{
    clockid_t clock;
    struct timespec used;
    CHECK_EQ(pthread_getcpuclockid(call->thread, &clock), 0);
    OK(clock_gettime(clock, &used));
    return is_asleep(call->tid) || (spin && clock_from_timespec(used) > 3 * MILLISECOND);
}

static void start_waiting(struct call *call, long (*wait)(int fd), int fd, bool spin)
{
    inner_wait = wait;
    call_start(call, spin ? wait_spinning : wait, fd);
    WAIT_UNTIL(is_waiting(call, spin));
    sleep_ms(2);
    WAIT_UNTIL(is_waiting(call, spin));
}

static void interrupt(const struct interruption *row, bool spin)
{
    struct pair pair = promoted_pair();
    int fd = row->wait == wait_in_accept ? tcp_listen("127.0.0.1", 0) : pair.server;
    struct call call;
    on_signal(SIGUSR1, count_signal, row->flags);
    if (row->timeout)
        set_timeout(fd, SO_RCVTIMEO, 4 * PATIENCE_MS);
    start_waiting(&call, row->wait, fd, spin);
    pthread_kill(call.thread, SIGUSR1);
    WAIT_UNTIL(signals_seen);
    if (row->restarts) {
        sleep_ms(10);
        CHECK(!call_done(&call));
        send_pattern(fd == pair.server ? pair.client : tcp_connect("127.0.0.1", port_of(fd)), 0, 1);
        CHECK_EQ(call_finish(&call), 1);
    } else {
        CHECK_ERRNO(call_finish(&call), EINTR);
    }
    prove_fast(pair.client, pair.server);
}

TEST_EACH(signal_interrupts_a_sleeping, interruptions)
{
    interrupt(row, false);
}

TEST_EACH(signal_interrupts_a_spinning, interruptions)
{
    interrupt(row, true);
}

static long send_too_much(int fd)
{
    static char buffer[16 << 20];
    pattern_fill(buffer, 0, sizeof buffer);
    return write(fd, buffer, sizeof buffer);
}

TEST(signal_makes_a_large_send_return_its_count)
{
    struct pair pair = promoted_pair();
    struct call sender;
    on_signal(SIGUSR1, count_signal, SA_RESTART);
    call_block(&sender, send_too_much, pair.client);
    pthread_kill(sender.thread, SIGUSR1);
    long sent = call_finish(&sender);
    CHECK(sent > 0 && sent < 16 << 20);
    OK(close(pair.client));
    recv_pattern(pair.server, 0, (size_t)sent);
    recv_end_of_stream(pair.server);
}

TEST(signal_leaves_alone_a_send_that_fits_the_buffer)
{
    static char buffer[1 << 20];
    on_signal(SIGALRM, count_signal, 0);
    for (size_t size = 100000; size <= sizeof buffer; size *= 3) {
        struct pair pair = promoted_pair();
        send_unread(pair.client, 0, 10);
        ualarm(100, 100);
        CHECK_EQ(write(pair.client, buffer, size), size);
        ualarm(0, 0);
    }
}

static const sigset_t admit_all;

static long masked_ppoll(int fd)
{
    return ppoll(&(struct pollfd){fd, POLLIN, 0}, 1, NULL, &admit_all);
}

static long masked_pselect(int fd)
{
    fd_set readable = {0};
    FD_SET(fd, &readable);
    return pselect(fd + 1, &readable, NULL, NULL, NULL, &admit_all);
}

static long masked_epoll(int fd)
{
    return epoll_pwait(epoll_with(fd, EPOLLIN), &(struct epoll_event){0}, 1, -1, &admit_all);
}

static const struct waiter masked_waits[] = {
    {"ppoll", masked_ppoll}, {"pselect", masked_pselect}, {"epoll_pwait", masked_epoll}};

static sigset_t block_signal(int number)
{
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, number);
    OK(sigprocmask(SIG_BLOCK, &mask, NULL));
    return mask;
}

TEST_EACH(signal_that_is_pending_interrupts, masked_waits)
{
    struct pair pair = promoted_pair();
    on_signal(SIGUSR1, count_signal, 0);
    sigset_t mask = block_signal(SIGUSR1);
    raise(SIGUSR1);
    shunt_set_spin(SHUNT_SPIN_FOREVER);
    CHECK_ERRNO(row->wait(pair.server), EINTR);
    CHECK_EQ(signals_seen, 1);
    OK(sigprocmask(SIG_BLOCK, NULL, &mask));
    CHECK(sigismember(&mask, SIGUSR1));
}

static sigjmp_buf landing;
static long (*jumping_wait)(int fd);

static void jump_out(int number)
{
    siglongjmp(landing, number);
}

static long wait_until_jump(int fd)
{
    if (sigsetjmp(landing, 1) == 0)
        FAIL("the wait returned %ld", jumping_wait(fd));
    shunt_set_spin(SHUNT_SPIN_DEFAULT);
    send_pattern(fd, 0, 10);
    return 0;
}

TEST_EACH(signal_handler_jumps_out_of, waiters)
{
    struct call call;
    jumping_wait = row->wait;
    on_signal(SIGUSR1, jump_out, 0);
    for (int spin = 0; spin < 2; spin++) {
        struct pair pair = promoted_pair();
        start_waiting(&call, wait_until_jump, pair.server, spin);
        pthread_kill(call.thread, SIGUSR1);
        CHECK_EQ(call_finish(&call), 0);
        recv_pattern(pair.client, 0, 10);
        send_pattern(pair.client, 0, 10);
        recv_pattern(pair.server, 0, 10);
        prove_fast(pair.client, pair.server);
        OK(close(pair.server));
        recv_end_of_stream(pair.client);
    }
}

TEST_EACH(signal_of_cancellation_ends, waiters)
{
    for (int spin = 0; spin < 2; spin++) {
        struct pair pair = promoted_pair();
        struct call call;
        void *result;
        start_waiting(&call, row->wait, pair.server, spin);
        CHECK_EQ(pthread_cancel(call.thread), 0);
        CHECK_EQ(pthread_join(call.thread, &result), 0);
        CHECK(result == PTHREAD_CANCELED);
        send_pattern(pair.client, 0, 10);
        recv_pattern(pair.server, 0, 10);
        prove_fast(pair.client, pair.server);
        OK(close(pair.server));
        recv_end_of_stream(pair.client);
    }
}

static void cancel(struct call *call)
{
    CHECK_EQ(pthread_cancel(call->thread), 0);
    CHECK_EQ(pthread_join(call->thread, NULL), 0);
}

TEST(cancelled_read_lets_a_cold_socket_be_promoted)
{
    struct pair pair = tcp_pair();
    struct call reader;
    call_block(&reader, wait_in_recv, pair.server);
    cancel(&reader);
    promote_pair(pair.client, pair.server);
}

TEST(cancelled_send_leaves_the_stream_whole_and_fit_for_promotion)
{
    struct pair pair = promoted_pair();
    struct call sender;
    char buffer[4096];
    uint64_t received = 0;
    call_block(&sender, send_too_much, pair.client);
    cancel(&sender);
    for (int queued = 1; queued || unread_bytes(pair.server);) {
        ssize_t got = recv(pair.server, buffer, sizeof buffer, MSG_DONTWAIT);
        pattern_check(buffer, received, got < 0 ? 0 : (size_t)got);
        received += got < 0 ? 0 : (uint64_t)got;
        OK(ioctl(pair.client, TIOCOUTQ, &queued));
    }
    CHECK_GE(received, 1);
    prove_fast(pair.client, pair.server);
}

static struct pollfd crowd[8];

/* The thread that jumps goes on living, and uses its sockets again. */
TEST(jump_out_of_a_poll_leaves_each_socket_its_lane)
{
    struct pair pairs[COUNT_OF(crowd)];
    for (size_t i = 0; i < COUNT_OF(crowd); i++) {
        pairs[i] = promoted_pair();
        crowd[i] = (struct pollfd){pairs[i].server, POLLIN, 0};
    }
    on_signal(SIGUSR1, jump_out, 0);
    if (sigsetjmp(landing, 1) == 0) {
        if (OK(fork()) == 0) {
            sleep_ms(QUIET_MS);
            await_asleep(getppid());
            _exit(kill(getppid(), SIGUSR1));
        }
        FAIL("the wait returned %d", poll(crowd, COUNT_OF(crowd), -1));
    }
    for (size_t i = 0; i < COUNT_OF(crowd); i++)
        prove_fast(pairs[i].client, pairs[i].server);
}

static long read_100(int fd)
{
    char buffer[100];
    return recv(fd, buffer, sizeof buffer, MSG_WAITALL);
}

static const struct {
    const char *name;
    bool retreats;
} whole_reads[] = {{"promoted", false}, {"after_a_retreat", true}};

TEST_EACH(signal_makes_a_whole_read_return_its_count, whole_reads)
{
    struct pair pair = promoted_pair();
    struct call reader;
    on_signal(SIGUSR1, count_signal, SA_RESTART);
    set_option(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
    send_unread(pair.client, 0, 10);
    call_block(&reader, read_100, pair.server);
    if (row->retreats) {
        CHECK(fdopen(pair.server, "w"));
        send_pattern(pair.client, 10, 10);
    }
    WAIT_UNTIL(!unread_bytes(pair.server));
    WAIT_UNTIL((pthread_kill(reader.thread, SIGUSR1), call_done(&reader)));
    CHECK_EQ(call_finish(&reader), row->retreats ? 20 : 10);
}

static int handler_fd;

static void send_from_handler(int number)
{
    CHECK_EQ(write(handler_fd, "HH", 2), 2);
    count_signal(number);
}

TEST(signal_handler_writes_to_the_socket_in_use)
{
    struct pair pair = promoted_pair();
    long plain = 0, handled = 0, sent = 0;
    handler_fd = pair.client;
    on_signal(SIGALRM, send_from_handler, SA_RESTART);
    ualarm(100, 100);
    for (ssize_t size = 1; size > 0;) {
        char buffer[256];
        if (signals_seen < 300) {
            CHECK_EQ(write(pair.client, "mm", 2), 2);
            sent++;
        } else if (handler_fd >= 0) {
            ualarm(0, 0);
            handler_fd = -1;
            OK(close(pair.client));
        }
        size = OK(read(pair.server, buffer, sizeof buffer));
        for (ssize_t i = 0; i < size; i++)
            buffer[i] == 'm' ? plain++ : handled++;
    }
    CHECK_EQ(plain, 2 * sent);
    CHECK_EQ(handled, 2 * signals_seen);
    CHECK_FAST_RECEIVED(pair.server, 100);
}

TEST(signal_reaches_signalfd_and_no_library_thread)
{
    struct pair pair = promoted_pair();
    sigset_t mask = block_signal(SIGTERM);
    int fd = OK(signalfd(-1, &mask, 0));
    struct signalfd_siginfo info;
    OK(kill(getpid(), SIGTERM));
    sleep_ms(QUIET_MS);
    CHECK_EQ(read(fd, &info, sizeof info), sizeof info);
    CHECK_EQ(info.ssi_signo, SIGTERM);
    prove_fast(pair.client, pair.server);
}

static void note_value(int number, siginfo_t *info, void *context)
{
    signals_seen = number == SIGUSR2 && context ? info->si_value.sival_int : -1;
}

TEST(signal_actions_read_back_as_set)
{
    struct sigaction set = {.sa_sigaction = note_value, .sa_flags = SA_SIGINFO | SA_RESETHAND}, got;
    const int chosen = SA_SIGINFO | SA_RESETHAND | SA_RESTART | SA_NODEFER;
    on_signal(SIGUSR1, count_signal, SA_RESTART);
    promoted_pair();
    OK(sigaction(SIGUSR1, NULL, &got));
    CHECK(got.sa_handler == count_signal);
    CHECK_EQ(got.sa_flags & chosen, SA_RESTART);
    CHECK(signal(SIGUSR1, jump_out) == count_signal);
    CHECK(signal(SIGUSR1, SIG_IGN) == jump_out);

    sigaddset(&set.sa_mask, SIGHUP);
    OK(sigaction(SIGUSR2, &set, NULL));
    OK(sigaction(SIGUSR2, NULL, &got));
    CHECK(got.sa_sigaction == note_value && sigismember(&got.sa_mask, SIGHUP));
    CHECK_EQ(got.sa_flags & chosen, set.sa_flags);
    OK(sigqueue(getpid(), SIGUSR2, (union sigval){42}));
    CHECK_EQ(signals_seen, 42);
    OK(sigaction(SIGUSR2, NULL, &got));
    CHECK(got.sa_handler == SIG_DFL);
    CHECK_ERRNO(sigaction(SIGKILL, &set, NULL), EINVAL);
}
