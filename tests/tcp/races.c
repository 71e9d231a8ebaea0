/* A seeded stress test. Each end reads and writes on two threads, by calls picked at random, while
 * a third makes the connection retreat and be promoted again. The stream must stay whole and
 * moving. */
#include "common.h"

#include <sys/uio.h>

#define MOST_PIECE 100000

static const struct style {
    const char *name;
    bool nonblocking;
    uint32_t epoll_mode; /* 0 for poll and select */
} styles[] = {
    {"blocking", false, 0},          {"poll", true, 0},
    {"level", true, EPOLLPRI},       {"edge", true, EPOLLET},
    {"oneshot", true, EPOLLONESHOT},
};

static const struct style *style;
static unsigned base_seed;
static bool stopping;

static unsigned pick(unsigned *seed, unsigned count)
{
    return (unsigned)rand_r(seed) / 8 % count;
}

static size_t pick_size(unsigned *seed)
{
    return 1 + pick(seed, pick(seed, 16) ? 200 : MOST_PIECE);
}

static void dawdle(unsigned *seed)
{
    if (pick(seed, 4) == 0)
        pause_busily(pick(seed, 30) * MICROSECOND);
    if (pick(seed, 2000) == 0)
        usleep(pick(seed, 45000));
}

static void await_input(int fd, int set, unsigned *seed)
{
    struct epoll_event event;
    if (style->epoll_mode == EPOLLONESHOT)
        OK(epoll_change(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLONESHOT));
    if (style->epoll_mode)
        CHECK_EQ(TEMP_FAILURE_RETRY(epoll_wait(set, &event, 1, PATIENCE_MS)), 1);
    else
        CHECK_EQ(TEMP_FAILURE_RETRY(pick(seed, 2) ? wait_in_poll(fd) : wait_in_select(fd)), 1);
}

static long read_all(int fd)
{
    static char buffer[MOST_PIECE];
    unsigned seed = base_seed + 1;
    int set = style->epoll_mode ? epoll_with(fd, EPOLLIN | style->epoll_mode) : -1;
    for (uint64_t offset = 0;; dawdle(&seed)) {
        size_t size = pick_size(&seed);
        int promised = pick(&seed, 8) ? 0 : unread_bytes(fd);
        int flags = (int[]){MSG_PEEK, MSG_WAITALL, 0, 0, 0, 0}[pick(&seed, 6)];
        struct iovec pieces[] = {{buffer, size / 2}, {buffer + size / 2, size - size / 2}};
        ssize_t got = recvmsg(fd, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = 2}, flags);
        if (got == 0)
            return (long)offset;
        if (got < 0) {
            CHECK(style->nonblocking && errno == EAGAIN && !promised);
            await_input(fd, set, &seed);
            continue;
        }
        pattern_check(buffer, offset, (size_t)got);
        offset += flags == MSG_PEEK ? 0 : (uint64_t)got;
    }
}

static long write_until_stopped(int fd)
{
    static char buffer[MOST_PIECE];
    unsigned seed = base_seed + 2;
    uint64_t offset = 0;
    for (; !load_acquire(&stopping); dawdle(&seed)) {
        size_t size = pick_size(&seed);
        pattern_fill(buffer, offset, size);
        ssize_t sent = send(fd, buffer, size, pick(&seed, 16) ? 0 : MSG_MORE);
        if (sent < 0) {
            CHECK(style->nonblocking && errno == EAGAIN);
            CHECK_EQ(TEMP_FAILURE_RETRY(poll(&(struct pollfd){fd, POLLOUT, 0}, 1, PATIENCE_MS)), 1);
            continue;
        }
        offset += (uint64_t)sent;
    }
    OK(shutdown(fd, SHUT_WR));
    return (long)offset;
}

static void meddle(int fd, const struct call calls[2], unsigned *seed)
{
    switch (pick(seed, 12)) {
    case 0:
        set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1); /* a retreat */
        break;
    case 1:
        OK(unshare(0)); /* a quiesce */
        break;
    case 2: {
        IN_CHILD (child)
            OK(close(fd));
        CHECK_EQ(reap(child), 0);
        break;
    }
    case 3:
        OK(close(OK(dup(fd))));
        break;
    case 4:
        set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
        usleep(pick(seed, 200));
        set_option(fd, IPPROTO_TCP, TCP_CORK, 0);
        break;
    case 5:
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 65536 << pick(seed, 5));
        break;
    case 6:
    case 7:
        pthread_kill(calls[pick(seed, 2)].thread, SIGUSR1);
        break;
    default:
        shunt_promote(fd, 0);
    }
    usleep(pick(seed, 1000));
}

static void stress(const struct style *chosen, unsigned round, unsigned turns)
{
    test_note("TEST_SEED=%u", round);
    style = chosen;
    base_seed = (round * 2 + is_client()) * 2654435761u;
    stopping = false;

    int fd = ends_promoted();
    unsigned seed = base_seed;
    struct call calls[2];
    on_signal(SIGUSR1, count_signal, SA_RESTART);
    set_nonblocking(fd, style->nonblocking);
    call_start(&calls[0], read_all, fd);
    call_start(&calls[1], write_until_stopped, fd);
    for (unsigned turn = 0; turn < turns; turn++)
        meddle(fd, calls, &seed);
    meet();
    store_release(&stopping, true);
    long sent = call_finish(&calls[1]);
    CHECK_EQ(call_finish(&calls[0]), trade(sent));
    closefrom(fd);
}

TEST_ENDS_EACH(stream_stays_whole_under_stress, styles)
{
    for (unsigned round = first_seed(); round < first_seed() + round_count(1); round++)
        stress(row, round, 150);
}

TEST_ENDS_EACH(long_stream_stays_whole_under_stress, styles)
{
    for (unsigned round = first_seed(); round < first_seed() + round_count(200); round++)
        stress(row, round, 300);
}

static void await_and_receive(int fd, size_t size, unsigned *seed)
{
    dawdle(seed);
    unsigned way = pick(seed, COUNT_OF(waiters));
    if (waiters[way].wait != wait_in_recv && waiters[way].wait != wait_in_read)
        CHECK_EQ(waiters[way].wait(fd), 1);
    recv_pattern(fd, 0, size);
}

/* Both ends draw the same `script`. The last to speak leaves at once, in one of several ways. */
static void converse(int fd, unsigned script, unsigned *seed)
{
    bool speaks = is_client();
    shunt_set_spin((int)pick(seed, 20));
    for (unsigned turns = 1 + pick(&script, 6); turns; turns--, speaks = !speaks) {
        size_t size = pick_size(&script);
        if (!speaks) {
            await_and_receive(fd, size, seed);
            continue;
        }
        dawdle(seed);
        send_pattern(fd, 0, size);
    }
    if (speaks) {
        recv_end_of_stream(fd);
    } else if (pick(seed, 3) == 0) {
        OK(shutdown(fd, SHUT_WR));
        recv_end_of_stream(fd);
    } else if (pick(seed, 3) == 0) {
        raise(SIGKILL);
    }
}

static void converse_often(unsigned rounds)
{
    int listener = is_server() ? tcp_listen(server_host(), 0) : -1;
    int port = (int)trade(is_server() ? port_of(listener) : 0);
    for (unsigned round = first_seed(); round < first_seed() + rounds; round++) {
        test_note("TEST_SEED=%u", round);
        IN_CHILD (child) {
            unsigned seed = (round * 2 + is_client()) * 2654435761u;
            int fd =
                is_server() ? OK(accept(listener, NULL, NULL)) : tcp_connect(server_host(), port);
            set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
            ends_promote(fd);
            converse(fd, round * 40503u, &seed);
            if (pick(&seed, 2))
                OK(close(fd));
        }
        int status = reap(child);
        CHECK(status == 0 || status == 128 + SIGKILL);
    }
}

TEST_ENDS(conversations_end_cleanly)
{
    converse_often(round_count(60));
}

TEST_ENDS(long_run_of_conversations_ends_cleanly)
{
    converse_often(round_count(10000));
}
