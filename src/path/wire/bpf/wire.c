/* The wire's BPF programs.
 *
 *   on_socket   is the filter of a promoted UDP socket, so it sees just what the kernel would
 *               deliver there. It moves that into the ring, and admits a unicast flow.
 *   on_ingress  takes admitted flows and steered connections straight from the device.
 *   on_xdp      does the same on a dedicated device, into an AF_XDP socket.
 *   on_egress   copies the headers of a packet that the kernel sends, when asked.
 *
 * An admission lapses after WIRE_TRUST_NS, and the next datagram goes round through the kernel to
 * renew it. It ends in the same ring, so the order holds.
 *
 * Packets are reached through helpers alone: arithmetic on their pointers would need CAP_PERFMON.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "path/wire/shared.h"

#define TCX_NEXT (-1)
#define TCX_DROP 2
#define FILTER_KEEP (-1)
#define FILTER_DROP 0

#define PRIORITY_CONTROL 7 /* the kernel's IGMP and MLD have it */

#define NEXT_HOP_BY_HOP 0
#define NEXT_FRAGMENT 44
#define NEXT_ICMPV6 58

char licence[] SEC("license") = "MIT";

struct wire_shared shared;

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, WIRE_RING_SIZE);
} ring SEC(".maps");

/* A sleeping thread waits on one of these, which nobody else empties. */
struct bell {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096);
} bell0 SEC(".maps"), bell1 SEC(".maps"), bell2 SEC(".maps"), bell3 SEC(".maps"),
    bell4 SEC(".maps"), bell5 SEC(".maps"), bell6 SEC(".maps"), bell7 SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, WIRE_SLOTS);
    __type(key, uint64_t);
    __type(value, struct wire_name);
} cookies SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, WIRE_SLOTS);
    __type(key, struct wire_key);
    __type(value, struct wire_flow);
} connections SEC(".maps");

/* Senders can be without number. One that is pushed out goes round through the kernel. */
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 8192);
    __type(key, struct wire_key);
    __type(value, struct wire_flow);
} senders SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_XSKMAP);
    __uint(max_entries, (WIRE_DEVICES * WIRE_QUEUES));
    __type(key, uint32_t);
    __type(value, uint32_t);
} queues SEC(".maps");

/* The start of an IP packet. */
union head {
    uint8_t u8[56];
    uint16_t u16[28];
    uint32_t u32[14];
};

#define IPV4_HEAD 28
#define IPV6_HEAD 48

struct parsed {
    struct wire_key key;
    uint32_t size;
    uint8_t protocol;
    bool whole; /* not a fragment */
};

static __always_inline bool is_ipv4(const union head *head)
{
    return head->u8[0] >> 4 == 4;
}

static __always_inline void read_addresses(const union head *head, struct wire_key *key)
{
    if (is_ipv4(head)) {
        key->source[2] = key->destination[2] = bpf_htonl(0xffff);
        key->source[3] = head->u32[3];
        key->destination[3] = head->u32[4];
    } else {
        __builtin_memcpy(key->source, &head->u32[2], 16);
        __builtin_memcpy(key->destination, &head->u32[6], 16);
    }
}

/* Fails unless the transport's header is in `head`. */
static __always_inline bool parse(const union head *head, struct parsed *out)
{
    uint32_t ports;

    if (head->u8[0] == 0x45) {
        if (head->u16[3] & bpf_htons(0x1fff))
            return false;
        out->whole = !(head->u16[3] & bpf_htons(0x2000));
        out->size = bpf_ntohs(head->u16[1]);
        out->protocol = head->u8[9];
        ports = head->u32[5];
    } else if (head->u8[0] >> 4 == 6) {
        out->whole = head->u8[6] != NEXT_FRAGMENT;
        if (!out->whole && (head->u16[21] & bpf_htons(0xfff8)))
            return false;
        out->size = 40 + bpf_ntohs(head->u16[2]);
        out->protocol = out->whole ? head->u8[6] : head->u8[40];
        ports = out->whole ? head->u32[10] : head->u32[12];
    } else {
        return false;
    }
    read_addresses(head, &out->key);
    __builtin_memcpy(&out->key.source_port, &ports, sizeof ports);
    return true;
}

static __always_inline bool load_from_ip(struct __sk_buff *skb, union head *head, uint32_t size)
{
    return bpf_skb_load_bytes_relative(skb, 0, head, size, BPF_HDR_START_NET) == 0;
}

static __always_inline bool load_head(struct __sk_buff *skb, union head *head)
{
    if (skb->protocol == bpf_htons(ETH_P_IP))
        return load_from_ip(skb, head, IPV4_HEAD) && is_ipv4(head);
    return skb->protocol == bpf_htons(ETH_P_IPV6) &&
           (load_from_ip(skb, head, sizeof *head) || load_from_ip(skb, head, IPV6_HEAD)) &&
           !is_ipv4(head);
}

static __always_inline int device_of(uint32_t ifindex)
{
    for (int device = 0; device < WIRE_DEVICES; device++)
        if (shared.devices[device].ifindex == ifindex)
            return device;
    return -1;
}

/* A dead program's port is free at once, but its connections wait for the keeper to restore them.
 */
static __always_inline struct wire_slot *slot_named(struct wire_name name, uint8_t protocol)
{
    struct wire_slot *slot = &shared.slots[name.slot % WIRE_SLOTS];
    bool ended = shared.detached || (protocol == IPPROTO_UDP && (shared.owner & WIRE_OWNER_DIED));

    if (slot->serial != name.serial || ended)
        slot = NULL;
    /* Older verifiers must see the pointer itself tested, and not the conditions again. */
    barrier_var(slot);
    return slot;
}

static __always_inline void uncount(struct wire_slot *slot)
{
    __sync_fetch_and_add(&slot->state, -(1LL << WIRE_TAKEN_SHIFT));
}

/* Returns whether the slot's epoll set is asleep: see bell_ring() in path/path.h. */
static __always_inline bool ring_set(uint16_t index)
{
    struct wire_set_bell *bell = &shared.set_bells[index % WIRE_SLOTS / 64];
    uint64_t bit = 1ULL << index % 64;

    /* Only an operation whose result is used orders what follows. */
    uint64_t before = __sync_fetch_and_or(&bell->ready, bit);
    barrier_var(before);
    return *(volatile uint64_t *)&bell->asleep & bit;
}

/* Counts a packet as taken if the tap is open, and returns the state that it found. The library
 * changes the state and then waits for all that was counted: see settle() in tap.c. */
static __always_inline uint64_t count(struct wire_slot *slot, uint16_t index)
{
    if (!(*(volatile uint64_t *)&slot->state & WIRE_OPEN))
        return 0;
    uint64_t state = __sync_fetch_and_add(&slot->state, 1LL << WIRE_TAKEN_SHIFT);
    if ((state & WIRE_OPEN) && !(slot->rings && ring_set(index)))
        return state;
    uncount(slot);
    return 0;
}

static __always_inline void wake(struct wire_slot *slot, uint64_t state)
{
    if (!(state & WIRE_ANY_BELL))
        return;
    state = __sync_fetch_and_and(&slot->state, ~(uint64_t)WIRE_ANY_BELL);
#define RING(n)               \
    if (state & WIRE_BELL(n)) \
    bpf_ringbuf_output(&bell##n, &state, sizeof state, BPF_RB_FORCE_WAKEUP)
    RING(0);
    RING(1);
    RING(2);
    RING(3);
    RING(4);
    RING(5);
    RING(6);
    RING(7);
}

/* Makes a record of `header`, `lead` bytes of `head` and the rest of header->size from `offset`. */
static __always_inline bool put_sized(struct __sk_buff *skb, const struct wire_record *header,
                                      const union head *head, const uint32_t lead, uint32_t offset,
                                      const uint32_t room)
{
    struct wire_record *record = bpf_ringbuf_reserve(&ring, sizeof *record + room, 0);
    uint64_t last = (uint64_t)header->size - lead - 1;

    if (!record)
        return false;
    *record = *header;
    if (lead)
        __builtin_memcpy(record + 1, head, lead);

    /* Older verifiers must see the very register tested, and cannot rule out zero. */
    barrier_var(last);
    if (last >= room - lead ||
        bpf_skb_load_bytes(skb, offset, (char *)(record + 1) + lead, last + 1))
        record->size = 0;
    bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
    return true;
}

/* A reservation's size must be a constant. Each of these makes a whole number of cache lines. */
static __always_inline bool put(struct __sk_buff *skb, const struct wire_record *header,
                                const union head *head, const uint32_t lead, uint32_t offset)
{
#define ROOM(total) ((total) - BPF_RINGBUF_HDR_SZ - sizeof(struct wire_record))
#define TRY(total)                   \
    if (header->size <= ROOM(total)) \
    return put_sized(skb, header, head, lead, offset, ROOM(total))
    TRY(128);
    TRY(256);
    TRY(640);
    TRY(1536);
    TRY(2112);
    TRY(4224);
    TRY(9280);
    TRY(16512);
    TRY(32896);
    return put_sized(skb, header, head, lead, offset, ROOM(65664));
}

static __always_inline struct wire_record record_for(struct wire_name name, struct wire_slot *slot,
                                                     int device, uint8_t kind, uint32_t size)
{
    return (struct wire_record){.name = name,
                                .kind = kind,
                                .device = device,
                                .size = size,
                                .passed = slot->passed,
                                .time = slot->stamps ? bpf_ktime_get_tai_ns() : 0};
}

static __always_inline bool finish(struct wire_slot *slot, uint64_t state, bool was_put)
{
    if (!was_put)
        uncount(slot);
    wake(slot, state);
    return was_put;
}

/* The flow of a packet that may be taken from the device, or NULL. */
static __always_inline struct wire_flow *admitted(struct parsed *packet, uint32_t ifindex)
{
    if (packet->protocol == IPPROTO_TCP)
        return packet->whole ? bpf_map_lookup_elem(&connections, &packet->key) : NULL;
    if (packet->protocol != IPPROTO_UDP)
        return NULL;

    packet->key.ifindex = ifindex;
    struct wire_flow *flow = bpf_map_lookup_elem(&senders, &packet->key);
    if (!flow)
        return NULL;
    uint32_t stamp = shared.generation + shared.slots[flow->name.slot % WIRE_SLOTS].epoch;
    if (packet->whole && flow->stamp == stamp && bpf_ktime_get_coarse_ns() < flow->expires)
        return flow;

    /* Nothing may overtake this one on its way through the kernel. */
    flow->expires = 0;
    flow->stamp = stamp;
    flow->seen = true;
    return NULL;
}

static __always_inline bool is_icmp_error(const struct parsed *packet)
{
    uint8_t type = bpf_ntohs(packet->key.source_port) >> 8;

    if (packet->protocol == IPPROTO_ICMP)
        return type == 3 || type == 5 || type == 11 || type == 12;
    return packet->protocol == NEXT_ICMPV6 && (type < 128 || type == 137);
}

static __always_inline bool quotes_udp(struct __sk_buff *skb, const union head *head)
{
    uint8_t protocol = 0;

    bpf_skb_load_bytes_relative(skb, is_ipv4(head) ? IPV4_HEAD + 9 : IPV6_HEAD + 6, &protocol, 1,
                                BPF_HDR_START_NET);
    return protocol == IPPROTO_UDP;
}

SEC("tc")
int on_ingress(struct __sk_buff *skb)
{
    uint32_t ifindex = skb->ifindex;
    struct parsed packet = {0};
    union head head = {0};

    if (skb->pkt_type != PACKET_HOST || skb->vlan_present)
        return TCX_NEXT;
    if (!load_head(skb, &head)) {
        /* Some drivers leave the headers in a page of their own. */
        if (bpf_skb_pull_data(skb, skb->len < 128 ? skb->len : 128) || !load_head(skb, &head))
            return TCX_NEXT;
    }
    if (!parse(&head, &packet))
        return TCX_NEXT;
    if (is_icmp_error(&packet))
        __sync_fetch_and_add(&shared.generation, quotes_udp(skb, &head) ? WIRE_MILD_STEP : 1);
    if (packet.protocol == IPPROTO_UDP && skb->gso_size)
        packet.whole = false;

    struct wire_flow *flow = admitted(&packet, ifindex);
    if (!flow)
        return TCX_NEXT;
    struct wire_name name = flow->name;
    struct wire_slot *slot = slot_named(name, packet.protocol);
    int device = device_of(ifindex);
    /* BIG TCP merges more than a record holds, so the kernel has to have the connection back. */
    if (slot && packet.protocol == IPPROTO_TCP && skb->len > ETH_HLEN + 0xffff &&
        slot->state & WIRE_OPEN) {
        __sync_fetch_and_add(&shared.generation, 1);
        return TCX_DROP;
    }
    if (!slot || device < 0 || packet.size < IPV4_HEAD || packet.size > skb->len)
        return TCX_NEXT;
    uint64_t state = count(slot, name.slot);
    if (!state)
        return TCX_NEXT;

    /* Only Ethernet pads. */
    uint32_t offset = shared.devices[device].ethernet ? ETH_HLEN : skb->len - packet.size;
    uint8_t kind = skb->gso_size ? WIRE_RECORD_MERGED : WIRE_RECORD_RAW;
    struct wire_record record = record_for(name, slot, device, kind, packet.size);

    /* With the ring full a datagram can wait in its socket, but a steered connection has none. */
    bool was_put = finish(slot, state, put(skb, &record, &head, 0, offset));
    return was_put || packet.protocol == IPPROTO_TCP ? TCX_DROP : TCX_NEXT;
}

SEC("xdp.frags")
int on_xdp(struct xdp_md *xdp)
{
    struct ethhdr link = {0};
    int device = device_of(xdp->ingress_ifindex);
    uint32_t queue = device * WIRE_QUEUES + xdp->rx_queue_index;
    struct parsed packet = {0};
    union head head = {0};

    if (device < 0 || xdp->rx_queue_index >= WIRE_QUEUES || !bpf_map_lookup_elem(&queues, &queue) ||
        bpf_xdp_load_bytes(xdp, 0, &link, sizeof link) || (link.h_dest[0] & 1))
        return XDP_PASS;
    uint16_t type = link.h_proto;
    if (type == bpf_htons(ETH_P_IP)) {
        if (bpf_xdp_load_bytes(xdp, ETH_HLEN, &head, IPV4_HEAD) || !is_ipv4(&head))
            return XDP_PASS;
    } else if (type != bpf_htons(ETH_P_IPV6) ||
               (bpf_xdp_load_bytes(xdp, ETH_HLEN, &head, sizeof head) &&
                bpf_xdp_load_bytes(xdp, ETH_HLEN, &head, IPV6_HEAD)) ||
               is_ipv4(&head)) {
        return XDP_PASS;
    }
    if (!parse(&head, &packet))
        return XDP_PASS;

    /* What does not fit goes on to the ring: by on_ingress for a connection, else by on_socket. */
    struct wire_backlog *backlog = &shared.backlogs[queue % (WIRE_DEVICES * WIRE_QUEUES)];
    if (bpf_xdp_get_buff_len(xdp) > WIRE_FRAME_ROOM ||
        backlog->given - backlog->returned >= WIRE_BACKLOG_MAX)
        packet.whole = false;

    struct wire_flow *flow = admitted(&packet, xdp->ingress_ifindex);
    if (!flow)
        return XDP_PASS;
    struct wire_label label = {.name = flow->name};
    struct wire_slot *slot = slot_named(label.name, packet.protocol);
    if (!slot || slot->stamps)
        return XDP_PASS;
    uint64_t state = count(slot, label.name.slot);
    if (!state)
        return XDP_PASS;

    backlog->given++;
    label.passed = slot->passed;
    label.ring_position = bpf_ringbuf_query(&ring, BPF_RB_PROD_POS);
    bpf_xdp_store_bytes(xdp, 0, &label, sizeof label);
    wake(slot, state);
    return bpf_redirect_map(&queues, queue, XDP_DROP);
}

/* The kernel has delivered a datagram of this flow. That speaks for the packets on the device only
 * if one with the same addresses was seen there, since NAT may have changed them. */
static __always_inline void admit(struct __sk_buff *skb, const union head *head,
                                  struct wire_name name)
{
    struct wire_key key = {.ifindex = skb->ingress_ifindex};

    read_addresses(head, &key);
    if (bpf_skb_load_bytes(skb, 0, &key.source_port, 4))
        return;
    struct wire_flow *flow = bpf_map_lookup_elem(&senders, &key);
    if (!flow || flow->name.slot != name.slot || flow->name.serial != name.serial) {
        struct wire_flow unseen;
        __builtin_memset(&unseen, 0, sizeof unseen);
        unseen.name = name;
        bpf_map_update_elem(&senders, &key, &unseen, BPF_ANY);
    } else if (flow->seen) {
        flow->seen = false;
        flow->expires = bpf_ktime_get_coarse_ns() + WIRE_TRUST_NS;
    }
}

static __always_inline bool is_for_group(const union head *head)
{
    return is_ipv4(head) ? head->u8[16] >= 224 : head->u8[24] == 0xff;
}

/* Here the data begins with the UDP header. */
static __always_inline bool divert(struct __sk_buff *skb, struct wire_name name,
                                   struct wire_slot *slot)
{
    uint32_t type = skb->pkt_type;
    int device = device_of(skb->ingress_ifindex);
    union head head = {0};

    if (device < 0 || (type != PACKET_HOST && type != PACKET_MULTICAST) || skb->gso_size ||
        !load_head(skb, &head))
        return false;
    if (!slot->heard)
        slot->heard = true;
    if (slot->sole && !shared.ipsec && type == PACKET_HOST && !is_for_group(&head))
        admit(skb, &head, name);
    uint64_t state = count(slot, name.slot);
    if (!state)
        return false;

    /* Options, extension headers and fragments have had their effect: write the plain header. */
    struct wire_record record = record_for(name, slot, device, WIRE_RECORD_DIVERTED, skb->len);
    if (is_ipv4(&head)) {
        record.size += 20;
        head.u8[0] = 0x45;
        head.u16[1] = bpf_htons(record.size);
        head.u16[3] = 0;
        return finish(slot, state, put(skb, &record, &head, 20, 0));
    }
    head.u16[2] = bpf_htons(record.size);
    head.u8[6] = IPPROTO_UDP;
    record.size += 40;
    return finish(slot, state, put(skb, &record, &head, 40, 0));
}

SEC("socket")
int on_socket(struct __sk_buff *skb)
{
    uint64_t cookie = bpf_get_socket_cookie(skb);
    struct wire_name *found = bpf_map_lookup_elem(&cookies, &cookie);
    if (!found)
        return FILTER_KEEP;
    struct wire_name name = *found;
    struct wire_slot *slot = slot_named(name, IPPROTO_UDP);
    if (!slot)
        return FILTER_KEEP;
    if (divert(skb, name, slot))
        return FILTER_DROP;
    __sync_fetch_and_add(&slot->passed, 1);
    if (slot->rings)
        ring_set(name.slot);
    return FILTER_KEEP;
}

/* Returns whether the packet has served its purpose. A frozen socket's probe has: its sequence
 * numbers are stale, and a firewall further on might answer them with a reset. */
static __always_inline bool learn(struct __sk_buff *skb, const union head *head, uint64_t cookie)
{
    struct wire_name *name = bpf_map_lookup_elem(&cookies, &cookie);
    int device = device_of(skb->ifindex);
    struct parsed packet = {0};

    if (!name || device < 0 || skb->vlan_present || !parse(head, &packet) || !packet.whole ||
        (packet.protocol == IPPROTO_TCP ? shared.ipsec : skb->gso_size != 0))
        return false;
    uint32_t link_size = skb->len - packet.size, room = WIRE_LINK_HEADER_MAX + 40 + 20;
    if (link_size > WIRE_LINK_HEADER_MAX)
        return false;
    struct wire_record record = {.name = *name,
                                 .kind = WIRE_RECORD_ROUTE,
                                 .device = device,
                                 .link_size = link_size,
                                 .size = skb->len < room ? skb->len : room,
                                 .generation = shared.generation};
    put_sized(skb, &record, head, 0, 0, ROOM(128));
    return packet.protocol == IPPROTO_TCP &&
           shared.slots[name->slot % WIRE_SLOTS].state & WIRE_OPEN;
}

SEC("tc")
int on_egress(struct __sk_buff *skb)
{
    uint64_t cookie = bpf_get_socket_cookie(skb);
    uint64_t *asked = &shared.learn[cookie % (sizeof shared.learn / sizeof *shared.learn)];
    bool learning = cookie && *asked == cookie;

    if (!learning && skb->priority != PRIORITY_CONTROL)
        return TCX_NEXT;
    union head head = {0};
    if (!load_head(skb, &head))
        return TCX_NEXT;

    /* A membership report: a group that we send to may have got a member on this host. */
    if (is_ipv4(&head) ? head.u8[9] == IPPROTO_IGMP : head.u8[6] == NEXT_HOP_BY_HOP)
        __sync_fetch_and_add(&shared.generation, WIRE_MILD_STEP);
    if (learning) {
        *asked = 0;
        if (learn(skb, &head, cookie))
            return TCX_DROP;
    }
    return TCX_NEXT;
}
