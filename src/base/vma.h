/* VMA's variables, mapped onto Shunt's settings. Only the intent is taken over: none of them can
 * drop the guard, the audit or a lock. */
#pragma once

#include "base/settings.h"

#define VMA_PREFIX "VMA_"

struct vma_row {
    const char *names;   /* without the prefix; a row with a setting has only one */
    const char *setting; /* NULL if they have no effect */
    const char *note;    /* what they do here, or why they do nothing */
    const char *valid;
    bool (*convert)(struct text value, struct text *out); /* NULL passes the value on */
};

/* Ends with a row that has no names. */
extern const struct vma_row vma_table[];

/* Fills the rows of `given` that no SHUNT_ variable has. Says what is wrong with a bad value. */
bool vma_read(struct setting_choice *given);
