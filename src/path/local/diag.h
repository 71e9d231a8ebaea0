/* Asks the kernel about the sockets of this network namespace. For the rendezvous thread. */
#pragma once

#include "base/address.h"

struct diag_socket {
    uint64_t cookie;
    uint32_t uid;
    uint32_t inode; /* 0 until it is accepted, and after it is closed */
    uint8_t state;
};

/* The thread's sock_diag socket, or -errno. */
int diag_fd(void);

/* Finds the TCP connection with exactly these ends. Returns 0, -ENOENT or another -errno. */
int diag_find_stream(const struct address *local, const struct address *peer,
                     struct diag_socket *found);
