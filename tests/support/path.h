/* Promotion, and proof of the path that carried the data. Where no fast path is expected, as on the
 * plain kernel, the same calls ask for nothing, so one case serves as oracle and as test. */
#pragma once

#include "support/test.h"

#include <shunt.h>

/* What TEST_SHUNT says of this process. The runner checks that it is so. */
bool under_shunt(void);
bool shunt_on_one_end(void);

/* The path that a promoted socket of this process must reach: the kernel if there is none. */
enum shunt_path expected_path(void);
bool fast_expected(void);

/* All zero without Shunt. */
struct shunt_info info_of(int fd);

/* Waits for the expected path. A stream's peer must have asked too: see promote_pair(). */
void promote(int fd);
/* Promotes a connection whose two ends are in this process, and proves it. */
void promote_pair(int a, int b);
/* Passes single bytes over an idle connection until each direction has used the fast path. One try
 * is not enough: a byte may rightly take the kernel, now and then or on a loaded machine. */
void prove_fast(int a, int b);
/* One try of such a proof, which fails the case once it has been tried for too long. */
bool went_fast_both_ways(int fd, const struct shunt_info *before, uint64_t began);

/* At least this many bytes have taken the fast path, if one is expected; otherwise none has. */
#define CHECK_FAST_SENT(fd, least) CHECK_FAST(fd, sent, least)
#define CHECK_FAST_RECEIVED(fd, least) CHECK_FAST(fd, received, least)
#define CHECK_FAST(fd, direction, least)                                                        \
    ({                                                                                          \
        struct shunt_info info_ = info_of(fd);                                                  \
        uint64_t fast_ = info_.direction.fast_bytes;                                            \
        if (fast_expected() ? fast_ < (uint64_t)(least) : fast_ != 0)                           \
            FAIL("%s " #direction " %llu bytes by the fast path (path %u, reason \"%s\")", #fd, \
                 (unsigned long long)fast_, info_.path, info_.reason);                          \
    })

/* Under Shunt, the socket is on the kernel, or soon goes there, for this reason. */
void await_reason(int fd, const char *reason);

/* Under Shunt, kills the keeper that this process's launcher started. */
void kill_keeper(void);
