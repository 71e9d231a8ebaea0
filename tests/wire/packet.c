/* The packet parser and the checksums, against a byte-by-byte reference and damaged packets. */
#include "proto/packet.h"
#include "support/test.h"

#define ROUNDS 200000

static unsigned below(unsigned limit)
{
    return (unsigned)random() % limit;
}

static uint32_t reference_add(uint32_t sum, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        sum += i % 2 ? bytes[i] : bytes[i] << 8;
    while (sum > 0xffff)
        sum = (sum & 0xffff) + (sum >> 16);
    return sum;
}

static bool reference_holds(const struct packet *packet)
{
    bool ipv4 = address_is_ipv4(&packet->source);
    uint32_t size = packet->header_size + packet->payload_size;
    uint32_t pseudo =
        reference_add(packet->protocol + size, packet->ip + (ipv4 ? 12 : 8), ipv4 ? 8 : 32);

    if (ipv4 && reference_add(0, packet->ip, IPV4_HEADER_SIZE) != 0xffff)
        return false;
    if (packet->protocol == IPPROTO_UDP && !packet->transport[6] && !packet->transport[7])
        return ipv4;
    return reference_add(pseudo, packet->transport, size) == 0xffff;
}

/* Makes a sealed packet, and returns its size. */
static size_t make(uint8_t *ip, struct packet *meant)
{
    bool ipv4 = below(2), udp = below(2);

    *meant = (struct packet){.protocol = udp ? IPPROTO_UDP : IPPROTO_TCP,
                             .header_size = udp ? UDP_HEADER_SIZE : TCP_HEADER_MIN + 4 * below(11),
                             .payload_size = below(2) ? below(4) : below(200)};
    for (struct address *end = &meant->source; end;
         end = end == &meant->source ? &meant->destination : NULL) {
        for (int word = ipv4 ? 3 : 0; word < 4; word++)
            end->ip.s6_addr32[word] = (uint32_t)random() | 1;
        if (ipv4)
            end->ip.s6_addr16[5] = 0xffff;
        end->port = (uint16_t)random();
    }
    memset(ip, 0, IPV6_HEADER_SIZE);
    size_t ip_size = packet_start(ip, meant->protocol, &meant->source, &meant->destination);
    size_t size = meant->header_size + meant->payload_size;
    uint16_t ports[] = {htons(meant->source.port), htons(meant->destination.port)};
    for (size_t i = 0; i < size; i++)
        ip[ip_size + i] = (uint8_t)random();
    memcpy(ip + ip_size, ports, sizeof ports);
    if (!udp)
        ip[ip_size + 12] = (uint8_t)(meant->header_size << 2);
    packet_seal(ip, size, (uint16_t)random());
    return ip_size + size;
}

TEST(reads_what_was_written)
{
    uint8_t ip[512];
    struct packet meant, packet;

    srandom(1);
    for (int round = 0; round < ROUNDS / 10; round++) {
        size_t size = make(ip, &meant);
        CHECK(!packet_parse(ip, size - 1, &packet));
        CHECK(packet_parse(ip, size + below(20), &packet));
        CHECK_EQ(address_compare(&packet.source, &meant.source), 0);
        CHECK_EQ(address_compare(&packet.destination, &meant.destination), 0);
        CHECK_EQ(packet.header_size, meant.header_size);
        CHECK_EQ(packet.payload_size, meant.payload_size);
        CHECK(packet_verify(&packet, true));
        CHECK_EQ(packet_verify(&packet, false), reference_holds(&packet));
        packet_finish(ip, packet.header_size + packet.payload_size);
        CHECK(reference_holds(&packet));
        CHECK(packet_verify(&packet, false));
    }
}

TEST(survives_damage)
{
    uint8_t ip[512];
    struct packet packet;
    unsigned parsed = 0;

    srandom(2);
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = make(ip, &packet);
        packet_finish(ip, packet.header_size + packet.payload_size);
        for (unsigned hits = below(4); hits; hits--)
            ip[below(below(2) ? 64 : size)] = (uint8_t)(below(2) ? random() : below(3) * 0x7f);
        if (below(4) == 0)
            size = 1 + below(size);

        /* A block of the exact size, so that the sanitizer sees any read past it. */
        uint8_t *exact = memcpy(malloc(size), ip, size);
        if (packet_parse(exact, size, &packet)) {
            parsed++;
            CHECK_LE(packet.transport - exact + packet.header_size + packet.payload_size, size);
            CHECK_EQ(packet_verify(&packet, false), reference_holds(&packet));
        }
        free(exact);
    }
    CHECK_GE(parsed, ROUNDS / 4);
}
