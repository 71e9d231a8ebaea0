/* Steps that make and end connections, descriptors and processes. */
#include "episode.h"

#include <string.h>

void step_close(int actor, int fd)
{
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

void step_connect(int actor, int fd)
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

void step_shutdown(int actor, int fd)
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
void step_tidy(int actor, int fd)
{
    if (has_ended(actor, fd))
        step_close(actor, fd);
}

void step_dup(int actor, int fd)
{
    struct op op = new_op(ONE_OF(CALL_DUP, CALL_DUP_ONTO), actor, fd);
    op.how = (int)below(2);
    op.flags = below(2);
    op.other = 3 + (int)below(FDS_USED);
    long copy = has_room(actor) ? both(&op).value : -1;
    if (copy >= 0)
        episode.holds[actor][copy] = episode.holds[actor][fd];
}

void step_pass(int actor, int fd)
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

void step_exit(int actor, int fd)
{
    struct op op = new_op(CALL_EXIT, actor, fd);
    op.how = ONE_OF(EXIT_BY_EXIT, EXIT_AT_ONCE, EXIT_KILLED);
    episode.alive[actor] = false;
    if (any_actor(true) < 0) {
        episode.alive[actor] = true;
        return;
    }
    both(&op);
    for (fd = 0; fd < FDS && op.how == EXIT_KILLED; fd++)
        peer_at(actor, fd)->bereaved = true;
    memset(episode.holds[actor], 0, sizeof episode.holds[actor]);
}

/* Afterwards each socket is kept by the parent, the child or both. */
void step_fork(int actor, int fd)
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

void step_exec(int actor, int fd)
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
