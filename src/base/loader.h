/* Loads a library that only some users need. LOADER(table, FUNCTIONS) defines a struct with one
 * pointer for each name in the list, and table_load(), which fills it. */
#pragma once

#include <dlfcn.h>

#include "base/base.h"

#define LOADER_FIELD(name) typeof(&name) name;
#define LOADER_FIND(name) found &= (into->name = dlsym(library, #name)) != NULL;

#define LOADER(table, FUNCTIONS)                                \
    static struct table {                                       \
        FUNCTIONS(LOADER_FIELD)                                 \
    } table;                                                    \
                                                                \
    static bool table##_load(const char *file)                  \
    {                                                           \
        static bool loaded;                                     \
        void *library = loaded ? NULL : dlopen(file, RTLD_NOW); \
        struct table *into = &table;                            \
        bool found = true;                                      \
                                                                \
        if (!library)                                           \
            return loaded;                                      \
        FUNCTIONS(LOADER_FIND)                                  \
        return loaded = found;                                  \
    }
