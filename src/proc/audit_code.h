/* Finds the system calls in machine code, and what their numbers can be.
 *
 * The audit runs inside the program, where a disassembler library would bring its malloc along. It
 * needs far less than one gives: lengths, branches, and how a constant reaches one register. Where
 * the decoders know no better, an instruction is taken to overwrite every register. A call is
 * taken to write only its results: code that uses another register after it knows that it is kept.
 */
#pragma once

#include "base/base.h"

#define INSTRUCTION_MOST 32 /* a decoder may read this many bytes, whatever they hold */
#define NO_REGISTER 0xff

enum step {
    STEP_NEXT,
    STEP_PADDING,
    STEP_BRANCH, /* to the target or the next */
    STEP_JUMP,
    STEP_INDIRECT,
    STEP_STOP,
    STEP_SYSTEM_CALL,
    STEP_FOREIGN_CALL, /* a system call by the 32-bit convention */
    STEP_JUNK,         /* what no compiler emits: probably data */
};

struct instruction {
    uint8_t size;
    uint8_t step;     /* enum step */
    uint8_t set;      /* the register that is given `value` or a copy of `source`, if any */
    uint8_t source;   /* NO_REGISTER for `value` */
    uint32_t changes; /* a bit for each register that it may write */
    int32_t value;    /* for a branch or jump, the distance from its own start */
};

struct machine {
    struct instruction (*decode)(const uint8_t *code);
    /* The first place before `end` with the bytes of a system call, or NULL. */
    const uint8_t *(*find)(const uint8_t *code, const uint8_t *end);
    uint8_t number_register;
};

extern const struct machine machine_x86_64, machine_aarch64;

#define NUMBER_UNPROVEN (-1)
typedef void code_report(long number, void *context);

/* Bytes that find() matched, in their function if its bounds are known, or else their surroundings.
 */
struct match {
    const uint8_t *code;
    size_t size, place;
    bool in_function;
};

/* Calls `report` with each number that a system call there can have: never, if it is none. */
void code_trace_call(const struct machine *machine, struct match match, code_report *report,
                     void *context);
