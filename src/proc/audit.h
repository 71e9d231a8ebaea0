/* The audit: can this process reach a socket behind the hooks' back? */
#pragma once

#include "control/stats.h"

static inline enum verdict audit_verdict(void)
{
    return (enum verdict)load_relaxed(&stats.verdict);
}

/* Looks at all code that is new since the last run, and stores the verdict. It may block, and runs
 * on one library thread at a time. */
void audit_run(void);

/* Whether audit_run() has something new to look at. */
bool audit_wanted(void);

/* The process has such calls, for good. `cause` is copied. */
void audit_note_calls(const char *cause);
