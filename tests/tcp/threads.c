#include "common.h"

#include <spawn.h>

static long accept_call(int listener)
{
    return accept(listener, NULL, NULL);
}

static long read_call(int fd)
{
    recv_pattern(fd, 0, UNREAD);
    return 0;
}

static long write_call(int fd)
{
    send_unread(fd, 0, UNREAD);
    return 0;
}

static long close_call(int fd)
{
    return close(fd);
}

static long on_a_thread(long (*function)(int fd), int fd)
{
    struct call call;
    call_start(&call, function, fd);
    return OK(call_finish(&call));
}

TEST(threads_hand_a_socket_on)
{
    int listener = tcp_listen("127.0.0.1", 0);
    int client = tcp_connect("127.0.0.1", port_of(listener));
    int server = (int)on_a_thread(accept_call, listener);
    promote_pair(client, server);
    send_unread(client, 0, UNREAD);
    on_a_thread(read_call, server);
    on_a_thread(write_call, server);
    on_a_thread(close_call, server);
    recv_pattern(client, 0, UNREAD);
    recv_end_of_stream(client);
}

#define NUMBERS 20000
static uint8_t times_seen[2 * NUMBERS];
static uint32_t next_sender;

static long collect_numbers(int fd)
{
    uint32_t number, last[2] = {0, 0};
    for (ssize_t size; (size = recv(fd, &number, sizeof number, 0)) != 0;) {
        CHECK_EQ(size, sizeof number);
        CHECK_LE(number, 2 * NUMBERS - 1);
        CHECK_GE(number, last[number % 2]);
        last[number % 2] = number;
        fetch_add(&times_seen[number], 1);
    }
    return 0;
}

static long send_numbers(int fd)
{
    for (uint32_t number = fetch_add(&next_sender, 1); number < 2 * NUMBERS; number += 2)
        CHECK_EQ(write(fd, &number, sizeof number), sizeof number);
    return 0;
}

TEST(threads_share_both_ends_and_each_byte_goes_to_one)
{
    struct pair pair = promoted_pair();
    struct call readers[2], writers[2];
    /* Whole numbers to a segment, so that no read splits one. */
    set_option(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int i = 0; i < 2; i++) {
        call_start(&writers[i], send_numbers, pair.client);
        call_start(&readers[i], collect_numbers, pair.server);
    }
    for (int i = 0; i < 2; i++)
        call_finish(&writers[i]);
    OK(shutdown(pair.client, SHUT_WR));
    for (int i = 0; i < 2; i++)
        call_finish(&readers[i]);
    for (size_t number = 0; number < COUNT_OF(times_seen); number++)
        CHECK_EQ(times_seen[number], 1);
    CHECK_FAST_SENT(pair.client, 4);
}

#define RECORD 50000
static int records_in_flight;

/* So few are in flight that the kernel never has to wait for room in the middle of one. */
static long send_records(int fd)
{
    char record[RECORD];
    memset(record, (int)fetch_add(&next_sender, 1), sizeof record);
    for (int i = 0; i < 200; i++) {
        while (load_acquire(&records_in_flight) > 16)
            sched_yield();
        fetch_add(&records_in_flight, 1);
        CHECK_EQ(write(fd, record, sizeof record), sizeof record);
    }
    return 0;
}

TEST(threads_writes_that_fit_the_buffer_are_not_interleaved)
{
    struct pair pair = promoted_pair();
    struct call writers[3];
    static char record[RECORD];
    CHECK_GE(get_option(pair.client, SOL_SOCKET, SO_SNDBUF), 40 * RECORD);
    for (size_t i = 0; i < COUNT_OF(writers); i++)
        call_start(&writers[i], send_records, pair.client);
    for (size_t i = 0; i < 200 * COUNT_OF(writers); i++) {
        CHECK_EQ(recv(pair.server, record, RECORD, MSG_WAITALL), RECORD);
        CHECK_EQ(memcmp(record, record + 1, RECORD - 1), 0);
        fetch_sub(&records_in_flight, 1);
    }
    CHECK_FAST_SENT(pair.client, 1);
}

static long send_bytes(int fd)
{
    for (uint64_t offset = 0; offset < 5000; offset++)
        send_pattern(fd, offset, 1);
    return 0;
}

TEST(threads_empty_recv_gives_only_eagain_beside_a_sender)
{
    struct pair pair = promoted_pair();
    struct call sender;
    call_start(&sender, send_bytes, pair.client);
    while (!call_done(&sender))
        CHECK_ERRNO(recv(pair.client, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
    recv_pattern(pair.server, 0, 5000);
    prove_fast(pair.client, pair.server);
}

static long count_accepts(int listener)
{
    long count = 0;
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; count++) {
        echo(fd);
        OK(close(fd));
    }
    CHECK_EQ(errno, EINVAL);
    return count;
}

TEST(threads_share_a_port_and_shutdown_wakes_their_accepts)
{
    struct endpoint at = endpoint("127.0.0.1", 5000);
    struct call workers[4];
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        int listener = OK(socket(AF_INET, SOCK_STREAM, 0));
        set_option(listener, SOL_SOCKET, SO_REUSEPORT, 1);
        OK(bind(listener, &at.any, at.size));
        OK(listen(listener, 16));
        call_start(&workers[i], count_accepts, listener);
    }
    for (int i = 0; i < 1000; i++) {
        int fd = tcp_connect("127.0.0.1", 5000);
        check_echo(fd, 0, 10);
        OK(close(fd));
    }
    long total = 0;
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        OK(shutdown(workers[i].fd, SHUT_RDWR));
        CHECK_GE(call_finish(&workers[i]), 1);
        total += workers[i].result;
    }
    CHECK_EQ(total, 1000);
}

static bool stop;

static long echo_until_stopped(int fd)
{
    for (uint64_t round = 0; !load_acquire(&stop); round++)
        check_echo(fd, round, 50);
    return 0;
}

static long echo_until_end(int fd)
{
    echo(fd);
    return 0;
}

static char *true_words[] = {"true", NULL};

static void run_by_fork(void)
{
    IN_CHILD (child) {
        struct pair own = promoted_pair();
        OK(close(own.client));
    }
    CHECK_EQ(reap(child), 0);
}

static void run_by_vfork(void)
{
    // NOLINTBEGIN(clang-analyzer-unix.Vfork): programs do close descriptors here
    pid_t child = vfork();
    if (child == 0) {
        for (int fd = 3; fd < 16; fd++)
            close(fd);
        execv("/bin/true", true_words);
        _exit(1);
    }
    // NOLINTEND(clang-analyzer-unix.Vfork)
    CHECK_EQ(reap(child), 0);
}

static void run_by_spawn(void)
{
    pid_t child;
    CHECK_EQ(posix_spawn(&child, "/bin/true", NULL, NULL, true_words, environ), 0);
    CHECK_EQ(reap(child), 0);
}

static void run_by_system(void)
{
    CHECK_EQ(system("true"), 0);
}

static const struct {
    const char *name;
    void (*run)(void);
} runners[] = {{"fork", run_by_fork},
               {"vfork", run_by_vfork},
               {"posix_spawn", run_by_spawn},
               {"system", run_by_system}};

TEST_EACH(threads_keep_their_lanes_through, runners)
{
    struct pair pair = promoted_pair();
    struct call client, server;
    OK(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC));
    call_start(&server, echo_until_end, pair.server);
    call_start(&client, echo_until_stopped, pair.client);
    for (int round = 0; round < 10; round++)
        row->run();
    store_release(&stop, true);
    call_finish(&client);
    CHECK_EQ(info_of(pair.client).path, expected_path());
    CHECK_EQ(info_of(pair.server).path, expected_path());
    OK(close(pair.client));
    call_finish(&server);
}
