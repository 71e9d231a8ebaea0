/* The audit's decoders against a real disassembler, and its tracing on known code. */
#include "proc/audit_code.h"
#include "support/test.h"

#include <capstone/capstone.h>
#include <dlfcn.h>
#include <link.h>

#if defined(__x86_64__)
static int register_number(csh capstone, unsigned id)
{
    static const char *const stems[] = {"a", "c", "d", "b", "sp", "bp", "si", "di"};
    static const char *const forms[] = {"r%sx", "e%sx", "%sx", "%sl", "%sh", "r%s", "e%s", "%s"};
    const char *name = cs_reg_name(capstone, id);
    char form[8];

    if (name[0] == 'r' && name[1] >= '1' && name[1] <= '9')
        return (int)strtol(name + 1, NULL, 10);
    for (size_t i = 0; i < COUNT_OF(stems) * COUNT_OF(forms); i++) {
        snprintf(form, sizeof form, forms[i % COUNT_OF(forms)], stems[i / COUNT_OF(forms)]);
        if (!strcmp(form, name))
            return (int)(i / COUNT_OF(forms));
    }
    return -1;
}

static void compare(csh capstone, const cs_insn *theirs, const uint8_t *code)
{
    struct instruction ours = machine_x86_64.decode(code);
    cs_regs read, written;
    uint8_t reads, writes;

    if (ours.step == STEP_JUNK)
        return;
    if (ours.size != theirs->size)
        FAIL("%s %s has %d bytes, not %d", theirs->mnemonic, theirs->op_str, theirs->size,
             ours.size);
    if (ours.step == STEP_JUMP || ours.step == STEP_BRANCH)
        CHECK_EQ(theirs->address + ours.value, theirs->detail->x86.operands[0].imm);

    /* This disassembler has TEST write its operand, and no number is ever kept in rsp. */
    CHECK(!cs_regs_access(capstone, theirs, read, &reads, written, &writes));
    for (int i = 0; i < writes && theirs->id != X86_INS_TEST && ours.step != STEP_STOP; i++) {
        int number = register_number(capstone, written[i]);
        if (number >= 0 && number != 4 && !(ours.changes & 1u << number))
            FAIL("%s %s writes register %d", theirs->mnemonic, theirs->op_str, number);
    }
}

static const struct {
    const char *name, *function;
} libraries[] = {{"libc.so.6", "qsort"}, {"libm.so.6", "cos"}, {"libstdc++.so.6", "_Znwm"}};

TEST_EACH(x86_64_agrees_with_capstone, libraries)
{
    Dl_info object;
    csh capstone;
    size_t compared = 0, junk = 0;

    CHECK(dladdr(dlsym(dlopen(row->name, RTLD_LAZY), row->function), &object));
    CHECK(!cs_open(CS_ARCH_X86, CS_MODE_64, &capstone));
    cs_option(capstone, CS_OPT_DETAIL, CS_OPT_ON);

    const ElfW(Ehdr) *header = object.dli_fbase;
    const ElfW(Phdr) *segment = (const void *)((const char *)header + header->e_phoff);
    while (!(segment->p_flags & PF_X))
        segment++;
    const uint8_t *code = (const uint8_t *)header + segment->p_vaddr;
    const uint8_t *end = code + min_u64(segment->p_filesz - INSTRUCTION_MOST, 1 << 19);
    cs_insn *theirs = cs_malloc(capstone);

    /* It lacks some of AVX-512, so our decoder sets the pace. */
    for (; code < end; code += machine_x86_64.decode(code).size) {
        const uint8_t *at = code;
        size_t size = INSTRUCTION_MOST;
        uint64_t address = (uintptr_t)code;

        junk += machine_x86_64.decode(code).step == STEP_JUNK && *code;
        if (*code != 0x62 && cs_disasm_iter(capstone, &at, &size, &address, theirs)) {
            compare(capstone, theirs, code);
            compared++;
        }
    }
    CHECK_GE(compared, 50000);
    CHECK_EQ(junk, 0);
    cs_free(theirs, 1);
    cs_close(&capstone);
}
#endif

static void print_number(long number, void *text)
{
    sprintf(strchr(text, 0), number == NUMBER_UNPROVEN ? "? " : "%ld ", number);
}

static void trace_all(const struct machine *machine, struct match match, char *numbers)
{
    const uint8_t *at = match.code;

    for (; (at = machine->find(at, match.code + match.size)); at++) {
        match.place = at - match.code;
        code_trace_call(machine, match, print_number, numbers);
    }
}

#define X86 &machine_x86_64
#define ARM &machine_aarch64

/* aarch64's words are written as its manual has them, most significant byte first. */
static const struct {
    const char *name;
    const struct machine *machine;
    bool in_function;
    const char *hex, *numbers;
} samples[] = {
    {"constant", X86, true, "b8ca000000 0f05 c3", "202 "},
    {"zero", X86, true, "31c0 0f05 c3", "0 "},
    {"argument", X86, true, "4889f8 0f05 c3", "? "},
    {"from_memory", X86, true, "8b07 0f05 c3", "? "},
    {"computed", X86, true, "b8ca000000 ffc0 0f05 c3", "? "},
    {"high_byte", X86, true, "b8ca000000 b401 0f05 c3", "? "},
    {"result_of_the_last", X86, true, "b8ca000000 0f05 0f05 c3", "202 ? "},
    {"result_of_a_function", X86, true, "b8ca000000 e800010000 0f05 c3", "? "},
    {"kept_through_a_loop", X86, true, "41b8ca000000 f390 4489c0 0f05 85c0 75f5 c3", "202 "},
    {"either_of_two", X86, true, "b801000000 85ff 7405 b8ca000000 0f05 c3", "202 1 "},
    {"by_a_jump_table", X86, true, "31c0 ffe7 b8ca000000 eb00 0f05 c3", "0 202 "},
    {"after_padding", X86, true, "b8ca000000 eb03 0f1f00 0f05 c3", "202 "},
    {"second_entry", X86, true, "b8ca000000 c3 90 0f05 c3", "? "},
    {"inside_an_operand", X86, true, "b90f050000 48b8000f05cd80000000 c3", ""},
    {"of_32_bits", X86, true, "b814000000 cd80 c3", "? "},
    {"without_unwind_tables", X86, false, "488b442408 0f05 c3", "? "},
    {"in_a_table", X86, false, "06070e16 0f05 60612f37", ""},
    {"in_a_tidy_table", X86, false, "5353 0f05 5353535353535353", ""},
    {"between_tables", X86, false, "06070e16 b801000000 89f7 0f05 c3 60612f37", "1 "},
    {"arm_constant", ARM, true, "d2800c48 f9400001 d4000001 d65f03c0", "98 "},
    {"arm_argument", ARM, true, "aa0003e8 d4000001 d65f03c0", "? "},
    {"arm_from_memory", ARM, true, "d2800c48 a9402001 d4000001 d65f03c0", "? "},
    {"arm_copied", ARM, true, "d2800c53 94000100 aa1303e8 d4000001 35ffffc0 d65f03c0", "98 "},
    {"arm_either", ARM, true, "d2800808 b4000040 d2800c48 d4000001 d65f03c0", "98 64 "},
};

TEST_EACH(trace, samples)
{
    alignas(4) uint8_t code[64 + INSTRUCTION_MOST] = {0};
    char numbers[64] = "";
    size_t size = 0;

    for (const char *at = row->hex; *(at += *at == ' '); at += 2, size++)
        code[row->machine == ARM ? size ^ 3 : size] = strtol((char[]){at[0], at[1], 0}, NULL, 16);
    trace_all(row->machine, (struct match){code, size, 0, row->in_function}, numbers);
    CHECK_STR(numbers, row->numbers);
}

static void count_number(long number, void *count)
{
    (void)number;
    ++*(int *)count;
}

/* Tables in text sections, such as libcrypto's, are as good as random. */
TEST(random_bytes_are_seldom_taken_for_a_call)
{
    enum {
        SIZE = 1024,
        TRIES = 3000
    };
    uint8_t *code = calloc(SIZE + INSTRUCTION_MOST, 1);
    int mistakes = 0;

    srandom(1);
    for (int try = 0; try < TRIES; try++) {
        for (int i = 0; i < SIZE; i++)
            code[i] = random();
        memcpy(code + SIZE / 2, (uint8_t[]){0x0f, 0x05}, 2);
        code_trace_call(X86, (struct match){code, SIZE, SIZE / 2, false}, count_number, &mistakes);
    }
    CHECK_LE(mistakes, TRIES / 200);
    free(code);
}
