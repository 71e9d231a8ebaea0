/* The census: who is bound to which UDP port in this network namespace.
 *
 * A log may be used only while the sockets that its datagrams could reach are those that it was
 * made for. So while any log is busy the rendezvous thread lists the sockets around those ports
 * again and again, and each list is good for one lease. A Shunt process that binds does not wait
 * for that: it tells every sender at once. */
#pragma once

#include "path/datagram.h"
#include "path/local/diag.h"

#define CENSUS_LEASE (20 * MILLISECOND)

struct census {
    OWN_LINE uint64_t expires; /* by datagram_now() */
    uint32_t generation;       /* changes whenever a mark may have */
    uint32_t announcements;
    uint32_t owed; /* datagrams that must still ask for it in this period, for it to pay */
    bool wanted;
};

extern struct census census;

/* Also false after the clock was set back. Load the generation afterwards. */
static inline bool census_is_fresh(uint64_t now)
{
    return load_acquire(&census.expires) - now <= CENSUS_LEASE;
}

/* Keeps it going. */
static inline void census_use(void)
{
    uint32_t owed = load_relaxed(&census.owed);

    if (unlikely(owed || !load_relaxed(&census.wanted))) {
        store_relaxed(&census.owed, owed - (owed > 0));
        store_relaxed(&census.wanted, true);
    }
}

/* Starts it again after a pause. */
void census_request(void);

/* Changes when a socket that could receive what is sent to `destination` comes, goes or changes. */
uint32_t census_mark(const struct address *destination);

/* Changes the marks for `address`, which may be a wildcard, in every process that has logs, and
 * waits for that, at most one lease. Not for the rendezvous thread. */
void census_announce(const struct address *address);

/* The rest is for the rendezvous thread. */

/* Makes this process one that census_announce() reaches. */
bool census_enrol(void);

/* False just after that, while a list could lack a socket whose process has not noticed us yet. */
bool census_is_complete(void);

/* Counts `port` from now on. Returns a list that is at most a moment old and holds until the next
 * call, or NULL. */
const struct diag_socket *census_list(uint16_t port, size_t *count);
