/* Steps that send, receive, wait and ask. */
#include "episode.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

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

static enum call any_call(int actor, int fd, enum call first, enum call last, enum call last_unseen)
{
    bool unseen = has(UNSEEN) && !below(20) && may_hand_over(actor, fd);
    return first + below((unseen ? last_unseen : last) - first + 1);
}

static uint32_t any_size(void)
{
    return below(30) ? 1 + below(ONE_OF(8, 64, 64, 300, 2000, 2000, 20000, 100000)) : 0;
}

void step_send(int actor, int fd)
{
    struct op op =
        new_op(any_call(actor, fd, CALL_WRITE, CALL_SEND_CORKED, CALL_SEND_STDIO), actor, fd);
    enum kind kind = end_at(actor, fd)->kind;
    op.size = any_size();
    op.flags = ONE_OF(0, 0, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_EOR);
    /* How much of a long one is accepted before a reset comes back is a matter of timing. */
    if (op.call == CALL_SENDFILE && has_ended(actor, fd))
        op.size %= 60000;
    /* So is what a cork holds: a socket that the wire has handed back has smaller segments. */
    if (op.call >= CALL_SENDFILE && is_on_detour() && has_ended(actor, fd))
        op.size %= 30000;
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

void step_receive(int actor, int fd)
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

void step_poll(int actor, int fd)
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

void step_epoll_wait(int actor, int fd)
{
    struct op op = new_op(ONE_OF(CALL_EPOLL_WAIT, CALL_EPOLL_PWAIT), actor, epoll_set_of(actor));
    run_wait(&op, fd);
}

void step_epoll_ctl(int actor, int fd)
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

void step_query(int actor, int fd)
{
    static const int options[][2] = {
        {SOL_SOCKET, SO_ERROR}, {SOL_TCP, TCP_NODELAY}, {SOL_TCP, TCP_CORK}};
    struct op op = new_op(ONE_OF(CALL_FIONREAD, CALL_GET_OPTION, CALL_NONBLOCK), actor, fd);
    const int *option = options[below(COUNT_OF(options))];
    op.how = op.call == CALL_NONBLOCK ? (int)below(2) : option[0];
    op.other = option[1];
    op.flags = below(2);
    both(&op);
}

void step_option(int actor, int fd)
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

void step_promote(int actor, int fd)
{
    struct op here = new_op(CALL_PROMOTE, actor, fd), there = here;
    here.timeout_ms = ONE_OF(0, 5, 5, 5);
    if (find_peer(actor, fd, &there))
        both(&there);
    both(&here);
}

void step_flood(int actor, int fd)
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
void step_pause(int actor, int fd)
{
    (void)actor, (void)fd;
    usleep(45000);
}
