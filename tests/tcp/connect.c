/* Making connections: addresses, users, containers, servers that fork, and the firewall. */
#include "common.h"

#include <sys/mount.h>
#include <sys/prctl.h>

static const struct {
    const char *name, *listen, *connect;
} addresses[] = {
    {"ipv4", "127.0.0.1", "127.0.0.1"},
    {"ipv4_other_loopback", "0.0.0.0", "127.8.9.10"},
    {"ipv4_wildcard", "0.0.0.0", "0.0.0.0"},
    {"ipv4_interface", "0.0.0.0", "192.0.2.1"},
    {"ipv6", "::1", "::1"},
    {"ipv6_interface", "::", "2001:db8::1"},
    {"ipv4_to_dual_stack", "::", "127.0.0.1"},
    {"mapped_to_ipv4", "127.0.0.1", "::ffff:127.0.0.1"},
    {"mapped_to_dual_stack", "::", "::ffff:192.0.2.1"},
};

static int connect_by(const char *listen_host, const char *connect_host, int port)
{
    int listener = is_server() ? tcp_listen(listen_host, 5000) : -1;
    meet();
    return is_server() ? OK(accept(listener, NULL, NULL)) : tcp_connect(connect_host, port);
}

static void check_fast_exchange(int fd)
{
    ends_promote(fd);
    ends_prove_fast(fd);
    (is_client() ? send_pattern : recv_pattern)(fd, 0, 1 << 20);
    meet();
}

TEST_ENDS_EACH(address_works, addresses)
{
    if (is_server() && (strstr(row->connect, "192.") || strstr(row->connect, "2001:")))
        shell("ip link add near type veth peer name far; ip link set far up; ip link set near up;"
              "ip address add 192.0.2.1/24 dev near; ip address add 2001:db8::1/64 dev near nodad;"
              "until ip -6 route show table local | grep -q 2001:db8::1; do sleep 0.01; done");
    int fd = connect_by(row->listen, row->connect, 5000);
    check_fast_exchange(fd);
    struct endpoint peer = {.size = sizeof peer.v6};
    OK(getpeername(fd, &peer.any, &peer.size));
    CHECK_EQ(ntohs(peer.v4.sin_port), trade(port_of(fd)));
}

static const struct {
    const char *name;
    uid_t client, server;
} users[] = {{"root_to_user", 0, NOBODY}, {"user_to_root", NOBODY, 0}, {"user_to_user", 1, NOBODY}};

TEST_ENDS_EACH(users_differ, users)
{
    limit(RLIMIT_MEMLOCK, 65536);
    become_user(is_client() ? row->client : row->server);
    check_fast_exchange(ends_connect());
}

TEST_ENDS(users_worker_drops_root_before_it_accepts)
{
    need_other_users();
    int listener = is_server() ? tcp_listen("127.0.0.1", 80) : -1;
    meet();
    if (is_client()) {
        check_fast_exchange(tcp_connect("127.0.0.1", 80));
        return;
    }
    IN_CHILD (worker) {
        become_user(NOBODY);
        check_fast_exchange(OK(accept(listener, NULL, NULL)));
    }
    CHECK_EQ(reap(worker), 0);
}

static void cover(const char *folder, unsigned long flags, const char *options)
{
    OK(unshare(CLONE_NEWNS));
    OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    OK(mount("none", folder, "tmpfs", flags, options));
}

static void own_namespaces(void)
{
    CHECK(enter_user_namespace(CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWPID));
}

static void own_pids(void)
{
    OK(unshare(CLONE_NEWPID));
}

static void no_tracing(void)
{
    CHECK(enter_user_namespace(0));
    OK(prctl(PR_SET_DUMPABLE, 0));
}

static void no_proc(void)
{
    cover("/proc", MS_RDONLY, NULL);
}

static void no_shm(void)
{
    cover("/dev", 0, NULL);
}

static void read_only_shm(void)
{
    cover("/dev/shm", MS_RDONLY, NULL);
}

static void full_shm(void)
{
    cover("/dev/shm", 0, "size=4k");
    OK(fallocate(OK(creat("/dev/shm/filler", 0600)), 0, 0, 4096));
}

static const struct {
    const char *name;
    void (*enter)(void);
} containers[] = {
    {"own_namespaces", own_namespaces},
    {"same_pid", own_pids},
    {"no_tracing", no_tracing},
    {"no_proc", no_proc},
    {"no_shm", no_shm},
    {"read_only_shm", read_only_shm},
    {"full_shm", full_shm},
};

TEST_ENDS_EACH(containers_share_only_the_network, containers)
{
    row->enter();
    IN_CHILD (inside)
        check_fast_exchange(ends_connect());
    CHECK_EQ(reap(inside), 0);
}

/* All the users that a namespace does not map look alike, so none of them can be trusted. */
TEST_ENDS(containers_without_a_user_map_stay_on_the_kernel)
{
    OK(unshare(CLONE_NEWUSER));
    int fd = ends_connect();
    CHECK_EQ(shunt_promote(fd, QUIET_MS), -1);
    check_echo(fd, 0, 10);
    if (fast_expected())
        await_reason(fd, "peer-user");
    meet();
}

static struct pair pair_with_fixed_ports(void)
{
    struct endpoint from = endpoint("127.0.0.1", 5001), to = endpoint("127.0.0.1", 5000);
    int listener = tcp_listen("127.0.0.1", 5000);
    struct pair pair = {.client = OK(socket(AF_INET, SOCK_STREAM, 0))};
    OK(bind(pair.client, &from.any, from.size));
    OK(connect(pair.client, &to.any, to.size));
    pair.server = OK(accept(listener, NULL, NULL));
    return pair;
}

/* One process holds all four sockets, so only their namespaces tell the connections apart. */
TEST(containers_with_identical_tuples_stay_apart)
{
    struct pair first = pair_with_fixed_ports();
    enter_private_network();
    struct pair second = pair_with_fixed_ports();
    shunt_promote(first.client, 0);
    shunt_promote(second.server, QUIET_MS);
    shunt_promote(first.server, 0);
    shunt_promote(second.client, QUIET_MS);
    for (uint64_t round = 0; round < 200; round++) {
        send_pattern(first.client, round, 10);
        send_pattern(second.client, round + 77, 10);
        recv_pattern(second.server, round + 77, 10);
        recv_pattern(first.server, round, 10);
    }
}

TEST_ENDS(nat_leads_to_the_rewritten_destination)
{
    int decoy = is_server() ? tcp_listen("127.0.0.1", 6000) : -1;
    if (is_server())
        shell("nft 'add table ip t; add chain ip t c { type nat hook output priority 0; };"
              "add rule ip t c tcp dport 6000 redirect to :5000'");
    int fd = connect_by("127.0.0.1", "127.0.0.1", 6000);
    shunt_promote(fd, QUIET_MS);
    for (uint64_t round = 0; round < 200; round++)
        check_echo(fd, round, 10);
    CHECK_EQ(poll_one(decoy, POLLIN, 0), 0);
}

static bool passes_a_byte(struct pair pair, uint64_t *offset)
{
    send_pattern(pair.client, *offset, 1);
    if (!poll_one(pair.server, POLLIN, QUIET_MS))
        return false;
    recv_pattern(pair.server, (*offset)++, 1);
    sleep_ms(1);
    return true;
}

static void drop_everything(const char *hook)
{
    shell("nft 'add table inet t; add chain inet t c { type filter hook %s priority 0; };"
          "add rule inet t c meta l4proto tcp drop'",
          hook);
}

TEST(firewall_rule_added_later_takes_hold)
{
    struct pair pair = promoted_pair();
    uint64_t offset = 0;
    drop_everything("input");
    WAIT_UNTIL(!passes_a_byte(pair, &offset));
    send_pattern(pair.client, offset + 1, 10);
    CHECK_EQ(poll_one(pair.server, POLLIN, QUIET_MS), 0);
    shell("nft flush ruleset");
    recv_pattern(pair.server, offset, 11);
    prove_fast(pair.client, pair.server);
}

static const struct {
    const char *name;
} hooks[] = {{"input"}, {"output"}};

/* The kernel counts a segment that its own firewall refuses as sent, and again when it is sent. */
TEST_EACH(promotion_follows_a_loss_at, hooks)
{
    struct pair pair = tcp_pair();
    drop_everything(row->name);
    send_pattern(pair.client, 0, 1);
    send_pattern(pair.server, 0, 100);
    shell("nft flush ruleset");
    recv_pattern(pair.server, 0, 1);
    recv_pattern(pair.client, 0, 100);
    promote_pair(pair.client, pair.server);
}

static const struct {
    const char *name, *setting;
} fast_opens[] = {{"accepted", "0x607"}, {"refused", "0x5"}};

TEST_EACH(promotion_follows_data_in_the_syn, fast_opens)
{
    shell("echo $((%s)) > /proc/sys/net/ipv4/tcp_fastopen", row->setting);
    int listener = tcp_listen("127.0.0.1", 5000), client = OK(socket(AF_INET, SOCK_STREAM, 0));
    struct endpoint to = endpoint("127.0.0.1", 5000);
    char data[100];
    pattern_fill(data, 0, sizeof data);
    CHECK_EQ(sendto(client, data, sizeof data, MSG_FASTOPEN, &to.any, to.size), sizeof data);
    int server = OK(accept(listener, NULL, NULL));
    shunt_promote(client, 0);
    promote(server);
    promote(client);
    send_pattern(client, 100, 100);
    recv_pattern(server, 0, 200);
    prove_fast(client, server);
}

TEST(keepalive_failure_is_a_timeout)
{
    struct pair pair = promoted_pair();
    set_option(pair.server, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(pair.server, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(pair.server, IPPROTO_TCP, TCP_KEEPCNT, 1);
    set_option(pair.server, SOL_SOCKET, SO_KEEPALIVE, 1);
    WAIT_UNTIL(({
        int queued;
        OK(ioctl(pair.server, TIOCOUTQ, &queued));
        queued == 0;
    }));
    drop_everything("input");
    CHECK_ERRNO(wait_in_recv(pair.server), ETIMEDOUT);
}

TEST(connect_to_a_closed_port_is_refused_once)
{
    struct endpoint to = endpoint("127.0.0.1", 5000);
    int fd = OK(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
    CHECK_ERRNO(connect(fd, &to.any, to.size), EINPROGRESS);
    CHECK(poll_one(fd, POLLOUT, PATIENCE_MS) & POLLERR);
    CHECK_EQ(shunt_promote(fd, 0), -1);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
    CHECK_EQ(get_option(fd, SOL_SOCKET, SO_ERROR), 0);
}

TEST(connect_again_after_a_disconnect_starts_afresh)
{
    struct pair old = promoted_pair();
    int listener = tcp_listen("127.0.0.1", 5000);
    struct endpoint to = endpoint("127.0.0.1", 5000);
    send_unread(old.server, 77, 10);
    OK(connect(old.client, &(struct sockaddr){AF_UNSPEC, ""}, sizeof(struct sockaddr)));
    OK(connect(old.client, &to.any, to.size));
    int server = OK(accept(listener, NULL, NULL));
    send_pattern(server, 0, 10);
    recv_pattern(old.client, 0, 10);
    send_pattern(old.client, 0, 10);
    recv_pattern(server, 0, 10);
}

TEST(connect_to_oneself_and_send_before_accept)
{
    int listener = tcp_listen("127.0.0.1", 0);
    int client = tcp_connect("127.0.0.1", port_of(listener));
    shunt_promote(client, 0);
    for (uint64_t offset = 0; offset < 2000; offset++)
        send_pattern(client, offset, 1);
    int server = OK(accept(listener, NULL, NULL));
    recv_pattern(server, 0, 2000);
    promote_pair(client, server);
}

TEST(connect_a_socket_to_its_own_address)
{
    struct endpoint at = endpoint("127.0.0.1", 5000);
    int fd = OK(socket(AF_INET, SOCK_STREAM, 0));
    OK(bind(fd, &at.any, at.size));
    OK(connect(fd, &at.any, at.size));
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    shunt_promote(fd, QUIET_MS);
    for (uint64_t round = 0; round < 200; round++)
        check_echo(fd, round, 10);
}

TEST(accept_passes_on_options_but_not_nonblocking_mode)
{
    int listener = tcp_listen("127.0.0.1", 0);
    CHECK_ERRNO(ioctl(listener, FIONREAD, &(int){0}), EINVAL);
    set_nonblocking(listener, true);
    set_option(listener, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int flags = 0; flags <= SOCK_NONBLOCK; flags += SOCK_NONBLOCK) {
        int client = tcp_connect("127.0.0.1", port_of(listener));
        CHECK_EQ(poll_one(listener, POLLIN, PATIENCE_MS), POLLIN);
        int server = OK(accept4(listener, NULL, NULL, flags));
        promote_pair(client, server);
        CHECK_EQ(fcntl(server, F_GETFL) & O_NONBLOCK, flags);
        CHECK_EQ(get_option(server, IPPROTO_TCP, TCP_NODELAY), 1);
        CHECK_EQ(get_option(client, IPPROTO_TCP, TCP_NODELAY), 0);
        shunt_set_spin(SHUNT_SPIN_FOREVER);
        if (flags)
            CHECK_ERRNO(wait_in_recv(server), EAGAIN);
    }
}

static int bind_port(int reuse)
{
    struct endpoint at = endpoint("127.0.0.1", 5000);
    int fd = OK(socket(AF_INET, SOCK_STREAM, 0));
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, reuse);
    return bind(fd, &at.any, at.size) == 0 ? fd : -1;
}

TEST_ENDS(ports_are_the_kernels)
{
    int listener = is_server() ? OK(bind_port(1)) : -1;
    if (is_server())
        OK(listen(listener, 1));
    meet();
    CHECK_ERRNO(bind_port(1), EADDRINUSE);
    int fd = is_server() ? OK(accept(listener, NULL, NULL)) : tcp_connect("127.0.0.1", 5000);
    check_fast_exchange(fd);
    if (is_server()) {
        shell("[ $(ss -Htanp | grep -c pid=%d,) = 2 ]", getpid());
        OK(close(listener));
        OK(close(fd));
        CHECK_ERRNO(bind_port(0), EADDRINUSE);
        OK(bind_port(1));
    } else {
        recv_end_of_stream(fd);
    }
}

static void serve_hot(int fd)
{
    shunt_promote(fd, 0);
    echo(fd);
    CHECK_FAST_SENT(fd, 1);
    OK(close(fd));
}

/* The server may be asleep when the request is sent, but the reply finds this end awake. */
static void visit_hot(int port)
{
    int fd = tcp_connect("127.0.0.1", port);
    check_echo(fd, 0, 10);
    promote(fd);
    do {
        send_pattern(fd, 0, 10);
        await_unread(fd, 10);
        recv_pattern(fd, 0, 10);
    } while (fast_expected() && info_of(fd).received.fast_bytes == 0);
    OK(shutdown(fd, SHUT_WR));
    recv_end_of_stream(fd);
    OK(close(fd));
}

TEST(servers_that_accept_and_then_fork_get_lanes)
{
    int listener = tcp_listen("127.0.0.1", 5000);
    IN_CHILD (master) {
        for (int i = 0; i < 3; i++) {
            int fd = OK(accept(listener, NULL, NULL));
            IN_CHILD (worker)
                serve_hot(fd);
            OK(close(fd));
            CHECK_EQ(reap(worker), 0);
        }
    }
    for (int i = 0; i < 3; i++)
        visit_hot(5000);
    CHECK_EQ(reap(master), 0);
}

TEST(servers_with_workers_get_lanes_through_a_reload)
{
    int listener = tcp_listen("127.0.0.1", 5000);
    pid_t workers[4] = {0};
    for (size_t i = 0; i < 3 * COUNT_OF(workers); i++) {
        IN_CHILD (worker)
            for (;;)
                serve_hot(OK(accept(listener, NULL, NULL)));
        pid_t old = exchange(&workers[i % COUNT_OF(workers)], worker);
        if (old) {
            OK(kill(old, SIGTERM));
            CHECK_EQ(reap(old), 128 + SIGTERM);
        }
        visit_hot(5000);
    }
}

TEST_ENDS(servers_keep_their_lanes_beside_a_child_that_leaves_them_alone)
{
    int fd = ends_loaded();
    IN_CHILD (saver) {
        sleep_ms(QUIET_MS);
        exit(0);
    }
    recv_pattern(fd, 0, UNREAD);
    ends_prove_fast(fd);
    CHECK_EQ(reap(saver), 0);
    ends_prove_fast(fd);
}
