/* Bytes on a healthy link. */
#include "common.h"

#include <linux/perf_event.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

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

/* A counter of the times that this thread passes one of the kernel's tracepoints. */
static int count_passes(const char *tracepoint)
{
    char path[128];

    snprintf(path, sizeof path, "/sys/kernel/tracing/events/%s/id", tracepoint);
    struct perf_event_attr event = {
        .type = PERF_TYPE_TRACEPOINT, .size = sizeof event, .config = number_in(path)};
    return (int)OK(syscall(SYS_perf_event_open, &event, 0, -1, -1, 0));
}

static long passes(int counter)
{
    long count;

    CHECK_EQ(read(counter, &count, sizeof count), sizeof count);
    return count;
}

/* Soft-RoCE's doorbell is a write(), so those count the posts. Each request is one packet and draws
 * one acknowledgement. Replies carry all the credit. */
TEST_ENDS(alone_a_small_message_is_one_request_and_no_call_of_ours)
{
    int fd = ends_promoted(), rounds = 1000, quiet_rounds = 0;
    int calls = count_passes("raw_syscalls/sys_enter");
    int doorbells = count_passes("syscalls/sys_enter_write");
    long packets = device_packets();

    meet();
    if (is_client())
        send_pattern(fd, 0, 64);
    for (int i = 0; i < rounds; i++) {
        CHECK_EQ(poll_one(fd, POLLIN, PATIENCE_MS), POLLIN);
        long rung = passes(doorbells), called = passes(calls);
        recv_pattern(fd, i, 64);
        send_pattern(fd, i + is_client(), 64);
        /* The doorbell, and this read of the counter. */
        quiet_rounds += passes(calls) - called == 2;
        CHECK_EQ(passes(doorbells) - rung, 1);
    }
    /* The first send after a pause wakes the service thread. */
    CHECK_GE(quiet_rounds, rounds * 9 / 10);
    CHECK_GE(device_packets() - packets, 2 * rounds);
    CHECK_LE(device_packets() - packets, 4 * rounds + 20);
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

/* The largest power of two that the send buffer can take back. */
static size_t ring_of(int fd)
{
    return (size_t)1 << (31 - __builtin_clz(get_option(fd, SOL_SOCKET, SO_SNDBUF) / 8 * 7));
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
    size_t ring = ring_of(fd), sent = send_until_full(fd, 0);
    int polled = poll_one(fd, POLLOUT, 0), waited = epoll_wait(set, &event, 1, 20);
    /* On a slow machine the stream may have stalled for long enough to retreat. */
    if (shunt_path(fd) == SHUNT_PATH_RDMA) {
        CHECK_LE(sent, ring);
        CHECK_EQ(polled | waited, 0);
    }
    CHECK_FAST_SENT(fd, ring - 100);
    trade((long)sent);
    CHECK_EQ(waited ?: epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    CHECK_EQ(event.events, EPOLLOUT);
    meet();
}

/* The kernel's buffers take this much, so a program may count on it. */
TEST_ENDS(traffic_larger_than_the_ring_can_be_sent_before_any_is_read)
{
    int fd = ends_promoted();
    size_t size = ring_of(fd) + 100 * KIB;

    send_pattern(fd, 0, size);
    meet();
    recv_pattern(fd, 0, (size_t)trade((long)size));
    CHECK_FAST_SENT(fd, size / 2);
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
    CHECK_FAST_RECEIVED(fd, 256 * KIB);
    meet();
}
