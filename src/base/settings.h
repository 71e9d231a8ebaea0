/* The settings in force. One table feeds them, `shunt run`'s flags, --help and `shunt config`. */
#pragma once

#include "base/base.h"

enum profile {
    PROFILE_DEFAULT,
    PROFILE_LATENCY, /* takes the user's word that the program is clean */
    PROFILE_EFFICIENT,
};

struct settings {
    enum profile profile;
    unsigned paths;         /* a bit for each allowed enum shunt_path; 0 leaves all on the kernel */
    uint64_t spin_ns;       /* the longest spin, with the profile applied; may be FOREVER */
    uint32_t promote_after; /* messages; 0 means at once */
};

extern struct settings settings;

/* Reads the environment, without allocating. A bad value warns once and clears settings.paths. */
void settings_load(void);
