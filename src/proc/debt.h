/* A thread that sleeps in the kernel is counted in the sockets and sets that it sleeps on, and may
 * never come back to count itself out: it can be cancelled, or a handler can jump away. So it notes
 * each such count as a debt, off its stack. What is still owed at its next call or at its end is
 * settled then. */
#pragma once

#include "proc/thread.h"

void debt_grow(void);
bool debt_find(struct debt debt);

/* This and debt_repay() are for the holder of the lock that guards the count. */
static ALWAYS_INLINE void debt_incur(struct debt debt)
{
    if (unlikely(self.debts.count == self.debts.room))
        debt_grow();
    if (likely(self.debts.count < self.debts.room))
        self.debts.all[self.debts.count++] = debt;
    else
        self.debts.unrecorded++;
}

static inline bool debt_is(struct debt a, struct debt b)
{
    return a.settle == b.settle && a.object == b.object && a.serial == b.serial;
}

/* Quickest in reverse order. With false it has been settled already, as when a handler switched to
 * another context and back. */
static ALWAYS_INLINE bool debt_repay(struct debt debt)
{
    if (unlikely(!self.debts.count || !debt_is(self.debts.all[self.debts.count - 1], debt)))
        return debt_find(debt);
    self.debts.count--;
    return true;
}

/* With no lock. Unless the thread is `ending`, it does nothing inside a handler. */
void debt_settle_all(bool ending);

/* With no lock, at the start of a call. */
static ALWAYS_INLINE void debt_check(void)
{
    if (unlikely(self.debts.count))
        debt_settle_all(false);
}
