/* Both ends run with rules.conf, which leaves PORT alone. */
#include "udp.h"

#define UNRECEIVED_PORT 7001
#define UNSENT_PORT 7002

/* Passes `count` datagrams, slowly enough for any path to take them. Returns how many of this end's
 * went fast. */
static uint64_t fast_among(int fd, struct endpoint to, int count)
{
    struct shunt_info before = info_of(fd);

    for (int i = 0; i < count; i++) {
        shunt_promote(fd, 0);
        udp_burst(fd, to, 1, 64);
        sleep_ms(2);
    }
    struct shunt_info after = info_of(fd);
    return after.sent.fast_messages - before.sent.fast_messages + after.received.fast_messages -
           before.received.fast_messages;
}

TEST_ENDS(a_receiver_that_is_ruled_out_keeps_to_the_kernel)
{
    udp_warmed(IPV4);
    int fd = udp_bind(IPV4->any, UNRECEIVED_PORT);
    uint64_t fast = fast_among(fd, endpoint(IPV4->server, UNRECEIVED_PORT), 100);

    if (is_server()) {
        CHECK_EQ(fast, 0);
        WAIT_UNTIL(!strcmp(info_of(fd).reason, "rule"));
    }
}

TEST_ENDS(joining_a_group_that_is_ruled_out_ends_fast_receiving)
{
    int fd = udp_warmed(IPV4);
    struct ip_mreq request = {endpoint(IPV4->group, 0).v4.sin_addr, {INADDR_ANY}};

    if (is_server())
        OK(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
    uint64_t fast = fast_among(fd, endpoint(IPV4->group, PORT), 100);
    if (is_server()) {
        CHECK_EQ(fast, 0);
        OK(setsockopt(fd, IPPROTO_IP, IP_DROP_MEMBERSHIP, &request, sizeof request));
    }
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(a_destination_that_is_ruled_out_keeps_to_the_kernel)
{
    int warm = udp_warmed(IPV4), fd = is_client() ? warm : udp_bind(IPV4->any, UNSENT_PORT);
    uint64_t fast = fast_among(fd, endpoint(IPV4->server, UNSENT_PORT), 100);

    if (is_client())
        CHECK_EQ(fast, 0);
    udp_warm(warm, IPV4->server);
}
