/* Bytes lie on a lane whose sender cannot write them back, and their reader hands the socket on. */
#include "common.h"

#include <sys/prctl.h>
#include <sys/wait.h>

/* Reads as any program without Shunt would. Returns 0 for a clean end, or else errno. */
static int read_by_stdio(FILE *stream, size_t size)
{
    static char buffer[2 * UNREAD];

    CHECK_EQ(fread(buffer, 1, sizeof buffer, stream), size);
    int error = ferror(stream) ? errno : 0;
    pattern_check(buffer, 0, size);
    return error;
}

static FILE *by_stdio(int fd)
{
    return fdopen(fd, "r");
}

static FILE *by_popen(int fd)
{
    OK(dup2(fd, 9));
    return popen("env -u LD_PRELOAD cat <&9", "r");
}

static FILE *by_exec(int fd)
{
    int output[2];

    OK(pipe(output));
    IN_CHILD (child) {
        OK(dup2(fd, 0));
        OK(dup2(output[1], 1));
        OK(execve("/bin/cat", (char *[]){"cat", NULL}, (char *[]){NULL}));
    }
    OK(close(output[1]));
    return fdopen(output[0], "r");
}

static const struct {
    const char *name;
    FILE *(*take)(int fd);
} heirs[] = {{"stdio", by_stdio}, {"popen", by_popen}, {"exec", by_exec}};

struct sender {
    pid_t pid;
    int fd; /* the reader's end */
    size_t sent;
};

/* The sender stops with some bytes in the kernel and later ones on the lane. Let go, it sends
 * UNREAD more and closes. */
static struct sender stop_a_sender(const char *host)
{
    int listener = tcp_listen("::", 5000), turn[2];

    OK(pipe(turn));
    IN_CHILD (child) {
        int fd = tcp_connect(host, 5000);
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        send_pattern(fd, 0, 100);
        promote(fd);
        CHECK_EQ(wait_in_read(turn[0]), 1);
        send_unread(fd, 100, UNREAD);
        raise(SIGSTOP);
        send_pattern(fd, 100 + UNREAD, UNREAD);
        OK(close(fd));
    }
    int fd = OK(accept(listener, NULL, NULL));
    promote(fd);
    CHECK_EQ(write(turn[1], "x", 1), 1);
    OK(waitid(P_PID, (id_t)child, &(siginfo_t){0}, WSTOPPED));
    return (struct sender){child, fd, 100 + UNREAD};
}

static void kill_sender(const struct sender *sender)
{
    OK(kill(sender->pid, SIGKILL));
    CHECK_EQ(reap(sender->pid), 128 + SIGKILL);
}

TEST_EACH(killed_senders_bytes_reach, heirs)
{
    struct sender sender = stop_a_sender("127.0.0.1");

    kill_sender(&sender);
    CHECK_EQ(read_by_stdio(row->take(sender.fd), sender.sent), 0);
}

static const struct {
    const char *name;
} hosts[] = {{"::1"}, {"127.0.0.9"}};

TEST_EACH(killed_senders_socket_keeps_its_addresses_and_its_epoll_entry, hosts)
{
    struct sender sender = stop_a_sender(row->name);
    struct sockaddr_in6 before[2], after[2];
    int set = epoll_with(sender.fd, EPOLLIN);
    socklen_t size = sizeof before[0];

    OK(getsockname(sender.fd, &before[0], &size));
    OK(getpeername(sender.fd, &before[1], &size));
    kill_sender(&sender);
    FILE *stream = by_stdio(sender.fd);
    OK(getsockname(sender.fd, &after[0], &size));
    OK(getpeername(sender.fd, &after[1], &size));
    for (int i = 0; i < 2; i++)
        CHECK(IN6_ARE_ADDR_EQUAL(&before[i].sin6_addr, &after[i].sin6_addr));
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    CHECK_EQ(read_by_stdio(stream, sender.sent), 0);
}

TEST(killed_senders_reset_follows_its_bytes_to_stdio)
{
    struct sender sender = stop_a_sender("127.0.0.1");

    send_pattern(sender.fd, 0, 10);
    kill_sender(&sender);
    CHECK_EQ(read_by_stdio(by_stdio(sender.fd), sender.sent), ECONNRESET);
}

static const struct {
    const char *name;
    bool reset, error_taken;
} endings[] = {{"reset_already_reported", true, true},
               {"broken_pipe", false, false},
               {"broken_pipe_already_reported", false, true}};

TEST_EACH(killed_senders_socket_stays_hung_up_after_a, endings)
{
    struct sender sender = stop_a_sender("127.0.0.1");

    if (row->reset)
        send_pattern(sender.fd, 0, 10);
    kill_sender(&sender);
    if (!row->reset)
        send_pattern(sender.fd, 0, 10);
    CHECK_EQ(poll_one(sender.fd, 0, PATIENCE_MS), POLLERR | POLLHUP);
    if (row->error_taken)
        CHECK_ERRNO(send(sender.fd, "x", 1, MSG_NOSIGNAL), row->reset ? ECONNRESET : EPIPE);
    FILE *stream = by_stdio(sender.fd);
    CHECK_EQ(poll_one(sender.fd, 0, PATIENCE_MS), POLLHUP | (row->error_taken ? 0 : POLLERR));
    CHECK_ERRNO(send(sender.fd, "x", 1, MSG_NOSIGNAL), EPIPE);
    CHECK_EQ(read_by_stdio(stream, sender.sent), 0);
}

TEST(killed_senders_bytes_give_way_to_an_error_if_descriptors_run_out)
{
    struct sender sender = stop_a_sender("127.0.0.1");
    char buffer[2 * UNREAD];

    kill_sender(&sender);
    limit(RLIMIT_NOFILE, 0);
    FILE *stream = by_stdio(sender.fd);
    CHECK(fread(buffer, 1, sizeof buffer, stream) == sender.sent || ferror(stream));
}

TEST_EACH(sender_stopped_in_a_hand_over_and_killed_loses_nothing_to, heirs)
{
    struct sender sender = stop_a_sender("127.0.0.1");
    FILE *stream = row->take(sender.fd);

    sleep_ms(QUIET_MS);
    kill_sender(&sender);
    CHECK_EQ(read_by_stdio(stream, sender.sent), 0);
}

/* Whether the reader can write back for a sender that is its child. */
static bool may_rescue(pid_t pid)
{
    int process = (int)syscall(SYS_pidfd_open, pid, 0);

    return prctl(PR_GET_SECCOMP) == 0 && syscall(SYS_pidfd_getfd, process, 2, 0) >= 0;
}

TEST_EACH(sender_stopped_in_a_hand_over_goes_on_for, heirs)
{
    struct sender sender = stop_a_sender("127.0.0.1");
    char first[100 + UNREAD];

    if (!may_rescue(sender.pid))
        skip("needs a debugger's rights, and no seccomp filter");
    FILE *stream = row->take(sender.fd);
    CHECK_EQ(fread(first, 1, sizeof first, stream), sizeof first);
    pattern_check(first, 0, sizeof first);
    OK(kill(sender.pid, SIGCONT));
    CHECK_EQ(fread(first, 1, sizeof first, stream), UNREAD);
    pattern_check(first, sender.sent, UNREAD);
    CHECK(!ferror(stream));
    CHECK_EQ(reap(sender.pid), 0);
}

/* The wait is bounded, so the stream may be cut; but then it has its bytes, and no clean end. */
TEST(sender_stopped_in_a_hand_over_to_another_user_loses_nothing)
{
    need_other_users();
    struct sender sender = stop_a_sender("127.0.0.1");

    OK(seteuid(NOBODY));
    FILE *stream = by_stdio(sender.fd);
    OK(seteuid(0));
    kill_sender(&sender);
    int error = read_by_stdio(stream, sender.sent);
    CHECK(!error || (fast_expected() && error == ECONNRESET));
}

static const struct {
    const char *name;
    bool before_promotion, parent_closes;
} forks[] = {{"before_promotion", true, false},
             {"before_promotion_by_a_parent_that_closes", true, true},
             {"after_promotion", false, false}};

TEST_ENDS_EACH(killed_senders_bytes_reach_a_child_forked, forks)
{
    int fd = row->before_promotion ? ends_connect() : ends_promoted(), turn[2];

    OK(pipe(turn));
    IN_CHILD (child) {
        if (is_client())
            _exit(0);
        CHECK_EQ(wait_in_read(turn[0]), 1);
        recv_pattern(fd, 0, UNREAD);
        recv_end_of_stream(fd);
    }
    if (is_client())
        CHECK_EQ(reap(child), 0);
    ends_promote(fd);
    ends_prove_fast(fd);
    if (is_client()) {
        send_unread(fd, 0, UNREAD);
        expect_status(128 + SIGKILL);
        raise(SIGKILL);
    }
    await_other_gone();
    if (row->parent_closes)
        OK(close(fd));
    CHECK_EQ(write(turn[1], "x", 1), 1);
    CHECK_EQ(reap(child), 0);
}
