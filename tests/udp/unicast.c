#include "udp.h"

#include <grp.h>
#include <netinet/udp.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

static const struct family {
    const char *name, *sender, *receiver, *to, *seen_as;
    size_t largest;
} families[] = {
    {"ipv4", "127.0.0.2", "127.0.0.1", "127.0.0.1", "127.0.0.2", 65507},
    {"ipv6", "::1", "::1", "::1", "::1", 65527},
    {"wildcards", "0.0.0.0", "0.0.0.0", "127.0.0.9", "127.0.0.1", 65507},
    {"to_the_wildcard", "0.0.0.0", "0.0.0.0", "0.0.0.0", "127.0.0.1", 65507},
    {"to_dual_stack", "0.0.0.0", "::", "127.0.0.1", "::ffff:127.0.0.1", 65507},
    {"from_dual_stack", "::", "127.0.0.1", "::ffff:127.0.0.1", "127.0.0.1", 65507},
};

static struct flow flow_of(const struct family *family)
{
    struct flow flow = {.sender = udp_bound(family->sender, 0),
                        .to = endpoint(family->to, PORT),
                        .members = {udp_bound(family->receiver, PORT)},
                        .member_count = 1};

    flow_warm(&flow);
    return flow;
}

static int unread(int fd)
{
    int size = -1;

    OK(ioctl(fd, FIONREAD, &size));
    return size;
}

TEST_EACH(unicast_every_size_arrives_whole, families)
{
    struct flow flow = flow_of(row);
    const size_t sizes[] = {0, 1, 15, 16, 17, 1472, 1473, 8972, row->largest};
    static char data[65536];

    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        UNTIL_FAST (flow.members[0], 1) {
            send_numbered(flow.sender, &flow.to, i, sizes[i]);
            CHECK_EQ(poll_one(flow.members[0], POLLIN, 0), POLLIN);
            CHECK_EQ(unread(flow.members[0]), sizes[i]);
            expect_numbered(flow.members[0], i, sizes[i]);
        }
    }
    CHECK_ERRNO(sendto(flow.sender, data, row->largest + 1, 0, &flow.to.any, flow.to.size),
                EMSGSIZE);
    flow_warm(&flow);
}

TEST_EACH(unicast_names_its_source, families)
{
    struct flow flow = flow_of(row);
    struct endpoint wanted = endpoint(row->seen_as, port_of(flow.sender));

    for (socklen_t room = 0; room <= 32; room += 4) {
        UNTIL_FAST (flow.members[0], 1) {
            char name[40], byte;
            socklen_t size = room;
            memset(name, '?', sizeof name);
            flow_send(&flow, 1);
            CHECK_EQ(recvfrom(flow.members[0], &byte, 1, 0, (struct sockaddr *)name, &size), 1);
            CHECK_EQ(size, wanted.size);
            CHECK(memcmp(name, &wanted, min_u64(room, size)) == 0);
            CHECK_EQ(name[min_u64(room, size)], '?');
        }
    }
}

TEST(unicast_turns_hot_by_itself)
{
    struct flow flow = {.sender = OK(socket(AF_INET, SOCK_DGRAM, 0)),
                        .to = endpoint("127.0.0.1", PORT),
                        .members = {udp_bound("0.0.0.0", PORT)},
                        .member_count = 1};

    flow_leave_unread(&flow, 50);
    flow_drain(&flow);
    CHECK_FAST_RECEIVED(flow.members[0], 50 * SMALL);
}

TEST(unicast_peek_and_truncation)
{
    struct flow flow = unicast_flow("127.0.0.1");
    int fd = flow.members[0];
    char head[4], tail[6];
    struct iovec iov[] = {{head, sizeof head}, {NULL, 0}, {tail, sizeof tail}};
    struct msghdr message = {.msg_iov = iov, .msg_iovlen = 3};

    flow_leave_unread(&flow, 4);
    CHECK_EQ(recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC), SMALL);
    CHECK_EQ(recvmsg(fd, &message, MSG_PEEK), 10);
    CHECK_EQ(message.msg_flags, MSG_TRUNC);
    CHECK_EQ(read(fd, head, 0), 0);
    CHECK_EQ(recvmsg(fd, &message, MSG_TRUNC | MSG_WAITALL), SMALL);
    CHECK(memcmp(head, &flow.taken, sizeof head) == 0);
    pattern_check(tail, flow.taken + sizeof head, sizeof tail);
    CHECK_EQ(recv(fd, head, 0, 0), 0);
    CHECK_EQ(readv(fd, iov, 3), 10);
    flow.taken += 3;
    flow_drain(&flow);
}

/* An older datagram that turns up later must not take the place of the one that was shown. */
TEST(unicast_what_was_peeked_comes_next)
{
    struct flow flow = unicast_flow("127.0.0.1");
    uint32_t shown, taken;

    for (int round = 0; round < 300; round++) {
        int cold = udp_bound("127.0.0.1", 0);
        send_numbered(cold, &flow.to, 1 << 30, 8);
        OK(close(cold));
        flow_send(&flow, 1);
        for (int i = 0; i < 2; i++) {
            int size = unread(flow.members[0]);
            CHECK_EQ(recv(flow.members[0], &shown, 4, MSG_PEEK | MSG_TRUNC), size);
            CHECK_EQ(recv(flow.members[0], &taken, 4, MSG_TRUNC), size);
            CHECK_EQ(taken, shown);
            CHECK_EQ(taken, i ? flow.sent - 1 : 1 << 30);
        }
    }
}

TEST(unicast_batches)
{
    struct flow flow = unicast_flow("::1");
    struct mmsghdr out[32], in[40];
    struct iovec iov[40];
    uint32_t numbers[40];

    UNTIL_FAST (flow.members[0], 32) {
        for (uint32_t i = 0; i < 40; i++) {
            numbers[i] = i;
            iov[i] = (struct iovec){&numbers[i], sizeof *numbers};
            in[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &iov[i], .msg_iovlen = 1}};
            out[i % 32].msg_hdr =
                (struct msghdr){&flow.to, flow.to.size, &iov[i % 32], 1, NULL, 0, 0};
        }
        CHECK_EQ(sendmmsg(flow.sender, out, 32, 0), 32);
        memset(numbers, 0xff, sizeof numbers);
        CHECK_EQ(recvmmsg(flow.members[0], in, 40, MSG_WAITFORONE, NULL), 32);
        for (uint32_t i = 0; i < 32; i++) {
            CHECK_EQ(numbers[i], i);
            CHECK_EQ(in[i].msg_len, sizeof *numbers);
            CHECK_EQ(out[i].msg_len, sizeof *numbers);
        }
    }
}

/* A control message, or MSG_MORE, sends one datagram through the kernel. */
TEST(unicast_keeps_its_order_across_both_ways)
{
    struct flow flow = unicast_flow("127.0.0.1");
    char data[SMALL];

    UNTIL_FAST (flow.members[0], 30) {
        for (int i = 0; i < 20; i++) {
            flow_send(&flow, 2);
            pattern_fill(data, flow.sent, sizeof data);
            memcpy(data, &flow.sent, sizeof flow.sent);
            flow.sent++;
            CHECK_EQ(sendto(flow.sender, data, 9, MSG_MORE, &flow.to.any, flow.to.size), 9);
            CHECK_EQ(sendto(flow.sender, data + 9, SMALL - 9, 0, &flow.to.any, flow.to.size),
                     SMALL - 9);
        }
        flow_drain(&flow);
    }
}

/* Long runs through the kernel are read without a look at each datagram. */
TEST(unicast_keeps_its_order_behind_a_kernel_backlog)
{
    struct flow flow = unicast_flow("127.0.0.1");

    set_option(flow.members[0], SOL_SOCKET, SO_RCVBUF, 1 << 20);
    flow_warm(&flow);
    UNTIL_FAST (flow.members[0], 2) {
        for (int run = 1; run < 120; run += 17) {
            for (int i = 0; i < run; i++) {
                OK(sendto(flow.sender, "", 0, MSG_MORE, &flow.to.any, flow.to.size));
                flow_send(&flow, 1);
            }
            flow_send(&flow, 1);
            if (flow.sent - flow.taken > 120)
                flow_drain(&flow);
        }
        flow_drain(&flow);
    }
    CHECK_EQ(get_option(flow.members[0], SOL_SOCKET, SO_PEEK_OFF), -1);
}

TEST(unicast_senders_merge_by_time)
{
    struct flow flows[5] = {unicast_flow("127.0.0.1")};

    for (int i = 1; i < 5; i++) {
        flows[i] = flows[0];
        flows[i].sender = udp_bound("127.0.0.1", 0);
        flow_warm(&flows[i]);
    }
    UNTIL_FAST (flows->members[0], 100) {
        for (uint32_t i = 0; i < 100; i++)
            send_numbered(flows[random() % 5].sender, &flows->to, i, SMALL);
        for (uint32_t i = 0; i < 100; i++)
            expect_numbered(flows->members[0], i, SMALL);
    }
}

TEST(unicast_one_socket_reaches_many)
{
    struct flow flows[40];
    int sender = udp_bound("127.0.0.1", 0);

    for (int i = 0; i < 40; i++) {
        flows[i] = (struct flow){
            sender, endpoint("127.0.0.1", PORT + i), {udp_bound("0.0.0.0", PORT + i)}, 1, 0, 0};
        shunt_promote(flows[i].members[0], 0);
    }
    uint64_t began = clock_now(), before;
    do {
        before = fast_sent(sender);
        for (int i = 0; i < 40; i++)
            flow_send(&flows[i], 1);
        for (int i = 0; i < 40; i++)
            flow_drain(&flows[i]);
    } while (try_again(fast_sent(sender) - before, 40, began));
}

TEST(unicast_close_is_refused_and_the_port_passes_on)
{
    struct flow flow = unicast_flow("127.0.0.1");

    OK(connect(flow.sender, &flow.to.any, flow.to.size));
    flow.to.size = 0;
    for (int round = 0; round < 3; round++) {
        flow_warm(&flow);
        OK(close(flow.members[0]));
        CHECK_EQ(write(flow.sender, "", 1), 1);
        CHECK_EQ(poll_one(flow.sender, POLLIN, 0), POLLERR);
        CHECK_ERRNO(write(flow.sender, "", 1), ECONNREFUSED);
        flow.members[0] = udp_bound("127.0.0.1", PORT);
        flow_send(&flow, 1);
        flow_drain(&flow);
    }
}

TEST(unicast_refusal_comes_before_unread_datagrams)
{
    struct flow flow = unicast_flow("127.0.0.1");
    struct endpoint back = endpoint("127.0.0.1", port_of(flow.sender));
    char byte;

    OK(connect(flow.members[0], &back.any, back.size));
    flow_warm(&flow);
    flow_leave_unread(&flow, 3);
    CHECK_EQ(recv(flow.members[0], &byte, 1, MSG_PEEK), 1);
    OK(close(flow.sender));
    CHECK_EQ(write(flow.members[0], "", 1), 1);
    CHECK_ERRNO(read(flow.members[0], &byte, 1), ECONNREFUSED);
    flow_drain(&flow);
}

TEST(unicast_connected_socket_takes_its_peer_from_a_shared_port)
{
    struct flow peer = {udp_bound("127.0.0.1", 0),
                        endpoint("127.0.0.1", PORT),
                        {udp_shared("127.0.0.1", PORT)},
                        1,
                        0,
                        0};
    struct flow rest = peer;
    struct endpoint name = endpoint("127.0.0.1", port_of(peer.sender));

    rest.sender = udp_bound("127.0.0.1", 0);
    flow_warm(&peer);
    flow_warm(&rest);
    peer.members[0] = udp_shared("127.0.0.1", PORT);
    OK(connect(peer.members[0], &name.any, name.size));
    for (int round = 0; round < 2; round++) {
        flow_send(&peer, 5);
        flow_send(&rest, 5);
        flow_drain(&peer);
        flow_drain(&rest);
        flow_warm(&peer);
        flow_warm(&rest);
    }
}

TEST(unicast_connect_shuts_other_senders_out)
{
    struct flow flow = unicast_flow("127.0.0.1");
    struct endpoint other = endpoint("127.0.0.1", 9);

    flow_leave_unread(&flow, 3);
    OK(connect(flow.members[0], &other.any, other.size));
    send_numbered(flow.sender, &flow.to, 0, SMALL);
    flow_drain(&flow);
}

/* Which socket gets a flow is the kernel's choice, and MSG_MORE lets us ask for it. */
static int receiver_of(int sender, const struct endpoint *to, const int *fds, int count, bool ask)
{
    char byte;

    if (ask)
        OK(sendto(sender, "", 0, MSG_MORE, &to->any, to->size));
    send_numbered(sender, to, 0, 1);
    /* Before Linux 6.5 a busy host may deliver it after the send has returned. */
    int at = 0;
    WAIT_UNTIL(recv(fds[at = (at + 1) % count], &byte, 1, MSG_DONTWAIT) == 1);
    return at;
}

TEST(unicast_reuseport_follows_the_kernels_choice)
{
    struct endpoint to = endpoint("127.0.0.1", PORT);
    int fds[4], senders[8];

    for (int i = 0; i < 8; i++)
        shunt_promote(senders[i] = udp_bound("127.0.0.1", 0), 0);
    for (int count = 1; count <= 4; count++) {
        int fd = fds[count - 1] = OK(socket(AF_INET, SOCK_DGRAM, 0));
        set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1);
        OK(bind(fd, &to.any, to.size));
        shunt_promote(fd, 0);
        for (int i = 0; i < 8; i++) {
            int chosen = receiver_of(senders[i], &to, fds, count, true);
            UNTIL_FAST (fds[chosen], 1)
                CHECK_EQ(receiver_of(senders[i], &to, fds, count, false), chosen);
        }
    }
}

TEST(unicast_option_that_needs_the_kernel_loses_nothing)
{
    struct flow flow = unicast_flow("127.0.0.1");

    flow_leave_unread(&flow, 10);
    set_option(flow.members[0], SOL_IP, IP_RECVTTL, 1);
    flow_send(&flow, 10);
    flow_drain(&flow);
    await_reason(flow.members[0], "option");
}

TEST(unicast_segments_stay_segments)
{
    struct flow flow = unicast_flow("127.0.0.1");
    char data[100];

    set_option(flow.sender, SOL_UDP, UDP_SEGMENT, 40);
    send_numbered(flow.sender, &flow.to, 0, sizeof data);
    for (int left = sizeof data; left > 0; left -= 40)
        CHECK_EQ(read(flow.members[0], data, sizeof data), min_u64(40, (uint64_t)left));
}

TEST(unicast_to_another_host_stays_on_the_kernel)
{
    multicast_network();
    struct flow flow = unicast_flow("0.0.0.0");
    struct endpoint away = endpoint("10.9.0.2", PORT);

    for (int i = 0; i < 40; i++, sleep_ms(1))
        send_numbered(flow.sender, &away, 0, SMALL);
    expect_nothing(flow.members[0]);
}

TEST(unicast_firewall_rule_added_later_takes_hold)
{
    struct flow flow = unicast_flow("127.0.0.1");
    int dropped_in_a_row = 0;
    char byte;

    shell("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
          "add rule inet t c udp dport %d drop'",
          PORT);
    for (uint64_t began = clock_now(); dropped_in_a_row < 50; sleep_ms(2)) {
        CHECK_LE(clock_now() - began, PATIENCE_MS * MILLISECOND);
        flow_send(&flow, 1);
        dropped_in_a_row =
            recv(flow.members[0], &byte, 1, MSG_DONTWAIT) < 0 ? dropped_in_a_row + 1 : 0;
    }
}

TEST(unicast_in_place_lasts_until_the_next_receive)
{
    struct flow flow = unicast_flow("127.0.0.1");
    char buffer[SMALL];

    flow_leave_unread(&flow, 1);
    struct iovec iov = {buffer, sizeof buffer};
    struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};
    CHECK_EQ(shunt_receive_in_place(flow.members[0], &message, 0), SMALL);
    CHECK_EQ(iov.iov_base != buffer, fast_expected());
    CHECK_EQ(poll_one(flow.members[0], POLLIN, 0), 0);

    flow_send(&flow, 2000); /* several laps of the log, if it could be overwritten */
    CHECK(memcmp(iov.iov_base, &flow.taken, 4) == 0);
    pattern_check((char *)iov.iov_base + 4, flow.taken + 4, SMALL - 4);
    expect_numbered(flow.members[0], flow.taken + 1, SMALL);
}

/* Receive steering hands each packet to another core, so it arrives after its send has returned, as
 * on a busy host before Linux 6.5. With IP_MTU_DISCOVER each new size is the kernel's to judge. */
TEST(unicast_keeps_its_order_when_the_kernel_delivers_late)
{
    cpu_set_t cores;
    int here = sched_getcpu(), other = 0;

    OK(sched_getaffinity(0, sizeof cores, &cores));
    while (other < 32 && (other == here || !CPU_ISSET(other, &cores)))
        other++;
    if (other == 32 || setgroups(0, NULL) != 0)
        skip("needs root and a second core, to steer packets");
    shell("unshare --mount sh -c 'mount -t sysfs sysfs /sys && "
          "echo %x > /sys/class/net/lo/queues/rx-0/rps_cpus'",
          1u << other);
    struct flow flow = {udp_bound("127.0.0.1", 0),
                        endpoint("127.0.0.1", PORT),
                        {udp_bound("127.0.0.1", PORT)},
                        1,
                        0,
                        0};
    set_option(flow.sender, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    flow_warm(&flow);
    stay_on_core(here);

    size_t size = SMALL;
    UNTIL_FAST (flow.members[0], 100) {
        for (int i = 0; i < 200; i++) {
            send_numbered(flow.sender, &flow.to, 0, ++size);
            send_numbered(flow.sender, &flow.to, 1, SMALL);
            expect_numbered(flow.members[0], 0, size);
            expect_numbered(flow.members[0], 1, SMALL);
        }
    }
}
