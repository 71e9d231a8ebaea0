/* Datagrams through death, fork, exec and hand-over. */
#include "support/ends.h"
#include "udp.h"

#include <signal.h>

static const struct kind {
    const char *name, *to;
    bool multicast;
} kinds[] = {{"unicast", "127.0.0.1", false}, {"multicast", GROUP, true}};

static struct flow flow_of(const struct kind *kind)
{
    return kind->multicast ? multicast_flow(1) : unicast_flow(kind->to);
}

/* The client sends and the server receives. Returns once `count` datagrams lie unread, all fast. */
static struct flow ends_leave_unread(const struct kind *kind, int count)
{
    struct flow flow = {.to = endpoint(kind->to, PORT), .member_count = is_server()};

    if (is_server())
        multicast_network();
    meet();
    flow.sender = flow.members[0] = is_client()       ? udp_bound("0.0.0.0", 0)
                                    : kind->multicast ? udp_member(GROUP, PORT)
                                                      : udp_bound(kind->to, PORT);
    shunt_promote(flow.sender, 0);
    for (uint64_t began = clock_now();; flow_drain(&flow)) {
        uint64_t before = fast_sent(flow.sender);
        meet();
        if (is_client())
            flow_send(&flow, count);
        else
            flow.sent += (uint32_t)count;
        bool again =
            is_client() && try_again(fast_sent(flow.sender) - before, (uint64_t)count, began);
        if (!(trade(again) | again))
            return flow;
    }
}

TEST_ENDS_EACH(death_of_the_sender_loses_nothing, kinds)
{
    struct flow flow = ends_leave_unread(row, 100);

    if (is_client()) {
        expect_status(128 + SIGKILL);
        raise(SIGKILL);
    }
    await_other_gone();
    sleep_ms(30);
    flow_drain(&flow);
    CHECK_FAST_RECEIVED(flow.members[0], 100 * SMALL);
}

TEST_ENDS_EACH(death_of_the_receiver_is_noticed_by_the_next_send, kinds)
{
    struct flow flow = ends_leave_unread(row, 3);

    if (is_server()) {
        expect_status(128 + SIGKILL);
        raise(SIGKILL);
    }
    await_other_gone();
    uint64_t before = fast_sent(flow.sender);
    flow.taken = flow.sent;
    flow.members[flow.member_count++] =
        row->multicast ? udp_member(GROUP, PORT) : udp_bound(row->to, PORT);
    flow_send(&flow, 1);
    CHECK_EQ(fast_sent(flow.sender), before);
    flow_drain(&flow);
    flow_warm(&flow);
}

TEST_ENDS_EACH(exec_hands_unread_datagrams_to_a_plain_program, kinds)
{
    struct flow flow = ends_leave_unread(row, 50);

    if (is_server())
        exec_plain_reader(flow.members[0], flow.taken, 50);
    await_other_gone();
}

TEST(exec_gets_what_a_sender_left_before_it_closed)
{
    struct flow flow = unicast_flow("127.0.0.1");

    flow_leave_unread(&flow, 20);
    OK(close(flow.sender));
    IN_CHILD (reader)
        exec_plain_reader(flow.members[0], flow.taken, 20);
    CHECK_EQ(reap(reader), 0);
}

TEST_EACH(exec_in_a_child_gets_the_unread_datagrams, kinds)
{
    struct flow flow = flow_of(row);

    flow_leave_unread(&flow, 20);
    IN_CHILD (reader) {
        OK(close(flow.sender));
        exec_plain_reader(flow.members[0], flow.taken, 20);
    }
    CHECK_EQ(reap(reader), 0);
}

/* No write-back can serve one member of several, so the child has to read the log. */
TEST(fork_child_and_parent_share_unread_datagrams)
{
    struct flow flow = multicast_flow(2);

    flow_leave_unread(&flow, 20);
    IN_CHILD (reader) {
        for (uint32_t i = 0; i < 10; i++)
            expect_numbered(flow.members[0], flow.taken + i, SMALL);
    }
    CHECK_EQ(reap(reader), 0);
    flow_send(&flow, 5);
    for (uint32_t i = 10; i < 25; i++)
        expect_numbered(flow.members[0], flow.taken + i, SMALL);
    expect_nothing(flow.members[0]);
    flow.members[0] = flow.members[--flow.member_count];
    flow_drain(&flow);
}

TEST(fork_child_goes_on_after_its_parent_has_closed)
{
    struct flow flow = multicast_flow(2);
    int go[2];
    char byte;

    flow_leave_unread(&flow, 20);
    OK(pipe(go));
    IN_CHILD (reader) {
        CHECK_EQ(read(go[0], &byte, 1), 1);
        flow.sent += 5;
        flow.member_count = 1;
        flow_drain(&flow);
    }
    OK(close(flow.members[0]));
    flow_send(&flow, 5);
    CHECK_EQ(write(go[1], "", 1), 1);
    CHECK_EQ(reap(reader), 0);
}

TEST_EACH(fork_child_that_leaves_the_socket_alone_changes_nothing, kinds)
{
    struct flow flow = flow_of(row);

    flow_leave_unread(&flow, 5);
    IN_CHILD (child) {
        OK(close(flow.members[0]));
        OK(close(flow.sender));
    }
    CHECK_EQ(reap(child), 0);
    flow_drain(&flow);
    flow_warm(&flow);
}

TEST_EACH(fork_child_may_send_too, kinds)
{
    struct flow flow = flow_of(row);

    flow_leave_unread(&flow, 5);
    IN_CHILD (child) {
        flow_send(&flow, 5);
    }
    CHECK_EQ(reap(child), 0);
    flow.sent += 5;
    flow_send(&flow, 5);
    flow_drain(&flow);
}

TEST(stopped_member_stalls_nobody_and_its_death_frees_the_rest)
{
    struct flow flow = multicast_flow(1);
    int ready[2];
    char byte;

    OK(pipe(ready));
    IN_CHILD (other) {
        OK(close(flow.sender));
        OK(close(flow.members[0]));
        int fd = udp_member(GROUP, PORT);
        shunt_promote(fd, 0);
        CHECK_EQ(write(ready[1], "", 1), 1);
        for (;; sleep_ms(1))
            while (recv(fd, &byte, 1, MSG_DONTWAIT) == 1)
                continue;
    }
    CHECK_EQ(read(ready[0], &byte, 1), 1);
    flow_warm(&flow);
    OK(kill(other, SIGSTOP));
    for (int i = 0; i < 20; i++) {
        flow_send(&flow, 100);
        flow_drain(&flow);
    }
    OK(kill(other, SIGKILL));
    CHECK_EQ(reap(other), 128 + SIGKILL);
    flow_leave_unread(&flow, 100);
    flow_drain(&flow);
}

TEST(rebind_at_once_always_receives)
{
    struct flow flow = unicast_flow("127.0.0.1");

    for (int i = 0; i < 1000; i++) {
        OK(close(flow.members[0]));
        flow.members[0] = udp_bound("127.0.0.1", PORT);
        if (i % 250 == 0)
            flow_warm(&flow);
        flow_send(&flow, 1);
        flow_drain(&flow);
    }
}
