/* What leaves a stream on the kernel, and the reason that it gives. */
#include "common.h"

#include <sys/resource.h>

TEST_ENDS(refusal_by_a_peer_that_does_not_answer)
{
    int fd = ends_connect();

    /* This pins the socket, so that the server acts as a peer without Shunt does. */
    if (is_server())
        CHECK(fdopen(fd, "r"));
    talk_until_reason(fd, is_client() ? "rdma-peer" : NULL);
}

/* The server has the socket, its addresses and its counts, but has not seen the first bytes. */
TEST_ENDS(refusal_of_a_peer_that_does_not_know_the_stream)
{
    int fd = ends_connect();
    char secret[32];

    if (is_client())
        send_pattern(fd, 1000, sizeof secret);
    else
        CHECK_EQ(recv(fd, secret, sizeof secret, MSG_TRUNC | MSG_WAITALL), sizeof secret);
    talk_until_reason(fd, "rdma-proof");
}

/* guest.sh gives the client a keeper of its own for these. */
TEST_ENDS(keys_that_differ_are_refused)
{
    talk_until_reason(ends_connect(), "rdma-proof");
}

TEST_ENDS(keys_are_needed)
{
    talk_until_reason(ends_connect(), is_client() ? "rdma-key" : NULL);
}

TEST_ENDS(refusal_by_the_locked_memory_limit)
{
    if (is_client()) {
        OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}));
        become_user(NOBODY);
    }
    talk_until_reason(ends_connect(), is_client() ? "rdma-memory" : NULL);
}
