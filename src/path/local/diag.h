/* Asks the kernel about the sockets of this network namespace. */
#pragma once

#include "path/path.h"

struct diag_socket {
    uint64_t cookie;
    struct address local, peer;
    uint32_t uid;
    uint32_t device;
    uint32_t inode; /* 0 until it is accepted, and after it is closed */
    uint8_t state;
    bool flagged; /* see diag_flag() */
    bool ipv6;
};

/* Sets an option that means nothing to TCP, but that sock_diag shows to the peer. */
bool diag_flag(int fd);

/* A new sock_diag socket, or -errno. */
int diag_open(void);

/* The rendezvous thread's own. */
int diag_fd(void);

/* Finds the TCP connection with exactly these ends. Returns 0, -ENOENT or another -errno. */
int diag_find_stream(int diag, const struct address *local, const struct address *peer,
                     struct diag_socket *found);

/* Finds the other end of our connection, or says why no lane can lead there. */
enum reason diag_find_peer(int diag, const struct stream_ends *ends, struct diag_socket *found);

/* On the rendezvous thread: finds the UDP socket that the kernel would give a unicast datagram to.
 */
int diag_find_receiver(const struct address *source, const struct address *destination,
                       struct diag_socket *found);

/* Finds the UDP socket that has this cookie and sends from `source` to `destination`. */
bool diag_find_sender(uint64_t cookie, const struct address *source,
                      const struct address *destination, struct diag_socket *found);

/* Shows each UDP socket on a port from `low` to `high`. Others cost the kernel next to nothing. */
bool diag_list_datagrams(uint16_t low, uint16_t high,
                         void (*visit)(const struct diag_socket *socket, void *context),
                         void *context);
