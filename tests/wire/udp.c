#include "udp.h"

#include <linux/bpf.h>
#include <net/if.h>
#include <sys/syscall.h>

const struct family families[2] = {
    {"ipv4", "10.7.0.1", "10.7.0.2", "0.0.0.0", "239.7.0.1", 65507, 28},
    {"ipv6", "fd07::1", "fd07::2", "::", "ff15::7:1", 65527, 48},
};

static char buffer[65536];

bool is_dedicated(void)
{
    const char *attach = getenv("TEST_ATTACH");
    return under_shunt() && attach && strcmp(attach, "dedicated") == 0;
}

static int bound(const char *host, int port, bool reuse)
{
    struct endpoint name = endpoint(host, port);
    int fd = OK(socket(name.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));

    if (reuse)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(fd, &name.any, name.size));
    return fd;
}

int udp_bind(const char *host, int port)
{
    return bound(host, port, false);
}

int udp_join(const struct family *family, const char *group, int port)
{
    struct group_req request = {.gr_interface = if_nametoindex("eth0")};
    struct endpoint name = endpoint(group, 0);
    int fd = bound(family->any, port, true);

    memcpy(&request.gr_group, &name, name.size);
    OK(setsockopt(fd, family == IPV4 ? IPPROTO_IP : IPPROTO_IPV6, MCAST_JOIN_GROUP, &request,
                  sizeof request));
    return fd;
}

void udp_send(int fd, struct endpoint to, unsigned number, size_t size)
{
    pattern_fill(buffer, number, size);
    CHECK_EQ(sendto(fd, buffer, size, 0, &to.any, to.size), size);
}

void udp_expect(int fd, unsigned number, size_t size)
{
    ssize_t got;

    WAIT_UNTIL((got = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
    CHECK_EQ(got, size);
    pattern_check(buffer, number, size);
}

void udp_expect_none(int fd)
{
    sleep_ms(30);
    CHECK_ERRNO(recv(fd, buffer, sizeof buffer, MSG_DONTWAIT), EAGAIN);
}

static void keep_trying(int fd, uint64_t began)
{
    if (clock_now() - began > PATIENCE_MS * MILLISECOND)
        FAIL("descriptor %d does not use the wire (path %u, reason \"%s\")", fd, info_of(fd).path,
             info_of(fd).reason);
    sleep_ms(2);
}

void warm_sender(int fd, struct endpoint to)
{
    for (uint64_t began = clock_now();; keep_trying(fd, began)) {
        shunt_promote(fd, 0);
        uint64_t before = info_of(fd).sent.fast_messages;
        meet();
        udp_send(fd, to, 0, 64);
        meet();
        bool proved = !fast_expected() || info_of(fd).sent.fast_messages > before;
        if (trade(proved) && proved)
            return;
    }
}

void warm_receiver(int fd, bool direct)
{
    for (uint64_t began = clock_now();; keep_trying(fd, began)) {
        shunt_promote(fd, 0);
        uint64_t before = info_of(fd).received.fast_messages;
        long delivered = udp_stack_count();
        meet();
        meet();
        udp_expect(fd, 0, 64);
        bool proved = !fast_expected() || (info_of(fd).received.fast_messages > before &&
                                           (!direct || udp_stack_count() == delivered));
        if (trade(proved) && proved)
            return;
    }
}

void udp_burst(int fd, struct endpoint to, unsigned count, size_t size)
{
    meet();
    for (unsigned number = 0; is_client() && number < count; number++)
        udp_send(fd, to, number, size);
    meet();
    for (unsigned number = 0; is_server() && number < count; number++)
        udp_expect(fd, number, size);
    meet();
}

void udp_warm(int fd, const char *server)
{
    if (is_client())
        warm_sender(fd, endpoint(server, PORT));
    else
        warm_receiver(fd, true);
}

int udp_warmed(const struct family *family)
{
    int fd = udp_bind(family->any, PORT);

    udp_warm(fd, family->server);
    return fd;
}

/* The filter's diversions count as errors. */
long udp_stack_count(void)
{
    char line[1024];
    long sum = 0;

    for (int version = 0; version < 2; version++) {
        FILE *file = fopen(version ? "/proc/net/snmp6" : "/proc/net/snmp", "re");
        CHECK(file);
        while (fgets(line, sizeof line, file)) {
            char *at = strpbrk(line, " \t");
            bool row = strncmp(line, "Udp: ", 5) == 0;
            if (row || strstr(line, "Udp6InDatagrams") || strstr(line, "Udp6InErrors"))
                for (int field = 0; field < (row ? 3 : 1); field++)
                    sum += strtol(at, &at, 10);
        }
        fclose(file);
    }
    return sum;
}

int programs_on_eth0(void)
{
    enum {
        TCX_INGRESS = 46,
        TCX_EGRESS
    };
    int count = 0;

    for (uint32_t type = TCX_INGRESS; type <= TCX_EGRESS; type++) {
        union {
            union bpf_attr attributes;
            char newer_fields[256];
        } ask = {.newer_fields = {0}};
        ask.attributes.query.target_fd = if_nametoindex("eth0");
        ask.attributes.query.attach_type = type;
        OK(syscall(SYS_bpf, BPF_PROG_QUERY, &ask, sizeof ask));
        count += (int)ask.attributes.query.prog_cnt;
    }
    return count;
}
