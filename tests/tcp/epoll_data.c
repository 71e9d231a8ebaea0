/* Entries of one set that have, or had, the same data. */
#include "common.h"

#include <sys/eventfd.h>

static void add_with_data(int set, int fd, uint32_t events, uint64_t data)
{
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.u64 = data}}));
}

TEST(epoll_remembers_data_as_its_descriptors_grow)
{
    struct pair pair = promoted_pair();
    int set = OK(epoll_create1(0));
    limit(RLIMIT_NOFILE, 2048);
    add_with_data(set, OK(eventfd(0, 0)), EPOLLOUT | EPOLLET, 7);
    add_with_data(set, OK(fcntl(OK(eventfd(0, 0)), F_DUPFD, 2000)), EPOLLIN, 8);
    add_with_data(set, pair.server, EPOLLIN, 7);
    CHECK_EQ(epoll_one(set, 0), EPOLLOUT);
    await_reason(pair.server, "epoll");
}

TEST(epoll_forgets_the_data_of_a_removed_entry_and_a_closed_set)
{
    struct pair pair = promoted_pair();
    int set = OK(epoll_create1(0)), removed = OK(eventfd(0, 0));
    add_with_data(set, OK(eventfd(0, 0)), EPOLLIN, 7);
    OK(close(set));
    set = OK(epoll_create1(0));
    add_with_data(set, removed, EPOLLIN, 7);
    OK(epoll_ctl(set, EPOLL_CTL_DEL, removed, NULL));
    add_with_data(set, pair.server, EPOLLIN, 7);
    sleep_ms(QUIET_MS);
    prove_fast(pair.client, pair.server);
}

static uint32_t held, released;

static void hold(int number)
{
    (void)number;
    store_release(&held, true);
    while (!load_acquire(&released))
        sleep_ms(1);
}

/* On its waker's core and in the batch class, it wakes to the event and the signal at once. */
static long wait_last_in_line(int set)
{
    struct epoll_event event;
    OK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    CHECK_EQ(TEMP_FAILURE_RETRY(epoll_wait(set, &event, 1, -1)), 1);
    return event.data.fd;
}

/* The owner of a one-shot entry that has fired may free what its data points to. */
TEST(epoll_gives_no_thread_the_data_of_a_fired_entry_that_was_closed)
{
    struct pair pair = promoted_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLONESHOT);
    int bell = OK(eventfd(0, 0));
    struct call waiter;
    set_option(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
    send_unread(pair.client, 0, 10);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
    recv_pattern(pair.server, 0, 10);

    stay_on_core(sched_getcpu());
    on_signal(SIGUSR1, hold, 0);
    call_block(&waiter, wait_last_in_line, set);
    send_pattern(pair.client, 10, 1);
    pthread_kill(waiter.thread, SIGUSR1);
    WAIT_UNTIL(load_acquire(&held) || call_done(&waiter));
    OK(close(pair.server));
    OK(epoll_change(set, EPOLL_CTL_ADD, bell, EPOLLOUT));
    store_release(&released, true);
    CHECK_EQ(call_finish(&waiter), bell);
}

TEST(epoll_hears_an_entry_that_only_a_child_keeps_open)
{
    struct pair pair = promoted_pair();
    int set = epoll_with(pair.server, EPOLLIN), go[2], ready[2];
    char byte;
    OK(pipe(go));
    OK(pipe(ready));
    IN_CHILD (child) {
        OK(read(go[0], &byte, 1));
        shunt_promote(pair.server, 0);
        await_reason(pair.server, "shared");
        OK(write(ready[1], "", 1));
        OK(read(go[0], &byte, 1));
    }
    OK(close(pair.server));
    OK(write(go[1], "", 1));
    OK(read(ready[0], &byte, 1));
    OK(write(pair.client, "", 1));
    CHECK_EQ(epoll_one(set, 10000), EPOLLIN);
    OK(write(go[1], "", 1));
    CHECK_EQ(reap(child), 0);
}

static const struct {
    const char *name;
    bool in_child;
} sharers[] = {{"parent", false}, {"child", true}};

TEST_EACH(epoll_keeps_a_fired_entry_silent_in_a_shared_set_for_the, sharers)
{
    struct pair pair = promoted_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLONESHOT);

    send_unread(pair.client, 0, 10);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
    IN_CHILD (child) {
        CHECK_EQ(epoll_one(set, 0), 0);
        if (row->in_child) {
            OK(shutdown(pair.server, SHUT_RDWR));
            CHECK_EQ(epoll_one(set, QUIET_MS), 0);
        }
    }
    CHECK_EQ(reap(child), 0);
    if (!row->in_child)
        OK(shutdown(pair.server, SHUT_RDWR));
    CHECK_EQ(epoll_one(set, QUIET_MS), 0);
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLONESHOT));
    CHECK(epoll_one(set, PATIENCE_MS) & EPOLLHUP);
}

TEST(epoll_keeps_a_fired_entry_silent_once_only_a_child_has_its_socket)
{
    struct pair pair = promoted_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLONESHOT), turn[2];

    send_unread(pair.client, 0, 10);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
    OK(pipe(turn));
    IN_CHILD (child)
        CHECK_EQ(wait_in_read(turn[0]), 1);
    OK(close(pair.server));
    /* This resets the connection, though the child has this end too. */
    OK(connect(pair.client, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)));
    CHECK_EQ(epoll_one(set, QUIET_MS), 0);
    CHECK_EQ(write(turn[1], "x", 1), 1);
    CHECK_EQ(reap(child), 0);
}
