/* What hook/process.c and syscall() both do before a call that changes the process. */
#pragma once

#include "base/base.h"

void before_exec(void);
void before_exit(void);
void before_prctl(int option, unsigned long mode, unsigned long filter);

/* Around a fork that runs no handlers. `flags` are clone()'s. */
void before_bare_fork(unsigned long flags);
void after_bare_fork(unsigned long flags, bool in_child);
