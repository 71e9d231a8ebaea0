#include <string.h>

#include "proc/audit_code.h"

#define NUMBER_REGISTER 8
#define RESULTS 0x40000003u /* and the link register */

static uint32_t word_at(const uint8_t *code)
{
    uint32_t word;
    memcpy(&word, code, sizeof word);
    return word;
}

/* The kernel ignores the instruction's operand. */
static bool is_system_call(uint32_t word)
{
    return (word & 0xffe0001f) == 0xd4000001;
}

static int32_t distance(uint32_t word, int first_bit, int bits)
{
    return ((int32_t)(word << (32 - first_bit - bits)) >> (32 - bits)) * 4;
}

static uint32_t registers_written(uint32_t word)
{
    uint32_t first = 1u << (word & 31), base = 1u << (word >> 5 & 31);

    if ((word & 0x3a000000) == 0x28000000) /* a pair's load or store */
        return first | base | 1u << (word >> 10 & 31);
    if ((word & 0x3b000000) == 0x39000000) /* one at a plain offset */
        return first;
    if ((word & 0x0a000000) == 0x08000000) /* any other, exclusives and atomic pairs too */
        return first * 3 | base | 1u << (word >> 10 & 31) | 3u << (word >> 16 & 31);
    return first;
}

static struct instruction decode(const uint8_t *code)
{
    uint32_t word = word_at(code);
    struct instruction out = {4, STEP_NEXT, NO_REGISTER, NO_REGISTER, 0, 0};

    if (is_system_call(word)) {
        out.step = STEP_SYSTEM_CALL;
        out.changes = 1;
    } else if (word == 0xd503201f) {
        out.step = STEP_PADDING;
    } else if ((word & 0xfc000000) == 0x14000000) { /* b */
        out.step = STEP_JUMP;
        out.value = distance(word, 0, 26);
    } else if ((word & 0xff000000) == 0x54000000 || (word & 0x7e000000) == 0x34000000) {
        out.step = STEP_BRANCH; /* b.cond, cbz */
        out.value = distance(word, 5, 19);
    } else if ((word & 0x7e000000) == 0x36000000) { /* tbz */
        out.step = STEP_BRANCH;
        out.value = distance(word, 5, 14);
    } else if ((word & 0xfc000000) == 0x94000000 || (word & 0xfee00000) == 0xd6200000) {
        out.changes = RESULTS; /* bl, blr */
    } else if ((word & 0xfe000000) == 0xd6000000) {
        out.step = word & 0x00400000 ? STEP_STOP : STEP_INDIRECT; /* ret, br */
    } else {
        out.changes = registers_written(word);
        if ((word & 0x7fe00000) == 0x52800000) { /* movz */
            out.set = word & 31;
            out.value = (int32_t)(word >> 5 & 0xffff);
        } else if ((word & 0x7fe0ffe0) == 0x2a0003e0 && (word >> 16 & 31) != 31) { /* mov */
            out.set = word & 31;
            out.source = word >> 16 & 31;
        }
    }
    return out;
}

static const uint8_t *find(const uint8_t *code, const uint8_t *end)
{
    for (code += -(uintptr_t)code & 3; code < end; code += 4)
        if (is_system_call(word_at(code)))
            return code;
    return NULL;
}

const struct machine machine_aarch64 = {decode, find, NUMBER_REGISTER};
