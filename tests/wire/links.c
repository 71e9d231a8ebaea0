/* Cases for one kind of link each: see HOST_LINK in host.sh. */
#include "udp.h"

/* Both VLANs have the same addresses, and only the first is on the wire path. */
TEST_ENDS(vlans_stay_apart)
{
    struct endpoint name = endpoint(IPV4->any, PORT), server = endpoint(IPV4->server, PORT);
    int fds[2];

    for (int i = 0; i < 2; i++) {
        fds[i] = OK(socket(AF_INET, SOCK_DGRAM, 0));
        OK(setsockopt(fds[i], SOL_SOCKET, SO_BINDTODEVICE, i ? "eth1" : "eth0", 5));
        OK(bind(fds[i], &name.any, name.size));
    }
    for (int offload = 0; offload < 2; offload++) {
        shell("ethtool -K under rxvlan %1$s txvlan %1$s", offload ? "on" : "off");
        udp_warm(fds[0], IPV4->server);
        udp_burst(fds[1], server, 5, 100);
        udp_expect_none(fds[0]);
        udp_burst(fds[0], server, 5, 200);
        udp_expect_none(fds[1]);
    }
    CHECK_EQ(info_of(fds[1]).received.fast_bytes + info_of(fds[1]).sent.fast_bytes, 0);
}

TEST_ENDS(bond_fails_over)
{
    int fd = udp_warmed(IPV4);

    shell("ip link set eth0 type bond active_slave spare; ip link set port down");
    meet();
    udp_warm(fd, IPV4->server);
    udp_burst(fd, endpoint(IPV4->server, PORT), 20, 1000);
}
