/* Control messages. */
#include "udp.h"

#include <linux/errqueue.h>
#include <linux/net_tstamp.h>

#define SOFTWARE_STAMPS (SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE)

struct received {
    struct msghdr message;
    struct iovec iov;
    uint32_t number;
    alignas(struct cmsghdr) char control[256];
};

static void prepare(struct received *got, size_t room)
{
    *got = (struct received){.iov = {&got->number, sizeof got->number}};
    got->message = (struct msghdr){NULL, 0, &got->iov, 1, got->control, room, 0};
}

static long receive(int fd, struct received *got, size_t room, int flags)
{
    prepare(got, room);
    return recvmsg(fd, &got->message, flags);
}

static void *find_control(struct msghdr *message, int level, int type)
{
    for (struct cmsghdr *at = CMSG_FIRSTHDR(message); at; at = CMSG_NXTHDR(message, at))
        if (at->cmsg_level == level && at->cmsg_type == type)
            return CMSG_DATA(at);
    return NULL;
}

static const struct stamp_case {
    const char *name;
    int option, value;
} stamp_cases[] = {
    {"timestamp", SO_TIMESTAMP, 1},
    {"timestampns", SO_TIMESTAMPNS, 1},
    {"timestamping", SO_TIMESTAMPING, SOFTWARE_STAMPS},
};

static uint64_t stamp_of(struct msghdr *message, int option)
{
    const struct timespec *time = find_control(message, SOL_SOCKET, option);

    CHECK(time);
    return (uint64_t)time->tv_sec * SECOND +
           (uint64_t)time->tv_nsec * (option == SO_TIMESTAMP ? 1000 : 1);
}

/* The kernel turns its stamps on a moment after the first socket asks. */
static void await_stamps(void)
{
    struct endpoint to = endpoint("127.0.0.1", PORT + 1);
    int fd = udp_bound("127.0.0.1", PORT + 1);
    struct received got;

    set_option(fd, SOL_SOCKET, SO_TIMESTAMPING, SOFTWARE_STAMPS);
    WAIT_UNTIL(
        (send_numbered(fd, &to, 0, 4), receive(fd, &got, 256, 0), got.message.msg_controllen));
}

TEST_EACH(stamps_are_the_time_of_arrival, stamp_cases)
{
    struct flow flow = unicast_flow("127.0.0.1");
    struct received got[3];
    struct mmsghdr batch[3];
    uint64_t times[4];

    await_stamps();
    set_option(flow.members[0], SOL_SOCKET, row->option, row->value);
    flow_warm(&flow);
    UNTIL_FAST (flow.members[0], 3) {
        for (int i = 0; i < 3; i++) {
            times[i] = clock_read(CLOCK_REALTIME) / 1000 * 1000;
            flow_send(&flow, 1);
            times[i + 1] = clock_read(CLOCK_REALTIME);
            sleep_ms(i == 2 ? 20 : 1);
            prepare(&got[i], sizeof got->control);
            batch[i].msg_hdr = got[i].message;
        }
        CHECK_EQ(recvmmsg(flow.members[0], batch, 3, 0, NULL), 3);
        for (int i = 0; i < 3; i++) {
            CHECK_GE(stamp_of(&batch[i].msg_hdr, row->option), times[i]);
            CHECK_LE(stamp_of(&batch[i].msg_hdr, row->option), times[i + 1]);
        }
    }
}

TEST(stamp_of_one_send_is_queued_once)
{
    struct flow flow = unicast_flow("127.0.0.1"),
                back = {flow.members[0],
                        endpoint("127.0.0.1", port_of(flow.sender)),
                        {flow.sender},
                        1,
                        0,
                        0};
    struct received got;

    set_option(flow.sender, SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_SOFTWARE);
    flow_warm(&back);
    flow_warm(&flow);
    prepare(&got, CMSG_SPACE(sizeof(int)));
    got.message.msg_name = &flow.to;
    got.message.msg_namelen = flow.to.size;
    struct cmsghdr *request = CMSG_FIRSTHDR(&got.message);
    *request = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SO_TIMESTAMPING};
    memcpy(CMSG_DATA(request), &(int){SOF_TIMESTAMPING_TX_SOFTWARE}, sizeof(int));

    flow_send(&flow, 1);
    CHECK_EQ(sendmsg(flow.sender, &got.message, 0), 4);
    flow_send(&flow, 1);
    CHECK_EQ(poll_one(flow.sender, POLLIN, PATIENCE_MS), POLLERR);
    OK(receive(flow.sender, &got, sizeof got.control, MSG_ERRQUEUE));
    CHECK(stamp_of(&got.message, SO_TIMESTAMPING));
    CHECK(!find_control(&got.message, SOL_IP, IP_PKTINFO));
    CHECK_ERRNO(receive(flow.sender, &got, sizeof got.control, MSG_ERRQUEUE), EAGAIN);
}

static const struct layout_case {
    const char *name, *sender, *receiver, *to;
    bool stamps, v4, v6;
} layout_cases[] = {
    {"none", "0.0.0.0", "0.0.0.0", "127.0.0.5", false, false, false},
    {"ipv4", "0.0.0.0", "0.0.0.0", "127.0.0.5", true, true, false},
    {"own_address", "0.0.0.0", "0.0.0.0", "10.9.0.1", false, true, false},
    {"multicast", "0.0.0.0", "0.0.0.0", GROUP, false, true, false},
    {"ipv6", "::", "::", "fd09::1", true, true, true},
    {"dual_stack", "0.0.0.0", "::", "127.0.0.5", false, true, true},
    {"dual_stack_ipv4_only", "0.0.0.0", "::", "127.0.0.5", false, true, false},
};

static struct flow layout_flow(const struct layout_case *row, int port)
{
    int fd = strcmp(row->to, GROUP) ? udp_bound(row->receiver, port) : udp_member(GROUP, port);

    set_option(fd, SOL_SOCKET, SO_TIMESTAMPNS, row->stamps);
    set_option(fd, SOL_SOCKET, SO_TIMESTAMPING, row->stamps ? SOFTWARE_STAMPS : 0);
    set_option(fd, SOL_IP, IP_PKTINFO, row->v4);
    if (row->v6)
        set_option(fd, SOL_IPV6, IPV6_RECVPKTINFO, 1);
    return (struct flow){udp_bound(row->sender, 0), endpoint(row->to, port), {fd}, 1, 0, 0};
}

static void receive_without_times(struct flow *flow, struct received *got, size_t room)
{
    CHECK_EQ(receive(flow->members[0], got, room, 0), 4);
    for (struct cmsghdr *at = CMSG_FIRSTHDR(&got->message); at; at = CMSG_NXTHDR(&got->message, at))
        if (at->cmsg_level == SOL_SOCKET)
            memset(CMSG_DATA(at), 0, min_u64(at->cmsg_len - CMSG_LEN(0), sizeof(struct timespec)));
}

/* A twin that is too cold to leave the kernel is the oracle, for every size of buffer. */
TEST_EACH(control_messages_equal_the_kernels, layout_cases)
{
    multicast_network();
    await_stamps();
    struct flow flow = layout_flow(row, PORT), twin = layout_flow(row, PORT + 2);
    struct received wanted, got[2];

    flow_warm(&flow);
    for (size_t room = 0; room < 200; room += 5) {
        flow_send(&twin, 1);
        receive_without_times(&twin, &wanted, room);
        flow_leave_unread(&flow, 1);
        OK(sendto(flow.sender, "", 1, MSG_MORE, &flow.to.any, flow.to.size));
        flow_send(&flow, 1);
        for (int i = 0; i < 2; i++) {
            receive_without_times(&flow, &got[i], room);
            CHECK_EQ(got[i].message.msg_flags, wanted.message.msg_flags);
            CHECK_EQ(got[i].message.msg_controllen, wanted.message.msg_controllen);
            CHECK(memcmp(got[i].control, wanted.control, sizeof wanted.control) == 0);
        }
        flow.taken = flow.sent;
    }
    CHECK_EQ(fast_sent(twin.sender), 0);
    CHECK_EQ(get_option(flow.members[0], SOL_IP, IP_PKTINFO), row->v4);
    CHECK_EQ(get_option(flow.members[0], SOL_SOCKET, SO_TIMESTAMPING),
             row->stamps ? SOFTWARE_STAMPS : 0);
    if (*row->receiver == ':')
        CHECK_EQ(get_option(flow.members[0], SOL_IPV6, IPV6_RECVPKTINFO), row->v6);
}

TEST(drops_at_a_full_buffer_are_counted)
{
    struct flow flow = unicast_flow("127.0.0.1");
    int fd = flow.members[0];
    uint32_t dropped = 0;
    struct received got;

    set_option(fd, SOL_SOCKET, SO_RCVBUF, 8192);
    set_option(fd, SOL_SOCKET, SO_RXQ_OVFL, 1);
    for (int round = 0; round < 3; round++) {
        flow_warm(&flow);
        flow_send(&flow, 200);
        uint32_t held = 0;
        for (; receive(fd, &got, sizeof got.control, MSG_DONTWAIT) > 0; held++)
            CHECK_EQ(got.number, flow.taken + held);
        CHECK(held >= 16 && held <= 44); /* the kernel's 19 or so, at most twice */
        dropped += 200 - held;

        UNTIL_FAST (fd, 1) {
            flow_send(&flow, 1);
            CHECK_EQ(receive(fd, &got, sizeof got.control, 0), 4);
            const uint32_t *count = find_control(&got.message, SOL_SOCKET, SO_RXQ_OVFL);
            CHECK(count);
            CHECK_EQ(*count, dropped);
        }
        flow.taken = flow.sent;
    }
}
