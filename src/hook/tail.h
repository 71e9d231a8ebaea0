/* TAIL_HOOK(name, parameters) is a hook that leaves the caller's stack as it found it. Its body
 * gets three arguments and the return address, and returns the function to jump to. A file that
 * uses it is compiled without link-time optimisation. */
#pragma once

#if defined(__x86_64__)
#define JUMP_AFTER(before)                                         \
    "endbr64\n"                                                    \
    "mov (%rsp), %rcx\n"                                           \
    "push %rdi; push %rsi; push %rdx; .cfi_adjust_cfa_offset 24\n" \
    "call " before "\n"                                            \
    "pop %rdx; pop %rsi; pop %rdi; .cfi_adjust_cfa_offset -24\n"   \
    "jmp *%rax\n"
#else
#define JUMP_AFTER(before)                                \
    "hint 34\n" /* bti c */                               \
    "stp x0, x1, [sp, -32]!; .cfi_adjust_cfa_offset 32\n" \
    "stp x2, x30, [sp, 16]; .cfi_rel_offset x30, 24\n"    \
    "mov x3, x30\n"                                       \
    "bl " before "\n"                                     \
    "mov x16, x0\n"                                       \
    "ldp x2, x30, [sp, 16]; .cfi_restore x30\n"           \
    "ldp x0, x1, [sp], 32; .cfi_adjust_cfa_offset -32\n"  \
    "br x16\n"
#endif

#define TAIL_HOOK(name, ...)                                                                       \
    __asm__(".pushsection .text; .balign 16; .globl " #name "; .type " #name ", %function\n" #name \
            ": .cfi_startproc\n" JUMP_AFTER("before_" #name) ".cfi_endproc; .size " #name          \
                                                             ", . - " #name "; .popsection");      \
    __attribute__((used)) void *before_##name(__VA_ARGS__)
