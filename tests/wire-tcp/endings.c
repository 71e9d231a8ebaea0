/* A FIN or a reset reaches the engine, and has to be reported by the kernel. */
#include "hosts.h"

#define ROUNDS 4

/* The client sends 100 bytes and closes, at a moment when the server is in no call. */
static int ended_connection(bool reset)
{
    int fd = ends_promoted();

    meet();
    if (is_client()) {
        OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){reset, 0},
                      sizeof(struct linger)));
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
        send_pattern(fd, 0, 100);
        close(fd);
    }
    meet();
    return fd;
}

TEST_ENDS(a_read_of_the_last_bytes_leaves_the_reset_for_poll)
{
    char bytes[1000];

    for (int round = 0; round < ROUNDS; round++) {
        int fd = ended_connection(true);
        if (is_client())
            continue;
        CHECK_EQ(read(fd, bytes, sizeof bytes), 100);
        WAIT_UNTIL(poll_one(fd, POLLIN, 0) & POLLHUP);
        CHECK(poll_one(fd, POLLIN, 0) & POLLERR);
        CHECK_ERRNO(read(fd, bytes, sizeof bytes), ECONNRESET);
    }
}

TEST_ENDS(an_empty_read_reports_the_reset)
{
    for (int round = 0; round < ROUNDS; round++) {
        int fd = ended_connection(true);
        ssize_t got;
        if (is_client())
            continue;
        recv_pattern(fd, 0, 100);
        WAIT_UNTIL((got = recv(fd, NULL, 0, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
        CHECK_ERRNO(got, ECONNRESET);
    }
}

/* Without TIME_WAIT, the closer answers any segment after the first ACK with a reset. */
TEST_ENDS(a_repeated_fin_draws_no_reset)
{
    shell("sysctl -qw net.ipv4.tcp_max_tw_buckets=0");
    for (int round = 0; round < ROUNDS; round++) {
        int fd = ended_connection(false);
        if (is_client())
            continue;
        sleep_ms(50);
        recv_pattern(fd, 0, 100);
        recv_end_of_stream(fd);
        CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
    }
}

/* Nothing can thaw the socket then. Both ends must hear of it, and not as a clean end. */
TEST_ENDS(a_killed_keeper_breaks_its_connections)
{
    int fd = ends_promoted();
    bool victim = under_shunt() && (is_client() || shunt_on_one_end());
    char byte;

    if (victim)
        kill_keeper();
    if (!trade(victim) && !victim)
        skip("there is no keeper");
    if (victim) {
        CHECK_ERRNO(read(fd, &byte, 1), ECONNABORTED);
        CHECK_EQ(read(fd, &byte, 1), 0);
        CHECK_ERRNO(send(fd, &byte, 1, MSG_NOSIGNAL), EPIPE);
        CHECK(poll_one(fd, POLLIN, 0) & POLLHUP);
    }
    meet();
    if (!victim) {
        send_pattern(fd, 0, 1);
        CHECK_ERRNO(read(fd, &byte, 1), ECONNRESET);
    }
    meet();

    fd = ends_connect();
    shunt_promote(fd, 100);
    if (victim)
        await_reason(fd, "keeper");
    transfer_both_ways(fd, MEGABYTE);
}

/* The reset comes at any moment of the hand-back that the FIN has begun. */
TEST_ENDS(a_reset_does_not_overtake_the_fin_before_it)
{
    for (unsigned round = 0; round < round_count(60); round++) {
        int fd = ends_promoted();

        if (is_client()) {
            set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
            OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                          sizeof(struct linger)));
            send_pattern(fd, 0, 100);
        }
        meet();
        if (is_client()) {
            OK(shutdown(fd, SHUT_WR));
            usleep(round % 60 * 10);
        } else {
            recv_pattern(fd, 0, 100);
            WAIT_UNTIL(poll_one(fd, POLLIN, 0) & POLLHUP);
            CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), EPIPE);
        }
        close(fd);
        meet();
    }
}
