/* Reading users' words and numbers, without allocating and whatever the locale. */
#pragma once

#include <string.h>

#include "base/base.h"

/* A piece of a longer text, with no terminator. */
struct text {
    const char *at;
    size_t size;
};

static inline struct text text_of(const char *string)
{
    return (struct text){string, strlen(string)};
}

static inline char text_lower(char c)
{
    return c >= 'A' && c <= 'Z' ? (char)(c | 0x20) : c;
}

bool text_is_blank(char c);
struct text text_trim(struct text text);

/* Returns what comes before the first `separator`, and leaves what follows in `rest`. Without a
 * separator it returns everything, and rest->at becomes NULL. */
struct text text_cut(struct text *rest, char separator);

/* Takes the next run of characters that are not blank; it is empty at the end. */
struct text text_word(struct text *rest);

/* Both ignore letter case. text_find() gives the place in "a list of words", or -1. */
bool text_is(struct text text, const char *word);
int text_find(struct text text, const char *words);

/* A decimal number from 0 to `most`. */
bool text_number(struct text text, uint64_t most, uint64_t *out);

/* "7" or "3-9", within 0 to `most`. */
bool text_range(struct text text, uint64_t most, uint64_t *low, uint64_t *high);

/* Sets the bits named by a list such as "0,4-7". `bits` has room for bit `most`. */
bool text_bits(struct text text, uint64_t most, uint64_t *bits);

/* Fails if the text and its terminator do not fit. */
bool text_copy(struct text text, char *out, size_t room);
