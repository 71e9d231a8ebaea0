/* Asks the kernel about the sockets of this network namespace. For the rendezvous thread. */
#pragma once

#include "base/address.h"

struct inet_diag_sockid;

struct diag_socket {
    uint64_t cookie;
    uint32_t uid;
    uint32_t inode; /* 0 until it is accepted, and after it is closed */
    uint16_t peer_port;
    uint8_t state;
};

/* The thread's sock_diag socket, or -errno. */
int diag_fd(void);

/* Finds the TCP connection with exactly these ends. Returns 0, -ENOENT or another -errno. */
int diag_find_stream(const struct address *local, const struct address *peer,
                     struct diag_socket *found);

/* The same for the UDP socket that the kernel would give a unicast datagram to. */
int diag_find_receiver(const struct address *source, const struct address *destination,
                       struct diag_socket *found);

uint64_t diag_cookie(const struct inet_diag_sockid *id);
