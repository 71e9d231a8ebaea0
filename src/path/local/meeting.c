#include "path/local/peer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/un.h>

#define OVERFLOW_UID 65534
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

static int open_named(const char *name, bool listening)
{
    struct sockaddr_un address = {AF_UNIX, ""};
    size_t length =
        (size_t)snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "shunt/%s", name);
    size_t size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    int fd = (int)sys(socket, AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return fd;

    long error = listening ? sys(bind, fd, &address, size) : sys(connect, fd, &address, size);
    if (listening && !error)
        error = sys(listen, fd, SOMAXCONN);
    if (error)
        sys(close, fd);
    return error ? (int)error : fd;
}

int meeting_listen(const char *name)
{
    return open_named(name, true);
}

int meeting_connect(const char *name)
{
    return open_named(name, false);
}

/* Inside a user namespace, all the users that it does not map look like one. */
static bool all_users_are_mapped(void)
{
    char map[64] = "";
    long fd = sys(openat, AT_FDCWD, "/proc/self/uid_map", O_RDONLY);

    sys(read, fd, map, sizeof map - 1);
    sys(close, fd);
    return strstr(map, " 4294967295\n");
}

static struct ucred credentials(int fd)
{
    struct ucred peer = {.uid = (uid_t)-1};

    sys_get_option(fd, SOL_SOCKET, SO_PEERCRED, &peer, sizeof peer);
    return peer;
}

bool meeting_is_with(int fd, uint32_t owner)
{
    uint32_t uid = credentials(fd).uid;

    return uid == 0 || (uid == owner && (uid != OVERFLOW_UID || all_users_are_mapped()));
}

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
    _Alignas(8) char data[MEETING_MESSAGE_MOST] = "";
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
    *meeting = (struct meeting){.uid = credentials(fd).uid, .ops = ops};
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
