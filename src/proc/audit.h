/* The audit: can this process reach a socket behind the hooks' back?
 *
 * It searches all code outside libc, the loader, the vDSO and the library for system calls, and the
 * hooks tell it of other roads. A verdict of unknown or has-calls only ever gets worse. A clean one
 * goes back to pending when code is loaded. A fork child keeps its parent's. */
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

/* The library itself has loaded code, and waits for the verdict: skip the rest between runs. */
void audit_hurry(void);

/* Under table_lock, in a process that has sockets. */
void audit_before_fork(void);

/* The notes below are taken before what they announce can happen. They copy `cause`. */

/* The process has such calls. */
void audit_note_calls(const char *cause);
/* Memory is about to be mapped or protected with these PROT_ flags. */
void audit_note_protection(int protection);
/* The code at `caller` is about to look a symbol up. */
void audit_note_lookup(void *handle, const char *name, bool versioned, const void *caller);
void audit_note_load(void);
void audit_note_unload(void);

/* Whatever this thread was loading is mapped by now. */
void audit_note_not_loading(void);
