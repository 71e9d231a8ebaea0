#include "mock.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/un.h>

const size_t step_memory[] = {sizeof(struct life), BELLS_SIZE, LANES_SIZE};

int sealed_memory(size_t size, int seals)
{
    int fd = OK(memfd_create("mock", MFD_ALLOW_SEALING));
    OK(ftruncate(fd, (off_t)size));
    OK(fcntl(fd, F_ADD_SEALS, seals));
    return fd;
}

struct message honest_message(int step, int fd)
{
    struct message message = {.magic = 0x544e4853, .version = LOCAL_VERSION, .size = 8};
    if (step == STEP_LANES)
        OK(getsockopt(fd, SOL_SOCKET, SO_COOKIE, &message.cookie, &(socklen_t){8}));
    message.fds[message.fd_count++] = sealed_memory(step_memory[step], F_SEAL_SHRINK | F_SEAL_GROW);
    return message;
}

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof((struct message *)0)->fds)];
};

void send_message(int meeting, const struct message *message)
{
    size_t size = message->fd_count * sizeof(int);
    union control control = {{CMSG_LEN(size), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec data = {(void *)message->bytes, message->size};
    memcpy(CMSG_DATA(&control.header), message->fds, size);
    struct msghdr whole = {NULL, 0, &data, 1, &control, size ? CMSG_SPACE(size) : 0, 0};
    if (sendmsg(meeting, &whole, MSG_NOSIGNAL) < 0)
        CHECK(errno == EPIPE || errno == ECONNRESET);
}

int receive_descriptor(int meeting)
{
    union control control = {0};
    char bytes[MEETING_MESSAGE_MOST];
    struct iovec data = {bytes, sizeof bytes};
    int fd = -1;
    if (recvmsg(meeting, &(struct msghdr){NULL, 0, &data, 1, &control, sizeof control, 0}, 0) > 0 &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}

void close_descriptors(const struct message *message)
{
    for (size_t i = 0; i < message->fd_count; i++)
        OK(close(message->fds[i]));
}

static socklen_t name_of(int port, int other_port, struct sockaddr_un *name)
{
    const char *loopback = "00000000000000000000ffff7f000001";
    *name = (struct sockaddr_un){AF_UNIX, ""};
    int length = sprintf(name->sun_path + 1, "shunt/tcp/%s:%05d/%s:%05d", loopback,
                         (int)min_u64(port, other_port), loopback, (int)max_u64(port, other_port));
    return (socklen_t)offsetof(struct sockaddr_un, sun_path) + 1 + (socklen_t)length;
}

int mock_listen(int port, int other_port)
{
    struct sockaddr_un name;
    socklen_t size = name_of(port, other_port, &name);
    int fd = OK(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    OK(bind(fd, (struct sockaddr *)&name, size));
    OK(listen(fd, 8));
    return fd;
}

int mock_connect(int port, int other_port)
{
    struct sockaddr_un name;
    socklen_t size = name_of(port, other_port, &name);
    int fd = OK(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    WAIT_UNTIL(connect(fd, (struct sockaddr *)&name, size) == 0);
    return fd;
}

int peer_port_of(int fd)
{
    struct endpoint peer = {.size = sizeof peer.v6};
    OK(getpeername(fd, &peer.any, &peer.size));
    return ntohs(peer.v4.sin_port);
}
