#include "udp.h"

#include <net/if.h>
#include <sys/pidfd.h>

TEST(multicast_one_copy_serves_every_member)
{
    struct flow flow = multicast_flow(8);

    flow_leave_unread(&flow, 100);
    flow_drain(&flow);
    for (int i = 0; i < 8; i++)
        CHECK_FAST_RECEIVED(flow.members[i], 100 * SMALL);
}

TEST(multicast_is_fast_beside_thousands_of_other_sockets)
{
    enum {
        OTHERS = 9000,
        EACH = 900 /* within the usual limit of descriptors */
    };
    int ready[2];
    char byte;

    CHECK(pipe(ready) == 0);
    for (int first = 0; first < OTHERS; first += EACH) {
        IN_CHILD (holder) {
            for (int i = 0; i < EACH; i++)
                udp_bound("127.0.0.1", 20000 + first + i);
            CHECK(write(ready[1], "", 1) == 1);
            pause();
        }
        CHECK(read(ready[0], &byte, 1) == 1);
    }

    struct flow flow = multicast_flow(2);
    flow_leave_unread(&flow, 100);
    flow_drain(&flow);
    CHECK_FAST_RECEIVED(flow.members[1], 100 * SMALL);
}

TEST(multicast_every_size_arrives_whole)
{
    struct flow flow = multicast_flow(2);
    const size_t sizes[] = {0, 1, 1472, 1473, 65507};

    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        UNTIL_FAST (flow.members[1], 1) {
            send_numbered(flow.sender, &flow.to, i, sizes[i]);
            expect_numbered(flow.members[0], i, sizes[i]);
            expect_numbered(flow.members[1], i, sizes[i]);
        }
    }
}

TEST(multicast_wildcard_hears_every_joined_group_unless_told_not_to)
{
    multicast_network();
    int sender = udp_bound("0.0.0.0", 0), wildcard = udp_shared("0.0.0.0", PORT);
    const char *groups[] = {"239.1.1.1", "239.1.1.2"};
    struct flow flows[2];

    for (int i = 0; i < 2; i++) {
        flows[i] = (struct flow){
            sender, endpoint(groups[i], PORT), {udp_shared(groups[i], PORT), wildcard}, 2, 0, 0};
        membership(flows[i].members[0], MCAST_JOIN_GROUP, groups[i], NULL, "lo");
    }
    for (int i = 0; i < 2; i++) {
        flow_warm(&flows[i]);
        expect_nothing(flows[!i].members[0]);
    }
    set_option(wildcard, SOL_IP, IP_MULTICAST_ALL, 0);
    for (int i = 0; i < 2; i++) {
        flows[i].member_count = 1;
        flow_warm(&flows[i]);
        expect_nothing(wildcard);
    }

    /* The sender was told that it is deaf, so it has to be told otherwise. */
    membership(wildcard, MCAST_JOIN_GROUP, groups[0], NULL, "lo");
    flows[0].member_count = 2;
    flow_warm(&flows[0]);
    flow_warm(&flows[1]);
    expect_nothing(wildcard);
    set_option(wildcard, SOL_IP, IP_MULTICAST_ALL, 1);
    flows[1].member_count = 2;
    flow_warm(&flows[1]);
}

TEST(multicast_socket_a_group_on_one_port)
{
    enum {
        GROUPS = 40
    };
    struct flow flows[GROUPS];
    char group[32];

    multicast_network();
    int sender = udp_bound("0.0.0.0", 0);
    for (int i = 0; i < GROUPS; i++) {
        snprintf(group, sizeof group, "239.2.0.%d", i + 1);
        flows[i] = (struct flow){sender, endpoint(group, PORT), {udp_member(group, PORT)}, 1, 0, 0};
        set_option(flows[i].members[0], SOL_IP, IP_MULTICAST_ALL, 0);
    }
    flow_warm(&flows[0]); /* all the others are silent */
    for (int i = 0; i < GROUPS; i++)
        flow_warm(&flows[i]);
    for (int i = 0; i < GROUPS; i++)
        expect_nothing(flows[i].members[0]);
}

TEST(multicast_many_groups_on_one_socket_keep_the_senders_order)
{
    enum {
        GROUPS = 20
    };
    struct flow flow = multicast_flow(1);
    struct endpoint groups[GROUPS];
    char group[32];

    for (int i = 0; i < GROUPS; i++) {
        snprintf(group, sizeof group, "239.1.1.%d", i + 1);
        groups[i] = endpoint(group, PORT);
        if (i)
            membership(flow.members[0], MCAST_JOIN_GROUP, group, NULL, "lo");
    }
    UNTIL_FAST (flow.members[0], 200) {
        for (int i = 0; i < 200; i++)
            send_numbered(flow.sender, &groups[random() % GROUPS], flow.sent++, SMALL);
        flow_drain(&flow);
    }
}

TEST(multicast_sources_are_filtered)
{
    multicast_network();
    const char *sources[] = {"127.0.0.10", "127.0.0.11", "127.0.0.12"};
    int fd = udp_shared("0.0.0.0", PORT), other = udp_member(GROUP, PORT + 1);
    struct flow flows[3];

    for (int i = 0; i < 3; i++) {
        flows[i] = (struct flow){udp_bound(sources[i], 0), endpoint(GROUP, PORT), {fd}, 1, 0, 0};
        if (i < 2)
            membership(fd, MCAST_JOIN_SOURCE_GROUP, GROUP, sources[i], "lo");
    }
    flow_warm(&flows[0]);
    flow_warm(&flows[1]);
    shunt_promote(flows[2].sender, 0);

    flow_leave_unread(&flows[0], 3);
    membership(fd, MCAST_LEAVE_SOURCE_GROUP, GROUP, sources[0], "lo");
    flow_drain(&flows[0]);
    for (int i = 0; i < 50; i++, sleep_ms(1)) {
        flow_send(&flows[0], 1);
        flow_send(&flows[2], 1);
        expect_nothing(fd);
    }
    flow_warm(&flows[1]);
    expect_nothing(other);
}

TEST(multicast_blocked_source_stops_at_once)
{
    struct flow flow = multicast_flow(2);

    membership(flow.members[1], MCAST_BLOCK_SOURCE, GROUP, "127.0.0.1", "lo");
    flow.member_count = 1;
    for (int i = 0; i < 50; i++, sleep_ms(1)) {
        flow_send(&flow, 1);
        flow_drain(&flow);
        expect_nothing(flow.members[1]);
    }
    membership(flow.members[1], MCAST_UNBLOCK_SOURCE, GROUP, "127.0.0.1", "lo");
    flow.member_count = 2;
    flow_warm(&flow);
}

TEST(multicast_leaver_hears_only_while_another_is_joined)
{
    struct flow flow = multicast_flow(2);

    membership(flow.members[1], MCAST_LEAVE_GROUP, GROUP, NULL, "lo");
    flow_warm(&flow);
    flow_leave_unread(&flow, 5);
    membership(flow.members[0], MCAST_LEAVE_GROUP, GROUP, NULL, "lo");
    for (int i = 0; i < 30; i++, sleep_ms(1))
        send_numbered(flow.sender, &flow.to, 0, SMALL);
    flow_drain(&flow);
}

TEST(multicast_new_member_hears_the_very_next_datagram)
{
    struct flow flow = multicast_flow(1);

    while (flow.member_count < 5) {
        flow.members[flow.member_count++] = udp_member(GROUP, PORT);
        flow_send(&flow, 1);
        flow_drain(&flow);
        flow_warm(&flow);
    }
}

/* A socket that comes by pidfd_getfd() is one that Shunt does not know, like another program's. */
static int unknown_socket(void)
{
    int fd = OK(socket(AF_INET, SOCK_DGRAM, 0)), process = OK(pidfd_open(getpid(), 0));
    int copy = OK(pidfd_getfd(process, fd, 0));

    OK(close(fd));
    return copy;
}

TEST(multicast_stranger_hears_from_20_ms_and_its_leaving_frees_the_rest)
{
    struct flow flow = multicast_flow(1);
    struct endpoint any = endpoint("0.0.0.0", PORT);
    int stranger = unknown_socket();
    struct shunt_info info;
    char byte;

    CHECK_EQ(shunt_info(stranger, &info), -1);
    set_option(stranger, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(stranger, &any.any, any.size));
    for (uint64_t bound = clock_now(); clock_now() < bound + 20 * MILLISECOND;) {
        flow_send(&flow, 1);
        flow_drain(&flow);
    }
    while (recv(stranger, &byte, 1, MSG_DONTWAIT) == 1)
        continue;

    flow.members[flow.member_count++] = stranger;
    for (int i = 0; i < 50; i++, sleep_ms(1)) {
        flow_send(&flow, 3);
        flow_drain(&flow);
    }
    await_reason(flow.sender, "peer-plain");
    OK(close(flow.members[--flow.member_count]));
    flow_warm(&flow);
}

TEST(multicast_publishers_each_keep_their_order)
{
    struct flow flows[3] = {multicast_flow(2)};

    for (int i = 1; i < 3; i++) {
        flows[i] = flows[0];
        flows[i].sender = udp_bound("0.0.0.0", 0);
        flow_warm(&flows[i]);
    }
    UNTIL_FAST (flows->members[1], 90) {
        for (int i = 0; i < 90; i++)
            send_numbered(flows[random() % 3].sender, &flows->to, flows->sent++, SMALL);
        flow_drain(flows);
    }
}

TEST(multicast_slow_member_loses_the_newest_and_stalls_nobody)
{
    struct flow flow = multicast_flow(2);
    uint32_t first = flow.sent, number;
    int slow = flow.members[--flow.member_count];

    for (int i = 0; i < 30; i++) {
        flow_send(&flow, 100);
        flow_drain(&flow);
    }
    uint32_t held = 0;
    for (; recv(slow, &number, sizeof number, MSG_DONTWAIT) > 0; held++)
        CHECK_EQ(number, first + held);
    CHECK(held >= 200 && held <= 600);
    flow.member_count++;
    flow_warm(&flow);
}

static const struct device_case {
    const char *name, *any, *group;
    int level, interface, hops, loop;
} device_cases[] = {
    {"ipv4", "0.0.0.0", GROUP, SOL_IP, IP_MULTICAST_IF, IP_MULTICAST_TTL, IP_MULTICAST_LOOP},
    {"ipv6", "::", "ff15::1", SOL_IPV6, IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS,
     IPV6_MULTICAST_LOOP},
    {"link_local", "::", "ff12::1", SOL_IPV6, IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS,
     IPV6_MULTICAST_LOOP},
};

/* On a real device, with no hop allowed. */
static struct flow device_flow(const struct device_case *row)
{
    multicast_network();
    struct flow flow = {
        udp_bound(row->any, 0), endpoint(row->group, PORT), {udp_shared(row->any, PORT)}, 1, 0, 0};
    struct ip_mreqn device = {.imr_ifindex = (int)if_nametoindex("v0")};

    if (row->level == SOL_IP)
        OK(setsockopt(flow.sender, SOL_IP, IP_MULTICAST_IF, &device, sizeof device));
    else
        set_option(flow.sender, row->level, row->interface, device.imr_ifindex);
    set_option(flow.sender, row->level, row->hops, 0);
    membership(flow.members[0], MCAST_JOIN_GROUP, row->group, NULL, "v0");
    WAIT_UNTIL(sendto(flow.sender, "", 0, 0, &flow.to.any, flow.to.size) == 0);
    expect_numbered(flow.members[0], 0, 0);
    flow_warm(&flow);
    return flow;
}

TEST_EACH(multicast_loop_off_silences_local_members, device_cases)
{
    struct flow flow = device_flow(row);

    set_option(flow.sender, row->level, row->loop, 0);
    for (int i = 0; i < 30; i++, sleep_ms(1))
        send_numbered(flow.sender, &flow.to, 0, SMALL);
    expect_nothing(flow.members[0]);
    membership(flow.members[0], MCAST_LEAVE_GROUP, row->group, NULL, "v0");
    CHECK_EQ(get_option(flow.sender, row->level, row->loop), 0);
}

TEST_EACH(multicast_source_name_is_the_kernels, device_cases)
{
    struct flow flow = device_flow(row);
    struct endpoint names[2] = {{.size = sizeof names->v6}, {.size = sizeof names->v6}};
    char byte;

    flow_leave_unread(&flow, 1);
    OK(sendto(flow.sender, "", 1, MSG_MORE, &flow.to.any, flow.to.size));
    flow_send(&flow, 1);
    for (int i = 0; i < 2; i++)
        CHECK_EQ(recvfrom(flow.members[0], &byte, 1, 0, &names[i].any, &names[i].size), 1);
    CHECK_EQ(names[0].size, names[1].size);
    CHECK(memcmp(&names[0], &names[1], names->size) == 0);
}

TEST_EACH(multicast_other_hosts_get_everything, device_cases)
{
    struct flow flow = device_flow(row);
    int ready[2], go[2];
    char byte;

    OK(pipe(ready));
    OK(pipe(go));
    IN_CHILD (far) {
        enter_private_network();
        CHECK_EQ(write(ready[1], "", 1), 1);
        CHECK_EQ(read(go[0], &byte, 1), 1);
        shell("ip address add 10.9.0.2/24 dev v1 && ip link set v1 up");
        int fd = udp_bound(row->any, PORT);
        membership(fd, MCAST_JOIN_GROUP, row->group, NULL, "v1");
        CHECK_EQ(write(ready[1], "", 1), 1);
        while (recv(fd, &byte, 1, MSG_PEEK) == 0)
            CHECK_EQ(recv(fd, &byte, 1, 0) + write(ready[1], "", 1), 1);
        for (uint32_t i = 0; i < 100; i++)
            expect_numbered(fd, flow.sent + i, SMALL);
    }
    CHECK_EQ(read(ready[0], &byte, 1), 1);
    shell("ip link set v1 netns %d", far);
    CHECK_EQ(write(go[1], "", 1), 1);
    CHECK_EQ(read(ready[0], &byte, 1), 1);

    set_option(flow.sender, row->level, row->hops, 1);
    do /* until the link is up again */
        sendto(flow.sender, "", 0, 0, &flow.to.any, flow.to.size);
    while (!poll_one(ready[0], POLLIN, 5));
    while (recv(flow.members[0], &byte, 1, MSG_DONTWAIT) == 0)
        continue;
    for (int i = 0; i < 50; i++, sleep_ms(1)) {
        flow_send(&flow, 2);
        flow_drain(&flow);
    }
    CHECK_EQ(reap(far), 0);
}
