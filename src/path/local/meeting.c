#include "path/local/peer.h"

#define GREETING_MAGIC 0x544e4853 /* "SHNT" */

enum step {
    STEP_LIFE,
    STEP_BELLS,
    STEP_MET,
};

/* Every version starts with this, and it also carries the bells. */
struct greeting {
    uint32_t magic, version;
};

static const struct greeting greeting = {GREETING_MAGIC, LOCAL_VERSION};

union one_descriptor {
    struct cmsghdr header;
    char space[CMSG_LEN(sizeof(int))];
};

bool meeting_send(struct meeting *meeting, const void *data, size_t size, int fd)
{
    union one_descriptor control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec iov = {(void *)data, size};
    struct msghdr message = {.msg_iov = &iov, .msg_iovlen = 1};

    if (fd >= 0) {
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control.space;
    }
    return sys(sendmsg, meeting->source.fd, &message, MSG_NOSIGNAL) == (long)size;
}

/* There is room for exactly one descriptor, and the kernel closes any more. */
static long receive(struct meeting *meeting, void *data, size_t size, int *fd)
{
    union one_descriptor control = {0};
    struct iovec iov = {data, size};
    struct msghdr message = {.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control.space};
    long result = sys(recvmsg, meeting->source.fd, &message, 0);

    /* The peer closed with a message of ours unread; what it sent before is still there. */
    if (result == -ECONNRESET)
        result = sys(recvmsg, meeting->source.fd, &message, 0);
    *fd = -1;
    if (result >= 0 && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
    return result;
}

static enum reason greet(struct meeting *meeting, const struct greeting *theirs, size_t size,
                         int fd)
{
    if (size < sizeof *theirs || theirs->magic != GREETING_MAGIC)
        return REASON_PEER_BROKE;
    if (theirs->version != LOCAL_VERSION)
        return REASON_PEER_VERSION;
    if (meeting->step++ == STEP_BELLS)
        return peer_accept_bells(&meeting->peer, fd) ? REASON_NONE : REASON_RESOURCES;
    if (!peer_accept_life(&meeting->peer, fd, meeting->uid))
        return REASON_RESOURCES;
    if (!meeting_send(meeting, &greeting, sizeof greeting, peer_bells_fd(&meeting->peer)))
        return REASON_PEER_LEFT;
    return REASON_NONE;
}

static void on_message(struct source *source)
{
    struct meeting *meeting = container_of(source, struct meeting, source);
    alignas(8) char data[MEETING_MESSAGE_MOST] = "";
    enum reason failure = REASON_NONE;
    int fd;
    long size = receive(meeting, data, sizeof data, &fd);

    if (size == -EAGAIN)
        return;
    if (size <= 0)
        failure = REASON_PEER_LEFT;
    else if (meeting->step == STEP_MET)
        meeting->ops->message(meeting, data, (size_t)size, fd);
    else if (!(failure = greet(meeting, (const struct greeting *)data, (size_t)size, fd)) &&
             meeting->step == STEP_MET)
        meeting->ops->met(meeting);

    if (fd >= 0)
        sys(close, fd);
    if (failure) {
        meeting_end(meeting);
        meeting->ops->failed(meeting, failure);
    }
}

bool meeting_begin(struct meeting *meeting, int fd, const struct meeting_ops *ops)
{
    *meeting = (struct meeting){.uid = meeting_credentials(fd).uid, .ops = ops};
    if (!rendezvous_watch(&meeting->source, fd, on_message))
        return false;
    /* If the peer has already gone, its greeting or the hang-up says why. */
    meeting_send(meeting, &greeting, sizeof greeting, service_life_fd());
    return true;
}

void meeting_end(struct meeting *meeting)
{
    rendezvous_close(&meeting->source);
    peer_release(&meeting->peer);
}
