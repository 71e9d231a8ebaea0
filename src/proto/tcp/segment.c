#include "proto/tcp/segment.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>

#define SACK_BLOCK_SIZE 8
#define PADDED_OPTION(kind, size) (TCPOPT_NOP << 24 | TCPOPT_NOP << 16 | (kind) << 8 | (size))

static uint32_t get_word(const uint8_t *at)
{
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return ntohl(word);
}

static uint8_t *put_word(uint8_t *at, uint32_t value)
{
    uint32_t word = htonl(value);
    memcpy(at, &word, sizeof word);
    return at + sizeof word;
}

/* A malformed option ends the list and spares the segment, as in Linux. */
static void parse_options(const uint8_t *at, const uint8_t *end, struct segment *out)
{
    while (end - at >= 2 && at[0] != TCPOPT_EOL) {
        if (at[0] == TCPOPT_NOP) {
            at++;
            continue;
        }
        int size = at[1];
        if (size < 2 || size > end - at)
            return;
        if (at[0] == TCPOPT_TIMESTAMP && size == TCPOLEN_TIMESTAMP) {
            out->stamped = true;
            out->stamp = get_word(at + 2);
            out->echo = get_word(at + 6);
        } else if (at[0] == TCPOPT_SACK && size % SACK_BLOCK_SIZE == 2) {
            /* Forty bytes of options cannot hold more than TCP_SACKS_MAX blocks. */
            out->sack_count = (uint8_t)(size / SACK_BLOCK_SIZE);
            for (size_t i = 0; i < out->sack_count; i++) {
                out->sacks[i].start = get_word(at + 2 + i * SACK_BLOCK_SIZE);
                out->sacks[i].end = get_word(at + 6 + i * SACK_BLOCK_SIZE);
            }
        }
        at += size;
    }
}

bool segment_parse(const void *bytes, size_t size, struct segment *out)
{
    const uint8_t *at = bytes;

    if (size < TCP_HEADER_MIN)
        return false;
    uint32_t ports = get_word(at), control = get_word(at + 12);
    size_t header = (size_t)(control >> 28) * 4;
    if (header < TCP_HEADER_MIN || header > size)
        return false;
    out->source = (uint16_t)(ports >> 16);
    out->destination = (uint16_t)ports;
    out->seq = get_word(at + 4);
    out->ack = get_word(at + 8);
    out->flags = (uint8_t)(control >> 16);
    out->window = (uint16_t)control;
    out->sack_count = 0;
    out->stamped = false;
    out->payload = at + header;
    out->size = (uint32_t)(size - header);
    parse_options(at + TCP_HEADER_MIN, at + header, out);
    return true;
}

size_t segment_build(const struct segment *segment, uint8_t out[TCP_HEADER_MAX])
{
    uint8_t *at = out + TCP_HEADER_MIN;

    if (segment->stamped) {
        at = put_word(at, PADDED_OPTION(TCPOPT_TIMESTAMP, TCPOLEN_TIMESTAMP));
        at = put_word(put_word(at, segment->stamp), segment->echo);
    }
    if (segment->sack_count)
        at = put_word(at, PADDED_OPTION(TCPOPT_SACK, 2 + segment->sack_count * SACK_BLOCK_SIZE));
    for (unsigned i = 0; i < segment->sack_count; i++)
        at = put_word(put_word(at, segment->sacks[i].start), segment->sacks[i].end);

    uint32_t size = (uint32_t)(at - out);
    at = put_word(out, (uint32_t)segment->source << 16 | segment->destination);
    at = put_word(put_word(at, segment->seq), segment->ack);
    at = put_word(at, size / 4 << 28 | (uint32_t)segment->flags << 16 | segment->window);
    put_word(at, 0);
    return size;
}
