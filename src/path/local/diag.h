/* Asks the kernel about the sockets of this network namespace. For the rendezvous thread. */
#pragma once

#include "base/address.h"

struct diag_socket {
    uint64_t cookie;
    struct address local, peer;
    uint32_t uid;
    uint32_t device;
    uint32_t inode; /* 0 until it is accepted, and after it is closed */
    uint8_t state;
    bool ipv6;
};

/* The thread's sock_diag socket, or -errno. */
int diag_fd(void);

/* Finds the TCP connection with exactly these ends. Returns 0, -ENOENT or another -errno. */
int diag_find_stream(const struct address *local, const struct address *peer,
                     struct diag_socket *found);

/* The same for the UDP socket that the kernel would give a unicast datagram to. */
int diag_find_receiver(const struct address *source, const struct address *destination,
                       struct diag_socket *found);

/* Finds the UDP socket that has this cookie and sends from `source` to `destination`. */
bool diag_find_sender(uint64_t cookie, const struct address *source,
                      const struct address *destination, struct diag_socket *found);

/* Shows each UDP socket on a port from `low` to `high`. Others cost the kernel next to nothing. */
bool diag_list_datagrams(uint16_t low, uint16_t high,
                         void (*visit)(const struct diag_socket *socket, void *context),
                         void *context);
