/* The threads that sleep on a socket, and how long a call may wait for its peer. */
#include <fcntl.h>

#include "proc/process.h"
#include "sock/sock.h"

#define LEAST_PATIENCE MILLISECOND
#define MOST_PATIENCE (200 * MILLISECOND)
#define WAITING_SHARE 16

void sock_arm(struct sock *sock, struct sleep_plan *plan)
{
    sock->sleepers++;
    if (sock->promoted)
        sock->ops->arm(sock, plan);
}

void sock_disarm(struct sock *sock)
{
    if (sock->sleepers && !--sock->sleepers && sock->promoted)
        sock->ops->arm(sock, NULL);
}

static void settle_sleep(void *object, uint32_t serial)
{
    struct sock *sock = object;

    sock_lock(sock, false);
    if (sock->serial == serial)
        sock_disarm(sock);
    sock_unlock(sock, false);
}

void sock_arm_self(struct sock *sock, struct sleep_plan *plan)
{
    debt_incur((struct debt){settle_sleep, sock, sock->serial});
    sock_arm(sock, plan);
}

void sock_disarm_self(struct sock *sock, uint32_t serial)
{
    if (debt_repay((struct debt){settle_sleep, sock, serial}) && sock->serial == serial)
        sock_disarm(sock);
}

static void leave_kernel(struct sock *sock, uint32_t serial, bool sending)
{
    sock_lock(sock, sending);
    if (sock->serial == serial)
        (sending ? &sock->send : &sock->receive)->in_kernel--;
    sock_unlock(sock, sending);
}

/* The kernel may have taken bytes that no path was told of, so the socket starts afresh. */
void sock_settle_send(void *object, uint32_t serial)
{
    struct sock *sock = object;

    lock_take(&table_lock);
    if (sock->serial == serial && sock->send.started)
        sock_leave(sock, REASON_COLD);
    lock_release(&table_lock);
    leave_kernel(sock, serial, true);
}

void sock_settle_receive(void *object, uint32_t serial)
{
    leave_kernel(object, serial, false);
}

bool sock_blocks_now(const struct sock *sock, int fd)
{
    if (!sock->file.share || process.sandboxed)
        return !sock->nonblocking;
    return !(sys(fcntl, fd, F_GETFL) & O_NONBLOCK);
}

uint64_t sock_patience(const struct sock *sock, uint64_t now)
{
    uint64_t owed = (max_u64(load_relaxed(&sock->patient_at), now) - now) / WAITING_SHARE;

    return MOST_PATIENCE - min_u64(owed, MOST_PATIENCE - LEAST_PATIENCE);
}

void sock_waited(struct sock *sock, uint64_t start)
{
    uint64_t now = clock_now(), at = max_u64(load_relaxed(&sock->patient_at), now);

    if (now - start > LEAST_PATIENCE)
        store_relaxed(&sock->patient_at, min_u64(at + (now - start) * WAITING_SHARE,
                                                 now + MOST_PATIENCE * WAITING_SHARE));
}
