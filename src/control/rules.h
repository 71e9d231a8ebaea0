/* The rule engine: which paths a socket may take, by program, role, address and port. */
#pragma once

#include "control/rule_parser.h"

/* The files are read in this order, and the first rule that matches wins. */
struct rule_source {
    const char *variable, *usual_place;
};

#define RULE_SOURCE_COUNT 3
extern const struct rule_source rule_sources[RULE_SOURCE_COUNT];

/* Takes every file that is named, or lies in its usual place, through the reader. */
void rules_read(struct rule_reader *reader);

/* Keeps the rules for this program. An error warns once and clears settings.paths. */
void rules_load(void);

/* The part of settings.paths that the rules allow, and of settings.sdp_paths for a stream that asks
 * for SDP. `roles` is a set of enum role: a stream of unknown origin has both. An address that is
 * not known is all zero. It takes no lock. */
unsigned rules_paths(unsigned roles, const struct address *local, const struct address *remote);
