/* Sending a packet along a route. */
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/virtio_net.h>

#include "base/sys.h"
#include "path/wire/state.h"

/* Up to this, a copy costs less than handing the kernel a list of pieces. */
#define SMALL_PAYLOAD 1472

#define TCP_FLAGS_AT 13
#define TCP_FLAG_CWR 0x80

uint32_t wire_generation(void)
{
    return load_acquire(&wire.shared->generation);
}

bool wire_route_fresh(const struct wire_route *route)
{
    return clock_coarse() < route->expires && wire.shared && route->generation == wire_generation();
}

static bool is_segmented(const struct wire_packet *packet)
{
    return packet->segment_size && packet->payload_size > packet->segment_size;
}

/* Returns where the payload belongs. */
static uint8_t *put_headers(uint8_t *frame, struct wire_route *route,
                            const struct wire_packet *packet)
{
    uint16_t id = route->next_id;

    route->next_id += 1 + (is_segmented(packet) ? packet->payload_size / packet->segment_size : 0);
    copy_bytes(frame, route->headers, route->size);
    copy_bytes(frame + route->size, packet->header, packet->header_size);
    packet_seal(frame + route->link_size, packet->header_size + packet->payload_size, id);
    return frame + route->size + packet->header_size;
}

static void put_payload(uint8_t *at, const struct wire_packet *packet)
{
    iov_gather(&(struct iov_cursor){packet->payload, 0}, at, packet->payload_size);
}

static int send_by_queue(struct queue *queue, struct wire_route *route,
                         const struct wire_packet *packet)
{
    size_t size = packet->header_size + packet->payload_size;

    lock_take(&queue->send_lock);
    uint8_t *frame = queue_room(queue);
    if (frame) {
        put_payload(put_headers(frame, route, packet), packet);
        packet_finish(frame + route->link_size, size);
        queue_send(queue, route->size + size);
    }
    lock_release(&queue->send_lock);
    return frame ? 0 : -ENOBUFS;
}

static struct virtio_net_hdr offloads_for(const struct wire_route *route,
                                          const struct wire_packet *packet, bool ipv4)
{
    struct virtio_net_hdr offloads = {
        .flags = VIRTIO_NET_HDR_F_NEEDS_CSUM,
        .csum_start = route->size,
        .csum_offset = (uint16_t)packet_checksum_offset(route->headers + route->link_size),
    };

    if (is_segmented(packet)) {
        offloads.hdr_len = (uint16_t)(route->size + packet->header_size);
        offloads.gso_size = packet->segment_size;
        offloads.gso_type = ipv4 ? VIRTIO_NET_HDR_GSO_TCPV4 : VIRTIO_NET_HDR_GSO_TCPV6;
        if (((const uint8_t *)packet->header)[TCP_FLAGS_AT] & TCP_FLAG_CWR)
            offloads.gso_type |= VIRTIO_NET_HDR_GSO_ECN;
    }
    return offloads;
}

static int send_by_socket(struct wire_route *route, const struct wire_packet *packet)
{
    bool ipv4 = route->size - route->link_size == IPV4_HEADER_SIZE;
    struct sockaddr_ll to = {.sll_family = AF_PACKET,
                             .sll_protocol = htons(ipv4 ? ETH_P_IP : ETH_P_IPV6),
                             .sll_ifindex = route->ifindex};
    struct {
        struct virtio_net_hdr offloads;
        uint8_t frame[sizeof route->headers + TCP_HEADER_MAX + SMALL_PAYLOAD];
    } out;
    int fd = hidden_fd(packet->header_size == UDP_HEADER_SIZE ? &wire.datagram_socket
                                                              : &wire.stream_socket);
    bool bound = route->device == 0 && wire.shared->devices[0].ethernet;
    long sent;

    out.offloads = offloads_for(route, packet, ipv4);
    uint8_t *payload = put_headers(out.frame, route, packet);
    size_t head_size = (size_t)(payload - (uint8_t *)&out);
    if (packet->payload_size <= SMALL_PAYLOAD) {
        put_payload(payload, packet);
        sent = sys(sendto, fd, &out, head_size + packet->payload_size, MSG_DONTWAIT,
                   bound ? NULL : &to, sizeof to);
    } else {
        struct iovec pieces[1 + WIRE_PIECES_MAX] = {{&out, head_size}};
        struct msghdr message = {.msg_name = &to,
                                 .msg_namelen = sizeof to,
                                 .msg_iov = pieces,
                                 .msg_iovlen = 1 + packet->pieces};
        memcpy(pieces + 1, packet->payload, packet->pieces * sizeof *pieces);
        sent = sys(sendmsg, fd, &message, MSG_DONTWAIT);
    }
    return sent < 0 ? (int)sent : 0;
}

int wire_send(struct wire_route *route, const struct wire_packet *packet)
{
    struct queue *queue = wire.senders[route->device];

    if (unlikely(!wire.shared))
        return -ENETDOWN;
    if (queue && !is_segmented(packet) &&
        route->size + packet->header_size + packet->payload_size <= WIRE_FRAME_ROOM)
        return send_by_queue(queue, route, packet);
    return send_by_socket(route, packet);
}
