/* Impostors and malformed messages at the rendezvous. */
#include "mock.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>

static void check_both_ways(int fd)
{
    send_pattern(fd, 0, 100);
    recv_pattern(fd, 0, 100);
}

static const struct {
    const char *name;
    bool listens;
} impostors[] = {{"listens_first", true}, {"connects_first", false}};

/* The server holds both ends of a connection that the impostor has no part in. */
TEST_ENDS_EACH(impostor_of_another_user_gets_nothing, impostors)
{
    need_other_users();
    struct pair pair = is_server() ? tcp_pair() : (struct pair){0};
    int port = (int)trade(is_server() ? port_of(pair.client) : 0);
    int other_port = (int)trade(is_server() ? port_of(pair.server) : 0);
    if (is_client()) {
        become_user(NOBODY);
        int listener = row->listens ? mock_listen(port, other_port) : -1;
        meet();
        int meeting =
            row->listens ? OK(accept(listener, NULL, NULL)) : mock_connect(port, other_port);
        for (int step = 0; step < STEP_COUNT; step++) {
            struct message message = honest_message(step, meeting);
            send_message(meeting, &message);
        }
        CHECK_LE(recv(meeting, &(char){0}, 1, 0), 0);
        meet();
        return;
    }
    meet();
    shunt_promote(pair.server, 0);
    await_reason(pair.server, "peer-user");
    meet();
    send_pattern(pair.server, 0, 100);
    recv_pattern(pair.client, 0, 100);
    if (!row->listens)
        CHECK_EQ(shunt_promote(pair.client, PATIENCE_MS), 0);
}

static void other_version(struct message *messages)
{
    messages[STEP_LIFE].version++;
}

static void other_connection(struct message *messages)
{
    messages[STEP_LANES].cookie++;
}

static void shrinkable_lanes(struct message *messages)
{
    messages[STEP_LANES].fds[0] = sealed_memory(LANES_SIZE, 0);
}

static void short_bells(struct message *messages)
{
    messages[STEP_BELLS].fds[0] = sealed_memory(4096, F_SEAL_SHRINK);
}

static void unwritable_lanes(struct message *messages)
{
    messages[STEP_LANES].fds[0] = sealed_memory(LANES_SIZE, F_SEAL_SHRINK | F_SEAL_WRITE);
}

static const struct {
    const char *name;
    void (*spoil)(struct message *messages);
    const char *reason;
} refusals[] = {
    {"other_version", other_version, "peer-version"},
    {"other_connection", other_connection, "peer-broke"},
    {"shrinkable_lanes", shrinkable_lanes, "resources"},
    {"short_bells", short_bells, "resources"},
    {"unwritable_lanes", unwritable_lanes, "resources"},
};

TEST_ENDS_EACH(rendezvous_refuses, refusals)
{
    int fd = ends_connect();
    if (is_server()) {
        CHECK_EQ(shunt_promote(fd, PATIENCE_MS), -1);
        await_reason(fd, row->reason);
    } else {
        struct message messages[STEP_COUNT];
        int meeting = mock_connect(port_of(fd), peer_port_of(fd));
        for (int step = 0; step < STEP_COUNT; step++)
            messages[step] = honest_message(step, fd);
        row->spoil(messages);
        for (int step = 0; step < STEP_COUNT; step++)
            send_message(meeting, &messages[step]);
    }
    meet();
    check_both_ways(fd);
}

static int odd_descriptor(int step, int fd, unsigned *seed)
{
    size_t size = step_memory[rand_r(seed) % 2 ? step : rand_r(seed) % STEP_COUNT];
    switch (rand_r(seed) % 6) {
    case 0:
        return OK(open("/dev/zero", O_RDWR));
    case 1:
        return OK(dup(fd));
    case 2:
        return OK(open("/", O_PATH));
    case 3:
        return sealed_memory(size - 1 + (size_t)rand_r(seed) % 3, F_SEAL_SHRINK);
    case 4:
        return sealed_memory(0, F_SEAL_SHRINK);
    default:
        return sealed_memory(size, rand_r(seed) % (2 * F_SEAL_FUTURE_WRITE));
    }
}

static void mutate(struct message *message, int step, int fd, unsigned *seed)
{
    switch (rand_r(seed) % 5) {
    case 0:
        message->bytes[rand_r(seed) % 8] ^= 1 << rand_r(seed) % 8;
        break;
    case 1:
        message->size = (size_t)rand_r(seed) % (rand_r(seed) % 2 ? 12 : sizeof message->bytes);
        break;
    default:
        close_descriptors(message);
        message->fd_count = (size_t)rand_r(seed) % (COUNT_OF(message->fds) + 1);
        for (size_t i = 0; i < message->fd_count; i++)
            message->fds[i] = odd_descriptor(step, fd, seed);
    }
}

/* Some conversations turn out valid. The mock never starts on its lanes, and says so. */
static void park_lanes(const struct message *message)
{
    const uint32_t parked = LANE_PARKED;
    const uint64_t unstarted = LANE_IN_KERNEL;
    if (message->fd_count && fcntl(message->fds[0], F_GET_SEALS) >= 0) {
        (void)!pwrite(message->fds[0], &unstarted, 8, offsetof(struct lane, kernel_sent));
        (void)!pwrite(message->fds[0], &parked, 4,
                      sizeof(struct lane) + offsetof(struct lane, attention));
    }
}

static void converse(int meeting, int fd, unsigned seed)
{
    for (int turn = 0, turns = rand_r(&seed) % 8; turn < turns; turn++) {
        int step = rand_r(&seed) % 8 ? turn % STEP_COUNT : rand_r(&seed) % STEP_COUNT;
        struct message message = honest_message(step, fd);
        while (rand_r(&seed) % 4 == 0)
            mutate(&message, step, fd, &seed);
        if (turn == STEP_LANES)
            park_lanes(&message);
        send_message(meeting, &message);
        close_descriptors(&message);
    }
}

/* In all of the process's descriptor tables, the library's private one too. */
static size_t shared_memory_held(void)
{
    glob_t found = {0};
    char text[256];
    size_t count = 0;
    CHECK_EQ(glob("/proc/self/task/*/fd/*", GLOB_NOSORT, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        count += readlink(found.gl_pathv[i], memset(text, 0, sizeof text), sizeof text - 1) > 0 &&
                 strstr(text, "memfd:") && !strstr(text, "shunt-life");
    globfree(&found);

    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(text, sizeof text, maps))
        count += strstr(text, "memfd:mock") || strstr(text, "shunt-bells");
    fclose(maps);
    return count;
}

TEST_ENDS(rendezvous_survives_fuzzed_messages)
{
    unsigned opened = 0, rounds = round_count(300);
    for (unsigned seed = first_seed(); seed < first_seed() + rounds; seed++) {
        test_note("TEST_SEED=%u", seed);
        int fd = ends_connect();
        int meeting = -1;
        if (is_server()) {
            shunt_promote(fd, 0);
        } else {
            meeting = mock_connect(port_of(fd), peer_port_of(fd));
            converse(meeting, fd, seed * 2654435761u);
            /* A quarter are left hanging; in the rest the server hangs up in turn. */
            if (seed % 4 && shutdown(meeting, SHUT_WR) == 0)
                while (recv(meeting, &(char){0}, 1, 0) > 0)
                    continue;
        }
        meet();
        opened += shunt_promote(fd, 0) == 0;
        check_both_ways(fd);
        if (is_client()) {
            recv_end_of_stream(fd);
            OK(close(meeting));
        }
        OK(close(fd));
    }
    if (is_server()) {
        /* Both outcomes must occur, or the fuzzer has lost touch with the protocol. */
        CHECK(rounds < 100 || (opened > 0 && opened < rounds));
        WAIT_UNTIL(shared_memory_held() == 0);
    }
}
