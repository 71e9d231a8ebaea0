#include "udp.h"

#include <net/if.h>

#define LARGEST 65536

static int make(const char *host, int port, bool shared)
{
    struct endpoint local = endpoint(host, port);
    int fd = OK(socket(local.any.sa_family, SOCK_DGRAM, 0));

    if (shared)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(fd, &local.any, local.size));
    return fd;
}

int udp_bound(const char *host, int port)
{
    return make(host, port, false);
}

int udp_shared(const char *host, int port)
{
    return make(host, port, true);
}

void multicast_network(void)
{
    shell("echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad && ip -batch - <<END\n"
          "route add 224.0.0.0/4 dev lo src 127.0.0.1\n"
          "link add v0 type veth peer name v1\n"
          "address add 10.9.0.1/24 dev v0\n"
          "address add fd09::1/64 dev v0 nodad\n"
          "address add fe80::1/64 dev v0 nodad\n"
          "link set v0 addrgenmode none\n"
          "link set v0 up\n"
          "link set v1 up\n"
          "END");
    /* A kernel worker adds these later, and until then datagrams leave by the link. */
    shell("until [ $(ip -6 route show table local type local dev v0 | wc -l) -ge 2 ]; do "
          "sleep 0.01; done");
}

void membership(int fd, int option, const char *group, const char *source, const char *device)
{
    struct group_source_req request = {.gsr_interface = if_nametoindex(device)};
    struct endpoint name = endpoint(group, 0);

    memcpy(&request.gsr_group, &name, name.size);
    if (source) {
        name = endpoint(source, 0);
        memcpy(&request.gsr_source, &name, name.size);
    }
    OK(setsockopt(fd, name.any.sa_family == AF_INET ? SOL_IP : SOL_IPV6, option, &request,
                  source ? sizeof request : sizeof(struct group_req)));
}

int udp_member(const char *group, int port)
{
    int fd = udp_shared("0.0.0.0", port);
    struct ip_mreq request = {endpoint(group, 0).v4.sin_addr, {INADDR_ANY}};

    OK(setsockopt(fd, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
    return fd;
}

struct flow unicast_flow(const char *host)
{
    struct flow flow = {udp_bound(host, 0), endpoint(host, PORT), {udp_bound(host, PORT)}, 1, 0, 0};

    flow_warm(&flow);
    return flow;
}

struct flow multicast_flow(int members)
{
    multicast_network();
    struct flow flow = {.sender = udp_bound("0.0.0.0", 0), .to = endpoint(GROUP, PORT)};

    while (flow.member_count < members)
        flow.members[flow.member_count++] = udp_member(GROUP, PORT);
    flow_warm(&flow);
    return flow;
}

static void fill(char *data, uint32_t number, size_t size)
{
    pattern_fill(data, number, size);
    memcpy(data, &number, min_u64(size, sizeof number));
}

void send_numbered(int fd, const struct endpoint *to, uint32_t number, size_t size)
{
    static thread_local char data[LARGEST];

    fill(data, number, size);
    CHECK_EQ(sendto(fd, data, size, 0, to->size ? &to->any : NULL, to->size), size);
}

void expect_numbered(int fd, uint32_t number, size_t size)
{
    static thread_local char got[LARGEST], wanted[LARGEST];
    uint32_t got_number = number;
    ssize_t length;

    WAIT_UNTIL((length = recv(fd, got, sizeof got, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
    memcpy(&got_number, got, min_u64((uint64_t)OK(length), sizeof got_number));
    CHECK_EQ(got_number, number);
    CHECK_EQ(length, size);
    fill(wanted, number, size);
    CHECK(memcmp(got, wanted, size) == 0);
}

void expect_nothing(int fd)
{
    char byte;

    CHECK_EQ(poll_one(fd, POLLIN, 0), 0);
    CHECK_ERRNO(recv(fd, &byte, 1, MSG_DONTWAIT), EAGAIN);
}

void flow_send(struct flow *flow, int count)
{
    while (count--)
        send_numbered(flow->sender, &flow->to, flow->sent++, SMALL);
}

void flow_drain(struct flow *flow)
{
    for (int i = 0; i < flow->member_count; i++) {
        for (uint32_t number = flow->taken; number < flow->sent; number++)
            expect_numbered(flow->members[i], number, SMALL);
        expect_nothing(flow->members[i]);
    }
    flow->taken = flow->sent;
}

uint64_t fast_sent(int fd)
{
    return info_of(fd).sent.fast_messages;
}

uint64_t fast_received(int fd)
{
    return info_of(fd).received.fast_messages;
}

bool try_again(uint64_t fast, uint64_t wanted, uint64_t began)
{
    if (!fast_expected() || fast >= wanted)
        return false;
    if (clock_now() - began > PATIENCE_MS * MILLISECOND)
        FAIL("only %llu of %llu datagrams took the fast path", (unsigned long long)fast,
             (unsigned long long)wanted);
    sleep_ms(1);
    return true;
}

void flow_leave_unread(struct flow *flow, int count)
{
    uint64_t began = clock_now(), before;

    do {
        flow_drain(flow);
        before = fast_sent(flow->sender);
        flow_send(flow, count);
    } while (try_again(fast_sent(flow->sender) - before, (uint64_t)count, began));
}

void flow_warm(struct flow *flow)
{
    for (int i = 0; i < flow->member_count; i++)
        shunt_promote(flow->members[i], 0);
    shunt_promote(flow->sender, 0);
    flow_leave_unread(flow, 1);
    flow_drain(flow);
}

void exec_plain_reader(int fd, uint32_t number, uint32_t count)
{
    char job[64];

    snprintf(job, sizeof job, "UDP_READER=%d %u %u", fd, number, count);
    execle("/proc/self/exe", "reader", NULL, (char *[]){job, NULL});
    FAIL("exec: %m");
}

/* It runs before the harness's main(), so only its exit status speaks. */
__attribute__((constructor)) static void read_if_asked(void)
{
    char *job = getenv("UDP_READER");
    if (!job)
        return;

    int fd = (int)strtol(job, &job, 10);
    uint32_t number = strtoul(job, &job, 10), count = strtoul(job, &job, 10), got;
    for (; count; count--, number++) {
        struct iovec iov = {&got, sizeof got};
        struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};
        if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) != 1 ||
            recvmsg(fd, &message, 0) != sizeof got || got != number ||
            message.msg_flags != MSG_TRUNC)
            _exit(1);
    }
    _exit(recv(fd, &got, sizeof got, MSG_DONTWAIT) < 0 ? 0 : 2);
}
