#include "cli/print.h"

#include <stdio.h>

#include "base/log.h"
#include "base/text.h"

void *must(void *pointer)
{
    if (!pointer) {
        fputs("shunt: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return pointer;
}

char *format_list(const char *pattern, va_list list)
{
    char *text;
    return must(vasprintf(&text, pattern, list) < 0 ? NULL : text);
}

char *format_safely(const char *pattern, va_list list)
{
    char *text = format_list(pattern, list);
    log_defuse(text, strlen(text));
    return text;
}

char *format(const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    char *text = format_list(pattern, list);
    va_end(list);
    return text;
}

void complain(const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    char *text = format_safely(pattern, list);
    va_end(list);
    fflush(stdout);
    fprintf(stderr, "shunt: %s\n", text);
    free(text);
}

void print_safely(const char *pattern, ...)
{
    va_list list;
    va_start(list, pattern);
    char *text = format_safely(pattern, list);
    va_end(list);
    fputs(text, stdout);
    free(text);
}

void print_wrapped(const char *text, int indent)
{
    struct text rest = text_of(text);
    int column = indent;

    for (struct text word; (word = text_word(&rest)).size; column += (int)word.size) {
        if (column > indent && column + (int)word.size >= 80)
            column = printf("\n%*s", indent, "") - 1;
        else if (column > indent)
            column += printf(" ");
        printf("%.*s", (int)word.size, word.at);
    }
    putchar('\n');
}
