/* What one end of a TCP connection shows the other, to prove that it is that end.
 *
 * No kernel vouches for a process on another host, and an unprivileged one can read nothing of its
 * connection that a neighbour could not learn or guess. So each keeper vouches for the socket that
 * it holds, and keepers know each other by a key. */
#pragma once

#include "base/address.h"
#include "base/opening.h"

struct rdma_proof {
    uint8_t digest[32];
};

struct rdma_claim {
    uint8_t nonces[2][16]; /* the caller's, then the listener's */
    struct address local, peer;
};

/* Takes the key from a file, if it is one and long enough. */
void rdma_key_read(int fd);
bool rdma_key_is_known(void);

/* Reads one of a socket's two names. An IPv4 peer of an IPv6 socket is IPv4 on the fabric. */
bool rdma_read_name(long call, int socket, union socket_name *name, struct address *address);

/* The proof that this end of `socket` gives on the keepers' connection `side`, or with `of_peer`
 * the one that it expects. `seen` is what the program has sent and read. It fails unless both
 * sockets are connected now. */
bool rdma_prove(const struct rdma_claim *claim, int socket, int side, const struct opening *seen,
                bool of_peer, struct rdma_proof *proof);
