#include "path/local/diag.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include "path/local/netlink.h"
#include "proc/rendezvous.h"

int diag_fd(void)
{
    static uint32_t epoch;
    static int fd;

    if (epoch != rendezvous_epoch || fd < 0)
        fd = netlink_open(NETLINK_SOCK_DIAG);
    epoch = rendezvous_epoch;
    return fd;
}

static void put_ip(__be32 to[4], const struct address *address)
{
    if (address_is_ipv4(address))
        to[0] = address->ip.s6_addr32[3];
    else
        memcpy(to, &address->ip, sizeof address->ip);
}

uint64_t diag_cookie(const struct inet_diag_sockid *id)
{
    return id->idiag_cookie[0] | (uint64_t)id->idiag_cookie[1] << 32;
}

static void read_socket(const struct nlmsghdr *reply, void *found)
{
    const struct inet_diag_msg *socket = NLMSG_DATA(reply);

    *(struct diag_socket *)found = (struct diag_socket){
        .cookie = diag_cookie(&socket->id),
        .uid = socket->idiag_uid,
        .inode = socket->idiag_inode,
        .state = socket->idiag_state,
        .peer_port = ntohs(socket->id.idiag_dport),
    };
}

static int find(uint8_t protocol, const struct address *first, const struct address *second,
                struct diag_socket *found)
{
    struct inet_diag_req_v2 request = {
        .sdiag_family = address_is_ipv4(first) ? AF_INET : AF_INET6,
        .sdiag_protocol = protocol,
        .idiag_states = ~0u,
        .id = {.idiag_sport = htons(first->port),
               .idiag_dport = htons(second->port),
               .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
    };

    *found = (struct diag_socket){0};
    put_ip(request.id.idiag_src, first);
    put_ip(request.id.idiag_dst, second);
    return netlink_ask(diag_fd(), SOCK_DIAG_BY_FAMILY, 0, &request, sizeof request, read_socket,
                       found);
}

int diag_find_stream(const struct address *local, const struct address *peer,
                     struct diag_socket *found)
{
    int error = find(IPPROTO_TCP, local, peer, found);

    /* For ends that do not exist the kernel answers with the listener. */
    return error ?: found->peer_port == peer->port ? 0 : -ENOENT;
}

int diag_find_receiver(const struct address *source, const struct address *destination,
                       struct diag_socket *found)
{
    return find(IPPROTO_UDP, source, destination, found);
}
