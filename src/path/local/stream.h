/* A TCP connection on the local path: two lanes in one memfd. stream_meet.c makes it,
 * stream_send.c and stream_receive.c move its bytes, and stream.c ends it, if need be with
 * stream_rescue.c or stream_replay.c. */
#pragma once

#include "base/bulk.h"
#include "path/kernel.h"
#include "path/local/peer.h"
#include "proto/lane.h"

/* The end that made it sends on lane 0. */
struct lanes {
    struct lane lane[2];
    alignas(4096) char ring[2][LANE_LARGE];
};

struct sender {
    struct lane *lane;
    char *ring;
    uint64_t tail;
    uint64_t limit; /* `tail` may reach this without another look at the reader */
    uint64_t size;
    uint64_t kernel_sent;
    uint64_t overcount;   /* by how much kernel_sent_by() exceeds that */
    uint64_t most_unread; /* what a write-back is sure to fit in the real socket */
    uint32_t status;
    uint32_t streak;       /* sends since the kernel last carried one */
    uint32_t kernel_calls; /* under way */
    bool outgrown;         /* to be doubled as soon as it is empty */
    bool started;
    bool refused; /* the kernel had no memory for the last write-back */
    struct bulk bulk;

    /* For when there is no room: see await_reader(). */
    struct {
        uint64_t position, moved_at; /* `moved_at` is 0 unless we are waiting */
        uint64_t pause, pause_end;
    } reader;
};

struct receiver {
    struct lane *lane;
    char *ring;
    const char *next;          /* where the next message is likely to be; only ever prefetched */
    uint64_t head, tail, size; /* at the last look, for local_take() */
    uint64_t sent;             /* our own lane's tail then */
    uint64_t looked_at;
    uint64_t rescue_at; /* once it is retreating */
    uint32_t chases;    /* looks in a row that found new bytes at once, with none sent in between */
    int slot;
    uint32_t found_empty; /* looks in a row, while the sender yields */
    bool counting;        /* lane->kernel_read is known */
    bool ended;           /* the kernel's stream has */
    bool broken;
};

struct local_stream {
    struct flow flow;
    struct peer peer;
    struct lanes *lanes;
    struct stream_ends ends;
    uint64_t peer_cookie;
    struct ucred peer_process;
    bool inherited; /* from before a fork: the lanes are another process's to close */

    OWN_LINE struct sender out;
    OWN_LINE struct receiver in;

    /* The service thread's. */
    OWN_LINE struct {
        uint64_t head, tail, kernel_read;
        uint64_t since; /* when the reader last moved or the lane last filled */
    } seen;

    /* Until it is open; NULL after. Under leaf_lock. */
    struct offer *offer;
};

static ALWAYS_INLINE struct local_stream *local_stream_of(struct flow *flow)
{
    return container_of(flow, struct local_stream, flow);
}

/* Asks for a retreat if the peer has retreated or died. */
void local_stream_check_peer(struct local_stream *stream);

bool local_offer_open(struct local_stream *stream);

/* After this the rendezvous thread leaves the stream alone. */
void local_offer_withdraw(struct local_stream *stream);

/* What a write-back needs to know. But for the lane, these are the caller's own copies. */
struct lane_move {
    struct lane *lane;
    char *ring;
    uint64_t tail, size, kernel_sent;
};

/* For the lane's mover: sends its unread bytes through the sender's socket, and adds what that took
 * to move->kernel_sent. Returns their count if it took all, or else -errno. */
long local_move_unread(struct lane_move *move, int fd);

void local_rescue(struct local_stream *stream);
bool local_replay(struct flow *flow, int fd, bool forced, int error, bool send_stopped);

void local_start_send(struct flow *flow, int fd);
enum send_result local_send(struct flow *flow, int fd, struct iov_cursor *data, size_t size,
                            bool more, size_t *sent);
enum send_result local_send_pipe(struct flow *flow, int fd, int pipe, size_t size, bool more,
                                 size_t *sent);
void local_push(struct flow *flow, int fd);
bool local_write_back(struct flow *flow, int fd);
void local_sent_kernel(struct flow *flow, size_t size);
bool local_writable(struct flow *flow);
void local_stop_send(struct flow *flow, int fd);
bool local_due(struct flow *flow, uint64_t now, bool *again);
void local_tick(struct flow *flow, int fd, uint64_t now);

void local_start_receive(struct flow *flow, int fd);
void local_peek(struct flow *flow, struct stream_view *view);
bool local_consume(struct flow *flow, const struct stream_view *view, size_t size);
bool local_read_kernel(struct flow *flow, int fd, long result);
unsigned local_ready(struct flow *flow, struct edges *edges);
void local_arm(struct flow *flow, struct sleep_plan *plan);
struct bell_pull local_bell(struct flow *flow, bool on);
enum retreat_result local_stop_receive(struct local_stream *stream);
