#include "proto/packet.h"

#include <netinet/ip.h>

#include "proto/checksum.h"

static uint16_t get16(const uint8_t *at)
{
    return (uint16_t)(at[0] << 8 | at[1]);
}

static void put16(uint8_t *at, size_t value)
{
    at[0] = (uint8_t)(value >> 8);
    at[1] = (uint8_t)value;
}

static void put_sum(uint8_t *at, uint16_t sum)
{
    memcpy(at, &sum, sizeof sum);
}

/* Both return the size of the whole packet, or 0. */
static size_t parse_ipv4(const uint8_t *ip, struct packet *packet)
{
    if (ip[0] != 0x45 || (get16(ip + 6) & 0x3fff))
        return 0;
    packet->source = address_from_ip(ip + 12, false, 0);
    packet->destination = address_from_ip(ip + 16, false, 0);
    return get16(ip + 2);
}

static size_t parse_ipv6(const uint8_t *ip, struct packet *packet)
{
    memcpy(&packet->source.ip, ip + 8, 16);
    memcpy(&packet->destination.ip, ip + 24, 16);
    if (ip[0] >> 4 != 6 || address_is_ipv4(&packet->source) ||
        address_is_ipv4(&packet->destination))
        return 0;
    return IPV6_HEADER_SIZE + (size_t)get16(ip + 4);
}

bool packet_parse(const void *bytes, size_t size, struct packet *packet)
{
    const uint8_t *ip = bytes;

    if (size == 0 || size < packet_ip_size(ip))
        return false;
    size_t ip_size = packet_ip_size(ip);
    const uint8_t *transport = ip + ip_size;
    *packet = (struct packet){.protocol = packet_protocol(ip), .ip = ip, .transport = transport};

    size_t total = ip_size == IPV4_HEADER_SIZE ? parse_ipv4(ip, packet) : parse_ipv6(ip, packet);
    if (total > size || total < ip_size + UDP_HEADER_SIZE)
        return false;
    size_t rest = total - ip_size;

    if (packet->protocol == IPPROTO_UDP) {
        size_t length = get16(transport + 4);
        if (length < UDP_HEADER_SIZE || length > rest)
            return false;
        rest = length;
        packet->header_size = UDP_HEADER_SIZE;
    } else if (packet->protocol == IPPROTO_TCP && rest >= TCP_HEADER_MIN) {
        packet->header_size = (transport[12] >> 4) * 4U;
        if (packet->header_size < TCP_HEADER_MIN || packet->header_size > rest)
            return false;
    } else {
        return false;
    }
    packet->payload_size = (uint32_t)(rest - packet->header_size);
    packet->source.port = get16(transport);
    packet->destination.port = get16(transport + 2);
    return true;
}

static uint16_t pseudo_header_sum(const uint8_t *ip, size_t size)
{
    uint64_t sum = (uint64_t)htons(packet_protocol(ip)) + htonl((uint32_t)size);
    return checksum_fold(packet_ip_size(ip) == IPV4_HEADER_SIZE ? checksum_add(sum, ip + 12, 8)
                                                                : checksum_add(sum, ip + 8, 32));
}

bool packet_verify(const struct packet *packet, bool unfinished)
{
    const uint8_t *ip = packet->ip;
    bool ipv4 = packet_ip_size(ip) == IPV4_HEADER_SIZE;
    size_t size = packet->header_size + packet->payload_size;
    uint16_t field, pseudo = pseudo_header_sum(ip, size);

    if (ipv4 && checksum_fold(checksum_add(0, ip, IPV4_HEADER_SIZE)) != 0xffff)
        return false;
    memcpy(&field, packet->transport + packet_checksum_offset(ip), sizeof field);
    if (field == 0 && packet->protocol == IPPROTO_UDP)
        return ipv4; /* the sender made none, which only IPv4 allows */
    return (unfinished && field == pseudo) ||
           checksum_fold(checksum_add(pseudo, packet->transport, size)) == 0xffff;
}

size_t packet_start(uint8_t *ip, uint8_t protocol, const struct address *source,
                    const struct address *destination)
{
    if (address_is_ipv4(source)) {
        ip[0] = 0x45;
        ip[8] = IPDEFTTL;
        ip[9] = protocol;
        memcpy(ip + 12, &source->ip.s6_addr[12], 4);
        memcpy(ip + 16, &destination->ip.s6_addr[12], 4);
    } else {
        ip[0] = 0x60;
        ip[6] = protocol;
        ip[7] = IPDEFTTL;
        memcpy(ip + 8, &source->ip, 16);
        memcpy(ip + 24, &destination->ip, 16);
    }
    return packet_ip_size(ip);
}

void packet_seal(uint8_t *ip, size_t size, uint16_t id)
{
    uint8_t *transport = ip + packet_ip_size(ip);

    if (packet_ip_size(ip) == IPV4_HEADER_SIZE) {
        put16(ip + 2, IPV4_HEADER_SIZE + size);
        put16(ip + 4, id);
        put_sum(ip + 10, 0);
        put_sum(ip + 10, (uint16_t)~checksum_fold(checksum_add(0, ip, IPV4_HEADER_SIZE)));
    } else {
        put16(ip + 4, size);
    }
    if (packet_protocol(ip) == IPPROTO_UDP)
        put16(transport + 4, size);
    put_sum(transport + packet_checksum_offset(ip), pseudo_header_sum(ip, size));
}

void packet_finish(uint8_t *ip, size_t size)
{
    uint8_t *transport = ip + packet_ip_size(ip);
    uint16_t sum = (uint16_t)~checksum_fold(checksum_add(0, transport, size));

    /* To UDP, zero would mean that there is no checksum. */
    put_sum(transport + packet_checksum_offset(ip), sum ? sum : 0xffff);
}
