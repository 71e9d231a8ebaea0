/* Groups that span hosts. */
#include <net/if.h>
#include <sys/epoll.h>

#include "support/idler.h"
#include "udp.h"

static int warmed(const struct family *family)
{
    int fd = is_client() ? udp_bind(family->any, 0) : udp_join(family, family->group, PORT);

    if (is_client())
        warm_sender(fd, endpoint(family->group, PORT));
    else
        warm_receiver(fd, false);
    return fd;
}

TEST_ENDS_EACH(group_sizes, families)
{
    int fd = warmed(row);

    udp_burst(fd, endpoint(row->group, PORT), 20, 0);
    udp_burst(fd, endpoint(row->group, PORT), 20, 1000);
    udp_burst(fd, endpoint(row->group, PORT), 1, (size_t)row->largest);
    if (is_server())
        CHECK_FAST_RECEIVED(fd, 20000 + row->largest);
    else
        CHECK_FAST_SENT(fd, 1000);
}

/* One more member is in another process, and one is never promoted. */
TEST_ENDS(members_share_a_group)
{
    struct endpoint group = endpoint(IPV4->group, PORT);
    int fd = warmed(IPV4);

    if (is_client()) {
        warm_sender(fd, group);
        udp_burst(fd, group, 50, 100);
        return;
    }
    int plain = udp_join(IPV4, IPV4->group, PORT);
    IN_CHILD (child) {
        int own = udp_join(IPV4, IPV4->group, PORT);
        warm_receiver(own, false);
        udp_burst(own, group, 50, 100);
        CHECK_FAST_RECEIVED(own, 5000);
    }
    CHECK_EQ(reap(child), 0);
    for (int member = fd; member; member = member == fd ? plain : 0) {
        while (recv(member, NULL, 0, MSG_PEEK | MSG_TRUNC) == 64)
            udp_expect(member, 0, 64);
        for (unsigned number = 0; number < 50; number++)
            udp_expect(member, number, 100);
        udp_expect_none(member);
    }
}

TEST_ENDS(leaving_and_blocking)
{
    struct endpoint group = endpoint(IPV4->group, PORT);
    struct ip_mreq_source source = {group.v4.sin_addr, endpoint(IPV4->server, 0).v4.sin_addr,
                                    endpoint(IPV4->client, 0).v4.sin_addr};
    static const int steps[] = {IP_BLOCK_SOURCE, IP_UNBLOCK_SOURCE, IP_DROP_MEMBERSHIP,
                                IP_ADD_SOURCE_MEMBERSHIP};
    int fd = warmed(IPV4);

    for (unsigned step = 0; step < COUNT_OF(steps); step++) {
        if (is_server())
            OK(setsockopt(fd, IPPROTO_IP, steps[step], &source,
                          steps[step] == IP_DROP_MEMBERSHIP ? sizeof(struct ip_mreq)
                                                            : sizeof source));
        meet();
        if (is_client())
            udp_send(fd, group, step, 64);
        meet();
        if (is_server() && step % 2)
            udp_expect(fd, step, 64);
        else
            udp_expect_none(fd);
        meet();
    }
}

TEST_ENDS_EACH(local_member_hears_the_sender, families)
{
    struct endpoint group = endpoint(row->group, PORT);
    int fd = warmed(row);

    if (is_server()) {
        meet();
        return;
    }
    int member = udp_join(row, row->group, PORT);
    WAIT_UNTIL((udp_send(fd, group, 0, 10), recv(member, NULL, 0, MSG_DONTWAIT) == 0));
    for (unsigned number = 1; number < 20; number++)
        udp_send(fd, group, number, 10);
    for (unsigned number = 1; number < 20; number++)
        udp_expect(member, number, 10);

    uint64_t before = info_of(fd).sent.fast_bytes;
    set_option(fd, row == IPV4 ? IPPROTO_IP : IPPROTO_IPV6,
               row == IPV4 ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, 0);
    for (unsigned number = 0; number < 20; number++)
        udp_send(fd, group, number, 10);
    udp_expect_none(member);
    CHECK_FAST_SENT(fd, before + 10);
    meet();
}

TEST_ENDS(group_packet_info)
{
    int fd = warmed(IPV4);
    alignas(struct cmsghdr) char control[64];
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    struct in_pktinfo info;

    set_option(fd, IPPROTO_IP, IP_PKTINFO, 1);
    meet();
    if (is_client())
        udp_send(fd, endpoint(IPV4->group, PORT), 0, 64);
    meet();
    if (is_client())
        return;
    OK(recvmsg(fd, &message, 0));
    memcpy(&info, CMSG_DATA((struct cmsghdr *)control), sizeof info);
    CHECK_EQ(info.ipi_ifindex, if_nametoindex("eth0"));
    CHECK_EQ(info.ipi_addr.s_addr, endpoint(IPV4->group, 0).v4.sin_addr.s_addr);
    CHECK_EQ(info.ipi_spec_dst.s_addr, endpoint(IPV4->server, 0).v4.sin_addr.s_addr);
}

/* Returns whether every datagram of the round came by the expected path. */
static bool read_round(int set, const int *fds, unsigned count, unsigned round)
{
    bool fast = true;

    for (unsigned left = count; left; left--) {
        struct epoll_event event;
        CHECK_EQ(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
        int fd = fds[event.data.u32];
        uint64_t before = info_of(fd).received.fast_messages;
        udp_expect(fd, round + event.data.u32, 64);
        fast &= !fast_expected() || info_of(fd).received.fast_messages > before;
    }
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 0), 0);
    return fast;
}

TEST_ENDS(hundred_groups_on_epoll)
{
    enum {
        GROUPS = 100
    };
    int fds[GROUPS], set = OK(epoll_create1(0)), sender = udp_bind(IPV4->any, 0);
    struct endpoint groups[GROUPS];

    for (unsigned i = 0; i < GROUPS; i++) {
        char name[32];
        snprintf(name, sizeof name, "239.7.1.%u", i);
        groups[i] = endpoint(name, PORT + (int)i);
        if (is_client())
            continue;
        fds[i] = udp_join(IPV4, name, PORT + (int)i);
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fds[i], &(struct epoll_event){EPOLLIN, {.u32 = i}}));
        shunt_promote(fds[i], 0);
    }
    for (unsigned round = 0, good = 0; good < 3; round++) {
        CHECK_LE(round, 1000);
        meet();
        for (unsigned i = 0; is_client() && i < GROUPS; i++)
            udp_send(sender, groups[i], round + i, 64);
        meet();
        bool fast = is_client() || read_round(set, fds, GROUPS, round);
        good += trade(fast) && fast;
        sleep_ms(2);
    }
}

/* The stream and the feed share the process's ring. */
TEST_ENDS(idle_thread_ignores_a_busy_feed)
{
    enum {
        MESSAGES = 10,
        BURST = 50
    };
    int stream = ends_promoted(), fd = warmed(IPV4);
    unsigned datagrams = 0;
    struct idler idler;

    if (is_server())
        idler_start(&idler, stream, MESSAGES);
    for (int message = 0; message < MESSAGES; message++) {
        uint64_t until = clock_now() + 100 * MILLISECOND;
        for (bool more = true; more; datagrams += BURST) {
            udp_burst(fd, endpoint(IPV4->group, PORT), BURST, 64);
            more = clock_now() < until;
            more &= trade(more);
        }
        if (is_client())
            send_pattern(stream, 0, 1);
    }
    if (is_server()) {
        idler_finish(&idler, datagrams);
        CHECK_FAST_RECEIVED(fd, datagrams / 2 * 64);
        CHECK_FAST_RECEIVED(stream, MESSAGES);
    }
    meet();
}
