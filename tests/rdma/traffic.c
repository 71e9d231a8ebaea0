/* Bytes on a healthy link. */
#include "common.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

TEST_ENDS(traffic_of_every_size_takes_the_device)
{
    int fd = ends_promoted();
    long before = device_packets();

    exchange_pattern(fd, 4096 * KIB, NULL);
    CHECK_FAST_SENT(fd, 4096 * KIB);
    CHECK_FAST_RECEIVED(fd, 4096 * KIB);
    CHECK_GE(device_packets() - before, 4096 * KIB / 4096);
    meet();
}

/* Each write is one packet and draws one acknowledgement. Replies carry all the credit. */
TEST_ENDS(alone_a_small_message_is_one_request)
{
    int fd = ends_promoted();
    long before = device_packets();

    meet();
    for (int i = 0; i < 1000; i++) {
        if (is_server())
            recv_pattern(fd, i, 64);
        send_pattern(fd, i, 64);
        if (is_client())
            recv_pattern(fd, i, 64);
    }
    CHECK_GE(device_packets() - before, 2000);
    CHECK_LE(device_packets() - before, 4000 + 20);
    meet();
}

/* The window shuts long before the last byte, and the sender makes no call to post the rest. */
TEST_ENDS(traffic_that_was_held_arrives_while_the_sender_is_away)
{
    int fd = ends_promoted();

    for (int i = 0; i < 5000 && is_client(); i++)
        send_pattern(fd, i, 1);
    meet();
    if (is_server())
        recv_pattern(fd, 0, 5000);
    meet();
    if (is_client())
        CHECK_FAST_SENT(fd, 5000);
}

TEST_ENDS(traffic_follows_bytes_that_wait_in_the_kernel)
{
    int fd = ends_connect(), unread = 0;

    send_pattern(fd, 0, 1000);
    ends_promote(fd);
    size_t sent = 1000;
    for (uint64_t began = clock_now(); !info_of(fd).sent.fast_bytes; sleep_ms(1)) {
        send_pattern(fd, sent++, 1);
        CHECK_LE(clock_now() - began, PATIENCE_MS * MILLISECOND);
    }
    long coming = trade((long)sent);
    WAIT_UNTIL(ioctl(fd, FIONREAD, &unread) == 0 && unread == coming);
    recv_pattern(fd, 0, coming);
    meet();
}

static const struct {
    const char *name;
    uint32_t mode;
} triggers[] = {{"level", 0}, {"edge", EPOLLET}};

TEST_ENDS_EACH(traffic_stops_at_a_full_ring_until_it_is_read, triggers)
{
    int fd = ends_promoted(), set = OK(epoll_create1(0));
    struct epoll_event event = {EPOLLOUT | row->mode, {0}};

    if (is_server()) {
        recv_pattern(fd, 0, trade(0));
        meet();
        return;
    }
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    CHECK_EQ(epoll_wait(set, &event, 1, 0), 1);
    size_t sent = send_until_full(fd, 0);
    int polled = poll_one(fd, POLLOUT, 0), waited = epoll_wait(set, &event, 1, 20);
    /* On a slow machine the stream may have stalled for long enough to retreat. */
    if (shunt_path(fd) == SHUNT_PATH_RDMA) {
        CHECK_LE(sent, RING);
        CHECK_EQ(polled | waited, 0);
    }
    CHECK_FAST_SENT(fd, RING - 100);
    trade((long)sent);
    CHECK_EQ(waited ?: epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    CHECK_EQ(event.events, EPOLLOUT);
    meet();
}

/* The kernel's buffers take this much, so a program may count on it. */
TEST_ENDS(traffic_larger_than_the_ring_can_be_sent_before_any_is_read)
{
    int fd = ends_promoted();

    send_pattern(fd, 0, 2 * RING);
    meet();
    recv_pattern(fd, 0, 2 * RING);
    CHECK_FAST_SENT(fd, RING / 2);
}

TEST_ENDS(traffic_wakes_a_sleeping_reader)
{
    int fd = ends_promoted();
    pid_t other = (pid_t)trade(getpid());

    for (int i = 0; i < 20; i++) {
        if (is_client()) {
            await_asleep(other);
            send_pattern(fd, i, 10);
        }
        recv_pattern(fd, i, 10);
        if (is_server())
            send_pattern(fd, i, 10);
    }
    CHECK_FAST_RECEIVED(fd, 200);
    meet();
}

static void *send_all(void *fd)
{
    send_pattern(*(int *)fd, 0, 2048 * KIB);
    return NULL;
}

TEST_ENDS(traffic_with_a_thread_for_each_direction)
{
    int fd = ends_promoted();
    pthread_t sender;

    CHECK_EQ(pthread_create(&sender, NULL, send_all, &fd), 0);
    recv_pattern(fd, 0, 2048 * KIB);
    CHECK_EQ(pthread_join(sender, NULL), 0);
    CHECK_FAST_RECEIVED(fd, RING);
    meet();
}
