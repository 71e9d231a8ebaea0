/* A TCP header and its options, in host order. */
#pragma once

#include "proto/packet.h"

#define TCP_SACKS_MAX 4

enum segment_flag {
    SEGMENT_FIN = 0x01,
    SEGMENT_SYN = 0x02,
    SEGMENT_RST = 0x04,
    SEGMENT_PSH = 0x08,
    SEGMENT_ACK = 0x10,
    SEGMENT_URG = 0x20,
};

struct segment {
    uint16_t source, destination;
    uint32_t seq, ack;
    uint16_t window;
    uint8_t flags;
    uint8_t sack_count;
    bool stamped;
    uint32_t stamp, echo;
    struct {
        uint32_t start, end;
    } sacks[TCP_SACKS_MAX];
    const uint8_t *payload;
    uint32_t size;
};

/* Reads untrusted bytes. Returns false if they hold no whole header. */
bool segment_parse(const void *bytes, size_t size, struct segment *out);

/* Writes the header, with a zero checksum, and returns its size. A stamp leaves room for one SACK
 * block fewer. */
size_t segment_build(const struct segment *segment, uint8_t out[TCP_HEADER_MAX]);
