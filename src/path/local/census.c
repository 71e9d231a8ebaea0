#include "path/local/census.h"

#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/un.h>

#include "path/local/netlink.h"
#include "proc/process.h"
#include "proc/rendezvous.h"
#include "proc/service.h"

#define PERIOD (12 * MILLISECOND)
#define LINGER_PERIODS 16
#define PORT_BLOCK 64     /* counted together, since a feed takes its ports in a row */
#define SOCKETS_MOST 8192 /* with more, counting would cost more than logs save */
#define BUCKETS 4096
#define NAME_PREFIX "\0shunt/udp-sender/"

/* Beyond the first few, listing this many costs about what a log saves on one datagram. */
#define SOCKETS_FREE 512
#define SOCKETS_A_DATAGRAM 8

/* An old list can only cost an offer, and a long one is dear, so it serves for longer. */
#define REUSE_A_SOCKET (32 * MICROSECOND)

/* A search that finds no sender is good for this long, because a new one waits before it counts. */
#define NO_SENDER_FOR (2 * MILLISECOND)

struct census census;

static struct tables {
    uint32_t marks[BUCKETS]; /* sums and salts together */
    uint32_t sums[BUCKETS];  /* over the hashes of the sockets bound to an address */
    uint32_t salts[BUCKETS]; /* announcements for it */
    struct diag_socket entries[SOCKETS_MOST];
} *tables;

static size_t entry_count;
static uint16_t lowest_port = UINT16_MAX, highest_port;
static uint64_t listed_at, enrolled_at;

static unsigned bucket_of(const struct address *address, bool wildcard)
{
    struct address key = {.ip = wildcard ? in6addr_any : address->ip, .port = address->port};

    return address_hash(&key) % BUCKETS;
}

uint32_t census_mark(const struct address *destination)
{
    return load_relaxed(&tables->marks[bucket_of(destination, true)]) +
           load_relaxed(&tables->marks[bucket_of(destination, false)]);
}

static void add_entry(const struct diag_socket *socket, void *unused)
{
    (void)unused;
    if (entry_count++ >= SOCKETS_MOST)
        return;
    tables->entries[entry_count - 1] = *socket;
    uint64_t mixed =
        (socket->cookie + address_hash(&socket->peer) + socket->device) * HASH_MULTIPLIER;
    tables->sums[bucket_of(&socket->local, address_is_any(&socket->local))] += mixed >> 32;
}

static bool take_census(void)
{
    uint64_t began = datagram_now();
    bool changed = false;

    listed_at = entry_count = 0;
    memset(tables->sums, 0, sizeof tables->sums);
    if (!diag_list_datagrams(lowest_port, highest_port, add_entry, NULL) ||
        entry_count > SOCKETS_MOST)
        return false;

    for (unsigned i = 0; i < BUCKETS; i++) {
        uint32_t mark = tables->sums[i] + tables->salts[i];
        if (mark != tables->marks[i]) {
            store_relaxed(&tables->marks[i], mark);
            changed = true;
        }
    }
    if (changed)
        fetch_add(&census.generation, 1);
    store_release(&census.expires, began + CENSUS_LEASE);
    listed_at = began;
    return true;
}

static void on_period(struct job *job)
{
    static unsigned periods_left;
    size_t dear =
        settings.spin_ns == FOREVER ? 0 : entry_count - min_u64(entry_count, SOCKETS_FREE);
    bool paid = !exchange(&census.owed, (uint32_t)dear / SOCKETS_A_DATAGRAM);
    bool wanted = exchange(&census.wanted, false);

    if (wanted && paid)
        periods_left = dear ? 1 : LINGER_PERIODS;
    if (wanted || periods_left)
        rendezvous_post(job, PERIOD);
    if (periods_left && periods_left--)
        take_census();
}

void census_request(void)
{
    static struct job job = {.run = on_period};

    census_use();
    rendezvous_post(&job, 0);
}

const struct diag_socket *census_list(uint16_t port, size_t *count)
{
    if (port < lowest_port || port > highest_port) {
        lowest_port = (uint16_t)min_u64(lowest_port, port & ~(PORT_BLOCK - 1));
        highest_port = (uint16_t)max_u64(highest_port, port | (PORT_BLOCK - 1));
        listed_at = 0;
    }
    if (datagram_now() - listed_at > PERIOD + entry_count * REUSE_A_SOCKET && !take_census())
        return NULL;
    *count = entry_count;
    return tables->entries;
}

static void on_announcement(struct source *source)
{
    struct address address = {0};
    struct sockaddr_un from;
    socklen_t size = sizeof from;

    if (sys(recvfrom, source->fd, &address, sizeof address, 0, &from, &size) != sizeof address)
        return;
    unsigned bucket = bucket_of(&address, address_is_any(&address));
    tables->salts[bucket]++;
    fetch_add(&tables->marks[bucket], 1);
    fetch_add(&census.generation, 1);
    fetch_add(&census.announcements, 1);
    listed_at = 0;
    sys(sendto, source->fd, "", 1, 0, &from, size);
    service_sweep();
}

struct callers {
    int fd;
    const struct address *address; /* NULL to count them only */
    unsigned found;
};

static void tell_sender(const struct nlmsghdr *reply, void *context)
{
    struct callers *callers = context;
    const struct rtattr *attribute =
        netlink_attribute(reply, sizeof(struct unix_diag_msg), UNIX_DIAG_NAME);
    size_t length = attribute ? RTA_PAYLOAD(attribute) : 0;
    struct sockaddr_un name = {AF_UNIX, ""};

    if (length < sizeof NAME_PREFIX || length > sizeof name.sun_path ||
        memcmp(RTA_DATA(attribute), NAME_PREFIX, sizeof NAME_PREFIX - 1) != 0)
        return;
    callers->found++;
    if (!callers->address)
        return;
    if (callers->fd < 0) { /* binding no name asks for any, so that the sender can answer */
        callers->fd = (int)sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        sys(bind, callers->fd, &name, sizeof name.sun_family);
    }
    memcpy(name.sun_path, RTA_DATA(attribute), length);
    if (sys(sendto, callers->fd, callers->address, sizeof *callers->address, 0, &name,
            offsetof(struct sockaddr_un, sun_path) + length) == -ECONNREFUSED)
        callers->found--;
}

static void find_senders(int diag, struct callers *callers)
{
    struct unix_diag_req request = {AF_UNIX, .udiag_states = 1 << TCP_CLOSE,
                                    .udiag_show = UDIAG_SHOW_NAME};

    netlink_ask(diag, SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, sizeof request, tell_sender,
                callers);
}

bool census_enrol(void)
{
    static struct source source;
    static uint32_t epoch;
    struct sockaddr_un name = {AF_UNIX, NAME_PREFIX};
    struct callers callers = {0};

    if (epoch == rendezvous_epoch)
        return true;
    if (!tables && !(tables = pages_get(sizeof *tables)))
        return false;
    int fd = (int)sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    sprintf(name.sun_path + sizeof NAME_PREFIX - 1, "%llu", (unsigned long long)sys_cookie(fd));
    if (sys(bind, fd, &name, sizeof name.sun_family + 1 + strlen(name.sun_path + 1)) == 0)
        find_senders(diag_fd(), &callers); /* a kernel without unix_diag would hide us */
    enrolled_at = clock_now();
    listed_at = 0;
    if (!callers.found) {
        sys(close, fd);
        return false;
    }
    if (rendezvous_watch(&source, fd, on_announcement))
        epoch = rendezvous_epoch;
    return epoch == rendezvous_epoch;
}

bool census_is_complete(void)
{
    return clock_now() - enrolled_at > NO_SENDER_FOR;
}

/* A sender that does not answer has stopped counting too, so its lease runs out meanwhile. */
void census_announce(const struct address *address)
{
    static thread_local uint64_t no_sender_until;
    uint64_t began = clock_now(), deadline = began + CENSUS_LEASE;

    if (process.sandboxed || !(settings.paths & 1u << SHUNT_PATH_LOCAL) || began < no_sender_until)
        return;
    struct callers callers = {-1, address, 0};
    int diag = netlink_open(NETLINK_SOCK_DIAG);

    find_senders(diag, &callers);
    sys(close, diag);
    if (!callers.found)
        no_sender_until = began + NO_SENDER_FOR;
    for (char byte; callers.found && clock_now() < deadline;)
        if (sys_await_input(callers.fd, deadline) && sys(read, callers.fd, &byte, 1) == 1)
            callers.found--;
    if (callers.fd >= 0)
        sys(close, callers.fd);
}
