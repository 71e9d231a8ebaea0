/* The settings in force. One table feeds them, `shunt run`'s flags, --help, `shunt config` and the
 * manual. To add one, add a field here and a row in settings.c. */
#pragma once

#include <limits.h>

#include "base/log.h"
#include "base/text.h"

#define CPUS_MOST 1024
#define EXIT_NOT_FAST 69 /* the status that --require-fast gives: EX_UNAVAILABLE */

enum profile {
    PROFILE_DEFAULT,
    PROFILE_LATENCY, /* takes the user's word that the program is clean */
    PROFILE_EFFICIENT,
};

/* Text is copied here, because servers write their title over the environment. */
struct settings {
    enum profile profile;
    unsigned paths;         /* a bit for each allowed enum shunt_path; 0 leaves all on the kernel */
    unsigned sdp_paths;     /* allowed besides for what asks for SDP, if there is a keeper */
    uint64_t spin_ns;       /* the longest spin, with the profile applied; may be FOREVER */
    bool spin_stretches;    /* a thread may exceed that now and then: the user named no figure */
    uint32_t promote_after; /* messages; 0 means at once */
    char wire[256];         /* for interfaces_parse(); empty if there are none */
    char keeper[81];        /* a struct keeper_ticket; empty if there is no keeper */
    bool opt_in;            /* a socket that no rule matches stays on the kernel */
    char application_id[64];
    bool report, require_fast;
    int report_pid; /* reports even if it had no traffic */
    bool binds_threads;
    uint64_t thread_cpus[CPUS_MOST / 64];
    enum log_level log_level;
    char log_file[PATH_MAX];
};

extern struct settings settings;

struct setting {
    const char *name, *variable;
    const char *argument; /* NULL for a switch */
    const char *preset;
    const char *valid; /* completes "use ..." */
    const char *help;
    bool (*parse)(struct text value);
};

/* Ends with a row that has no name. */
extern const struct setting setting_table[];

#define SETTINGS_MOST 32

/* What each row was last given, and by which variable or flag; no origin means the preset. */
extern struct setting_choice {
    struct text value;
    const char *origin;
} setting_choices[SETTINGS_MOST];

const struct setting *setting_named(const char *name);

/* Says that a variable has a bad value, and returns false. */
bool settings_refuse(const char *variable, struct text value, const char *valid);

/* Reads the environment, without allocating. Returns false once it has refused a value. */
bool settings_read(void);

void settings_warn_of_unknown(void);

/* The library's way in: a bad value warns once and clears settings.paths. */
void settings_load(void);

/* The names of enum shunt_path. */
const char *path_name(unsigned path);

/* A list such as "local,rdma", as a bit for each path but the kernel. */
bool paths_parse(struct text list, unsigned *paths);
