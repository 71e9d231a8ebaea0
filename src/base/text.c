#include "base/text.h"

bool text_is_blank(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

struct text text_trim(struct text text)
{
    while (text.size && text_is_blank(text.at[0]))
        text.at++, text.size--;
    while (text.size && text_is_blank(text.at[text.size - 1]))
        text.size--;
    return text;
}

struct text text_cut(struct text *rest, char separator)
{
    struct text head = *rest;
    const char *found = head.size ? memchr(head.at, separator, head.size) : NULL;

    *rest = (struct text){0};
    if (found) {
        *rest = (struct text){found + 1, head.size - (size_t)(found - head.at) - 1};
        head.size = (size_t)(found - head.at);
    }
    return head;
}

struct text text_word(struct text *rest)
{
    while (rest->size && text_is_blank(*rest->at))
        rest->at++, rest->size--;
    struct text word = {rest->at, 0};
    while (rest->size && !text_is_blank(*rest->at))
        rest->at++, rest->size--, word.size++;
    return word;
}

static bool same(struct text a, struct text b)
{
    if (a.size != b.size)
        return false;
    for (size_t i = 0; i < a.size; i++)
        if (text_lower(a.at[i]) != text_lower(b.at[i]))
            return false;
    return true;
}

bool text_is(struct text text, const char *word)
{
    return same(text, text_of(word));
}

int text_find(struct text text, const char *words)
{
    struct text rest = text_of(words);
    for (int place = 0; rest.size; place++)
        if (same(text, text_word(&rest)))
            return place;
    return -1;
}

bool text_number(struct text text, uint64_t most, uint64_t *out)
{
    uint64_t value = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned digit = (unsigned)(text.at[i] - '0');
        if (digit > 9 || digit > most || value > (most - digit) / 10)
            return false;
        value = value * 10 + digit;
    }
    *out = value;
    return text.size > 0;
}

bool text_range(struct text text, uint64_t most, uint64_t *low, uint64_t *high)
{
    struct text first = text_trim(text_cut(&text, '-'));
    return text_number(first, most, low) &&
           text_number(text.at ? text_trim(text) : first, most, high) && *low <= *high;
}

bool text_bits(struct text text, uint64_t most, uint64_t *bits)
{
    do {
        uint64_t low, high;
        if (!text_range(text_cut(&text, ','), most, &low, &high))
            return false;
        for (; low <= high; low++)
            bits[low / 64] |= UINT64_C(1) << (low % 64);
    } while (text.at);
    return true;
}

bool text_copy(struct text text, char *out, size_t room)
{
    if (text.size >= room)
        return false;
    if (text.size)
        memcpy(out, text.at, text.size);
    out[text.size] = '\0';
    return true;
}
