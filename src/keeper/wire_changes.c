/* What the keeper learns by netlink. */
#include <arpa/inet.h>
#include <errno.h>
#include <libmnl/libmnl.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/rtnetlink.h>
#include <linux/xfrm.h>
#include <net/if_arp.h>
#include <sys/epoll.h>

#include "keeper/keeper.h"
#include "keeper/wire.h"
#include "proto/checksum.h"

/* Linux 6.14's RTNLGRP_IPV4_MCADDR and RTNLGRP_IPV6_MCADDR. */
#define GROUP_IPV4_MEMBERS 37
#define GROUP_IPV6_MEMBERS 38

#define BUFFER_SIZE 32768

struct subscription {
    struct keeper_event event;
    int bus;
    int groups[16]; /* up to a 0 */
};

static struct subscription subscriptions[] = {
    {.bus = NETLINK_ROUTE,
     .groups = {RTNLGRP_LINK, RTNLGRP_NEIGH, RTNLGRP_TC, RTNLGRP_NEXTHOP, RTNLGRP_IPV4_IFADDR,
                RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE,
                RTNLGRP_IPV6_RULE, GROUP_IPV4_MEMBERS, GROUP_IPV6_MEMBERS}},
    {.bus = NETLINK_NETFILTER, .groups = {NFNLGRP_NFTABLES}},
    {.bus = NETLINK_XFRM, .groups = {XFRMNLGRP_POLICY}},
};

bool wire_has_ipsec;
static void (*on_change)(uint32_t step);
static alignas(struct nlmsghdr) char buffer[BUFFER_SIZE];

/* Sends the request that is in `buffer`, and shows `each` the replies. */
static bool ask(int bus, mnl_cb_t each, void *data)
{
    struct mnl_socket *link = mnl_socket_open2(bus, SOCK_CLOEXEC);
    int status = MNL_CB_ERROR;

    if (!link)
        return false;
    if (mnl_socket_sendto(link, buffer, ((struct nlmsghdr *)buffer)->nlmsg_len) > 0) {
        do {
            ssize_t size = mnl_socket_recvfrom(link, buffer, sizeof buffer);
            status = size > 0 ? mnl_cb_run(buffer, (size_t)size, 0, 0, each, data) : MNL_CB_ERROR;
        } while (status == MNL_CB_OK);
    }
    mnl_socket_close(link);
    return status == MNL_CB_STOP;
}

static struct nlmsghdr *new_request(uint16_t type, uint16_t flags)
{
    struct nlmsghdr *request = mnl_nlmsg_put_header(buffer);
    request->nlmsg_type = type;
    request->nlmsg_flags = NLM_F_REQUEST | flags;
    return request;
}

static int note_bus(const struct nlattr *attribute, void *data)
{
    struct wire_device *device = data;

    if (mnl_attr_get_type(attribute) == IFLA_PARENT_DEV_BUS_NAME &&
        text_find(text_of(mnl_attr_get_str(attribute)), "pci usb platform auxiliary") >= 0)
        device->unfinished = false;
    return MNL_CB_OK;
}

static int note_link(const struct nlmsghdr *message, void *data)
{
    const struct ifinfomsg *link = mnl_nlmsg_get_payload(message);
    struct wire_device *device = data;

    *device = (struct wire_device){.ifindex = (uint32_t)link->ifi_index,
                                   .ethernet = link->ifi_type == ARPHRD_ETHER,
                                   .unfinished = true};
    mnl_attr_parse(message, sizeof *link, note_bus, device);
    errno = EINVAL;
    return link->ifi_type == ARPHRD_LOOPBACK ? MNL_CB_ERROR : MNL_CB_STOP;
}

bool wire_describe(const char *name, struct wire_device *device)
{
    struct nlmsghdr *request = new_request(RTM_GETLINK, 0);

    mnl_nlmsg_put_extra_header(request, sizeof(struct ifinfomsg));
    mnl_attr_put_strz(request, IFLA_IFNAME, name);
    return ask(NETLINK_ROUTE, note_link, device);
}

static int note_policy(const struct nlmsghdr *message, void *data)
{
    (void)message, (void)data;
    wire_has_ipsec = true;
    return MNL_CB_STOP;
}

static void look_for_ipsec(void)
{
    wire_has_ipsec = false;
    new_request(XFRM_MSG_GETPOLICY, NLM_F_DUMP);
    ask(NETLINK_XFRM, note_policy, NULL);
}

struct neighbour {
    uint32_t ifindex;
    uint8_t address[16], link_address[32];
};

static int note_neighbour(const struct nlattr *attribute, void *data)
{
    struct neighbour *neighbour = data;
    const void *value = mnl_attr_get_payload(attribute);
    size_t size = mnl_attr_get_payload_len(attribute);

    if (mnl_attr_get_type(attribute) == NDA_DST)
        memcpy(neighbour->address, value, min_u64(size, sizeof neighbour->address));
    if (mnl_attr_get_type(attribute) == NDA_LLADDR)
        memcpy(neighbour->link_address, value, min_u64(size, sizeof neighbour->link_address));
    return MNL_CB_OK;
}

static bool is_ours(uint32_t ifindex)
{
    for (unsigned i = 0; i < wire_interface_count; i++)
        if (wire_interfaces[i].device.ifindex == ifindex)
            return true;
    return false;
}

/* Most news of a neighbour is only that its entry has aged or been confirmed. */
static bool neighbour_changed(const struct nlmsghdr *message)
{
    static struct neighbour recent[1024];
    const struct ndmsg *header = mnl_nlmsg_get_payload(message);
    struct neighbour now = {.ifindex = (uint32_t)header->ndm_ifindex};

    if (!is_ours(now.ifindex))
        return false;
    mnl_attr_parse(message, sizeof *header, note_neighbour, &now);
    if (message->nlmsg_type == RTM_DELNEIGH)
        memset(now.link_address, 0xff, sizeof now.link_address);

    uint16_t hash = ntohs(checksum_fold(checksum_add(0, now.address, sizeof now.address)));
    struct neighbour *before = &recent[hash % COUNT_OF(recent)];
    bool changed = memcmp(before, &now, sizeof now) != 0;
    *before = now;
    return changed;
}

static int note_change(const struct nlmsghdr *message, void *data)
{
    const struct ifinfomsg *link = mnl_nlmsg_get_payload(message);
    uint16_t type = message->nlmsg_type;

    if ((type == RTM_NEWLINK || type == RTM_DELLINK) && is_ours((uint32_t)link->ifi_index))
        *(uint32_t *)data |= 1;
    else if ((type != RTM_NEWNEIGH && type != RTM_DELNEIGH) || neighbour_changed(message))
        *(uint32_t *)data |= WIRE_MILD_STEP;
    return MNL_CB_OK;
}

static void read_changes(struct keeper_event *event)
{
    int bus = container_of(event, struct subscription, event)->bus;
    ssize_t size = recv(event->fd, buffer, sizeof buffer, 0);
    uint32_t step = size < 0 || bus != NETLINK_ROUTE;

    if (!step)
        mnl_cb_run(buffer, (size_t)size, 0, 0, note_change, &step);
    if (bus == NETLINK_XFRM)
        look_for_ipsec();
    if (step)
        on_change(step);
}

bool wire_follow_changes(void (*changed)(uint32_t step))
{
    on_change = changed;
    for (size_t i = 0; i < COUNT_OF(subscriptions); i++) {
        struct subscription *subscription = &subscriptions[i];
        struct mnl_socket *link = mnl_socket_open2(subscription->bus, SOCK_CLOEXEC | SOCK_NONBLOCK);

        /* A kernel without a bus or a group has nothing to tell of it. */
        if (!link && errno == EPROTONOSUPPORT)
            continue;
        subscription->event = KEEPER_EVENT(read_changes);
        if (!link || mnl_socket_bind(link, 0, MNL_SOCKET_AUTOPID) ||
            !keeper_watch(&subscription->event, mnl_socket_get_fd(link), EPOLLIN))
            return false;
        for (int *group = subscription->groups; *group; group++)
            mnl_socket_setsockopt(link, NETLINK_ADD_MEMBERSHIP, group, sizeof *group);
    }
    look_for_ipsec();
    return true;
}
