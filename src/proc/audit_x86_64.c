#include <string.h>

#include "proc/audit_code.h"

enum {
    RAX,
    RCX,
    RDX,
    R11 = 11
};
#define RESULTS (1u << RAX | 1u << RDX)

/* What follows each opcode:
 *   .  nothing        m  ModRM             B Z  ModRM, then b or z     j J  distance of 1, 4 bytes
 *   b  1 byte         w  2 bytes           e    3 bytes                a    an address
 *   z  2 or 4 bytes   v  2, 4 or 8 bytes   g    ModRM, and for TEST b or z
 *   p  a prefix       V  VEX or EVEX       2 3 4  another opcode map   x    junk */
static const char one_byte_forms[] = "mmmmbzxxmmmmbzx2mmmmbzxxmmmmbzxx"
                                     "mmmmbzpxmmmmbzpxmmmmbzpxmmmmbzpx"
                                     "pppppppppppppppp................"
                                     "xxVmppppzZbBxxxxjjjjjjjjjjjjjjjj"
                                     "BZxBmmmmmmmmmmmm..........x....."
                                     "aaaa....bz......bbbbbbbbvvvvvvvv"
                                     "BBw.VVBZe.xx.bxxmmmmxxx.mmmmmmmm"
                                     "jjjjxxxxJJxjxxxxpxpp..gg..xx..mm";
static const char two_byte_forms[] = "mmmmx.xxxxx.xm.Bmmmmmmmmmmmmmmmm"
                                     "xxxxxxxxmmmmmmmmx.x..xxx3x4xxxxx"
                                     "mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm"
                                     "mmmmmmmmmmmmmmmmBBBBmmm.mmxxmmmm"
                                     "JJJJJJJJJJJJJJJJmmmmmmmmmmmmmmmm"
                                     "...mBmmm..xmBmmmmmmmmmmmmmBmmmmm"
                                     "mmBmBBBm........mmmmmmmmmmmmmmmm"
                                     "mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm";

/* The registers that each opcode writes:
 *   -  none     r m  ModRM's reg, or its r/m    b  both    o  the opcode's own
 *   a  rax      x    rax, rdx and r/m           c  a call's results   *  any */
static const char one_byte_writes[] = "mmrraa**mmrraa**mmrraa**mmrraa**"
                                      "mmrraa**mmrraa**mmrraa**------**"
                                      "****************--------oooooooo"
                                      "***r****-r-r****----------------"
                                      "mm*m--bbmmrr*r**-*******ax******"
                                      "********--******oooooooooooooooo"
                                      "mm--**mm********mmmm************"
                                      "********c-*-**********xx******mm";
static const char two_byte_writes[] = "****************---------*****--"
                                      "********--**********************"
                                      "rrrrrrrrrrrrrrrr*******-********"
                                      "--**********---****************-"
                                      "----------------mmmmmmmmmmmmmmmm"
                                      "***-***********rxx****rr**m*rrrr"
                                      "bb********************-*********"
                                      "***************-****************";

struct parts {
    const uint8_t *at; /* the first byte not yet decoded */
    uint8_t rex, opcode, modrm;
    bool short_operand, short_address;
    int map; /* 0 or 1 for the tables above, -1 for the rest */
};

static bool is_wide(const struct parts *parts)
{
    return parts->rex & 8;
}

static char read_vector_opcode(struct parts *parts)
{
    uint8_t lead = parts->opcode, first = *parts->at;
    int map = lead == 0xc5 ? 1 : first & (lead == 0x62 ? 7 : 31);

    parts->at += lead == 0xc5 ? 1 : lead == 0x62 ? 3 : 2;
    parts->opcode = *parts->at++;
    parts->map = -1;
    if (lead == 0x8f)
        return map == 8 ? 'B' : map == 9 ? 'm' : map == 10 ? 'Z' : 'x';
    if (map == 1)
        return parts->opcode == 0x77 ? '.' : two_byte_forms[parts->opcode] == 'B' ? 'B' : 'm';
    return map == 3 ? 'B' : map == 2 || map == 5 || map == 6 ? 'm' : 'x';
}

static char read_opcode(struct parts *parts)
{
    for (int count = 0; one_byte_forms[*parts->at] == 'p' && count < 14; count++) {
        uint8_t prefix = *parts->at++;
        parts->rex = prefix >> 4 == 4 ? prefix : 0;
        parts->short_operand |= prefix == 0x66;
        parts->short_address |= prefix == 0x67;
    }
    parts->opcode = *parts->at++;
    char form = one_byte_forms[parts->opcode];
    if (form == 'V' || (parts->opcode == 0x8f && (*parts->at & 31) >= 8))
        return read_vector_opcode(parts);
    if (form != '2')
        return form == 'p' ? 'x' : form;

    parts->opcode = *parts->at++;
    parts->map = 1;
    form = two_byte_forms[parts->opcode];
    if (form != '3' && form != '4')
        return form;
    parts->opcode = *parts->at++;
    parts->map = -1;
    return form == '3' ? 'm' : 'B';
}

static void read_modrm(struct parts *parts)
{
    parts->modrm = *parts->at++;
    int mode = parts->modrm >> 6, base = parts->modrm & 7;

    if (mode != 3 && base == 4)
        base = *parts->at++ & 7;
    parts->at += mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0;
}

static int immediate_size(const struct parts *parts, char form)
{
    int operand = parts->short_operand && !is_wide(parts) ? 2 : 4;

    switch (form) {
    case 'b':
    case 'B':
    case 'j':
        return 1;
    case 'w':
        return 2;
    case 'e':
        return 3;
    case 'J':
        return 4;
    case 'z':
    case 'Z':
        return operand;
    case 'v':
        return is_wide(parts) ? 8 : operand;
    case 'a':
        return parts->short_address ? 4 : 8;
    case 'g':
        return parts->modrm & 0x30 ? 0 : parts->opcode & 1 ? operand : 1;
    default:
        return 0;
    }
}

static int reg_of(const struct parts *parts)
{
    return (parts->modrm >> 3 & 7) | (parts->rex & 4) << 1;
}

static int rm_of(const struct parts *parts)
{
    return parts->modrm >> 6 == 3 ? (parts->modrm & 7) | (parts->rex & 1) << 3 : NO_REGISTER;
}

static int own_register_of(const struct parts *parts)
{
    return (parts->opcode & 7) | (parts->rex & 1) << 3;
}

/* Without REX, a byte operation's registers 4 to 7 are parts of 0 to 3. */
static uint32_t bit_of(const struct parts *parts, int number)
{
    bool bytes = parts->map == 1 || !(parts->opcode & 1) || (parts->opcode & 0xf8) == 0xb0;

    if (number == NO_REGISTER)
        return 0;
    return 1u << number | (bytes && !parts->rex ? 1u << (number & 3) : 0);
}

static uint32_t registers_written(const struct parts *parts)
{
    uint32_t reg = bit_of(parts, reg_of(parts)), rm = bit_of(parts, rm_of(parts));

    if (parts->map < 0)
        return ~0u;
    switch ((parts->map ? two_byte_writes : one_byte_writes)[parts->opcode]) {
    case '-':
        return parts->map == 0 && parts->opcode == 0x90 && (parts->rex & 1) ? ~0u : 0;
    case 'r':
        return reg;
    case 'm':
        return rm;
    case 'b':
        return reg | rm;
    case 'o':
        return bit_of(parts, own_register_of(parts));
    case 'a':
        return 1u << RAX;
    case 'x':
        return 1u << RAX | 1u << RDX | rm;
    case 'c':
        return RESULTS;
    default:
        return ~0u;
    }
}

static void describe_move(const struct parts *parts, struct instruction *out)
{
    uint8_t opcode = parts->opcode;

    if ((opcode & 0xf8) == 0xb8) {
        out->set = own_register_of(parts);
    } else if (opcode == 0xc7) {
        out->set = rm_of(parts);
    } else if (opcode == 0x89) {
        out->set = rm_of(parts);
        out->source = reg_of(parts);
    } else if (opcode == 0x8b && rm_of(parts) != NO_REGISTER) {
        out->set = reg_of(parts);
        out->source = rm_of(parts);
    } else if ((opcode == 0x31 || opcode == 0x33) && rm_of(parts) == reg_of(parts)) {
        out->set = reg_of(parts);
    }
}

static void describe_one_byte(const struct parts *parts, struct instruction *out)
{
    int operation = parts->modrm >> 3 & 7;

    if (!parts->short_operand)
        describe_move(parts, out);
    switch (parts->opcode) {
    case 0x00:
        out->step = parts->modrm ? STEP_NEXT : STEP_JUNK;
        break;
    case 0x90:
        out->step = out->changes ? STEP_NEXT : STEP_PADDING;
        break;
    case 0xc2:
    case 0xc3:
    case 0xcc:
    case 0xf4:
        out->step = STEP_STOP;
        break;
    case 0xcd:
        out->step = (uint8_t)out->value == 0x80 ? STEP_FOREIGN_CALL : STEP_JUNK;
        break;
    case 0xe8:
        out->step = STEP_NEXT;
        break;
    case 0xe9:
    case 0xeb:
        out->step = STEP_JUMP;
        break;
    case 0xff:
        if (operation == 2)
            out->changes = RESULTS;
        else if (operation == 4) /* by a fixed pointer, it is a tail call */
            out->step = parts->modrm == 0x25 ? STEP_STOP : STEP_INDIRECT;
        else if (operation > 2 && operation != 6)
            out->step = STEP_JUNK;
        break;
    default:
        break;
    }
}

static void describe_two_byte(const struct parts *parts, struct instruction *out)
{
    if (parts->opcode == 0x05) {
        out->step = STEP_SYSTEM_CALL;
        out->changes = 1u << RAX | 1u << RCX | 1u << R11;
    } else if (parts->opcode == 0x0b) {
        out->step = STEP_STOP;
    } else if (parts->opcode == 0x1f) {
        out->step = STEP_PADDING;
    }
}

static struct instruction decode(const uint8_t *code)
{
    struct parts parts = {.at = code};
    struct instruction out = {.size = 1, .step = STEP_JUNK, NO_REGISTER, NO_REGISTER, ~0u, 0};
    char form = read_opcode(&parts);

    if (form == 'x')
        return out;
    if (form == 'm' || form == 'B' || form == 'Z' || form == 'g')
        read_modrm(&parts);
    int size = immediate_size(&parts, form);
    if (size == 1)
        out.value = *parts.at - (*parts.at & 0x80 ? 256 : 0);
    else if (size >= 4)
        memcpy(&out.value, parts.at, sizeof out.value);

    out.size = parts.at + size - code;
    out.step = form == 'j' || form == 'J' ? STEP_BRANCH : STEP_NEXT;
    if (out.step == STEP_BRANCH)
        out.value = (int32_t)((uint32_t)out.value + out.size);
    out.changes = registers_written(&parts);
    if (parts.map == 0)
        describe_one_byte(&parts, &out);
    else if (parts.map == 1)
        describe_two_byte(&parts, &out);
    return out;
}

/* Looks for `syscall` and `int 0x80`, 16 places at a time. */
static const uint8_t *find(const uint8_t *code, const uint8_t *end)
{
    for (; code < end; code += 16) {
        uint8_t __attribute__((vector_size(16))) first, second;
        uint64_t halves[2];

        memcpy(&first, code, sizeof first);
        memcpy(&second, code + 1, sizeof second);
        auto hits = ((first == 0x0f) & (second == 0x05)) | ((first == 0xcd) & (second == 0x80));
        memcpy(halves, &hits, sizeof halves);
        if (halves[0] | halves[1]) {
            code += halves[0] ? __builtin_ctzll(halves[0]) / 8 : 8 + __builtin_ctzll(halves[1]) / 8;
            return code < end ? code : NULL;
        }
    }
    return NULL;
}

const struct machine machine_x86_64 = {decode, find, RAX};
