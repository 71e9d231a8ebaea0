#include "cli/array.h"

#include <string.h>

#include "cli/print.h"

/* The room is the next power of two, so it need not be stored. realloc() would lose alignment. */
void *grow(void *array, size_t count, size_t item_size)
{
    void *larger = NULL;

    if (count & (count - 1))
        return array;
    must(posix_memalign(&larger, CACHE_LINE, (count ? 2 * count : 1) * item_size) ? NULL : larger);
    if (count)
        memcpy(larger, array, count * item_size);
    free(array);
    return larger;
}
