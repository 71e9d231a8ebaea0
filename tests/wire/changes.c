/* The firewall, and changes to the network under a running flow. Each case gives the keeper a
 * moment to hear of a change, where the kernel needs none. */
#include "udp.h"

#define CHAIN(hook) \
    "nft 'add table inet t; add chain inet t c { type filter hook " hook " priority 0; };"

/* Whether a datagram from the client's socket reaches the server's. Both ends get the answer. */
static bool arrives(int fd, const char *server)
{
    struct endpoint to = endpoint(server, PORT);

    meet();
    if (is_client())
        sendto(fd, "?", 1, 0, &to.any, to.size);
    meet();
    sleep_ms(10);
    bool got = is_server() && recv(fd, NULL, 0, MSG_DONTWAIT) == 0;
    return trade(got) || got;
}

static const struct rule {
    const char *name, *add, *remove;
} rules[] = {
    {"nft", CHAIN("input") "add rule inet t c udp dport 7000 drop'", "nft flush ruleset"},
    /* Nothing tells the keeper of these, so they take hold when the admission lapses. */
    {"unannounced", "iptables-legacy -A INPUT -p udp -j DROP", "iptables-legacy -F"},
};

TEST_ENDS_EACH(input_rule, rules)
{
    int fd = udp_warmed(IPV4);

    if (is_server())
        shell("%s", row->add);
    meet();
    sleep_ms(row == rules ? 0 : 1100);
    WAIT_UNTIL(!arrives(fd, IPV4->server) || row != rules);
    for (int i = 0; i < 3; i++)
        CHECK(!arrives(fd, IPV4->server));
    if (is_server())
        shell("%s", row->remove);
    udp_warm(fd, IPV4->server);
}

TEST_ENDS_EACH(new_source_is_not_let_in, families)
{
    if (is_server())
        shell(CHAIN("input") "add rule inet t c udp sport != 7000 drop'");
    int fd = udp_warmed(row), other = is_client() ? udp_bind(row->any, PORT + 1) : fd;

    for (int i = 0; i < 4; i++)
        CHECK(!arrives(other, row->server));
    udp_warm(fd, row->server);
}

/* The port can be reached only through the redirection. */
TEST_ENDS(redirected_flow_admits_no_other)
{
    if (is_server())
        shell(
            "nft 'add table ip t; add chain ip t n { type nat hook prerouting priority -100; };"
            "add chain ip t r { type filter hook prerouting priority -300; };"
            "add rule ip t r udp dport 7000 drop; add rule ip t n udp dport 53 redirect to 7000'");
    int fd = udp_bind(IPV4->any, PORT);
    if (is_client())
        warm_sender(fd, endpoint(IPV4->server, 53));
    else
        warm_receiver(fd, false);
    udp_burst(fd, endpoint(IPV4->server, 53), 5, 64);
    CHECK(!arrives(fd, IPV4->server));
}

TEST_ENDS(output_rule)
{
    struct endpoint server = endpoint(IPV4->server, PORT);
    int fd = udp_warmed(IPV4);

    if (is_client()) {
        shell(CHAIN("output") "add rule inet t c udp dport 7000 drop'");
        WAIT_UNTIL(sendto(fd, "?", 1, 0, &server.any, server.size) < 0);
        for (int i = 0; i < 3; i++)
            CHECK_ERRNO(sendto(fd, "?", 1, 0, &server.any, server.size), EPERM);
    }
    meet();
}

TEST_ENDS(ipsec_policy)
{
    int fd = udp_warmed(IPV4);

    if (is_server())
        shell("ip xfrm policy add src 10.7.0.1 dst 10.7.0.2 dir in action block");
    WAIT_UNTIL(!arrives(fd, IPV4->server));
    CHECK(!arrives(fd, IPV4->server));
}

TEST_ENDS(route_goes_and_comes)
{
    struct endpoint server = endpoint(IPV4->server, PORT);
    int fd = udp_warmed(IPV4);

    if (is_client()) {
        shell("ip route add unreachable 10.7.0.2");
        WAIT_UNTIL(sendto(fd, "?", 1, 0, &server.any, server.size) < 0);
        CHECK_EQ(errno, EHOSTUNREACH);
        shell("ip route del unreachable 10.7.0.2");
    }
    meet();
    while (recv(fd, NULL, 0, MSG_DONTWAIT) == 0)
        continue;
    udp_warm(fd, IPV4->server);
}

/* Only a rule for its source address leads to the server's second address. */
TEST_ENDS(policy_route)
{
    if (is_client())
        shell("ip address add 10.8.0.1/32 dev eth0; ip rule add from 10.8.0.1 table 7;"
              "ip route add 10.9.0.0/24 via 10.7.0.2 table 7");
    else
        shell("ip address add 10.9.0.2/32 dev eth0; ip route add 10.8.0.1 via 10.7.0.1");
    int fd = udp_bind(is_client() ? "10.8.0.1" : "10.9.0.2", PORT);
    udp_warm(fd, "10.9.0.2");
}

TEST_ENDS(neighbour_changes)
{
    int fd = udp_warmed(IPV4);

    shell(is_server() ? "ip link set eth0 address 2:7:0:0:0:99"
                      : "ip neighbour replace 10.7.0.2 lladdr 2:7:0:0:0:99 dev eth0");
    WAIT_UNTIL(arrives(fd, IPV4->server));
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(mtu_shrinks)
{
    struct endpoint server = endpoint(IPV4->server, PORT);
    int fd = udp_warmed(IPV4);

    udp_burst(fd, server, 5, 1400);
    if (is_client())
        shell("ip link set eth0 mtu 1280; nsenter -t %s -n ip link set port1 mtu 1280",
              getenv("SWITCH_PID"));
    sleep_ms(100);
    udp_burst(fd, server, 5, 1400);
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(link_flaps)
{
    int fd = udp_warmed(IPV4);

    shell("ip link set eth0 down; ip link set eth0 up; ip link show eth0 >/dev/null;"
          "nsenter -t %s -n ip link show port%d >/dev/null",
          getenv("SWITCH_PID"), 1 + is_server());
    WAIT_UNTIL(arrives(fd, IPV4->server));
    sleep_ms(50);
    while (recv(fd, NULL, 0, MSG_DONTWAIT) == 0)
        continue;
    udp_warm(fd, IPV4->server);
}
