/* IP packets that carry UDP or TCP: a parser for untrusted bytes, and the last touches to headers
 * that are about to be sent. Link headers are not here, since the wire path replays the kernel's.
 */
#pragma once

#include "base/address.h"

#define IPV4_HEADER_SIZE 20
#define IPV6_HEADER_SIZE 40
#define UDP_HEADER_SIZE 8
#define TCP_HEADER_MIN 20
#define TCP_HEADER_MAX 60

struct packet {
    struct address source, destination;
    uint8_t protocol; /* IPPROTO_UDP or IPPROTO_TCP */
    const uint8_t *ip;
    const uint8_t *transport; /* the UDP or TCP header with its options, and then the payload */
    uint32_t header_size, payload_size;
};

/* Returns false unless `ip` begins with one whole packet, with no IP options, extension headers or
 * fragmentation. What follows the packet is padding. Checksums are not looked at. */
bool packet_parse(const void *ip, size_t size, struct packet *packet);

/* Whether the checksums hold. A sender behind a virtual device leaves the transport's `unfinished`,
 * as the sum of the pseudo-header alone. */
bool packet_verify(const struct packet *packet, bool unfinished);

static inline size_t packet_ip_size(const uint8_t *ip)
{
    return ip[0] >> 4 == 4 ? IPV4_HEADER_SIZE : IPV6_HEADER_SIZE;
}

static inline uint8_t packet_protocol(const uint8_t *ip)
{
    return ip[0] >> 4 == 4 ? ip[9] : ip[6];
}

/* Where the checksum lies in the transport's header. */
static inline size_t packet_checksum_offset(const uint8_t *ip)
{
    return packet_protocol(ip) == IPPROTO_UDP ? 6 : 16;
}

/* Writes a plain IP header, still to be sealed, over zeroes, and returns its size. */
size_t packet_start(uint8_t *ip, uint8_t protocol, const struct address *source,
                    const struct address *destination);

/* Given an IP header and a transport header after it, writes their lengths, IPv4's `id` and
 * checksum, and the unfinished checksum that a device completes. `size` leaves out the IP header.
 */
void packet_seal(uint8_t *ip, size_t size, uint16_t id);

/* Completes the checksum of a sealed packet that lies in one piece. */
void packet_finish(uint8_t *ip, size_t size);
