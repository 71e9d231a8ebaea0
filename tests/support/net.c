#include "support/net.h"

#include "support/path.h"

#include <arpa/inet.h>
#include <fcntl.h>

#define CHUNK 65536

struct endpoint endpoint(const char *host, int port)
{
    struct endpoint made = {.v6 = {.sin6_port = htons((uint16_t)port)}};
    bool v6 = strchr(host, ':');
    made.any.sa_family = v6 ? AF_INET6 : AF_INET;
    made.size = v6 ? sizeof made.v6 : sizeof made.v4;
    void *address = v6 ? (void *)&made.v6.sin6_addr : (void *)&made.v4.sin_addr;
    CHECK_EQ(inet_pton(made.any.sa_family, host, address), 1);
    return made;
}

int port_of(int fd)
{
    struct endpoint own = {.size = sizeof own.v6};
    OK(getsockname(fd, &own.any, &own.size));
    return ntohs(own.v4.sin_port);
}

const char *server_host(void)
{
    const char *host = getenv("TEST_ADDRESS");
    return host ? host : "127.0.0.1";
}

int tcp_listen(const char *host, int port)
{
    struct endpoint at = endpoint(host, port);
    int fd = OK(socket(at.any.sa_family, SOCK_STREAM, 0));
    OK(bind(fd, &at.any, at.size));
    OK(listen(fd, SOMAXCONN));
    return fd;
}

int tcp_connect(const char *host, int port)
{
    struct endpoint to = endpoint(host, port);
    int fd = OK(socket(to.any.sa_family, SOCK_STREAM, 0));
    OK(connect(fd, &to.any, to.size));
    return fd;
}

struct pair tcp_pair(void)
{
    int listener = tcp_listen("127.0.0.1", 0);
    struct pair pair = {.client = tcp_connect("127.0.0.1", port_of(listener))};
    pair.server = OK(accept(listener, NULL, NULL));
    close(listener);
    return pair;
}

struct pair promoted_pair(void)
{
    struct pair pair = tcp_pair();
    promote_pair(pair.client, pair.server);
    return pair;
}

int get_option(int fd, int level, int name)
{
    int value = 0;
    OK(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

void set_option(int fd, int level, int name, int value)
{
    OK(setsockopt(fd, level, name, &value, sizeof value));
}

void set_nonblocking(int fd, bool on)
{
    int flags = OK(fcntl(fd, F_GETFL));
    OK(fcntl(fd, F_SETFL, on ? flags | O_NONBLOCK : flags & ~O_NONBLOCK));
}

int poll_one(int fd, int events, int timeout_ms)
{
    struct pollfd entry = {.fd = fd, .events = (short)events};
    int ready = OK(poll(&entry, 1, timeout_ms));
    CHECK_EQ(ready, entry.revents != 0);
    return entry.revents;
}

static uint8_t pattern_at(uint64_t offset)
{
    return (uint8_t)(offset + (offset >> 8) * 7 + (offset >> 16) * 13 + (offset >> 24) * 29);
}

void pattern_fill(void *buffer, uint64_t offset, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)buffer)[i] = pattern_at(offset + i);
}

void pattern_check(const void *buffer, uint64_t offset, size_t size)
{
    const uint8_t *bytes = buffer;
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != pattern_at(offset + i))
            FAIL("byte %llu of the stream is %u, expected %u", (unsigned long long)(offset + i),
                 bytes[i], pattern_at(offset + i));
}

void send_pattern(int fd, uint64_t offset, size_t size)
{
    char buffer[CHUNK];
    for (uint64_t end = offset + size; offset < end;) {
        size_t piece = min_u64(end - offset, sizeof buffer);
        pattern_fill(buffer, offset, piece);
        offset += (uint64_t)OK(send(fd, buffer, piece, MSG_NOSIGNAL));
    }
}

void recv_pattern(int fd, uint64_t offset, size_t size)
{
    char buffer[CHUNK];
    for (uint64_t end = offset + size; offset < end;) {
        size_t got = (size_t)OK(recv(fd, buffer, min_u64(end - offset, sizeof buffer), 0));
        if (got == 0)
            FAIL("the stream ended at byte %llu, before %llu", (unsigned long long)offset,
                 (unsigned long long)end);
        pattern_check(buffer, offset, got);
        offset += got;
    }
}

size_t send_until_full(int fd, uint64_t offset)
{
    char buffer[CHUNK / 4];
    for (size_t total = 0;;) {
        pattern_fill(buffer, offset + total, sizeof buffer);
        ssize_t sent = send(fd, buffer, sizeof buffer, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) {
            CHECK_ERRNO(sent, EAGAIN);
            return total;
        }
        total += (size_t)sent;
    }
}

void recv_end_of_stream(int fd)
{
    char byte;
    CHECK_EQ(recv(fd, &byte, 1, 0), 0);
}
