#include "keeper/rdma_proof.h"

#include <sha2.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/sys.h"
#include "control/keeper.h"

#define KEY_MOST 4096

static struct {
    bool known;
    uint8_t digest[SHA256_DIGEST_LENGTH];
} key;

void rdma_key_read(int fd)
{
    uint8_t text[KEY_MOST];
    ssize_t size = pread(fd, text, sizeof text, 0);
    SHA2_CTX hash;

    key.known = size >= KEEPER_KEY_LEAST;
    SHA256Init(&hash);
    SHA256Update(&hash, text, key.known ? (size_t)size : 0);
    SHA256Final(key.digest, &hash);
}

bool rdma_key_is_known(void)
{
    return key.known;
}

static void add_end(SHA2_CTX *hash, const struct address *stream, const struct address *side,
                    const struct opening_half *sent)
{
    uint8_t size = (uint8_t)min_u64(sent->size, OPENING_SIZE), bytes[OPENING_SIZE] = {0};

    memcpy(bytes, sent->bytes, size);
    SHA256Update(hash, (const uint8_t *)stream, sizeof *stream);
    SHA256Update(hash, (const uint8_t *)side, sizeof *side);
    SHA256Update(hash, &size, sizeof size);
    SHA256Update(hash, bytes, sizeof bytes);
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

bool rdma_read_name(long call, int socket, union socket_name *name, struct address *address)
{
    socklen_t size = sizeof *name;

    if (sys_call(call, socket, (long)name, (long)&size, 0, 0, 0) ||
        !address_from_name(name, size, address))
        return false;
    if (address_is_ipv4(address))
        address_to_name(address, false, 0, name);
    return true;
}

/* All that is hashed has one length, so the key in front makes it an authentication code. The side
 * connection's addresses are in it, so it is no use to someone who relays between two keepers. */
bool rdma_prove(const struct rdma_claim *claim, int socket, int side, const struct opening *seen,
                bool of_peer, struct rdma_proof *proof)
{
    struct opening opening = *seen;
    struct address peer, side_local, side_peer;
    union socket_name name;
    uint64_t network = 0;
    SHA2_CTX hash;

    /* A connection that has ended may have left its addresses to a new one. */
    if (!rdma_read_name(SYS_getpeername, socket, &name, &peer) ||
        address_compare(&peer, &claim->peer) ||
        !rdma_read_name(SYS_getsockname, side, &name, &side_local) ||
        !rdma_read_name(SYS_getpeername, side, &name, &side_peer))
        return false;
    /* Each namespace has a loopback of its own. */
    if (address_is_loopback(&peer))
        sys_get_option(socket, SOL_SOCKET, SO_NETNS_COOKIE, &network, sizeof network);
    add_unread(socket, &opening.received);

    SHA256Init(&hash);
    SHA256Update(&hash, key.digest, sizeof key.digest);
    SHA256Update(&hash, (const uint8_t *)claim->nonces, sizeof claim->nonces);
    SHA256Update(&hash, (const uint8_t *)&network, sizeof network);
    /* The prover's end goes first, so that a proof cannot be sent back as the answer. */
    if (of_peer)
        add_end(&hash, &claim->peer, &side_peer, &opening.received);
    add_end(&hash, &claim->local, &side_local, &opening.sent);
    if (!of_peer)
        add_end(&hash, &claim->peer, &side_peer, &opening.received);
    SHA256Final(proof->digest, &hash);
    return true;
}
