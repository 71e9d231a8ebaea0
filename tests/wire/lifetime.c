/* Closing, forking, exec and death: the port is the kernel's again, and nothing stays attached. */
#include <fcntl.h>
#include <net/if.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "udp.h"

static struct endpoint server(void)
{
    return endpoint(IPV4->server, PORT);
}

TEST_ENDS(rebind_at_once)
{
    int fd = udp_warmed(IPV4);

    for (int round = 0; round < 10; round++) {
        if (is_server()) {
            close(fd);
            fd = udp_bind(IPV4->any, PORT);
        }
        udp_burst(fd, server(), 2, 64);
        udp_warm(fd, IPV4->server);
    }
}

static const struct ending {
    const char *name;
    int status;
} endings[] = {{"exit", 0}, {"kill", 128 + SIGKILL}, {"exec", 0}};

TEST_ENDS_EACH(port_returns_after, endings)
{
    if (is_client()) {
        int fd = udp_warmed(IPV4);
        udp_burst(fd, server(), 5, 64);
        meet();
        return;
    }
    int hold[2], ended[2];
    OK(pipe2(hold, O_CLOEXEC));
    OK(pipe2(ended, O_CLOEXEC));
    IN_CHILD (child) {
        udp_warmed(IPV4);
        CHECK_EQ(programs_on_eth0(), under_shunt() ? 2 : 0);
        if (row->status)
            raise(SIGKILL);
        dup2(hold[0], STDIN_FILENO);
        if (strcmp(row->name, "exec") == 0)
            execlp("cat", "cat", NULL);
        exit(0);
    }
    close(ended[1]);
    CHECK_EQ(read(ended[0], &(char){0}, 1), 0);

    struct endpoint name = server();
    int fd = OK(socket(AF_INET, SOCK_DGRAM, 0));
    WAIT_UNTIL(bind(fd, &name.any, name.size) == 0);
    udp_burst(fd, name, 5, 64);
    WAIT_UNTIL(programs_on_eth0() == 0);
    shell("for i in $(seq 500); do ip link show eth0 | grep -q xdp || exit 0; sleep .02; done; "
          "false");
    close(hold[1]);
    CHECK_EQ(reap(child), row->status);
    meet();
}

/* Leaves ten datagrams unread at the server. */
static int with_unread(void)
{
    int fd = udp_warmed(IPV4);

    for (unsigned number = 0; is_client() && number < 10; number++)
        udp_send(fd, server(), number, 64);
    meet();
    sleep_ms(20);
    return fd;
}

TEST_ENDS(fork_shares_unread)
{
    int fd = with_unread();

    if (is_server()) {
        udp_expect(fd, 0, 64);
        IN_CHILD (child) {
            for (unsigned number = 1; number < 5; number++)
                udp_expect(fd, number, 64);
        }
        CHECK_EQ(reap(child), 0);
        for (unsigned number = 5; number < 10; number++)
            udp_expect(fd, number, 64);
        udp_expect_none(fd);
    }
    udp_burst(fd, server(), 5, 64);
}

TEST_ENDS(daemon_keeps_the_socket)
{
    int fd = with_unread(), closed[2];

    if (is_client()) {
        udp_burst(fd, server(), 5, 64);
        return;
    }
    OK(pipe(closed));
    IN_CHILD (child) {
        CHECK_EQ(read(closed[0], &(char){0}, 1), 1);
        for (unsigned number = 0; number < 10; number++)
            udp_expect(fd, number, 64);
        udp_burst(fd, server(), 5, 64);
    }
    close(fd);
    CHECK_EQ(write(closed[1], "", 1), 1);
    CHECK_EQ(reap(child), 0);
}

/* Half come before the fork and half after it, while the parent makes no call on the socket. */
TEST_ENDS(child_of_a_killed_reader_gets_unread)
{
    int finished[2];

    if (is_client()) {
        int fd = udp_warmed(IPV4);
        for (unsigned number = 0; number < 10; number++) {
            udp_send(fd, server(), number, 64);
            if (number == 4) {
                meet();
                meet();
            }
        }
        meet();
        return;
    }
    OK(pipe(finished));
    IN_CHILD (parent) {
        int fd = udp_warmed(IPV4);
        pid_t doomed = getpid();
        meet();
        IN_CHILD (child) {
            WAIT_UNTIL(getppid() != doomed);
            for (unsigned number = 0; number < 10; number++)
                udp_expect(fd, number, 64);
            CHECK_EQ(write(finished[1], "", 1), 1);
        }
        meet();
        meet();
        raise(SIGKILL);
    }
    close(finished[1]);
    CHECK_EQ(reap(parent), 128 + SIGKILL);
    CHECK_EQ(read(finished[0], &(char){0}, 1), 1);
}

TEST_ENDS(plain_program_gets_unread)
{
    int fd = with_unread();

    if (is_server()) {
        IN_CHILD (child) {
            dup2(fd, STDIN_FILENO);
            execle("/bin/sh", "sh", "-c",
                   "[ $(timeout 10 dd bs=64 count=10 status=none | wc -c) = 640 ]", NULL,
                   (char *[]){"PATH=/usr/bin:/bin", NULL});
        }
        CHECK_EQ(reap(child), 0);
    }
    udp_burst(fd, server(), 5, 64);
}

static const struct {
    const char *name;
    const struct family *family;
    const char *setup;
    bool tied;
} hosts[] = {
    {"ipv4", &families[0], "true", false},
    {"ipv6", &families[1], "true", false},
    {"strict_rp_filter", &families[0], "sysctl -qw net.ipv4.conf.all.rp_filter=1", false},
    {"tied_to_the_device", &families[0], "true", true},
};

/* Every third datagram comes from the server's own host, and so lies in the kernel. */
TEST_ENDS_EACH(second_epoll_set_gets_unread_in_order, hosts)
{
    struct endpoint to = endpoint(row->family->server, PORT);
    int fd = udp_bind(row->family->any, PORT), near = udp_bind(row->family->any, 0), set = -1;
    struct epoll_event event = {.events = EPOLLIN};

    shell("%s", row->setup);
    if (row->tied)
        set_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX, (int)if_nametoindex("eth0"));
    udp_warm(fd, row->family->server);
    for (unsigned number = 0; number < 9; number++, meet())
        if (is_server() == (number % 3 == 1))
            udp_send(is_server() ? near : fd, to, number, 64);
    if (is_client())
        return;
    for (int sets = 0; sets < 2; sets++)
        OK(epoll_ctl(set = OK(epoll_create1(0)), EPOLL_CTL_ADD, fd, &event));
    for (unsigned number = 0; number < 9; number++) {
        CHECK_EQ(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
        udp_expect(fd, number, 64);
    }
    udp_expect_none(fd);
}

TEST_ENDS(descriptors_are_not_the_programs)
{
    int fd = udp_warmed(IPV4), nothing = OK(open("/dev/null", O_WRONLY));
    long limit = sysconf(_SC_OPEN_MAX), top = limit < 4096 ? limit : 4096;

    CHECK_EQ(nothing, fd + 1);
    for (int number = (int)top - 64; number < top - 32; number++) {
        CHECK_ERRNO(close(number), EBADF);
        CHECK_EQ(dup2(nothing, number), number);
    }
    closefrom(nothing);
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(child_leaves_it_alone)
{
    int fd = udp_warmed(IPV4), set = OK(epoll_create1(0));

    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    CHECK_EQ(epoll_wait(set, &(struct epoll_event){0}, 1, 1), 0);
    for (int order = 0; order < 3; order++) {
        IN_CHILD (child) {
            if (order) {
                close(order == 1 ? fd : set);
                close(order == 1 ? set : fd);
            }
            exit(0);
        }
        CHECK_EQ(reap(child), 0);
    }
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(switched_off_and_on)
{
    int fd = with_unread();

    /* The command waits until what the path holds has been read. */
    IN_CHILD (command) {
        if (under_shunt())
            shell(SHUNT_PROGRAM " off %d >/dev/null", getppid());
    }
    sleep_ms(100);
    for (unsigned number = 0; is_server() && number < 10; number++)
        udp_expect(fd, number, 64);
    CHECK_EQ(reap(command), 0);
    await_reason(fd, "off");
    long seen = udp_stack_count();
    udp_burst(fd, server(), 5, 64);
    CHECK_EQ(udp_stack_count() - seen, is_server() ? 5 : 0);
    if (under_shunt())
        shell(SHUNT_PROGRAM " on %d >/dev/null", getpid());
    udp_warm(fd, IPV4->server);
}

TEST_ENDS(keeper_is_killed)
{
    int fd = udp_warmed(IPV4);

    kill_keeper();
    WAIT_UNTIL(programs_on_eth0() == 0);
    udp_burst(fd, server(), 20, 64);
    close(fd);
    fd = udp_bind(IPV4->any, PORT);
    shunt_promote(fd, 0);
    await_reason(fd, "keeper");
    udp_burst(fd, server(), 20, 64);
}

static int kill_rounds(void)
{
    const char *rounds = getenv("TEST_KILLS");
    return rounds ? (int)strtol(rounds, NULL, 10) : 4;
}

/* Every datagram whose send returned has left. The kill comes at any moment, set-up included. */
TEST_ENDS(sender_is_killed)
{
    unsigned *sent =
        mmap(NULL, sizeof *sent, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int fd = is_server() ? udp_bind(IPV4->any, PORT) : -1;

    if (is_server())
        set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20);
    for (int round = 0; round < kill_rounds(); round++) {
        meet();
        if (is_server()) {
            long count = trade(0);
            for (unsigned number = 0; number < count; number++)
                udp_expect(fd, number, 64);
            sleep_ms(10);
            recv(fd, NULL, 0, MSG_DONTWAIT); /* the one that was being sent */
            CHECK_ERRNO(recv(fd, NULL, 0, MSG_DONTWAIT), EAGAIN);
            continue;
        }
        *sent = 0;
        IN_CHILD (child) {
            for (fd = udp_bind(IPV4->any, PORT);; fetch_add(sent, 1)) {
                udp_send(fd, server(), *sent, 64);
                usleep(*sent % 8 ? 0 : 200);
                if (info_of(fd).sent.fast_messages > 200 || *sent > 10000)
                    pause();
            }
        }
        sleep_ms((unsigned)random() % 200);
        OK(kill(child, SIGKILL));
        reap(child);
        trade(*sent);
    }
    WAIT_UNTIL(is_server() || programs_on_eth0() == 0);
}

/* The port's next owner gets the very next datagram of a flow that was being taken. */
TEST_ENDS(receiver_is_killed)
{
    int fd = is_client() ? udp_bind(IPV4->any, PORT) : -1;

    for (int round = 0; round < kill_rounds(); round++) {
        if (is_server()) {
            IN_CHILD (child) {
                udp_warmed(IPV4);
                raise(SIGKILL);
            }
            CHECK_EQ(reap(child), 128 + SIGKILL);
            fd = udp_bind(IPV4->any, PORT);
        } else {
            udp_warm(fd, IPV4->server);
        }
        udp_burst(fd, server(), 5, 64);
        if (is_server())
            close(fd);
    }
    WAIT_UNTIL(is_client() || programs_on_eth0() == 0);
}
