/* Sockets, and a byte pattern in which any loss, repeat or reordering shows. */
#pragma once

#include "support/test.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
};

/* `host` is a numeric IPv4 or IPv6 address. */
struct endpoint endpoint(const char *host, int port);
int port_of(int fd);
/* TEST_ADDRESS, or 127.0.0.1. */
const char *server_host(void);

int tcp_listen(const char *host, int port);
int tcp_connect(const char *host, int port);

struct pair {
    int client, server;
};

/* Both ends of a connection over loopback: cold, or promoted and proved so. */
struct pair tcp_pair(void);
struct pair promoted_pair(void);

int get_option(int fd, int level, int name);
void set_option(int fd, int level, int name, int value);
void set_nonblocking(int fd, bool on);
/* poll() on one descriptor; returns revents. */
int poll_one(int fd, int events, int timeout_ms);

/* `offset` is the position in the stream. */
void pattern_fill(void *buffer, uint64_t offset, size_t size);
void pattern_check(const void *buffer, uint64_t offset, size_t size);
/* These block until all of it is sent, or received and checked. */
void send_pattern(int fd, uint64_t offset, size_t size);
void recv_pattern(int fd, uint64_t offset, size_t size);
/* Sends without blocking until EAGAIN, and returns how much was accepted. */
size_t send_until_full(int fd, uint64_t offset);
void recv_end_of_stream(int fd);
