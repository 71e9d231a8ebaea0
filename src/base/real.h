/* The next definition of a libc function that the library hooks: real(close)(fd). It sets errno
 * and is a cancellation point as the program expects, so the program's own calls go through it. */
#pragma once

#include "base/base.h"

__attribute__((noinline, cold)) void *real_find(const char *name, void **cache);

#define real(name)                                                              \
    (__extension__({                                                            \
        static void *cache_;                                                    \
        void *found_ = load_relaxed(&cache_);                                   \
        (typeof(&(name)))(likely(found_) ? found_ : real_find(#name, &cache_)); \
    }))
