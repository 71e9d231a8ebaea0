/* Every way to wait, against a sender that keeps catching the receiver as it falls asleep. */
#include "support/idler.h"
#include "udp.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/select.h>

#define DATAGRAMS 3000
#define WINDOW 100

enum way {
    BLOCKING,
    POLL,
    SELECT,
    LEVEL,
    EDGE
};

static const struct wait_case {
    const char *name;
    enum way way;
} wait_cases[] = {
    {"blocking", BLOCKING}, {"poll", POLL}, {"select", SELECT}, {"level", LEVEL}, {"edge", EDGE}};

struct reader {
    pthread_t thread;
    enum way way;
    int fd;
    uint32_t next; /* shared with the sender */
};

/* Keeps the readers out of their waits, as work would. */
static pthread_mutex_t busy = PTHREAD_MUTEX_INITIALIZER;

static void await_readable(const struct reader *reader, int set)
{
    struct epoll_event event;
    fd_set fds;

    FD_ZERO(&fds);
    FD_SET(reader->fd, &fds);
    if (reader->way == POLL)
        CHECK_EQ(poll_one(reader->fd, POLLIN, PATIENCE_MS), POLLIN);
    if (reader->way == SELECT)
        CHECK_EQ(select(reader->fd + 1, &fds, NULL, NULL, NULL), 1);
    if (reader->way >= LEVEL)
        CHECK_EQ(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
}

/* An empty datagram ends it. */
static void *read_all(void *argument)
{
    struct reader *reader = argument;
    struct epoll_event event = {EPOLLIN | (reader->way == EDGE ? EPOLLET : 0), {0}};
    int set = OK(epoll_create1(0));
    uint32_t number;
    long size = 1;

    if (reader->way >= LEVEL)
        OK(epoll_ctl(set, EPOLL_CTL_ADD, reader->fd, &event));
    while (size) {
        await_readable(reader, set);
        do {
            size = recv(reader->fd, &number, sizeof number,
                        MSG_TRUNC | (reader->way ? MSG_DONTWAIT : 0));
            CHECK(size >= 0 || (reader->way == EDGE && errno == EAGAIN));
            if (size > 0) {
                CHECK_EQ(number, reader->next);
                store_release(&reader->next, number + 1);
            }
            if (size == 1 + SMALL) {
                pthread_mutex_lock(&busy);
                pthread_mutex_unlock(&busy);
            }
        } while (size > 0 && reader->way == EDGE);
    }
    return NULL;
}

static void await_readers(struct reader *readers, int count, uint32_t least)
{
    for (int i = 0; i < count; i++)
        for (uint64_t began = clock_now(); load_acquire(&readers[i].next) < least; sched_yield())
            CHECK_LE(clock_now() - began, PATIENCE_MS * MILLISECOND);
}

static void run(struct flow *flow, enum way way)
{
    struct reader readers[2];
    uint64_t began = clock_now(), before = fast_sent(flow->sender);

    for (int i = 0; i < flow->member_count; i++) {
        readers[i] = (struct reader){.way = way, .fd = flow->members[i], .next = flow->sent};
        CHECK_EQ(pthread_create(&readers[i].thread, NULL, read_all, &readers[i]), 0);
    }
    do {
        pthread_mutex_lock(&busy);
        send_numbered(flow->sender, &flow->to, flow->sent++, 1 + SMALL);
        await_readers(readers, flow->member_count, flow->sent);
        flow_send(flow, WINDOW);
        pthread_mutex_unlock(&busy);
        await_readers(readers, flow->member_count, flow->sent);

        for (uint32_t end = flow->sent + DATAGRAMS; flow->sent < end;) {
            flow_send(flow, 1 + (int)(random() % 8 ? random() % 3 : random() % WINDOW));
            /* With nothing more to come, a lost wake-up shows. */
            await_readers(readers, flow->member_count, flow->sent);
            for (uint64_t until = clock_now() + (uint64_t)(random() % (2 << random() % 17));
                 clock_now() < until;)
                cpu_relax();
        }
    } while (try_again(fast_sent(flow->sender) - before, WINDOW / 2, began));
    send_numbered(flow->sender, &flow->to, 0, 0);
    for (int i = 0; i < flow->member_count; i++)
        CHECK_EQ(pthread_join(readers[i].thread, NULL), 0);
}

TEST_EACH(wait_for_unicast_misses_nothing, wait_cases)
{
    struct flow flow = unicast_flow("127.0.0.1");

    run(&flow, row->way);
}

TEST_EACH(wait_of_two_members_misses_nothing, wait_cases)
{
    struct flow flow = multicast_flow(2);

    run(&flow, row->way);
}

TEST(wait_times_out_as_asked)
{
    struct flow flow = unicast_flow("127.0.0.1");
    struct timeval timeout = {0, 30000};
    uint64_t began = clock_now();
    char byte;

    OK(setsockopt(flow.members[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout));
    CHECK_ERRNO(recv(flow.members[0], &byte, 1, 0), EAGAIN);
    CHECK_GE(clock_now() - began, 25 * MILLISECOND);
    flow_warm(&flow);
}

TEST(wait_reports_each_group_once_and_only_when_ready)
{
    enum {
        GROUPS = 100
    };
    static struct flow flows[GROUPS];
    struct epoll_event events[GROUPS + 1];
    int set = OK(epoll_create1(0));

    multicast_network();
    int sender = udp_bound("0.0.0.0", 0);
    for (uint32_t i = 0; i < GROUPS; i++) {
        flows[i] = (struct flow){
            sender, endpoint(GROUP, PORT + i), {udp_member(GROUP, PORT + i)}, 1, 0, 0};
        OK(epoll_ctl(set, EPOLL_CTL_ADD, flows[i].members[0],
                     &(struct epoll_event){EPOLLIN, {.u32 = i}}));
        shunt_promote(flows[i].members[0], 0);
    }
    uint64_t began = clock_now(), before;
    do {
        before = fast_sent(sender);
        for (uint32_t phase = 0; phase < 4; phase++) {
            for (uint32_t i = phase; i < GROUPS; i += 4)
                flow_send(&flows[i], 2);
            CHECK_EQ(epoll_wait(set, events, GROUPS + 1, 0), GROUPS / 4);
            for (int i = 0; i < GROUPS / 4; i++) {
                CHECK_EQ(events[i].data.u32 % 4, phase);
                flow_drain(&flows[events[i].data.u32]);
            }
            CHECK_EQ(epoll_wait(set, events, GROUPS + 1, 0), 0);
        }
    } while (try_again(fast_sent(sender) - before, 2 * GROUPS, began));
}

TEST(wait_of_an_idle_thread_ignores_two_busy_feeds)
{
    enum {
        MESSAGES = 10
    };
    struct flow flows[2] = {multicast_flow(1)};
    struct pair pair = promoted_pair();
    struct idler idler;
    struct reader readers[2];

    flows[1] = (struct flow){
        flows->sender, endpoint(GROUP, PORT + 1), {udp_member(GROUP, PORT + 1)}, 1, 0, 0};
    flow_warm(&flows[1]);
    for (int i = 0; i < 2; i++) {
        readers[i] =
            (struct reader){.way = LEVEL, .fd = flows[i].members[0], .next = flows[i].sent};
        CHECK_EQ(pthread_create(&readers[i].thread, NULL, read_all, &readers[i]), 0);
    }
    idler_start(&idler, pair.server, MESSAGES);
    for (int message = 0; message < MESSAGES; message++) {
        for (uint64_t until = clock_now() + 100 * MILLISECOND; clock_now() < until;) {
            for (int i = 0; i < 2; i++)
                flow_send(&flows[i], WINDOW);
            for (int i = 0; i < 2; i++)
                await_readers(&readers[i], 1, flows[i].sent);
        }
        CHECK_EQ(write(pair.client, "", 1), 1);
    }
    idler_finish(&idler, flows[0].sent + flows[1].sent);
}
