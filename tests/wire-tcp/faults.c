/* Every byte arrives over a link that misbehaves. */
#include "hosts.h"

static const struct {
    const char *name;
    const char *faults; /* as relay takes them */
    size_t size;
} links[] = {
    {"loss_of_1_percent", "10 0 0 0", 4 * MEGABYTE},
    {"loss_of_5_percent", "50 0 0 0", MEGABYTE / 2},
    {"reordering_and_copies", "0 50 20 0", 4 * MEGABYTE},
    {"delay_of_20_ms", "0 0 0 10000", 4 * MEGABYTE},
    {"everything", "10 20 10 500", MEGABYTE},
};

static void cross(const char *faults, size_t size)
{
    char command[512];
    int fd = ends_connect();

    stop_offloads();
    snprintf(command, sizeof command, "ip link del switch; %s port1 port2 %s", RELAY_PROGRAM,
             faults);
    if (is_server())
        on_switch(command);
    meet();
    prove_wire(fd);
    transfer_both_ways(fd, size);
    CHECK_FAST_SENT(fd, size / 2);
    CHECK_FAST_RECEIVED(fd, size / 2);
    if (under_shunt() && faults[0] != '0')
        WAIT_UNTIL(stat_number("retransmissions") > 0);
}

TEST_ENDS_EACH(bytes_survive, links)
{
    cross(row->faults, row->size);
}

TEST_ENDS(long_100_mb_survive_loss_reordering_and_copies)
{
    cross("10 10 10 0", 100 * MEGABYTE);
}

TEST_ENDS(long_sequence_numbers_wrap)
{
    /* One block again and again is quick to check, and its size divides no power of two. */
    static char block[1000003], got[sizeof block];
    int fd = ends_promoted();

    pattern_fill(block, 0, sizeof block);
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < 4800; i++) {
            if (turn == is_server())
                CHECK_EQ(write(fd, block, sizeof block), sizeof block);
            else
                CHECK(recv(fd, got, sizeof got, MSG_WAITALL) == sizeof got &&
                      !memcmp(got, block, sizeof got));
        }
    }
    CHECK_FAST_SENT(fd, 4096 * MEGABYTE);
    CHECK_FAST_RECEIVED(fd, 4096 * MEGABYTE);
    meet();
}

#define DROP_FROM(port)                                                                           \
    "nft \"table netdev faults { chain c { type filter hook ingress device " port " priority 0; " \
    "policy drop; }; }\""
#define STOP_DROPPING "nft delete table netdev faults"

TEST_ENDS(a_lost_window_update_is_made_up_for)
{
    int fd = ends_connect();

    set_option(fd, SOL_SOCKET, SO_RCVBUF, 32768);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 262144);
    prove_wire(fd);
    size_t size = trade(is_client() ? send_until_full(fd, 0) : 0), early = 0;
    if (is_server()) {
        char bytes[65536];
        sleep_ms(100);
        on_switch(DROP_FROM("port2"));
        for (ssize_t got; (got = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT)) > 0; early += got)
            pattern_check(bytes, early, got);
        on_switch(STOP_DROPPING);
        CHECK(early < size);
        recv_pattern(fd, early, size - early);
    }
    meet();
}

/* meet() is no socket call, so only Shunt's own thread can do this work. */
TEST_ENDS(timers_run_while_the_programs_are_away)
{
    int fd = ends_connect();

    set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, MEGABYTE);
    prove_wire(fd);
    if (is_client()) {
        on_switch(DROP_FROM("port1"));
        send_pattern(fd, 0, 200000);
        on_switch(STOP_DROPPING);
        CHECK_FAST_SENT(fd, 200000);
    } else {
        recv_pattern(fd, 0, 200000);
    }
    meet();
    if (is_client()) {
        struct tcp_info info = {.tcpi_unacked = 1};
        send_pattern(fd, 0, 1000);
        WAIT_UNTIL(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) &&
                   !info.tcpi_unacked);
    }
    meet();
}

static const struct {
    const char *name;
    const char *down, *up;
    bool at_switch;
} flaps[] = {
    {"carrier", "ip link set port1 down", "ip link set port1 up", true},
    {"interface_and_its_routes", "ip link set eth0 down", "ip link set eth0 up", false},
};

TEST_ENDS_EACH(bytes_survive_a_flap_of_the, flaps)
{
    int fd = ends_promoted();

    for (int turn = 0; turn < 2; turn++) {
        bool sending = turn == is_server();
        (sending ? send_pattern : recv_pattern)(fd, 0, 30000);
        if (is_client())
            row->at_switch ? on_switch(row->down) : shell("%s", row->down);
        meet();
        if (sending)
            send_pattern(fd, 30000, 10000);
        sleep_ms(100);
        if (is_client())
            row->at_switch ? on_switch(row->up) : shell("%s", row->up);
        (sending ? send_pattern : recv_pattern)(fd, sending ? 40000 : 30000,
                                                sending ? MEGABYTE : MEGABYTE + 10000);
    }
    prove_wire(fd);
}

/* The switch becomes a router with a narrower link, and says so by ICMP. */
TEST_ENDS(a_smaller_path_mtu_is_followed)
{
    if (is_server())
        on_switch("ip address add 10.7.0.9/24 dev switch; sysctl -qw net.ipv4.ip_forward=1 "
                  "net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.switch.send_redirects=0");
    meet();
    shell("ip route add 10.7.0.%d via 10.7.0.9", is_client() ? 2 : 1);
    meet();
    int fd = ends_promoted();
    transfer_both_ways(fd, MEGABYTE);
    if (is_server())
        on_switch("for n in 1 2; do ip route add 10.7.0.$n dev switch mtu lock 900; done");
    meet();
    transfer_both_ways(fd, MEGABYTE);
    prove_wire(fd);
    uint64_t before = info_of(fd).sent.fast_bytes;
    transfer_both_ways(fd, MEGABYTE);
    CHECK_FAST_SENT(fd, before + MEGABYTE / 2);
    CHECK_LE(get_option(fd, IPPROTO_IP, IP_MTU), 900);
}

TEST_ENDS(a_burst_of_small_frames_is_acknowledged_together)
{
    shell("ip link set eth0 mtu 2044");
    stop_offloads();
    if (is_server())
        on_switch("for link in port1 port2; do ip link set $link mtu 2044; done");
    meet();
    int fd = ends_promoted();
    transfer_both_ways(fd, 32 * MEGABYTE);
    CHECK_FAST_RECEIVED(fd, 16 * MEGABYTE);
    if (under_shunt()) {
        /* Two segments an ACK would be 4 KB. A loaded machine makes pauses, so ask for little. */
        WAIT_UNTIL(stat_number("bytes_per_ack") >= 8000);
        CHECK_GE(stat_number("rtt_ns"), 1);
        CHECK_GE(stat_number("congestion_window"), 2 * 1992);
    }
    meet();
}
