/* Kills at random moments, in the rendezvous and on the fast path. The case's process survives. */
#include "udp.h"

#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define ROUNDS 50
#define WINDOW 100

static const struct scene {
    const char *name, *to;
    bool multicast, epoll;
} scenes[] = {
    {"unicast/blocking", "127.0.0.1", false, false},
    {"unicast/epoll", "127.0.0.1", false, true},
    {"multicast/blocking", GROUP, true, false},
    {"multicast/epoll", GROUP, true, true},
};

struct progress {
    uint32_t sent, received;
};

static struct progress *shared_progress(void)
{
    return mmap(NULL, sizeof(struct progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                -1, 0);
}

static void die_soon(unsigned round)
{
    timer_t timer;

    srandom(round + 1);
    uint64_t ns = 1 + (uint64_t)random() % (20 * MICROSECOND << random() % 8);
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGKILL}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value = clock_to_timespec(ns)}, NULL));
}

static int receiver_for(const struct scene *scene)
{
    int fd = scene->multicast ? udp_member(GROUP, PORT) : udp_bound(scene->to, PORT);

    shunt_promote(fd, 0);
    return fd;
}

/* In odd rounds the clock starts only once the fast path carries. */
[[noreturn]] static void publish_until_killed(const struct scene *scene, struct progress *progress,
                                              unsigned round)
{
    struct endpoint to = endpoint(scene->to, PORT);
    int fd = udp_bound("0.0.0.0", 0);

    shunt_promote(fd, 0);
    /* Before Linux 6.5 the kernel reorders the datagrams of a sender that changes core. */
    stay_on_core(sched_getcpu());
    for (bool dying = false;;) {
        if (!dying && (round % 2 == 0 || !fast_expected() || fast_sent(fd))) {
            die_soon(round);
            dying = true;
        }
        while (progress->sent - load_acquire(&progress->received) == WINDOW)
            sched_yield();
        send_numbered(fd, &to, progress->sent, 4 + progress->sent % 200);
        store_release(&progress->sent, progress->sent + 1);
    }
}

static bool take_next(int fd, struct progress *progress, int flags)
{
    uint32_t number;
    ssize_t size = recv(fd, &number, sizeof number, flags | MSG_TRUNC);

    CHECK(size >= 0 || errno == EAGAIN);
    if (size >= 0) {
        CHECK_EQ(number, progress->received);
        CHECK_EQ(size, 4 + number % 200);
        store_release(&progress->received, number + 1);
    }
    return size >= 0;
}

static int count_logs(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[512];
    int count = 0;

    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "shunt-log") || strstr(line, "shunt-bells");
    fclose(maps);
    return count;
}

TEST_EACH(kill_of_the_publisher, scenes)
{
    struct progress *progress = shared_progress();
    struct epoll_event event = {EPOLLIN | EPOLLET, {0}};

    multicast_network();
    int fd = receiver_for(row), set = OK(epoll_create1(0));
    OK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 1000}, sizeof(struct timeval)));
    if (row->epoll)
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));

    for (unsigned round = 0; round < ROUNDS; round++) {
        *progress = (struct progress){0};
        /* Datagrams reach a member that sleeps through the kernel. */
        shunt_set_spin(round % 2 ? 1000 : SHUNT_SPIN_DEFAULT);
        IN_CHILD (victim)
            publish_until_killed(row, progress, round);
        int status = 0;
        while (!OK(waitpid(victim, &status, WNOHANG))) {
            if (row->epoll && !OK(epoll_wait(set, &event, 1, 1)))
                continue;
            while (take_next(fd, progress, row->epoll ? MSG_DONTWAIT : 0))
                continue;
        }
        CHECK_EQ(WTERMSIG(status), SIGKILL);
        while (take_next(fd, progress, MSG_DONTWAIT))
            continue;
        CHECK_GE(progress->received, progress->sent);
        expect_nothing(fd);
    }
    CHECK_FAST_RECEIVED(fd, ROUNDS / 2);
    WAIT_UNTIL(count_logs() == 0);
}

/* The other member misses nothing, whatever the victim was doing. */
TEST(kill_of_a_member)
{
    struct flow flow = multicast_flow(1);

    for (unsigned round = 0; round < ROUNDS; round++) {
        IN_CHILD (victim) {
            int fd = receiver_for(&scenes[2]);
            char byte;
            while (round % 2 && fast_expected() && !fast_received(fd))
                if (recv(fd, &byte, 1, MSG_DONTWAIT) < 0)
                    usleep(100);
            die_soon(round);
            for (;;)
                OK(recv(fd, &byte, 1, 0));
        }
        int status = 0;
        while (!OK(waitpid(victim, &status, WNOHANG))) {
            flow_send(&flow, 5);
            flow_drain(&flow);
            usleep(50);
        }
        CHECK_EQ(WTERMSIG(status), SIGKILL);
        flow_warm(&flow);
    }
    OK(close(flow.sender));
    OK(close(flow.members[0]));
    WAIT_UNTIL(count_logs() == 0);
}
