/* Chooses the ops. It tracks only who holds which end of which connection, and enough to keep every
 * ordinary send within the buffers, where the kernel's result does not depend on timing. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "worlds.h"

enum {
    ENDS = 1024,
    UNREAD_MOST = 200000,
    FDS_USED = 24,
    LONG_MS = 60000
};

/* Each episode has a few of these, since many of them send a connection back to the kernel. */
enum feature {
    ALWAYS,
    ENDINGS,
    DUPS,
    FORKS,
    EXECS,
    PASSING,
    THREADS,
    EDGES,
    ONESHOTS,
    SHARED_SETS,
    UNSEEN,
    OPTIONS,
    FLOODS,
    PAUSES,
    FEATURES,
};

/* Ends 2n and 2n + 1 are peers. */
struct end {
    enum kind {
        UNIX,
        TCP,
        UDP
    } kind;
    bool shut;
    bool bereaved; /* a process that had its peer was killed */
    long unread;   /* bytes; of UDP, a bound on the datagrams */
    uint64_t fast_bytes;
};

enum {
    NOTHING = 0,
    EPOLL_SET,
    FIRST_END
};

static struct episode {
    unsigned random, features, end_count, key;
    bool alive[ACTORS], any_killed;
    int holds[ACTORS][FDS]; /* NOTHING, EPOLL_SET or an index into `ends` */
    struct end ends[ENDS];
} episode;

static unsigned below(unsigned limit)
{
    return rand_r(&episode.random) % limit;
}

#define ONE_OF(...) ((const int[]){__VA_ARGS__}[below(COUNT_OF(((const int[]){__VA_ARGS__})))])

static bool has(enum feature feature)
{
    return episode.features >> feature & 1;
}

static struct op new_op(enum call call, int actor, int fd)
{
    struct op op = {.call = call, .actor = actor, .fd = fd, .random = below(RAND_MAX)};
    op.end = fd > 0 ? episode.holds[actor][fd] : NOTHING;
    op.in_thread = has(THREADS) && call < CALL_FORK && !below(8);
    return op;
}

static int any_actor(bool alive)
{
    for (unsigned i = 0, first = below(ACTORS); i < ACTORS; i++)
        if (episode.alive[(first + i) % ACTORS] == alive)
            return (int)(first + i) % ACTORS;
    return -1;
}

/* The actor's descriptors that hold something from `low` to `high`, as bits. */
static uint64_t holding(int actor, int low, int high)
{
    uint64_t fds = 0;
    for (int fd = 0; fd < FDS; fd++)
        fds |= (uint64_t)(episode.holds[actor][fd] >= low && episode.holds[actor][fd] <= high)
               << fd;
    return fds;
}

static uint64_t sockets_of(int actor)
{
    return holding(actor, FIRST_END, ENDS);
}

static int any_of(uint64_t fds)
{
    for (unsigned skip = fds ? below(__builtin_popcountll(fds)) : 0; skip; skip--)
        fds &= fds - 1;
    return fds ? __builtin_ctzll(fds) : -1;
}

static bool has_room(int actor)
{
    return __builtin_popcountll(holding(actor, EPOLL_SET, ENDS)) < FDS_USED;
}

static struct end *end_at(int actor, int fd)
{
    return &episode.ends[episode.holds[actor][fd]];
}

static struct end *peer_at(int actor, int fd)
{
    return &episode.ends[episode.holds[actor][fd] ^ 1];
}

static bool has_ended(int actor, int fd)
{
    int peer = episode.holds[actor][fd] ^ 1;
    uint64_t held = 0;
    for (int other = 0; other < ACTORS; other++)
        held |= holding(other, peer, peer);
    return !held || end_at(actor, fd)->shut;
}

/* Finds another actor's descriptor for the peer of this socket. */
static bool find_peer(int actor, int fd, struct op *op)
{
    int peer = op->end = episode.holds[actor][fd] ^ 1;
    for (unsigned i = 0, first = below(ACTORS); i < ACTORS; i++) {
        op->actor = (int)(first + i) % ACTORS;
        op->fd = any_of(holding(op->actor, peer, peer));
        if (op->actor != actor && op->fd >= 0)
            return true;
    }
    return false;
}

static void account(const struct op *op, const struct result *result)
{
    if (op->call > CALL_RECV_ALL || op->flags & MSG_PEEK)
        return;
    struct end *end = end_at(op->actor, op->fd);
    bool sent = op->call <= CALL_SEND_ALL;
    if (result->value < 0) {
        if (!sent && result->error == EAGAIN)
            end->unread = 0;
    } else if (sent) {
        peer_at(op->actor, op->fd)->unread +=
            end->kind == UDP ? 1 + (op->call == CALL_SENDMMSG) : result->value;
    } else {
        end->unread -= end->kind == UDP ? result->value > 0 : result->value;
        if (end->kind != UNIX && op->call != CALL_RECV_ALL) {
            run.bytes[end->kind == UDP] += result->value;
            run.fast_bytes[end->kind == UDP] +=
                min_u64(result->value, result->fast_bytes - end->fast_bytes);
        }
        end->fast_bytes = result->fast_bytes;
    }
}

static bool has_space(const struct end *end, uint32_t size)
{
    if (end->kind == UDP)
        return end->unread < 30 && size <= 3000;
    return end->unread + size < (end->kind == TCP ? UNREAD_MOST : 1000);
}

static void settle(const struct op *op, const struct result *kernel, struct result shunt)
{
    compare(op, kernel, &shunt);
    account(op, &shunt);
}

/* Known differences: a killed sender's last bytes cannot be handed to code outside Shunt, and
 * unread datagrams not always in their order. */
static bool may_hand_over(int actor, int fd)
{
    const struct end *end = end_at(actor, fd);

    return (!end->bereaved || !end->unread) && (end->kind != UDP || end->unread <= 1);
}

static enum call any_call(int actor, int fd, enum call first, enum call last, enum call last_unseen)
{
    bool unseen = has(UNSEEN) && !below(20) && may_hand_over(actor, fd);
    return first + below((unseen ? last_unseen : last) - first + 1);
}

static uint32_t any_size(void)
{
    return below(30) ? 1 + below(ONE_OF(8, 64, 64, 300, 2000, 2000, 20000, 100000)) : 0;
}

static void step_send(int actor, int fd)
{
    struct op op =
        new_op(any_call(actor, fd, CALL_WRITE, CALL_SEND_CORKED, CALL_SEND_STDIO), actor, fd);
    enum kind kind = end_at(actor, fd)->kind;
    op.size = any_size();
    op.flags = ONE_OF(0, 0, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_EOR);
    /* How much of a long one is accepted before a reset comes back is a matter of timing. */
    if (op.call == CALL_SENDFILE && has_ended(actor, fd))
        op.size %= 60000;
    if (kind == UDP && op.call > CALL_SENDMMSG && op.call < CALL_SEND_SYSCALL)
        op.call = CALL_SEND;
    if (kind == UNIX) {
        op.call = CALL_SEND;
        op.flags = MSG_DONTWAIT;
    }
    if (has_space(peer_at(actor, fd), op.size)) {
        struct result result = both(&op);
        account(&op, &result);
    }
}

static bool is_idle(const struct op *op, const struct result *result)
{
    if (op->call <= CALL_RECV_ALL)
        return result->value == WOULD_BLOCK;
    return result->value == 0 && result->event_count == 0;
}

/* Runs an op that may wait. If it finds nothing, the peer of `fd` may then send while it waits. */
static void run_wait(struct op *op, int fd)
{
    struct result kernel = ask(KERNEL, op);
    if (kernel.value != WOULD_BLOCK) {
        op->timeout_ms = !is_idle(op, &kernel) ? ONE_OF(0, 1) : !below(100);
        settle(op, &kernel, ask(SHUNT, op));
    }
    struct op waker = new_op(CALL_SEND, 0, 0);
    waker.size = 1 + below(2000);
    waker.flags = MSG_DONTWAIT;
    if (!is_idle(op, &kernel) || below(2) || !find_peer(op->actor, fd, &waker) ||
        !has_space(end_at(op->actor, fd), 0) || end_at(op->actor, fd)->shut)
        return;

    struct result sent = ask(KERNEL, &waker);
    kernel = ask(KERNEL, op);
    if (is_idle(op, &kernel)) {
        settle(&waker, &sent, ask(SHUNT, &waker));
        return;
    }
    op->timeout_ms = LONG_MS;
    post(SHUNT, op);
    if (below(2))
        usleep(below(300));
    settle(&waker, &sent, ask(SHUNT, &waker));
    struct result shunt = collect(SHUNT, op);
    /* A spare edge may have ended the wait before the send. */
    if (shunt.event_count && shunt.events[0].key != kernel.events[0].key)
        shunt = ask(SHUNT, op);
    settle(op, &kernel, shunt);
    run.woken++;
}

static void step_receive(int actor, int fd)
{
    struct op op =
        new_op(any_call(actor, fd, CALL_READ, CALL_RECVMMSG, CALL_RECV_SPLICE), actor, fd);
    op.size = below(3) ? any_size() : UNREAD_MOST;
    if (op.call == CALL_RECV || op.call == CALL_RECVFROM || op.call == CALL_RECVMSG)
        op.flags = ONE_OF(0, 0, 0, MSG_DONTWAIT, MSG_DONTWAIT, MSG_PEEK, MSG_PEEK | MSG_DONTWAIT,
                          MSG_WAITALL | MSG_DONTWAIT, MSG_TRUNC);
    run_wait(&op, fd);
}

static uint32_t any_events(void)
{
    return ONE_OF(POLLIN, POLLIN, POLLIN, POLLIN | POLLRDHUP, POLLIN | POLLOUT, POLLOUT, 0,
                  POLLIN | POLLPRI | POLLRDNORM, POLLIN | POLLOUT | POLLRDHUP);
}

static void step_poll(int actor, int fd)
{
    struct op op = new_op(CALL_POLL + below(4), actor, fd);
    op.flags = any_events();
    op.fds = below(2) ? sockets_of(actor) & op.random : 0;
    op.fds |= 1ull << fd;
    run_wait(&op, fd);
}

static int epoll_set_of(int actor)
{
    uint64_t sets = holding(actor, EPOLL_SET, EPOLL_SET);
    if (!sets || (has(SHARED_SETS) && !(sets & (sets - 1)))) {
        struct op op = new_op(CALL_EPOLL_CREATE, actor, 0);
        op.flags = has(SHARED_SETS) ? 0 : EPOLL_CLOEXEC;
        int set = (int)both(&op).value;
        episode.holds[actor][set] = EPOLL_SET;
        return set;
    }
    return any_of(sets);
}

static void step_epoll_wait(int actor, int fd)
{
    struct op op = new_op(ONE_OF(CALL_EPOLL_WAIT, CALL_EPOLL_PWAIT), actor, epoll_set_of(actor));
    run_wait(&op, fd);
}

static void step_epoll_ctl(int actor, int fd)
{
    struct op op = new_op(CALL_EPOLL_CTL, actor, epoll_set_of(actor));
    bool edge = has(EDGES) && below(4);
    op.other = fd;
    op.end = episode.holds[actor][fd];
    op.how = ONE_OF(EPOLL_CTL_ADD, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL);
    op.flags = any_events() | (edge ? EPOLLET : 0);
    /* A known difference: the kernel makes an edge of each datagram that leaves. */
    if (edge && end_at(actor, fd)->kind == UDP)
        op.flags &= ~EPOLLOUT;
    op.flags |= has(ONESHOTS) && !below(4) ? EPOLLONESHOT : 0;
    op.random = 2 * ++episode.key + (edge && !(op.flags & EPOLLONESHOT) ? KEY_EDGE : 0);
    both(&op);
}

static void step_query(int actor, int fd)
{
    static const int options[][2] = {
        {SOL_SOCKET, SO_ERROR}, {SOL_TCP, TCP_NODELAY}, {SOL_TCP, TCP_CORK}};
    struct op op = new_op(ONE_OF(CALL_FIONREAD, CALL_GET_OPTION, CALL_NONBLOCK), actor, fd);
    const int *option = options[below(COUNT_OF(options))];
    op.how = op.call == CALL_NONBLOCK ? (int)below(2) : option[0];
    op.other = option[1];
    op.flags = below(2);
    /* A known difference: a process that is killed leaves TCP_NODELAY on. */
    if (op.other != TCP_NODELAY || !episode.any_killed)
        both(&op);
}

static void step_option(int actor, int fd)
{
    static const int options[][2] = {
        {SOL_TCP, TCP_NODELAY}, {SOL_SOCKET, SO_KEEPALIVE}, {SOL_TCP, TCP_QUICKACK}};
    struct op op = new_op(below(4) ? CALL_SET_OPTION : CALL_LINGER, actor, fd);
    const int *option = options[below(COUNT_OF(options))];
    op.how = option[0];
    op.other = option[1];
    op.flags = op.other == TCP_QUICKACK || below(2);
    both(&op);
}

static void step_promote(int actor, int fd)
{
    struct op here = new_op(CALL_PROMOTE, actor, fd), there = here;
    here.timeout_ms = ONE_OF(0, 5, 5, 5);
    if (find_peer(actor, fd, &there))
        both(&there);
    both(&here);
}

/* A known difference: the entry of a closed descriptor does not hear another process's lanes. */
static void before_close(int actor, int fd)
{
    int end = episode.holds[actor][fd];
    bool shared = false;
    for (int other = 0; other < ACTORS; other++)
        shared |= other != actor && end >= FIRST_END && holding(other, end, end);
    for (int set = 0; set < FDS && shared; set++)
        if (episode.holds[actor][set] == EPOLL_SET)
            both(&(struct op){.call = CALL_EPOLL_CTL,
                              .actor = actor,
                              .fd = set,
                              .other = fd,
                              .how = EPOLL_CTL_DEL});
}

static void step_close(int actor, int fd)
{
    before_close(actor, fd);
    struct op op = new_op(CALL_CLOSE, actor, fd);
    op.how = (int)below(8);
    both(&op);
    episode.holds[actor][fd] = NOTHING;
}

static int new_connection(enum kind kind)
{
    episode.ends[episode.end_count].kind = episode.ends[episode.end_count + 1].kind = kind;
    episode.end_count += 2;
    return (int)episode.end_count - 2;
}

static uint32_t any_socket_flags(void)
{
    return ONE_OF(0, SOCK_NONBLOCK, SOCK_CLOEXEC, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static void connect_unix(int actor)
{
    struct op op = new_op(CALL_UNIX_PAIR, actor, 0);
    op.flags = any_socket_flags();
    struct result pair = both(&op);
    int end = new_connection(UNIX);
    episode.holds[actor][pair.value] = end;
    episode.holds[actor][pair.detail] = end + 1;
}

/* Gives each world its own port for op->other, and replaces it with that of the op's socket. */
static int both_with_ports(struct op op, int ports[WORLDS])
{
    struct result results[WORLDS];
    for (enum world world = 0; world < WORLDS; world++) {
        op.other = ports[world];
        results[world] = ask(world, &op);
        ports[world] = results[world].port;
    }
    compare(&op, &results[KERNEL], &results[SHUNT]);
    return (int)results[KERNEL].value;
}

static void connect_inet(int server, int client, enum kind kind)
{
    struct op op = new_op(CALL_LISTEN, server, 0), connect = new_op(CALL_CONNECT, client, 0);
    int ports[WORLDS] = {0}, end = new_connection(kind);
    op.how = ONE_OF(AF_INET, AF_INET6);
    op.flags = kind == TCP ? SOCK_STREAM : SOCK_DGRAM;
    connect.how = ONE_OF(AF_INET, op.how);
    connect.flags = op.flags | any_socket_flags();
    int bound = both_with_ports(op, ports), fd = both_with_ports(connect, ports);
    episode.holds[client][fd] = end;

    if (kind == TCP) {
        op = new_op(CALL_ACCEPT, server, bound);
        op.flags = any_socket_flags();
        episode.holds[server][both(&op).value] = end + 1;
        step_close(server, bound);
    } else {
        episode.holds[server][bound] = end + 1;
        connect.actor = server;
        connect.fd = bound;
        if (below(3))
            both_with_ports(connect, ports);
    }
    if (below(4))
        step_promote(client, fd);
}

static void step_connect(int actor, int fd)
{
    int client = any_actor(true);
    if (!has_room(actor) || !has_room(client) || episode.end_count + 2 >= ENDS ||
        (fd >= 0 && __builtin_popcountll(sockets_of(actor)) > 4))
        return;
    if (below(10))
        connect_inet(actor, client, run.udp ? UDP : TCP);
    else
        connect_unix(actor);
}

static void step_shutdown(int actor, int fd)
{
    struct op op = new_op(CALL_SHUTDOWN, actor, fd);
    op.how = ONE_OF(SHUT_WR, SHUT_WR, SHUT_RD, SHUT_RDWR);
    /* The kernel would give a spare edge for the unread bytes. */
    if (has(EDGES) && op.how == SHUT_WR && end_at(actor, fd)->unread)
        return;
    end_at(actor, fd)->shut = peer_at(actor, fd)->shut = true;
    both(&op);
}

/* Clears away a connection that has ended, so that most ops meet a live one. */
static void step_tidy(int actor, int fd)
{
    if (has_ended(actor, fd))
        step_close(actor, fd);
}

static void step_dup(int actor, int fd)
{
    struct op op = new_op(ONE_OF(CALL_DUP, CALL_DUP_ONTO), actor, fd);
    op.how = (int)below(2);
    op.flags = below(2);
    op.other = 3 + (int)below(FDS_USED);
    if (op.call == CALL_DUP_ONTO)
        before_close(actor, op.other);
    long copy = has_room(actor) ? both(&op).value : -1;
    if (copy >= 0)
        episode.holds[actor][copy] = episode.holds[actor][fd];
}

static void step_pass(int actor, int fd)
{
    struct op pass = new_op(CALL_PASS, actor, fd), take = new_op(CALL_TAKE, any_actor(true), 0);
    int end = episode.holds[actor][fd];
    if (!has_room(take.actor) || !may_hand_over(actor, fd))
        return;
    both(&pass);
    if (below(2))
        step_close(actor, fd);
    episode.holds[take.actor][both(&take).value] = end;
}

static void step_exit(int actor, int fd)
{
    struct op op = new_op(CALL_EXIT, actor, fd);
    op.how = ONE_OF(EXIT_BY_EXIT, EXIT_AT_ONCE, EXIT_KILLED);
    episode.alive[actor] = false;
    if (any_actor(true) < 0) {
        episode.alive[actor] = true;
        return;
    }
    both(&op);
    episode.any_killed |= op.how == EXIT_KILLED;
    for (fd = 0; fd < FDS && op.how == EXIT_KILLED; fd++)
        peer_at(actor, fd)->bereaved = true;
    memset(episode.holds[actor], 0, sizeof episode.holds[actor]);
}

/* Afterwards each socket is kept by the parent, the child or both. */
static void step_fork(int actor, int fd)
{
    struct op op = new_op(CALL_FORK, actor, fd);
    int child = op.other = any_actor(false);
    if (child < 0)
        return;
    both(&op);
    op.actor = child;
    struct result kernel = collect(KERNEL, &op), shunt = collect(SHUNT, &op);
    compare(&op, &kernel, &shunt);
    episode.alive[child] = true;
    memcpy(episode.holds[child], episode.holds[actor], sizeof episode.holds[child]);

    for (fd = 0; fd < FDS; fd++) {
        int held = episode.holds[actor][fd];
        if (held == EPOLL_SET && !has(SHARED_SETS))
            step_close(child, fd);
        else if (held >= FIRST_END && below(4))
            step_close(ONE_OF(actor, child), fd);
    }
    if (!below(4))
        step_exit(ONE_OF(actor, child), 0);
}

static void step_exec(int actor, int fd)
{
    struct op op = new_op(ONE_OF(CALL_EXEC, CALL_SPAWN), actor, fd);
    op.how = !below(8);
    for (fd = 0; fd < FDS; fd++)
        if (!may_hand_over(actor, fd))
            return;
    uint64_t open = both(&op).detail;
    for (fd = 0; op.call == CALL_EXEC && fd < FDS; fd++)
        if (!(open >> fd & 1))
            episode.holds[actor][fd] = NOTHING;
}

static void step_flood(int actor, int fd)
{
    struct op in = new_op(CALL_RECV_ALL, actor, fd), out = new_op(CALL_SEND_ALL, 0, 0);
    if (end_at(actor, fd)->shut || end_at(actor, fd)->kind != TCP || !find_peer(actor, fd, &out))
        return;
    out.size = 1 + below(ONE_OF(100000, 1000000, 3500000));
    out.how = (int)below(has(SHARED_SETS) ? WAIT_KINDS : WAIT_EDGE);
    in.size = out.size + end_at(actor, fd)->unread;
    in.how = (int)below(has(SHARED_SETS) ? WAIT_KINDS : WAIT_EDGE);
    in.flags = ONE_OF(0, MSG_WAITALL);

    struct result sent[WORLDS], received[WORLDS];
    unsigned head_start = below(2) * below(3000);
    for (enum world world = 0; world < WORLDS; world++) {
        post(world, &out);
        usleep(head_start);
        received[world] = ask(world, &in);
        sent[world] = collect(world, &out);
    }
    settle(&out, &sent[KERNEL], sent[SHUNT]);
    settle(&in, &received[KERNEL], received[SHUNT]);
}

/* Long enough for unread bytes to be written back. */
static void step_pause(int actor, int fd)
{
    (void)actor, (void)fd;
    usleep(45000);
}

static const struct {
    void (*run)(int actor, int fd);
    unsigned weight;
    enum feature feature;
} steps[] = {
    {step_send, 600, ALWAYS},       {step_receive, 600, ALWAYS},   {step_poll, 200, ALWAYS},
    {step_epoll_wait, 200, ALWAYS}, {step_epoll_ctl, 100, ALWAYS}, {step_query, 100, ALWAYS},
    {step_connect, 30, ALWAYS},     {step_tidy, 100, ALWAYS},      {step_promote, 4, ALWAYS},
    {step_close, 10, ENDINGS},      {step_shutdown, 10, ENDINGS},  {step_dup, 10, DUPS},
    {step_fork, 5, FORKS},          {step_exit, 3, FORKS},         {step_exec, 3, EXECS},
    {step_pass, 5, PASSING},        {step_option, 20, OPTIONS},    {step_flood, 6, FLOODS},
    {step_pause, 2, PAUSES},
};

static void step(void)
{
    unsigned choice;
    do
        choice = below(COUNT_OF(steps));
    while (!has(steps[choice].feature) || below(600) >= steps[choice].weight);

    int actor = any_actor(true), fd = any_of(sockets_of(actor));
    (fd < 0 ? step_connect : steps[choice].run)(actor, fd);
}

void episode_run(unsigned count)
{
    static const char *const settings[] = {"SHUNT_PROMOTE_AFTER=0", "SHUNT_PROMOTE_AFTER=4",
                                           "SHUNT_PROFILE=default", "SHUNT_PROFILE=efficient"};
    episode =
        (struct episode){.random = run.seed * 2654435761u, .end_count = FIRST_END, .alive = {true}};
    episode.features = 1 << ALWAYS | !!below(4) << ENDINGS;
    for (enum feature feature = DUPS; feature < FEATURES; feature++)
        episode.features |= !below(3) << feature;

    worlds_start(settings[below(COUNT_OF(settings))]);
    step_fork(0, 0);
    step_fork(any_actor(true), 0);
    for (uint64_t last = run.calls + count; run.calls < last;)
        step();
    worlds_end();
}
