/* The audit: can this process reach a socket behind the hooks' back? */
#pragma once

#include "control/stats.h"

static inline enum verdict audit_verdict(void)
{
    return (enum verdict)load_relaxed(&stats.verdict);
}
