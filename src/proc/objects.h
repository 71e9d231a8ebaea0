/* The objects that the loader has mapped, read without its locks: a library thread that held one
 * across the program's fork would leave it locked in the child. */
#pragma once

#include <link.h>

#include "base/base.h"

/* Copies the program's memory, which it may unmap at any time. */
bool memory_copy(void *to, uintptr_t from, size_t size);

/* Where an object's program headers are. */
struct object_headers {
    uintptr_t at;
    size_t count;
};

/* `map` may be a copy. The count is 0 if they cannot be read. */
struct object_headers object_headers(const struct link_map *map);

/* The rest, and real_find(), may run before any constructor, a sanitizer's too, so they call next
 * to nothing. */

bool object_is_hook(const char *name);

/* Whether a search by RTLD_NEXT from this code would reach the library's hooks first. */
bool object_precedes_library(const void *code);
