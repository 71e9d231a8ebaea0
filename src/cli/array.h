/* Growing arrays. An empty one is NULL, with a count of 0. */
#pragma once

#include <stdlib.h>

#include "base/base.h"

/* Makes room for one more item in an array that only this call allocates, and returns the array. */
void *grow(void *array, size_t count, size_t item_size);

#define append(array, count) ((array) = grow(array, count, sizeof *(array)), &(array)[(count)++])

static inline int compare_numbers(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

#define sort(array, count, compare) \
    ((count) ? qsort(array, count, sizeof *(array), compare) : (void)0)
#define search(key, array, count, compare) \
    ((count) ? bsearch(key, array, count, sizeof *(array), compare) : NULL)
