/* A thousand kills at random moments. The case's own process survives them all, so that whatever
 * each kill leaves behind adds up where it can be seen. */
#include "support/net.h"
#include "support/path.h"

#include <glob.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>

enum {
    ROUNDS = 125,
    PIECE_MOST = 1 << 15
};

enum job {
    SEND,
    RECEIVE,
    ASK,
    ANSWER
};
enum wait {
    BLOCKING,
    POLL,
    EPOLL,
    AFTER_DEATH
};

static const struct scene {
    const char *name;
    enum job victim, survivor;
    enum wait wait;
    bool both_die;
} scenes[] = {
    {"sender/blocking", SEND, RECEIVE, BLOCKING, false},
    {"sender/epoll", SEND, RECEIVE, EPOLL, false},
    {"sender/read_later", SEND, RECEIVE, AFTER_DEATH, false},
    {"client/poll", ASK, ANSWER, POLL, false},
    {"client/epoll", ASK, ANSWER, EPOLL, false},
    {"server", ANSWER, ASK, BLOCKING, false},
    {"receiver", RECEIVE, SEND, BLOCKING, false},
    {"both", ASK, ANSWER, BLOCKING, true},
};

struct progress {
    uint64_t sent, received, fast;
};

struct party {
    int fd, set;
    enum wait wait;
    unsigned random;
    size_t piece_most;
    uint64_t warm; /* fast bytes before the clock started */
    struct progress *progress;
};

/* Returns false once the peer is gone. */
static bool send_piece(struct party *party)
{
    char piece[PIECE_MOST];
    size_t size = 1 + rand_r(&party->random) % party->piece_most;
    pattern_fill(piece, party->progress->sent, size);
    ssize_t sent = send(party->fd, piece, size, MSG_NOSIGNAL);
    CHECK(sent > 0 || errno == EPIPE || errno == ECONNRESET);
    store_release(&party->progress->sent, party->progress->sent + (sent > 0 ? sent : 0));
    return sent > 0;
}

static ssize_t receive_piece(struct party *party)
{
    char piece[PIECE_MOST];
    ssize_t got;
    int flags = party->wait == POLL || party->wait == EPOLL ? MSG_DONTWAIT : 0;
    while ((got = recv(party->fd, piece, sizeof piece, flags)) < 0 && errno == EAGAIN) {
        if (party->wait == POLL)
            CHECK(poll_one(party->fd, POLLIN, PATIENCE_MS));
        else
            CHECK_EQ(epoll_wait(party->set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
    }
    CHECK(got >= 0 || errno == ECONNRESET);
    if (got > 0) {
        pattern_check(piece, party->progress->received, got);
        party->progress->received += got;
    }
    return got;
}

static uint64_t fast_bytes(int fd)
{
    struct shunt_info info = info_of(fd);
    return info.sent.fast_bytes + info.received.fast_bytes;
}

static void note_path(struct party *party)
{
    party->progress->fast = fast_bytes(party->fd) - party->warm;
}

/* Works until the peer is gone, then reads what is left. */
static void work(struct party *party, enum job job)
{
    bool alive = job != ASK || send_piece(party);
    while (alive) {
        alive = (job == SEND || receive_piece(party) > 0) && (job == RECEIVE || send_piece(party));
        if (!party->progress->fast)
            note_path(party);
    }
    while (receive_piece(party) > 0)
        continue;
}

static void die_soon(unsigned *random)
{
    timer_t timer;
    uint64_t ns = 1 + rand_r(random) % (50 * MICROSECOND << rand_r(random) % 8);
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGKILL}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value = clock_to_timespec(ns)}, NULL));
}

/* Passes bytes to and fro until the victim has seen the fast path carry them. */
static void warm_up(int fd, bool victim)
{
    struct shunt_info cold = {0};
    uint64_t began = clock_now();
    char done = false;
    promote(fd);
    while (!done) {
        if (victim) {
            done = went_fast_both_ways(fd, &cold, began);
            CHECK_EQ(write(fd, &done, 1), 1);
        }
        WAIT_UNTIL(recv(fd, &done, 1, MSG_DONTWAIT) == 1);
        if (!victim)
            CHECK_EQ(write(fd, &done, 1), 1);
    }
}

/* In even rounds the clock starts before the rendezvous, in odd ones on the fast path. */
static void be_victim(const struct scene *scene, struct party party, int port, unsigned round)
{
    party.fd = tcp_connect("127.0.0.1", port);
    if (round % 2)
        warm_up(party.fd, true);
    die_soon(&party.random);
    shunt_promote(party.fd, 0);
    work(&party, scene->victim);
    pause();
}

static void be_survivor(const struct scene *scene, struct party party, int listener, pid_t victim,
                        unsigned round)
{
    party.fd = OK(accept(listener, NULL, NULL));
    party.wait = scene->wait;
    party.set = OK(epoll_create1(0));
    if (scene->wait == EPOLL)
        OK(epoll_ctl(party.set, EPOLL_CTL_ADD, party.fd,
                     &(struct epoll_event){.events = EPOLLIN | EPOLLET}));
    if (round % 2)
        warm_up(party.fd, false);
    party.warm = fast_bytes(party.fd);
    shunt_promote(party.fd, 0);
    if (scene->wait == AFTER_DEATH)
        OK(waitid(P_PID, victim, &(siginfo_t){0}, WEXITED | WNOWAIT));
    if (scene->both_die) {
        WAIT_UNTIL(poll_one(party.fd, POLLIN, 0));
        die_soon(&party.random);
    }

    /* A victim that was sent nothing has no unread input, and so ends its stream cleanly. */
    if (scene->survivor == RECEIVE) {
        ssize_t got;
        while ((got = receive_piece(&party)) > 0)
            continue;
        CHECK_EQ(got, 0);
    } else {
        work(&party, scene->survivor);
    }
    note_path(&party);
    close(party.set);
    close(party.fd);
}

/* Returns whether the fast path carried data. */
static bool play(const struct scene *scene, int listener, unsigned round, struct progress shared[2])
{
    bool talk = scene->victim == ASK || scene->victim == ANSWER;
    struct party party = {.random = round * 2654435761u, .progress = &shared[0]};
    party.piece_most = 1 + rand_r(&party.random) % (talk || round % 4 < 2 ? 200 : PIECE_MOST);
    shared[0] = shared[1] = (struct progress){0};

    /* Data reaches a reader that sleeps through the kernel. */
    shunt_set_spin(round % 2 ? 5000 : SHUNT_SPIN_DEFAULT);
    int port = port_of(listener);
    IN_CHILD (victim)
        be_victim(scene, party, port, round);
    party.progress = &shared[1];
    if (scene->both_die) {
        IN_CHILD (other) {
            be_survivor(scene, party, listener, victim, round);
            pause();
        }
        CHECK_EQ(reap(other), 128 + SIGKILL);
    } else {
        be_survivor(scene, party, listener, victim, round);
    }
    CHECK_EQ(reap(victim), 128 + SIGKILL);
    if (!scene->both_die && shared[1].received < shared[0].sent)
        FAIL("round %u: %lu bytes were accepted and %lu arrived", round, shared[0].sent,
             shared[1].received);
    return shared[1].fast > 0;
}

static size_t count_files(const char *pattern)
{
    glob_t found;
    size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static size_t count_lines(const char *path, const char *word)
{
    char line[512];
    size_t count = 0;
    FILE *file = fopen(path, "re");
    CHECK(file);
    while (fgets(line, sizeof line, file))
        count += strstr(line, word) != NULL;
    fclose(file);
    return count;
}

TEST_EACH(kill, scenes)
{
    OK(unshare(CLONE_NEWNS | CLONE_NEWIPC));
    OK(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
    OK(mount("none", "/dev/shm", "tmpfs", 0, NULL));
    OK(mount("none", "/run", "tmpfs", 0, NULL));
    OK(mount("none", "/var/tmp", "tmpfs", 0, NULL));
    OK(chdir("/var/tmp"));
    OK(setenv("TMPDIR", "/var/tmp", 1));

    struct progress *shared =
        mmap(NULL, 2 * sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    size_t descriptors = count_files("/proc/self/task/*/fd/*");
    size_t names = count_lines("/proc/net/unix", "@");
    size_t segments = count_lines("/proc/self/maps", "s 0");

    int listener = tcp_listen("127.0.0.1", 0);
    unsigned fast_rounds = 0;
    /* On the wire each victim has BPF programs loaded for it, and on rdma a library. */
    bool on_wire = expected_path() == SHUNT_PATH_WIRE;
    unsigned rounds = on_wire || expected_path() == SHUNT_PATH_RDMA ? ROUNDS / 10 : ROUNDS;
    for (unsigned round = 0; round < rounds; round++)
        fast_rounds += play(row, listener, round, shared);
    close(listener);
    printf("%s: the fast path carried data in %u of %u rounds\n", row->name, fast_rounds, rounds);
    CHECK_EQ(fast_rounds > 0, fast_expected());

    /* The wire's rings and its link to the keeper last as long as the process. */
    CHECK_EQ(count_lines("/proc/self/maps", "shunt-tcp"), 0);
    if (on_wire)
        return;
    WAIT_UNTIL(count_files("/proc/self/task/*/fd/*") == descriptors);
    /* The library keeps two pages for as long as the process lives: its life page, and the audit
     * that it shares with its children. */
    WAIT_UNTIL(count_lines("/proc/self/maps", "s 0") <= segments + 2);
    WAIT_UNTIL(count_lines("/proc/self/maps", "memfd:shunt") <=
               min_u64(count_lines("/proc/self/maps", "shunt-life"), 1));
    WAIT_UNTIL(count_lines("/proc/net/unix", "@") == names);
    CHECK_EQ(count_lines("/proc/sysvipc/shm", ""), 1);
    CHECK_EQ(count_files("/dev/shm/*") + count_files("/run/*") + count_files("/var/tmp/*"), 0);
}
