/* A peer that meets honestly and then scribbles on all the memory that it can write. */
#include "mock.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define SCRIBBLE 0xee

/* The mock sends on lane 0. Its rings hold only SCRIBBLE, zeros and what the server sent it. */
struct shared {
    struct life *life;
    struct bell *bells, *their_bells;
    struct lane *lanes;
    int lanes_fd;
};

static void *map_all(int fd, size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static struct shared meet_honestly(int fd)
{
    int meeting = mock_connect(port_of(fd), peer_port_of(fd));
    struct message messages[STEP_COUNT];
    void *pages[STEP_COUNT];
    for (int step = 0; step < STEP_COUNT; step++) {
        messages[step] = honest_message(step, fd);
        pages[step] = map_all(messages[step].fds[0], step_memory[step]);
        send_message(meeting, &messages[step]);
    }
    int their_life = OK(receive_descriptor(meeting)), their_bells = OK(receive_descriptor(meeting));
    CHECK(mmap(NULL, sizeof(struct life), PROT_WRITE, MAP_SHARED, their_life, 0) == MAP_FAILED);
    CHECK_ERRNO(ftruncate(their_bells, 0), EPERM);
    struct shared shared = {pages[STEP_LIFE], pages[STEP_BELLS], map_all(their_bells, BELLS_SIZE),
                            pages[STEP_LANES], messages[STEP_LANES].fds[0]};
    CHECK_EQ(receive_descriptor(meeting), -1);
    memset((char *)shared.lanes + RINGS_OFFSET, SCRIBBLE, LANE_SMALL);
    closefrom(shared.lanes_fd + 1);
    for (int other = meeting; other < shared.lanes_fd; other++)
        OK(close(other));
    return shared;
}

static void unmap(const struct shared *shared)
{
    munmap(shared->life, sizeof *shared->life);
    munmap(shared->bells, BELLS_SIZE);
    munmap(shared->their_bells, BELLS_SIZE);
    munmap(shared->lanes, LANES_SIZE);
    OK(close(shared->lanes_fd));
}

/* Mostly near the truth, since a value that is plainly wrong ends the connection at once. */
static uint64_t odd_value(uint64_t old, unsigned *seed)
{
    static const uint64_t edges[] = {0, LANE_SMALL, LANE_LARGE, UINT32_MAX, LANE_CLAIM, UINT64_MAX};
    uint64_t small = (uint64_t)rand_r(seed) % 9;
    switch (rand_r(seed) % 8) {
    case 0:
        return edges[(size_t)rand_r(seed) % COUNT_OF(edges)] + small - 4;
    case 1:
        return old ^ UINT64_C(1) << rand_r(seed) % 64;
    case 2:
        return old ^ LANE_CLAIM;
    case 3:
        return old - small;
    case 4:
        return old + (uint64_t)rand_r(seed) % LANE_SMALL;
    default:
        return old + small;
    }
}

static void scribble_once(const struct shared *shared, unsigned *seed)
{
    struct lane *lane = &shared->lanes[rand_r(seed) % 2];
    uint64_t *longs[] = {
        &shared->lanes->tail, &shared->lanes->tail,        &lane->tail,
        &lane->head,          &lane->kernel_sent,          &lane->kernel_sent_at_claim,
        &lane->kernel_read,   &lane->written_back,         &shared->bells->asleep,
        &shared->bells->soon, &shared->their_bells->ready, &shared->their_bells->asleep};
    uint32_t *words[] = {&lane->status, &lane->attention, &lane->slot, &shared->life->owner,
                         &shared->life->clean};
    size_t choice = (size_t)rand_r(seed) % (COUNT_OF(longs) + COUNT_OF(words) + 1);
    if (choice < COUNT_OF(longs)) {
        store_relaxed(longs[choice], odd_value(load_relaxed(longs[choice]), seed));
    } else if ((choice -= COUNT_OF(longs)) < COUNT_OF(words)) {
        store_relaxed(words[choice], (uint32_t)odd_value(load_relaxed(words[choice]), seed));
    } else if (rand_r(seed) % 8 == 0) {
        OK(fallocate(shared->lanes_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, LANES_SIZE));
    }
}

static void scribble(int fd, unsigned seed)
{
    struct shared shared = meet_honestly(fd);
    unsigned gap_us = 1u << rand_r(&seed) % 8;
    shared.life->clean = (uint32_t)rand_r(&seed) % 2;
    meet();
    for (int turn = 0; turn < 40; turn++) {
        scribble_once(&shared, &seed);
        if (rand_r(&seed) % 8 == 0)
            send(fd, &(uint8_t){SCRIBBLE}, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        for (uint64_t end = clock_now() + gap_us * MICROSECOND; clock_now() < end;)
            cpu_relax();
    }
    shutdown(fd, SHUT_WR);
    meet();
    meet();
    unmap(&shared);
}

static ssize_t receive_scribbles(int fd, int flags)
{
    static uint8_t buffer[70000];
    ssize_t size = recv(fd, buffer, sizeof buffer, flags);
    CHECK_LE(size, sizeof buffer);
    for (ssize_t i = 0; i < size; i++)
        if (buffer[i] != SCRIBBLE && buffer[i] != 0)
            FAIL("received %u, which this peer never offered", buffer[i]);
    return size;
}

static void use_once(int fd, int set, unsigned *seed)
{
    static const char zeros[40000];
    int unread = 0;
    switch (rand_r(seed) % 6) {
    case 0:
        CHECK_LE(send(fd, zeros, (size_t)rand_r(seed) % (rand_r(seed) % 8 ? 64 : sizeof zeros),
                      MSG_DONTWAIT | MSG_NOSIGNAL),
                 sizeof zeros);
        break;
    case 1:
        poll_one(fd, POLLIN | POLLOUT, 0);
        break;
    case 2:
        CHECK_LE(OK(epoll_wait(set, (struct epoll_event[4]){0}, 4, 0)), 1);
        break;
    case 3:
        OK(ioctl(fd, FIONREAD, &unread));
        CHECK_GE(unread, 0);
        break;
    default:
        receive_scribbles(fd, MSG_DONTWAIT | (rand_r(seed) % 4 ? 0 : MSG_PEEK));
    }
}

static void endure(int fd, unsigned seed)
{
    int set = OK(epoll_create1(0));
    uint32_t events = EPOLLIN | (rand_r(&seed) % 2 ? EPOLLET : 0);
    if (rand_r(&seed) % 2)
        OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = events}));
    CHECK_EQ(shunt_promote(fd, PATIENCE_MS), 0);
    meet();
    for (int turn = 0; turn < 60; turn++) {
        use_once(fd, set, &seed);
        if (turn % 4 == 0)
            usleep(1);
    }
    meet();
    /* The mock has stopped and ended its stream, so blocking reads must come to an end. */
    for (int reads = 0; receive_scribbles(fd, 0) > 0; reads++)
        CHECK_LE(reads, 100);
    OK(close(set));
    meet();
}

TEST_ENDS(scribbling_peer_breaks_only_its_own_connection)
{
    struct pair honest = {0};
    if (is_server()) {
        honest = tcp_pair();
        shunt_promote(honest.client, 0);
        CHECK_EQ(shunt_promote(honest.server, PATIENCE_MS), 0);
    }
    for (unsigned seed = first_seed(); seed < first_seed() + round_count(150); seed++) {
        test_note("TEST_SEED=%u", seed);
        int fd = ends_connect();
        if (is_server()) {
            send_pattern(honest.client, seed, 100);
            endure(fd, seed * 2654435761u);
            recv_pattern(honest.server, seed, 100);
        } else {
            scribble(fd, seed * 2654435761u);
        }
        OK(close(fd));
    }
    if (is_server())
        CHECK_EQ(shunt_path(honest.server), SHUNT_PATH_LOCAL);
}

TEST_ENDS(impossible_position_is_a_connection_error)
{
    int fd = ends_connect();
    if (is_client()) {
        struct shared shared = meet_honestly(fd);
        meet();
        store_release(&shared.lanes->tail, LANE_LARGE + 1);
    } else {
        CHECK_EQ(shunt_promote(fd, PATIENCE_MS), 0);
        meet();
    }
    meet();
    CHECK_ERRNO(recv(fd, &(char){0}, 1, 0), ECONNRESET);
    await_reason(fd, "peer-broke");
}

static void hold_a_claim(struct lane *lane)
{
    store_release(&lane->tail, 1);
    store_release(&lane->head, LANE_CLAIM);
}

static void renew_claims(struct lane *lane)
{
    hold_a_claim(lane);
    sleep_ms(150);
    store_release(&lane->head, 1);
    sleep_ms(5);
}

/* The reader's copy is refused each time, since the head has moved. */
static void shake_the_head(struct lane *lane)
{
    store_release(&lane->tail, LANE_SMALL);
    for (uint64_t head = 0; head < 100000; head++)
        store_release(&lane->head, head % 1000);
}

static const struct {
    const char *name;
    void (*stall)(struct lane *lane);
} stalls[] = {{"held_claim", hold_a_claim},
              {"renewed_claims", renew_claims},
              {"moving_head", shake_the_head}};

/* An event loop has other clients to serve. Were each of these calls to wait for the peer, as one
 * does for an honest write-back, the case would run out of time. */
TEST_ENDS_EACH(stalling_peer_does_not_hold_up_calls_that_must_not_block, stalls)
{
    int fd = ends_connect();
    if (is_client()) {
        struct shared shared = meet_honestly(fd);
        meet();
        row->stall(shared.lanes);
        meet();
        while (!poll_one(fd, POLLRDHUP, 0))
            row->stall(shared.lanes);
        return;
    }
    CHECK_EQ(shunt_promote(fd, PATIENCE_MS), 0);
    meet();
    meet();
    for (int turn = 0; turn < 1000; turn++) {
        receive_scribbles(fd, MSG_DONTWAIT);
        OK(ioctl(fd, FIONREAD, &(int){0}));
        usleep(100);
    }
    if (row->stall == hold_a_claim)
        CHECK_EQ(poll_one(fd, POLLIN, 0), 0);
}

/* An honest sender can be preempted here, by the very reader that its write-back has woken. */
TEST_ENDS(close_is_clean_once_all_claimed_bytes_are_read)
{
    int fd = ends_connect();
    if (is_client()) {
        struct shared shared = meet_honestly(fd);
        meet();
        hold_a_claim(shared.lanes);
        send_pattern(fd, 0, 1);
        recv_end_of_stream(fd);
        return;
    }
    CHECK_EQ(shunt_promote(fd, PATIENCE_MS), 0);
    meet();
    recv_pattern(fd, 0, 1);
    OK(close(fd));
}
