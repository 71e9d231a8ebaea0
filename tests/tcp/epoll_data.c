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
