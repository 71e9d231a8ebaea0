#include "path/local/diag.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "proc/rendezvous.h"

int diag_fd(void)
{
    static uint32_t epoch;
    static int fd;

    if (epoch != rendezvous_epoch || fd < 0)
        fd = (int)sys(socket, AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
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

int diag_find_stream(const struct address *local, const struct address *peer,
                     struct diag_socket *found)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {.nlmsg_len = sizeof request,
         .nlmsg_type = SOCK_DIAG_BY_FAMILY,
         .nlmsg_flags = NLM_F_REQUEST},
        {
            .sdiag_family = address_is_ipv4(local) ? AF_INET : AF_INET6,
            .sdiag_protocol = IPPROTO_TCP,
            .idiag_states = ~0u,
            .id = {.idiag_sport = htons(local->port),
                   .idiag_dport = htons(peer->port),
                   .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
        },
    };
    struct {
        struct nlmsghdr header;
        union {
            struct inet_diag_msg socket;
            struct nlmsgerr error;
        };
    } reply = {0};
    int fd = diag_fd();

    put_ip(request.body.id.idiag_src, local);
    put_ip(request.body.id.idiag_dst, peer);
    long result = fd < 0 ? fd : sys(write, fd, &request, sizeof request);
    if (result >= 0)
        result = sys(read, fd, &reply, sizeof reply);
    if (result < 0)
        return (int)result;
    if (reply.header.nlmsg_type == NLMSG_ERROR)
        return reply.error.error;

    /* For ends that do not exist the kernel answers with the listener. */
    const struct inet_diag_msg *socket = &reply.socket;
    if (socket->id.idiag_dport != request.body.id.idiag_dport)
        return -ENOENT;
    *found = (struct diag_socket){
        .cookie = socket->id.idiag_cookie[0] | (uint64_t)socket->id.idiag_cookie[1] << 32,
        .uid = socket->idiag_uid,
        .inode = socket->idiag_inode,
        .state = socket->idiag_state,
    };
    return 0;
}
