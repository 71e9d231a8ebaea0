/* What one end of a TCP connection shows the other, to prove that it is that end. */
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

/* The proof that this end of `socket` gives, or with `of_peer` the one that it expects. `seen` is
 * what the program has sent and read. */
struct rdma_proof rdma_prove(const struct rdma_claim *claim, int socket, const struct opening *seen,
                             bool of_peer);
