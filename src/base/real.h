/* The next definition of a libc function that the library hooks: real(close)(fd). It sets errno
 * and is a cancellation point as the program expects, so the program's own calls go through it. */
#pragma once

#include "base/base.h"

struct real_call {
    _Alignas(16) void *address;
    const char *name;
};

void *real_find(struct real_call *call);

/* Looks all of them up at once: dlsym() is not safe in a signal handler, and clears dlerror(). */
void real_find_all(void);

#define real(name) \
    (__extension__({ \
        static struct real_call call_ __attribute__((section("real_calls"))) = {NULL, #name}; \
        void *found_ = load_relaxed(&call_.address); \
        (__typeof__(&(name)))(likely(found_) ? found_ : real_find(&call_)); \
    }))
