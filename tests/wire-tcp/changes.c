/* Taking a connection over and handing it back: when it happens, when not, and what it keeps. */
#include <linux/sockios.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "hosts.h"

static const struct {
    const char *name;
    const char *listen, *connect, *setup;
} kinds[] = {
    {"ipv4", "10.7.0.2", "10.7.0.2", "true"},
    {"ipv6", "::", "fd07::2", "true"},
    {"ipv4_mapped", "::", "::ffff:10.7.0.2", "true"},
    {"no_timestamps", "10.7.0.2", "10.7.0.2", "sysctl -qw net.ipv4.tcp_timestamps=0"},
    {"no_scaling", "10.7.0.2", "10.7.0.2", "sysctl -qw net.ipv4.tcp_window_scaling=0"},
};

static int connect_by(const char *listen, const char *connect)
{
    if (is_client())
        return tcp_connect(connect, (int)trade(0));
    int listener = tcp_listen(listen, 0);
    trade(port_of(listener));
    return OK(accept(listener, NULL, NULL));
}

/* An option that the engine does not know sends the connection back to the kernel. */
static void hand_back(int fd)
{
    set_option(fd, SOL_SOCKET, SO_PRIORITY, 0);
    CHECK_EQ(info_of(fd).path, SHUNT_PATH_KERNEL);
}

TEST_ENDS_EACH(stacks_change_in_mid_stream_on, kinds)
{
    shell("%s", row->setup);
    meet();
    int fd = connect_by(row->listen, row->connect);
    const size_t step = 700001;

    prove_wire(fd);
    for (int turn = 0; turn < 2; turn++) {
        for (size_t i = 0; i < 24; i++) {
            (turn == is_server() ? send_pattern : recv_pattern)(fd, i * step, step);
            if (i % 4 == 1)
                hand_back(fd);
            else
                shunt_promote(fd, 2);
        }
    }
    meet();
    prove_wire(fd);
    for (int frozen = 1; frozen >= 0; frozen--) {
        /* libc's struct ends before this count, which is the 17th word. */
        uint64_t info[17];
        OK(getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof info}));
        CHECK_GE(info[16], 23 * step);
        CHECK_LE(info[16], 25 * step);
        CHECK_GE(get_option(fd, IPPROTO_TCP, TCP_MAXSEG), 1400);
        hand_back(fd);
    }
    prove_wire(fd);
    if (is_client())
        close(fd);
    else
        recv_end_of_stream(fd);
}

TEST_ENDS(full_buffers_survive_both_changes)
{
    int fd = ends_connect();
    size_t sent = send_until_full(fd, 0);

    for (int round = 0; round < 2; round++) {
        ends_promote(fd);
        sent += send_until_full(fd, sent);
        meet();
        hand_back(fd);
    }
    recv_pattern(fd, 0, trade(sent));
    meet();
}

static const struct {
    int level, name, value;
} options[] = {
    {SOL_SOCKET, SO_KEEPALIVE, 1},   {SOL_SOCKET, SO_REUSEADDR, 1},
    {SOL_SOCKET, SO_SNDBUF, 100000}, {SOL_SOCKET, SO_RCVBUF, 90000},
    {IPPROTO_TCP, TCP_NODELAY, 1},   {IPPROTO_TCP, TCP_NOTSENT_LOWAT, 50000},
    {IPPROTO_IP, IP_TOS, 0x10},      {IPPROTO_TCP, TCP_REPAIR, 0},
};

TEST_ENDS(options_survive_both_changes)
{
    int fd = ends_connect(), before[COUNT_OF(options)], port = port_of(fd);

    for (size_t i = 0; i < COUNT_OF(options); i++) {
        if (options[i].value)
            set_option(fd, options[i].level, options[i].name, options[i].value);
        before[i] = get_option(fd, options[i].level, options[i].name);
    }
    prove_wire(fd);
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT_OF(options); i++)
            CHECK_EQ(get_option(fd, options[i].level, options[i].name), before[i]);
        CHECK_EQ(port_of(fd), port);
        CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
        hand_back(fd);
    }
}

TEST_ENDS(unacknowledged_bytes_are_counted)
{
    int fd = ends_promoted(), queued = 0;

    /* Until the peer is full too, it may have taken everything by the time that we ask. */
    for (size_t sent = 0; is_client() && !queued;) {
        sent += send_until_full(fd, sent);
        OK(ioctl(fd, SIOCOUTQ, &queued));
        CHECK_LE(queued, sent + 100); /* the promotion's last bytes may be there too */
        CHECK_LE(sent, 64 << 20);
    }
    meet();
}

static void *poll_for_input(void *fd)
{
    return (void *)(long)poll_one(*(int *)fd, POLLIN, PATIENCE_MS);
}

static void *epoll_for_input(void *fd)
{
    struct epoll_event event = {EPOLLIN, {0}};
    int set = OK(epoll_create1(0));

    OK(epoll_ctl(set, EPOLL_CTL_ADD, *(int *)fd, &event));
    CHECK_EQ(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    return (void *)(long)event.events;
}

static const struct {
    const char *name;
    void *(*wait)(void *fd);
} sleepers[] = {{"poll", poll_for_input}, {"epoll", epoll_for_input}};

/* While the keeper rebuilds it, the socket is unconnected for a moment. */
TEST_ENDS_EACH(changes_do_not_disturb_a_thread_in, sleepers)
{
    int fd = ends_promoted();
    pthread_t thread;
    void *events;

    CHECK_EQ(pthread_create(&thread, NULL, row->wait, &fd), 0);
    for (int round = 0; round < 20; round++) {
        sleep_ms(1);
        hand_back(fd);
        shunt_promote(fd, 2);
    }
    meet();
    send_pattern(fd, 0, 1);
    pthread_join(thread, &events);
    CHECK_EQ((long)events, POLLIN);
    meet();
}

/* Only the kernel knows whether such an entry has fired. */
TEST_ENDS(a_one_shot_entry_made_beforehand_still_fires)
{
    struct epoll_event event = {EPOLLIN | EPOLLONESHOT, {0}};
    int fd = ends_connect(), set = OK(epoll_create1(0));

    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    shunt_promote(fd, PATIENCE_MS);
    await_reason(fd, "epoll");
    meet();
    send_pattern(fd, 0, 1);
    CHECK_EQ(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
    meet();
}

/* A machine that stalls for half a second rightly lets a route go stale, so this tries again. */
TEST_ENDS(a_connection_outlasts_its_first_route)
{
    int fd = ends_connect();

    for (bool stayed = false; !(trade(stayed) && stayed);) {
        prove_wire(fd);
        uint64_t before = info_of(fd).sent.kernel_bytes;
        for (int i = 0; i < 13; i++) {
            transfer_both_ways(fd, 100);
            if (i == 3)
                shell("ip route add 10.9.0.0/16 dev eth0; ip route del 10.9.0.0/16");
            sleep_ms(100);
        }
        stayed = info_of(fd).sent.kernel_bytes == before;
    }
}

TEST_ENDS(an_idle_connection_goes_back)
{
    int fd = ends_promoted();

    for (; under_shunt(); promote(fd)) {
        WAIT_UNTIL(info_of(fd).path == SHUNT_PATH_KERNEL);
        if (strcmp(info_of(fd).reason, "cold") == 0)
            break;
    }
    meet();
    transfer_both_ways(fd, 100);
}

TEST_ENDS(a_kill_in_mid_stream_loses_no_accepted_byte)
{
    int fd = ends_promoted();

    if (is_client()) {
        send_pattern(fd, 0, 20 * MEGABYTE);
        CHECK_FAST_SENT(fd, 10 * MEGABYTE);
        expect_status(128 + SIGKILL);
        raise(SIGKILL);
    }
    recv_pattern(fd, 0, 20 * MEGABYTE);
    recv_end_of_stream(fd);
}

static int listen_on_port_80(void)
{
    struct endpoint at = endpoint(server_host(), 80);
    int fd = OK(socket(AF_INET, SOCK_STREAM, 0));

    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    OK(bind(fd, &at.any, at.size));
    OK(listen(fd, 1));
    return fd;
}

TEST_ENDS(a_privileged_port_comes_back_and_can_be_listened_on_again)
{
    int listener = is_server() ? listen_on_port_80() : -1;

    meet();
    int fd = is_server() ? OK(accept(listener, NULL, NULL)) : tcp_connect(server_host(), 80);
    prove_wire(fd);
    hand_back(fd);
    transfer_both_ways(fd, 1000);
    if (is_server()) {
        close(listener);
        CHECK_EQ(port_of(fd), 80);
        listen_on_port_80();
    }
}

#define NFT(rules) "nft 'table inet t { " rules " }'"
#define CHAIN(hook, rules) "chain " hook " { type filter hook " hook " priority 0; " rules "; };"
#define DROP_INVALID NFT(CHAIN("input", "ct state invalid drop"))
#define LIBERAL "; sysctl -qw net.netfilter.nf_conntrack_tcp_be_liberal=1"

static const struct {
    const char *name;
    const char *setup, *reason;
} obstacles[] = {
    {"strict_tracking", DROP_INVALID, "tracked"},
    {"nat",
     "nft 'table ip t { chain c { type nat hook postrouting priority 0; "
     "tcp flags syn snat to :20000-20999; }; chain d { type nat hook input priority 0; "
     "tcp flags syn snat to :21000-21999; }; }'" LIBERAL,
     "tracked"},
    {"ecn", "sysctl -qw net.ipv4.tcp_ecn=1", "tcp-terms"},
    {"no_sack", "sysctl -qw net.ipv4.tcp_sack=0", "tcp-terms"},
};

TEST_ENDS_EACH(the_kernel_keeps_a_connection_with, obstacles)
{
    shell("%s", row->setup);
    meet();
    int fd = ends_connect();
    shunt_promote(fd, PATIENCE_MS);
    await_reason(fd, row->reason);
    transfer_both_ways(fd, 2 * MEGABYTE);
    CHECK_EQ(info_of(fd).sent.fast_bytes, 0);
}

TEST_ENDS(liberal_tracking_lets_a_connection_come_back)
{
    shell(DROP_INVALID LIBERAL);
    meet();
    int fd = ends_promoted();
    transfer_both_ways(fd, 8 * MEGABYTE);
    CHECK_FAST_SENT(fd, 4 * MEGABYTE);
    hand_back(fd);
    transfer_both_ways(fd, MEGABYTE);
}

static const struct {
    const char *name;
    const char *add, *remove;
} rules[] = {
    {"input", NFT(CHAIN("input", "meta l4proto tcp drop")), "nft flush ruleset"},
    {"output", NFT(CHAIN("output", "meta l4proto tcp drop")), "nft flush ruleset"},
    {"legacy_input", "iptables-legacy -w -A INPUT -p tcp -j DROP", "iptables-legacy -w -F"},
};

/* The rule is the client's, and stops an exchange that never pauses. */
TEST_ENDS_EACH(a_rule_added_later_takes_hold_on, rules)
{
    int fd = ends_promoted();
    char byte = 0;

    if (is_server()) {
        while (OK(read(fd, &byte, 1)))
            CHECK_EQ(write(fd, &byte, 1), 1);
        return;
    }
    shell("%s", row->add);
    CHECK_EQ(write(fd, &byte, 1), 1);
    for (uint64_t began = clock_now();; CHECK_LE(clock_now() - began, PATIENCE_MS * MILLISECOND)) {
        bool on_kernel = info_of(fd).path == SHUNT_PATH_KERNEL;
        if (poll_one(fd, POLLIN, 500))
            CHECK(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
        else if (on_kernel)
            break;
    }
    CHECK_EQ(shunt_promote(fd, 300), -1);
    CHECK_EQ(poll_one(fd, POLLIN, 0), 0);
    shell("%s", row->remove);
    CHECK_EQ(read(fd, &byte, 1), 1);
}

static const struct {
    const char *name;
    int option, value;
} timeouts[] = {{"keepalive", TCP_KEEPIDLE, 1}, {"user_timeout", TCP_USER_TIMEOUT, 1000}};

TEST_ENDS_EACH(a_silent_peer_times_out_by, timeouts)
{
    int fd = ends_connect();
    char byte = 0;

    if (is_client()) {
        set_option(fd, IPPROTO_TCP, row->option, row->value);
        set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
        set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 1);
        set_option(fd, SOL_SOCKET, SO_KEEPALIVE, row->option == TCP_KEEPIDLE);
    }
    prove_wire(fd);
    if (is_client()) {
        sleep_ms(250); /* keepalive waits for a delayed ACK */
        on_switch("ip link set port2 nomaster");
        if (row->option == TCP_USER_TIMEOUT)
            send_pattern(fd, 0, 1);
        CHECK_ERRNO(read(fd, &byte, 1), ETIMEDOUT);
    }
    meet();
}
