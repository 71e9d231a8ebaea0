/* A peer that makes its own system calls. It is a program apart, since the audit judges a whole
 * process by them. */
#include "common.h"

static pid_t start_peer(const char *way, int *fd)
{
    int listener = tcp_listen("127.0.0.1", 5000);
    IN_CHILD (peer) {
        OK(close(listener));
        OK(execl(INLINE_PROGRAM, "inline", "5000", way, NULL));
    }
    *fd = OK(accept(listener, NULL, NULL));
    set_option(*fd, IPPROTO_TCP, TCP_NODELAY, 1);
    promote(*fd);
    return peer;
}

/* Each reply is left unread until all of it is there, so the peer is free to use its lane. */
static void exchange_rounds(int fd, uint64_t rounds)
{
    for (uint64_t round = 0; round < rounds; round++) {
        send_pattern(fd, round, 170);
        await_unread(fd, 170);
        recv_pattern(fd, round, 170);
    }
}

static const struct {
    const char *name, *way;
} ways[] = {{"read", "r"}, {"write", "w"}, {"epoll", "e"}, {"all", "rwe"}};

TEST_EACH(inline_calls_keep_the_stream_whole, ways)
{
    int fd;
    pid_t peer = start_peer(row->way, &fd);
    exchange_rounds(fd, 100);
    CHECK_FAST_RECEIVED(fd, 1);
    OK(shutdown(fd, SHUT_WR));
    recv_end_of_stream(fd);
    CHECK_EQ(reap(peer), 0);
}

TEST(inline_close_frees_the_number_and_loses_nothing)
{
    int fd;
    pid_t peer = start_peer("c", &fd);
    exchange_rounds(fd, 10);
    OK(shutdown(fd, SHUT_WR));
    recv_pattern(fd, 0, 10);
    recv_end_of_stream(fd);
    await_asleep(peer);
    OK(kill(peer, SIGTERM));
    CHECK_EQ(reap(peer), 128 + SIGTERM);
}

TEST(inline_reader_gets_the_last_bytes_of_a_killed_sender)
{
    int listener = tcp_listen("127.0.0.1", 5000);
    IN_CHILD (sender) {
        int fd = OK(accept(listener, NULL, NULL));
        promote(fd);
        recv_pattern(fd, 0, 1);
        send_pattern(fd, 0, UNREAD / 2);
        send_pattern(fd, UNREAD / 2, UNREAD / 2);
        raise(SIGKILL);
    }
    IN_CHILD (reader)
        OK(execl(INLINE_PROGRAM, "inline", "5000", "drain", NULL));
    CHECK_EQ(reap(sender), 128 + SIGKILL);
    CHECK_EQ(reap(reader), UNREAD / 100);
}
