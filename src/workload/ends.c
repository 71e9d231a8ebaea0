#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "workload/workload.h"

#define CONNECT_TRIES 2000 /* 5 ms apart: a client may be started before its server */

struct name {
    union {
        struct sockaddr any;
        struct sockaddr_in v4; /* its port lies where IPv6's does */
        struct sockaddr_storage room;
    };
    socklen_t size;
};

static struct name server;

static void find_server(void)
{
    struct addrinfo *found;

    if (getaddrinfo(axes.address, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found))
        errx(2, "\"%.80s\" is not an IP address", axes.address);
    memcpy(&server.room, found->ai_addr, found->ai_addrlen);
    server.size = found->ai_addrlen;
    server.v4.sin_port = htons(axes.port);
    freeaddrinfo(found);
}

static void switch_on(int fd, int level, int option)
{
    NEED(setsockopt(fd, level, option, &(int){1}, sizeof(int)));
}

static int listen_tcp(void)
{
    int fd = NEED(socket(server.any.sa_family, SOCK_STREAM, 0));

    switch_on(fd, SOL_SOCKET, SO_REUSEADDR);
    NEED(bind(fd, &server.any, server.size));
    NEED(listen(fd, SOMAXCONN));
    return fd;
}

int ends_connect(void)
{
    for (int tries = CONNECT_TRIES;; tries--) {
        int fd = NEED(socket(server.any.sa_family, SOCK_STREAM, 0));
        if (connect(fd, &server.any, server.size) == 0)
            return fd;
        if (errno != ECONNREFUSED || !tries)
            err(1, "cannot connect to %s", axes.address);
        close(fd);
        usleep(5000);
    }
}

/* A lone stream of small writes is left to Nagle's rule, under which the kernel is fastest. */
static int open_tcp(const struct ends *ends)
{
    int fd = ends->is_client ? ends_connect() : NEED(accept(ends->listener, NULL, NULL));

    if (axes.test != TEST_STREAM)
        switch_on(fd, IPPROTO_TCP, TCP_NODELAY);
    return fd;
}

/* Each socket has a port of its own, after the server's, at the control connection's addresses. */
static int open_udp(const struct ends *ends, size_t number)
{
    struct name own = {.size = sizeof own.room}, peer = own;
    int fd = NEED(socket(server.any.sa_family, SOCK_DGRAM, 0));

    NEED(getsockname(ends->control, &own.any, &own.size));
    NEED(getpeername(ends->control, &peer.any, &peer.size));
    own.v4.sin_port = htons(axes.port + 2 * number + ends->is_client);
    peer.v4.sin_port = htons(axes.port + 2 * number + !ends->is_client);
    NEED(bind(fd, &own.any, own.size));
    NEED(connect(fd, &peer.any, peer.size));
    return fd;
}

/* The server takes the first core that is allowed, and the client the last. */
static void pin(bool is_client)
{
    cpu_set_t cores;
    int chosen = -1;

    if (axes.pin == PIN_NONE)
        return;
    NEED(sched_getaffinity(0, sizeof cores, &cores));
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && (chosen < 0 || (is_client && axes.pin == PIN_APART)))
            chosen = core;
    CPU_ZERO(&cores);
    CPU_SET(chosen, &cores);
    NEED(sched_setaffinity(0, sizeof cores, &cores));
}

static void allow_descriptors(void)
{
    struct rlimit limit;

    NEED(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max;
    NEED(setrlimit(RLIMIT_NOFILE, &limit));
}

struct ends ends_open(void)
{
    size_t count = axes.connections + axes.idle;
    struct ends ends = {axes.role != ROLE_SERVER, -1, -1, zeroed(count * sizeof(struct link))};
    int (*pairs)[2] = zeroed(count * sizeof *pairs);

    allow_descriptors();
    find_server();
    if (axes.role != ROLE_CLIENT)
        ends.listener = listen_tcp();
    if (axes.protocol == PROTOCOL_RING)
        ring_open();
    for (size_t i = 0; axes.protocol == PROTOCOL_UNIX && i < count; i++)
        NEED(socketpair(AF_UNIX, SOCK_STREAM, 0, pairs[i]));
    if (axes.role == ROLE_BOTH) {
        ends.is_client = NEED(fork()) > 0;
        if (ends.is_client)
            close(ends.listener);
        else
            NEED(prctl(PR_SET_PDEATHSIG, SIGKILL));
    }
    pin(ends.is_client);

    ends.control = open_tcp(&ends);
    switch_on(ends.control, IPPROTO_TCP, TCP_NODELAY);
    for (size_t i = 0; axes.protocol != PROTOCOL_RING && i < count; i++) {
        int fd = axes.protocol == PROTOCOL_TCP   ? open_tcp(&ends)
                 : axes.protocol == PROTOCOL_UDP ? open_udp(&ends, i)
                                                 : pairs[i][ends.is_client];
        if (axes.wait != WAIT_BLOCK)
            NEED(fcntl(fd, F_SETFL, O_NONBLOCK));
        ends.links[i].fd = fd;
    }
    free(pairs);
    return ends;
}
