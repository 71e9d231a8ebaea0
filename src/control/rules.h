/* The rule engine: which paths a socket may take, by program, role, address and port. */
#pragma once

#include "base/address.h"

enum role {
    ROLE_TCP_SERVER = 1 << 0, /* accepted */
    ROLE_TCP_CLIENT = 1 << 1,
    ROLE_UDP_RECEIVER = 1 << 2, /* for multicast, `local` is the group */
    ROLE_UDP_SENDER = 1 << 3,
    ROLE_UDP_CONNECT = 1 << 4, /* added to either UDP role when the socket is connected */
};

/* The part of settings.paths that the rules allow. `roles` is a set of enum role: a stream of
 * unknown origin has both. An address that is not known is all zero. It takes no lock. */
unsigned rules_paths(unsigned roles, const struct address *local, const struct address *remote);
