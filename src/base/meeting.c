#include "base/meeting.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "base/sys.h"

#define OVERFLOW_UID 65534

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

struct ucred meeting_credentials(int fd)
{
    struct ucred peer = {.uid = (uid_t)-1};

    sys_get_option(fd, SOL_SOCKET, SO_PEERCRED, &peer, sizeof peer);
    return peer;
}

bool meeting_is_with(int fd, uint32_t owner)
{
    uint32_t uid = meeting_credentials(fd).uid;

    return uid == 0 || (uid == owner && (uid != OVERFLOW_UID || all_users_are_mapped()));
}
