#include "cli/table.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"
#include "cli/array.h"
#include "cli/print.h"

#define COLUMNS_MOST 16

void table_add(struct table *table, const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    *append(table->lines, table->count) = format_list(pattern, list);
    va_end(list);
}

static void print_line(const char *line, const char *alignment, const int *widths)
{
    struct text rest = text_of(line);
    int blanks = 0;

    for (size_t column = 0; rest.at && alignment[column]; column++) {
        struct text cell = text_cut(&rest, '\t');
        int spare = widths[column] - (int)cell.size;
        bool right = alignment[column] == 'r';
        blanks += right ? spare : 0;
        if (cell.size) {
            printf("%*s%.*s", blanks, "", (int)cell.size, cell.at);
            blanks = 0;
        }
        blanks += 2 + (right ? 0 : spare);
    }
    putchar('\n');
}

void table_print(struct table *table)
{
    int widths[COLUMNS_MOST] = {0};

    for (size_t i = 0; i < table->count; i++) {
        struct text rest = text_of(table->lines[i]);
        for (size_t column = 0; strchr(table->lines[i], '\t') && rest.at && column < COLUMNS_MOST;
             column++)
            widths[column] = (int)max_u64((uint64_t)widths[column], text_cut(&rest, '\t').size);
    }
    for (size_t i = 0; i < table->count; i++) {
        if (strchr(table->lines[i], '\t'))
            print_line(table->lines[i], table->alignment, widths);
        else
            puts(table->lines[i]);
        free(table->lines[i]);
    }
    free(table->lines);
    *table = (struct table){.alignment = table->alignment};
}
