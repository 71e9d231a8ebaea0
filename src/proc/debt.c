#include "proc/debt.h"

#include <string.h>

#include "proc/process.h"
#include "proc/signal.h"

#define GROWTH 64

static void free_pages(void)
{
    if (self.debts.room > COUNT_OF(self.debts.first))
        pages_put(self.debts.all, self.debts.room * sizeof(struct debt));
}

NOINLINE void debt_grow(void)
{
    struct debts *debts = &self.debts;
    uint32_t room = debts->room * GROWTH;

    if (!debts->room) {
        thread_record(); /* only a thread that has one tells us of its end */
        debts->all = debts->first;
        debts->room = COUNT_OF(debts->first);
        return;
    }

    struct debt *all = process.sandboxed ? NULL : pages_get(room * sizeof *all);
    if (!all)
        return;
    memcpy(all, debts->all, debts->count * sizeof *all);
    free_pages();
    debts->all = all;
    debts->room = room;
}

NOINLINE bool debt_find(struct debt debt)
{
    struct debts *debts = &self.debts;

    for (uint32_t i = debts->count; i--;) {
        if (debt_is(debts->all[i], debt)) {
            debts->all[i] = debts->all[--debts->count];
            return true;
        }
    }
    return debts->unrecorded && debts->unrecorded--;
}

NOINLINE void debt_settle_all(bool ending)
{
    if (!ending && signal_in_handler())
        return;
    while (self.debts.count) {
        struct debt debt = self.debts.all[self.debts.count - 1];
        compiler_fence();
        self.debts.count--;
        debt.settle(debt.object, debt.serial);
    }
    if (ending) {
        free_pages();
        self.debts.room = 0;
    }
}
