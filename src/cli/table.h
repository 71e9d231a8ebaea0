/* Text in columns as wide as their contents. */
#pragma once

#include "base/base.h"

struct table {
    const char *alignment; /* l or r for each column */
    char **lines;
    size_t count;
};

/* Tabs divide the cells; a line without one stands outside the columns. Other people's text goes
 * through log_defuse() first. */
void table_add(struct table *table, const char *pattern, ...) __attribute__((format(printf, 2, 3)));

/* Also empties the table. */
void table_print(struct table *table);
