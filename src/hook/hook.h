/* The exported libc names. A hook only translates: a descriptor that is not in the table goes
 * straight to the real function. */
#pragma once

#include "base/real.h"
#include "base/sys.h"

#define HOOK __attribute__((visibility("default")))

/* Another name under which libc exports the same function. */
#define HOOK_ALIAS(other, name) \
    HOOK extern typeof(name) hook_##other __asm__(#other) __attribute__((alias(#name)))

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmissing-attributes"
#endif

/* Whether the kernel would accept it. NULL means no timeout. */
static inline bool is_timeout(const struct timespec *time)
{
    return !time || (time->tv_sec >= 0 && (uint64_t)time->tv_nsec < SECOND);
}

[[noreturn]] void __chk_fail(void);
