#include "path/wire/write_back.h"

#include <poll.h>

#include "base/pool.h"
#include "base/sys.h"
#include "path/wire/state.h"

#define PACKET_ROOM (IPV6_HEADER_SIZE + 65536)

bool write_back_can_merge(const struct datagram_socket *socket, int fd)
{
    return !socket->groups && !(sys_ready(fd, 0) & POLLERR);
}

/* A raw socket's packet is routed as it leaves, so no check of its source follows. */
static bool send_to(const struct address *destination, const struct letter *letter, uint8_t *ip)
{
    const struct address *source = &letter->route.source;
    uint16_t ports[2] = {htons(source->port), htons(destination->port)};
    struct address host = {.ip = destination->ip};
    bool ipv6 = !address_is_ipv4(source);
    size_t size = UDP_HEADER_SIZE + letter->size;
    union socket_name to;

    memset(ip, 0, IPV6_HEADER_SIZE);
    size_t ip_size = packet_start(ip, IPPROTO_UDP, source, destination);
    memcpy(ip + ip_size, ports, sizeof ports);
    memcpy(ip + ip_size + UDP_HEADER_SIZE, letter->data, letter->size);
    packet_seal(ip, size, 0);
    packet_finish(ip, size);
    return !address_is_multicast(destination) &&
           sys(sendto, hidden_fd(&wire.loops[ipv6]), ip, ip_size + size, MSG_DONTWAIT, &to,
               address_to_name(&host, ipv6, letter->route.ifindex, &to)) >= 0;
}

static bool take_from_kernel(struct inbox *held, int fd, uint8_t *buffer)
{
    alignas(struct cmsghdr) char control[512];
    union socket_name source;
    struct iovec room = {buffer, PACKET_ROOM};
    struct msghdr message = {&source, sizeof source, &room, 1, control, sizeof control, 0};
    long size = sys(recvmsg, fd, &message, MSG_DONTWAIT);
    struct letter letter = {.size = (uint32_t)size};

    if (size < 0)
        return false;
    address_from_name(&source, message.msg_namelen, &letter.route.source);
    for (struct cmsghdr *at = CMSG_FIRSTHDR(&message); at; at = CMSG_NXTHDR(&message, at)) {
        const union socket_name *name = (const void *)CMSG_DATA(at);
        bool ipv6 = at->cmsg_level == SOL_IPV6 && at->cmsg_type == IPV6_ORIGDSTADDR;
        if (ipv6 || (at->cmsg_level == SOL_IP && at->cmsg_type == IP_ORIGDSTADDR))
            address_from_name(name, at->cmsg_len - CMSG_LEN(0), &letter.route.destination);
        if (ipv6)
            letter.route.ifindex = name->v6.sin6_scope_id;
    }
    return inbox_put(held, UINT32_MAX, &letter, buffer);
}

static void empty_kernel(struct inbox *held, int fd, uint8_t *buffer)
{
    static const int options[][2] = {{SOL_IP, IP_RECVORIGDSTADDR},
                                     {SOL_IPV6, IPV6_RECVORIGDSTADDR}};
    int before[COUNT_OF(options)];

    for (size_t i = 0; i < COUNT_OF(options); i++) {
        before[i] = sys_option(fd, options[i][0], options[i][1]);
        sys_set_option(fd, options[i][0], options[i][1], 1);
    }
    while (take_from_kernel(held, fd, buffer))
        continue;
    for (size_t i = 0; i < COUNT_OF(options); i++)
        sys_set_option(fd, options[i][0], options[i][1], before[i]);
}

/* One that was for everybody comes back for `ours` alone. Returns false if none is left. */
static bool return_held(struct inbox *held, const struct address *ours, uint8_t *buffer)
{
    uint64_t position;
    const struct letter *letter = held ? inbox_peek(held, &position) : NULL;

    if (letter && !send_to(&letter->route.destination, letter, buffer) &&
        address_is_ipv4(ours) == address_is_ipv4(&letter->route.source))
        send_to(ours, letter, buffer);
    return letter && inbox_take(held, position, letter->size);
}

uint32_t write_back(struct inbox *inbox, const struct datagram_socket *socket, int fd, bool merge,
                    uint32_t passed)
{
    uint64_t position;
    const struct letter *letter = inbox_peek(inbox, &position);
    uint8_t *buffer = letter ? pages_get(PACKET_ROOM) : NULL;
    uint32_t given = 0;

    if (!buffer)
        return 0;
    struct address ours = letter->route.destination;
    struct inbox *held =
        merge && !address_is_multicast(&ours) ? inbox_fit(NULL, socket->receive_limit) : NULL;
    if (held)
        empty_kernel(held, fd, buffer);

    for (uint64_t end = load_acquire(&inbox->tail);
         (letter = inbox_peek(inbox, &position)) && position < end; given++) {
        while ((int32_t)(letter->passed - passed) > 0 && return_held(held, &ours, buffer))
            passed++;
        if (!send_to(&letter->route.destination, letter, buffer))
            break;
        inbox_take(inbox, position, letter->size);
    }
    while (return_held(held, &ours, buffer))
        continue;
    inbox_free(held);
    pages_put(buffer, PACKET_ROOM);
    return given;
}
