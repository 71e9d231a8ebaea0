/* inline PORT WAY: connects, gets hot, and echoes by system calls that no hook can see.
 *
 * WAY has a letter for each call that is to be made inline: r(ead), w(rite), e(poll) and c(lose).
 * Inline calls and libc's take turns, so that both meet bytes that the other has left.
 * The WAY "drain" only reads. */
#include "base/sys.h"
#include "support/net.h"
#include "support/path.h"

#include <sys/epoll.h>

/* Reads the whole stream after its end has come, and returns its length in hundreds of bytes. */
static int drain(int fd)
{
    char buffer[4096];
    uint64_t total = 0;
    send_pattern(fd, 0, 1);
    struct tcp_info info;
    WAIT_UNTIL(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
               info.tcpi_state != TCP_ESTABLISHED);
    for (long size; (size = OK(sys(read, fd, buffer, sizeof buffer))) > 0; total += size)
        pattern_check(buffer, total, (size_t)size);
    return (int)(total / 100);
}

int main(int argc, char **argv)
{
    CHECK_EQ(argc, 3);
    const char *way = argv[2];
    int fd = tcp_connect("127.0.0.1", (int)strtol(argv[1], NULL, 10));
    int set = OK(epoll_create1(0));
    struct epoll_event event = {.events = EPOLLIN};
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    shunt_promote(fd, fast_expected() ? PATIENCE_MS : 0);
    if (strcmp(way, "drain") == 0)
        return drain(fd);
    for (unsigned turn = 0;; turn++) {
        char buffer[50];
        bool hidden = turn > 20 && turn % 3 == 0;
        if (hidden && strchr(way, 'e'))
            CHECK_EQ(sys(epoll_pwait, set, &event, 1, PATIENCE_MS, NULL, 8), 1);
        long size = hidden && strchr(way, 'r') ? sys(read, fd, buffer, sizeof buffer)
                                               : read(fd, buffer, sizeof buffer);
        if (OK(size) == 0)
            break;
        CHECK_EQ(hidden && strchr(way, 'w') ? sys(write, fd, buffer, size)
                                            : write(fd, buffer, (size_t)size),
                 size);
    }
    if (strchr(way, 'c')) {
        int ends[2];
        send_pattern(fd, 0, 10);
        OK(sys(close, fd));
        OK(pipe(ends));
        CHECK_EQ(ends[0], fd);
        char byte;
        CHECK_EQ(write(ends[1], "p", 1), 1);
        CHECK_EQ(read(fd, &byte, 1), 1);
        CHECK_EQ(byte, 'p');
        CHECK_ERRNO(write(fd, "p", 1), EBADF);
        pause();
    }
    return 0;
}
