/* What the library costs: threads, descriptors, memory and idle CPU; and when it promotes. */
#include "common.h"

#include <sys/single_threaded.h>
#include <sys/stat.h>

static int thread_count(void)
{
    return count_entries("/proc/self/task");
}

static int descriptor_count(void)
{
    return count_entries("/proc/self/fd");
}

/* Private and shared memory that the process has touched; not its code. */
static long resident_kib(void)
{
    return proc_figure("/proc/self/smaps_rollup", "Anonymous:") +
           proc_figure("/proc/self/status", "RssShmem:");
}

TEST(startup_constructor_may_use_sockets)
{
    IN_CHILD (child) {
        OK(setenv("TEST_EARLY", "1", 1));
        OK(execl("/proc/self/exe", "early", NULL));
    }
    CHECK_EQ(reap(child), 42);
}

extern void (*early_prepare)(void), (*early_child)(void);
static struct pair at_fork;

static void use_sockets_before_fork(void)
{
    OK(close(tcp_listen("127.0.0.1", 0)));
    send_unread(at_fork.client, 0, 10);
}

static void use_sockets_in_child(void)
{
    send_pattern(at_fork.client, 10, 10);
    OK(close(at_fork.server));
}

TEST(startup_fork_handlers_of_other_libraries_may_use_sockets)
{
    at_fork = promoted_pair();
    early_prepare = use_sockets_before_fork;
    early_child = use_sockets_in_child;
    IN_CHILD (child)
        CHECK_ERRNO(wait_in_recv(at_fork.server), EBADF);
    CHECK_EQ(reap(child), 0);
    send_pattern(at_fork.client, 20, 10);
    recv_pattern(at_fork.server, 0, 30);
}

TEST(startup_adds_nothing_to_a_program_without_sockets)
{
    char output[256] = "";
    closefrom(3);
    FILE *child = popen("exec 2>&1; ls /proc/$$/task | wc -l; echo /proc/self/fd/*", "r");
    CHECK(child && fread(output, 1, sizeof output - 1, child) > 0);
    CHECK_EQ(pclose(child), 0);
    CHECK_STR(output, "1\n/proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2 /proc/self/fd/3\n");
}

TEST(descriptors_are_the_programs_alone)
{
    closefrom(3);
    struct pair pair = promoted_pair();
    struct stat status;
    OK(fstat(pair.server, &status));
    CHECK(S_ISSOCK(status.st_mode));
    CHECK_EQ(pair.server, 5);
    CHECK_EQ(socket(AF_INET, SOCK_STREAM, 0), 3);
    CHECK_EQ(epoll_with(pair.server, EPOLLIN), 6);
    prove_fast(pair.client, pair.server);
    CHECK_EQ(descriptor_count(), 8);
    limit(RLIMIT_NOFILE, 7);
    CHECK_ERRNO(socket(AF_INET, SOCK_STREAM, 0), EMFILE);
}

TEST(descriptors_can_all_be_closed)
{
    for (int round = 0; round < 3; round++) {
        struct pair pair = promoted_pair();
        epoll_with(pair.server, EPOLLIN);
        send_unread(pair.client, 0, 10);
        for (int fd = 3; fd < 1024; fd++)
            close(fd);
    }
}

static void churn(int count, bool hot)
{
    int listener = tcp_listen("127.0.0.1", 5000);
    int descriptors = descriptor_count();
    long resident = 0;
    for (int i = 0; i < count; i++) {
        if (i == count / 4)
            resident = resident_kib();
        int client = tcp_connect("127.0.0.1", 5000);
        int server = OK(accept(listener, NULL, NULL));
        if (hot)
            promote_pair(client, server);
        send_pattern(client, 0, 10);
        recv_pattern(server, 0, 10);
        close_with_reset(server);
        OK(close(client));
    }
    CHECK_EQ(descriptor_count(), descriptors);
    WAIT_UNTIL(resident_kib() <= resident + 256);
    if (!hot)
        CHECK_EQ(thread_count(), 1);
}

TEST(short_connections_leave_nothing_and_start_no_thread)
{
    churn(2000, false);
}

TEST(promoted_connections_leave_nothing)
{
    churn(200, true);
    OK(close(3));
    WAIT_UNTIL(thread_count() == 1);
}

TEST(long_run_of_short_connections_leaves_nothing)
{
    churn(100000, false);
}

TEST(memory_of_a_cold_socket_is_under_1_kib)
{
    limit(RLIMIT_NOFILE, 4100);
    tcp_pair();
    long before = resident_kib();
    for (int i = 0; i < 2000; i++) {
        struct pair pair = tcp_pair();
        send_pattern(pair.client, 0, 10);
        recv_pattern(pair.server, 0, 10);
    }
    CHECK_LE(resident_kib() - before, 4000 - 1);
}

/* Each carries far more than 64 KiB in all, but never in bulk. */
TEST(memory_of_a_promoted_socket_is_within_64_kib)
{
    struct pair first = promoted_pair();
    send_unread(first.client, 0, 65536);
    long before = resident_kib();
    for (int i = 0; i < 10; i++) {
        struct pair pair = promoted_pair();
        for (int round = 0; round < 400; round++) {
            send_pattern(pair.client, 0, 500);
            recv_pattern(pair.server, 0, 500);
            send_pattern(pair.server, 0, 500);
            recv_pattern(pair.client, 0, 500);
        }
    }
    CHECK_LE(resident_kib() - before, 20 * 64);
}

static void exhaust_address_space(void)
{
    limit(RLIMIT_AS, (rlim_t)proc_figure("/proc/self/status", "VmSize:") * 1024 + 65536);
}

static void forbid_files(void)
{
    limit(RLIMIT_FSIZE, 0);
}

static void forbid_descriptors(void)
{
    limit(RLIMIT_NOFILE, 0);
}

static void forbid_threads(void)
{
    become_user(NOBODY);
    limit(RLIMIT_NPROC, 0);
}

static const struct {
    const char *name;
    void (*impose)(void);
} shortages[] = {{"memory", exhaust_address_space},
                 {"file_size", forbid_files},
                 {"descriptors", forbid_descriptors},
                 {"threads", forbid_threads}};

TEST_ENDS_EACH(shortage_leaves_the_connection_working, shortages)
{
    int fd = ends_connect();
    if (is_server())
        row->impose();
    meet();
    shunt_promote(fd, QUIET_MS);
    for (uint64_t round = 0; round < 200; round++)
        check_echo(fd, round, 10);
    (is_client() ? send_pattern : recv_pattern)(fd, 0, 1 << 20);
    meet();
}

static void hold_many(int count, bool hot)
{
    closefrom(3);
    limit(RLIMIT_NOFILE, (rlim_t)count + 5);
    int listener = is_server() ? tcp_listen("0.0.0.0", 5000) : OK(dup(0));
    int set = OK(epoll_create1(0));
    const int first = set + 1, end = first + count;
    for (int fd = first; fd < end; fd++) {
        if ((fd - first) % 1000 == 0)
            meet();
        char host[16]; /* several addresses, so that ports do not run out */
        snprintf(host, sizeof host, "127.0.0.%d", 1 + fd % 8);
        CHECK_EQ(is_server() ? accept(listener, NULL, NULL) : tcp_connect(host, 5000), fd);
        OK(epoll_change(set, EPOLL_CTL_ADD, fd, EPOLLIN));
    }
    for (int fd = first; hot && fd < end; fd++)
        promote(fd);
    meet();
    for (int fd = first; fd < end; fd++)
        send_pattern(fd, 0, 10);
    meet();
    for (int left = count; left > 0;) {
        struct epoll_event events[64];
        int ready = epoll_wait(set, events, COUNT_OF(events), PATIENCE_MS);
        CHECK_GE(ready, 1);
        for (int i = 0; i < ready; i++, left--)
            recv_pattern(events[i].data.fd, 0, 10);
    }
    CHECK_EQ(epoll_one(set, 0), 0);
    meet();
    if (hot)
        ends_prove_fast(end - 1);
}

TEST_ENDS(many_cold_connections_fit_the_same_descriptor_limit)
{
    hold_many(10000, false);
}

TEST_ENDS(many_promoted_connections_fit_the_same_descriptor_limit)
{
    hold_many(500, true);
}

TEST_ENDS(long_10000_promoted_connections)
{
    hold_many(10000, true);
}

TEST_ENDS(long_up_to_35000_connections_are_each_reported)
{
    struct rlimit descriptors;
    OK(getrlimit(RLIMIT_NOFILE, &descriptors));
    hold_many((int)min_u64(35000, descriptors.rlim_max - 5), false);
}

static uint64_t cpu_used(void)
{
    struct timespec used;
    OK(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used));
    return clock_from_timespec(used);
}

/* Under 0.1% of a core. Work that promotion began, such as the audit, may spoil the first tries. */
static bool stays_idle(unsigned milliseconds)
{
    uint64_t before = cpu_used();
    sleep_ms(milliseconds);
    return cpu_used() - before < milliseconds * MICROSECOND;
}

TEST_ENDS_EACH(idle_wait_uses_no_cpu_in, waiters)
{
    int fd = ends_promoted();
    struct call waiter;
    call_block(&waiter, row->wait, fd);
    sleep_ms(100);
    WAIT_UNTIL(stays_idle(400));
    meet();
    send_pattern(fd, 0, 1);
    CHECK_EQ(call_finish(&waiter), 1);
    meet();
}

/* Promotion is asynchronous, so on a loaded machine it need only have begun by then. */
TEST_ENDS(promotion_begins_within_1000_messages)
{
    int fd = ends_connect();
    check_echo(fd, 0, 10);
    await_reason(fd, "cold");
    for (int round = 1; round < 500; round++)
        check_echo(fd, 0, 10);
    CHECK(strcmp(info_of(fd).reason, "cold") != 0);
    for (bool there = false; !(trade(there) && there); there = info_of(fd).path == expected_path())
        check_echo(fd, 0, 10);
    ends_prove_fast(fd);
}

TEST_ENDS(peer_without_shunt_costs_no_thread)
{
    int fd = ends_connect();
    for (int round = 0; round < 2000; round++)
        check_echo(fd, 0, 10);
    if (shunt_on_one_end())
        await_reason(fd, "peer-plain");
    CHECK_EQ(__libc_single_threaded, !fast_expected());
    meet();
}

TEST_ENDS(promotion_follows_one_way_bulk)
{
    int fd = ends_connect();
    for (bool there = false; !(trade(there) && there); there = info_of(fd).path == expected_path())
        (is_client() ? send_pattern : recv_pattern)(fd, 0, 1 << 20);
    ends_prove_fast(fd);
}

TEST_ENDS(counters_add_up_to_the_traffic)
{
    int fd = ends_connect();
    check_echo(fd, 0, 100);
    ends_promote(fd);
    for (int round = 0; round < 99; round++)
        check_echo(fd, 0, 100);
    struct shunt_info info = info_of(fd);
    CHECK_EQ(info.sent.fast_bytes + info.sent.kernel_bytes, under_shunt() ? 10000 : 0);
    CHECK_EQ(info.sent.fast_messages + info.sent.kernel_messages, under_shunt() ? 100 : 0);
    CHECK_EQ(info.received.fast_bytes + info.received.kernel_bytes, under_shunt() ? 10000 : 0);
    if (shunt_on_one_end())
        await_reason(fd, "peer-plain");
    meet();
}

static void wrap_in_stdio(int fd)
{
    CHECK(fdopen(fd, "w"));
}

static void hand_to_a_program(int fd)
{
    (void)fd;
    CHECK_EQ(system("true"), 0);
}

static void use_in_a_child(int fd)
{
    IN_CHILD (child)
        send_pattern(fd, 0, 1);
    CHECK_EQ(reap(child), 0);
    send_pattern(fd, 1, 1);
}

static void send_urgent_data(int fd)
{
    CHECK_EQ(send(fd, "!", 1, MSG_OOB), 1);
}

static void set_low_water_mark(int fd)
{
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2);
}

static const struct {
    const char *name;
    void (*cause)(int fd);
} reasons[] = {{"stdio", wrap_in_stdio},
               {"inherited", hand_to_a_program},
               {"shared", use_in_a_child},
               {"call", send_urgent_data},
               {"option", set_low_water_mark}};

TEST_ENDS_EACH(retreat_gives_the_reason, reasons)
{
    int fd = ends_promoted();
    if (is_server()) {
        row->cause(fd);
        await_reason(fd, row->name);
    }
    meet();
}
