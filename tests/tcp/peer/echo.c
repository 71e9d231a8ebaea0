/* echo FD: echoes an inherited socket.
 * echo FD receive: echoes the socket that arrives on the Unix socket FD. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int receive_descriptor(int channel)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    int fd = -1;
    if (recvmsg(channel, &message, 0) == 1 && message.msg_controllen)
        memcpy(&fd, CMSG_DATA((struct cmsghdr *)control), sizeof fd);
    return fd;
}

int main(int argc, char **argv)
{
    int fd = argc > 1 ? (int)strtol(argv[1], NULL, 10) : -1;
    if (argc > 2)
        fd = receive_descriptor(fd);
    char buffer[4096];
    ssize_t size;
    while ((size = read(fd, buffer, sizeof buffer)) > 0)
        if (write(fd, buffer, (size_t)size) != size)
            return 1;
    return size != 0;
}
