/* The value of --wire: IFACE[:dedicated][,...] */
#pragma once

#include "base/text.h"

#define INTERFACES_MAX 8

struct interface_choice {
    char name[16];
    bool dedicated;
};

/* Returns how many it names, or -1 if the list is malformed, too long or names one twice. */
int interfaces_parse(struct text list, struct interface_choice out[INTERFACES_MAX]);
