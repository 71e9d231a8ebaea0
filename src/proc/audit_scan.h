/* Searches one loaded object for system calls of its own. */
#pragma once

#include <link.h>

#include "control/stats.h"

struct finding {
    enum verdict verdict;
    const char *what; /* completes "OBJECT ..." */
    uintptr_t place;  /* relative to the object's base */
};

/* `map` may be a copy. Returns the worst that it finds. */
struct finding scan_object(const struct link_map *map);
