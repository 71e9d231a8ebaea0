/* TCP semantics, written once for every path. stream.c has the flow's life, stream_option.c the
 * options, and stream_send.c and stream_receive.c the data. */
#pragma once

#include "base/settings.h"
#include "sock/sock.h"

struct stream {
    struct flow *flow;
    struct opening *opening;
    uint64_t refusals; /* as in struct edges */
    uint64_t cookie;
    uint64_t firewall_at;  /* when the kernel was last given a message to judge */
    uint64_t asked_at;     /* when a read last asked the kernel */
    uint64_t written_back; /* the part of the flow's that the statistics have */
    const void *mid_call;  /* the thread whose send is partly on the path */
    int error;             /* a one-shot error that a past flow consumed */
    unsigned untried;      /* paths, a bit each */
    uint8_t quick; /* the path on which stream_send_quick() may be used; each tick clears it */
    bool firewall_due;
    bool send_stopped;
    bool abandoned; /* we reset it for the sake of other programs, and read on ourselves */
    bool sealed;    /* it died frozen, and the kernel refuses to read it */

    struct shadow shadow;
    bool kernel_holds_more; /* its last kernel send had MSG_MORE */

    /* Sends in a row that have taken the kernel: see follow_kernel_run(). */
    struct {
        uint16_t sends, replies;
        uint32_t began_ms;
    } run;
};

static_assert(sizeof(struct stream) <= sizeof((struct sock *)0)->state, "it must fit");

static ALWAYS_INLINE struct stream *stream_of(struct sock *sock)
{
    return (struct stream *)sock->state;
}

/* Under the side's lock: starts it on the path if it can be. Returns whether it is started. */
bool stream_start(struct sock *sock, int fd, bool sending);

/* With no lock, after a call that moved `bytes` through the kernel. */
void stream_warm(struct sock *sock, int fd, size_t bytes);

/* NULL if memory is short. */
struct opening *stream_opening(struct stream *stream);
void stream_note_opening(struct stream *stream, const struct io *io);
void stream_forget_opening(struct stream *stream);

/* Under the side's lock: counts a finished call. */
static ALWAYS_INLINE void stream_count(struct sock *sock, const struct io *io)
{
    sock_count(sock, io);
    if (unlikely((settings.paths | settings.sdp_paths) & 1u << SHUNT_PATH_RDMA))
        stream_note_opening(stream_of(sock), io);
}

/* The one-shot error that we have taken from the kernel and owe the program, or 0. */
static inline int stream_error(const struct stream *stream)
{
    return stream->error ?: stream->flow ? stream->flow->error : 0;
}

/* Under either lock: returns and clears the saved one-shot error. */
int stream_take_error(struct stream *stream, int fd);

/* Under the sending lock: sends what MSG_MORE or TCP_CORK held back. */
void stream_push(struct sock *sock, int fd);

enum io_status stream_send(struct sock *sock, struct io *io);
enum io_status stream_receive(struct sock *sock, struct io *io);
/* Makes a whole recvmmsg() in the kernel, or returns false if the socket has a path. */
bool stream_receive_batch(struct sock *sock, struct io *io);
long stream_unread(struct sock *sock, int fd);

long stream_set_option(struct sock *sock, int fd, int level, int name, const void *value,
                       socklen_t size);
long stream_get_option(struct sock *sock, int fd, int level, int name, void *value,
                       socklen_t *size);

/* Whether the socket has an option that only the kernel honours. */
bool stream_needs_kernel(int fd);

/* Inside a change. */
void stream_shadow_options(struct sock *sock, int fd);
void stream_restore_options(struct sock *sock, int fd);

/* Lets the processes that share the socket know of its shadow. */
void stream_share_shadow(struct sock *sock);

/* Gives the real socket the program's values again. */
void shadow_put_back(struct shadow *shadow, int fd);

/* Flags that change nothing on a path. */
#define STREAM_PLAIN_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_EOR | MSG_CONFIRM | MSG_DONTROUTE)

/* The usual send on `path`, a constant, with nothing in its way. With false the caller makes the
 * call in full. */
static ALWAYS_INLINE bool stream_send_quick(enum shunt_path path, struct sock *sock, int fd,
                                            const void *data, size_t size)
{
    struct stream *stream = stream_of(sock);

    if (sock->ops != &stream_ops || !size || !biased_try(&sock->send.lock, HOLD_SEND))
        return false;
    bool sent = load_relaxed(&stream->quick) == path &&
                (path == SHUNT_PATH_LOCAL ? local_give(stream->flow, fd, data, size)
                                          : !stream->error && rdma_give(stream->flow, data, size));
    if (likely(sent)) {
        sock->stats.sent.fast.bytes += size;
        sock->stats.sent.fast.messages++;
    }
    biased_drop(HOLD_SEND);
    return sent;
}

/* Under the receiving lock: io->result is the kernel's end of stream or error. */
void stream_end_cold_read(struct sock *sock, struct io *io);

/* Under either lock: whether the kernel alone can answer a call. */
static ALWAYS_INLINE bool stream_is_cold(struct sock *sock, int fd)
{
    return !sock->promoted && table_get(fd) == &sock->file && !stream_error(stream_of(sock));
}

/* A whole call on a socket that has no path, by the shortest way: it must cost next to nothing.
 * With false the caller makes the call in full. */
static ALWAYS_INLINE bool stream_call_cold(struct sock *sock, struct io *io)
{
    bool sending = io->sending, open = true;

    if (sock->ops != &stream_ops || (io->flags & (MSG_OOB | MSG_ERRQUEUE | MSG_PEEK)))
        return false;
    sock_lock(sock, sending);
    bool cold = stream_is_cold(sock, io->fd);
    if (cold)
        open = sock_call_kernel(sock, io, &io->result);
    if (cold && open) {
        if (!sending && io->result <= 0 && io->result != -EAGAIN)
            stream_end_cold_read(sock, io);
        stream_count(sock, io);
    }
    sock_unlock(sock, sending);

    if (cold && !sending && io->result >= 0) {
        io->message->msg_namelen = 0;
        self.fast_reads++;
    }
    if (cold && open && io->result > 0)
        stream_warm(sock, io->fd, (size_t)io->result);
    return cold;
}
