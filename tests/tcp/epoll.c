#include "common.h"

/* Without Nagle's delay, the bytes are there as soon as a send returns. */
static struct pair prompt_pair(void)
{
    struct pair pair = promoted_pair();
    set_option(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
    return pair;
}

/* Makes the server readable, with the next ten bytes. */
static void offer(struct pair pair)
{
    send_pattern(pair.client, 0, 10);
}

static void take(struct pair pair)
{
    recv_pattern(pair.server, 0, 10);
}

/* The set reports bytes that came by the fast path. `rearm` is for EPOLLONESHOT. */
static void prove_fast_events(struct pair pair, int set, uint32_t rearm)
{
    uint64_t before = info_of(pair.server).received.fast_bytes;
    for (int round = 0; round < 20; round++) {
        if (rearm)
            OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, rearm));
        offer(pair);
        CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
        take(pair);
    }
    CHECK_FAST_RECEIVED(pair.server, before + 10);
}

static long wait_on_set(int set)
{
    return epoll_one(set, -1);
}

TEST(epoll_level_reports_until_drained)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    CHECK_EQ(epoll_one(set, 0), 0);
    offer(pair);
    for (int again = 0; again < 3; again++)
        CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    sleep_ms(QUIET_MS);
    offer(pair);
    take(pair);
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    take(pair);
    CHECK_EQ(epoll_one(set, 0), 0);
    prove_fast_events(pair, set, 0);
}

TEST(epoll_edge_reports_each_arrival_once)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLET);
    for (int arrival = 0; arrival < 2; arrival++) {
        offer(pair);
        CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
        CHECK_EQ(epoll_one(set, 2 * QUIET_MS), 0);
    }
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLET));
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    take(pair);
    take(pair);
    prove_fast_events(pair, set, 0);
}

TEST(epoll_edge_is_not_lost_to_a_write_back)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLET);
    prove_fast_events(pair, set, 0);
    offer(pair);
    sleep_ms(QUIET_MS);
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    CHECK_EQ(epoll_one(set, 0), 0);
}

TEST(epoll_edge_is_dropped_if_drained_first)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN | EPOLLET);
    offer(pair);
    take(pair);
    CHECK_EQ(epoll_one(set, 0), 0);
}

TEST(epoll_oneshot_is_silent_until_rearmed)
{
    const uint32_t events = EPOLLIN | EPOLLONESHOT;
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, events);
    offer(pair);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
    offer(pair);
    CHECK_EQ(epoll_one(set, 2 * QUIET_MS), 0);
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, events));
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    take(pair);
    take(pair);
    prove_fast_events(pair, set, events);
    close_with_reset(pair.client);
    CHECK_EQ(epoll_one(set, QUIET_MS), 0);
}

TEST(epoll_edge_wakes_a_writer_that_met_eagain)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.client, EPOLLOUT | EPOLLET);
    CHECK_EQ(epoll_one(set, 0), EPOLLOUT);
    offer(pair);
    take(pair);
    CHECK_EQ(epoll_one(set, 0), 0);
    recv_pattern(pair.server, 0, send_until_full(pair.client, 0));
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLOUT);
}

TEST(epoll_follows_changes_of_interest)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    for (int round = 0; round < 3; round++) {
        OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLOUT));
        CHECK_EQ(epoll_one(set, 0), EPOLLOUT);
        offer(pair);
        CHECK_EQ(epoll_one(set, 0), EPOLLOUT);
        OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLOUT | EPOLLRDNORM));
        CHECK_EQ(epoll_one(set, 0), EPOLLIN | EPOLLOUT | EPOLLRDNORM);
        OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, 0));
        CHECK_EQ(epoll_one(set, round * QUIET_MS), 0);
        OK(epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
        CHECK_EQ(epoll_one(set, round), 0);
        CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL), ENOENT);
        CHECK_ERRNO(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN), ENOENT);
        OK(epoll_change(set, EPOLL_CTL_ADD, pair.server, EPOLLIN));
        CHECK_ERRNO(epoll_change(set, EPOLL_CTL_ADD, pair.server, EPOLLIN), EEXIST);
        CHECK_EQ(epoll_one(set, 0), EPOLLIN);
        take(pair);
    }
    prove_fast_events(pair, set, 0);
}

TEST(epoll_refuses_bad_requests)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    volatile int none = 0;
    offer(pair);
    CHECK_ERRNO(epoll_wait(set, &(struct epoll_event){0}, none, 0), EINVAL);
    CHECK_ERRNO(epoll_ctl(set, EPOLL_CTL_MOD, pair.server, NULL), EFAULT);
    CHECK_ERRNO(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN | EPOLLEXCLUSIVE), EINVAL);
    CHECK_ERRNO(epoll_change(set, 99, pair.server, EPOLLIN), EINVAL);
    CHECK_ERRNO(epoll_change(pair.client, EPOLL_CTL_ADD, pair.server, EPOLLIN), EINVAL);
    CHECK_ERRNO(epoll_change(999, EPOLL_CTL_ADD, pair.server, EPOLLIN), EBADF);
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
}

TEST(epoll_gives_the_latest_data_from_either_source)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    for (uint64_t data = UINT64_MAX - 3; data; data++) {
        struct epoll_event event = {EPOLLIN, {.u64 = data}};
        OK(epoll_ctl(set, EPOLL_CTL_MOD, pair.server, &event));
        offer(pair);
        sleep_ms(data % 2 * QUIET_MS);
        event.data.u64 = 0;
        CHECK_EQ(epoll_wait(set, &event, 1, 0), 1);
        CHECK_EQ(event.data.u64, data);
        take(pair);
    }
}

TEST(epoll_set_is_readable_inside_another)
{
    struct pair pair = prompt_pair();
    int inner = epoll_with(pair.server, EPOLLIN);
    offer(pair);
    int outer = epoll_with(inner, EPOLLIN);
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(epoll_one(outer, 0), EPOLLIN);
        CHECK_EQ(epoll_one(inner, 0), EPOLLIN);
        take(pair);
        CHECK_EQ(epoll_one(outer, 0), 0);
        offer(pair);
    }
}

TEST(epoll_set_can_be_polled)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLOUT);
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN));
    for (int round = 0; round < 3; round++) {
        offer(pair);
        CHECK_EQ(poll_one(set, POLLIN, 0), POLLIN);
        CHECK_EQ(wait_in_select(set), 1);
        take(pair);
        CHECK_EQ(poll_one(set, POLLIN, 0), 0);
    }
}

TEST(epoll_two_sets_both_report)
{
    struct pair pair = prompt_pair();
    int first = epoll_with(pair.server, EPOLLIN);
    offer(pair);
    int second = epoll_with(pair.server, EPOLLIN | EPOLLEXCLUSIVE);
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(epoll_one(second, 0), EPOLLIN);
        CHECK_EQ(epoll_one(first, 0), EPOLLIN);
        take(pair);
        offer(pair);
    }
}

TEST(epoll_socket_moves_between_sets_and_keeps_its_lane)
{
    struct pair pair = prompt_pair();
    for (int round = 0; round < 4; round++) {
        int set = epoll_with(pair.server, EPOLLIN);
        prove_fast_events(pair, set, 0);
        OK(round % 2 ? close(set) : epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
    }
}

TEST(epoll_set_works_through_a_copy)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    int copy = OK(dup(set));
    OK(close(set));
    prove_fast_events(pair, copy, 0);
}

TEST(epoll_set_works_in_a_forked_child)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLOUT);
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLIN));
    offer(pair);
    IN_CHILD (child) {
        CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLIN);
        take(pair);
    }
    CHECK_EQ(reap(child), 0);
    CHECK_EQ(epoll_one(set, 0), 0);
}

TEST(epoll_entry_made_before_connect_works)
{
    const uint32_t events = EPOLLIN | EPOLLOUT | EPOLLET;
    int listener = tcp_listen("127.0.0.1", 0);
    struct endpoint to = endpoint("127.0.0.1", port_of(listener));
    int fd = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
    int set = epoll_with(fd, events);
    CHECK_EQ(epoll_one(set, 0), EPOLLOUT | EPOLLHUP);
    CHECK_ERRNO(connect(fd, &to.any, to.size), EINPROGRESS);
    OK(epoll_change(set, EPOLL_CTL_MOD, fd, events));
    CHECK_EQ(epoll_one(set, PATIENCE_MS), EPOLLOUT);
    struct pair pair = {OK(accept(listener, NULL, NULL)), fd};
    promote_pair(pair.client, pair.server);
    offer(pair);
    CHECK_EQ(epoll_one(set, 0), EPOLLIN | EPOLLOUT);
    take(pair);
    OK(epoll_change(set, EPOLL_CTL_MOD, fd, EPOLLIN));
    prove_fast_events(pair, set, 0);
}

TEST(epoll_takes_turns_between_sockets_and_a_pipe)
{
    struct pair pairs[] = {prompt_pair(), prompt_pair()};
    int ends[2], turns[64] = {0};
    OK(pipe(ends));
    CHECK_EQ(write(ends[1], "x", 1), 1);
    int set = epoll_with(ends[0], EPOLLIN);
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        OK(epoll_change(set, EPOLL_CTL_ADD, pairs[i].server, EPOLLIN));
        offer(pairs[i]);
    }
    struct epoll_event events[8];
    for (int wait = 0; wait < 300; wait++) {
        CHECK_EQ(epoll_wait(set, events, 1, 0), 1);
        turns[events[0].data.fd]++;
    }
    CHECK_GE(turns[ends[0]], 30);
    CHECK_GE(turns[pairs[0].server], 30);
    CHECK_GE(turns[pairs[1].server], 30);
    sleep_ms(QUIET_MS);
    offer(pairs[0]);
    CHECK_EQ(epoll_wait(set, events, COUNT_OF(events), 0), 3);
    CHECK_EQ(events[0].data.fd + events[1].data.fd + events[2].data.fd,
             ends[0] + pairs[0].server + pairs[1].server);
}

static const struct {
    const char *name;
    int operation;
} late_interests[] = {{"add", EPOLL_CTL_ADD}, {"mod", EPOLL_CTL_MOD}};

TEST_EACH(epoll_waiter_wakes_for_another_threads, late_interests)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, 0);
    if (row->operation == EPOLL_CTL_ADD)
        OK(epoll_ctl(set, EPOLL_CTL_DEL, pair.server, NULL));
    struct call waiter;
    call_block(&waiter, wait_on_set, set);
    offer(pair);
    OK(epoll_change(set, row->operation, pair.server, EPOLLIN));
    CHECK_EQ(call_finish(&waiter), EPOLLIN);
    take(pair);
    call_block(&waiter, wait_on_set, set);
    OK(epoll_change(set, EPOLL_CTL_MOD, pair.server, EPOLLOUT));
    CHECK_EQ(call_finish(&waiter), EPOLLOUT);
}

TEST(epoll_entry_lasts_until_the_last_copy_closes)
{
    struct pair pair = prompt_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    int copy = OK(dup(pair.server));
    OK(close(pair.server));
    offer(pair);
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    OK(epoll_change(set, EPOLL_CTL_ADD, copy, EPOLLIN));
    struct epoll_event events[4];
    CHECK_EQ(epoll_wait(set, events, COUNT_OF(events), 0), 2);
    OK(close(copy));
    CHECK_EQ(epoll_one(set, 0), 0);
}

TEST(epoll_forgets_a_closed_socket_whose_number_is_reused)
{
    int set = OK(epoll_create1(0));
    struct pair old = prompt_pair();
    OK(epoll_change(set, EPOLL_CTL_ADD, old.server, EPOLLIN));
    offer(old);
    OK(close(old.server));
    OK(close(old.client));
    struct pair pair = prompt_pair();
    CHECK_EQ(pair.server, old.server);
    offer(pair);
    CHECK_EQ(epoll_one(set, 0), 0);
    OK(epoll_change(set, EPOLL_CTL_ADD, pair.server, EPOLLIN));
    CHECK_EQ(epoll_one(set, 0), EPOLLIN);
}

static const struct {
    const char *name;
    uint32_t event;
} one_shots[] = {{"input", EPOLLIN}, {"output", EPOLLOUT}};

TEST_EACH(epoll_fires_an_entry_that_was_armed_before_promotion_for, one_shots)
{
    struct pair pair = tcp_pair();
    int set = epoll_with(pair.server, row->event | EPOLLONESHOT);

    shunt_promote(pair.client, 0);
    shunt_promote(pair.server, PATIENCE_MS);
    /* The wire leaves a socket with such an entry on the kernel. */
    bool fast = fast_expected() && expected_path() != SHUNT_PATH_WIRE;
    for (int round = 0; round < 100 || (fast && !info_of(pair.server).sent.fast_bytes); round++) {
        offer(pair);
        take(pair);
        send_pattern(pair.server, 0, 10);
        recv_pattern(pair.client, 0, 10);
    }
    offer(pair);
    CHECK_EQ(epoll_one(set, PATIENCE_MS), row->event);
    CHECK_EQ(epoll_one(set, 0), 0);
    take(pair);
}

static const struct {
    const char *name;
    bool promoted_first;
} twins[] = {{"before_promotion", false}, {"after_promotion", true}};

/* As in a proxy that gives both sockets of a session one pointer. */
TEST_EACH(epoll_tells_apart_entries_given_the_same_data, twins)
{
    struct pair pair = row->promoted_first ? prompt_pair() : tcp_pair(), other = tcp_pair();
    int set = epoll_with(pair.server, EPOLLIN);
    struct epoll_event events[4], twin = {EPOLLOUT, {.u64 = (uint64_t)pair.server}};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, other.server, &twin));
    shunt_promote(pair.client, 0);
    shunt_promote(pair.server, PATIENCE_MS);
    CHECK_EQ(epoll_one(set, 0), EPOLLOUT);
    offer(pair);
    /* Between hosts, bytes that meet a hand-back arrive when it is over. */
    WAIT_UNTIL(expected_path() == SHUNT_PATH_LOCAL || unread_bytes(pair.server));
    CHECK_EQ(epoll_wait(set, events, COUNT_OF(events), 0), 2);
    CHECK_EQ(events[0].events ^ events[1].events, EPOLLIN | EPOLLOUT);
    await_reason(pair.server, "epoll");
}

TEST(epoll_data_of_a_closed_entry_can_be_used_again)
{
    struct pair pair = prompt_pair(), old = tcp_pair();
    int set = OK(epoll_create1(0)), ends[2];
    struct epoll_event same = {EPOLLIN, {.u64 = (uint64_t)pair.server}};
    OK(pipe(ends));
    OK(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &same));
    OK(epoll_ctl(set, EPOLL_CTL_ADD, old.server, &same));
    OK(dup2(ends[1], old.server));
    OK(close(ends[0]));
    OK(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &same));
    sleep_ms(QUIET_MS);
    prove_fast_events(pair, set, 0);
}

#define CONNECTIONS 8
#define ROUNDS 300
static int owners[64], served;

static long serve_shared_set(int set)
{
    for (struct epoll_event event; load_acquire(&served) < CONNECTIONS * ROUNDS;) {
        if (OK(epoll_wait(set, &event, 1, 10)) == 0)
            continue;
        int fd = event.data.fd;
        char byte;
        CHECK_EQ(fetch_add(&owners[fd], 1), 0);
        CHECK_EQ(recv(fd, &byte, 1, MSG_DONTWAIT), 1);
        CHECK_EQ(write(fd, &byte, 1), 1);
        fetch_sub(&owners[fd], 1);
        fetch_add(&served, 1);
        OK(epoll_change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT));
    }
    return 0;
}

TEST(epoll_set_shared_by_threads_gives_each_event_to_one)
{
    struct pair pairs[CONNECTIONS];
    int set = OK(epoll_create(1));
    for (int i = 0; i < CONNECTIONS; i++) {
        pairs[i] = prompt_pair();
        OK(epoll_change(set, EPOLL_CTL_ADD, pairs[i].server, EPOLLIN | EPOLLONESHOT));
    }
    struct call workers[3];
    for (size_t i = 0; i < COUNT_OF(workers); i++)
        call_start(&workers[i], serve_shared_set, set);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < CONNECTIONS; i++)
            send_pattern(pairs[i].client, round, 1);
        for (int i = 0; i < CONNECTIONS; i++)
            recv_pattern(pairs[i].client, round, 1);
    }
    for (size_t i = 0; i < COUNT_OF(workers); i++)
        call_finish(&workers[i]);
    for (int i = 1; i < CONNECTIONS; i++)
        OK(close(pairs[i].server));
    prove_fast_events(pairs[0], set, EPOLLIN | EPOLLONESHOT);
}

TEST(epoll_child_hears_at_once_of_a_socket_that_only_its_parent_has)
{
    int set = OK(epoll_create1(0)), turn[2];
    OK(pipe(turn));
    IN_CHILD (child) {
        CHECK_EQ(wait_in_read(turn[0]), 1);
        CHECK_EQ(epoll_one(set, 0), EPOLLIN);
    }
    struct pair pair = promoted_pair();
    OK(epoll_change(set, EPOLL_CTL_ADD, pair.server, EPOLLIN));
    send_unread(pair.client, 0, 10);
    CHECK_EQ(write(turn[1], "x", 1), 1);
    CHECK_EQ(reap(child), 0);
    recv_pattern(pair.server, 0, 10);
}
