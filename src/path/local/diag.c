#include "path/local/diag.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include "base/sys.h"
#include "path/local/netlink.h"
#include "proc/rendezvous.h"

bool diag_flag(int fd)
{
    return sys_set_option(fd, IPPROTO_IP, IP_RECVERR_RFC4884, 1) == 0;
}

int diag_open(void)
{
    return netlink_open(NETLINK_SOCK_DIAG);
}

int diag_fd(void)
{
    static uint32_t epoch;
    static int fd;

    if (epoch != rendezvous_epoch || fd < 0)
        fd = diag_open();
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

static void read_socket(const struct nlmsghdr *reply, void *found)
{
    const struct inet_diag_msg *socket = NLMSG_DATA(reply);
    const struct inet_diag_sockid *id = &socket->id;
    const struct rtattr *options = netlink_attribute(reply, sizeof *socket, INET_DIAG_SOCKOPT);
    bool ipv6 = socket->idiag_family == AF_INET6;

    *(struct diag_socket *)found = (struct diag_socket){
        .cookie = id->idiag_cookie[0] | (uint64_t)id->idiag_cookie[1] << 32,
        .local = address_from_ip(id->idiag_src, ipv6, ntohs(id->idiag_sport)),
        .peer = address_from_ip(id->idiag_dst, ipv6, ntohs(id->idiag_dport)),
        .uid = socket->idiag_uid,
        .device = id->idiag_if,
        .inode = socket->idiag_inode,
        .state = socket->idiag_state,
        .flagged =
            !options || ((const struct inet_diag_sockopt *)RTA_DATA(options))->recverr_rfc4884,
        .ipv6 = ipv6,
    };
}

static int find(int diag, uint8_t protocol, const struct address *first,
                const struct address *second, struct diag_socket *found)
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
    return netlink_ask(diag, SOCK_DIAG_BY_FAMILY, 0, &request, sizeof request, read_socket, found);
}

int diag_find_stream(int diag, const struct address *local, const struct address *peer,
                     struct diag_socket *found)
{
    int error = find(diag, IPPROTO_TCP, local, peer, found);

    /* For ends that do not exist the kernel answers with the listener. */
    return error ?: found->peer.port == peer->port ? 0 : -ENOENT;
}

/* Our own socket must be found too: it may belong to another network namespace than this thread. */
enum reason diag_find_peer(int diag, const struct stream_ends *ends, struct diag_socket *found)
{
    struct diag_socket ours;
    int error = diag_find_stream(diag, &ends->local, &ends->peer, &ours);

    if (!error)
        error = diag_find_stream(diag, &ends->peer, &ends->local, found);
    if (error && error != -ENOENT)
        return REASON_RESOURCES;
    return error || ours.cookie != ends->cookie || found->cookie == ours.cookie ? REASON_PEER_REMOTE
                                                                                : REASON_NONE;
}

int diag_find_receiver(const struct address *source, const struct address *destination,
                       struct diag_socket *found)
{
    return find(diag_fd(), IPPROTO_UDP, source, destination, found);
}

struct listing {
    void (*visit)(const struct diag_socket *socket, void *context);
    void *context;
};

static void list_socket(const struct nlmsghdr *reply, void *context)
{
    const struct listing *listing = context;
    struct diag_socket socket;

    read_socket(reply, &socket);
    listing->visit(&socket, listing->context);
}

bool diag_list_datagrams(uint16_t low, uint16_t high,
                         void (*visit)(const struct diag_socket *socket, void *context),
                         void *context)
{
    struct listing listing = {visit, context};
    /* A test is two words, and a jump past the end refuses the socket. */
    struct {
        struct inet_diag_req_v2 fixed;
        struct nlattr attribute;
        struct inet_diag_bc_op filter[4];
    } request = {
        {AF_INET, IPPROTO_UDP, .idiag_states = ~0u},
        {sizeof request.attribute + sizeof request.filter, INET_DIAG_REQ_BYTECODE},
        {{INET_DIAG_BC_S_GE, 8, 20}, {.no = low}, {INET_DIAG_BC_S_LE, 8, 12}, {.no = high}},
    };

    for (int family = 0; family < 2; family++, request.fixed.sdiag_family = AF_INET6)
        if (netlink_ask(diag_fd(), SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, sizeof request,
                        list_socket, &listing) < 0)
            return false;
    return true;
}

static void keep_if_same(const struct diag_socket *socket, void *wanted)
{
    if (socket->cookie == ((struct diag_socket *)wanted)->cookie)
        *(struct diag_socket *)wanted = *socket;
}

/* It is mostly the socket that a reply would go to, and that takes no walk through the table. */
bool diag_find_sender(uint64_t cookie, const struct address *source,
                      const struct address *destination, struct diag_socket *found)
{
    if (diag_find_receiver(destination, source, found) == 0 && found->cookie == cookie)
        return true;
    *found = (struct diag_socket){.cookie = cookie};
    return diag_list_datagrams(source->port, source->port, keep_if_same, found) &&
           found->local.port;
}
