/* A rescue is a write-back that the reader makes for a sender that is stopped. It borrows the
 * sender's socket with pidfd_getfd(), which takes a debugger's rights. */
#include <sys/prctl.h>

#include "path/local/stream.h"

/* Returns a descriptor for the other end's socket, or -1. A seccomp filter may punish the call, and
 * closing a file that another user has named may hang. */
static int borrow_socket(const struct local_stream *stream)
{
    if (stream->peer_process.uid != sys(geteuid) || sys(prctl, PR_GET_SECCOMP))
        return -1;

    long process = sys(pidfd_open, stream->peer_process.pid, 0);
    int fd = (int)sys(pidfd_getfd, process, load_relaxed(&stream->in.lane->descriptor), 0);

    sys(close, process);
    if (fd >= 0 && sys_cookie(fd) == stream->peer_cookie)
        return fd;
    sys(close, fd);
    return -1;
}

void local_rescue(struct local_stream *stream)
{
    struct lane *lane = stream->in.lane;
    struct tcp_info info;
    int fd = borrow_socket(stream);

    if (fd >= 0 && compare_swap(&lane->mover, LANE_NOBODY, LANE_READER)) {
        uint64_t tail = load_acquire(&lane->tail), sent = load_acquire(&lane->kernel_sent);
        uint32_t status = load_acquire(&lane->status);

        if (!(status & LANE_FROZEN) &&
            kernel_sent_exactly(fd, !stream->ends.accepted, &info) == sent) {
            struct lane_move move = {lane, stream->in.ring, tail, lane_size(status), sent};
            local_move_unread(&move, fd);
        }
        store_release(&lane->mover, LANE_NOBODY);
    }
    sys(close, fd);
}
