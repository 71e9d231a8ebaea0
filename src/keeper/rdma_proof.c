#include "keeper/rdma_proof.h"

#include <sha2.h>
#include <sys/ioctl.h>

#include "base/sys.h"

static void add_end(SHA2_CTX *hash, const struct address *address, const struct opening_half *sent)
{
    uint8_t size = (uint8_t)min_u64(sent->size, OPENING_SIZE);

    SHA256Update(hash, (const uint8_t *)address, sizeof *address);
    SHA256Update(hash, &size, sizeof size);
    SHA256Update(hash, sent->bytes, size);
}

/* The peer counts all that it sent. A peek at an empty queue could take the socket's error. */
static void add_unread(int socket, struct opening_half *received)
{
    if (received->size >= OPENING_SIZE || !sys_queued(socket, FIONREAD))
        return;
    ssize_t size = recv(socket, received->bytes + received->size, OPENING_SIZE - received->size,
                        MSG_PEEK | MSG_DONTWAIT);
    if (size > 0)
        received->size += size;
}

struct rdma_proof rdma_prove(const struct rdma_claim *claim, int socket, const struct opening *seen,
                             bool of_peer)
{
    struct opening opening = *seen;
    struct rdma_proof proof;
    SHA2_CTX hash;

    add_unread(socket, &opening.received);
    SHA256Init(&hash);
    SHA256Update(&hash, (const uint8_t *)claim->nonces, sizeof claim->nonces);
    /* The prover's end goes first, so that a proof cannot be sent back as the answer. */
    if (of_peer)
        add_end(&hash, &claim->peer, &opening.received);
    add_end(&hash, &claim->local, &opening.sent);
    if (!of_peer)
        add_end(&hash, &claim->peer, &opening.received);
    SHA256Final(proof.digest, &hash);
    return proof;
}
