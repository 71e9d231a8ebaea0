/* Unicast datagrams between two hosts. */
#include <linux/if_packet.h>
#include <linux/net_tstamp.h>
#include <net/if.h>
#include <sys/epoll.h>

#include "proto/packet.h"
#include "udp.h"

TEST_ENDS_EACH(sizes, families)
{
    size_t full = 1500 - (size_t)row->headers;
    const size_t sizes[] = {full, 0, 1, 63, 99, 700, full + 1, 2, 9000, full, (size_t)row->largest,
                            3};
    int fd = udp_warmed(row);

    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
    meet();
    for (unsigned i = 0; is_client() && i < COUNT_OF(sizes); i++)
        udp_send(fd, endpoint(row->server, PORT), i, sizes[i]);
    meet();
    for (unsigned i = 0; is_server() && i < COUNT_OF(sizes); i++)
        udp_expect(fd, i, sizes[i]);
    if (is_server())
        CHECK_FAST_RECEIVED(fd, row->largest + 9000);
    else
        CHECK_FAST_SENT(fd, 64);
}

TEST_ENDS(jumbo_frames)
{
    shell("ip link set eth0 mtu 9000; nsenter -t %s -n ip link set port%d mtu 9000",
          getenv("SWITCH_PID"), 1 + is_server());
    meet();
    int fd = udp_warmed(IPV4);
    udp_burst(fd, endpoint(IPV4->server, PORT), 10, 8972);
    if (is_server())
        CHECK_FAST_RECEIVED(fd, 10 * 8972);
    else
        CHECK_FAST_SENT(fd, 8972);
}

/* Segmentation offload sends them as one frame. */
TEST_ENDS(segmented_send)
{
    int fd = udp_warmed(IPV4);

    if (is_client()) {
        set_option(fd, IPPROTO_UDP, 103 /* UDP_SEGMENT */, 100);
        udp_send(fd, endpoint(IPV4->server, PORT), 0, 1000);
    }
    meet();
    for (unsigned i = 0; is_server() && i < 10; i++)
        udp_expect(fd, i * 100, 100);
}

TEST_ENDS(names_and_times)
{
    int fd = udp_bind("::", PORT);
    struct timespec stamp = {0};

    set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
    set_option(fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    if (is_client()) {
        warm_sender(fd, endpoint("::ffff:10.7.0.2", PORT));
        meet();
        udp_send(fd, endpoint("::ffff:10.7.0.2", PORT), 0, 10);
        sleep_ms(20);
        meet();
        return;
    }
    warm_receiver(fd, true);
    uint64_t before = clock_read(CLOCK_REALTIME), fast = info_of(fd).received.fast_bytes;
    meet();
    meet();
    uint64_t after = clock_read(CLOCK_REALTIME);

    alignas(struct cmsghdr) char control[256];
    struct endpoint from, expected = endpoint("::ffff:10.7.0.1", PORT);
    struct msghdr message = {&from, sizeof from.v6, NULL, 0, control, sizeof control, 0};
    struct in6_pktinfo info = {0};
    CHECK_EQ(recvmsg(fd, &message, MSG_TRUNC), 10);
    CHECK_EQ(memcmp(&from, &expected, sizeof from.v6), 0);
    for (struct cmsghdr *each = CMSG_FIRSTHDR(&message); each; each = CMSG_NXTHDR(&message, each))
        memcpy(each->cmsg_level == SOL_SOCKET ? (void *)&stamp : &info, CMSG_DATA(each),
               each->cmsg_len - CMSG_LEN(0));
    expected = endpoint("::ffff:10.7.0.2", 0);
    CHECK(IN6_ARE_ADDR_EQUAL(&info.ipi6_addr, &expected.v6.sin6_addr));
    CHECK_EQ(info.ipi6_ifindex, if_nametoindex("eth0"));
    CHECK_GE(clock_from_timespec(stamp), before);
    CHECK_LE(clock_from_timespec(stamp), after - 10 * MILLISECOND);
    CHECK_EQ(info_of(fd).received.fast_messages > 0, fast > 0);
}

/* The kernel reports an adapter's stamps to a socket with either flag. */
static const struct {
    const char *name;
    int flag;
} hardware_stamps[] = {{"asked_for", SOF_TIMESTAMPING_RX_HARDWARE},
                       {"only_reported", SOF_TIMESTAMPING_RAW_HARDWARE}};

TEST_ENDS_EACH(hardware_stamps_are_left_to_the_kernel, hardware_stamps)
{
    int fd = udp_warmed(IPV4);

    if (is_server()) {
        set_option(fd, SOL_SOCKET, SO_TIMESTAMPING, row->flag);
        await_reason(fd, "option");
    }
    uint64_t fast = info_of(fd).received.fast_messages;
    udp_burst(fd, endpoint(IPV4->server, PORT), 100, 64);
    CHECK_EQ(info_of(fd).received.fast_messages, fast);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_TIMESTAMPING), is_server() ? row->flag : 0);
}

/* Sends datagram `number` as a raw frame, with `spoil` applied to its checksum. */
static void send_raw(unsigned number, uint16_t keep, uint16_t spoil)
{
    struct address from, to;
    struct endpoint client = endpoint(IPV4->client, PORT), server = endpoint(IPV4->server, PORT);
    uint16_t ip[(IPV4_HEADER_SIZE + UDP_HEADER_SIZE + 64) / 2] = {[10] = htons(PORT), htons(PORT)};
    struct sockaddr_ll link = {AF_PACKET, htons(0x800), (int)if_nametoindex("eth0"), .sll_halen = 6,
                               .sll_addr = {2, 7, 0, 0, 0, 2}};
    int fd = OK(socket(AF_PACKET, SOCK_DGRAM, 0));

    address_from_name(&client, client.size, &from);
    address_from_name(&server, server.size, &to);
    packet_start((uint8_t *)ip, IPPROTO_UDP, &from, &to);
    pattern_fill(ip + 14, number, 64);
    packet_seal((uint8_t *)ip, UDP_HEADER_SIZE + 64, 1);
    packet_finish((uint8_t *)ip, UDP_HEADER_SIZE + 64);
    ip[13] = (ip[13] & keep) ^ spoil;
    OK(sendto(fd, ip, sizeof ip, 0, (struct sockaddr *)&link, sizeof link));
    close(fd);
}

TEST_ENDS(checksums)
{
    int fd = udp_warmed(IPV4);

    if (is_client()) {
        send_raw(1, 0xffff, 0);
        send_raw(2, 0xffff, 0x10);
        send_raw(3, 0, 0);
    }
    meet();
    if (is_server()) {
        udp_expect(fd, 1, 64);
        udp_expect(fd, 3, 64);
        udp_expect_none(fd);
    }
}

TEST_ENDS(many_senders)
{
    enum {
        SENDERS = 256,
        ROUNDS = 4
    };
    int fd = udp_warmed(IPV4), senders[SENDERS] = {0};

    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
    for (int i = 0; is_client() && i < SENDERS; i++)
        senders[i] = udp_bind(IPV4->client, 0);
    long seen = udp_stack_count();
    for (int round = 0; round < ROUNDS; round++) {
        meet();
        for (int i = 0; is_client() && i < SENDERS; i++)
            udp_send(senders[i], endpoint(IPV4->server, PORT), 0, 20 + i);
        meet();
        bool heard[SENDERS] = {false};
        for (int i = 0; is_server() && i < SENDERS; i++) {
            long sender = OK(recv(fd, NULL, 0, MSG_TRUNC)) - 20;
            CHECK(sender >= 0 && sender < SENDERS && !heard[sender]);
            heard[sender] = true;
        }
    }
    if (is_server())
        CHECK_GE(udp_stack_count() - seen, SENDERS); /* the kernel had its say on each */
}

/* More than an AF_XDP socket or the ring holds, to a reader that is away. */
TEST_ENDS(reader_away)
{
    int fd = udp_warmed(IPV4);

    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20);
    meet();
    for (unsigned number = 0; is_client() && number < 8000; number++) {
        udp_send(fd, endpoint(IPV4->server, PORT), number, 1400);
        if (number % 100 == 0)
            sleep_ms(1); /* a veth's own queue is short */
    }
    meet();
    for (unsigned number = 0; is_server() && number < 8000; number++)
        udp_expect(fd, number, 1400);
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(overflow_drops_the_newest)
{
    int fd = udp_warmed(IPV4);
    unsigned kept = 0;
    char data[1000];

    set_option(fd, SOL_SOCKET, SO_RCVBUF, 10000);
    meet();
    for (unsigned number = 0; is_client() && number < 100; number++)
        udp_send(fd, endpoint(IPV4->server, PORT), number, sizeof data);
    meet();
    if (is_server()) {
        sleep_ms(30);
        for (; kept < 5; kept++)
            udp_expect(fd, kept, sizeof data);
        while (recv(fd, data, sizeof data, MSG_DONTWAIT) > 0)
            kept++;
        CHECK_LE(kept, 50);
    }
    udp_burst(fd, endpoint(IPV4->server, PORT), 3, 64);
}

static const struct wait {
    const char *name;
    enum {
        BLOCKING,
        POLL,
        EPOLL,
        EDGE
    } kind;
} waits[] = {{"blocking", BLOCKING}, {"poll", POLL}, {"epoll", EPOLL}, {"edge", EDGE}};

static void await_and_expect(const struct wait *wait, int set, int fd, unsigned number)
{
    char data[32];
    ssize_t size;

    while ((size = recv(fd, data, sizeof data, wait->kind == BLOCKING ? 0 : MSG_DONTWAIT)) < 0) {
        CHECK_EQ(errno, EAGAIN);
        if (wait->kind == POLL)
            CHECK_EQ(poll_one(fd, POLLIN, PATIENCE_MS), POLLIN);
        else
            CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
    }
    CHECK_EQ(size, sizeof data);
    pattern_check(data, number, sizeof data);
}

/* Bursts that arrive around the moment when the reader goes to sleep come whole and in order. */
TEST_ENDS_EACH(falling_asleep, waits)
{
    enum {
        ROUNDS = 600,
        BURST = 4
    };
    int fd = udp_warmed(IPV4), set = OK(epoll_create1(0));
    struct endpoint other = endpoint(is_client() ? IPV4->server : IPV4->client, PORT);
    struct epoll_event interest = {.events = EPOLLIN | (row->kind == EDGE ? EPOLLET : 0)};

    if (row->kind >= EPOLL)
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &interest));
    shunt_set_spin(10);
    for (unsigned number = 0; number < ROUNDS * BURST; number++) {
        bool last = number % BURST == BURST - 1;
        if (is_server()) {
            await_and_expect(row, set, fd, number);
            if (last)
                udp_send(fd, other, number, 32);
            continue;
        }
        for (uint64_t until = clock_now() + random() % (random() % 4 ? 1 : 30000);
             clock_now() < until;)
            cpu_relax();
        udp_send(fd, other, number, 32);
        if (last)
            await_and_expect(row, set, fd, number);
    }
    if (is_server())
        CHECK_FAST_RECEIVED(fd, 64 + 32);
}

/* Nothing is lost to a wait that is under way when its socket is promoted. */
TEST_ENDS_EACH(promoted_while_asleep, waits)
{
    int fd = udp_bind(IPV4->any, PORT), set = OK(epoll_create1(0));
    struct epoll_event interest = {.events = EPOLLIN | (row->kind == EDGE ? EPOLLET : 0)};

    if (row->kind >= EPOLL)
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &interest));
    if (is_server())
        shunt_promote(fd, 0);
    for (unsigned number = 0; number < 10; number++) {
        meet();
        if (is_server()) {
            await_and_expect(row, set, fd, number);
        } else {
            sleep_ms(25);
            udp_send(fd, endpoint(IPV4->server, PORT), number, 32);
        }
    }
}

TEST_ENDS_EACH(refused, families)
{
    struct endpoint server = endpoint(row->server, PORT);
    int fd = udp_warmed(row);

    if (is_server()) {
        close(fd);
        meet();
        meet();
        return;
    }
    OK(connect(fd, &server.any, server.size));
    meet();
    for (int round = 0; round < 2; round++) {
        CHECK_EQ(send(fd, "?", 1, 0), 1);
        CHECK_EQ(poll_one(fd, POLLIN, PATIENCE_MS), POLLERR);
        CHECK_ERRNO(round ? recv(fd, NULL, 0, MSG_DONTWAIT) : send(fd, "?", 1, 0), ECONNREFUSED);
    }
    meet();
}

TEST_ENDS(error_comes_before_data)
{
    struct endpoint client = endpoint(IPV4->client, PORT);
    int fd = udp_warmed(IPV4);

    if (is_client()) {
        for (unsigned number = 0; number < 2; number++)
            udp_send(fd, endpoint(IPV4->server, PORT), number, 64);
        close(fd);
    }
    meet();
    if (is_server()) {
        OK(connect(fd, &client.any, client.size));
        udp_expect(fd, 0, 64);
        udp_send(fd, client, 0, 64);
        WAIT_UNTIL(poll_one(fd, 0, 0) == POLLERR);
        CHECK_ERRNO(recv(fd, NULL, 0, 0), ECONNREFUSED);
        udp_expect(fd, 1, 64);
    }
    meet();
}

TEST_ENDS(connect_shuts_others_out)
{
    struct endpoint elsewhere = endpoint(IPV4->client, PORT + 1);
    int fd = udp_warmed(IPV4);

    if (is_server())
        OK(connect(fd, &elsewhere.any, elsewhere.size));
    meet();
    if (is_client())
        udp_send(fd, endpoint(IPV4->server, PORT), 0, 64);
    meet();
    udp_expect_none(fd);
}

TEST_ENDS(later_socket_takes_the_flow)
{
    struct endpoint client = endpoint(IPV4->client, PORT);
    int first = udp_join(IPV4, IPV4->group, PORT), fd = first;

    if (is_client()) {
        warm_sender(fd, endpoint(IPV4->server, PORT));
    } else {
        warm_receiver(fd, false);
        fd = udp_join(IPV4, IPV4->group, PORT);
        OK(connect(fd, &client.any, client.size));
    }
    udp_burst(fd, endpoint(IPV4->server, PORT), 5, 64);
    udp_expect_none(first);
}

TEST_ENDS(other_traffic_goes_on)
{
    int fd = udp_warmed(IPV4), stream = ends_connect();

    if (is_client())
        send_pattern(stream, 0, 1 << 20);
    else
        recv_pattern(stream, 0, 1 << 20);
    udp_burst(fd, endpoint(IPV4->server, PORT), 5, 64);
    if (is_dedicated())
        shell("ip link show eth0 | grep -q ' xdp '");
}
