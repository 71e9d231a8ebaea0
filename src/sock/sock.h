/* A TCP or UDP socket of the program's. It starts cold, on the kernel; once hot it looks for a
 * path; it can retreat at any time, and is then cold again unless it was pinned. This header has
 * what both kinds share, and `struct sock_ops` is what each kind supplies. */
#pragma once

#include <errno.h>

#include "base/settings.h"
#include "path/path.h"
#include "proc/debt.h"
#include "sock/io.h"
#include "sock/report.h"
#include "sock/table.h"

/* One direction. */
struct side {
    struct biased lock;
    uint32_t in_kernel; /* threads inside a real call */
    bool started;       /* on its path */
};

/* What an epoll set keeps for a member. The calls are made under table_lock. */
struct watcher {
    /* These two bracket any change to the socket's flows. */
    void (*before_change)(struct watcher *watcher);
    void (*after_change)(struct watcher *watcher);
    /* The socket is pinned or closed: brings the real set up to date and clears sock->watcher. */
    void (*drop)(struct watcher *watcher);
    /* Takes it out of the real set, where a close would leave it while others hold it. */
    void (*evict)(struct watcher *watcher);
    /* Inside a change: takes the socket out of the real set until the change ends. It fails
     * for a one-shot entry that may have fired unknown to us. */
    bool (*hide)(struct watcher *watcher);
    const struct file *set;
    int fd;          /* the number that it was registered by */
    bool registered; /* and not removed since */
    /* Only the kernel knows whether its one-shot entry has fired, so only it can report input. */
    bool unsure;
};

struct sock {
    struct stats_socket stats;
    struct file file;
    const struct sock_ops *ops;
    struct watcher *watcher;
    uint64_t patient_at;      /* when its waits for a busy peer will have been paid off */
    uint32_t heat, threshold; /* messages since it became cold, and how many make it hot */
    uint32_t sleepers;        /* threads that armed it; under the receiving lock */
    uint8_t pinned;           /* enum reason: why it never leaves the kernel again */
    uint8_t leaving;          /* enum reason: why it is retreating */
    uint8_t failures;         /* each makes the next promotion come later */
    uint8_t scoutings;        /* that have found a peer without Shunt, or not yet hot */
    bool hot;                 /* it has flows, open or not, and so needs the service thread */
    bool promoted;            /* waits must ask ops->ready */
    bool nonblocking;         /* known while it is hot */
    bool kernel_due; /* the real socket may hold datagrams, and has not said EAGAIN since */
    bool accepted;
    bool insisted;   /* the program has asked for a path, so it keeps one that gains nothing */
    bool lent;       /* the keeper holds it too: its flow, open or not, is on an exclusive path */
    bool own_output; /* that path carries its sends, so the kernel's POLLOUT means nothing */
    bool frozen;     /* see stream_path.seize; also set while that runs */
    const struct thread *poller; /* the last to poll it for input, where it could be frozen */
    const struct thread *told;   /* has heard from the kernel of input, and none was taken since */
    bool sdp;                    /* made as AF_INET_SDP, so its addresses may have that family */
    struct shortfall shortfall;

    /* For the kind's own use; zero in a new socket. */
    alignas(8) char state[96];

    /* These outlive the socket, since a thread with a stale pointer may still use them. */
    struct side send, receive;
    uint32_t serial;   /* grows when the socket is freed */
    uint32_t attended; /* stats.generation while it is on the service thread's list */
    struct sock *next_attended;
    void *pool_link;
};

struct sock_ops {
    /* With no lock. None blocks before io->may_sleep, unless the socket is not promoted. */
    enum io_status (*send)(struct sock *sock, struct io *io);
    enum io_status (*receive)(struct sock *sock, struct io *io);

    /* Under the receiving lock, on a promoted socket. */
    /* Those of `events` that hold without the kernel, POLLERR, and READY_ASK_KERNEL. `edges` may
     * be NULL. */
    unsigned (*ready)(struct sock *sock, unsigned events, struct edges *edges);
    /* With a plan, a thread is about to sleep in the kernel; with NULL, the last one has woken. */
    void (*arm)(struct sock *sock, struct sleep_plan *plan);
    /* With `visit`, starts its bells and shows it each one; with NULL, stops them. Returns false if
     * some of its data rings none: an epoll set then polls the socket, and arms it for each sleep.
     */
    bool (*bells)(struct sock *sock, void (*visit)(struct watcher *, struct bell_pull));

    /* Inside sock_change_begin(). */
    /* Optional. Says, without the library's threads, why it would find no path now. */
    enum reason (*scout)(struct sock *sock, int fd);
    /* Starts looking for paths. Returns REASON_NONE if it is now hot. */
    enum reason (*promote)(struct sock *sock, int fd);
    /* One step towards the kernel. With RETREAT_DONE it has no flow left. */
    enum retreat_result (*retreat)(struct sock *sock, int fd);
    /* After a retreat that has not finished: code that we cannot see may read the socket, or
     * `surely` will. */
    void (*abandon)(struct sock *sock, int fd, bool surely);
    /* First use or close in a fork child, hot or not. If hot, only a retreat or close follows. */
    void (*inherit)(struct sock *sock);
    /* The last descriptor is closing, hot or not; `fd` is -1 if it is already gone, or was never
     * used in this process. */
    void (*close)(struct sock *sock, int fd);

    /* Under table_lock, on a hot socket, mostly on the service thread. Returns whether it wants
     * the next tick too. */
    bool (*tick)(struct sock *sock, uint64_t now);
    /* With no lock: the program waits for its promotion. Returns whether that has come. */
    bool (*start)(struct sock *sock, int fd);

    /* With no lock. Each makes the real call if need be, and returns a result or -errno. */
    long (*set_option)(struct sock *sock, int fd, int level, int name, const void *value,
                       socklen_t size);
    long (*get_option)(struct sock *sock, int fd, int level, int name, void *value,
                       socklen_t *size);
    long (*unread)(struct sock *sock, int fd); /* FIONREAD */
    long (*bind)(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size);
    long (*connect)(struct sock *sock, int fd, const struct sockaddr *name, socklen_t size);
    long (*shutdown)(struct sock *sock, int fd, int how);
};

extern const struct sock_ops stream_ops, datagram_ops;

/* How many sockets a wait has to look at: those promoted, here or before a fork. */
extern uint32_t sock_promoted_count;

/* Odd while a frozen socket is being rebuilt, which happens under table_lock. */
extern uint32_t sock_rebuilds;

static inline bool sock_may_freeze(void)
{
    return unlikely(settings.paths & 1u << SHUNT_PATH_WIRE);
}

/* Enters a new kernel socket in the table. */
struct sock *sock_create(int fd, enum stats_kind kind, const struct sock_ops *ops);

/* The socket as the table has it; it may be inherited and not yet touched. */
static ALWAYS_INLINE struct sock *sock_find(int fd)
{
    struct file *file = table_get(fd);
    return file && file->kind == FILE_SOCK ? container_of(file, struct sock, file) : NULL;
}

/* `call` is SYS_getsockname or SYS_getpeername. */
bool sock_name_of(long call, int fd, struct address *address);

/* Tells the other processes that have the socket, and waits for their retreat. */
void sock_touch(struct sock *sock, int fd);

/* The socket, ready for use by this process. The caller holds no lock. */
static ALWAYS_INLINE struct sock *sock_use(int fd)
{
    struct sock *sock = sock_find(fd);
    if (sock && unlikely(load_acquire(&sock->file.epoch) != stats.generation))
        sock_touch(sock, fd);
    return sock;
}

static inline bool sock_is_shared(const struct sock *sock)
{
    return file_is_shared(&sock->file);
}

static ALWAYS_INLINE void sock_lock(struct sock *sock, bool sending)
{
    if (sending)
        biased_take(&sock->send.lock, HOLD_SEND);
    else
        biased_take(&sock->receive.lock, HOLD_RECEIVE);
}

static ALWAYS_INLINE void sock_unlock(struct sock *sock, bool sending)
{
    if (sending)
        biased_release(&sock->send.lock, HOLD_SEND);
    else
        biased_release(&sock->receive.lock, HOLD_RECEIVE);
}

/* Under table_lock: takes its epoll set's lock and both of its own. Flows, `hot` and `promoted`
 * change only in between. */
void sock_change_begin(struct sock *sock);
void sock_change_end(struct sock *sock);

/* Inside a change. SHUNT_PATH_KERNEL clears `promoted`. */
void sock_set_path(struct sock *sock, enum shunt_path path, enum reason reason);

/* Inside a change: it has no flow left. */
void sock_cool(struct sock *sock, enum reason reason);

/* A wait has heard from the kernel about the real socket. */
static inline void sock_hear_kernel(struct sock *sock, bool readable)
{
    store_relaxed(&sock->kernel_due, true);
    store_relaxed(&sock->told, readable ? self.record : NULL);
}

/* Under the receiving lock. Look at the socket again between arming it and sleeping. */
void sock_arm(struct sock *sock, struct sleep_plan *plan);
void sock_disarm(struct sock *sock);

/* The same for the calling thread's own sleep. `serial` is the socket's when it was armed. */
void sock_arm_self(struct sock *sock, struct sleep_plan *plan);
void sock_disarm_self(struct sock *sock, uint32_t serial);

/* For a thread that never came back from sock_call_kernel(). */
void sock_settle_send(void *object, uint32_t serial);
void sock_settle_receive(void *object, uint32_t serial);

/* Makes io_kernel() with the side's lock released. Returns false, with the lock held all the same,
 * if the socket was closed meanwhile. */
static ALWAYS_INLINE bool sock_call_kernel(struct sock *sock, struct io *io, long *result)
{
    struct side *side = io->sending ? &sock->send : &sock->receive;
    struct debt debt = {io->sending ? sock_settle_send : sock_settle_receive, sock, sock->serial};

    side->in_kernel++;
    debt_incur(debt);
    sock_unlock(sock, io->sending);
    self.kernel_calls++;
    store_release(&self.record->spinning_on, NULL);
    *result = io_kernel(io);
    sock_lock(sock, io->sending);
    bool owed = debt_repay(debt);
    if (sock->serial != debt.serial)
        return false;
    side->in_kernel -= owed;
    return true;
}

/* How long a call that must not block may wait for a busy peer, and the account of such a wait. A
 * peer that is stopped or hostile soon gets little of the thread's time. */
uint64_t sock_patience(const struct sock *sock, uint64_t now);
void sock_waited(struct sock *sock, uint64_t start);

/* Under the side's lock: counts a finished call. */
static ALWAYS_INLINE void sock_count(struct sock *sock, const struct io *io)
{
    struct stats_direction *counts = io->sending ? &sock->stats.sent : &sock->stats.received;
    struct stats_count *by =
        io->fast || (io->result < 0 && sock->promoted) ? &counts->fast : &counts->kernel;

    if (io->result == -EAGAIN) {
        by->eagains++;
    } else if (io->result < 0) {
        by->errors++;
    } else if ((io->result || sock->stats.kind == STATS_UDP) &&
               (io->sending || !(io->flags & MSG_PEEK))) {
        by->messages++;
        counts->fast.bytes += io->fast;
        counts->kernel.bytes += (size_t)io->result - io->fast;
    }
}

/* For a socket that is leaving its path, whose flag another process may have changed. */
bool sock_blocks_now(const struct sock *sock, int fd);

static inline bool sock_may_block(const struct sock *sock, const struct io *io)
{
    return !(io->flags & MSG_DONTWAIT) &&
           (unlikely(sock->leaving) ? sock_blocks_now(sock, io->fd) : !sock->nonblocking);
}

/* With no lock. */

/* Looks for a path if the socket is cold, and waits up to `wait_ns` for one. */
bool sock_promote(struct sock *sock, int fd, uint64_t wait_ns);

/* After each call on a cold socket: promotes it once it is hot. */
void sock_warm(struct sock *sock, int fd, size_t bytes);

/* Goes back to the kernel, waiting up to `wait_ns` for the peer's part. */
enum retreat_result sock_retreat_within(struct sock *sock, int fd, enum reason reason,
                                        uint64_t wait_ns);

/* The same, with a generous bound. Bytes that only the keeper can write back are waited for without
 * one, since the next write would overtake them. */
enum retreat_result sock_retreat(struct sock *sock, int fd, enum reason reason);

/* The same, for good. */
enum retreat_result sock_pin(struct sock *sock, int fd, enum reason reason);

/* Safe anywhere: asks for ops->tick now, or at the next tick. */
void sock_attend_now(struct sock *sock);
void sock_attend_later(struct sock *sock);

/* Under table_lock: starts a retreat, which later ticks finish. */
void sock_leave(struct sock *sock, enum reason reason);

/* The process is exiting: hands the kernel what is still on its way. */
void sock_exit(void);
