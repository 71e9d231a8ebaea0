#include "path/wire/routes.h"

#include <fcntl.h>

#include "base/pool.h"
#include "base/sys.h"

#define PLACES 2048
#define PROBES 4
#define TABLE_BYTES ((PLACES + PROBES) * sizeof(struct known_route))

static struct known_route *first_place(const struct routes *routes, const struct datagram_name *to)
{
    return &routes->table[address_hash(&to->address) % PLACES];
}

static struct known_route *find(const struct routes *routes, const struct datagram_name *to)
{
    if (!routes->table)
        return NULL;
    struct known_route *known = first_place(routes, to);
    for (int probe = 0; probe < PROBES; probe++, known++)
        if (memcmp(&known->to, to, sizeof *to) == 0)
            return known;
    return NULL;
}

static struct known_route *oldest_place(const struct routes *routes, const struct datagram_name *to)
{
    struct known_route *places = first_place(routes, to), *oldest = places;

    for (int probe = 1; probe < PROBES; probe++)
        if (places[probe].route.expires < oldest->route.expires)
            oldest = &places[probe];
    return oldest;
}

static bool transmit(struct wire_route *route, uint16_t source_port, uint16_t destination_port,
                     struct iov_cursor data, size_t size)
{
    uint16_t header[UDP_HEADER_SIZE / 2] = {htons(source_port), htons(destination_port)};
    struct iovec pieces[WIRE_PIECES_MAX];
    struct wire_packet packet = {
        .header = header, .header_size = sizeof header, .payload = pieces, .payload_size = size};

    for (; size; size -= pieces[packet.pieces++].iov_len) {
        if (packet.pieces == WIRE_PIECES_MAX)
            return false;
        pieces[packet.pieces] = iov_next(&data, size);
    }
    self.kernel_calls++;
    return wire_send(route, &packet) == 0;
}

bool routes_send(struct routes *routes, struct wire_tap *tap, const struct datagram_name *to,
                 struct iov_cursor data, size_t size)
{
    struct known_route *known = find(routes, to);

    if (likely(known && wire_route_fresh(&known->route))) {
        if (likely(size < known->size_limit))
            return transmit(&known->route, known->source_port, to->address.port, data, size);
        if (known->size_limit == 0)
            return false;
    }
    routes->learning = true;
    wire_learn(tap);
    return false;
}

void routes_learn(struct routes *routes, const struct wire_route *route, const struct packet *sent)
{
    routes->lesson = (struct known_route){.to.address = sent->destination,
                                          .size_limit = sent->payload_size + 1,
                                          .source_port = sent->source.port,
                                          .route = *route};
}

/* An unreadable file counts as having it. */
static bool file_has(const char *path, const char *word, size_t size)
{
    char text[4096];
    long fd = sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC), got;

    if (fd < 0)
        return true;
    for (size_t kept = 0; (got = sys(read, fd, text + kept, sizeof text - kept)) > 0;) {
        size_t held = kept + (size_t)got;
        if (memmem(text, held, word, size))
            break;
        kept = min_u64(held, size);
        memmove(text, text + held - kept, kept);
    }
    sys(close, fd);
    return got != 0;
}

/* A later join shows as a membership report, which makes the route stale. */
static bool has_local_member(const struct address *group)
{
    bool ipv4 = address_is_ipv4(group);
    uint32_t as_printed = htonl(group->ip.s6_addr32[3]); /* the kernel prints IPv4's as a number */
    const uint8_t *bytes = ipv4 ? (const uint8_t *)&as_printed : group->ip.s6_addr;
    const char *digits = ipv4 ? "0123456789ABCDEF" : "0123456789abcdef";
    char word[32];
    size_t size = ipv4 ? 8 : sizeof word;

    for (size_t i = 0; i < size; i++)
        word[i] = digits[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    return file_has(ipv4 ? "/proc/thread-self/net/igmp" : "/proc/thread-self/net/igmp6", word,
                    size);
}

/* Whether the kernel may also deliver such a datagram on this host, which we would not. */
static bool is_heard_here(int fd, const struct address *to)
{
    if (!address_is_multicast(to))
        return address_is_ipv4(to) && sys_option(fd, SOL_SOCKET, SO_BROADCAST);
    bool loops = address_is_ipv4(to) ? sys_option(fd, IPPROTO_IP, IP_MULTICAST_LOOP)
                                     : sys_option(fd, IPPROTO_IPV6, IPV6_MULTICAST_LOOP);
    return loops && has_local_member(to);
}

void routes_sent_kernel(struct routes *routes, struct wire_tap *tap, int fd,
                        const struct datagram_name *to, bool allowed)
{
    routes->learning = false;
    wire_stop_learning(tap);
    wire_pump();
    if (!load_relaxed(&routes->lesson.size_limit))
        return;
    lock_take(&wire_lock);
    struct known_route lesson = routes->lesson;
    routes->lesson.size_limit = 0;
    lock_release(&wire_lock);

    if (address_compare(&lesson.to.address, &to->address) != 0 ||
        (!routes->table && !(routes->table = pages_get(TABLE_BYTES))))
        return;
    struct known_route *known = find(routes, to);
    lesson.to = *to;
    if (allowed)
        store_relaxed(&routes->allowed, true);
    if (!allowed || is_heard_here(fd, &to->address))
        lesson.size_limit = 0;
    *(known ? known : oldest_place(routes, to)) = lesson;
}

void routes_forget(struct routes *routes)
{
    if (routes->table)
        pages_put(routes->table, TABLE_BYTES);
    routes->table = NULL;
    routes->allowed = false;
}
